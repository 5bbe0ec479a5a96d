"""Turning a type that a back end has no kernel for into the smallest one that it has and that holds the values.

Where the result is not exact, no value moves by more than 1% of the largest that its block's scales allow, plus
2 ** -15 because the float16 factors of very small weights are subnormal.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType, quants

from jaxinfer.backends.quantize import FLOAT_DTYPES
from jaxinfer.quant.block_packing import pack_blocks
from jaxinfer.quant.blocks import grid_codes, split_blocks
from jaxinfer.quant.formats import F32, Q2_K, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, Format
from jaxinfer.quant.plain_blocks import plain_rows

_FLOAT_DTYPES = FLOAT_DTYPES | {"F64": np.dtype(np.float64)}
_PIECE_VALUES = 1 << 18  # widened together, which bounds the temporaries


class Widening(NamedTuple):
    target: Format
    exact: bool
    convert: Callable[[Format, np.ndarray], np.ndarray]  # (source, its blocks) to the target's, both uint8 [B, bytes]

    def __str__(self) -> str:
        return f"{self.target.name} ({'exact' if self.exact else 'rounded'})"


def is_decodable(format: Format) -> bool:
    return format.name in _FLOAT_DTYPES or hasattr(quants, format.name)


def to_float32(rows: np.ndarray, format: Format) -> np.ndarray:
    """uint8 [N, row bytes] to float32 [N, K]."""
    if format.name in _FLOAT_DTYPES:
        return rows.view(_FLOAT_DTYPES[format.name]).astype(np.float32)
    return quants.dequantize(rows, GGMLQuantizationType(format.ggml_type))


def find_widening(source: Format, columns: int, available: Collection[Format]) -> Widening | None:
    """How rows of this length become one of the `available` formats; None if they are in one."""
    if source in available:
        return None
    choices = *_WIDENINGS.get(source.name, ()), Widening(Q8_0, False, _rounded_to_q8_0)
    return next(way for way in choices if way.target in available and columns % way.target.block_values == 0)


def held_format(source: Format, columns: int, available: Collection[Format]) -> Format:
    widening = find_widening(source, columns, available)
    return widening.target if widening else source


def widen(rows: np.ndarray, source: Format, available: Collection[Format]) -> np.ndarray:
    """uint8 [N, row bytes] of `source` to the same of its `held_format`."""
    columns = rows.shape[1] // source.block_bytes * source.block_values
    widening = find_widening(source, columns, available)
    if widening is None:
        return rows
    out = np.empty((len(rows), widening.target.row_bytes(columns)), np.uint8)
    piece = max(1, _PIECE_VALUES // columns)
    with np.errstate(all="ignore"):  # a damaged factor stays infinite or NaN, as it does in a type with a kernel
        for first in range(0, len(rows), piece):
            blocks = rows[first : first + piece].reshape(-1, source.block_bytes)
            out[first : first + piece] = widening.convert(source, blocks).reshape(-1, out.shape[1])
    return out


class _Product(NamedTuple):
    """Blocks whose values are factor * scale * level."""

    factor: np.ndarray  # float32 [B]
    scales: np.ndarray  # int8 [B, groups]
    levels: np.ndarray  # int8 [B, block values]


def _product(source: Format, blocks: np.ndarray) -> _Product:
    """For a type without minimums that `quant.formats` describes."""
    codes, factors, scales, signs = split_blocks(source, plain_rows(source, blocks))
    if source.grid:
        codes = grid_codes(source.name)[codes].reshape(signs.shape) | signs << 3
    levels = np.array(source.codebook, np.int8)[codes] if source.codebook else codes.astype(np.int8) - source.offset
    factor = np.ascontiguousarray(factors).view(source.factor_type)[:, 0].astype(np.float32) * source.unit
    return _Product(factor, scales.view(np.int8) if source.scales else np.ones((len(blocks), 1), np.int8), levels)


def _levels(source: Format, blocks: np.ndarray, place: slice, replacement: np.ndarray | int) -> np.ndarray:
    """For any other type: its values as int8, once the bytes at `place` are such that they leave just the levels."""
    blocks = blocks.copy()
    blocks[:, place] = replacement
    return to_float32(blocks, source).astype(np.int8)


def _half_bytes(value: float) -> np.ndarray:
    return np.array([value], np.float16).view(np.uint8)


def _numbers(data: np.ndarray, dtype: str) -> np.ndarray:
    return np.ascontiguousarray(data).view(dtype)


def _to_small_blocks(target: Format, source: Format, blocks: np.ndarray) -> np.ndarray:
    """Each group of 32 becomes a block."""
    factor, scales, levels = _product(source, blocks)
    return pack_blocks(target, [(factor[:, None] * scales).ravel()], levels.reshape(-1, 32))


def _q6_k(factor: np.ndarray, scales: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return pack_blocks(Q6_K, [factor], levels, scales.repeat(16 // scales.shape[1], 1))


def _from_q3_k(source: Format, blocks: np.ndarray) -> np.ndarray:
    return _q6_k(*_product(source, blocks))


def _from_iq3_s(source: Format, blocks: np.ndarray) -> np.ndarray:
    """Its levels lie in -15..15, so Q5_K holds them with a minimum of 16 steps."""
    factor, scales, levels = _product(source, blocks)
    return pack_blocks(Q5_K, [factor, 16 * factor], levels + 16, scales, scales)


def _from_iq3_xxs(source: Format, blocks: np.ndarray) -> np.ndarray:
    """Its levels are even, and reach 62."""
    factor, scales, levels = _product(source, blocks)
    return _q6_k(2 * factor, scales, levels // 2)


def _from_iq2(source: Format, blocks: np.ndarray) -> np.ndarray:
    """The magnitudes 8, 25 and 43 are within 0.26 of this step times 4, 13 and 22."""
    factor, scales, levels = _product(source, blocks)
    step = np.float32(68 / 35)
    return _q6_k(step * factor, scales, np.rint(levels / step))


def _from_iq1_s(source: Format, blocks: np.ndarray) -> np.ndarray:
    """In eighths of its factor, the levels are odd and in -9..9. Each group's 16 bits hold its scale from bit 12."""
    factor, scales = _numbers(blocks[:, :2], "<f2")[:, 0].astype(np.float32), 2 * (blocks[:, 35::2] >> 4 & 7) + 1
    unscaled = blocks.copy()
    unscaled[:, 35::2] &= 0x8F
    levels = _levels(source, unscaled, slice(0, 2), _half_bytes(8))
    return pack_blocks(Q4_K, [factor / 4, factor * 9 / 8], (levels + 9) // 2, scales, scales)


def _from_iq1_m(source: Format, blocks: np.ndarray) -> np.ndarray:
    """IQ1_S's levels. A block ends in four 16-bit words, each with four scales below a quarter of the factor's bits."""
    words, shifts = _numbers(blocks[:, 48:], "<u2"), np.arange(4, dtype=np.uint16)
    factor = np.bitwise_or.reduce(words >> 12 << 4 * shifts, 1).view(np.float16).astype(np.float32)
    scales = 2 * (words[..., None] >> 3 * shifts & 7).reshape(-1, 16) + 1
    eight = np.float16(8).view(np.uint16) >> 4 * shifts << 12
    return _q6_k(factor / 8, scales, _levels(source, blocks, slice(48, None), eight.view(np.uint8)))


def _ternary(source: Format, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factors and the levels."""
    return _numbers(blocks[:, -2:], "<f2")[:, 0], _levels(source, blocks, slice(-2, None), _half_bytes(1))


def _ternary_to_q2_k(source: Format, blocks: np.ndarray) -> np.ndarray:
    factor, levels = _ternary(source, blocks)
    ones = np.ones((len(blocks), 16), np.int8)
    return pack_blocks(Q2_K, [factor, factor], levels + 1, ones, ones)


def _ternary_to_q4_0(source: Format, blocks: np.ndarray) -> np.ndarray:
    factor, levels = _ternary(source, blocks)
    return pack_blocks(Q4_0, [factor.repeat(8)], levels.reshape(-1, 32))


def _from_nvfp4(source: Format, blocks: np.ndarray) -> np.ndarray:
    """Its steps have four significant bits, so int8 scales hold those that are at least an eighth of the largest."""
    steps = quants.NVFP4.ue4m3_to_fp32(blocks[:, :4]).reshape(-1, 16)
    factor = np.ldexp(1.0, np.frexp(steps.max(1))[1] - 7)
    levels = _levels(source, blocks, slice(0, 4), 0x40)  # a step of one
    return _q6_k(factor, np.rint(steps / factor[:, None]), levels.reshape(-1, 256))


def _rounded_to_q8_0(source: Format, blocks: np.ndarray) -> np.ndarray:
    values = to_float32(blocks, source).reshape(-1, 32)
    step = np.nextafter((np.abs(values).max(1) / 127).astype(np.float16), np.float16(np.inf))  # so that none is clipped
    return pack_blocks(Q8_0, [step], np.rint(values / step[:, None]))


# Smallest first. What is not listed, or finds none of these available, is rounded to Q8_0.
_WIDENINGS: dict[str, list[Widening]] = {
    "F64": [Widening(F32, False, lambda source, blocks: to_float32(blocks, source).view(np.uint8))],
    "IQ4_NL": [Widening(Q8_0, True, partial(_to_small_blocks, Q8_0))],
    "IQ4_XS": [Widening(Q8_0, False, partial(_to_small_blocks, Q8_0))],
    "MXFP4": [Widening(Q5_0, True, partial(_to_small_blocks, Q5_0))],  # for factors from 2 ** -24 to 2 ** 15
    "NVFP4": [Widening(Q6_K, False, _from_nvfp4)],
    "Q3_K": [Widening(Q6_K, True, _from_q3_k)],
    "IQ3_S": [Widening(Q5_K, True, _from_iq3_s)],
    "IQ3_XXS": [Widening(Q6_K, False, _from_iq3_xxs)],
    **{name: [Widening(Q6_K, False, _from_iq2)] for name in ("IQ2_S", "IQ2_XS", "IQ2_XXS")},
    "IQ1_S": [Widening(Q4_K, False, _from_iq1_s)],
    "IQ1_M": [Widening(Q6_K, False, _from_iq1_m)],
    **{
        name: [Widening(Q2_K, True, _ternary_to_q2_k), Widening(Q4_0, True, _ternary_to_q4_0)]
        for name in ("TQ1_0", "TQ2_0")
    },
}
