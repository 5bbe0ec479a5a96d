"""One step of `gpu_layout.GpuTiles` as f16 levels and scales, for any quantized format and both GPU lowerings."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.pallas.unpack import Instructions, level_pairs, low_half
from jaxinfer.quant import gpu_layout
from jaxinfer.quant.array import QuantArray
from jaxinfer.quant.formats import Format
from jaxinfer.quant.gpu_layout import STEP, WORD_CODES

_TOP_OF_NIBBLES = ~0x77777777
_F16_1024 = 0x6400  # its mantissa counts in ones


def grid_tables(banks: Iterable[QuantArray]) -> dict[str, Any]:
    """What a kernel takes besides these weights, by the name of the format."""
    return {bank.format.name: gpu_layout.grid_table(bank.format) for bank in banks if bank.format.grid}


def _plus_1024(integers: jax.Array) -> jax.Array:
    """int32 from 0 to 1023, as f16."""
    return low_half(integers | _F16_1024)


class WeightStep:
    """A weight is `level * scale + offset`.

    `planes` has the words [rows, n] of the columns at hand: all of the step in Triton, a thread's quarter in Mosaic.
    `numbers(first, count)` numbers `count` equal runs of the step's columns from `first`, and gives those at hand.
    """

    def __init__(
        self,
        lowering: Instructions,
        format: Format,
        planes: Sequence[jax.Array],
        grids: dict[str, Any],
        step: jax.Array,
        numbers: Callable[[Any, int], jax.Array],
    ) -> None:
        self.lowering, self.format, self.grids, self.step, self.numbers = lowering, format, grids, step, numbers
        self.planes = gpu_layout.planes_of(format)
        self.words = dict(zip(self.planes, planes, strict=True))

    def _entries(self, names: Iterable[str], columns: int) -> dict[str, jax.Array]:
        """For each run of `columns`, a word that has the run's first entry lowest, from those planes that exist."""
        planes = {name: self.planes[name] for name in names if name in self.planes}
        count, steps = STEP // columns, max(plane.steps for plane in planes.values())
        numbers = self.numbers((self.step & steps - 1) * count if steps > 1 else 0, count)
        entries = {}
        for name, plane in planes.items():
            words = self.lowering.repeat(self.words[name], count)
            shifts = numbers * (plane.bits * columns // plane.span) & 32 - plane.bits
            entries[name] = words if plane.bits == 32 else words >> shifts
        return entries

    def _grid_codes(self) -> jax.Array:
        """Words of signed codes, as a format without a grid would hold them."""
        assert self.format.grid
        parts, values = self._entries(("codes", "high codes"), WORD_CODES), self.format.grid.values
        # A word of signs has a bit in each nibble for each of four words of codes.
        signs = self.lowering.interleave(*(self.words["signs"] << 3 - number for number in range(4)))
        codes = signs & _TOP_OF_NIBBLES
        for number in range(WORD_CODES // values):
            widths = zip(parts.values(), self.format.code_bits, strict=True)
            low, *high = (words >> number * bits & (1 << bits) - 1 for words, bits in widths)
            index = low | high[0] << self.format.code_bits[0] if high else low
            codes |= self.lowering.look_up(self.grids[self.format.name], index) << 4 * values * number
        return codes

    def _codebook_bytes(self, codes: jax.Array) -> jax.Array:
        """Words of eight codes to twice as many words of four bytes, each 128 more than its code's level.

        Each half of the codebook is looked up by magnitude, and gives 0 for the other half's codes.
        """
        halves = np.reshape(self.format.codebook, (2, 8))
        assert all(half.min() * half.max() >= 0 for half in halves) and self.format.largest_level < 128
        choices, words = (codes, codes ^ _TOP_OF_NIBBLES), []
        for shift in 0, 16:
            total: Any = ~0x7F7F7F7F
            for half, chosen in zip(halves, choices, strict=True):
                picked = self.lowering.pick_bytes(np.abs(half).tolist(), chosen >> shift)
                total = total - picked if half.min() < 0 else total + picked
            words.append(total)
        return self.lowering.interleave(*words)

    def level_pairs(self) -> jax.Array:
        """The levels times the format's unit, exactly, as words of two in `pair_order`."""
        format = self.format
        if format.codebook:
            levels = self._codebook_bytes(self._grid_codes() if format.grid else self.words["codes"])
            return level_pairs(self.lowering, [levels], [8], 128, format.unit)
        codes = [self.words[name] for name in ("codes", "high codes") if name in self.words]
        middle = format.offset + gpu_layout.code_bias(format)
        return level_pairs(self.lowering, codes, format.code_bits, middle, format.unit)

    def _factor(self, words: jax.Array) -> jax.Array:
        if self.format.factor_type == "float16":
            return low_half(words)
        return lax.bitcast_convert_type(words << 16, jnp.float32).astype(jnp.float16)

    def scales_and_offsets(self) -> tuple[jax.Array, jax.Array | None]:
        """f16 [rows, groups]. A format without minimums has no offsets."""
        format, parts = self.format, self._entries(("scales", "minimums", "factors"), self.format.group)
        first = self._factor(parts["factors"])
        second = self._factor(parts["factors"] >> 16) if format.has_minimums else None
        if not format.scales:
            return first, second
        if second is None:
            signed = low_half(parts["scales"] & 255 ^ _F16_1024 + 128) - np.float16(1024 + 128)
            return signed * first, None
        scales, minimums = gpu_layout.scale_and_minimum(format, parts["scales"], parts.get("minimums"))
        return (_plus_1024(scales) - np.float16(1024)) * first, (np.float16(1024) - _plus_1024(minimums)) * second
