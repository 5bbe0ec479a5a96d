"""Paged attention for TPUs, straight from the pages of every cache format.

A program has a few KV heads, a block of queries and one turn of `tpu_schedule`; the pipeline meanwhile fetches the
next turn's pages through the page table. Queries are rows, and row r is token `r % block_tokens` of the block. Each
page gets a softmax of its own, and these merge in order, followed by the sinks and the queries' own page. So a query's
bits do not depend on its block.

Codes go to the matrix unit as they are, since bf16 holds them exactly. The keys' scales multiply the queries and the
values' scales the weights, and the centers are added in float32, which keeps a large key bias harmless.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxinfer.cache import codec as kv_codec
from jaxinfer.cache.pool import PagePool
from jaxinfer.cache.ragged import Segments
from jaxinfer.config import PAGE_TOKENS, SINK_TOKENS, CacheFormat
from jaxinfer.pallas import softmax
from jaxinfer.pallas.softmax import Softmax
from jaxinfer.pallas.tpu import schedule as tpu_schedule
from jaxinfer.pallas.tpu.calls import OPERAND_ROWS, Block, Ref, Tuning, dot, launch, load_bits, round_up, row_sums
from jaxinfer.pallas.tpu.schedule import TURN_PAGES, Bounds, Pieces, Schedule
from jaxinfer.quant.tpu_layout import LANES, as_float, repeat_rows, widen_half

MAX_HEAD_DIM, MAX_GROUP = 256, 256  # beyond them a program's blocks pass the budget of vector memory
_QUERY_ROWS = 256  # of one KV head
_PROGRAM_ROWS, _PROGRAM_HEADS = 768, 8  # for heads of up to 128


class _Inputs(NamedTuple):
    q: Ref  # float32 [H, 1, R, D], scaled so that scores are in units of log 2
    pages: list[list[Ref]]  # each page's planes, [1, 1, H, ...]
    own: list[Ref]  # f16 keys [1, H, D, 64] and values [1, H, 64, D], if there are new tokens
    sinks: list[Ref]  # float32 keys and values [1, H, 16, D], if the pool is quantized
    rotation: Ref | None  # float32 [D, D], likewise


class _Plan(NamedTuple):
    format: CacheFormat
    bounds: Bounds
    entries: int  # in a page table
    window: int | None
    tuning: Tuning


def _owner(plan: _Plan, tables: Schedule, turn: jax.Array) -> jax.Array:
    return tables.owners[turn >> plan.bounds.deal_bits]


def _page_id(tables: Schedule, entry: jax.Array) -> jax.Array:
    return tables.table[jnp.clip(entry, 0, tables.table.shape[0] - 1)]


def _levels(words: jax.Array, bits: int) -> jax.Array:
    """`fields.unpack_words` of int32 [H, W, n], counted from the middle of their range, in bf16."""
    if bits == 8:
        codes = pltpu.bitcast(words, jnp.int8).astype(jnp.int32)
    else:
        repeated = repeat_rows(words, 32 // bits)
        place = lax.broadcasted_iota(jnp.int32, repeated.shape, 1) & 32 // bits - 1
        codes = repeated >> 8 * (place & 3) + bits * (place >> 2)
    top = (1 << bits) - 1
    return ((codes & top).astype(jnp.float32) - top / 2).astype(jnp.bfloat16)


def _split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two bf16 arrays whose sum has 16 bits of float32 x, and so all of an f16."""
    high = as_float(lax.bitcast_convert_type(x, jnp.int32) & -0x10000)
    return high.astype(jnp.bfloat16), (x - high).astype(jnp.bfloat16)


