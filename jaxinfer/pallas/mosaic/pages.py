"""Reads a cache page into a warp's registers, as the first operand of `Warps.multiply`.

A plane is [K, N], and the product sums over K: channels for keys, tokens for values. With both padded to a power of two
from 64 up, a thread gets one quarter of K in `pair_order`, for the entries of N that `row_numbers` lists: words
[N / 8, K / 8]. What is padding, or not `held`, is zero and is not read.
"""

from typing import Any

import jax
import numpy as np

from jaxinfer.pallas import unpack
from jaxinfer.pallas.mosaic.warps import Index, Ref, Warps, pair_places, zip_halves


def padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 64)


def row_numbers(size: int) -> np.ndarray:
    """A thread's entries of N, less eight times its octet."""
    return (np.arange(0, padded(size), 64)[:, None] + np.arange(8)).ravel()


def _read(
    warps: Warps, ref: Ref, at: Index, held: Any, shape: tuple[int, int], quarter: int, per_word: int, start: int = 0
) -> jax.Array:
    """`quarter` lines of a [lines, N] block that has `per_word` entries in a word: [quarter, N / 64, 8 / per_word]."""
    lines, rows = np.meshgrid(np.arange(quarter), row_numbers(shape[1])[::8], indexing="ij")
    first_line, first_row = warps.quarter * quarter, warps.octet * 8
    if shape[0] < 4 * quarter:
        held = (warps.constants(lines) + first_line < shape[0]) & held
    if shape[1] < padded(shape[1]):
        held = (warps.constants(rows) + first_row < shape[1]) & held
    offset = start + (first_line * shape[1] + first_row >> per_word - 1)
    return warps.load(ref, at, offset, (lines * shape[1] + rows) // per_word, 8 // per_word, held)


def halves(warps: Warps, ref: Ref, at: Index, held: Any, shape: tuple[int, int], start: int = 0) -> jax.Array:
    """An f16 block of this shape, which begins `start` words into `ref[at]`."""
    words = _read(warps, ref, at, held, shape, padded(shape[0]) // 4, 2, start)
    rows = warps.interleave(*zip_halves(*(warps.pick(words, places) for places in pair_places(len(words)))))
    return warps.move(lambda rows: rows.reshape(len(rows), -1).T, rows)


def vectors(warps: Warps, ref: Ref, at: Index, held: Any, count: int, size: int) -> jax.Array:
    """The first `count` f16 vectors of length K in `ref[at]`: words [count, K / 8]."""
    numbers, entries = np.meshgrid(np.arange(count), np.arange(0, padded(size) // 4, 8), indexing="ij")
    first = warps.quarter * (padded(size) // 4)
    if size < padded(size):
        held = (warps.constants(entries) + first < size) & held
    words = warps.load(ref, at, first >> 1, (numbers * size + entries) // 2, 4, held)
    even, odd = (warps.move(lambda words, i=i: words.reshape(count, -1)[:, i::2], words) for i in range(2))
    return warps.interleave(*zip_halves(even, odd))


def quantized(warps: Warps, plane: Ref, ranges: Ref, at: Index, held: Any, bits: int) -> jax.Array:
    """A packed page, in `unpack.PAGE_UNIT`s."""
    size = ranges.shape[-1]
    words = _read(warps, plane, at, held, plane.shape[-2:], padded(size) * bits // 128, 1)
    pairs = unpack.page_level_pairs(warps, warps.move(lambda words: words.reshape(len(words), -1).T, words), bits)
    both = vectors(warps, ranges, at, held, 2, size)
    scale, center = (warps.as_halves(warps.pick(both, which)) for which in range(2))
    return warps.as_words(warps.as_halves(pairs) * scale + center * np.float16(1 / unpack.PAGE_UNIT))
