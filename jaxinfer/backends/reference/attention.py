"""Paged attention in plain XLA. Each step of each loop has one shape, so no result depends on the batch."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.cache import codec as kv_codec
from jaxinfer.cache.pool import PagePool
from jaxinfer.cache.ragged import RaggedBatch, Segments
from jaxinfer.config import PAGE_TOKENS, SINK_TOKENS

TILE_QUERIES = 8
PAGES_PER_GROUP = 16


class Softmax(NamedTuple):
    """An online softmax's state for a tile of queries."""

    peak: jax.Array  # [Hkv, Q, G]
    total: jax.Array  # [Hkv, Q, G]
    weighted: jax.Array  # [Hkv, Q, G, D]


def _absorb(state: Softmax, q: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array) -> Softmax:
    """q [Hkv, Q, G, D] meets keys [Hkv, D, n] and values [Hkv, n, D] where `visible` [Q, n] is true."""
    scores = jnp.einsum("hqgd,hdn->hqgn", q, keys.astype(jnp.float32), precision="highest")
    scores = jnp.where(visible[:, None], scores, -jnp.inf)
    peak = lax.stop_gradient(jnp.maximum(state.peak, scores.max(-1)))
    weights, kept = jnp.exp(scores - peak[..., None]), jnp.exp(state.peak - peak)
    weighted = jnp.einsum("hqgn,hnd->hqgd", weights, values.astype(jnp.float32), precision="highest")
    return Softmax(peak, state.total * kept + weights.sum(-1), state.weighted * kept[..., None] + weighted)


def _when(condition: jax.Array, update: Callable[[Softmax], Softmax], state: Softmax) -> Softmax:
    return lax.cond(condition, update, lambda unchanged: unchanged, state)


def _page_id(pool: PagePool, batch: RaggedBatch, sequence: jax.Array, page: jax.Array | int) -> jax.Array:
    return batch.pages[sequence, page + pool.format.sink_pages]


