"""The weight layout that the TPU kernel reads, and its unpacking, which the kernel and the reference share."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.quant.blocks import split_blocks
from jaxinfer.quant.formats import BF16, F16, F32, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, Format

SUBLANES, LANES = 8, 128  # a vector register, and the unit in which a TPU stores an array
STEP = 256  # columns that are unpacked at once
# The unpacking below knows no codebook, and only these formats' kinds of scales.
TPU_FORMATS = F32, F16, BF16, Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K


def _code_bits(format: Format) -> tuple[int, ...]:
    return format.code_bits or (8 * format.block_bytes,)


def scale_words(format: Format) -> int:
    """Words of scales that a row has in each step."""
    blocks = STEP // format.block_values * format.quantized
    return -(-blocks * (format.scale_bytes + 2 * format.factor_count) // 4)


def tiled_bytes(shape: Sequence[int], itemsize: int) -> int:
    """What an array takes as a kernel sees it: whole lanes, and 1, 2, 4 or a multiple of 8 sublanes."""
    *lead, rows, columns = shape
    sublanes = -(-rows * itemsize // 4)
    unit = min(1 << (sublanes - 1).bit_length(), SUBLANES)
    return math.prod(lead) * -(-sublanes // unit) * unit * -(-columns // LANES) * LANES * 4


def retiled_bytes(arrays: Any) -> int:
    """Room for a copy of each array with padded lanes, since XLA may keep those in another order between programs."""
    leaves = jax.tree.leaves(arrays)
    return sum(tiled_bytes(leaf.shape, leaf.dtype.itemsize) for leaf in leaves if leaf.shape[-1] % LANES)


def as_float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def widen_half(bits: jax.Array) -> jax.Array:
    """The f16 number in the low 16 bits of each int32, as float32. A TPU has neither f16 nor denormals."""
    magnitude = bits & 0x7FFF
    normal = as_float((magnitude << 13) + jnp.where(magnitude >= 0x7C00, np.int32(224 << 23), np.int32(112 << 23)))
    value = jnp.where(magnitude < 0x400, magnitude.astype(jnp.float32) * 2.0**-24, normal)
    return jnp.where(bits & 0x8000 == 0, value, -value)


def repeat_rows(x: jax.Array, times: int) -> jax.Array:
    """Repeats each row of x [..., R, N]. If the copies fill whole registers, the reshape moves nothing."""
    *lead, rows, lanes = x.shape
    return jnp.broadcast_to(x[..., None, :], (*lead, rows, times, lanes)).reshape(*lead, rows * times, lanes)


def _fields(words: jax.Array, bits: int, signed: bool = False) -> jax.Array:
    """int32 [..., W, N] to [..., W * 32 / bits, N]."""
    *lead, rows, lanes = words.shape

    def field(words: jax.Array, start: jax.Array | int) -> jax.Array:
        return (words << 32 - bits - start) >> 32 - bits if signed else (words >> start) & (1 << bits) - 1

    if rows % SUBLANES:  # a TPU joins parts of registers, but does not reshape them as readily
        return jnp.concatenate([field(words, start) for start in range(0, 32, bits)], -2)
    starts = bits * lax.broadcasted_iota(jnp.int32, (*lead, 32 // bits, rows, lanes), len(lead))
    return field(words[..., None, :, :], starts).reshape(*lead, -1, lanes)


def _scales_and_minimums(words: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The first 16 bytes of a Q4_K or Q5_K block, int32 [..., 4, N], to two float32 [..., 8, N]."""
    factors, *packed = (words[..., row : row + 1, :] for row in range(4))
    group = lax.broadcasted_iota(jnp.int32, (*words.shape[:-2], 8, words.shape[-1]), words.ndim - 2)
    first, second, shared = (word >> 8 * (group & 3) for word in packed)

    def six_bits(own: jax.Array, low: jax.Array) -> jax.Array:
        return jnp.where(group < 4, own & 63, low & 15 | (own >> 2) & 48).astype(jnp.float32)

    return widen_half(factors) * six_bits(first, shared), widen_half(factors >> 16) * six_bits(second, shared >> 4)


def unpack_step(format: Format, planes: Sequence[jax.Array]) -> jax.Array:
    """One step of each plane, int32 [..., words, N], to the exact weights, float32 [..., 256, N]."""
    if format == F32:
        return as_float(planes[0])
    plane_bits, scales = _code_bits(format), planes[-1]
    codes = _fields(planes[0], plane_bits[0], signed=plane_bits == (8,))
    if not format.quantized:
        return widen_half(codes) if format == F16 else as_float(codes << 16)
    if len(plane_bits) == 2:
        codes |= _fields(planes[1], plane_bits[1]) << plane_bits[0]
    values = (codes - format.offset if format.offset else codes).astype(jnp.float32)
    if format.has_minimums:
        scales, minimums = _scales_and_minimums(scales)
        return repeat_rows(scales, format.group) * values - repeat_rows(minimums, format.group)
    if format.scales:
        small = _fields(scales[..., :4, :], 8, signed=True).astype(jnp.float32)
        return repeat_rows(widen_half(scales[..., 4:, :]) * small, format.group) * values
    return repeat_rows(widen_half(_fields(scales, 16)), format.group) * values


