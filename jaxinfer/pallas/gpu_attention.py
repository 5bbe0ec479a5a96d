"""Paged attention for NVIDIA cards, straight from the pages of every cache format.

A program has one KV head and a tile of queries, which are (token, head) pairs of one sequence and one page. Keys and
values are the tensor cores' first operand and are unpacked in registers; queries lie along the narrow side.

The earlier pages are dealt, two at a time, to a fixed number of lanes. Each lane has its own softmax, and they merge in
order, followed by the exact tokens: the sinks and the query's own page. For a few tokens each lane is a program; for
many, one program walks through the lanes. A second kernel does what merging is left. The bits are the same either way,
and scratch memory does not grow with the context.
"""

import math
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.config import PAGE_TOKENS, SINK_TOKENS
from jaxinfer.pallas import gpu_pages, page_codec, softmax, unpack
from jaxinfer.pallas.gpu_pages import KEYS, VALUES, Place
from jaxinfer.pallas.ragged import Batch, find_piece, most_pieces, page_id
from jaxinfer.pallas.softmax import Softmax
from jaxinfer.pallas.tiles import DECODE_TOKENS, Tuning
from jaxinfer.pallas.triton import Ref, dot, iota, launch, load, power_of_two, store
from jaxinfer.quant.gpu_layout import in_dot_order
from jaxinfer.quant.kv import PagePool

_DEAL = 2  # consecutive pages of a lane
_SINK_ROWS = 16  # the least that a dot product takes
_RANGE_COPIES = 4  # a load is prefetched only if each thread has 32 bits of it
_IDLE = -1.0  # the `total` of a lane with no pages, whose other results are not written


class _Inputs(NamedTuple):
    q: Ref
    new: tuple[Ref, Ref] | None
    pool: PagePool
    batch: Batch
    slot: Ref  # int32 [1]


class _Plan(NamedTuple):
    rows: int  # queries in a tile
    own_rows: int  # of their own page, read at once; all 64, in float32, would spill registers
    lanes: int
    window: int | None
    scale: float  # with the factor that makes scores powers of two
    interpret: bool


