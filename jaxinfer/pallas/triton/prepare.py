"""Attention's first kernel: RoPE, the queries and new rows in f16, and every page that later queries will read.

A program has a few heads of a few tokens, and a share of the quantizing of any pages that this step completes.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.cache.pool import PagePool
from jaxinfer.config import PAGE_TOKENS, SINK_TOKENS, CacheFormat
from jaxinfer.pallas import unpack
from jaxinfer.pallas.tiles import DECODE_TOKENS, Tuning
from jaxinfer.pallas.triton import page_codec, pages
from jaxinfer.pallas.triton.calls import Ref, add_up, for_each, iota, launch, load, power_of_two, rounded_product, store
from jaxinfer.pallas.triton.pages import CHUNK, KEYS, VALUES, Head
from jaxinfer.pallas.triton.schedule import Run, Schedule, read_run
from jaxinfer.quant.gpu_layout import in_dot_order

# Pages are quantized in pieces, which keeps the registers few: keys by channel, and values by token.
_PIECE_CHANNELS, _PIECE_TOKENS = 32, 16


class Prepared(NamedTuple):
    """f16, with a row for each head of each token."""

    queries: Ref  # [T * H, padded D], scaled
    page_queries: Ref | None  # the same, rotated and in the order of a quantized page's keys
    new: tuple[Ref, Ref] | None  # keys and values [T * Hkv, padded D]


class _Inputs(NamedTuple):
    q: Ref
    new: tuple[Ref, Ref] | None
    angles: tuple[Ref, Ref] | None
    tails: tuple[Ref, Ref] | None
    schedule: Schedule
    slot: list[Ref]  # int32 [1] terms


class _Plan(NamedTuple):
    rows: int  # of a program
    programs: int
    format: CacheFormat
    scale: float
    interpret: bool


def _read_heads(
    plan: _Plan, x: Ref, angles: tuple[Ref, Ref] | None, index: tuple[jax.Array, ...], wanted: jax.Array
) -> jax.Array:
    """`x[tokens, heads, channels]`, turned as in `reference.rowwise.rope` if there are angles."""
    tokens, heads, channels = index
    values = load(x, index, wanted & (channels < x.shape[2]))
    if angles is None:
        return values
    half = angles[0].shape[1]
    is_turned = wanted & (channels < 2 * half)
    cos, sin = (load(table, (tokens, lax.rem(channels, half)), is_turned) for table in angles)
    partners = load(x, (tokens, heads, lax.rem(channels + half, 2 * half)), is_turned)
    own, other = (rounded_product(*pair, interpret=plan.interpret) for pair in ((values, cos), (partners, sin)))
    return jnp.where(channels < half, own - other, own + other)


def _read_rows(plan: _Plan, x: Ref, angles: tuple[Ref, Ref] | None, rows: jax.Array, count: jax.Array) -> jax.Array:
    """Float32 [R, padded D], for `rows` [R, 1] that count through tokens and heads."""
    _, heads, dim = x.shape
    index = lax.div(rows, heads), lax.rem(rows, heads), iota((1, power_of_two(dim)), 1)
    return _read_heads(plan, x, angles, index, rows < count * heads)


def _write_rows(output: Ref, rows: jax.Array, values: jax.Array) -> None:
    store(output, (rows, iota(values.shape, 1)), values, rows < output.shape[0])


class _Packer:
    """Quantizes pieces of one KV head of one whole page."""

    def __init__(self, plan: _Plan, refs: _Inputs, planes: tuple[Ref, ...], run: Run, head: Head) -> None:
        self.plan, self.refs, self.planes, self.run, self.head = plan, refs, planes, run, head
        self.dim = refs.q.shape[2]

    def _rows(self, side: int, offsets: jax.Array, channels: jax.Array) -> jax.Array:
        """The page's old and new rows together, as f16."""
        assert self.refs.new is not None and self.refs.tails is not None
        tokens, is_new = pages.new_tokens(self.run, offsets)
        angles = self.refs.angles if side == KEYS else None
        new = _read_heads(self.plan, self.refs.new[side], angles, (tokens, self.head.number, channels), is_new)
        old = pages.old_rows(self.refs.tails[side], side, self.run, self.head, offsets, channels)
        return jnp.where(is_new, unpack.to_f16(new), old)

    def _write(self, plane: Ref, entry: jax.Array | int, inner: tuple[jax.Array, ...], value: jax.Array) -> None:
        page, held = pages.page_id(self.refs.schedule.pages, self.run.sequence, entry, plane.shape[0])
        store(
            plane, (page, *self.head, *inner), value, held & (inner[0] < plane.shape[3]) & (inner[1] < plane.shape[4])
        )

    def _quantize(self, side: int, first: jax.Array, x: jax.Array, counted: jax.Array, bits: int) -> None:
        """x is the rows from `first` on of the axis that has a range for each row."""
        words, *ranges = page_codec.quantize_rows(x, counted, bits)
        inner = lax.div(first, 32 // bits) + iota(words.shape, 0), iota(words.shape, 1)
        self._write(self.planes[side], self.run.page + 1, inner, words)
        for which, values in enumerate(ranges):
            self._write(self.planes[2 + side], self.run.page + 1, (jnp.int32(which), first + iota(x.shape, 0)), values)

    def keys(self, piece: jax.Array) -> None:
        first, offsets = piece * _PIECE_CHANNELS, iota((1, PAGE_TOKENS), 1)
        outputs, at_once = first + iota((_PIECE_CHANNELS, 1), 0), min(power_of_two(self.dim), _PIECE_CHANNELS)

        def rotate(channel: jax.Array) -> jax.Array:
            signs = page_codec.hadamard_signs(outputs, channel + iota((1, at_once), 1), self.dim)
            rows = self._rows(KEYS, offsets, channel + iota((at_once, 1), 0))
            return jnp.dot(signs, rows, preferred_element_type=jnp.float32)

        sums = add_up((_PIECE_CHANNELS, PAGE_TOKENS), at_once, self.dim, rotate)
        counted = (self.run.page > 0) | (offsets >= SINK_TOKENS)
        self._quantize(KEYS, first, sums * (self.dim & -self.dim) ** -0.5, counted, self.plan.format.key_bits)

    def values(self, piece: jax.Array) -> None:
        first, channels = piece * _PIECE_TOKENS, iota((1, power_of_two(self.dim)), 1)
        rows = self._rows(VALUES, first + iota((_PIECE_TOKENS, 1), 0), channels)
        rotated = page_codec.hadamard(rows.astype(jnp.float32), self.dim)
        self._quantize(VALUES, first, rotated, channels < self.dim, self.plan.format.value_bits)

    def sinks(self) -> None:
        tokens, channels = iota((SINK_TOKENS, 1), 0), iota((1, power_of_two(self.dim)), 1)
        for side in (KEYS, VALUES):
            words = page_codec.join_words(self._rows(side, tokens, channels))
            pairs = iota(words.shape, 1)
            row, column = pages.sink_words(side, tokens, pairs, self.dim)
            outside = self.planes[KEYS].shape[3]
            self._write(self.planes[KEYS], 0, (jnp.where(pairs < self.dim // 2, row, outside), column), words)


def _pack_whole_pages(plan: _Plan, program: jax.Array, refs: _Inputs, planes: tuple[Ref, ...]) -> None:
    heads, slot = planes[KEYS].shape[2], pages.read_slot(refs.slot, planes[KEYS])
    key_pieces = -(-refs.q.shape[2] // _PIECE_CHANNELS)
    pieces = key_pieces + PAGE_TOKENS // _PIECE_TOKENS

    def pack(index: jax.Array) -> None:
        piece, head = lax.rem(index, pieces), lax.rem(lax.div(index, pieces), heads)
        run = read_run(refs.schedule.whole_pages, lax.div(index, pieces * heads))
        packer = _Packer(plan, refs, planes, run, Head(slot, head))
        lax.cond(piece < key_pieces, lambda: packer.keys(piece), lambda: packer.values(piece - key_pieces))
        pl.when((run.page == 0) & (piece == key_pieces))(packer.sinks)

    for_each(program, refs.schedule.counts[1] * (heads * pieces), plan.programs, pack)


def _kernel(plan: _Plan, ids: tuple[jax.Array, ...], refs: _Inputs, outputs: tuple[Prepared, tuple[Ref, ...]]) -> None:
    (prepared, planes), (heads, dim) = outputs, refs.q.shape[1:]
    first, count = ids[0] * plan.rows, refs.schedule.counts[2]
    rows = first + iota((plan.rows, 1), 0)

    @pl.when(first < count * heads)
    def _() -> None:
        q = _read_rows(plan, refs.q, refs.angles, rows, count)
        _write_rows(prepared.queries, rows, unpack.to_f16(q * plan.scale))
        if prepared.page_queries is not None:
            rotated = unpack.to_f16(page_codec.hadamard(q, dim, plan.scale * unpack.PAGE_UNIT))
            ordered = in_dot_order(rotated.reshape(-1, min(q.shape[1], CHUNK))).reshape(q.shape)
            _write_rows(prepared.page_queries, rows, ordered)

    if refs.new is None:
        return
    # The programs take the new rows in the opposite order, so that in decode no program has both kinds.
    first_new = (plan.programs - 1 - ids[0]) * plan.rows
    new_rows = first_new + iota((plan.rows, 1), 0)

    @pl.when(first_new < count * refs.new[KEYS].shape[1])
    def _() -> None:
        assert refs.new is not None and prepared.new is not None
        sources = zip(refs.new, (refs.angles, None), strict=True)
        new = [unpack.to_f16(_read_rows(plan, x, angles, new_rows, count)) for x, angles in sources]
        for output, values in zip(prepared.new, new, strict=True):
            _write_rows(output, new_rows, values)
        if not plan.format.quantized:
            pages.append(planes, new, refs.schedule, pages.read_slot(refs.slot, planes[KEYS]), new_rows)

    if plan.format.quantized:
        _pack_whole_pages(plan, ids[0], refs, planes)


def prepare(
    q: jax.Array,
    new: tuple[jax.Array, jax.Array] | None,
    angles: tuple[jax.Array, jax.Array] | None,
    pool: PagePool,
    schedule: Schedule,
    slot: list[jax.Array],
    scale: float,
    tuning: Tuning,
) -> tuple[Prepared, PagePool]:
    """A quantized pool's tails are only read: the queries must see their old rows before new ones replace them."""
    (tokens, heads, dim), quantized = q.shape, pool.format.quantized
    rows = 8 if tokens <= DECODE_TOKENS else 16
    wide_warps = 16 if quantized and dim == 2 * CHUNK and jax.__version_info__ < (0, 11) else 8  # or it would spill
    plan = _Plan(rows, -(-tokens * heads // rows), pool.format, scale, tuning.interpret)
    queries, new_rows = (
        jax.ShapeDtypeStruct((tokens * n, power_of_two(dim)), jnp.float16) for n in (heads, pool.kv_heads)
    )
    names = [] if new is None else ["keys", "values", "key_ranges", "value_ranges"][: 4 if quantized else 2]
    prepared, planes = launch(
        f"prepare_{pool.format.name}",
        partial(_kernel, plan),
        (plan.programs,),
        _Inputs(q, new, angles, pages.open_planes(pool) if quantized else None, schedule, slot),
        (
            Prepared(queries, queries if quantized else None, None if new is None else (new_rows, new_rows)),
            tuple(getattr(pool, name) for name in names),
        ),
        interpret=tuning.interpret,
        warps=tuning.prepare_warps if dim <= CHUNK else wide_warps,
    )
    return prepared, pool.replace(**dict(zip(names, planes, strict=True)))
