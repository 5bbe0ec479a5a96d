"""Causal, grouped-query attention over a ragged batch and a page pool."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxinfer.backends.dispatch import Backend, choose_backend
from jaxinfer.cache.pool import PagePool
from jaxinfer.cache.ragged import RaggedBatch, ScheduledBatch
from jaxinfer.config import stored_head_dim
from jaxinfer.errors import InputError
from jaxinfer.ops.linear import check_index
from jaxinfer.quant.array import StackedWeight

Slot = jax.Array | int | tuple[jax.Array, ...]  # or terms that add up to it; on a GPU, XLA's sum would be a launch


def scheduled(
    batch: RaggedBatch, tokens: int, group: int, pool: PagePool, window: int | None, backend: Backend
) -> RaggedBatch:
    """The batch for a step's calls of `partial_attention`, with the work that they have in common done once."""
    if backend.kernels.schedule is None:
        return batch
    schedule = backend.kernels.schedule(batch, tokens, group, pool, window)
    return ScheduledBatch(batch.starts, batch.past, batch.pages, batch.tails, schedule, batch.count)


def partial_attention(
    q: jax.Array,
    new: tuple[jax.Array, jax.Array] | None,
    pool: PagePool,
    batch: RaggedBatch,
    slot: Slot,
    window: int | None,
    backend: Backend,
    *,
    angles: tuple[jax.Array, jax.Array] | None = None,
    scale: float | None = None,
    feeds: StackedWeight | None = None,
) -> tuple[Any, jax.Array, PagePool]:
    """Attention over the pages that this pool holds: the result [T, H, D], the log of its softmax sum [T, H], the pool.

    With `new`, the keys and values [T, Hkv, D] are stored, and queries see their own page too. Without, they see only
    whole pages before their own. A query that sees nothing gives zeros and -inf. Results over disjoint pages merge with
    the weights `softmax(log sums)`.

    Queries and keys are first turned by RoPE's `angles`, if given. `scale` multiplies the scores, and is 1 / sqrt(D)
    by default. `feeds` is as for `linear`.
    """
    if q.ndim != 3 or stored_head_dim(q.shape[2]) != pool.head_dim or q.shape[1] % pool.kv_heads:
        raise InputError(
            f"q has shape {q.shape}; the pool needs [tokens, a multiple of {pool.kv_heads} heads, {pool.head_dim}]"
        )
    tokens, _, dim = q.shape
    if new is not None and any(x.shape != (tokens, pool.kv_heads, dim) for x in new):
        raise InputError(f"k and v have shapes {new[0].shape} and {new[1].shape}, not {(tokens, pool.kv_heads, dim)}")
    if window is not None and window < 1:
        raise InputError(f"window={window} must be at least 1, or None for no window")
    padding = (0, 0), (0, 0), (0, pool.head_dim - dim)
    q, new = jax.tree.map(lambda x: jnp.pad(x.astype(jnp.float32), padding), (q, new))
    batch, slot = jax.tree.map(jnp.int32, (batch, slot))  # with jax_enable_x64, a caller's own have 64 bits
    fused = {"angles": angles, "feeds": feeds if dim == pool.head_dim else None}
    out, log_total, pool = backend.kernels.attention(q, new, pool, batch, slot, window, scale or dim**-0.5, **fused)
    return out if dim == pool.head_dim else out[..., :dim], log_total, pool


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    pool: PagePool,
    batch: RaggedBatch,
    slot: jax.Array | int = 0,
    *,
    window: int | None = None,
    backend: str | Backend = "auto",
) -> tuple[jax.Array, PagePool]:
    """Stores k and v [T, Hkv, D] in one slot of the pool and attends with q [T, H, D]: float32 [T, H, D], and the pool.

    With a `window`, a query sees that many positions, its own included.
    """
    check_index("slot", slot, "pool", pool.keys.shape[1])
    out, _, pool = partial_attention(q, (k, v), pool, batch, slot, window, choose_backend(backend))
    return out, pool
