"""The "tpu" and "interpret-tpu" back ends."""

from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.backends import device_records
from jaxinfer.backends.kernels import Kernels, with_rope
from jaxinfer.backends.reference import attention as attention_reference
from jaxinfer.backends.reference import matmul as matmul_reference
from jaxinfer.cache.pool import PagePool
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.config import PAGE_TOKENS
from jaxinfer.pallas.tpu import attention as tpu_attention
from jaxinfer.pallas.tpu import matmul as tpu_matmul
from jaxinfer.pallas.tpu import pages as tpu_pages
from jaxinfer.pallas.tpu.calls import Tuning
from jaxinfer.quant import tpu_layout
from jaxinfer.quant.array import QuantArray

_TOO_OLD = "TPU v2", "TPU v3"  # their kernels have no bf16 products, and 16 KiB for page tables


def _chip() -> jax.Device | None:
    return jax.local_devices()[0] if jax.default_backend() == "tpu" else None


def missing_reason(name: str) -> str | None:
    """Why the kernels cannot run here."""
    device = _chip()
    if device is None:
        return "JAX sees no TPU; on a TPU host install `jaxinfer[tpu]`, and elsewhere use backend='interpret-tpu'"
    if device.device_kind.startswith(_TOO_OLD):
        return f"the TPU kernels need a TPU v4 or later, not the {device.device_kind}"
    return None


def default_tuning(name: str) -> Tuning:
    return Tuning(interpret=name.startswith("interpret"))


def device_tuning(name: str) -> Tuning:
    device = _chip()
    assert device is not None
    return Tuning(cores=getattr(device, "num_cores", 1), device=device_records.describe(device))


def _attend(
    tuning: Tuning, q: jax.Array, new: Any, pool: PagePool, batch: RaggedBatch, slot: jax.Array, *rest: Any
) -> tuple[jax.Array, jax.Array, PagePool]:
    batch = jax.tree.map(lambda field: jnp.asarray(field, jnp.int32), batch)
    runs, own = batch.segments(len(q), PAGE_TOKENS), None
    if new is not None:
        own = attention_reference.own_pages(new[0], new[1], pool, batch, slot, runs)
        pool = tpu_pages.store(own, pool, runs, batch.pages, batch.tails, slot, tuning)
    return *tpu_attention.attend(q, own, pool, runs, batch.pages, slot, *rest, tuning=tuning), pool  # type: ignore[misc]


def _embed(tokens: jax.Array, table: QuantArray, count: jax.Array) -> jax.Array:
    """`rowwise_reference.embed`, by slices. A gather of lanes could make XLA lay the whole table out anew."""

    def lane(token: jax.Array) -> list[jax.Array]:
        tile, row = jnp.divmod(token, table.tile_rows)
        return [lax.dynamic_index_in_dim(plane[0, tile], row, -1, keepdims=False) for plane in table.planes]

    planes = [jnp.moveaxis(words, 0, -1)[None] for words in lax.map(lane, jnp.clip(tokens, 0, table.rows - 1))]
    rows = tpu_layout.TpuTiles().dequantize(table.format, planes)[:, : table.columns]
    return jnp.where(((tokens >= 0) & (tokens < table.rows))[:, None], rows, jnp.nan)


def _passed_limit(q: jax.Array, pool: PagePool, batch: RaggedBatch) -> str | None:
    if pool.head_dim > tpu_attention.MAX_HEAD_DIM:
        return f"takes heads of up to {tpu_attention.MAX_HEAD_DIM}, not {pool.head_dim}"
    if q.shape[1] > pool.kv_heads * tpu_attention.MAX_GROUP:
        return f"takes up to {tpu_attention.MAX_GROUP} query heads for each KV head"
    runs = jax.eval_shape(lambda batch: batch.segments(len(q), PAGE_TOKENS), batch).begin.size
    if not tpu_attention.bounds_for(q.shape, pool, runs, batch.pages.shape).fits:
        return "has no room for {} page tables of {:,} entries (lower max_batch or context)".format(*batch.pages.shape)
    return None


@cache
def unchecked(tuning: Tuning) -> Kernels:
    """The kernels with no check on first use. XLA fuses the norm, bias, gate and residual around the matmul."""
    return Kernels(
        layout="tpu",
        repack=tpu_layout.repack,
        formats=tpu_layout.TPU_FORMATS,
        linear=partial(matmul_reference.linear, matmul=partial(tpu_matmul.matmul, tuning=tuning)),
        attention=with_rope(partial(_attend, tuning)),
        embed=_embed,
        attention_limit=_passed_limit,
        tolerance=lambda format: 2.0**-7,  # both operands of a product are rounded to bf16
    )
