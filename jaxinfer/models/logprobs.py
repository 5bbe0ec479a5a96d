"""The log-probabilities of given tokens, from the logits of a few positions at a time."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxinfer.backends.gradients.product import FROZEN
from jaxinfer.backends.gradients.rules import live
from jaxinfer.backends.reference.rowwise import ordered_sum
from jaxinfer.errors import UnsupportedError

CHUNK_LOGITS = 1 << 24  # at once, in a gradient too
CHUNK_MULTIPLE = 64  # tokens; the kernels' tiles


def _in_chunk(head: Any, rows: jax.Array, targets: jax.Array, count: jax.Array, with_slopes: bool) -> Any:
    """The logprobs [R], with the same bits for any number of rows, and if asked each one's gradient [R, D]."""

    def logits_of(rows: jax.Array) -> jax.Array:
        return head.logits(rows, count)

    logits, pull_back = jax.vjp(logits_of, rows) if with_slopes else (logits_of(rows), None)
    peak = logits.max(-1, keepdims=True)
    powers = lax.optimization_barrier(jnp.exp(logits - peak))
    total = ordered_sum(powers)
    logprobs = (jnp.take_along_axis(logits, targets[:, None], 1, mode="clip") - peak - jnp.log(total))[:, 0]
    if pull_back is None:
        return logprobs
    is_target = jnp.arange(logits.shape[1]) == targets[:, None]
    return logprobs, pull_back(live(is_target - powers / total, count))[0]


def _in_chunks(head: Any, hidden: jax.Array, targets: jax.Array, count: jax.Array, with_slopes: bool = False) -> Any:
    tokens = len(hidden)
    most = max(1, CHUNK_LOGITS // head.config.vocab_size // CHUNK_MULTIPLE) * CHUNK_MULTIPLE
    chunks = -(-tokens // most)
    size = -(-tokens // chunks)
    rows = jnp.pad(hidden, ((0, chunks * size - tokens), (0, 0))).reshape(chunks, size, -1)
    targets = jnp.pad(targets, (0, chunks * size - tokens)).reshape(chunks, size)
    counts = jnp.clip(count - size * jnp.arange(chunks), 0, size)
    results = lax.map(lambda chunk: _in_chunk(head, chunk[0], chunk[1], chunk[2], with_slopes), (rows, targets, counts))
    return jax.tree.map(lambda result: result.reshape(-1, *result.shape[2:])[:tokens], results)


@jax.custom_jvp
def _logprobs(head: Any, hidden: jax.Array, targets: jax.Array, count: jax.Array) -> jax.Array:
    return _in_chunks(head, hidden, targets, count)


@partial(_logprobs.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> Any:
    """A logprob depends on one row, so its gradient is found at once, and the logits are never computed again."""
    if not all(isinstance(tangent, SymbolicZero) for tangent in jax.tree.leaves(tangents[0])):
        raise UnsupportedError(FROZEN)
    head, hidden, targets, count = primals
    logprobs, slopes = _in_chunks(head, hidden, targets, count, with_slopes=True)
    return logprobs, (slopes * tangents[1]).sum(-1)


def target_logprobs(head: Any, hidden: jax.Array, targets: jax.Array, count: jax.Array) -> jax.Array:
    """Float32 [T], for the first `count` rows of the final stream [T, D], by `head`, a `Decoder` with only its tables.

    A negative target gives 0, and one past the vocabulary NaN.
    """
    logprobs = _logprobs(head, hidden, targets, count)
    return jnp.where(targets < 0, 0, jnp.where(targets < head.config.vocab_size, logprobs, jnp.nan))
