"""Turning GGUF types without a kernel into the smallest fast format that holds their values, or else into F16."""

from collections.abc import Callable

import numpy as np
from gguf import GGMLQuantizationType, quants

from jaxinfer.backends.quantize import FLOAT_DTYPES
from jaxinfer.errors import UnsupportedError
from jaxinfer.quant import block_packing
from jaxinfer.quant.formats import F16, Q4_0, Q5_0, Q5_K, Q6_K, Q8_0, Format
from jaxinfer.sources.ggml_types import GgmlType

_F16_ONE = np.array([1], np.float16).view(np.uint8)


def widened_format(kind: GgmlType, what: str) -> Format:
    if kind.name in _EXACT:
        return _EXACT[kind.name][0]
    if kind.name != "F64" and not hasattr(quants, kind.name):
        raise UnsupportedError(f"{what} has the type {kind.name}, which cannot be decoded; use a Q4_K_M or Q8_0 file")
    return F16


def widen(rows: np.ndarray, kind: GgmlType) -> np.ndarray:
    """uint8 [N, row bytes] of `kind` to the same of `widened_format(kind)`."""
    with np.errstate(all="ignore"):
        if kind.name in _EXACT:
            return _EXACT[kind.name][1](rows.reshape(-1, kind.block_bytes)).reshape(len(rows), -1)
        return to_float32(rows, kind).astype(np.float16).view(np.uint8)


def to_float32(rows: np.ndarray, kind: GgmlType) -> np.ndarray:
    """uint8 [N, row bytes] to float32 [N, K]."""
    if (dtype := (FLOAT_DTYPES | {"F64": np.dtype(np.float64)}).get(kind.name)) is not None:
        return rows.view(dtype).astype(np.float32)
    return quants.dequantize(rows, GGMLQuantizationType(kind.id))


# Each of the following takes and returns uint8 [blocks, block bytes].


def _f16_at(blocks: np.ndarray, offset: int) -> np.ndarray:
    return np.ascontiguousarray(blocks[:, offset : offset + 2]).view(np.float16)[:, 0]


def _bit_fields(packed: np.ndarray, width: int) -> np.ndarray:
    """[..., n] bytes to [..., 8 / width, n] fields, lowest first."""
    return (packed[..., None, :] >> np.arange(0, 8, width, dtype=np.uint8)[:, None]) & (2**width - 1)


def _unscaled(blocks: np.ndarray, name: str, *edits: tuple[slice, np.ndarray | int]) -> np.ndarray:
    """The blocks' integer values, decoded after `edits` have set their scales to one."""
    blocks = blocks.copy()
    for place, value in edits:
        blocks[:, place] = value
    return quants.dequantize(blocks, GGMLQuantizationType[name]).astype(np.int8)


def _from_q3_k(blocks: np.ndarray) -> np.ndarray:
    high = _bit_fields(blocks[:, :32], 1).reshape(-1, 256)
    low = _bit_fields(blocks[:, 32:96].reshape(-1, 2, 32), 2).reshape(-1, 256)
    scales = _bit_fields(blocks[:, 96:104], 4).reshape(-1, 16) | _bit_fields(blocks[:, 104:108], 2).reshape(-1, 16) << 4
    return block_packing.pack_q6_k(_f16_at(blocks, 108), scales.view(np.int8) - 32, (low | high << 2).view(np.int8) - 4)


def _from_iq4_nl(blocks: np.ndarray) -> np.ndarray:
    levels = np.array(quants.IQ4_NL.kvalues, np.int8)
    return block_packing.pack_q8_0(_f16_at(blocks, 0), levels[_bit_fields(blocks[:, 2:], 4).reshape(-1, 32)])


def _from_iq3_s(blocks: np.ndarray) -> np.ndarray:
    """Its values lie in -15..15, so Q5_K holds them with an offset of 16 steps."""
    values = _unscaled(blocks, "IQ3_S", (slice(0, 2), _F16_ONE), (slice(106, 110), 0))
    scales = 2 * _bit_fields(blocks[:, 106:110], 4).swapaxes(1, 2).reshape(-1, 8) + 1
    step = _f16_at(blocks, 0)
    return block_packing.pack_q5_k(step, 16 * step, scales, scales, values + 16)


def _from_mxfp4(blocks: np.ndarray) -> np.ndarray:
    """Exact for steps from 2^-24 to 2^15, which is more range than F16 values would have."""
    step = np.ldexp(np.float32(1), blocks[:, 0].astype(np.int32) - 128)
    return block_packing.pack_q5_0(step, _unscaled(blocks, "MXFP4", (slice(0, 1), 128)))


def _from_ternary(blocks: np.ndarray, name: str) -> np.ndarray:
    values = _unscaled(blocks, name, (slice(-2, None), _F16_ONE))
    return block_packing.pack_q4_0(_f16_at(blocks, blocks.shape[1] - 2).repeat(8), values.reshape(-1, 32))


_EXACT: dict[str, tuple[Format, Callable[[np.ndarray], np.ndarray]]] = {
    "Q3_K": (Q6_K, _from_q3_k),
    "IQ4_NL": (Q8_0, _from_iq4_nl),
    "IQ3_S": (Q5_K, _from_iq3_s),
    "MXFP4": (Q5_0, _from_mxfp4),
    "TQ1_0": (Q4_0, lambda blocks: _from_ternary(blocks, "TQ1_0")),
    "TQ2_0": (Q4_0, lambda blocks: _from_ternary(blocks, "TQ2_0")),
}
