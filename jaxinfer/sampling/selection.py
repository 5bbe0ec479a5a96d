"""Sums and searches along a vocabulary that need no sort, and whose bits do not depend on the number of rows.

XLA orders a float sum differently for each shape, so everything is summed as integers. Arrays are [R, N], and a
row's single value is [R, 1].
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

CANDIDATES = 128
BLOCK = 32
_GROUP = 8  # `top_places_by_counting` ranks this many entries for each that it keeps
_DIGITS = np.array([[1, 2, 3]], np.uint32)
T = TypeVar("T")


def when(needed: jax.Array, change: Callable[[T], T], value: T) -> T:
    """Skips `change` unless some row needs it. It must leave the other rows as they are.

    On a GPU it must hold no loop: XLA keeps a branch on the card, in a CUDA graph, only if there is none inside.
    """
    return lax.cond(needed.any(), change, lambda same: same, value)


def padded(logits: jax.Array) -> jax.Array:
    """Whole blocks, at least CANDIDATES wide, filled up with impossible tokens."""
    size = logits.shape[1]
    extra = max(-size % BLOCK, CANDIDATES - size)
    return lax.pad(logits, np.float32(-np.inf), [(0, 0, 0), (0, extra, 0)]) if extra else logits


def pick(values: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(values, index, axis=1, mode="promise_in_bounds")


def row_sum(values: Any) -> jax.Array:
    return jnp.sum(values, axis=1, keepdims=True, dtype=jnp.int32)


def fraction_sum(values: jax.Array) -> jax.Array:
    """The float32 sum of up to 2**19 values in [0, 1], each cut off after 36 binary places."""
    digits = []
    for _ in range(3):
        values = values * 4096
        digits.append(values.astype(jnp.int32))
        values = values - digits[-1]
    high, middle, low = (row_sum(digit).astype(jnp.float32) for digit in digits)
    return (high + (middle + low / 4096) / 4096) / 4096


def _ordered(values: jax.Array) -> jax.Array:
    """Int32 keys in the order that `lax.top_k` gives floats, with -0 below 0."""
    bits = lax.bitcast_convert_type(values, jnp.int32)
    return jnp.where(bits < 0, bits ^ np.int32(2**31 - 1), bits)


def first_largest(values: jax.Array) -> jax.Array:
    return jnp.argmax(_ordered(values), axis=1, keepdims=True).astype(jnp.int32)


def top_places_by_counting(keys: jax.Array, count: int) -> jax.Array:
    """The places of the `count` largest int32 keys, as `lax.top_k` orders them. A key's rank is how many precede it."""
    rows, size = keys.shape
    places = lax.broadcasted_iota(jnp.int32, keys.shape, 1)
    if size > count * _GROUP:  # counting takes the square of the size, so only the best groups take part
        groups = lax.pad(keys, np.int32(-(2**31)), [(0, 0, 0), (0, -size % _GROUP, 0)]).reshape(rows, -1, _GROUP)
        best = top_places_by_counting(groups.max(axis=2), count)[:, :, None]
        keys = pick(groups, best).reshape(rows, -1)
        places = (best * _GROUP + np.arange(_GROUP, dtype=np.int32)).reshape(rows, -1)
    own, other = keys[:, :, None], keys[:, None]
    ranks = jnp.where(places[:, None] < places[:, :, None], other >= own, other > own).sum(axis=2, dtype=jnp.int32)
    has_rank = ranks[:, None] == lax.iota(jnp.int32, count)[:, None]
    return jnp.where(has_rank, places[:, None], 0).sum(axis=2, dtype=jnp.int32)


def _top_places(values: jax.Array, count: int) -> jax.Array:
    """Before jax 0.12, a GPU's `lax.top_k` is CUB's sort, which no CUDA graph can hold, so the host would wait."""
    return lax.platform_dependent(
        cuda=lambda: top_places_by_counting(_ordered(values), count), default=lambda: lax.top_k(values, count)[1]
    )


def largest(logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The `count` largest of padded logits in falling order, and their tokens. They lie in the `count` best blocks."""
    rows, size = logits.shape
    if size <= count * BLOCK:
        tokens = _top_places(logits, count)
        return pick(logits, tokens), tokens
    blocks = logits.reshape(rows, -1, BLOCK)
    best = _top_places(blocks.max(axis=2), count)
    values = pick(blocks, best[:, :, None]).reshape(rows, -1)
    places = _top_places(values, count)
    return pick(values, places), pick(best, lax.div(places, BLOCK)) * BLOCK + (places & BLOCK - 1)


def sum_before(masses: jax.Array, order: jax.Array | None = None) -> jax.Array:
    """For each entry of a short int32 row, the sum of those that come before it by `order`, or else by place."""
    order = lax.iota(jnp.int32, masses.shape[1])[None] if order is None else order
    return jnp.sum(jnp.where(order[:, :, None] < order[:, None], masses[:, :, None], 0), axis=1, dtype=jnp.int32)


def leading(scores: jax.Array, masses: jax.Array, target: jax.Array) -> jax.Array:
    """Marks the fewest highest scores, ties included, whose int32 masses reach `target`, two bits at a time."""
    bits = lax.bitcast_convert_type(scores, jnp.uint32)
    sign = np.uint32(1 << 31)
    keys = jnp.where(bits > sign, ~bits, bits | sign)  # ordered as the floats are, with -0 as 0

    def refine(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        found, trials = bounds
        above = jnp.where(keys[:, None] >= trials[:, :, None], masses[:, None], 0).sum(2, dtype=jnp.int32)
        found = jnp.where(above >= target, trials, found).max(1, keepdims=True)
        # The place comes from the first trial's lowest bit and not from the step, so all steps share their kernels.
        return found, found | ((trials & -trials)[:, :1] >> 2) * _DIGITS

    def search(unroll: bool) -> jax.Array:
        start = jnp.zeros(target.shape, jnp.uint32)
        return lax.fori_loop(0, 16, refine, (start, start | _DIGITS << 30), unroll=unroll)[0]

    return keys >= lax.platform_dependent(cuda=lambda: search(True), default=lambda: search(False))


def locate(masses: jax.Array, point: jax.Array) -> jax.Array:
    """The entry that covers `point` when the int32 masses are laid end to end."""
    if masses.shape[1] <= CANDIDATES:
        return row_sum(sum_before(masses) <= point) - 1
    blocks = masses.reshape(len(masses), -1, BLOCK)
    totals = blocks.sum(axis=2, dtype=jnp.int32)
    passed = lax.cumsum(totals, axis=1) <= point
    block = jnp.minimum(row_sum(passed), totals.shape[1] - 1)
    return block * BLOCK + locate(pick(blocks, block[:, :, None])[:, 0], point - row_sum(jnp.where(passed, totals, 0)))
