"""The log-probabilities of given tokens, from the logits of a few positions at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.backends.gradients.rules import live, with_slope_of
from jaxinfer.backends.reference.rowwise import ordered_sum

CHUNK_LOGITS = 1 << 24  # at once, in a gradient too
CHUNK_MULTIPLE = 64  # tokens; the kernels' tiles


def _log_total(logits: jax.Array) -> jax.Array:
    """`logsumexp`, with the same bits for any number of rows."""
    peak = logits.max(-1, keepdims=True)
    return (peak + jnp.log(ordered_sum(lax.optimization_barrier(jnp.exp(logits - peak)))))[:, 0]


def _of_targets(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.take_along_axis(logits, targets[:, None], 1, mode="clip")[:, 0] - _log_total(logits)


def _formula(logits: jax.Array, targets: jax.Array) -> jax.Array:
    is_target = jnp.arange(logits.shape[1]) == targets[:, None]
    return jnp.where(is_target, logits, 0).sum(-1) - jax.nn.logsumexp(logits, -1)


def target_logprobs(
    head: Callable[[jax.Array, jax.Array], jax.Array],
    vocab_size: int,
    hidden: jax.Array,
    targets: jax.Array,
    count: jax.Array,
) -> jax.Array:
    """Float32 [T], for the first `count` rows of the final stream [T, D]. `head` is `Decoder.logits`.

    A negative target gives 0, and one past the vocabulary NaN.
    """
    tokens = len(hidden)
    size = min(tokens, max(1, CHUNK_LOGITS // vocab_size // CHUNK_MULTIPLE) * CHUNK_MULTIPLE)
    size = -(-tokens // -(-tokens // size))  # as many chunks, of even sizes

    @jax.checkpoint
    def in_chunk(chunk: tuple[jax.Array, ...]) -> jax.Array:
        first, rows, own_targets = chunk
        own_count = jnp.clip(count - first, 0, size)
        return with_slope_of(_formula, _of_targets)(live(head(rows, own_count), own_count), own_targets)

    rows = jnp.pad(hidden, ((0, -tokens % size), (0, 0))).reshape(-1, size, hidden.shape[1])
    chunks = jnp.arange(0, tokens, size), rows, jnp.pad(targets, (0, -tokens % size)).reshape(-1, size)
    logprobs = lax.map(in_chunk, chunks).reshape(-1)[:tokens]
    return jnp.where(targets < 0, 0, jnp.where(targets < vocab_size, logprobs, jnp.nan))
