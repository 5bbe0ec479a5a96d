"""Split attention in Mosaic GPU, for cards from sm_75 on, straight from the pages of every cache format.

A program has one token and up to 8 heads that share a KV head. The earlier pages are dealt to 32 lanes, each a warp
with its own softmax, so one sequence with 8 KV heads keeps 256 warps busy. One more program takes the exact tokens: the
sinks and the token's own page. A second kernel merges these parts in a fixed order.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.cache.pool import PagePool
from jaxinfer.config import PAGE_TOKENS, SINK_TOKENS
from jaxinfer.pallas import softmax, unpack
from jaxinfer.pallas.mosaic import pages as mosaic_pages
from jaxinfer.pallas.mosaic.rows import Launch
from jaxinfer.pallas.mosaic.warps import THREADS, Ref, Warps, half_bits, maximum, pair_places, to_words, zip_halves
from jaxinfer.pallas.softmax import Softmax
from jaxinfer.pallas.tiles import DECODE_TOKENS

_LANES = 32
_HEADS = 8  # the tensor cores' narrow side
_NARROW = 128  # up to this head size a page's values fit the registers beside its keys, so they are loaded early
_merge = partial(softmax.merge, maximum=maximum)


class Tokens(NamedTuple):
    """Every field is int32 [T], and each index is in range."""

    sequence: Ref
    position: Ref
    own: Ref  # the entry of the own pages that holds it
    first: Ref  # the earlier pages that it sees are among those from here
    end: Ref  # up to here; -1 for padding


class _Inputs(NamedTuple):
    q: Ref
    tokens: Tokens
    own: tuple[Ref, Ref] | None  # f16 [U, Hkv, D, 64] and [U, Hkv, 64, D]
    pool: PagePool  # without its tails
    table: Ref
    slot: Ref  # int32 [1]


def _rotate(warps: Warps, x: jax.Array, dim: int, first: int, count: int, distance: int) -> jax.Array:
    """`cache.codec.hadamard` of channels that lie along x's first axis, but for the bits from `first` on.

    Those tell apart `count` threads, `distance` apart.
    """
    size = dim & -dim
    for bit in (1 << level for level in range(size.bit_length() - 1)):
        if first <= bit < first * count:
            apart = bit // first * distance
            x = warps.exchange(x, apart) + jnp.where(warps.thread & apart == 0, x, -x)
        else:
            apart, numbers = bit if bit < first else bit // count, np.arange(len(x))
            order = np.where(numbers & apart, numbers + len(x), numbers)
            other = warps.pick(x, numbers ^ apart)
            x = warps.move(lambda *both, order=order: np.concatenate(both)[order], other + x, other - x)
    return x * size**-0.5


class _Program:
    """In scores and sums, a thread has the two heads from `2 * quarter` on. In the queries it has head `octet`."""

    def __init__(
        self, window: int | None, scale: float, warps: Warps, program: tuple[jax.Array, ...], refs: _Inputs
    ) -> None:
        self.window, self.scale, self.warps, self.refs, self.pool = window, scale, warps, refs, refs.pool
        self.index, self.token = program[2], Tokens(*(field[program[2]] for field in refs.tokens))
        self.dim, self.slot = refs.pool.head_dim, jnp.clip(refs.slot[0], 0, refs.pool.keys.shape[1] - 1)
        group = refs.q.shape[1] // refs.pool.kv_heads
        self.kv_head, skipped = (
            lax.div(program[1], -(-group // _HEADS)),
            lax.rem(program[1], -(-group // _HEADS)) * _HEADS,
        )
        self.head, self.heads = self.kv_head * group + skipped, group - skipped

    def queries(self, rotated: bool) -> jax.Array:
        """Words [1, padded D / 8]."""
        warps, quarter = self.warps, mosaic_pages.padded(self.dim) // 4
        first, starts = warps.quarter * quarter, np.arange(0, quarter, 4)
        exists = (warps.constants(starts) + first < self.dim) & (warps.octet < self.heads)
        q = warps.move(
            np.ravel, warps.load(self.refs.q, (self.index, self.head + warps.octet), first, starts, 4, exists)
        )
        q = _rotate(warps, q, self.dim, quarter, 4, 1) * (self.scale * unpack.PAGE_UNIT) if rotated else q * self.scale
        return warps.pick(to_words(warps, unpack.to_f16(q)), None)

    def empty(self) -> Softmax:
        zeros = self.warps.zeros
        return Softmax(zeros(2) + softmax.NO_PEAK, zeros(2), zeros(mosaic_pages.padded(self.dim) // 8, 2))

    def _over_keys(self, combine: Callable[[Any, Any], Any], x: jax.Array) -> jax.Array:
        x = self.warps.fold(combine, x)
        for distance in (4, 8, 16):
            x = combine(x, self.warps.exchange(x, distance))
        return x

    def _ceiling(self, scores: jax.Array) -> jax.Array:
        largest = self._over_keys(maximum, scores)
        nearest = lax.round(largest, lax.RoundingMethod.TO_NEAREST_EVEN)  # this lowering has no `ceil`
        return jnp.where(nearest < largest, nearest + 1, nearest)

    def _add_product(self, sums: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        """In place: a wide head's product would not fit the registers beside its sums."""
        return self.warps.pick(self.warps.multiply(self.warps.pick(sums, None), a, b), 0)

    def absorb(
        self,
        state: Softmax,
        q: jax.Array,
        keys: jax.Array,
        read_values: Callable[[], jax.Array],
        page: Any,
        held: Any,
        span: tuple[Any, Any],
    ) -> Softmax:
        """The page's tokens count where it is `held`, and their positions are in `span` and in the window."""
        warps = self.warps
        positions = warps.constants(np.arange(8)[:, None].repeat(2, 1)) + (page * PAGE_TOKENS + warps.octet * 8)
        visible = (positions >= span[0]) & (positions < span[1]) & held
        if self.window is not None:
            visible &= self.token.position - positions < self.window
        scores = jnp.where(visible, self._add_product(warps.zeros(len(keys), 2), keys, q), -jnp.inf)
        peak, weights, kept, total = softmax.weigh(
            state, scores, self._ceiling, partial(self._over_keys, jnp.add), maximum
        )
        # Transposed, word r of a thread has tokens r and 8 + r of its quarter.
        bits = half_bits(weights)
        words = warps.transpose(warps.pick(bits, np.s_[:, 0]) | warps.pick(bits, np.s_[:, 1]) << 16)
        both = zip_halves(*(warps.pick(words, places) for places in pair_places(8)))
        operand = warps.move(lambda *both: np.concatenate(both)[None], *both)
        return Softmax(peak, total, self._add_product(state.weighted * kept, read_values(), operand))

    def _locate(self, entry: Any, wanted: Any) -> tuple[tuple[Any, ...], jax.Array]:
        """The index in the pool of an entry of the page table, and whether to read there."""
        page = self.warps.pick(self.warps.load(self.refs.table, (self.token.sequence,), entry, 0, 1, wanted), 0)
        return (page, self.slot, self.kv_head), (page >= 0) & (page < self.pool.pages) & wanted

    def _exact(self, plane: Ref, at: tuple[Any, ...], held: Any) -> jax.Array:
        return mosaic_pages.halves(self.warps, plane, at, held, plane.shape[-2:])

    def lane(self, lane: jax.Array) -> Softmax:
        warps, pool, format, token = self.warps, self.pool, self.pool.format, self.token
        q, span = self.queries(format.quantized), (format.sink_pages * SINK_TOKENS, token.position)

        def absorb_page(turn: jax.Array, state: Softmax) -> Softmax:
            page = turn * _LANES + lane
            at, held = self._locate(page + format.sink_pages, (page >= token.first) & (page < token.end))

            def read(plane: Ref, ranges: Ref, bits: int) -> jax.Array:
                if format.quantized:
                    return mosaic_pages.quantized(warps, plane, ranges, at, held, bits)
                return self._exact(plane, at, held)

            keys = read(pool.keys, pool.key_ranges, format.key_bits)
            values = cache(partial(read, pool.values, pool.value_ranges, format.value_bits))
            if self.dim <= _NARROW:
                values()
            return self.absorb(state, q, keys, values, page, held, span)

        turns = lax.div(token.first, _LANES), lax.div(token.end + _LANES - 1, _LANES)
        state = lax.fori_loop(*turns, absorb_page, self.empty())
        if not format.quantized:
            return state
        return state._replace(weighted=_rotate(warps, state.weighted, self.dim, 8, 8, 4) * unpack.PAGE_UNIT)

    def exact(self) -> Softmax:
        """The sinks and the token's own page."""
        warps, token, state, q = self.warps, self.token, self.empty(), self.queries(False)
        if self.refs.own is not None:
            at = token.own, self.kv_head
            keys, values = self._exact(self.refs.own[0], at, True), partial(self._exact, self.refs.own[1], at, True)
            state = self.absorb(
                state, q, keys, values, lax.div(token.position, PAGE_TOKENS), True, (0, token.position + 1)
            )
        if not self.pool.format.quantized:
            return state
        at, held = self._locate(0, token.position >= PAGE_TOKENS)  # until then they are in the own page
        keys = mosaic_pages.vectors(warps, self.pool.keys, at, held, SINK_TOKENS, self.dim)
        shape, start = (SINK_TOKENS, self.dim), SINK_TOKENS * self.dim // 2
        values = partial(mosaic_pages.halves, warps, self.pool.keys, at, held, shape, start)
        return self.absorb(state, q, warps.pick(keys, np.arange(8) % SINK_TOKENS), values, 0, held, (0, SINK_TOKENS))

    def write(self, parts: Softmax, part: Any, state: Softmax, wanted: Any) -> None:
        warps, pair = self.warps, np.arange(2)
        at = self.index, self.head + 2 * warps.quarter, part
        exists = (warps.constants(pair) + 2 * warps.quarter < self.heads) & wanted
        for plane, values in (parts.peak, state.peak), (parts.total, state.total):
            warps.store(plane, at, 0, pair * plane.shape[2], values, exists & (warps.octet == 0))
        places = mosaic_pages.row_numbers(self.dim)[:, None] + pair * math.prod(parts.weighted.shape[2:])
        warps.store(parts.weighted, at, warps.octet * 8, places, state.weighted, exists)


