"""GGUF blocks from their parts. Steps are float [B], scales integer [B, groups], codes integer [B, block values].

Every function returns uint8 [B, block bytes].
"""

import numpy as np


def pack_q4_0(step: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """value = step * code, with codes in -8..7."""
    return np.hstack([_half(step), _fields(_bytes(codes + 8), 16, 4)])


def pack_q5_0(step: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """value = step * code, with codes in -16..15."""
    codes = _bytes(codes + 16)
    return np.hstack([_half(step), _fields(codes >> 4, 1, 1), _fields(codes, 16, 4)])


def pack_q8_0(step: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return np.hstack([_half(step), _bytes(codes)])


def pack_q4_k(
    step_unit: np.ndarray, offset_unit: np.ndarray, scales: np.ndarray, minimums: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    """value = step_unit * scale * code - offset_unit * minimum, with codes in 0..15 and the rest in 0..63."""
    scales, minimums = _bytes(scales), _bytes(minimums)
    six_bit = [part[:, :4] | part[:, 4:] >> 4 << 6 for part in (scales, minimums)]
    low_halves = scales[:, 4:] & 15 | minimums[:, 4:] << 4
    return np.hstack([_half(step_unit), _half(offset_unit), *six_bit, low_halves, _fields(_bytes(codes), 32, 4)])


def pack_q5_k(
    step_unit: np.ndarray, offset_unit: np.ndarray, scales: np.ndarray, minimums: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    """Q4_K with a plane of fifth bits."""
    low = pack_q4_k(step_unit, offset_unit, scales, minimums, codes)
    return np.hstack([low[:, :16], _fields(_bytes(codes) >> 4, 32, 1), low[:, 16:]])


def pack_q6_k(step_unit: np.ndarray, scales: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """value = step_unit * scale * code, with int8 scales and codes in -32..31."""
    codes = _bytes(codes + 32)
    return np.hstack([_fields(codes, 64, 4), _fields(codes >> 4, 32, 2), _bytes(scales), _half(step_unit)])


def _bytes(integers: np.ndarray) -> np.ndarray:
    return integers.astype(np.int8, order="C").view(np.uint8)


def _half(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float16).view(np.uint8).reshape(-1, 2)


def _fields(codes: np.ndarray, run: int, bits: int) -> np.ndarray:
    """In each run of bytes, byte j holds the low `bits` bits of the codes j, j + run, j + 2 run, ..., lowest first."""
    fields = codes.reshape(len(codes), -1, 8 // bits, run) & (2**bits - 1)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(fields << shifts, axis=2).reshape(len(codes), -1)
