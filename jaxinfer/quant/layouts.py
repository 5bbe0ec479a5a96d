"""The ways in which a matrix's blocks can be arranged in memory. Every layout is lossless."""

from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.quant.blocks import FLOAT_TYPES, Blocks, block_values, floats_from_bytes, read_integers, split_blocks
from jaxinfer.quant.formats import Bits, Format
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
    """Rows of plain blocks, which for most formats are exactly the file's."""

    tile_rows = 1

    def tile_shapes(self, format: Format, columns: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        return (jax.ShapeDtypeStruct((columns // format.block_values * format.plain_bytes,), np.uint8),)

    def dequantize(self, format: Format, planes: Sequence[jax.Array]) -> jax.Array:
        (rows,) = planes
        if not format.quantized:
            return floats_from_bytes(rows, FLOAT_TYPES[format])
        blocks = split_blocks(format, rows.reshape(len(rows), -1, format.plain_bytes))
        return block_values(format, blocks).reshape(len(rows), -1)


class CpuTiles:
    """Sixteen rows interleaved block by block, so that a vector lane is a row.

    A block holds its factors as [1 or 2, 16] and then words as [n, 16]: its scales, the low bits of its codes, their
    high bits and a grid's signs, each packed as `fields` describes. Float formats are [K, 16].
    """

    tile_rows = 16

    def tile_shapes(self, format: Format, columns: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        return (
            jax.ShapeDtypeStruct((self.tile_rows * (columns // format.block_values) * format.held_bytes,), np.uint8),
        )

    def dequantize(self, format: Format, planes: Sequence[jax.Array]) -> jax.Array:
        (tiles,) = planes
        blocks = tiles.reshape(len(tiles), -1, self.tile_rows * format.held_bytes)
        if format.quantized:
            values = block_values(format, self.split(format, blocks))
        else:
            values = floats_from_bytes(blocks, FLOAT_TYPES[format])
        return values.swapaxes(1, 2).reshape(len(tiles) * self.tile_rows, -1)

    def split(self, format: Format, blocks: jax.Array) -> Blocks:
        """uint8 [tiles, blocks, bytes] to parts shaped [tiles, blocks, 16, ...]."""
        lead = blocks.shape[:2]

        def by_row(data: jax.Array, size: int) -> jax.Array:
            """From the rows' turns of `size` bytes to each row's own bytes."""
            return data.reshape(*lead, -1, self.tile_rows, size).swapaxes(2, 3).reshape(*lead, self.tile_rows, -1)

        factors, words = jnp.split(blocks, [format.factor_count * 2 * self.tile_rows], -1)
        data, at = by_row(words, 4), 0

        def take(count: int, *widths: int) -> jax.Array:
            nonlocal at
            parts = []
            for width in widths:
                parts.append(Bits(at, width, 4))
                at += count * width // 8
            return read_integers(data, tuple(parts), count)

        scales = take(format.scale_bytes, 8) if format.scales else None
        codes = take(format.code_count, *format.code_bits)
        return Blocks(codes, by_row(factors, 2), scales, take(format.block_values, 1) if format.grid else None)


LAYOUTS: dict[str, Layout] = {"gguf": GgufRows(), "cpu": CpuTiles(), "gpu": GpuTiles(), "tpu": TpuTiles()}
