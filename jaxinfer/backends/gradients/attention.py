"""Attention in the form that is differentiated: a tile of one sequence's queries at a time, over its whole context.

A step's own keys and values count as exact, so their gradient is float32 and passes whatever the cache's format. What
earlier steps left in a quantized cache is a constant. S is the sequences, and C the positions that a page table covers.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxinfer.backends.gradients.rules import live
from jaxinfer.backends.reference import attention as attention_reference
from jaxinfer.backends.reference import rowwise
from jaxinfer.cache import codec as kv_codec
from jaxinfer.cache.pool import PagePool
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.config import PAGE_TOKENS, SINK_TOKENS
from jaxinfer.errors import warn_once

TILE_QUERIES = 128
TILE_SCORES = 1 << 23  # a tile takes fewer queries where it would have more scores than this


@jax.custom_jvp
def _watched(tails: Any) -> Any:
    return tails


def _warn_of_tangents(primals: Any, tangents: Any) -> Any:
    if not all(isinstance(tangent, SymbolicZero) for tangent in tangents[0]):
        warn_once(
            "a gradient does not pass through a quantized cache into an earlier call; to follow it there, use "
            'init_cache(..., kv_cache="f16"), and if it is meant to stop, pass jax.lax.stop_gradient(cache)'
        )
    return _watched(*primals), tangents[0]


_watched.defjvp(_warn_of_tangents, symbolic_zeros=True)


def from_earlier_call(pool: PagePool) -> PagePool:
    """The same pool, which warns if a gradient would be lost in it.

    Use it before the layers' scan. Within that, the pool always carries the tangents of the layers before.
    """
    if not pool.format.quantized:
        return pool
    tail_keys, tail_values = _watched((pool.tail_keys, pool.tail_values))
    return pool.replace(tail_keys=tail_keys, tail_values=tail_values)


def _cached(pool: PagePool, batch: RaggedBatch, slot: jax.Array) -> list[jax.Array]:
    """Keys and values as float32 [S, Hkv, C, D]. Positions from `batch.past` on hold anything."""
    table = batch.pages[:, pool.format.sink_pages :]
    planes = [plane[table, slot] for plane in pool.page_planes().values()]
    if pool.tail_keys is None or pool.tail_values is None:
        pages = [planes[0].swapaxes(-1, -2), planes[1]]
    else:
        keys, values = kv_codec.unpack_page(kv_codec.PackedPage(*lax.stop_gradient(planes)), pool.format)
        sinks = jax.vmap(kv_codec.unpack_sinks, (0, None))(pool.keys[batch.pages[:, 0], slot], pool.head_dim)
        tails = lax.stop_gradient((pool.tail_keys[batch.tails, slot], pool.tail_values[batch.tails, slot]))
        is_tail = (jnp.arange(table.shape[1]) == batch.past[:, None] // PAGE_TOKENS)[..., None, None, None]

        def restored(rotated: jax.Array, sinks: jax.Array, tail: jax.Array) -> jax.Array:
            rows = kv_codec.hadamard(rotated).at[:, 0, :, :SINK_TOKENS].set(sinks.astype(jnp.float32))
            return jnp.where(is_tail, tail[:, None], rows)

        pages = [
            restored(*(part.swapaxes(-1, -2) for part in (keys, sinks[0], tails[0]))),
            restored(values, sinks[1], tails[1]),
        ]
    shape = len(table), pool.kv_heads, -1, pool.head_dim
    return [rows.astype(jnp.float32).swapaxes(1, 2).reshape(shape) for rows in pages]


def _context(
    new: tuple[jax.Array, jax.Array], pool: PagePool, batch: RaggedBatch, slot: jax.Array
) -> tuple[list[jax.Array], jax.Array]:
    """Each sequence's keys and values, old and new, [S, Hkv, C, D], and which positions this pool has, [S, C]."""
    is_held = jnp.repeat(batch.pages[:, pool.format.sink_pages :] >= 0, PAGE_TOKENS, 1)
    offsets = jnp.arange(is_held.shape[1]) - batch.past[:, None]
    source = jnp.clip(batch.starts[:-1, None] + offsets, 0, len(new[0]) - 1)
    is_old = is_held & (offsets < 0)
    pairs = zip(_cached(pool, batch, slot), new, strict=True)
    rows = [jnp.where(is_old[:, None, :, None], old, fresh[source].swapaxes(1, 2)) for old, fresh in pairs]
    return rows, is_old | (offsets >= 0)


def attention(
    q: jax.Array,
    new: tuple[jax.Array, jax.Array],
    pool: PagePool,
    batch: RaggedBatch,
    slot: jax.Array,
    window: int | None,
    scale: float,
    angles: tuple[jax.Array, jax.Array] | None = None,
) -> tuple[jax.Array, jax.Array, PagePool]:
    (tokens, heads, dim), sequences = q.shape, len(batch.past)
    q, new = live((q, new), batch.count)
    if angles is not None:
        q, new = rowwise.turned(rowwise.rope, q, new, angles, batch.count)
    (keys, values), is_held = _context(new, pool, batch, slot)
    grouped, context = (q * scale).reshape(tokens, pool.kv_heads, -1, dim), is_held.shape[1]
    size = max(1, min(tokens, context, TILE_QUERIES, TILE_SCORES // (heads * context)))

    # Tiles count from a sequence's first new token.
    counts = -(-jnp.diff(batch.starts) // size)
    first_tiles = jnp.cumsum(counts) - counts
    tiles = jnp.arange(min((tokens + sequences * (size - 1)) // size, sequences * -(-context // size)))
    owners = (tiles[:, None] >= first_tiles[1:]).sum(-1)
    offsets = (tiles - first_tiles[owners])[:, None] * size + jnp.arange(size)
    # XLA's CPU products are fastest with a key head's queries on one axis, and the positions last.
    queries = grouped[jnp.minimum(batch.starts[owners, None] + offsets, tokens - 1)].swapaxes(1, 2)
    keys, values, group = keys.swapaxes(2, 3), values.swapaxes(2, 3), grouped.shape[2]

    @jax.checkpoint
    def attend(tile: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        sequence, offsets, queries = tile
        distance = jnp.repeat(batch.past[sequence] + offsets, group)[:, None] - jnp.arange(context)
        visible = is_held[sequence] & (distance >= 0) & (distance < min(window or context, context))
        scores = queries.reshape(len(queries), -1, dim) @ keys[sequence] + jnp.where(visible, 0.0, -1e30)
        peak = lax.stop_gradient(scores.max(-1))
        weights = lax.optimization_barrier(jnp.exp(scores - peak[..., None]))
        total = weights.sum(-1)
        out = jnp.einsum("hqc,hdc->hqd", weights, values[sequence]) / total[..., None]
        log_total = (peak + jnp.log(total)).reshape(queries.shape[:-1])
        return out.reshape(queries.shape).swapaxes(0, 1), log_total.swapaxes(0, 1)

    out, log_total = lax.map(attend, (owners, offsets, queries))
    sequence = batch.sequences(tokens)
    place = jnp.minimum(first_tiles[sequence] * size + jnp.arange(tokens) - batch.starts[sequence], offsets.size - 1)
    out, log_total = live((out.reshape(-1, heads, dim)[place], log_total.reshape(-1, heads)[place]), batch.count)

    runs = batch.segments(tokens, PAGE_TOKENS)
    own = attention_reference.own_pages(new[0], new[1], pool, batch, slot, runs)
    return out, log_total, attention_reference.store_pages(*own, pool, batch, slot, runs)
