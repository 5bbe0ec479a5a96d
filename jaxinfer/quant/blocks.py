"""Blocks taken apart, and the values that their parts give. `formats` says what each part means."""

from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gguf import quants
from jax import lax

from jaxinfer.quant.formats import BF16, F16, F32, Bits, Format

FLOAT_TYPES = {F32: jnp.float32, F16: jnp.float16, BF16: jnp.bfloat16}


class Blocks(NamedTuple):
    """Blocks taken apart, whichever layout held them. The parts are JAX or NumPy arrays."""

    codes: Any  # unsigned integers [..., code count]
    factors: Any  # uint8 [..., 2 * factor count]
    scales: Any = None  # uint8 [..., scale bytes]
    signs: Any = None  # with a grid, 0 or 1 [..., block values]


def floats_from_bytes(data: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """uint8 [..., n * itemsize] to float32 [..., n]."""
    elements = data.reshape(*data.shape[:-1], -1, jnp.dtype(dtype).itemsize)
    return lax.bitcast_convert_type(elements, dtype).astype(jnp.float32)


def read_integers(data: Any, parts: tuple[Bits, ...], count: int) -> Any:
    """`count` unsigned integers from each block of uint8 [..., block bytes], a JAX or NumPy array."""
    dtype = np.uint8 if sum(bits.width for bits in parts) <= 8 else np.uint16
    integers, done = None, 0
    for at, width, run in parts:
        fields = data[..., at : at + count * width // 8]
        if width < 8:
            shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
            fields = (fields.reshape(*data.shape[:-1], -1, 1, run) >> shifts) & ((1 << width) - 1)
        fields = fields.reshape(*data.shape[:-1], count).astype(dtype, copy=False)
        integers, done = fields if integers is None else integers | fields << done, done + width
    return integers


def split_blocks(format: Format, data: Any) -> Blocks:
    """Takes apart quantized blocks, uint8 [..., plain bytes], a JAX or NumPy array."""
    scales, grid = format.scales, format.grid
    return Blocks(
        read_integers(data, format.codes, format.code_count),
        data[..., format.factors_at : format.factors_at + 2 * format.factor_count],
        read_integers(data, scales.bits, format.scale_bytes) - np.uint8(scales.offset) if scales else None,
        read_integers(data, (grid.signs,), format.block_values) if grid else None,
    )


def scales_and_minimums(format: Format, data: Any) -> tuple[Any, Any]:
    """The integers [..., groups] that `Blocks.scales` holds. The minimums are None in a format without them."""
    assert format.scales
    if format.scales.kind == "signed":
        return data.astype(np.int8), None
    if format.scales.kind == "nibble pairs":
        return data & 15, data >> 4
    first, second, shared = data[..., :4], data[..., 4:8], data[..., 8:]
    concatenate: Any = np.concatenate if isinstance(data, np.ndarray) else jnp.concatenate
    scales = concatenate([first & 63, (shared & 15) | (first >> 6 << 4)], -1)
    return scales, concatenate([second & 63, (shared >> 4) | (second >> 6 << 4)], -1)


@cache
def grid_codes(name: str) -> np.ndarray:
    """A type's grid, from the `gguf` package, as each magnitude's place in the codebook: uint8 [entries, values]."""
    source = getattr(quants, name)
    source.init_grid()
    return np.searchsorted(source.grid_map, source.grid.reshape(source.grid_shape)).astype(np.uint8)


def grid_words(format: Format) -> np.ndarray:
    """The grid as kernels read it: uint32 [entries], each with 4-bit codes packed as `fields` describes."""
    quads = grid_codes(format.name).view(np.uint32)
    assert len(quads) == 2 ** sum(format.code_bits)  # so no index in a file can pass its end
    return np.bitwise_or.reduce(quads << np.arange(0, 4 * quads.shape[1], 4, dtype=np.uint32), 1)


def levels(format: Format, codes: jax.Array, signs: jax.Array | None = None) -> jax.Array:
    """What the scales multiply: float32 [..., weights]."""
    if signs is not None:
        codes = jnp.asarray(grid_codes(format.name))[codes].reshape(signs.shape) | signs << 3
    if format.codebook:
        return jnp.asarray(format.codebook, jnp.float32)[codes]
    return (codes.astype(jnp.int8) - format.offset).astype(jnp.float32)


def block_values(format: Format, blocks: Blocks) -> jax.Array:
    """float32 [..., block values]. Every product is exact, so the result does not depend on fused multiply-adds."""
    factors = floats_from_bytes(blocks.factors, format.factor_type)
    scales, minimums = scales_and_minimums(format, blocks.scales) if format.scales else (1, -1)
    steps = factors[..., :1] * format.unit * scales
    values = jnp.repeat(steps, format.group, -1) * levels(format, blocks.codes, blocks.signs)
    return values - jnp.repeat(factors[..., 1:] * minimums, format.group, -1) if format.has_minimums else values
