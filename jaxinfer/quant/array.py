"""Packed weights as pytrees."""

import jax

from jaxinfer.quant.formats import Format
from jaxinfer.quant.layouts import LAYOUTS
from jaxinfer.versions import check_jax_and_flax

check_jax_and_flax()  # here and not in `__init__`, since the host side reads `formats` and must not load JAX
from flax import struct  # noqa: E402


class QuantArray(struct.PyTreeNode):
    """A stack of [rows, columns] matrices in one format and layout."""

    planes: tuple[jax.Array, ...]  # each [matrices, tiles, ...]
    format: Format = struct.field(pytree_node=False)
    layout: str = struct.field(pytree_node=False)
    rows: int = struct.field(pytree_node=False)
    columns: int = struct.field(pytree_node=False)

    @property
    def tile_rows(self) -> int:
        return LAYOUTS[self.layout].tile_rows

    @property
    def tiles(self) -> int:
        return -(-self.rows // self.tile_rows)

    def dequantize_tiles(self, index_in_bank: jax.Array | int, tiles: jax.Array | slice) -> jax.Array:
        """Some tiles of one matrix, as float32 [tiles * tile_rows, columns]."""
        planes = [plane[index_in_bank, tiles] for plane in self.planes]
        return LAYOUTS[self.layout].dequantize(self.format, planes)[:, : self.columns]


def abstract_array(format: Format, layout: str, matrices: int, rows: int, columns: int) -> QuantArray:
    """A QuantArray whose planes are shapes without memory."""
    tiles = -(-rows // LAYOUTS[layout].tile_rows)
    shapes = LAYOUTS[layout].tile_shapes(format, columns)
    planes = tuple(jax.ShapeDtypeStruct((matrices, tiles, *tile.shape), tile.dtype) for tile in shapes)
    return QuantArray(planes, format, layout, rows, columns)  # type: ignore[arg-type]


class StackedWeight(struct.PyTreeNode):
    """One role's matrix in every layer. Layers may differ in format, so there is one exact-size bank per format."""

    banks: tuple[QuantArray, ...]
    indices: tuple[tuple[int, ...], ...] = struct.field(pytree_node=False)  # [bank][layer]; -1: in another bank
    bias: jax.Array | None = None  # float32 [L, N]

    @property
    def rows(self) -> int:
        return self.banks[0].rows

    @property
    def columns(self) -> int:
        return self.banks[0].columns

    @property
    def layers(self) -> int:
        return len(self.indices[0])


class Norm(struct.PyTreeNode):
    """An RMS norm in every layer."""

    weight: jax.Array  # float32 [L, K]
    eps: float = struct.field(pytree_node=False)
