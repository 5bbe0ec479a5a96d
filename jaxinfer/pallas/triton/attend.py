"""Attention's main kernel, straight from the pages of every cache format.

A program has one KV head and takes tasks from the schedule. Keys and values are the tensor cores' first operand and are
unpacked in registers; queries lie along the narrow side. Each task leaves an unfinished softmax, so scratch memory
does not grow with the context.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.cache.pool import PagePool
from jaxinfer.config import PAGE_TOKENS, SINK_TOKENS
from jaxinfer.pallas import softmax
from jaxinfer.pallas.softmax import Softmax
from jaxinfer.pallas.tiles import Tuning
from jaxinfer.pallas.triton import pages, unpack
from jaxinfer.pallas.triton.calls import Ref, add_up, dot, for_each, iota, launch, load, power_of_two, store
from jaxinfer.pallas.triton.pages import CHUNK, KEYS, VALUES, Head
from jaxinfer.pallas.triton.prepare import Prepared
from jaxinfer.pallas.triton.schedule import DEAL, Cut, Schedule, Task, read_task
from jaxinfer.quant.gpu_layout import in_dot_order

_SINK_ROWS = 16  # the least that a dot product takes
_RANGE_COPIES = 4  # a load is prefetched only if each thread has 32 bits of it
_PREFETCH_BYTES = 36 * 1024  # of shared memory; with the softmax's own, two programs fit a GeForce card's core

Channel = jax.Array | int  # the first of a chunk
Reader = Callable[[int, Channel], jax.Array]  # gives f16 [n, chunk] for KEYS, and [chunk, n] for VALUES
Scorer = Callable[[Reader, int], jax.Array]  # gives float32 [n, Q] for n keys


class _Inputs(NamedTuple):
    prepared: Prepared
    pool: PagePool
    schedule: Schedule
    slot: list[Ref]  # int32 [1] terms


class _Plan(NamedTuple):
    cut: Cut
    programs: int  # for each KV head
    loops: bool  # over its tasks
    group: int
    lanes: int
    window: int | None
    interpret: bool


class _Tile:
    """One task's queries, and their softmax over each part of the context. `weighted` is a list of chunks."""

    def __init__(self, plan: _Plan, refs: _Inputs, task: Task, head: Head) -> None:
        self.plan, self.refs, self.pool, self.task, self.run, self.head = plan, refs, refs.pool, task, task.run, head
        self.width = min(power_of_two(self.pool.head_dim), CHUNK)
        self.chunks = range(0, self.pool.head_dim, CHUNK)
        self._dot = partial(dot, interpret=plan.interpret)

    def _positions(self, axis: int) -> jax.Array:
        queries = self.plan.cut.queries
        return lax.div(self.task.first_query + iota((queries, queries), axis), self.plan.group)

    def _rows(self, axis: int) -> tuple[jax.Array, jax.Array]:
        """Each query's row among all tokens' heads, and whether it exists, along one of two axes."""
        group, queries, positions = self.plan.group, self.plan.cut.queries, self._positions(axis)
        heads = self.head.number * group + lax.rem(self.task.first_query + iota((queries, queries), axis), group)
        return (positions + self.run.shift) * (self.pool.kv_heads * group) + heads, positions < self.run.end

    def _scorer(self, source: Ref) -> Scorer:
        rows, exists = self._rows(0)

        def queries(first: Channel) -> jax.Array:
            return load(source, (rows, first + iota((1, self.width), 1)), exists).T

        if len(self.chunks) == 1:
            q = queries(0)
            return lambda read, _: self._dot(read(KEYS, 0), q)

        def chunk_by_chunk(read: Reader, keys: int) -> jax.Array:
            """A wide head's queries would not fit the registers, so they are read again for each page."""
            shape = keys, self.plan.cut.queries
            return add_up(shape, CHUNK, self.pool.head_dim, lambda first: self._dot(read(KEYS, first), queries(first)))

        return chunk_by_chunk

    def _visible(self, positions: jax.Array) -> jax.Array:
        """Keys' positions [n, 1] to [n, Q]."""
        distance = self._positions(1) - positions
        return distance >= 0 if self.plan.window is None else (distance >= 0) & (distance < self.plan.window)

    def _empty(self) -> Softmax:
        state = softmax.empty(self.width, self.plan.cut.queries)
        return state._replace(weighted=[state.weighted] * len(self.chunks))

    def _absorb(self, state: Softmax, score: Scorer, read: Reader, visible: jax.Array) -> Softmax:
        peak, weights, kept, total = softmax.weigh_columns(
            state, jnp.where(visible, score(read, len(visible)), -jnp.inf)
        )
        pairs = zip(self.chunks, state.weighted, strict=True)
        return Softmax(peak, total, [old * kept + self._dot(read(VALUES, first), weights) for first, old in pairs])

    def _read_page(self, page: jax.Array, held: jax.Array, side: int, first: Channel) -> jax.Array:
        """If the page is quantized, all but the values' channels are `in_dot_order`."""
        pool, at = self.pool, (page, *self.head)
        plane, bits = (pool.keys, pool.format.key_bits) if side == KEYS else (pool.values, pool.format.value_bits)
        # A plane's last axis becomes the operand's rows, and the product sums over the axis before it.
        summed, rows = (self.width, PAGE_TOKENS) if side == KEYS else (PAGE_TOKENS, self.width)
        first_summed, first_row = (first, 0) if side == KEYS else (0, first)
        per_line = 32 // bits if pool.format.quantized else 1
        lines, columns = first_summed // per_line + iota((summed // per_line, 1), 0), first_row + iota((1, rows), 1)
        block = load(plane, (*at, lines, columns), held & (lines < plane.shape[3]) & (columns < plane.shape[4])).T
        if not pool.format.quantized:
            return block
        ranges = pool.key_ranges if side == KEYS else pool.value_ranges

        def spread(which: int) -> jax.Array:
            inner = jnp.broadcast_to(first_summed + iota((1, summed), 1), (_RANGE_COPIES, summed))
            copies = in_dot_order(load(ranges, (*at, which, inner), held & (inner < ranges.shape[4])))  # type: ignore[union-attr]
            return jnp.broadcast_to(copies, (rows // _RANGE_COPIES, *copies.shape)).reshape(rows, summed)

        unpacked = unpack.page(block, spread(0), spread(1), bits, interpret=self.plan.interpret)
        return in_dot_order(unpacked, 0) if side == KEYS else unpacked

    def _lane(self, lane: jax.Array, score: Scorer) -> Softmax:
        format, turn = self.pool.format, DEAL * self.plan.lanes
        offsets = in_dot_order(iota((PAGE_TOKENS, 1), 0), 0) if format.quantized else iota((PAGE_TOKENS, 1), 0)

        def steps_before(page: jax.Array) -> jax.Array:
            return lax.div(page, turn) * DEAL + jnp.clip(lax.rem(page, turn) - lane * DEAL, 0, DEAL)

        def absorb_page(step: jax.Array, state: Softmax) -> Softmax:
            page = lax.div(step, DEAL) * turn + lane * DEAL + lax.rem(step, DEAL)
            entry = page + format.sink_pages
            index, held = pages.page_id(self.refs.schedule.pages, self.run.sequence, entry, self.pool.pages)
            positions = page * PAGE_TOKENS + offsets
            visible = held & (positions >= format.sink_pages * SINK_TOKENS)
            if self.plan.window is not None:
                visible &= self._visible(positions)
            return self._absorb(state, score, partial(self._read_page, index, held), visible)

        steps = steps_before(self.run.first_page), steps_before(self.run.end_page)
        return lax.fori_loop(*steps, absorb_page, self._empty())

    def earlier_pages(self) -> Softmax:
        prepared = self.refs.prepared
        score = self._scorer(prepared.queries if prepared.page_queries is None else prepared.page_queries)
        if self.plan.cut.parts == self.plan.lanes:
            return self._lane(self.task.part, score)
        lanes = jnp.minimum(lax.div(self.run.end_page + DEAL - 1, DEAL), self.plan.lanes)
        return lax.fori_loop(0, lanes, lambda lane, state: softmax.merge(state, self._lane(lane, score)), self._empty())

    def _read_own_page(self, side: int, first: Channel) -> jax.Array:
        assert self.refs.prepared.new is not None
        offsets, channels = iota((PAGE_TOKENS, 1), 0), first + iota((1, self.width), 1)
        tokens, is_new = pages.new_tokens(self.run, offsets)
        new = load(self.refs.prepared.new[side], (tokens * self.pool.kv_heads + self.head.number, channels), is_new)
        old = pages.old_rows(pages.open_planes(self.pool)[side], side, self.run, self.head, offsets, channels)
        rows = jnp.where(is_new, new, old)
        return rows if side == KEYS else rows.T

    def exact_tokens(self) -> Softmax:
        """The queries' own page and the sinks."""
        state, score = self._empty(), self._scorer(self.refs.prepared.queries)
        if self.refs.prepared.new is not None:
            positions = self.run.page * PAGE_TOKENS + iota((PAGE_TOKENS, 1), 0)
            state = self._absorb(state, score, self._read_own_page, self._visible(positions))
        if not self.pool.format.quantized:
            return state
        page, held = pages.page_id(self.refs.schedule.pages, self.run.sequence, 0, self.pool.pages)
        held &= self.run.page > 0  # in the first page, the sinks are among the own page's tokens

        def read_sinks(side: int, first: Channel) -> jax.Array:
            rows = pages.read_sinks(self.pool, page, held, side, self.head, first, (_SINK_ROWS, self.width))
            return rows if side == KEYS else rows.T

        positions = iota((_SINK_ROWS, 1), 0)
        return self._absorb(state, score, read_sinks, held & (positions < SINK_TOKENS) & self._visible(positions))

    def write(self, parts: Softmax, state: Softmax) -> None:
        rows, exists = self._rows(1)
        store(parts.peak, (self.task.part, rows), state.peak, exists)
        store(parts.total, (self.task.part, rows), state.total, exists)
        for first, chunk in zip(self.chunks, state.weighted, strict=True):
            store(parts.weighted, (self.task.part, rows, first + iota(chunk.shape, 0)), chunk, exists)


def _kernel(plan: _Plan, ids: tuple[jax.Array, ...], refs: _Inputs, parts: Softmax) -> None:
    head = Head(pages.read_slot(refs.slot, refs.pool.keys), ids[0])

    def do_task(number: jax.Array) -> None:
        tile = _Tile(plan, refs, read_task(refs.schedule.tasks, number), head)
        lax.cond(
            tile.task.part == plan.cut.parts,
            lambda: tile.write(parts, tile.exact_tokens()),
            lambda: tile.write(parts, tile.earlier_pages()),
        )

    if plan.loops:
        for_each(ids[1], refs.schedule.counts[0], plan.programs, do_task)
    else:
        pl.when(ids[1] < refs.schedule.counts[0])(partial(do_task, ids[1]))


def _stages(pool: PagePool, most: int) -> int:
    """Triton gives half of a loop's stages to the page table, and all but one of the rest hold a page each."""
    dim, format = power_of_two(pool.head_dim), pool.format
    ranges = _RANGE_COPIES * 4 * (dim + PAGE_TOKENS) if format.quantized else 0
    page_bytes = PAGE_TOKENS * dim * (format.key_bits + format.value_bits) // 8 + ranges
    return min(most, 1 + 2 * (_PREFETCH_BYTES // page_bytes))


def attend(
    prepared: Prepared, pool: PagePool, schedule: Schedule, slot: list[jax.Array], window: int | None, tuning: Tuning
) -> Softmax:
    """Each part's softmax: [parts, T * H] and [parts, T * H, padded D]. Only the schedule's parts are written."""
    (rows, padded), tokens = prepared.queries.shape, len(schedule.tokens)
    group, tile = rows // tokens // pool.kv_heads, tuning.attention_tile(tokens)
    cut = Cut.of(tokens, len(schedule.pages), group, pool.head_dim, tuning)
    # In decode, twice one long sequence's tasks fill the card. More sequences take turns.
    programs = cut.tasks if cut.parts == 1 else min(cut.tasks, 2 * (cut.parts + 1))
    # Two warps would spill these heads. Four get no warp-group instructions here, since such a tile has 8 queries.
    is_crowded = tile.warps < 4 and pool.head_dim > (CHUNK if pool.format.key_bits >= 8 else 2 * CHUNK)
    # In prefill a program has one task, but ptxas spills less of a wide head with a loop of one turn.
    loops = programs < cut.tasks or is_crowded
    if pool.head_dim > 2 * CHUNK:
        loops = tuning.loops_over_widest_heads
        programs = programs if loops else cut.tasks
    shape = cut.parts + 1, rows
    return launch(
        f"attend_{pool.format.name}",
        partial(_kernel, _Plan(cut, programs, loops, group, tuning.lanes, window, tuning.interpret)),
        (pool.kv_heads, programs),
        _Inputs(prepared, pool, schedule, slot),
        Softmax(*(jax.ShapeDtypeStruct(each, jnp.float32) for each in (shape, shape, (*shape, padded)))),  # type: ignore[arg-type]
        interpret=tuning.interpret,
        warps=tuning.attention_warps(tokens, pool.format.name, pool.head_dim, 4 if is_crowded else tile.warps),
        stages=_stages(pool, tile.stages),
    )
