"""Writing the cache in place on NVIDIA cards. One program has one KV head of one sequence's share of a page."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.config import PAGE_TOKENS, SINK_TOKENS, CacheFormat
from jaxinfer.pallas import page_codec
from jaxinfer.pallas.ragged import Batch, Piece, find_piece, most_pieces, page_id
from jaxinfer.pallas.tiles import Tuning
from jaxinfer.pallas.triton import Ref, iota, launch, load, power_of_two, store
from jaxinfer.quant.kv import PagePool

KEYS, VALUES = 0, 1


class Place(NamedTuple):
    """What a program works on."""

    batch: Batch
    piece: Piece
    slot: jax.Array
    head: jax.Array  # a KV head
    first: jax.Array | int = 0  # the page's rows from here
    rows: int = PAGE_TOKENS

    def offsets(self) -> jax.Array:
        """Those rows' places in the page, [rows, 1]."""
        return self.first + iota((self.rows, 1), 0)


def read_slot(slot: Ref, plane: Ref) -> jax.Array:
    return jnp.clip(slot[0], 0, plane.shape[1] - 1)


def open_planes(pool: PagePool) -> tuple[jax.Array, jax.Array]:
    """The f16 planes that hold the page which a sequence is filling."""
    if pool.tail_keys is None or pool.tail_values is None:
        return pool.keys, pool.values
    return pool.tail_keys, pool.tail_values


def _open_page(plane: Ref, part: int, quantized: bool, place: Place, dim: int) -> tuple[tuple[Ref, ...], jax.Array]:
    """The index of that page in one of `open_planes`, as [rows, padded D], and which of it exists."""
    tokens, channels = place.offsets(), iota((1, power_of_two(dim)), 1)
    if quantized:
        tail = place.batch.tails[place.piece.sequence]
        index, held = jnp.clip(tail, 0, plane.shape[0] - 1), (tail >= 0) & (tail < plane.shape[0])
    else:
        index, held = page_id(place.batch, place.piece.sequence, place.piece.page, plane.shape[0])
    inner = (channels, tokens) if part == KEYS else (tokens, channels)
    return (index, place.slot, place.head, *inner), held & (channels < dim)


def _new_rows(new: Ref, place: Place) -> tuple[jax.Array, jax.Array]:
    """The new rows of the piece's page as f16 [rows, padded D] with zeros around them, and which rows they are."""
    piece, dim = place.piece, new.shape[2]
    positions, channels = piece.page * PAGE_TOKENS + place.offsets(), iota((1, power_of_two(dim)), 1)
    is_new = (positions >= piece.begin) & (positions < piece.end)
    return page_codec.to_f16(
        load(new, (positions + piece.shift, place.head, channels), is_new & (channels < dim))
    ), is_new


def own_rows(plane: Ref, new: Ref, part: int, quantized: bool, place: Place) -> jax.Array:
    """The keys or values of the piece's page, old rows and new together: f16 [rows, padded D].

    After the new rows, values are zero and keys are anything.
    """
    index, exists = _open_page(plane, part, quantized, place, new.shape[2])
    rows, is_new = _new_rows(new, place)
    old = place.piece.begin & PAGE_TOKENS - 1
    # A mask along the keys' last axis would make every load a narrow one.
    is_read = old > place.first if part == KEYS else place.offsets() < old
    return jnp.where(is_new, rows, load(plane, index, exists & is_read))


