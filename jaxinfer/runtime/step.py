"""The pure functions that the runner compiles. R is the rows of the batch and T the tokens in a step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.cache.state import State
from jaxinfer.models.decoder import Decoder
from jaxinfer.sampling import sampler as sampling
from jaxinfer.sampling.batch import SamplingBatch
from jaxinfer.sampling.sampler import Sampled

END_TOKENS = 8
DECODE_STEPS = 16  # the most tokens that one call of `decode` draws for a row
TOKEN_LOOP = "tokens"  # its name in a compiled program


@jax.jit  # so that it is traced once for all the programs that call it with the same shapes
def forward(model: Decoder, state: State, tokens: jax.Array, batch: RaggedBatch) -> tuple[jax.Array, State]:
    """Tokens [T] to the final stream [T, D]."""
    return model.forward(tokens, state, batch)


def pick(hidden: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Rows [R] of the stream [T, D], and whether each is finite."""
    picked = hidden[rows]
    return picked, jnp.isfinite(picked).all(-1)


def logits(model: Decoder, hidden: jax.Array, count: jax.Array) -> jax.Array:
    return model.logits(hidden, count)


def sample(model: Decoder, hidden: jax.Array, count: jax.Array, settings: SamplingBatch) -> Sampled:
    """A token for each of the first `count` rows of the stream [R, D]."""
    live = jnp.arange(len(hidden)) < count
    state = sampling.start_state(settings)
    return sampling.sample_step(model.logits(hidden, count), settings, state, live, backend=model.backend)[0]


def score(model: Decoder, hidden: jax.Array, count: jax.Array, targets: jax.Array) -> tuple[jax.Array, ...]:
    """The logprob of each row's target [R], and its likeliest tokens and their logprobs."""
    return sampling.token_logprobs(model.logits(hidden, count), targets, count, backend=model.backend)


class _Loop(NamedTuple):
    done: jax.Array  # steps so far
    going: jax.Array
    tokens: jax.Array  # int32 [R]
    state: State
    sampler: sampling.SamplerState
    drawn: Sampled  # every field has a leading axis of steps


def decode(
    model: Decoder,
    state: State,
    tokens: jax.Array,
    batch: RaggedBatch,
    settings: SamplingBatch,
    end_tokens: jax.Array,
    steps: jax.Array,
) -> tuple[Sampled, jax.Array, State]:
    """Samples up to `steps` tokens for each row, and returns them with their number.

    `batch` has one of `tokens` [R] for each of its leading rows. The loop ends once any row fails or draws one of its
    `end_tokens` [R, END_TOKENS], so rows never move and a waiting prompt gets the place at once. On an
    accelerator the host reads that one flag after each token, which costs far less than launching empty steps.
    """
    sampler = sampling.start_state(settings)
    rows = jnp.arange(len(tokens))

    def step(loop: _Loop) -> _Loop:
        now = batch.replace(past=batch.past + loop.done)
        hidden, state = forward(model, loop.state, loop.tokens, now)
        live = rows < now.count
        scores = model.logits(hidden, now.count)
        out, sampler = sampling.sample_step(scores, settings, loop.sampler, live, backend=model.backend)
        ended = (live & (out.failed | (out.tokens[:, None] == end_tokens).any(-1))).any()
        drawn = jax.tree.map(lambda all, new: all.at[loop.done].set(new), loop.drawn, out)
        done = loop.done + 1
        return _Loop(done, ~ended & (done < steps), out.tokens, state, sampler, drawn)

    scores = jax.ShapeDtypeStruct((len(tokens), model.config.vocab_size), jnp.float32)
    one = sampling.sample_step.eval_shape(scores, settings, sampler, rows < 0, backend=model.backend)[0]
    drawn = jax.tree.map(lambda like: jnp.zeros((DECODE_STEPS, *like.shape), like.dtype), one)
    loop = _Loop(jnp.int32(0), jnp.bool_(True), tokens, state, sampler, drawn)
    with jax.named_scope(TOKEN_LOOP):
        loop = lax.while_loop(lambda loop: loop.going, step, loop)
    return loop.drawn, loop.done, loop.state


def read_page(state: State, page: jax.Array) -> list[jax.Array]:
    return [plane[page] for plane in state.page_planes()]


def write_page(state: State, page: jax.Array, contents: list[jax.Array]) -> State:
    return state.map_page_planes(lambda plane, new: lax.dynamic_update_index_in_dim(plane, new, page, 0), contents)
