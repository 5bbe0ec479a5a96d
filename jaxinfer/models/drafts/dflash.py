"""DFlash and DSpark: one run of a few layers fills in a block of masked tokens after the anchor."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.cache.pool import State
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.layer_spec import Tensor, matrix, norm, vector
from jaxinfer.models.drafts.draft import Draft, Drafter, Guesses, Seen, likeliest
from jaxinfer.models.drafts.lookahead import Lookahead, no_tokens_ahead
from jaxinfer.models.executor import scaled
from jaxinfer.models.taps import Tap

GGUF_NAMES = {
    "context_norm": "enc.output_norm.weight",
    "confidence": "conf_proj.weight",
    "confidence_bias": "conf_proj.bias",
}


@dataclass(frozen=True)
class DFlash(Drafter):
    """With a `markov_rank` it is DSpark, which corrects each place's logits by the token that it guessed before."""

    taps: tuple[Tap, ...]
    width: int  # of the block: the anchor, then masks
    mask_token: int
    causal: bool  # otherwise a place sees the whole block
    markov_rank: int
    from_anchor: bool  # each place gives the next token, the anchor's too; otherwise each mask gives its own
    has_confidence: bool

    is_stepwise = keeps_stream = False
    context_norm = None

    @property
    def name(self) -> str:  # type: ignore[override]
        return "DSpark" if self.markov_rank else "DFlash"

    @property
    def length(self) -> int:
        return self.width if self.from_anchor else self.width - 1

    def tensors(self, width: int, vocab_size: int) -> dict[str, Tensor]:
        """Beside those of a plain model."""
        tensors = matrix("fc", "model.fc", (width, len(self.taps) * width), None)
        tensors |= norm("context_norm", "model.hidden_norm", width)
        for role in ("markov_w1", "markov_w2") if self.markov_rank else ():
            tensors |= matrix(role, f"model.markov_head.{role}", (vocab_size, self.markov_rank), None)
        if self.has_confidence:
            tensors |= vector("confidence", "model.confidence_head.proj.weight", width + self.markov_rank)
            tensors |= vector("confidence_bias", "model.confidence_head.proj.bias", 1)
        return tensors

    def context(self, draft: Draft, seen: Seen, state: State) -> tuple[jax.Array, State]:
        assert seen.tapped is not None
        weights = draft.weights(seen.batch.count)
        (mixed,) = weights.linear(jnp.concatenate(list(seen.tapped), -1), "fc")
        return weights.norm(mixed, "context_norm"), state

    def guess(self, draft: Draft, state: State, anchors: jax.Array, batch: RaggedBatch, steps: jax.Array) -> Guesses:
        rows, count, block = len(anchors), batch.count * self.width, draft.block
        tokens = jnp.full((rows, self.width), self.mask_token, jnp.int32).at[:, 0].set(anchors).ravel()
        ahead = no_tokens_ahead(block, rows, self.width)
        run, weights = Lookahead(block, state.pools[0], batch, ahead, 0, self.width, self.causal), draft.weights(count)
        x = block.run_pass(scaled(draft.embed(tokens, count), block.config.embedding_scale), run, count)
        hidden = weights.norm(x, "output_norm")
        hidden, logits = (
            each.reshape(rows, self.width, -1)[:, -self.length :]
            for each in (hidden, *weights.linear(hidden, "output"))
        )
        if not self.markov_rank:
            return Guesses(*likeliest(logits), logits)
        return self._chained(draft, anchors, hidden, logits, batch.count)

    def _chained(
        self, draft: Draft, anchors: jax.Array, hidden: jax.Array, logits: jax.Array, count: jax.Array
    ) -> Guesses:
        """DSpark's guesses, from left to right."""
        weights = draft.weights(count)

        def guess_place(previous: jax.Array, place: jax.Array) -> tuple[jax.Array, Guesses]:
            code = draft.embed(previous, count, "markov_w1")
            (own,) = weights.linear(code, "markov_w2", residual=logits[:, place])
            tokens, confidence = likeliest(own)
            if self.has_confidence:
                terms = jnp.concatenate([hidden[:, place], code], -1) * draft.outer["confidence"]
                confidence = jax.nn.sigmoid(terms.sum(-1) + draft.outer["confidence_bias"][0])
            return tokens, Guesses(tokens, confidence, own)

        by_place = lax.scan(guess_place, anchors, jnp.arange(self.length))[1]
        return Guesses(*(field.swapaxes(0, 1) for field in by_place))
