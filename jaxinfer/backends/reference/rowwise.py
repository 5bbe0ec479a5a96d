"""The per-token ops in plain XLA."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.formulas import CLAMP_LIMIT, CLAMP_SLOPE, GELU_CUBIC, GELU_LINEAR, Gate
from jaxinfer.quant.array import Norm, QuantArray


def ordered_sum(x: jax.Array, axis: int = -1) -> jax.Array:
    """Sums an axis, keeping it, by halves. XLA picks a reduction's order from the whole array's shape."""
    size = 1 << (x.shape[axis] - 1).bit_length()
    x = jnp.pad(x, [(0, size - x.shape[axis] if i == axis % x.ndim else 0) for i in range(x.ndim)])
    while size > 1:
        size //= 2
        x = lax.slice_in_dim(x, 0, size, axis=axis) + lax.slice_in_dim(x, size, None, axis=axis)
    return x


def _rounded(x: jax.Array) -> jax.Array:
    """x itself, in a form that XLA cannot merge with the arithmetic that made it."""
    return jnp.where(jnp.isnan(x), jnp.nan, x)


def rounded_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """A rounded product. Whether XLA fuses a bare one into the following add depends on the shapes around it."""
    return _rounded(a * b)


def sigmoid_gate(x: jax.Array, gate: jax.Array, count: jax.Array) -> jax.Array:
    """x sigmoid(gate), for float32 arrays of one shape [T, ...]."""
    return rounded_product(_rounded(x), _rounded(jax.nn.sigmoid(_rounded(gate))))


def gelu_gate(x: jax.Array, gate: jax.Array, count: jax.Array) -> jax.Array:
    """x gelu(gate), for float32 arrays of one shape [T, ...]."""
    gate = _rounded(gate)
    slope = GELU_LINEAR + rounded_product(rounded_product(gate, gate), jnp.float32(GELU_CUBIC))
    return rounded_product(_rounded(x), sigmoid_gate(gate, gate * slope, count))


def gated(kind: Gate, gate: jax.Array, up: jax.Array, count: jax.Array) -> jax.Array:
    """What a feed-forward network makes of its first two products."""
    if kind == Gate.GELU:
        return gelu_gate(up, gate, count)
    if kind == Gate.CLAMPED:
        gate, up = jnp.minimum(gate, CLAMP_LIMIT), up.clip(-CLAMP_LIMIT, CLAMP_LIMIT)
        return sigmoid_gate(gate, CLAMP_SLOPE * gate, count) * (up + 1)
    return jax.nn.silu(gate) * up


def soft_cap(x: jax.Array, cap: float, count: jax.Array) -> jax.Array:
    """cap tanh(x / cap), for float32 x [T, ...]."""
    return rounded_product(jnp.tanh(rounded_product(_rounded(x), jnp.float32(1 / cap))), jnp.float32(cap))


def rms_norm(x: jax.Array, norm: Norm, layer: jax.Array, count: jax.Array) -> jax.Array:
    """Normalizes the last axis of float32 x [T, ...]."""
    mean_square = rounded_product(ordered_sum(rounded_product(x, x)), jnp.float32(1 / x.shape[-1]))
    return rounded_product(x * lax.rsqrt(mean_square + norm.eps), norm.weight[layer])


def rope(x: jax.Array, cos: jax.Array, sin: jax.Array, count: jax.Array) -> jax.Array:
    """Turns dimensions i and i + D/2 of x [T, H, D] by the angles whose cos and sin are [T, D/2]."""
    first, second = jnp.split(x, 2, -1)
    cos, sin = cos[:, None], sin[:, None]
    turned = (
        rounded_product(first, cos) - rounded_product(second, sin),
        rounded_product(second, cos) + rounded_product(first, sin),
    )
    return jnp.concatenate(turned, -1)


def turned(
    rope: Callable[..., jax.Array], q: jax.Array, new: Any, angles: tuple[jax.Array, jax.Array], count: jax.Array
) -> tuple[jax.Array, Any]:
    """Queries, and any new keys and values, after a back end's `rope`. Channels past the angles are padding."""

    def turn(x: jax.Array) -> jax.Array:
        dim = 2 * angles[0].shape[1]
        return jnp.pad(rope(x[..., :dim], *angles, count), ((0, 0), (0, 0), (0, x.shape[2] - dim)))

    return turn(q), new and (turn(new[0]), new[1])


def embed(tokens: jax.Array, table: QuantArray, count: jax.Array) -> jax.Array:
    """Rows of the table for int32 tokens [T], as float32 [T, K]. An id outside the table gives NaN."""
    known = (tokens >= 0) & (tokens < table.rows)
    tile, row = jnp.divmod(jnp.where(known, tokens, 0), table.tile_rows)
    if table.tile_rows == 1:
        rows = table.dequantize_tiles(0, tile)
    else:
        rows = lax.map(lambda at: table.dequantize_tiles(0, at[0][None])[at[1]], (tile, row), batch_size=8)
    return jnp.where(known[:, None], rows, jnp.nan)
