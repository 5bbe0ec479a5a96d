"""Qwen3.5's draft head (MTP): one more layer, which joins a token with the stream at the token before it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.cache.pool import State
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.layer_spec import Tensor, matrix, norm
from jaxinfer.models.drafts.draft import Draft, Drafter, Guesses, Seen, likeliest
from jaxinfer.models.drafts.lookahead import Lookahead, no_tokens_ahead


@dataclass(frozen=True)
class Head(Drafter):
    """A step's first token needs the stream from the step before, which is kept as a row of recurrent state."""

    name = "MTP"
    taps = ()
    width = 1
    is_stepwise = keeps_stream = True
    context_norm = "attn_norm"

    @property
    def length(self) -> int:
        return 6  # it was trained on one, and each further guess is right less often

    def tensors(self, width: int) -> dict[str, Tensor]:
        """Beside those of a plain model."""
        tensors = matrix("fc", "model.fc", (width, 2 * width), None)
        tensors |= norm("embedding_norm", "model.pre_fc_norm_embedding", width)
        return tensors | norm("stream_norm", "model.pre_fc_norm_hidden", width)

    def context(self, draft: Draft, seen: Seen, state: State) -> tuple[jax.Array, State]:
        batch, (rows,) = seen.batch, state.rows
        sequences = batch.sequences(len(seen.tokens))
        is_first = jnp.arange(len(seen.tokens)) == batch.starts[sequences]
        before = jnp.where(is_first[:, None], _last_streams(rows, batch)[sequences], jnp.roll(seen.final, 1, 0))
        own = jnp.where(jnp.diff(batch.starts) > 0, batch.tails, len(rows))  # a sequence without tokens is dropped
        rows = rows.at[own, 0].set(seen.final[batch.starts[1:] - 1], mode="drop")
        return _joined(draft, seen.tokens, before, batch.count), state.with_rows(0, rows)

    def guess(self, draft: Draft, state: State, anchors: jax.Array, batch: RaggedBatch, steps: jax.Array) -> Guesses:
        block, count, weights = draft.block, batch.count, draft.weights(batch.count)
        Carry = tuple[jax.Array, jax.Array, State, Guesses]

        def guess_next(step: jax.Array, carry: Carry) -> Carry:
            tokens, stream, ahead, guesses = carry
            run = Lookahead(block, state.pools[0], batch, ahead, step, 1, causal=True)
            stream = weights.norm(block.run_pass(_joined(draft, tokens, stream, count), run, count), "output_norm")
            (logits,) = weights.linear(stream, "output")
            new = Guesses(*likeliest(logits), logits)
            guesses = jax.tree.map(lambda all, one: all.at[:, step].set(one), guesses, new)
            return new.tokens, stream, run.state, guesses

        shape = len(anchors), self.length
        logits = jnp.zeros((*shape, block.config.vocab_size), jnp.float32)
        none = Guesses(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32), logits)
        start = anchors, _last_streams(state.rows[0], batch), no_tokens_ahead(block, *shape), none
        return lax.fori_loop(jnp.int32(0), steps, guess_next, start)[-1]


def _last_streams(rows: jax.Array, batch: RaggedBatch) -> jax.Array:
    """The target's stream before each sequence's new tokens, [S, D]. Before a text's first token it is zeros."""
    return jnp.where(batch.past[:, None] > 0, rows[batch.tails, 0], 0)


def _joined(draft: Draft, tokens: jax.Array, before: jax.Array, count: jax.Array) -> jax.Array:
    weights = draft.weights(count)
    halves = weights.norm(draft.embed(tokens, count), "embedding_norm"), weights.norm(before, "stream_norm")
    return weights.linear(jnp.concatenate(halves, -1), "fc")[0]