def _parts_kernel(
    window: int | None, scale: float, warps: Warps, program: tuple[jax.Array, ...], refs: _Inputs, parts: Softmax
) -> None:
    this, first_lane = _Program(window, scale, warps, program, refs), program[0] * 4
    lane = first_lane + warps.warp
    pl.when(first_lane < jnp.minimum(this.token.end, _LANES))(lambda: this.write(parts, lane, this.lane(lane), True))
    pl.when((first_lane == _LANES) & (this.token.end >= 0))(
        lambda: this.write(parts, _LANES, this.exact(), warps.warp == 0)
    )


def _merge_kernel(warps: Warps, program: tuple[jax.Array, ...], refs: tuple, outputs: tuple[Ref, Ref]) -> None:
    """A thread has a channel."""
    (parts, ends), at, numbers = refs, (program[2], program[1]), np.arange(_LANES + 1)
    channel = program[0] * THREADS + warps.thread
    end, is_channel = ends[at[0]], channel < outputs[0].shape[2]

    @pl.when(end >= 0)
    def _() -> None:
        written = warps.constants(numbers % _LANES // 4 * 4 - (numbers == _LANES)) < end
        peak, total = (warps.load(plane, at, 0, numbers, 1, written) for plane in (parts.peak, parts.total))
        weighted = warps.load(parts.weighted, at, channel, numbers * parts.weighted.shape[3], 1, written & is_channel)
        state = Softmax(*(warps.move(np.ravel, field) for field in (peak, total, weighted)))
        state = state._replace(peak=jnp.where(written, state.peak, softmax.NO_PEAK))
        lanes, exact = (Softmax(*(warps.pick(field, part) for field in state)) for part in (np.s_[:_LANES], _LANES))
        out, log_total = softmax.finish(_merge(warps.fold(_merge, lanes), exact))
        warps.store(outputs[0], at, channel, 0, out, is_channel)
        warps.store(outputs[1], at, 0, 0, log_total, channel == 0)


def attend(
    launch: Launch,
    q: jax.Array,
    tokens: Tokens,
    own: tuple[jax.Array, jax.Array] | None,
    pool: PagePool,
    table: jax.Array,
    slot: jax.Array,
    window: int | None,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    """The result for q [T, H, D], and the log of its softmax sum [T, H]. The pool must hold every earlier page."""
    (count, heads, dim), pool = q.shape, pool.replace(tail_keys=None, tail_values=None)
    size = min(count, DECODE_TOKENS)  # at a time, so that the parts take little memory

    def floats(*shape: int) -> Any:
        return jax.ShapeDtypeStruct((size, heads, *shape), jnp.float32)

    def some(inputs: tuple[jax.Array, Tokens]) -> tuple[jax.Array, jax.Array]:
        parts = launch(
            f"attend_{pool.format.name}",
            partial(_parts_kernel, window, scale * math.log2(math.e)),
            (_LANES // 4 + 1, pool.kv_heads * -(-heads // pool.kv_heads // _HEADS), size),
            _Inputs(*inputs, own, pool, table, slot.reshape(1)),
            Softmax(floats(_LANES + 1), floats(_LANES + 1), floats(_LANES + 1, mosaic_pages.padded(dim))),
        )
        grid = -(-dim // THREADS), heads, size
        return launch("merge_parts", _merge_kernel, grid, (parts, inputs[1].end), (floats(dim), floats()))

    return map_in_groups(some, (q, tokens), size, padding=-1)


def map_in_groups(function: Callable[[Any], Any], arrays: Any, size: int, padding: int = 0) -> Any:
    """Calls `function` on `size` rows of a pytree at a time, and joins the results. The last group is padded."""
    count = len(jax.tree.leaves(arrays)[0])

    def in_groups(x: jax.Array) -> jax.Array:
        widths = [(0, -count % size)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, widths, constant_values=padding).reshape(-1, size, *x.shape[1:])

    groups = lax.map(function, jax.tree.map(in_groups, arrays))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], groups)
