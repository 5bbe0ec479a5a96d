"""From adjusted logits to a token: the filters, mirostat and the draw, and the sums and searches that they need.

Most rows are settled among the CANDIDATES likeliest tokens; the others search the whole vocabulary. Which of the
two a row takes depends on that row alone. `gaps` are logits less their row's largest, and -inf once dropped.

Nothing is sorted, and no bit depends on the number of rows: XLA orders a float sum differently for each shape, so
everything is summed as integers. Arrays are [R, N], and a row's single value is [R, 1].
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.sampling.batch import Integers, Reals

_MIROSTAT_SAMPLE = 100  # tokens from which version 1 estimates the Zipf exponent
CANDIDATES = 128
BLOCK = 32
_RANKS = np.arange(CANDIDATES, dtype=np.int32)[None]
_GROUP = 8  # `top_places_by_counting` ranks this many entries for each that it keeps
_DIGITS = np.array([[1, 2, 3]], np.uint32)
T = TypeVar("T")


class Draw(NamedTuple):
    token: jax.Array  # int32 [R, 1]
    probability: jax.Array  # float32 [R, 1], among the tokens that were left


def draw(
    logits: jax.Array, integers: Integers, reals: Reals, uniform: jax.Array, vocab_size: int
) -> tuple[Draw, jax.Array]:
    """Draws from padded, NaN-free float32 [R, N] logits. Also returns which rows have no distribution, bool [R, 1]."""
    values, tokens = largest(logits, CANDIDATES)
    peak = values[:, :1]
    failed = ~jnp.isfinite(peak)
    gaps = values - peak
    usable = (integers.live != 0) & ~failed

    def count_from_shape(top_k: jax.Array) -> jax.Array:
        scores = gaps / reals.filter_temperature
        top_k = jnp.where(reals.tail_free_z < 1, _tail_free_count(scores, top_k, reals.tail_free_z), top_k)
        return jnp.where(integers.mirostat == 1, _mirostat_count(scores, reals.mu, vocab_size), top_k)

    top_k = when(usable & ((reals.tail_free_z < 1) | (integers.mirostat == 1)), count_from_shape, integers.top_k)
    narrow = _draw_among_candidates(gaps, tokens, top_k, reals, uniform)
    # Tokens past the candidates cannot matter when min-p drops them and no filter needs their mass.
    past_min_p = (jnp.exp(gaps[:, -1:] / reals.filter_temperature) < reals.min_p) & (reals.top_p >= 1)
    all_seen = (top_k <= CANDIDATES) | (gaps[:, -1:] == -jnp.inf) | past_min_p
    wide = usable & (~all_seen | (reals.typical_p < 1) | (integers.mirostat == 2))

    def redraw(narrow: Draw) -> Draw:
        other = _draw_from_vocabulary(logits - peak, top_k, integers.mirostat, reals, uniform, wide)
        return Draw(*(jnp.where(wide, a, b) for a, b in zip(other, narrow, strict=True)))

    return when(wide, redraw, narrow), failed


def needs_only_candidates(integers: Integers, reals: Reals) -> jax.Array:
    """The rows whose settings alone show that `draw_plainly` gives what `draw` does, bool [R, 1]."""
    return (integers.top_k <= CANDIDATES) & (integers.mirostat == 0) & (reals.typical_p >= 1) & (reals.tail_free_z >= 1)


def draw_plainly(logits: jax.Array, top_k: jax.Array, reals: Reals, uniform: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A token by top-k, top-p and min-p alone, and the row's largest logit."""
    values, tokens = largest(logits, CANDIDATES)
    peak = values[:, :1]
    return _draw_among_candidates(values - peak, tokens, top_k, reals, uniform).token, peak


def _draw_among_candidates(
    gaps: jax.Array, tokens: jax.Array, top_k: jax.Array, reals: Reals, uniform: jax.Array
) -> Draw:
    def masses(weights: jax.Array, kept: jax.Array) -> jax.Array:
        return jnp.where(kept, weights * 2.0**23, 0).astype(jnp.int32)

    weights = jnp.exp(gaps / reals.filter_temperature)
    kept = top_k > _RANKS
    within_top_k = masses(weights, kept)
    kept &= (sum_before(within_top_k, -gaps) < _share(within_top_k, reals.top_p)) | (reals.top_p >= 1)
    final = masses(jnp.exp(gaps / reals.temperature), kept & (weights >= reals.min_p))
    # Tokens lie in the order of their ids on both paths, so rounding that swaps two ranks changes no draw.
    offset = _point(final, uniform) - sum_before(final, tokens)
    hit = (offset >= 0) & (offset < final)
    return Draw(row_sum(jnp.where(hit, tokens, 0)), row_sum(jnp.where(hit, final, 0)) / row_sum(final))


