"""The ops around the Mosaic GPU kernels. XLA adds biases, gates and residuals, and writes the cache."""

from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.backends.reference import attention as attention_reference
from jaxinfer.backends.reference import matmul as matmul_reference
from jaxinfer.cache import codec as kv_codec
from jaxinfer.cache.pool import PagePool
from jaxinfer.cache.ragged import RaggedBatch, Segments
from jaxinfer.config import PAGE_TOKENS
from jaxinfer.formulas import Gate
from jaxinfer.pallas.mosaic import attention as mosaic_attention
from jaxinfer.pallas.mosaic import matmul as mosaic_matmul
from jaxinfer.pallas.mosaic import rows as mosaic_rows
from jaxinfer.pallas.tiles import Tuning
from jaxinfer.quant.array import Norm, StackedWeight

_PACKED_TOGETHER = 8  # pages; always as many, so that XLA gives their sums one order


def _launch(tuning: Tuning) -> mosaic_rows.Launch:
    return import_module(f"jaxinfer.pallas.mosaic.{'warps_interpreter' if tuning.interpret else 'calls'}").launch


def linear(
    x: jax.Array,
    weights: tuple[StackedWeight, ...],
    layer: jax.Array,
    count: jax.Array,
    norm: Norm | None,
    residual: jax.Array | None,
    gated: Gate,
    feeds: StackedWeight | None = None,
    *,
    tuning: Tuning,
) -> tuple[jax.Array, ...]:
    """`ops.linear.linear`."""
    products = iter(mosaic_matmul.products(_launch(tuning), x, weights, layer, count, norm, tuning))
    return matmul_reference.linear(x, weights, layer, count, None, residual, gated, matmul=lambda *_: next(products))


def rms_norm(*arguments: Any, tuning: Tuning) -> jax.Array:
    return mosaic_rows.rms_norm(_launch(tuning), *arguments)


def _packed(own: tuple[jax.Array, jax.Array], is_first: jax.Array, whole: jax.Array, pool: PagePool) -> Any:
    """Each run's packed page and its sinks, or anything if it is not `whole`."""

    @jax.vmap
    def pack(keys: jax.Array, values: jax.Array, is_first: jax.Array) -> Any:
        return kv_codec.pack_page(keys, values, is_first, pool.format), kv_codec.pack_sinks(keys, values)

    def pack_group(group: tuple[jax.Array, ...]) -> Any:
        nothing = partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(pack, *group[:3]))
        return lax.cond(group[3].any(), lambda: pack(*group[:3]), nothing)

    return mosaic_attention.map_in_groups(pack_group, (*own, is_first, whole), _PACKED_TOGETHER)


def _store(
    own: tuple[jax.Array, jax.Array], pool: PagePool, batch: RaggedBatch, slot: jax.Array, runs: Segments
) -> PagePool:
    """`attention_reference.store_pages` for all runs at once, since a card takes long over each turn of a loop."""

    def put(plane: Any, index: jax.Array, wanted: jax.Array, blocks: jax.Array) -> jax.Array:
        index = jnp.where(wanted & (index >= 0), index, len(plane))
        return plane.at[index, slot, :, : blocks.shape[2]].set(blocks, mode="drop")

    page, used = batch.pages[runs.sequence, runs.block + pool.format.sink_pages], runs.end > runs.begin
    if not pool.format.quantized:
        return pool.replace(keys=put(pool.keys, page, used, own[0]), values=put(pool.values, page, used, own[1]))
    whole, tail = used & (runs.end % PAGE_TOKENS == 0), batch.tails[runs.sequence]
    is_last = used & (runs.end + runs.shift == batch.starts[runs.sequence + 1])
    packed, sinks = _packed(own, runs.block == 0, whole, pool)
    pool = pool.replace(keys=put(pool.keys, batch.pages[runs.sequence, 0], whole & (runs.block == 0), sinks))
    return pool.replace(
        **{name: put(getattr(pool, name), page, whole, blocks) for name, blocks in packed._asdict().items()},
        tail_keys=put(pool.tail_keys, tail, is_last, own[0]),
        tail_values=put(pool.tail_values, tail, is_last, own[1]),
    )


def _tokens(
    count: int, pool: PagePool, batch: RaggedBatch, runs: Segments, window: int | None
) -> mosaic_attention.Tokens:
    index, sequence, position = jnp.arange(count, dtype=jnp.int32), batch.sequences(count), batch.positions(count)
    own = ((runs.end > runs.begin) & (runs.end + runs.shift <= index[:, None])).sum(1, dtype=jnp.int32)
    table = jnp.asarray(batch.pages)[sequence, pool.format.sink_pages :]
    pages = jnp.arange(table.shape[1], dtype=jnp.int32)
    wanted = (table >= 0) & (pages < position[:, None] // PAGE_TOKENS)
    if window is not None:
        wanted &= (pages + 1) * PAGE_TOKENS > position[:, None] - window + 1
    first, end = jnp.where(wanted, pages, len(pages)).min(1), jnp.where(wanted, pages + 1, 0).max(1)
    own, end = jnp.minimum(own, len(runs.end) - 1), jnp.where(index < batch.count, end, -1)
    return mosaic_attention.Tokens(sequence, position, own, first, end)


def schedule(
    batch: RaggedBatch, tokens: int, group: int, pool: PagePool, window: int | None, *, tuning: Tuning
) -> tuple[Segments, mosaic_attention.Tokens]:
    runs = batch.segments(tokens, PAGE_TOKENS)
    return runs, _tokens(tokens, pool, batch, runs, window)


def attention(
    q: jax.Array,
    new: tuple[jax.Array, jax.Array] | None,
    pool: PagePool,
    batch: RaggedBatch,
    slot: jax.Array,
    window: int | None,
    scale: float,
    *,
    tuning: Tuning,
) -> tuple[jax.Array, jax.Array, PagePool]:
    """`ops.paged_attention.partial_attention`, on heads that are already padded."""
    runs, tokens = getattr(batch, "schedule", None) or schedule(batch, len(q), 0, pool, window, tuning=tuning)
    own = None
    if new is not None:
        # The barrier has the old rows read before any is replaced; without it, XLA would copy the planes.
        own = lax.optimization_barrier(attention_reference.own_pages(*new, pool, batch, slot, runs))
        pool = _store(own, pool, batch, slot, runs)
    return *mosaic_attention.attend(_launch(tuning), q, tokens, own, pool, batch.pages, slot, window, scale), pool
