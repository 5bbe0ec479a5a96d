"""The weight quantizer in NumPy. It defines the result: cpu/src/quantize.cpp gives the same bytes.

Each group of values gets the grid with the least squared error among a few trials, with large values counted for more.
All arithmetic is float32, and sums run in the order of the values.
"""

from collections.abc import Iterable
from functools import reduce
from itertools import product
from typing import Self

import numpy as np

from jaxinfer.quant.block_packing import pack_blocks
from jaxinfer.quant.formats import IQ4_NL, IQ4_XS, Q3_K, Q4_0, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0, Format

_NEGLIGIBLE = 2.0**-30
_EMPHASIS = 0.5  # the extra weight of a value of average size
_THREE_BIT_EMPHASIS = 2  # with so few codes, less emphasis would shrink the whole matrix
_OUTLIER = 2.5  # times the average size
_LARGEST_HALF = 65504
_GRID_MARGINS = np.array([-0.6, -0.3, 0.0, 0.3, 0.6], np.float32)  # in steps


def quantize_reference(values: np.ndarray, target: Format) -> np.ndarray:
    """float32 [a multiple of the block size], within float16's range, to uint8 [blocks, block bytes]."""
    values = np.where(np.abs(values) < _NEGLIGIBLE, np.float32(0), values)
    with np.errstate(all="ignore"):
        return QUANTIZERS[target](values, target)


def _symmetric_groups(values: np.ndarray, target: Format) -> tuple["_Groups", np.ndarray]:
    """The groups of a format without minimums, and the places among its codes at which their peaks are tried."""
    if target.codebook:  # these codes and Q3_K's are lopsided, so the peak is tried at both ends
        return _CodebookGroups(values, target.codebook).guard_outliers(), np.r_[-142:-101:5, 102:127:6]
    if target == Q3_K:
        return _Groups(values, 16, -4, 3, _THREE_BIT_EMPHASIS).guard_outliers(), np.r_[-5:-2.9:0.25, 2.75:3.6:0.25]
    if target == Q8_0:  # kernels that negate int8 codes cannot take -128
        return _Groups(values, 32, -127, 127), np.arange(4) - 127
    lowest = -target.offset
    return _Groups(values, 32, lowest, -lowest - 1), lowest + np.arange(10) / 4 - 0.75


def _small_blocks(values: np.ndarray, target: Format) -> np.ndarray:
    groups, places = _symmetric_groups(values, target)
    fitted = groups.fit_step(places)
    # A codebook has no level of zero, so a block of zeros needs a step of zero.
    step = np.where(fitted != 0, _unit(fitted), 0) if target.codebook else _unit(fitted)
    return pack_blocks(target, [step], groups.encode(step))


def _q5_1(values: np.ndarray, target: Format) -> np.ndarray:
    groups = _Groups(values, 32, 0, 31)
    steps, offsets = groups.fit_grid()
    steps, offsets = _unit(steps), np.where(offsets > 0, _unit(np.minimum(offsets, _LARGEST_HALF)), 0)
    return pack_blocks(target, [steps, 0 - offsets], groups.encode(steps, offsets))


def _signed_scale_blocks(values: np.ndarray, target: Format) -> np.ndarray:
    groups, places = _symmetric_groups(values, target)
    steps, count = groups.fit_step(places), 256 // target.group
    step_unit = _unit(_largest_in_size(steps.reshape(-1, count)) / -32).repeat(count)
    scales = groups.snap_scale(steps, step_unit)
    codes = groups.encode(scales * step_unit).reshape(-1, 256)
    return pack_blocks(target, [step_unit[::count]], codes, scales.reshape(-1, count))


def _offset_blocks(values: np.ndarray, target: Format) -> np.ndarray:
    groups = _Groups(values, 32, 0, target.largest_level)
    steps, offsets = groups.fit_grid()
    step_unit, offset_unit = (_unit(part.reshape(-1, 8).max(axis=1) / 63).repeat(8) for part in (steps, offsets))
    scales, minimums = groups.snap_grid(steps, offsets, step_unit, offset_unit)
    codes = groups.encode(scales * step_unit, minimums * offset_unit).reshape(-1, 256)
    return pack_blocks(
        target, [step_unit[::8], offset_unit[::8]], codes, scales.reshape(-1, 8), minimums.reshape(-1, 8)
    )


