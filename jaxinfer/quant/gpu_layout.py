"""The weight layout that the GPU kernels read."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.errors import warn_once
from jaxinfer.quant.blocks import FLOAT_TYPES, Blocks, grid_codes, levels, scales_and_minimums, split_blocks
from jaxinfer.quant.formats import Format
from jaxinfer.quant.plain_blocks import plain_rows

TILE_ROWS = 128
STEP = 128  # columns that a kernel unpacks at once; each of four threads has a quarter of them
WORD_CODES = 8  # codes of a codebook in one word
_REPACK_THREADS = 8
_LARGEST_WEIGHT = 128  # below it, no f16 sum of a step's products can overflow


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


class Plane(NamedTuple):
    """One list of unsigned integers for each row, packed into int32 words.

    A word is cut into `lanes` equal parts, which take its entries in turn, each from its low end. With four lanes,
    that is the packing which `fields` describes.
    """

    bits: int  # of an entry
    span: int  # the columns that an entry belongs to
    lanes: int = 1

    @property
    def words(self) -> int:
        """Those that a step of one row reads."""
        return max(STEP * self.bits // (32 * self.span), 1)

    @property
    def steps(self) -> int:
        """Those that share a word."""
        return max(32 * self.span // (STEP * self.bits), 1)

    @property
    def shifts(self) -> np.ndarray:
        """Where each of a word's entries starts."""
        turn, lane = np.divmod(np.arange(32 // self.bits, dtype=np.int32), self.lanes)
        return lane * (32 // self.lanes) + turn * self.bits


def planes_of(format: Format) -> dict[str, Plane]:
    """A quantized format's planes, in their order.

    - "codes" and "high codes": the low and the high bits of the codes, or of the indices into a grid.
    - "signs": with a grid, in a lane for each code of a word.
    - "scales": a byte for each group. Beside a minimum, it has the scale and above it the minimum's top bits.
    - "minimums": the low bits of the minimums, if that byte has no room for them.
    - "factors": each block's one or two, as one entry.
    """
    # A codebook is looked up by consecutive nibbles, and other codes are masked out of all four bytes at once.
    span, lanes = format.block_values // format.code_count, 1 if format.codebook else 4
    names = "codes", "high codes"
    planes = {name: Plane(bits, span, lanes) for name, bits in zip(names, format.code_bits, strict=False)}
    if format.grid:
        planes["signs"] = Plane(1, 1, WORD_CODES)
    if format.scales:
        planes["scales"] = Plane(8, format.group)
    if format.scales and format.has_minimums and (low_bits := _pair_bits(format)[1]):
        planes["minimums"] = Plane(low_bits, format.group)
    return planes | {"factors": Plane(16 * format.factor_count, format.block_values)}


def plane_entries(format: Format, step: jax.Array) -> list[jax.Array]:
    """Where a step lies along each plane's first axis."""
    if not format.quantized:
        return [step]
    return [step >> plane.steps.bit_length() - 1 if plane.steps > 1 else step for plane in planes_of(format).values()]


def code_bias(format: Format) -> int:
    """What is added to a file's signed codes, since every stored code is unsigned."""
    return 128 if format.code_bits == (8,) and not format.grid else 0


def _pair_bits(format: Format) -> tuple[int, int]:
    """The bits of a scale, which a minimum has too, and how many of the two's do not fit one byte."""
    both = 8 * format.scale_bytes * format.group // format.block_values
    return both // 2, both - 8


def scale_and_minimum(format: Format, scales: jax.Array, minimums: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """A group's two integers from its entries in these planes. Bits above an entry are ignored."""
    bits, low_bits = _pair_bits(format)
    minimum = scales >> bits - low_bits & (1 << bits) - (1 << low_bits)
    return scales & (1 << bits) - 1, minimum if minimums is None else minimums & (1 << low_bits) - 1 | minimum


def grid_table(format: Format) -> np.ndarray:
    """int32 [2 ** index bits], so that no index can pass its end. Each entry has its codes as consecutive nibbles."""
    codes = grid_codes(format.name).astype(np.int32)
    assert len(codes) == 2 ** sum(format.code_bits)
    return np.bitwise_or.reduce(codes << Plane(4, 1).shifts[: codes.shape[1]], 1)


class GpuTiles:
    """128 rows, cut into steps of 128 columns, so that a kernel's next load is one contiguous block.

    A float format has one plane, [steps, 128 rows, 128], `in_dot_order`. A quantized format has those of `planes_of`,
    each int32 [n, 128 rows, words]. Columns are padded with zeros to whole steps, and planes to whole words. Apart from
    that and the padded rows, a block takes its format's `held_bytes`.
    """

    tile_rows = TILE_ROWS

    def tile_shapes(self, format: Format, columns: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        steps = steps_for(columns)
        if not format.quantized:
            return (jax.ShapeDtypeStruct((steps, TILE_ROWS, STEP), FLOAT_TYPES[format]),)
        return tuple(
            jax.ShapeDtypeStruct((-(-steps // plane.steps), TILE_ROWS, plane.words), np.int32)
            for plane in planes_of(format).values()
        )

    def dequantize(self, format: Format, planes: Sequence[jax.Array]) -> jax.Array:
        """The planes may hold any number of each tile's rows."""
        rows = [plane.swapaxes(1, 2).reshape(plane.shape[0] * plane.shape[2], -1) for plane in planes]
        if not format.quantized:
            order = np.argsort(in_dot_order(np.arange(STEP)))  # type: ignore[arg-type]
            return rows[0].reshape(-1, STEP)[:, order].reshape(rows[0].shape).astype(jnp.float32)
        described, columns = planes_of(format), planes[0].shape[1] * STEP
        parts = {
            name: _unpack(words, plane)[:, : columns // plane.span]
            for (name, plane), words in zip(described.items(), rows, strict=True)
        }
        codes = parts["codes"] ^ code_bias(format)
        if "high codes" in parts:
            codes |= parts["high codes"] << described["codes"].bits
        scales: Any = parts["scales"].astype(jnp.int8) if format.scales else 1
        minimums: Any = -1
        if format.scales and format.has_minimums:
            scales, minimums = scale_and_minimum(format, parts["scales"], parts.get("minimums"))

        def times_factor(number: int, integers: Any, unit: float = 1) -> jax.Array:
            """For each column, from one integer for each group."""
            factors = lax.bitcast_convert_type((parts["factors"] >> 16 * number).astype(jnp.int16), format.factor_type)
            by_group = jnp.repeat(factors.astype(jnp.float32) * unit, format.block_values // format.group, -1)
            return jnp.repeat(by_group * integers, format.group, -1)

        values = times_factor(0, scales, format.unit) * levels(format, codes, parts.get("signs"))
        return values - times_factor(1, minimums) if format.has_minimums else values


def _unpack(words: jax.Array, plane: Plane) -> jax.Array:
    """int32 [R, words] to the entries, int32 [R, n]."""
    if plane.bits == 32:
        return words
    return (words[..., None] >> plane.shifts & (1 << plane.bits) - 1).reshape(len(words), -1)


def _pack(entries: Any, plane: Plane) -> Any:
    """Entries as bytes, uint8 [R, n], to the bytes of their words. Whole bytes are left as they are."""
    if plane.bits >= 8:
        return entries
    if plane.lanes == 4:  # the same shifts serve a word's four bytes at once
        fields = entries.view(np.uint32)
    else:
        fields = entries.reshape(len(entries), -1, 32 // plane.bits // plane.lanes, plane.lanes).swapaxes(2, 3)
    fields = fields.reshape(len(entries), -1, 8 // plane.bits)
    packed = fields[..., 0].copy()
    for field in range(1, 8 // plane.bits):
        packed |= fields[..., field] << plane.bits * field
    return packed


def _warn_of_large_weights(format: Format, blocks: Blocks) -> None:
    """From the largest of each part of some blocks, which need not all be in one block."""
    scales, minimums = scales_and_minimums(format, blocks.scales) if format.scales else (1, 1)
    magnitudes = np.ascontiguousarray(blocks.factors).view(np.uint16) & 0x7FFF
    sizes = magnitudes.max((0, 1)).view(jnp.dtype(format.factor_type)).astype(np.float64)
    scale = sizes[0] * max(int(np.max(scales)), -int(np.min(scales)))
    largest = scale * format.unit * format.largest_level + (sizes[1] * np.max(minimums) if format.has_minimums else 0)
    if max(scale, largest) > float(np.finfo(np.float16).max):
        warn_once(
            f"Some {format.name} weights may pass f16's range, which the GPU kernels unpack them to; "
            "if results are not finite, use backend='xla'"
        )
    elif largest >= _LARGEST_WEIGHT:
        warn_once(
            f"Some {format.name} weights may reach {_LARGEST_WEIGHT} in size, which can overflow the Triton kernels' "
            "sums; if results are not finite, use backend='mosaic'"
        )


def _row_bytes(part: Any) -> Any:
    """A JAX or NumPy array of bytes [R, ...] as uint8 [R, n], which can be viewed as words."""
    part = np.ascontiguousarray(part, np.uint8) if isinstance(part, np.ndarray) else part.astype(np.uint8)
    return part.reshape(len(part), -1)


def row_planes(format: Format, blocks: Blocks) -> list[Any]:
    """Blocks [R, blocks, ...] to each plane's share of the rows, uint8 [R, n], without padding."""
    planes = planes_of(format)
    codes = blocks.codes ^ code_bias(format) if code_bias(format) else blocks.codes
    parts = {"codes": codes, "signs": blocks.signs, "scales": blocks.scales, "factors": blocks.factors}
    if "high codes" in planes:
        parts |= {"codes": codes & (1 << planes["codes"].bits) - 1, "high codes": codes >> planes["codes"].bits}
    if format.scales and format.has_minimums:
        scales, minimums = scales_and_minimums(format, blocks.scales)
        bits, low_bits = _pair_bits(format)
        parts |= {"scales": scales | minimums >> low_bits << bits, "minimums": minimums & (1 << low_bits) - 1}
    return [_pack(_row_bytes(parts[name]), plane) for name, plane in planes.items()]


def as_tile(format: Format, part: Any, tile: jax.ShapeDtypeStruct) -> Any:
    """One plane's share of up to 128 rows, a JAX or NumPy array [R, ...], as a tile of integers, with padding."""
    count, _, run_length = tile.shape
    is_on_host = isinstance(part, np.ndarray)
    data = (np.ascontiguousarray(part) if is_on_host else part).reshape(len(part), -1).view(np.uint8)
    padding = (0, TILE_ROWS - len(data)), (0, count * run_length * tile.dtype.itemsize - data.shape[1])
    # Floats move as integers, since XLA may change the bits of a NaN.
    values = (np if is_on_host else jnp).pad(data, padding).view(f"i{tile.dtype.itemsize}")
    ordered = values if format.quantized else in_dot_order(values.reshape(-1, STEP))
    return ordered.reshape(TILE_ROWS, count, run_length).swapaxes(0, 1)


def repack(format: Format, rows: np.ndarray, planes: Sequence[np.ndarray]) -> None:
    """Fills planes [tiles, ...] from GGUF rows, uint8 [rows, row bytes]."""

    def fill(tile: int) -> None:
        parts = [some := rows[tile * TILE_ROWS : (tile + 1) * TILE_ROWS]]
        if format.quantized:
            blocks = split_blocks(format, plain_rows(format, some).reshape(len(some), -1, format.plain_bytes))
            _warn_of_large_weights(format, blocks)
            parts = row_planes(format, blocks)
        for plane, part in zip(planes, parts, strict=True):
            plane[tile] = as_tile(format, part, jax.ShapeDtypeStruct(plane.shape[1:], plane.dtype)).view(plane.dtype)

    with ThreadPoolExecutor(_REPACK_THREADS) as pool:  # NumPy releases the GIL, and a tile stays in the cache
        list(pool.map(fill, range(len(planes[0]))))
