"""The weight layout that the GPU kernels read."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.errors import warn_once
from jaxinfer.quant.blocks import FLOAT_TYPES, split_blocks
from jaxinfer.quant.fields import unpack_words
from jaxinfer.quant.formats import Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, Format

TILE_ROWS = 128
STEP = 128  # columns that a kernel unpacks at once
GROUP = 32  # columns that one thread unpacks, and that share a scale (two scales in Q6_K)
CODE_BITS = {Q4_0: (4,), Q5_0: (4, 1), Q8_0: (8,), Q4_K: (4,), Q5_K: (4, 1), Q6_K: (4, 2)}  # low bits, high bits
OFFSETS = {format: format.offset for format in CODE_BITS} | {Q8_0: 128}  # every stored code is unsigned
_REPACK_THREADS = 8
_LARGEST_WEIGHT = 128  # below it, no f16 sum of a step's products can overflow
_LARGEST_MULTIPLE = {Q4_0: 8, Q5_0: 16, Q8_0: 128, Q4_K: 63 * 15, Q5_K: 63 * 31, Q6_K: 128 * 32}  # of a block's scale


def steps_for(columns: int) -> int:
    return -(-columns // STEP)


def pair_order(x: jax.Array, axis: int = -1) -> jax.Array:
    """Swaps the middle two of every four entries, since one mask takes codes 0 and 2 out of a word together."""
    axis %= x.ndim
    return x.reshape(*x.shape[:axis], -1, 2, 2, *x.shape[axis + 1 :]).swapaxes(axis + 1, axis + 2).reshape(x.shape)


def deal(x: jax.Array, axis: int = -1) -> jax.Array:
    """Cuts an axis into four quarters and takes four entries from each in turn.

    That is how a tensor core shares its operand among four threads, so each gets one unbroken quarter. NumPy arrays
    work too.
    """
    axis %= x.ndim
    return x.reshape(*x.shape[:axis], 4, -1, 4, *x.shape[axis + 1 :]).swapaxes(axis, axis + 1).reshape(x.shape)


def in_dot_order(x: jax.Array, axis: int = -1) -> jax.Array:
    """Reorders the axis that a product sums over, as codes come out when they are unpacked."""
    return deal(pair_order(x, axis), axis)


class GpuTiles:
    """128 rows, cut into steps of 128 columns, so that a kernel's next load is one contiguous block.

    Every plane is [n, 128 rows, m]. A float format has one, [steps, 128, 128], `in_dot_order`. A quantized format has
    int32 planes: the low bits of its codes [steps, 128, 4 * bits], their high bits if any, both packed along the row
    as `fields` describes, and then the scales:

    - Q4_0, Q5_0, Q8_0: [steps, 128, 2], four f16 scales.
    - Q4_K, Q5_K: [steps, 128, 1], a byte per group with its 6-bit scale and, above it, the top 2 bits of its minimum;
      [blocks, 128, 1], the low 4 bits of the 8 minimums; [blocks, 128, 1], the block's two f16 factors.
    - Q6_K: [steps, 128, 2], eight int8 scales; [blocks / 2, 128, 1], the f16 factors of two blocks.

    Columns are padded with zeros to whole steps. Apart from that and the padded rows, the size is the file's.
    """

    tile_rows = TILE_ROWS

    def tile_shapes(self, format: Format, columns: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        steps = steps_for(columns)
        if not format.quantized:
            return (jax.ShapeDtypeStruct((steps, TILE_ROWS, STEP), FLOAT_TYPES[format]),)
        sizes = [(steps, STEP * bits // 32) for bits in CODE_BITS[format]]
        if format in (Q4_K, Q5_K):
            sizes += [(steps, 1), (steps // 2, 1), (steps // 2, 1)]
        else:
            sizes += [(steps, 2), (-(-steps // 4), 1)] if format == Q6_K else [(steps, 2)]
        return tuple(jax.ShapeDtypeStruct((count, TILE_ROWS, words), np.int32) for count, words in sizes)

    def dequantize(self, format: Format, planes: Sequence[jax.Array]) -> jax.Array:
        """The planes may hold any number of each tile's rows."""
        rows = [plane.swapaxes(1, 2).reshape(plane.shape[0] * plane.shape[2], -1) for plane in planes]
        if not format.quantized:
            order = np.argsort(in_dot_order(np.arange(STEP)))  # type: ignore[arg-type]
            return rows[0].reshape(-1, STEP)[:, order].reshape(rows[0].shape).astype(jnp.float32)
        plane_bits = CODE_BITS[format]
        codes = sum(unpack_words(rows[i][..., None], bits)[..., 0] << 4 * i for i, bits in enumerate(plane_bits))
        values = jnp.asarray(codes - OFFSETS[format], jnp.float32)
        scales = rows[len(plane_bits) :]

        def parts(words: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
            return lax.bitcast_convert_type(words, dtype).reshape(len(words), -1)

        def spread(factors: jax.Array, columns: int) -> jax.Array:
            return jnp.repeat(factors.astype(jnp.float32), columns, -1)[:, : values.shape[1]]

        if format == Q6_K:
            return spread(parts(scales[1], jnp.float16), 256) * spread(parts(scales[0], jnp.int8), 16) * values
        if format not in (Q4_K, Q5_K):
            return spread(parts(scales[0], jnp.float16), GROUP) * values
        packed, factors = parts(scales[0], jnp.uint8), parts(scales[2], jnp.float16)
        minimums = ((scales[1][..., None] >> np.arange(0, 32, 4, dtype=np.int32)) & 15).reshape(
            packed.shape
        ) | packed >> 6 << 4
        scaled = spread(factors[:, ::2], 256) * spread(packed & 63, GROUP) * values
        return scaled - spread(factors[:, 1::2], 256) * spread(minimums, GROUP)


def _pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """uint8 codes [R, K] to uint32 [R, K * bits / 32], four bytes at a time."""
    fields = codes.view(np.uint32).reshape(len(codes), -1, 8 // bits)
    words = fields[..., 0].copy()
    for field in range(1, 8 // bits):
        words |= fields[..., field] << np.uint32(bits * field)
    return words


def _warn_of_large_weights(format: Format, halves: np.ndarray) -> None:
    sizes = (halves.view(np.uint16) & 0x7FFF).max((0, 1)).view(np.float16).astype(np.float32)
    if sizes[0] * _LARGEST_MULTIPLE[format] + sizes[1:].sum() * 63 >= _LARGEST_WEIGHT:  # the second scales minimums
        warn_once(
            f"Some {format.name} weights may reach {_LARGEST_WEIGHT} in size, which can overflow the Triton kernels' "
            "sums; if results are not finite, use backend='mosaic'"
        )


def _row_planes(format: Format, rows: np.ndarray) -> list[np.ndarray]:
    """GGUF rows to each plane's share of them, [R, n], without padding."""
    blocks = split_blocks(format, rows.reshape(len(rows), -1, format.block_bytes))
    _warn_of_large_weights(format, np.ascontiguousarray(blocks.factors))
    codes = np.asarray(blocks.codes).view(np.uint8).reshape(len(rows), -1)
    if format == Q8_0:
        planes = [codes ^ np.uint8(128)]
    elif len(CODE_BITS[format]) == 1:
        planes = [_pack_codes(codes, 4)]
    else:
        planes = [_pack_codes(codes & np.uint8(15), 4), _pack_codes(codes >> np.uint8(4), CODE_BITS[format][1])]
    if format in (Q4_K, Q5_K):
        first, second, shared = np.split(np.asarray(blocks.scales), 3, -1)
        scales = np.concatenate([first & 63, (shared & 15) | (first >> 6 << 4)], -1)
        minimums = np.concatenate([second & 63, (shared >> 4) | (second >> 6 << 4)], -1)
        planes += [scales | minimums >> 4 << 6, minimums[..., ::2] & 15 | minimums[..., 1::2] << 4]
    elif format == Q6_K:
        planes.append(np.asarray(blocks.scales))
    return [*planes, np.asarray(blocks.factors)]


def repack(format: Format, rows: np.ndarray, planes: Sequence[np.ndarray]) -> None:
    """Fills planes [tiles, ...] from GGUF rows, uint8 [rows, row bytes]."""

    def fill(tile: int) -> None:
        some = rows[tile * TILE_ROWS : (tile + 1) * TILE_ROWS]
        for plane, part in zip(planes, _row_planes(format, some) if format.quantized else [some], strict=True):
            count, _, run_length = plane.shape[1:]
            data = np.ascontiguousarray(part).reshape(len(some), -1).view(np.uint8)
            padded = np.zeros((TILE_ROWS, count * run_length * plane.itemsize), np.uint8)
            padded[: len(some), : data.shape[1]] = data
            values = padded.view(plane.dtype)
            ordered = values if format.quantized else in_dot_order(values.reshape(-1, STEP))  # type: ignore[arg-type]
            plane[tile] = ordered.reshape(TILE_ROWS, count, run_length).swapaxes(0, 1)

    with ThreadPoolExecutor(_REPACK_THREADS) as pool:  # NumPy releases the GIL, and a tile stays in the cache
        list(pool.map(fill, range(len(planes[0]))))
