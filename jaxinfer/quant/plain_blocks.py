"""A file's blocks in the plain form that `formats` describes. Most already are; the others are rewritten, losslessly.

Each function below takes a file's blocks, uint8 [B, block bytes], and returns their parts.
"""

from collections.abc import Callable

import numpy as np

from jaxinfer.quant.block_packing import join_blocks
from jaxinfer.quant.blocks import Blocks, grid_codes, read_integers
from jaxinfer.quant.formats import IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, MXFP4, Bits, Format

_WITH_PARITY = np.array([bits | bits.bit_count() % 2 << 7 for bits in range(128)], np.uint8)


def plain_rows(format: Format, rows: np.ndarray) -> np.ndarray:
    """A file's rows, uint8 [N, row bytes], as uint8 [N, blocks * plain bytes]."""
    if not format.rewritten:
        return rows
    return join_blocks(format, _READERS[format](rows.reshape(-1, format.block_bytes))).reshape(len(rows), -1)


def _integers(data: np.ndarray, dtype: str) -> np.ndarray:
    return np.ascontiguousarray(data).view(dtype)


def _odd_scales(nibbles: np.ndarray) -> np.ndarray:
    return (2 * nibbles + 1).astype(np.uint8)


def _signs(sign_bytes: np.ndarray) -> np.ndarray:
    return np.unpackbits(sign_bytes.reshape(len(sign_bytes), -1), axis=1, bitorder="little")


def _scales_and_signs(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A word has its group's scale on top of four times seven signs. Each eighth sign makes the minus signs even."""
    sevens = words[..., None] >> np.arange(0, 28, 7, dtype=np.uint32) & 127
    return _odd_scales(words >> 28), _signs(_WITH_PARITY[sevens])


def _mxfp4(blocks: np.ndarray) -> Blocks:
    """The factor is 2 ** (byte - 128), which bfloat16 holds exactly; the two smallest are subnormal."""
    exponents = blocks[:, :1].astype("<u2")
    factors = np.where(exponents < 2, 0x20 << (exponents & 1), (exponents - 1) << 7).astype("<u2")
    return Blocks(read_integers(blocks, (Bits(1, 4, 16),), 32), factors.view(np.uint8))


def _iq3_s(blocks: np.ndarray) -> Blocks:
    magnitudes = grid_codes(IQ3_S.name)[read_integers(blocks, (Bits(2, 8, 1), Bits(66, 1, 1)), 64)]
    codes = magnitudes.reshape(len(blocks), -1) | _signs(blocks[:, 74:106]) << 3
    return Blocks(codes, blocks[:, :2], _odd_scales(read_integers(blocks, (Bits(106, 4, 1),), 8)))


def _iq3_xxs(blocks: np.ndarray) -> Blocks:
    return Blocks(blocks[:, 2:66], blocks[:, :2], *_scales_and_signs(_integers(blocks[:, 66:], "<u4")))


def _iq2_s(blocks: np.ndarray) -> Blocks:
    indices = read_integers(blocks, (Bits(2, 8, 1), Bits(66, 2, 1)), 32)
    scales = _odd_scales(read_integers(blocks, (Bits(74, 4, 1),), 16))
    return Blocks(indices, blocks[:, :2], scales, _signs(blocks[:, 34:66]))


def _iq2_xs(blocks: np.ndarray) -> Blocks:
    entries = _integers(blocks[:, 2:66], "<u2")  # seven signs on top of an index
    scales = _odd_scales(read_integers(blocks, (Bits(66, 4, 1),), 16))
    return Blocks(entries & 511, blocks[:, :2], scales, _signs(_WITH_PARITY[entries >> 9]))


def _iq2_xxs(blocks: np.ndarray) -> Blocks:
    words = _integers(blocks[:, 2:], "<u4")  # four indices and a word of scale and signs, in turn
    return Blocks(_integers(words[:, ::2], "u1"), blocks[:, :2], *_scales_and_signs(words[:, 1::2]))


_READERS: dict[Format, Callable[[np.ndarray], Blocks]] = {
    MXFP4: _mxfp4,
    IQ3_S: _iq3_s,
    IQ3_XXS: _iq3_xxs,
    IQ2_S: _iq2_s,
    IQ2_XS: _iq2_xs,
    IQ2_XXS: _iq2_xxs,
}