def own_pages(
    k: jax.Array, v: jax.Array, pool: PagePool, batch: RaggedBatch, slot: jax.Array, runs: Segments
) -> tuple[jax.Array, jax.Array]:
    """The f16 page of each run, old rows and new together: keys [U, Hkv, D, 64] and values [U, Hkv, 64, D]."""
    if pool.tail_keys is None or pool.tail_values is None:
        keys, values, index = pool.keys, pool.values, _page_id(pool, batch, runs.sequence, runs.block)
    else:
        keys, values, index = pool.tail_keys, pool.tail_values, batch.tails[runs.sequence]
    positions = runs.block[:, None] * PAGE_TOKENS + jnp.arange(PAGE_TOKENS)
    source = jnp.clip(positions + runs.shift[:, None], 0, len(k) - 1)
    is_old = (positions < runs.begin[:, None])[:, None, :, None]
    is_written = (positions < runs.end[:, None])[:, None, :, None]

    def merged(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(is_old, old, jnp.where(is_written, kv_codec.to_f16(new)[source].swapaxes(1, 2), 0))

    return merged(keys[index, slot].swapaxes(2, 3), k).swapaxes(2, 3), merged(values[index, slot], v)


def store_pages(
    keys: jax.Array, values: jax.Array, pool: PagePool, batch: RaggedBatch, slot: jax.Array, runs: Segments
) -> PagePool:
    """Writes what `own_pages` gave into the pool, packing each page that is now whole."""

    def put(plane: jax.Array | None, index: jax.Array, wanted: jax.Array, block: jax.Array) -> jax.Array:
        assert plane is not None
        corner = (jnp.maximum(index, 0), slot, *[jnp.int32(0)] * 3)
        old = lax.dynamic_slice(plane, corner, (1, 1, *block.shape))
        return lax.dynamic_update_slice(plane, jnp.where(wanted & (index >= 0), block, old), corner)

    def store(pool: PagePool, item: tuple[jax.Array, jax.Array, Segments]) -> tuple[PagePool, None]:
        keys, values, run = item
        page, used = _page_id(pool, batch, run.sequence, run.block), run.end > run.begin
        if not pool.format.quantized:
            return pool.replace(
                keys=put(pool.keys, page, used, keys), values=put(pool.values, page, used, values)
            ), None
        whole, tail = used & (run.end % PAGE_TOKENS == 0), batch.tails[run.sequence]
        arguments = lax.stop_gradient((keys, values, run.block == 0))
        shapes = jax.eval_shape(lambda: kv_codec.pack_page(*arguments, pool.format))
        packed = lax.cond(
            whole, lambda: kv_codec.pack_page(*arguments, pool.format), lambda: jax.tree.map(jnp.zeros_like, shapes)
        )
        sinks = kv_codec.pack_sinks(*arguments[:2])
        with_sinks = put(pool.keys, batch.pages[run.sequence, 0], whole & (run.block == 0), sinks)
        return pool.replace(
            keys=put(with_sinks, page, whole, packed.keys),
            values=put(pool.values, page, whole, packed.values),
            key_ranges=put(pool.key_ranges, page, whole, packed.key_ranges),
            value_ranges=put(pool.value_ranges, page, whole, packed.value_ranges),
            tail_keys=put(pool.tail_keys, tail, used, keys),
            tail_values=put(pool.tail_values, tail, used, values),
        ), None

    return lax.scan(store, pool, (keys, values, runs))[0]


def _read_page(pool: PagePool, page: jax.Array, slot: jax.Array) -> tuple[jax.Array, jax.Array]:
    if pool.key_ranges is None or pool.value_ranges is None:
        return pool.keys[page, slot], pool.values[page, slot]
    planes = pool.keys, pool.values, pool.key_ranges, pool.value_ranges
    return kv_codec.unpack_page(kv_codec.PackedPage(*(plane[page, slot] for plane in planes)), pool.format)


def _attend_tile(
    q: jax.Array,
    own: tuple[jax.Array, jax.Array] | None,
    tile: Segments,
    pool: PagePool,
    batch: RaggedBatch,
    slot: jax.Array,
    window: int | None,
) -> Softmax:
    """q [Hkv, Q, G, D] holds the positions of one aligned tile."""
    quantized = pool.format.quantized
    positions = (tile.block * TILE_QUERIES + jnp.arange(TILE_QUERIES))[:, None]
    own_page = tile.begin // PAGE_TOKENS
    first_page = 0 if window is None else jnp.maximum(tile.begin - window + 1, 0) // PAGE_TOKENS

    def visible(page: jax.Array | int, tokens: int = PAGE_TOKENS) -> jax.Array:
        distance = positions - (page * PAGE_TOKENS + jnp.arange(tokens))
        return distance >= 0 if window is None else (distance >= 0) & (distance < window)

    rotated = kv_codec.hadamard(q) if quantized else q

    def earlier_page(state: Softmax, page: jax.Array) -> tuple[Softmax, None]:
        index = _page_id(pool, batch, tile.sequence, page)
        mask = visible(page) & (page * PAGE_TOKENS + jnp.arange(PAGE_TOKENS) >= quantized * SINK_TOKENS)
        wanted = (page >= first_page) & (page < own_page) & (index >= 0)
        return _when(wanted, lambda s: _absorb(s, rotated, *_read_page(pool, index, slot), mask), state), None

    # Two levels of conditions skip unused pages quickly and, unlike a loop with traced bounds, can be differentiated.
    def page_group(state: Softmax, first: jax.Array) -> tuple[Softmax, None]:
        pages = first + jnp.arange(min(PAGES_PER_GROUP, batch.pages.shape[1]))
        wanted = (first < own_page) & (pages[-1] >= first_page)
        return _when(wanted, lambda s: lax.scan(earlier_page, s, pages)[0], state), None

    state = Softmax(jnp.full(q.shape[:-1], -1e30), jnp.zeros(q.shape[:-1]), jnp.zeros_like(q))
    state = jax.tree.map(lambda part: part.astype(jnp.float32), state)
    state = lax.scan(page_group, state, jnp.arange(0, batch.pages.shape[1], PAGES_PER_GROUP))[0]
    if quantized:
        state = state._replace(weighted=kv_codec.hadamard(state.weighted))
        sink_page = batch.pages[tile.sequence, 0]
        sinks = kv_codec.unpack_sinks(pool.keys[sink_page, slot], pool.head_dim)
        wanted = (own_page > 0) & (first_page == 0) & (sink_page >= 0)
        state = _when(wanted, lambda s: _absorb(s, q, *sinks, visible(0, SINK_TOKENS)), state)
    return state if own is None else _absorb(state, q, *own, visible(own_page))


def attention(
    q: jax.Array,
    new: tuple[jax.Array, jax.Array] | None,
    pool: PagePool,
    batch: RaggedBatch,
    slot: jax.Array,
    window: int | None,
    scale: float,
) -> tuple[jax.Array, jax.Array, PagePool]:
    """`ops.paged_attention.partial_attention`, on heads that are already padded."""
    tokens, heads, dim = q.shape
    runs, tiles = batch.segments(tokens, PAGE_TOKENS), batch.segments(tokens, TILE_QUERIES)
    own = None
    if new is not None:
        own = own_pages(*new, pool, batch, slot, runs)
        pool = store_pages(*own, pool, batch, slot, runs)
    grouped = (q * scale).reshape(tokens, pool.kv_heads, -1, dim)

    def tile_result(tile: Segments) -> tuple[jax.Array, jax.Array]:
        positions = tile.block * TILE_QUERIES + jnp.arange(TILE_QUERIES)
        queries = grouped[jnp.clip(positions, tile.begin, tile.end - 1) + tile.shift].swapaxes(0, 1)
        run = jnp.argmax((runs.sequence == tile.sequence) & (runs.begin <= tile.begin) & (tile.begin < runs.end))
        state = _attend_tile(queries, own and (own[0][run], own[1][run]), tile, pool, batch, slot, window)
        out = state.weighted / jnp.where(state.total == 0, 1, state.total)[..., None]
        return out.swapaxes(0, 1).reshape(-1, heads, dim), (state.peak + jnp.log(state.total)).swapaxes(0, 1)

    def skip(tile: Segments) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros((TILE_QUERIES, heads, dim), q.dtype), jnp.zeros((TILE_QUERIES, *grouped.shape[1:3]), q.dtype)

    out, log_total = lax.map(jax.checkpoint(lambda t: lax.cond(t.end > t.begin, tile_result, skip, t)), tiles)
    token = jnp.arange(tokens)[:, None]
    tile_of = jnp.argmax((token >= tiles.begin + tiles.shift) & (token < tiles.end + tiles.shift), -1)
    row_of = batch.positions(tokens) % TILE_QUERIES
    return out[tile_of, row_of], log_total[tile_of, row_of].reshape(tokens, heads), pool