def _draw_from_vocabulary(
    gaps: jax.Array, top_k: jax.Array, mirostat: jax.Array, reals: Reals, uniform: jax.Array, wide: jax.Array
) -> Draw:
    def cut(used: jax.Array, keep: Callable[[jax.Array], jax.Array], gaps: jax.Array) -> jax.Array:
        return when(used & wide, lambda gaps: jnp.where(keep(gaps) | ~(used & wide), gaps, -jnp.inf), gaps)

    def typical(gaps: jax.Array) -> jax.Array:
        surprise = _surprise(gaps, reals.filter_temperature)
        probability = jnp.exp(-surprise)
        entropy, masses = fraction_sum(jnp.where(probability > 0, probability * surprise, 0)), _masses(probability)
        return leading(-jnp.abs(surprise - entropy), masses, _share(masses, reals.typical_p))

    def nucleus(gaps: jax.Array) -> jax.Array:
        masses = _masses(jnp.exp(-_surprise(gaps, reals.filter_temperature)))
        return leading(gaps, masses, _share(masses, reals.top_p))

    gaps = cut(top_k < gaps.shape[1], lambda gaps: leading(gaps, jnp.ones_like(top_k), top_k), gaps)
    gaps = cut(reals.top_p < 1, nucleus, cut(reals.typical_p < 1, typical, gaps))
    gaps = gaps - gaps.max(axis=1, keepdims=True)  # typical sampling may drop the likeliest token
    weights = jnp.exp(gaps / reals.temperature)
    total = fraction_sum(weights)
    kept = jnp.exp(gaps / reals.filter_temperature) >= reals.min_p
    kept &= (mirostat != 2) | (weights >= jnp.minimum(total * jnp.exp2(-reals.mu), 1))
    final = _masses(jnp.where(kept, weights / total, 0))
    token = jnp.maximum(locate(final, _point(final, uniform)), 0)
    return Draw(token, pick(final, token) / row_sum(final))


def _surprise(gaps: jax.Array, temperature: jax.Array) -> jax.Array:
    scores = (gaps - gaps.max(axis=1, keepdims=True)) / temperature
    return jnp.log(fraction_sum(jnp.exp(scores))) - scores


def _masses(probability: jax.Array) -> jax.Array:
    return (probability * 2.0**30 + 0.5).astype(jnp.int32)


def _share(masses: jax.Array, fraction: jax.Array) -> jax.Array:
    total = row_sum(masses)
    return jnp.clip(jnp.ceil(total * fraction).astype(jnp.int32), 1, total)


def _point(masses: jax.Array, uniform: jax.Array) -> jax.Array:
    total = row_sum(masses)
    return jnp.minimum((total * uniform).astype(jnp.int32), total - 1)


def _tail_free_count(scores: jax.Array, top_k: jax.Array, z: jax.Array) -> jax.Array:
    """Cuts where the sorted probabilities' absolute second differences have summed to more than `z` of their total."""
    present = (top_k > _RANKS) & (scores > -jnp.inf)
    masses = jnp.where(present, jnp.exp(scores) * 2.0**23, 0).astype(jnp.int32)
    bends = jnp.where(present[:, 2:], jnp.abs(masses[:, :-2] - 2 * masses[:, 1:-1] + masses[:, 2:]), 0)
    total = row_sum(bends)
    within = row_sum(sum_before(bends) + bends <= total * z)
    return jnp.where(total > 0, jnp.maximum(within, 1), top_k)


def _mirostat_count(scores: jax.Array, mu: jax.Array, vocab_size: int) -> jax.Array:
    """The top-k that gives a surprise of `mu` bits under the Zipf law that fits the likeliest tokens."""
    rank_steps = np.diff(np.log(np.arange(1, _MIROSTAT_SAMPLE + 1))).astype(np.float32)
    present = scores[:, 1:_MIROSTAT_SAMPLE] > -jnp.inf
    drops = jnp.minimum((scores[:, : _MIROSTAT_SAMPLE - 1] - scores[:, 1:_MIROSTAT_SAMPLE]) / 256, 1)
    sums = fraction_sum(jnp.concatenate([jnp.where(present, rank_steps * by, 0) for by in (drops, rank_steps)]))
    exponent = 256 * sums[: len(scores)] / sums[len(scores) :]
    excess = jnp.where(exponent == 1, 1e-6, exponent - 1)
    count = (excess * jnp.exp2(mu) / -jnp.expm1(-excess * np.float32(np.log(vocab_size)))) ** (1 / exponent)
    return jnp.where(count >= 1, jnp.minimum(count, 2.0**30), 1).astype(jnp.int32)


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
