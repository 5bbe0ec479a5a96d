"""Blocks from their parts: the inverse of `blocks.split_blocks`."""

from collections.abc import Sequence

import numpy as np

from jaxinfer.quant.blocks import Blocks
from jaxinfer.quant.formats import Bits, Format


def join_blocks(format: Format, blocks: Blocks) -> np.ndarray:
    """NumPy parts [B, ...] to uint8 [B, plain bytes]."""
    data = np.zeros((len(blocks.codes), format.plain_bytes), np.uint8)
    data[:, format.factors_at : format.factors_at + 2 * format.factor_count] = blocks.factors
    _write_integers(data, format.codes, blocks.codes)
    if format.scales:
        _write_integers(data, format.scales.bits, blocks.scales + np.uint8(format.scales.offset))
    if format.grid:
        _write_integers(data, (format.grid.signs,), blocks.signs)
    return data


def pack_blocks(
    format: Format,
    factors: Sequence[np.ndarray],
    levels: np.ndarray,
    scales: np.ndarray | None = None,
    minimums: np.ndarray | None = None,
) -> np.ndarray:
    """A file's blocks from floats [B] for each factor, integer levels [B, block values] and integers [B, groups].

    With a codebook, `levels` are places in it.
    """
    assert not format.rewritten
    halves = np.stack(factors, -1).astype(np.float16).view(np.uint8)
    scale_bytes = None if scales is None else _scale_bytes(format, scales, minimums)
    return join_blocks(format, Blocks(_bytes(levels + format.offset), halves, scale_bytes))


def _scale_bytes(format: Format, scales: np.ndarray, minimums: np.ndarray | None) -> np.ndarray:
    assert format.scales
    if minimums is None:
        return _bytes(scales)
    scales, minimums = _bytes(scales), _bytes(minimums)
    if format.scales.kind == "nibble pairs":
        return scales | minimums << 4
    first, second = (part[:, :4] | part[:, 4:] >> 4 << 6 for part in (scales, minimums))
    return np.hstack([first, second, scales[:, 4:] & 15 | minimums[:, 4:] << 4])


def _write_integers(data: np.ndarray, parts: tuple[Bits, ...], integers: np.ndarray) -> None:
    for at, width, run in parts:
        packed = _fields(integers.astype(np.uint8, copy=False), run, width)
        data[:, at : at + packed.shape[1]] = packed
        integers = integers >> width


def _bytes(integers: np.ndarray) -> np.ndarray:
    return integers.astype(np.int8, order="C").view(np.uint8)


def _fields(codes: np.ndarray, run: int, bits: int) -> np.ndarray:
    """In each run of bytes, byte j holds the low `bits` bits of the codes j, j + run, j + 2 run, ..., lowest first."""
    fields = codes.reshape(len(codes), -1, 8 // bits, run) & (2**bits - 1)
    packed = fields[:, :, 0]
    for field in range(1, 8 // bits):
        packed = packed | fields[:, :, field] << bits * field
    return packed.reshape(len(codes), -1)
