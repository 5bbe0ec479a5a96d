"""The ways in which a matrix's blocks can be arranged in memory. Every layout is lossless."""

from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.quant.blocks import FLOAT_TYPES, Blocks, block_values, floats_from_bytes, split_gguf
from jaxinfer.quant.fields import unpack_words
from jaxinfer.quant.formats import Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, Format
from jaxinfer.quant.gpu_layout import GpuTiles
from jaxinfer.quant.tpu_layout import TpuTiles


class Layout(Protocol):
    """A matrix is cut into tiles of `tile_rows` whole rows, the last padded with zeros. A tile spans the planes."""

    tile_rows: int

    def tile_shapes(self, format: Format, columns: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """One tile's share of each plane."""

    def dequantize(self, format: Format, planes: Sequence[jax.Array]) -> jax.Array:
        """Planes [tiles, ...] to float32 [tiles * tile_rows, K or more]."""


class GgufRows:
    """Rows exactly as the file has them."""

    tile_rows = 1

    def tile_shapes(self, format: Format, columns: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        return (jax.ShapeDtypeStruct((format.row_bytes(columns),), np.uint8),)

    def dequantize(self, format: Format, planes: Sequence[jax.Array]) -> jax.Array:
        (rows,) = planes
        if not format.quantized:
            return floats_from_bytes(rows, FLOAT_TYPES[format])
        blocks = split_gguf(format, rows.reshape(len(rows), -1, format.block_bytes))
        return block_values(format, blocks).reshape(len(rows), -1)


class CpuTiles:
    """Sixteen rows interleaved block by block, so that a vector lane is a row.

    A block holds its f16 scales as [1 or 2, 16] and then words as [n, 16]: the sub-block scales in GGUF's encoding,
    the low bits of the codes and their high bits, both packed as `fields` describes. Float formats are [K, 16].
    """

    tile_rows = 16

    def tile_shapes(self, format: Format, columns: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        return (jax.ShapeDtypeStruct((self.tile_rows * format.row_bytes(columns),), np.uint8),)

    def dequantize(self, format: Format, planes: Sequence[jax.Array]) -> jax.Array:
        (tiles,) = planes
        blocks = tiles.reshape(len(tiles), -1, self.tile_rows * format.block_bytes)
        if format.quantized:
            values = block_values(format, self._split(format, blocks))
        else:
            values = floats_from_bytes(blocks, FLOAT_TYPES[format])
        return values.swapaxes(1, 2).reshape(len(tiles) * self.tile_rows, -1)

    def _split(self, format: Format, blocks: jax.Array) -> Blocks:
        """uint8 [tiles, blocks, bytes] to parts shaped [tiles, blocks, 16, ...]."""
        half_count, scale_words, low_bits, high_bits = _TILE_PARTS[format]
        lead = blocks.shape[:2]

        def by_row(part: jax.Array) -> jax.Array:
            return part.swapaxes(2, 3).reshape(*lead, self.tile_rows, -1)

        halves, rest = jnp.split(blocks, [half_count * 2 * self.tile_rows], -1)
        scales, words = jnp.split(rest.reshape(*lead, -1, self.tile_rows, 4), [scale_words], 2)
        low, high = jnp.split(lax.bitcast_convert_type(words, jnp.int32), [format.block_values * low_bits // 32], 2)
        codes = unpack_words(low, low_bits)
        if high_bits:
            codes |= unpack_words(high, high_bits) << 4
        return Blocks(
            codes.astype(jnp.int8).swapaxes(2, 3),
            by_row(halves.reshape(*lead, half_count, self.tile_rows, 2)),
            by_row(scales) if scale_words else None,
        )


_TILE_PARTS = {  # f16 scales, words of sub-block scales, low bits, high bits
    Q4_0: (1, 0, 4, 0),
    Q5_0: (1, 0, 4, 1),
    Q8_0: (1, 0, 8, 0),
    Q4_K: (2, 3, 4, 0),
    Q5_K: (2, 3, 4, 1),
    Q6_K: (1, 4, 4, 2),
}

LAYOUTS: dict[str, Layout] = {"gguf": GgufRows(), "cpu": CpuTiles(), "gpu": GpuTiles(), "tpu": TpuTiles()}
