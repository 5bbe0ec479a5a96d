"""What the integers of a block mean, and GGUF's way of storing them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.quant.formats import BF16, F16, F32, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, Format

FLOAT_TYPES = {F32: jnp.float32, F16: jnp.float16, BF16: jnp.bfloat16}
CODE_OFFSETS = {Q4_0: 8, Q5_0: 16, Q8_0: 0, Q4_K: 0, Q5_K: 0, Q6_K: 32}


class Blocks(NamedTuple):
    """Blocks taken apart, whichever layout held them."""

    codes: jax.Array  # integers [..., block values]
    halves: jax.Array  # uint8 [..., 2 or 4]: the f16 scale, and for Q4_K and Q5_K the f16 scale of the minimums
    scales: jax.Array | None  # uint8 [..., 12 or 16]: the sub-block scales of a K format, as GGUF stores them


def floats_from_bytes(data: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """uint8 [..., n * itemsize] to float32 [..., n]."""
    elements = data.reshape(*data.shape[:-1], -1, jnp.dtype(dtype).itemsize)
    return lax.bitcast_convert_type(elements, dtype).astype(jnp.float32)


def block_values(format: Format, blocks: Blocks) -> jax.Array:
    """float32 [..., block values]. Every product is exact, so the result does not depend on fused multiply-adds."""
    halves = floats_from_bytes(blocks.halves, jnp.float16)
    codes = (blocks.codes.astype(jnp.int32) - CODE_OFFSETS[format]).astype(jnp.float32)
    if blocks.scales is None:
        return halves * codes
    if format == Q6_K:
        return jnp.repeat(halves * blocks.scales.astype(jnp.int8), 16, -1) * codes
    first, second, shared = jnp.split(blocks.scales, 3, -1)
    scales = jnp.concatenate([first & 63, (shared & 15) | (first >> 6 << 4)], -1)
    minimums = jnp.concatenate([second & 63, (shared >> 4) | (second >> 6 << 4)], -1)
    return jnp.repeat(halves[..., :1] * scales, 32, -1) * codes - jnp.repeat(halves[..., 1:] * minimums, 32, -1)


def _planar_fields(data: jax.Array, bits: int, run: int) -> jax.Array:
    """GGUF's order: in each run of bytes, the lowest field of every byte comes first, then the next field."""
    runs = data.reshape(*data.shape[:-1], -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return ((runs >> shifts) & ((1 << bits) - 1)).reshape(*data.shape[:-1], -1)


def split_gguf(format: Format, data: jax.Array) -> Blocks:
    """Takes apart quantized GGUF blocks, uint8 [..., block bytes]. NumPy arrays work too."""
    if format == Q4_0:
        return Blocks(_planar_fields(data[..., 2:], 4, 16), data[..., :2], None)
    if format == Q5_0:
        codes = _planar_fields(data[..., 6:], 4, 16) | _planar_fields(data[..., 2:6], 1, 1) << 4
        return Blocks(codes, data[..., :2], None)
    if format == Q8_0:
        return Blocks(data[..., 2:].astype(np.int8), data[..., :2], None)
    if format == Q4_K:
        return Blocks(_planar_fields(data[..., 16:], 4, 32), data[..., :4], data[..., 4:16])
    if format == Q5_K:
        codes = _planar_fields(data[..., 48:], 4, 32) | _planar_fields(data[..., 16:48], 1, 32) << 4
        return Blocks(codes, data[..., :4], data[..., 4:16])
    codes = _planar_fields(data[..., :128], 4, 64) | _planar_fields(data[..., 128:192], 2, 32) << 4
    return Blocks(codes, data[..., 208:], data[..., 192:208])
