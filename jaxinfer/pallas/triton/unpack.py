"""Packed words to the tensor cores' f16 operand, two values to an instruction.

No integer is converted to a float. A code is OR-ed into the mantissa of an f16 power of two, chosen so that the code
counts in the right unit where it lies, and a subtraction then leaves it exactly.

Triton unpacks in the registers that the tensor cores read only if the operand is made of nothing but loads and
constants. One iota or traced scalar here sends every weight through shared memory, at four times the instructions.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from jaxinfer.pallas import unpack
from jaxinfer.pallas.triton.calls import mask_and_merge, multiply_add, subtract_from_halves
from jaxinfer.pallas.unpack import PAGE_UNIT, join, low_half, pair_mask, repeat
from jaxinfer.quant.formats import Format
from jaxinfer.quant.gpu_layout import CODE_BITS, OFFSETS, STEP, deal

COUNTER = np.arange(32, dtype=np.int32)[None]  # loaded in place of an iota
_MANTISSA_BITS = 10


def _levels(
    planes: Sequence[jax.Array], plane_bits: Sequence[int], middle: float, unit: float, interpret: bool
) -> jax.Array:
    """`unit * (code - middle)` as f16 `in_dot_order`, from words [R, n] of the codes' low and any high bits."""
    bits = plane_bits[0]
    lowest = int(middle % 1 > 0)  # a middle between two codes needs one mantissa bit below them
    places = [(lowest + bits * field, byte) for field in range(8 // bits) for byte in range(2)]
    pairs = []
    for number, (at, byte) in enumerate(places):
        shift = 8 * byte - lowest
        words = lax.shift_right_logical(planes[0], shift) if shift >= 0 else planes[0] << -shift
        base = unit * 2 ** (_MANTISSA_BITS - at)  # the f16 number whose mantissa counts in units at bit `at`
        exponents = int(np.float16(base).view(np.uint16)) * 0x10001
        pair = mask_and_merge(words, pair_mask(bits, at), exponents, interpret=interpret)
        if len(plane_bits) == 2:
            high = join(*unpack.shifted_pairs(planes[1], plane_bits[1], at + bits)[number :: len(places)])
            pair = mask_and_merge(
                high.reshape(pair.shape), pair_mask(plane_bits[1], at + bits), pair, interpret=interpret
            )
        pairs.append(subtract_from_halves(pair, base + unit * middle, interpret=interpret))
    words = join(*pairs).reshape(len(planes[0]), -1)
    return deal(join(low_half(words), low_half(words >> 16)).reshape(len(words), -1))


def weights(format: Format, planes: Sequence[jax.Array], numbers: jax.Array, *, interpret: bool) -> jax.Array:
    """One step of `gpu_layout.GpuTiles`, each plane [R, words], to [R, 128] `in_dot_order`."""
    if not format.quantized:
        return planes[0]
    plane_bits = CODE_BITS[format]
    levels = _levels(planes, plane_bits, OFFSETS[format], 1, interpret)
    scales, minimums = unpack.scales(format, planes[len(plane_bits) :], numbers, lambda x: repeat(x, numbers.shape[1]))
    offsets = None if minimums is None else deal(repeat(-minimums, STEP))
    return multiply_add(levels, deal(repeat(scales, STEP)), offsets, interpret=interpret)


def page(words: jax.Array, scale: jax.Array, center: jax.Array, bits: int, *, interpret: bool) -> jax.Array:
    """A cache page's words [N, K * bits / 32] and f16 ranges [N, K] to f16 [N, K] `in_dot_order`, in `PAGE_UNIT`s."""
    levels = _levels([words], [bits], ((1 << bits) - 1) / 2, 1 / PAGE_UNIT, interpret)
    small_center = multiply_add(center, np.float16(1 / PAGE_UNIT), None, interpret=interpret)  # type: ignore[arg-type]
    return multiply_add(levels, scale, small_center, interpret=interpret)
