"""Changes weights from the CPU's layout to the GPU's, on the device that holds them."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.quant import gpu_layout
from jaxinfer.quant.array import QuantArray, abstract_array
from jaxinfer.quant.formats import Format
from jaxinfer.quant.gpu_layout import TILE_ROWS
from jaxinfer.quant.layouts import CpuTiles

_PASSES = 16  # each takes this share of the tiles, since unpacked codes are several times the size of packed ones


def _row_planes(format: Format, tiles: jax.Array) -> list[jax.Array]:
    """The CPU's tiles, uint8 [tiles, bytes], to each GPU plane's share of their rows, [rows, n]."""

    def by_row(part: jax.Array) -> jax.Array:
        return part.swapaxes(1, 2).reshape(len(tiles) * CpuTiles.tile_rows, part.shape[1], -1)

    if not format.quantized:
        values = tiles.view(f"i{format.block_bytes}").reshape(len(tiles), -1, CpuTiles.tile_rows)
        return [by_row(values)[..., 0]]
    blocks = CpuTiles().split(format, tiles.reshape(len(tiles), -1, CpuTiles.tile_rows * format.held_bytes))
    return gpu_layout.row_planes(format, jax.tree.map(by_row, blocks))


def relaid(bank: QuantArray) -> QuantArray:
    """A bank in the "cpu" layout, with the bytes that `gpu_layout.repack` gives. It does not warn of large weights."""
    if bank.layout != "cpu":
        raise ValueError(f"only the 'cpu' layout can be changed on the device, not {bank.layout!r}")
    source = jnp.asarray(bank.planes[0])
    target = abstract_array(bank.format, "gpu", len(source), bank.rows, bank.columns)
    shapes = gpu_layout.GpuTiles().tile_shapes(bank.format, bank.columns)
    total = len(source) * target.tiles
    at_once = -(-total // _PASSES)

    def one_tile(number: jax.Array) -> list[jax.Array]:
        matrix, tile = jnp.divmod(number, target.tiles)
        rows = tile * TILE_ROWS + jnp.arange(TILE_ROWS)
        tiles = source.at[matrix, rows[:: bank.tile_rows] // bank.tile_rows].get(mode="clip")
        parts = (jnp.where(rows[:, None] < bank.rows, part, 0) for part in _row_planes(bank.format, tiles))
        return [gpu_layout.as_tile(bank.format, part, shape) for part, shape in zip(parts, shapes, strict=True)]

    def fill(turn: jax.Array, planes: list[jax.Array]) -> list[jax.Array]:
        first = jnp.minimum(turn * at_once, total - at_once)  # the last pass may repeat some tiles
        tiles = jax.vmap(one_tile)(first + jnp.arange(at_once))
        return [
            lax.dynamic_update_slice_in_dim(plane, some.reshape(at_once, -1), first, 0)
            for plane, some in zip(planes, tiles, strict=True)
        ]

    # Tiles are flat here, or XLA would hold them with their axes in another order, and copy them all at the end.
    empty = [jnp.zeros((total, shape.size), f"i{shape.dtype.itemsize}") for shape in shapes]
    filled = lax.fori_loop(0, -(-total // at_once), fill, empty)
    return jax.tree.unflatten(
        jax.tree.structure(target),
        [plane.view(like.dtype).reshape(like.shape) for plane, like in zip(filled, target.planes, strict=True)],
    )