class _Turn:
    """One program. Arrays are [H, R, n]: KV heads, queries, and channels or tokens."""

    def __init__(self, plan: _Plan, piece: Pieces) -> None:
        self.plan, self.piece = plan, piece
        self.dot, self.row_sums = partial(dot, tuning=plan.tuning), partial(row_sums, tuning=plan.tuning)

    def positions(self, shape: tuple[int, ...]) -> jax.Array:
        """Each query's position."""
        rows = lax.broadcasted_iota(jnp.int32, shape, 1)
        return self.piece.origin + (rows & self.plan.bounds.block_tokens - 1)

    def rotated(self, x: jax.Array, rotation: Ref | None) -> jax.Array:
        return x if rotation is None else self.dot(x.reshape(-1, x.shape[2]), rotation[...]).reshape(x.shape)

    def _weights(self, scores: jax.Array, start: jax.Array, low: int, high: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The peak and the weights of the keys from position `start` on. Only those from `low` up to `high` count."""
        keys = start + lax.broadcasted_iota(jnp.int32, scores.shape, 2)
        distance = self.positions(scores.shape) - keys
        visible = (keys >= low) & (keys < high) & (distance >= 0)
        if self.plan.window is not None:
            visible &= distance < self.plan.window
        scores = jnp.where(visible, scores, -jnp.inf)
        peak = jnp.maximum(jnp.ceil(scores.max(2, keepdims=True)), softmax.NO_PEAK)
        return peak, jnp.exp2(scores - peak)

    def exact(self, q: jax.Array, keys: jax.Array, values: jax.Array, start: jax.Array, end: jax.Array) -> Softmax:
        """Float32 keys [H, D, n] and values [H, n, D]. One bf16 product would lose small keys beside a large bias."""
        (q_high, q_low), (keys_high, keys_low) = _split(q), _split(keys)
        scores = self.dot(q_high, keys_high) + (self.dot(q_high, keys_low) + self.dot(q_low, keys_high))
        peak, weights = self._weights(scores, start, 0, end)
        return Softmax(
            peak, self.row_sums(weights), self.dot(weights.astype(jnp.bfloat16), values.astype(jnp.bfloat16))
        )

    def halves(self, ref: Ref) -> jax.Array:
        """An f16 block as float32 [H, m, n]."""
        return widen_half(load_bits(ref, jnp.int16, self.plan.tuning).astype(jnp.int32).reshape(ref.shape[-3:]))

    def page(self, q: jax.Array, planes: list[Ref], page: jax.Array) -> Softmax:
        format, start, end = self.plan.format, page * PAGE_TOKENS, (page + 1) * PAGE_TOKENS
        if not format.quantized:
            return self.exact(q, self.halves(planes[0]), self.halves(planes[1]), start, end)
        keys, values = _levels(planes[0][0, 0], format.key_bits), _levels(planes[1][0, 0], format.value_bits)
        # A word has the scale in its low half and the center in its high half.
        key_range, value_range = (load_bits(plane, jnp.int32, self.plan.tuning)[0, 0] for plane in planes[2:])
        scores = self.dot((q * widen_half(key_range)).astype(jnp.bfloat16), keys)
        peak, weights = self._weights(scores + self.row_sums(q * widen_half(key_range >> 16)), start, SINK_TOKENS, end)
        weighted = self.dot((weights * widen_half(value_range)).astype(jnp.bfloat16), values)
        return Softmax(peak, self.row_sums(weights), weighted + self.row_sums(weights * widen_half(value_range >> 16)))


def _kernel(plan: _Plan, point: tuple, tables: Schedule, refs: _Inputs, out: tuple[Ref, Ref], scratch: tuple) -> None:
    (state, page_queries), number = scratch, point[1]
    owner = _owner(plan, tables, number)
    piece = Pieces(*(field[owner] for field in tables.pieces))
    turn = _Turn(plan, piece)

    def read() -> Softmax:
        return Softmax(*(part[...] for part in state))

    def write(new: Softmax) -> None:
        for part, value in zip(state, new, strict=True):
            part[...] = value

    @pl.when(number == piece.first_turn)
    def _begin() -> None:
        starts = softmax.NO_PEAK, 0.0, 0.0
        write(Softmax(*(jnp.full(part.shape, start, jnp.float32) for part, start in zip(state, starts, strict=True))))
        page_queries[...] = turn.rotated(refs.q[:, 0], refs.rotation)

    def add_page(planes: list[Ref], page: jax.Array) -> None:
        write(softmax.merge(read(), turn.page(page_queries[...], planes, page)))

    for offset, planes in enumerate(refs.pages):
        place = number * TURN_PAGES + offset
        is_held = (place + piece.page_shift < piece.end_page) & (_page_id(tables, place + piece.entry_shift) >= 0)
        pl.when(is_held)(partial(add_page, planes, place + piece.page_shift))

    @pl.when(number == piece.last_turn)
    def _end() -> None:
        result, q, start = read(), refs.q[:, 0], piece.begin & -PAGE_TOKENS
        result = result._replace(weighted=turn.rotated(result.weighted, refs.rotation))
        if refs.sinks:  # in the first page, they are among the own page's tokens
            has_sinks = (start > 0) & (tables.table[piece.sequence * plan.entries] >= 0)
            keys, values = (ref[0] for ref in refs.sinks)
            sinks = turn.exact(q, keys.swapaxes(1, 2), values, jnp.int32(0), has_sinks.astype(jnp.int32) * SINK_TOKENS)
            result = softmax.merge(result, sinks)
        if refs.own:
            keys, values = map(turn.halves, refs.own)
            result = softmax.merge(result, turn.exact(q, keys, values, start, piece.end))
        for part, value in zip(out, softmax.finish(result), strict=True):  # other pieces have the other rows
            positions = turn.positions(value.shape)
            part[:, 0] = jnp.where((positions >= piece.begin) & (positions < piece.end), value, part[:, 0])


def bounds_for(q_shape: tuple[int, ...], pool: PagePool, runs: int, table_shape: tuple[int, ...]) -> Bounds:
    """A step with no more tokens than sequences is taken for decode, where a block serves one token at a time."""
    tokens, group = q_shape[0], q_shape[1] // pool.kv_heads
    most = min(OPERAND_ROWS // group if tokens <= table_shape[0] else _QUERY_ROWS // group, 2 * tokens - 1, PAGE_TOKENS)
    return tpu_schedule.bounds(tokens, 1 << max(most, 1).bit_length() - 1, runs, table_shape)


def _program_heads(pool: PagePool, rows: int, tuning: Tuning) -> int:
    most = min(_PROGRAM_ROWS // rows, _PROGRAM_HEADS) // pl.cdiv(pool.head_dim, LANES)
    return max(n for n in range(1, max(min(most, pool.kv_heads // tuning.cores), 1) + 1) if pool.kv_heads % n == 0)


def _sinks(pool: PagePool, first_pages: jax.Array, slot: jax.Array) -> list[jax.Array]:
    """Each sequence's sink keys and values, as float32 [S, Hkv, 16, D] with zeros after them."""
    words = pool.keys[jnp.clip(first_pages, 0, pool.pages - 1), slot]
    keys, values = jax.vmap(partial(kv_codec.unpack_sinks, head_dim=pool.head_dim))(words)
    padding = (0, 0), (0, 0), (0, OPERAND_ROWS - SINK_TOKENS), (0, 0)
    # Until a sequence's first page is packed, these bits are anything, and a weight of zero would not cancel a NaN.
    return [jnp.pad(jnp.nan_to_num(x).astype(jnp.float32), padding) for x in (keys.swapaxes(2, 3), values)]


def attend(
    q: jax.Array,
    own: tuple[jax.Array, jax.Array] | None,
    pool: PagePool,
    runs: Segments,
    table: jax.Array,
    slot: jax.Array,
    window: int | None,
    scale: float,
    tuning: Tuning,
) -> tuple[jax.Array, jax.Array]:
    """The result [T, H, D] and the log of its softmax sum [T, H]. `own` has each run's f16 page, new rows included."""
    (tokens, heads, dim), kv_heads = q.shape, pool.kv_heads
    bounds = bounds_for(q.shape, pool, len(runs.begin), table.shape)
    plan = _Plan(pool.format, bounds, table.shape[1], window, tuning)
    tables, turns = tpu_schedule.schedule(runs, table, pool, slot, window, bounds)
    size, group = bounds.block_tokens, heads // kv_heads
    blocks, rows = pl.cdiv(tokens, size), round_up(group * size, OPERAND_ROWS)
    together = _program_heads(pool, rows, tuning)

    def by_query(array: jax.Array | jax.ShapeDtypeStruct) -> Block:
        def index(tables: Schedule, head: jax.Array, turn: jax.Array) -> tuple:
            return head, jnp.clip(tables.pieces.block[_owner(plan, tables, turn)], 0, blocks - 1), 0, 0

        return Block(array, (together, 1, *array.shape[2:]), index)

    def by_piece(field: str, array: jax.Array) -> Block:
        def index(tables: Schedule, head: jax.Array, turn: jax.Array) -> tuple:
            return getattr(tables.pieces, field)[_owner(plan, tables, turn)], head, 0, 0

        return Block(array, (1, together, *array.shape[2:]), index)

    def by_page(offset: int, plane: jax.Array) -> Block:
        def index(tables: Schedule, head: jax.Array, turn: jax.Array) -> tuple:
            entry = turn * TURN_PAGES + offset + tables.pieces.entry_shift[_owner(plan, tables, turn)]
            return jnp.maximum(_page_id(tables, entry), 0), tables.slot[0], head, 0, 0

        return Block(plane, (1, 1, together, *plane.shape[3:]), index)

    def floats(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    queries = jnp.pad(q * np.float32(scale * math.log2(math.e)), ((0, -tokens % size), (0, 0), (0, 0)))
    queries = queries.reshape(blocks, size, kv_heads, group, dim).transpose(2, 0, 3, 1, 4)
    queries = jnp.pad(queries.reshape(kv_heads, blocks, -1, dim), ((0, 0), (0, 0), (0, rows - group * size), (0, 0)))
    planes = jax.tree.leaves((pool.keys, pool.values, pool.key_ranges, pool.value_ranges))
    quantized = pool.format.quantized
    inputs = _Inputs(
        by_query(queries),
        [[by_page(offset, plane) for plane in planes] for offset in range(TURN_PAGES)],
        [by_piece("run", page) for page in own or ()],
        [by_piece("sequence", part) for part in (_sinks(pool, table[:, 0], slot) if quantized else ())],
        Block(kv_codec.hadamard_matrix(dim), (dim, dim), lambda *_: (0, 0)) if quantized else None,
    )
    state = Softmax(*(floats(together, rows, n) for n in (1, 1, dim)))
    result = launch(
        f"attend_{pool.format.name}",
        partial(_kernel, plan),
        (kv_heads // together, turns),
        tables,
        inputs,
        [by_query(floats(kv_heads, blocks, rows, n)) for n in (dim, 1)],
        tuning,
        scratch=(state, state.weighted),
    )

    def by_token(x: jax.Array) -> jax.Array:
        x = x[:, :, : group * size].reshape(kv_heads, blocks, group, size, -1)
        return x.transpose(1, 3, 0, 2, 4).reshape(blocks * size, heads, -1)[:tokens]

    out, log_total = map(by_token, result)
    return out, log_total[..., 0]
