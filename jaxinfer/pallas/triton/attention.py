"""Paged attention in three launches: `prepare`, `attend` and `merge`."""

import math
from typing import Any

import jax

from jaxinfer.cache.pool import PagePool
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.pallas.tiles import Tuning
from jaxinfer.pallas.triton.attend import attend
from jaxinfer.pallas.triton.merge import merge
from jaxinfer.pallas.triton.operands import Operand
from jaxinfer.pallas.triton.prepare import prepare
from jaxinfer.pallas.triton.schedule import schedule
from jaxinfer.quant.array import StackedWeight


def attention(
    q: jax.Array,
    new: tuple[jax.Array, jax.Array] | None,
    pool: PagePool,
    batch: RaggedBatch,
    slot: Any,
    window: int | None,
    scale: float,
    angles: tuple[jax.Array, jax.Array] | None = None,
    feeds: StackedWeight | None = None,
    *,
    tuning: Tuning,
) -> tuple[jax.Array | Operand, jax.Array, PagePool]:
    """`ops.paged_attention.partial_attention`, on heads that are already padded."""
    tasks = getattr(batch, "schedule", None) or schedule(
        batch, len(q), q.shape[1] // pool.kv_heads, pool, window, tuning
    )
    slot = [term.reshape(1) for term in jax.tree.leaves(slot)]
    prepared, pool = prepare(q, new, angles, pool, tasks, slot, scale * math.log2(math.e), tuning)
    parts = attend(prepared, pool, tasks, slot, window, tuning)
    return merge(parts, prepared.new, pool, tasks, slot, feeds, tuning)
