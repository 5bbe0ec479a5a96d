"""Packed words to the tensor cores' f16 operand.

Triton unpacks in the registers that the tensor cores read only if the operand is made of nothing but loads and
constants. One iota or traced scalar here sends every weight through shared memory, at four times the instructions.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jaxinfer.pallas import unpack
from jaxinfer.pallas.tiles import sums_in_halves
from jaxinfer.pallas.triton import calls
from jaxinfer.pallas.triton.calls import Ref, multiply_add
from jaxinfer.pallas.unpack import PAGE_UNIT, join, low_half, repeat
from jaxinfer.pallas.weight_step import WeightStep
from jaxinfer.quant.formats import Format
from jaxinfer.quant.gpu_layout import STEP, deal

COUNTER = np.arange(32, dtype=np.int32)[None]  # loaded in place of an iota


@dataclass(frozen=True)
class _Instructions:
    """`unpack.Instructions`."""

    interpret: bool

    def interleave(self, *arrays: jax.Array) -> jax.Array:
        return join(*arrays).reshape(len(arrays[0]), -1)

    def repeat(self, x: jax.Array, runs: int) -> jax.Array:
        return repeat(x, runs)

    def mask_and_merge(self, words: jax.Array, mask: int, others: jax.Array | int) -> jax.Array:
        return calls.mask_and_merge(words, mask, others, interpret=self.interpret)

    def subtract_from_halves(self, words: jax.Array, number: float) -> jax.Array:
        return calls.subtract_from_halves(words, number, interpret=self.interpret)

    def pick_bytes(self, table: Sequence[int], choices: jax.Array) -> jax.Array:
        return calls.pick_bytes(table, choices, interpret=self.interpret)

    def look_up(self, table: Ref, indices: jax.Array) -> jax.Array:
        return table[indices]


def _operand(pairs: jax.Array) -> jax.Array:
    """Words [R, n] in `pair_order` to f16 [R, 2 n] `in_dot_order`."""
    return deal(join(low_half(pairs), low_half(pairs >> 16)).reshape(len(pairs), -1))


def weights(
    format: Format,
    planes: Sequence[jax.Array],
    grids: dict[str, Ref],
    step: jax.Array,
    counter: Ref,
    *,
    interpret: bool,
) -> list[jax.Array]:
    """One step of `gpu_layout.GpuTiles`, each plane [R, words], to [R, 128] `in_dot_order`, whole or in halves."""
    if not format.quantized:
        return [planes[0]]
    parts = WeightStep(_Instructions(interpret), format, planes, grids, step, lambda *run: counter[:, pl.ds(*run)])
    levels, (scales, offsets) = _operand(parts.level_pairs()), parts.scales_and_offsets()
    offsets = None if offsets is None else deal(repeat(offsets, STEP))
    terms = levels, deal(repeat(scales, STEP)), offsets
    if not sums_in_halves(format):
        return [multiply_add(*terms, interpret=interpret)]
    # Cutting the products would cost an instruction a weight, and cutting their terms costs none.
    halves = ((None, None) if x is None else jnp.split(x, 2, 1) for x in terms)
    return [multiply_add(*half, interpret=interpret) for half in zip(*halves, strict=True)]


def page(words: jax.Array, scale: jax.Array, center: jax.Array, bits: int, *, interpret: bool) -> jax.Array:
    """A cache page's words [N, K * bits / 32] and f16 ranges [N, K] to f16 [N, K] `in_dot_order`, in `PAGE_UNIT`s."""
    levels = _operand(unpack.page_level_pairs(_Instructions(interpret), words, bits))
    small_center = multiply_add(center, np.float16(1 / PAGE_UNIT), None, interpret=interpret)  # type: ignore[arg-type]
    return multiply_add(levels, scale, small_center, interpret=interpret)