class _Tile:
    """One program's queries, and their softmax over each part of the context."""

    def __init__(self, plan: _Plan, refs: _Inputs, program: tuple[jax.Array, ...]) -> None:
        self.plan, self.refs, self.pool = plan, refs, refs.pool
        self._absorb = partial(softmax.absorb, partial(dot, interpret=plan.interpret))
        tokens, heads, self.dim = refs.q.shape
        self.group, self.padded = heads // refs.pool.kv_heads, power_of_two(self.dim)
        self.piece = find_piece(refs.batch, program[0], tokens, self.group, plan.rows)
        self.place = Place(refs.batch, self.piece, gpu_pages.read_slot(refs.slot, refs.pool.keys), program[1])

    def index(self) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        """Each query's token and head, and whether it exists: [1, Q]."""
        rows = self.piece.first_row + iota((1, self.plan.rows), 1)
        positions, heads = lax.div(rows, self.group), self.place.head * self.group + lax.rem(rows, self.group)
        return (positions + self.piece.shift, heads), positions < self.piece.end

    def _queries(self) -> jax.Array:
        """float32 [Q, padded D]."""
        (tokens, heads), exists = self.index()
        channels = iota((1, self.padded), 1)
        return load(self.refs.q, (tokens.T, heads.T, channels), exists.T & (channels < self.dim))

    def _visible(self, positions: jax.Array) -> jax.Array:
        """Keys' positions [n, 1] to [n, Q]."""
        distance = self.index()[0][0] - self.piece.shift - positions
        return distance >= 0 if self.plan.window is None else (distance >= 0) & (distance < self.plan.window)

    def empty(self) -> Softmax:
        return softmax.empty(self.padded, self.plan.rows)

    def page_span(self) -> tuple[jax.Array, jax.Array]:
        """The first and one past the last of the earlier pages that the pool holds and the window reaches."""
        table, skipped = self.refs.batch.pages, self.pool.format.sink_pages
        pages = lax.iota(jnp.int32, power_of_two(table.shape[1]))
        wanted = (pages < self.piece.page) & (pages + skipped < table.shape[1])
        if self.plan.window is not None:
            wanted &= (pages + 1) * PAGE_TOKENS > lax.div(self.piece.first_row, self.group) - self.plan.window + 1
        wanted &= load(table, (self.piece.sequence, pages + skipped), wanted) >= 0
        return jnp.where(wanted, pages, self.piece.page).min(), jnp.where(wanted, pages + 1, 0).max()

    def lane_steps(self, lane: jax.Array, span: tuple[jax.Array, jax.Array]) -> list[jax.Array]:
        """How many of a lane's pages come before each end of the span."""
        turn = _DEAL * self.plan.lanes
        return [lax.div(end, turn) * _DEAL + jnp.clip(lax.rem(end, turn) - lane * _DEAL, 0, _DEAL) for end in span]

    def page_queries(self) -> jax.Array:
        """f16 [padded D, Q], as the pages' keys want them."""
        if not self.pool.format.quantized:
            return page_codec.to_f16(self._queries() * self.plan.scale).T
        rotated = page_codec.hadamard(self._queries(), self.dim, self.plan.scale * unpack.PAGE_UNIT)
        return in_dot_order(page_codec.to_f16(rotated)).T

    def _read_page(self, page: jax.Array, held: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Keys [64, D] and values [D, 64]. If quantized, all but values' channels are `in_dot_order`."""
        pool, at = self.pool, (page, self.place.slot, self.place.head)

        def block(plane: Ref, *shape: int) -> jax.Array:
            rows, columns = iota(shape, 0), iota(shape, 1)
            return load(plane, (*at, rows, columns), held & (rows < plane.shape[3]) & (columns < plane.shape[4])).T

        if not pool.format.quantized:
            return block(pool.keys, self.padded, PAGE_TOKENS), block(pool.values, PAGE_TOKENS, self.padded)

        def unpacked(plane: Ref, ranges: Ref, bits: int, rows: int, columns: int) -> jax.Array:
            def spread(which: int) -> jax.Array:
                inner = jnp.broadcast_to(iota((1, columns), 1), (_RANGE_COPIES, columns))
                copies = in_dot_order(load(ranges, (*at, which, inner), held & (inner < ranges.shape[4])))
                return jnp.broadcast_to(copies, (rows // _RANGE_COPIES, *copies.shape)).reshape(rows, columns)

            return unpack.page(block(plane, columns * bits // 32, rows), spread(0), spread(1), bits)

        keys = unpacked(pool.keys, pool.key_ranges, pool.format.key_bits, PAGE_TOKENS, self.padded)
        values = unpacked(pool.values, pool.value_ranges, pool.format.value_bits, self.padded, PAGE_TOKENS)
        return in_dot_order(keys, 0), values

    def lane(self, lane: jax.Array, steps: list[jax.Array], q: jax.Array) -> Softmax:
        format = self.pool.format
        offsets = iota((PAGE_TOKENS, 1), 0)
        if format.quantized:
            offsets = in_dot_order(offsets, 0)

        def absorb_page(step: jax.Array, state: Softmax) -> Softmax:
            page = (lax.div(step, _DEAL) * self.plan.lanes + lane) * _DEAL + lax.rem(step, _DEAL)
            index, held = page_id(self.refs.batch, self.piece.sequence, page + format.sink_pages, self.pool.pages)
            positions = page * PAGE_TOKENS + offsets
            visible = held & (positions >= format.sink_pages * SINK_TOKENS)
            if self.plan.window is not None:
                visible &= self._visible(positions)
            return self._absorb(state, q, *self._read_page(index, held), visible)

        return lax.fori_loop(steps[0], steps[1], absorb_page, self.empty())

    def exact(self) -> Softmax:
        """The sinks and the queries' own page."""
        pool, new, state, size = self.pool, self.refs.new, self.empty(), self.plan.own_rows
        q = page_codec.to_f16(self._queries() * self.plan.scale).T

        def sinks() -> Softmax:
            (keys, held), (values, _) = (gpu_pages.read_sinks(pool, p, self.place, _SINK_ROWS) for p in (KEYS, VALUES))
            positions = iota(keys.shape, 0)
            visible = held & (positions < SINK_TOKENS) & self._visible(positions)
            return self._absorb(self.empty(), q, keys, values.T, visible)

        def own_rows(carry: tuple[jax.Array, Softmax]) -> tuple[jax.Array, Softmax]:
            assert new is not None
            place = self.place._replace(first=carry[0] * size, rows=size)
            planes, quantized = gpu_pages.open_planes(pool), pool.format.quantized
            keys, values = (gpu_pages.own_rows(planes[p], new[p], p, quantized, place) for p in (KEYS, VALUES))
            return carry[0] + 1, self._absorb(carry[1], q, keys, values.T, self._visible(start + place.offsets()))

        if new is not None:  # Triton would prefetch for a `fori_loop`, in more shared memory than there is
            start = self.piece.page * PAGE_TOKENS
            turns = lax.div(self.piece.end - start + size - 1, size)
            state = lax.while_loop(lambda carry: carry[0] < turns, own_rows, (jnp.int32(0), state))[1]
        if not pool.format.quantized:
            return state
        # In the first page, the sinks are among the own page's tokens.
        return lax.cond(self.piece.page > 0, lambda: softmax.merge(state, sinks()), lambda: state)


def _parts_kernel(plan: _Plan, program: tuple[jax.Array, ...], refs: _Inputs, parts: Softmax) -> None:
    """The last part is the exact tokens. The others are a lane each, or else the first is all lanes."""
    tile, part, last = _Tile(plan, refs, program), program[2], parts.total.shape[0] - 1

    def write(state: Softmax) -> None:
        index, exists = tile.index()
        store(parts.peak, (part, *index), state.peak, exists)
        store(parts.total, (part, *index), state.total, exists)
        store(parts.weighted, (part, *index, iota(state.weighted.shape, 0)), state.weighted, exists)

    def write_idle() -> None:
        index, exists = tile.index()
        store(parts.total, (part, *index), jnp.full(exists.shape, _IDLE, jnp.float32), exists)

    def one_lane() -> None:
        steps = tile.lane_steps(part, tile.page_span())
        lax.cond(steps[0] < steps[1], lambda: write(tile.lane(part, steps, tile.page_queries())), write_idle)

    def all_lanes() -> None:
        span, q = tile.page_span(), tile.page_queries()

        def add_lane(lane: jax.Array, state: Softmax) -> Softmax:
            return softmax.merge(state, tile.lane(lane, tile.lane_steps(lane, span), q))

        write(lax.fori_loop(0, jnp.minimum(lax.div(span[1] + _DEAL - 1, _DEAL), plan.lanes), add_lane, tile.empty()))

    pl.when(tile.piece.used & (part < last))(one_lane if last == plan.lanes else all_lanes)
    pl.when(tile.piece.used & (part == last))(lambda: write(tile.exact()))


def _merge_kernel(rotated: bool, program: tuple[jax.Array, ...], refs: tuple, outputs: tuple[Ref, Ref]) -> None:
    (parts, starts), dim = refs, outputs[0].shape[2]
    index = program[0], program[1] + iota((1, 1), 1)

    @pl.when(program[0] < starts[starts.shape[0] - 1])
    def _() -> None:
        totals = [parts.total[(part, *index)] for part in range(parts.total.shape[0])]
        channels = iota((power_of_two(dim), 1), 0)

        def read(part: int, total: jax.Array) -> Softmax:
            busy = total != _IDLE
            peak = jnp.where(busy, load(parts.peak, (part, *index), busy), softmax.NO_PEAK)
            return Softmax(peak, jnp.where(busy, total, 0.0), load(parts.weighted, (part, *index, channels), busy))

        *lanes, exact = (read(part, total) for part, total in enumerate(totals))
        paged = reduce(softmax.merge, lanes)
        if rotated:
            paged = paged._replace(weighted=page_codec.hadamard(paged.weighted.T, dim, unpack.PAGE_UNIT).T)
        out, log_total = softmax.finish(softmax.merge(paged, exact))
        store(outputs[0], (*index, channels), out, channels < dim)
        outputs[1][index] = log_total


def _floats(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _attend(refs: _Inputs, window: int | None, scale: float, tuning: Tuning) -> tuple[jax.Array, jax.Array]:
    (tokens, heads, dim), pool, sequences = refs.q.shape, refs.pool, len(refs.batch.past)
    group = heads // pool.kv_heads
    rows = tuning.query_rows(group if tokens <= sequences else tokens * group)
    plan = _Plan(rows, 8 * tuning.attention_warps, tuning.lanes, window, scale * math.log2(math.e), tuning.interpret)
    shape = 1 + (plan.lanes if tokens <= DECODE_TOKENS else 1), tokens, heads
    parts = launch(
        f"attend_{pool.format.name}",
        partial(_parts_kernel, plan),
        (most_pieces(tokens, sequences, group, rows), pool.kv_heads, shape[0]),
        refs,
        Softmax(_floats(*shape), _floats(*shape), _floats(*shape, power_of_two(dim))),
        interpret=tuning.interpret,
        warps=tuning.attention_warps,
        stages=5 if pool.format.quantized and tokens <= DECODE_TOKENS else 3,
    )
    return launch(
        "merge_parts",
        partial(_merge_kernel, pool.format.quantized),
        (tokens, heads),
        (parts, refs.batch.starts),
        (_floats(tokens, heads, dim), _floats(tokens, heads)),
        interpret=tuning.interpret,
        warps=1,
    )


def attention(
    q: jax.Array,
    new: tuple[jax.Array, jax.Array] | None,
    pool: PagePool,
    batch: Batch,
    slot: jax.Array,
    window: int | None,
    scale: float,
    *,
    tuning: Tuning,
) -> tuple[jax.Array, jax.Array, PagePool]:
    """`ops.paged_attention.partial_attention`, on heads that are already padded."""
    slot, quantized = slot.reshape(1), pool.format.quantized
    if new is not None:
        pool = (gpu_pages.pack_pages if quantized else gpu_pages.append_rows)(new, pool, batch, slot, tuning)
    out, log_total = _attend(_Inputs(q, new, pool, batch, slot), window, scale, tuning)
    if new is not None and quantized:  # last, since new rows may replace old ones that the queries had to see
        pool = gpu_pages.append_rows(new, pool, batch, slot, tuning, after=log_total)
    return out, log_total, pool
