"""Ops over a ragged batch that carry a fixed-size row of state for each sequence.

A sequence's row is `batch.tails[s]`, and reads as zeros while `batch.past[s]` is 0. Padding, and sequences without
tokens, touch no row. Donated rows are updated in place. Results have the same bits in any batch and at any chunking.
"""

import jax
import jax.numpy as jnp

from jaxinfer.backends.dispatch import Backend
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.errors import InputError
from jaxinfer.formulas import DeltaWeights
from jaxinfer.ops.paged_attention import Slot

__all__ = ["DeltaWeights", "causal_conv", "gated_delta"]

MAX_TAPS, MAX_HEAD_DIM = 8, 512


def _check(name: str, array: jax.Array, *shape: int | None) -> None:
    """None stands for any size."""
    fits = array.ndim == len(shape) and all(size in (None, n) for size, n in zip(shape, array.shape, strict=True))
    if not fits or array.dtype != jnp.float32:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise InputError(f"{name} is {array.dtype} {list(array.shape)}, not float32 [{wanted}]")


def causal_conv(
    x: jax.Array,
    taps: jax.Array,
    layer: jax.Array | int,
    history: jax.Array,
    slot: Slot,
    batch: RaggedBatch,
    backend: Backend,
    *,
    silu: bool,
) -> tuple[jax.Array, jax.Array]:
    """Filters each channel of x [T, C] along its sequence, then applies SiLU if asked: the result, and the history.

    `taps` is [layers, C, K], and `history` [rows, slots, K - 1, C] holds the last inputs. Both have the oldest first.
    """
    _check("x", x, None, None)
    _check("taps", taps, None, x.shape[1], None)
    if not 2 <= taps.shape[2] <= MAX_TAPS:
        raise InputError(f"a convolution has 2 to {MAX_TAPS} taps, not {taps.shape[2]}")
    _check("history", history, None, None, taps.shape[2] - 1, x.shape[1])
    layer, slot, batch = jax.tree.map(jnp.int32, (layer, slot, batch))
    return backend.kernels.causal_conv(x, taps, layer, history, slot, batch, silu)


def gated_delta(
    qkv: jax.Array,
    gate: jax.Array,
    beta: jax.Array,
    alpha: jax.Array,
    weights: DeltaWeights,
    layer: jax.Array | int,
    state: jax.Array,
    slot: Slot,
    batch: RaggedBatch,
    backend: Backend,
) -> tuple[jax.Array, jax.Array]:
    """A gated DeltaNet from its convolution's result to its output matrix's input [T, Nv d]: that, and the state.

    qkv is [T, (2 Nk + Nv) d], gate [T, Nv d], and beta and alpha [T, Nv]. Value head j uses key head j mod Nk. `state`
    is [rows, slots, Nv, d, d], where a head's S is key by value. Token by token, with q and k of unit length:

        S = exp(decay softplus(alpha + dt_bias)) S
        S = S + k (sigmoid(beta) (v - Sᵀk))ᵀ
        y = norm(Sᵀq / sqrt(d)) silu(gate)
    """
    _check("state", state, *[None] * 5)
    heads, dim = state.shape[2:4]
    _check("state", state, None, None, heads, dim, dim)
    if dim % 16 or not 0 < dim <= MAX_HEAD_DIM:
        raise InputError(f"a delta rule's head size is a multiple of 16 up to {MAX_HEAD_DIM}, not {dim}")
    _check("qkv", qkv, None, None)
    key_heads, rest = divmod(qkv.shape[1] - heads * dim, 2 * dim)
    if rest or key_heads < 1 or heads % key_heads:
        raise InputError(f"qkv has {qkv.shape[1]} columns, not (2 Nk + {heads}) * {dim} for an Nk that divides {heads}")
    _check("gate", gate, len(qkv), heads * dim)
    _check("beta", beta, len(qkv), heads)
    _check("alpha", alpha, len(qkv), heads)
    _check("decay", weights.decay, None, heads)
    _check("dt_bias", weights.dt_bias, len(weights.decay), heads)
    _check("the norm's weight", weights.norm.weight, len(weights.decay), dim)
    layer, slot, batch = jax.tree.map(jnp.int32, (layer, slot, batch))
    return backend.kernels.gated_delta(qkv, gate, beta, alpha, weights, layer, state, slot, batch)