def _q6_k(values: np.ndarray, target: Format) -> np.ndarray:
    groups = _Groups(values, 16, -32, 31)
    peak = _largest_in_size(groups.peak().reshape(-1, 16))
    step_unit = _unit(peak / (128 * 30)).repeat(16)  # leaves the largest group, too, a choice of scales
    scales = groups.snap_step(step_unit)
    codes = groups.encode(scales * step_unit).reshape(-1, 256)
    return pack_blocks(target, [step_unit[::16]], codes, scales.reshape(-1, 16))


QUANTIZERS = {
    **dict.fromkeys((Q4_0, Q5_0, Q8_0, IQ4_NL), _small_blocks),
    Q5_1: _q5_1,
    **dict.fromkeys((Q3_K, IQ4_XS), _signed_scale_blocks),
    **dict.fromkeys((Q4_K, Q5_K), _offset_blocks),
    Q6_K: _q6_k,
}


class _Groups:
    """Values as [group size, G]; a grid is `step * code - offset`, with float32 [G] steps and offsets."""

    def __init__(self, values: np.ndarray, size: int, lowest: int, highest: int, emphasis: float = _EMPHASIS) -> None:
        self.x = np.ascontiguousarray(values.reshape(-1, size).T)
        self.lowest, self.highest = np.float32(lowest), np.float32(highest)
        self.weight = 1 + np.abs(self.x) * _ratio(size * emphasis, _sum(np.abs(self.x)))

    def guard_outliers(self) -> Self:
        """Makes a value count steeply more once it is an outlier. A model may hinge on a few being nearly exact."""
        relative = self.x * _ratio(len(self.x) / _OUTLIER, _sum(np.abs(self.x)))
        self.weight += np.square(np.square(relative))
        return self

    def peak(self) -> np.ndarray:
        """The value of largest magnitude, with its sign."""
        low, high = self.x.min(axis=0), self.x.max(axis=0)
        return np.where(high > -low, high, low)

    def codes(self, step: np.ndarray, offset: np.ndarray | float = 0.0) -> np.ndarray:
        return self._nearest_codes((self.x + offset) * _ratio(1, step))

    def encode(self, step: np.ndarray, offset: np.ndarray | float = 0.0) -> np.ndarray:
        """What `pack_blocks` takes, as [G, group size]."""
        return self.codes(step, offset).T

    def fit_step(self, places: np.ndarray) -> np.ndarray:
        """Tries putting the peak at each of the `places`, with the least-squares step for the codes that this gives."""
        inverse_peak = _ratio(1, self.peak())
        trials = [(np.zeros_like(inverse_peak),) * 2]
        for place in places.astype(np.float32):
            _, code_x, code_code = self._moments(self.x * (place * inverse_peak))
            step = _ratio(code_x, code_code)
            trials.append((-step * code_x, step))
        return _least(trials)[0]

    def snap_scale(self, step: np.ndarray, step_unit: np.ndarray) -> np.ndarray:
        """The best signed 6-bit multiple of `step_unit` around `step`."""
        scales = (_nearest(step / step_unit + move, -32, 31) for move in (0, -1, 1))
        return _least((self._error(scale * step_unit), scale) for scale in scales)[0]

    def snap_step(self, step_unit: np.ndarray) -> np.ndarray:
        """The best int8 multiple of `step_unit` among those that put the peak near the lowest code."""
        reach = self.peak() / step_unit
        trials = np.arange(14, dtype=np.float32)[:, None]
        wanted = reach / (self.lowest + (trials * 0.35 - 0.5))
        push = trials * 0.04  # so that a small scale is tried rounded up as well
        scales = _nearest(np.where(wanted < 0, wanted - push, wanted + push), -128, 127)
        return _least((self._error(scale * step_unit), scale) for scale in scales)[0]

    def fit_grid(self) -> np.ndarray:
        """Tries grids that end a little inside and outside the values' range, each refitted by least squares."""
        low = np.minimum(self.x.min(axis=0), 0)
        span = self.x.max(axis=0) - low
        total, total_x = _sum(self.weight), _sum(self.weight * self.x)
        trials = [(np.zeros_like(span), span / self.highest, -low)]
        for below, above in product(_GRID_MARGINS, repeat=2):
            inverse_step = (self.highest - (below + above)) * _ratio(1, span)
            total_code, code_x, code_code = self._moments(self.x * inverse_step + (below - low * inverse_step))
            step = _ratio(total * code_x - total_code * total_x, total * code_code - total_code * total_code)
            offset = (step * total_code - total_x) / total
            step, offset = np.where(offset >= 0, step, _ratio(code_x, code_code)), np.maximum(offset, 0)
            gain = np.where((step > 0) & (step <= span), step * code_x - offset * total_x, 0)
            trials.append((-gain, step, offset))
        return _least(trials)

    def snap_grid(
        self, step: np.ndarray, offset: np.ndarray, step_unit: np.ndarray, offset_unit: np.ndarray
    ) -> np.ndarray:
        """The best 6-bit multiples of the units nearby. The offset follows the step, so the grid's middle stays put."""
        trials = []
        for scale_move, minimum_move in product((0, -1, 1), (-0.5, 0.5)):
            scale = _nearest(step / step_unit + scale_move, 0, 63)
            centred = (offset + (scale * step_unit - step) * (self.highest * 0.5)) / offset_unit
            minimum = _nearest(centred + minimum_move, 0, 63)
            trials.append((self._error(scale * step_unit, minimum * offset_unit), scale, minimum))
        return _least(trials)

    def _nearest_codes(self, positions: np.ndarray) -> np.ndarray:
        return _nearest(positions, self.lowest, self.highest)

    def _moments(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Weighted sums of code, code * x and code * code, for the codes nearest to `positions`."""
        codes = self._nearest_codes(positions)
        weighted = self.weight * codes
        return _sum(weighted), _sum(weighted * self.x), _sum(weighted * codes)

    def _error(self, step: np.ndarray, offset: np.ndarray | float = 0.0) -> np.ndarray:
        miss = self.codes(step, offset) * step - (self.x + offset)
        return _sum(self.weight * miss * miss)


class _CodebookGroups(_Groups):
    """Groups of 32 whose codes are the entries of an ascending codebook."""

    def __init__(self, values: np.ndarray, codebook: tuple[int, ...]) -> None:
        super().__init__(values, 32, codebook[0], codebook[-1])
        self.codebook = np.array(codebook, np.float32)

    def encode(self, step: np.ndarray, offset: np.ndarray | float = 0.0) -> np.ndarray:
        return np.searchsorted(self.codebook, super().encode(step, offset))

    def _nearest_codes(self, positions: np.ndarray) -> np.ndarray:
        return self.codebook[np.searchsorted((self.codebook[:-1] + self.codebook[1:]) / 2, positions)]


def _largest_in_size(rows: np.ndarray) -> np.ndarray:
    return rows[np.arange(len(rows)), np.abs(rows).argmax(axis=1)]


def _least(trials: Iterable[tuple[np.ndarray, ...]]) -> np.ndarray:
    """From trials (cost, *results), each [G], the results of each group's first cheapest trial."""
    table = np.array(list(trials))
    return table[table[:, 0].argmin(axis=0), 1:, np.arange(table.shape[-1])].T


def _sum(terms: np.ndarray) -> np.ndarray:
    return reduce(np.add, terms)


def _ratio(above: np.ndarray | float, below: np.ndarray) -> np.ndarray:
    return np.where(below != 0, above / below, 0)


def _nearest(values: np.ndarray, lowest: float | np.float32, highest: float | np.float32) -> np.ndarray:
    return np.rint(np.clip(values, lowest, highest))


def _unit(wanted: np.ndarray) -> np.ndarray:
    """A block's float16 unit, never zero. A subnormal one rounds up, since rounding down would clip the block."""
    size = np.maximum((np.abs(wanted) + 2.0**-25).astype(np.float16).astype(np.float32), 2.0**-24)
    return np.where(wanted < 0, -size, size)
