"""Finding, reading and appending to the cache's pages inside a kernel."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.cache.pool import PagePool
from jaxinfer.config import PAGE_TOKENS, SINK_TOKENS
from jaxinfer.pallas.triton import page_codec
from jaxinfer.pallas.triton.calls import Ref, iota, load, store
from jaxinfer.pallas.triton.schedule import Run, Schedule, Token

KEYS, VALUES = 0, 1
CHUNK = 128  # the most channels that a kernel multiplies at once, so that wide heads take no more shared memory


class Head(NamedTuple):
    """One KV head in one slot of the pool."""

    slot: jax.Array
    number: jax.Array


def read_slot(slot: list[Ref], plane: Ref) -> jax.Array:
    return jnp.clip(sum(term[0] for term in slot), 0, plane.shape[1] - 1)


def open_planes(pool: PagePool) -> tuple[jax.Array, jax.Array]:
    """The f16 planes that hold the page which a sequence is filling."""
    if pool.tail_keys is None or pool.tail_values is None:
        return pool.keys, pool.values
    return pool.tail_keys, pool.tail_values


def page_id(tables: Ref, sequence: jax.Array, entry: jax.Array | int, pages: int) -> tuple[jax.Array, jax.Array]:
    """One entry of a page table, made safe to use, and whether a pool of `pages` pages holds it."""
    entries = tables.shape[1]
    index = tables[sequence, jnp.minimum(entry, entries - 1)]
    return jnp.clip(index, 0, pages - 1), (index >= 0) & (index < pages) & (entry < entries)


def new_tokens(run: Run, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For these places in the run's page: their index on the token axis, and whether they are new."""
    positions = run.page * PAGE_TOKENS + offsets
    return positions + run.shift, (positions >= run.begin) & (positions < run.end)


def old_rows(plane: Ref, side: int, run: Run, head: Head, offsets: jax.Array, channels: jax.Array) -> jax.Array:
    """What the run's page held before, from one of `open_planes`. After those rows, values are 0 and keys anything."""
    old = run.begin & PAGE_TOKENS - 1
    # A mask along the keys' last axis would make every load a narrow one.
    inner, is_read = ((channels, offsets), old > 0) if side == KEYS else ((offsets, channels), offsets < old)
    exists = (run.open_page >= 0) & (channels < plane.shape[3 if side == KEYS else 4])
    return load(plane, (jnp.maximum(run.open_page, 0), *head, *inner), exists & is_read)


def sink_words(side: int, tokens: jax.Array, pairs: jax.Array, dim: int) -> tuple[jax.Array, jax.Array]:
    """Where a sink page's `keys` have these pairs of channels."""
    word = (side * SINK_TOKENS + tokens) * (dim // 2) + pairs
    return lax.div(word, PAGE_TOKENS), word & PAGE_TOKENS - 1


def read_sinks(
    pool: PagePool, page: jax.Array, held: jax.Array, side: int, head: Head, first: Any, shape: tuple[int, int]
) -> jax.Array:
    """The sink tokens' keys or values, from channel `first` on, as f16 of this shape with zeros after them."""
    words, dim = (shape[0], shape[1] // 2), pool.head_dim
    tokens, pairs = iota(words, 0), (first >> 1) + iota(words, 1)
    index = page, *head, *sink_words(side, tokens, pairs, dim)
    return page_codec.split_words(load(pool.keys, index, held & (tokens < SINK_TOKENS) & (pairs < dim // 2)))


def read_tokens(schedule: Schedule, tokens: jax.Array) -> tuple[Token, jax.Array]:
    """The records of some tokens, and whether they are live."""
    is_live = tokens < schedule.counts[2]
    exists = tokens < schedule.tokens.shape[0]  # not `is_live`, so that these loads need not wait for the count
    return Token(*(load(schedule.tokens, (tokens, field), exists) for field in range(len(Token._fields)))), is_live


def append(planes: tuple[Ref, Ref], new: list[jax.Array], schedule: Schedule, slot: jax.Array, rows: jax.Array) -> None:
    """Stores f16 keys and values [R, padded D] in `open_planes`. `rows` [R, 1] count through tokens and KV heads."""
    pages, _, heads, _, dim = planes[VALUES].shape
    token, is_live = read_tokens(schedule, lax.div(rows, heads))
    is_stored, channels = is_live & (token.open_page >= 0), iota(new[0].shape, 1)
    at = jnp.where(is_stored, token.open_page, pages), slot, lax.rem(rows, heads)
    store(planes[KEYS], (*at, channels, token.offset), new[KEYS], is_stored & (channels < dim))
    store(planes[VALUES], (*at, token.offset, channels), new[VALUES], is_stored & (channels < dim))