class TpuTiles:
    """128 rows, one to a lane, cut into steps of 256 columns. Every plane is int32, in whole registers of [8, 128].

    The codes are [steps, 8 * bits, 128], followed by a plane of their high bits in Q5_0, Q5_K and Q6_K; a float
    format's values count as codes. Of a step's W words, field f of word w is entry `f * W + w`, so a shift and a mask
    turn a register of words into a register of consecutive columns.

    The last plane of a quantized format has every step's scales in turn, [steps * 4 or 5, 128]:

    - Q4_0, Q5_0, Q8_0: eight f16 scales, packed like the codes.
    - Q4_K, Q5_K: the first four words of the GGUF block.
    - Q6_K: sixteen int8 scales, packed like the codes, and a word for the f16 factor: 1% more than in the file.
    """

    tile_rows = LANES

    def tile_shapes(self, format: Format, columns: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        steps = -(-columns // STEP)
        shapes: list[tuple[int, ...]] = [(steps, STEP * bits // 32, LANES) for bits in _code_bits(format)]
        if format.quantized:
            shapes.append((-(-steps * scale_words(format) // SUBLANES) * SUBLANES, LANES))
        return tuple(jax.ShapeDtypeStruct(shape, np.int32) for shape in shapes)

    def dequantize(self, format: Format, planes: Sequence[jax.Array]) -> jax.Array:
        """The planes may hold any number of each tile's lanes."""
        tiles, steps, _, lanes = planes[0].shape
        if format.quantized:
            scales = planes[-1][:, : steps * scale_words(format)]
            planes = [*planes[:-1], scales.reshape(tiles, steps, -1, lanes)]
        return unpack_step(format, planes).transpose(0, 3, 1, 2).reshape(tiles * lanes, -1)


def _pack(entries: np.ndarray, bits: int) -> np.ndarray:
    """Unsigned entries [R, steps, n] to uint32 [R, steps, n * bits / 32]: the inverse of `_fields`."""
    fields = entries.reshape(*entries.shape[:2], 32 // bits, -1)
    words = fields[:, :, 0].astype(np.uint32)
    for field in range(1, 32 // bits):
        words |= np.left_shift(fields[:, :, field], bits * field, dtype=np.uint32)
    return words


def _row_words(format: Format, rows: np.ndarray) -> list[np.ndarray]:
    """GGUF rows cut into steps, uint8 [R, steps, bytes], to each plane's words [R, steps, W]."""
    plane_bits, lead = _code_bits(format), rows.shape[:2]
    if not format.quantized:
        return [_pack(rows.view(f"<u{format.block_bytes}"), plane_bits[0])]
    blocks = split_blocks(format, rows.reshape(*lead, -1, format.block_bytes))
    codes = blocks.codes.reshape(*lead, STEP)
    low, *high = plane_bits
    words = [_pack(codes & (1 << low) - 1, low), *(_pack(codes >> low, bits) for bits in high)]
    if format.has_minimums:
        return [*words, np.ascontiguousarray(rows[..., :16]).view("<u4")]
    halves = np.ascontiguousarray(blocks.factors).view("<u2").reshape(*lead, -1)
    if format.scales:
        return [*words, np.concatenate([_pack(blocks.scales[:, :, 0], 8), halves], -1)]
    return [*words, _pack(halves, 16)]


def repack(format: Format, rows: np.ndarray, planes: Sequence[np.ndarray]) -> None:
    """Fills planes [tiles, ...] from GGUF rows, uint8 [rows, row bytes]. Blocks of zero bytes are the padding."""
    tiles, steps = planes[0].shape[:2]
    for tile in range(tiles):
        some = rows[tile * LANES : (tile + 1) * LANES]
        padded = np.pad(some, ((0, LANES - len(some)), (0, format.row_bytes(steps * STEP) - some.shape[1])))
        for plane, words in zip(planes, _row_words(format, padded.reshape(LANES, steps, -1)), strict=True):
            by_lane = words.reshape(LANES, -1).view(np.int32).T
            spare = plane[tile].size // LANES - len(by_lane)
            plane[tile] = np.pad(by_lane, ((0, spare), (0, 0))).reshape(plane.shape[1:])
