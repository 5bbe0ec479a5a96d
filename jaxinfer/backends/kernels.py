"""What a back end provides. The reference modules define each result."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.backends.reference import attention as attention_reference
from jaxinfer.backends.reference import experts as experts_reference
from jaxinfer.backends.reference import low_rank as low_rank_reference
from jaxinfer.backends.reference import matmul as matmul_reference
from jaxinfer.backends.reference import recurrent as recurrent_reference
from jaxinfer.backends.reference import rowwise as rowwise_reference
from jaxinfer.config import CacheFormat
from jaxinfer.formulas import Adapted, Gate, Routing
from jaxinfer.quant.formats import FORMATS, Format
from jaxinfer.quant.plain_blocks import plain_rows

FLOAT32_LIMIT = 2.0**-15  # the error allowed to a kernel that computes in float32


def copy_rows(format: Format, rows: np.ndarray, planes: Sequence[np.ndarray]) -> None:
    planes[0][...] = plain_rows(format, rows)


def with_rope(attend: Callable[..., Any]) -> Callable[..., Any]:
    """`Kernels.attention`, from a kernel that takes one number for its slot and leaves RoPE to XLA."""

    def attention(
        q: Any, new: Any, pool: Any, batch: Any, slot: Any, *rest: Any, angles: Any = None, feeds: Any = None
    ) -> Any:
        if angles is not None:
            q, new = rowwise_reference.turned(rowwise_reference.rope, q, new, angles, batch.count)
        return attend(q, new, pool, batch, jnp.int32(sum(jax.tree.leaves(slot))), *rest)

    return attention


class Kernels(NamedTuple):
    """A back end names the ops that it has kernels for. The others are the reference's, as `jaxinfer doctor` shows."""

    layout: str = "gguf"  # the weight layout that `linear` reads
    # Rearranges GGUF rows, uint8 [rows, row bytes], into that layout's planes, which are given as [tiles, ...].
    repack: Callable[[Format, np.ndarray, Sequence[np.ndarray]], None] = copy_rows
    linear: Callable[..., tuple[jax.Array, ...]] = matmul_reference.linear
    attention: Callable[..., Any] = with_rope(attention_reference.attention)
    rms_norm: Callable[..., jax.Array] = rowwise_reference.rms_norm
    rope: Callable[..., jax.Array] = rowwise_reference.rope
    embed: Callable[..., jax.Array] = rowwise_reference.embed
    sigmoid_gate: Callable[..., jax.Array] = rowwise_reference.sigmoid_gate
    gelu_gate: Callable[..., jax.Array] = rowwise_reference.gelu_gate
    # What `linear` makes of a gate's two products, with the same bits.
    gate: Callable[..., jax.Array] = rowwise_reference.gated
    add_low_rank: Callable[..., tuple[jax.Array, ...]] = low_rank_reference.add_low_rank
    soft_cap: Callable[..., jax.Array] = rowwise_reference.soft_cap
    causal_conv: Callable[..., tuple[jax.Array, jax.Array]] = recurrent_reference.causal_conv
    gated_delta: Callable[..., tuple[jax.Array, jax.Array]] = recurrent_reference.gated_delta
    route: Callable[..., Routing] = experts_reference.route
    experts: Callable[..., jax.Array] = experts_reference.experts
    # Works out what all layers' attention has in common: (batch, tokens, group, pool, window) to its `schedule`.
    schedule: Callable[..., Any] | None = None
    # `first_use.guarded` reads the rest. It gives other calls to the reference, with a warning.
    formats: tuple[Format, ...] = tuple(FORMATS.values())  # that `linear` has kernels for
    attention_limit: Callable[..., str | None] = lambda q, pool, batch: None  # the one that a call passes, in words
    tolerance: Callable[[Format | CacheFormat], float] = lambda format: FLOAT32_LIMIT  # of `kernel_cases.distance`


REFERENCE = Kernels()


def with_adapters(kernels: Kernels) -> Kernels:
    """For a back end whose `linear` knows no adapters: they are added to its products, and the gate comes after."""

    def linear(
        x: Any, weights: Any, layer: Any, count: Any, *fused: Any, feeds: Any = None, adapted: Adapted | None = None
    ) -> Any:
        if adapted is None:
            return kernels.linear(x, weights, layer, count, *fused, feeds=feeds)
        norm, residual, gated = fused
        products = kernels.linear(x, weights, layer, count, norm, residual, Gate.NONE)
        normed = x if norm is None else kernels.rms_norm(x, norm, layer, count)
        products = kernels.add_low_rank(products, normed, adapted, layer, count)
        return (kernels.gate(gated, *products, count),) if gated else products

    return kernels._replace(linear=linear)
