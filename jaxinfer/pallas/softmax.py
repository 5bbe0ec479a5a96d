"""The online softmax, in plain `jnp` that every lowering shares. Queries lie along the last axis.

It is built so that a query's bits cannot depend on the tile that it is in. Scores are in units of log 2 and the running
peak is a whole number, so every rescaling is by a power of two and is exact, fused with the following sum or not. And
the weights are summed as integers, so the order in which a compiler adds them makes no difference.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

Maximum = Callable[[Any, Any], jax.Array]
Reduce = Callable[[jax.Array], jax.Array]  # over the keys

NO_PEAK = -1e30
_HEADROOM = 14  # weights go up to 2**14 and not to 1, so that f16 holds far smaller ones
_COUNTS = 2.0**10  # 64 weights, counted in these fractions, fit an int32


class Softmax(NamedTuple):
    peak: jax.Array  # [1, Q]: a weight is 2 ** (score - peak)
    total: jax.Array  # [1, Q]
    weighted: Any  # [D, Q], or a list of such chunks of the channels


def exact_exp2(exponent: jax.Array) -> jax.Array:
    """2 to the power of an int32 from -126 to 127, as float32; -127 gives 0."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def _factor(old: jax.Array, new: jax.Array, maximum: Maximum) -> jax.Array:
    return exact_exp2(maximum(old - new, -127.0).astype(jnp.int32))


def empty(dim: int, queries: int) -> Softmax:
    zeros = jnp.zeros((1, queries), jnp.float32)
    return Softmax(jnp.full_like(zeros, NO_PEAK), zeros, jnp.zeros((dim, queries), jnp.float32))


def weigh(
    state: Softmax, scores: jax.Array, ceiling: Reduce, add_up: Reduce, maximum: Maximum = jnp.maximum
) -> tuple[jax.Array, ...]:
    """For up to 64 keys: the new peak, their f16 weights, the factor for the old sums, and the new total.

    `ceiling` is the largest score, rounded up.
    """
    peak = maximum(state.peak, ceiling(scores) - _HEADROOM)
    # The bound matters only for scores so large that float32 rounds the headroom.
    weights = jnp.exp2(jnp.where(scores - peak > _HEADROOM, _HEADROOM, scores - peak)).astype(jnp.float16)
    counted = add_up((weights.astype(jnp.float32) * _COUNTS + 0.5).astype(jnp.int32))
    kept = _factor(state.peak, peak, maximum)
    return peak, weights, kept, state.total * kept + counted.astype(jnp.float32) * (1 / _COUNTS)


def weigh_columns(state: Softmax, scores: jax.Array) -> tuple[jax.Array, ...]:
    """`weigh`, for scores [keys, Q]."""
    return weigh(state, scores, lambda x: jnp.ceil(x.max(0, keepdims=True)), lambda x: x.sum(0, keepdims=True))


def merge(first: Softmax, second: Softmax, maximum: Maximum = jnp.maximum) -> Softmax:
    peak = maximum(first.peak, second.peak)
    a, b = _factor(first.peak, peak, maximum), _factor(second.peak, peak, maximum)
    weighted = jax.tree.map(lambda x, y: x * a + y * b, first.weighted, second.weighted)
    return Softmax(peak, first.total * a + second.total * b, weighted)


def finish(state: Softmax) -> tuple[jax.Array, jax.Array]:
    """The result [D, Q] and the natural log of the softmax's sum [1, Q]: zeros and -inf if nothing was visible."""
    log_total = (state.peak + jnp.log2(state.total)) * 0.6931471805599453
    return state.weighted / jnp.where(state.total == 0, 1.0, state.total), log_total