def _sink_index(part: int, tokens: jax.Array, pairs: jax.Array, dim: int) -> tuple[jax.Array, jax.Array]:
    word = (part * SINK_TOKENS + tokens) * (dim // 2) + pairs
    return lax.div(word, PAGE_TOKENS), word & PAGE_TOKENS - 1


def read_sinks(pool: PagePool, part: int, place: Place, rows: int) -> tuple[jax.Array, jax.Array]:
    """The sink tokens' keys or values, as f16 [rows, padded D] with zeros after them, and whether the pool has them."""
    dim = pool.head_dim
    shape = rows, power_of_two(dim) // 2
    tokens, pairs = iota(shape, 0), iota(shape, 1)
    page, held = page_id(place.batch, place.piece.sequence, jnp.int32(0), pool.pages)
    index = page, place.slot, place.head, *_sink_index(part, tokens, pairs, dim)
    return page_codec.split_words(load(pool.keys, index, held & (tokens < SINK_TOKENS) & (pairs < dim // 2))), held


def _pack_kernel(format: CacheFormat, program: tuple[jax.Array, ...], inputs: tuple, planes: tuple[Ref, ...]) -> None:
    new, tails, batch, slot = inputs
    tokens, _, dim = new[0].shape
    piece = find_piece(batch, program[0], tokens)
    place = Place(batch, piece, read_slot(slot, planes[0]), program[1])

    def write(plane: Ref, entry: jax.Array, value: jax.Array, inner: tuple, mask: jax.Array | bool = True) -> None:
        page, held = page_id(batch, piece.sequence, entry, plane.shape[0])
        inside = (inner[0] < plane.shape[3]) & (inner[1] < plane.shape[4])
        store(plane, (page, place.slot, place.head, *inner), value, held & inside & mask)

    def pack(part: int) -> None:
        rows = own_rows(tails[part], new[part], part, True, place)
        words = page_codec.join_words(rows)
        token, pair = iota(words.shape, 0), iota(words.shape, 1)
        is_sink = (piece.page == 0) & (token < SINK_TOKENS) & (pair < dim // 2)
        # What is not a sink gets an index of its own outside the plane.
        word_row, word_column = _sink_index(part, token, pair, dim)
        write(planes[KEYS], jnp.int32(0), words, (jnp.where(is_sink, word_row, planes[KEYS].shape[3]), word_column))
        signs, factor = page_codec.hadamard_signs(rows.shape[1], dim)
        rotated = jnp.dot(rows, signs, preferred_element_type=jnp.float32) * factor
        if part == KEYS:
            x, bits = rotated.T, format.key_bits
            counted = (piece.page > 0) | (iota(x.shape, 1) >= SINK_TOKENS)
        else:
            x, bits = rotated, format.value_bits
            counted = iota(x.shape, 1) < dim
        packed, *ranges = page_codec.quantize_rows(x, counted, bits)
        write(planes[part], piece.page + 1, packed, (iota(packed.shape, 0), iota(packed.shape, 1)))
        for which, values in enumerate(ranges):
            write(planes[2 + part], piece.page + 1, values, (jnp.int32(which), iota(values.shape, 0)))

    is_whole = piece.used & (piece.end == (piece.page + 1) * PAGE_TOKENS)
    for part in (KEYS, VALUES):
        pl.when(is_whole & (program[2] == part))(partial(pack, part))


def _grid(new: tuple[jax.Array, jax.Array], batch: Batch) -> tuple[int, int, int]:
    tokens, heads, _ = new[0].shape
    return most_pieces(tokens, len(batch.past), 1, PAGE_TOKENS), heads, 2


def pack_pages(
    new: tuple[jax.Array, jax.Array], pool: PagePool, batch: Batch, slot: jax.Array, tuning: Tuning
) -> PagePool:
    """Quantizes every page that the new keys and values [T, Hkv, D] complete. The tails are only read."""
    keys, values, key_ranges, value_ranges = launch(
        f"pack_{pool.format.name}",
        partial(_pack_kernel, pool.format),
        _grid(new, batch),
        (new, open_planes(pool), batch, slot),
        (pool.keys, pool.values, pool.key_ranges, pool.value_ranges),
        interpret=tuning.interpret,
        warps=8,
        in_place=True,
    )
    return pool.replace(keys=keys, values=values, key_ranges=key_ranges, value_ranges=value_ranges)


def append_rows(
    new: tuple[jax.Array, jax.Array],
    pool: PagePool,
    batch: Batch,
    slot: jax.Array,
    tuning: Tuning,
    after: jax.Array | None = None,
) -> PagePool:
    """Writes the new rows to their f16 pages, or those of each sequence's last page to its tail.

    `after` is a result of whatever must first read the old rows. Without that order, XLA would copy the planes.
    """
    quantized = pool.format.quantized

    def kernel(program: tuple[jax.Array, ...], inputs: tuple, planes: tuple[Ref, Ref]) -> None:
        new, batch, slot, _ = inputs
        piece = find_piece(batch, program[0], new[0].shape[0])
        place = Place(batch, piece, read_slot(slot, planes[0]), program[1])

        def write(part: int) -> None:
            index, exists = _open_page(planes[part], part, quantized, place, new[part].shape[2])
            rows, is_new = _new_rows(new[part], place)
            store(planes[part], index, rows, exists & is_new)

        is_wanted = piece.used & piece.is_last if quantized else piece.used
        for part in (KEYS, VALUES):
            pl.when(is_wanted & (program[2] == part))(partial(write, part))

    inputs, planes = (new, batch, slot, after), open_planes(pool)
    keys, values = launch(
        "append", kernel, _grid(new, batch), inputs, planes, interpret=tuning.interpret, in_place=True
    )
    return pool.replace(tail_keys=keys, tail_values=values) if quantized else pool.replace(keys=keys, values=values)
