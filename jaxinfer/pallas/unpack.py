"""Packed words to f16, in plain `jnp` that every lowering shares.

No integer is converted to a float. A code is OR-ed into the mantissa of the f16 number 1024, two codes to a word, and
a subtraction then leaves it exactly.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.cache.codec import F16_MAX
from jaxinfer.quant.formats import Q4_K, Q5_K, Q6_K, Format
from jaxinfer.quant.gpu_layout import CODE_BITS, OFFSETS

PAGE_UNIT = 16  # pages are unpacked in these units, since a rotation can take f16 values beyond f16's range
WEIGHT_BASE, PAGE_BASE = 1024, 32  # f16 numbers whose mantissas count in ones and in 32nds
_EXPONENTS = {WEIGHT_BASE: 0x6400, PAGE_BASE: 0x5000}


def join(*parts: jax.Array) -> jax.Array:
    """Stacks 2**n arrays along a new last axis, in the one form that every version of the lowering takes."""
    if len(parts) == 1:
        return lax.expand_dims(parts[0], (parts[0].ndim,))
    halves = parts if len(parts) == 2 else (join(*parts[::2]), join(*parts[1::2]))
    return jnp.concatenate([join(half) for half in halves], -1).reshape(*parts[0].shape, len(parts))


def repeat(x: jax.Array, columns: int) -> jax.Array:
    """Repeats each entry of x [R, n] until there are `columns`."""
    return lax.broadcast_in_dim(x, (*x.shape, columns // x.shape[1]), (0, 1)).reshape(len(x), columns)


def to_f16(x: jax.Array) -> jax.Array:
    """Saturates. A card's minimum and maximum would turn NaN into a number, and these comparisons keep it."""
    return jnp.where(x > F16_MAX, F16_MAX, jnp.where(x < -F16_MAX, -F16_MAX, x)).astype(jnp.float16)


def low_half(words: jax.Array) -> jax.Array:
    """The f16 number in the low 16 bits of each int32."""
    return lax.bitcast_convert_type(words.astype(jnp.int16), jnp.float16)


def shifted_pairs(words: jax.Array, bits: int, at: int) -> list[jax.Array]:
    """The words, shifted so that each of their pairs of codes in turn lies under `pair_mask`, in `pair_order`."""
    shifts = [bits * field + 8 * byte - at for field in range(8 // bits) for byte in range(2)]
    return [lax.shift_right_logical(words, shift) if shift >= 0 else words << -shift for shift in shifts]


def pair_mask(bits: int, at: int) -> int:
    """Two codes, at bits `at` and 16 + `at`."""
    return ((1 << bits) - 1) * 0x10001 << at


def marked(pairs: jax.Array, base: int) -> jax.Array:
    """Each half of a word becomes the f16 number `base` with that half for its mantissa."""
    return pairs | _EXPONENTS[base] * 0x10001


def centered(format: Format, mantissas: jax.Array) -> jax.Array:
    """Weights' codes, `marked` with `WEIGHT_BASE`, as the numbers that their scales multiply."""
    return mantissas - np.float16(WEIGHT_BASE + OFFSETS[format])


def page_values(mantissas: jax.Array, scale: jax.Array, center: jax.Array, bits: int) -> jax.Array:
    """A page's codes, taken at bit 1 and `marked` with `PAGE_BASE`, as its values in `PAGE_UNIT`s."""
    # Doubling the codes makes the middle of their range, which lies between two of them, a whole number.
    levels = mantissas - np.float16(PAGE_BASE + ((1 << bits) - 1) / 32)
    return levels * scale + center * np.float16(1 / PAGE_UNIT)


def _small_integers(values: jax.Array) -> jax.Array:
    """int32 from 0 to 1023, as f16."""
    return low_half(values | _EXPONENTS[1024]) - np.float16(1024)


def scale_rows(format: Format, step: jax.Array) -> tuple[jax.Array, ...]:
    """Which entry of each plane belongs to a step."""
    codes = (step,) * len(CODE_BITS.get(format, ()))
    if format in (Q4_K, Q5_K):
        return *codes, step, step >> 1, step >> 1
    return (*codes, step, step >> 2) if format == Q6_K else (*codes, step)


def scale_numbers(format: Format, step: jax.Array) -> pl.Slice:
    """The numbers of a step's scales, counted from the start of the widest word that holds any."""
    if format == Q6_K:
        return pl.ds((step & 3) * 8, 8)
    return pl.ds((step & 1) * 4 if format in (Q4_K, Q5_K) else 0, 4)


def scales(
    format: Format, planes: Sequence[jax.Array], numbers: jax.Array, spread: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, jax.Array | None]:
    """The f16 scales with these `numbers`, and the minimums to subtract if the format has them.

    `spread` gives each number the word of a plane that holds its field.
    """

    def fields(words: jax.Array, bits: int) -> jax.Array:
        return spread(words) >> (numbers * bits & 31)

    if format == Q6_K:
        signed = low_half((fields(planes[0], 8) & 255) ^ 0x6480) - np.float16(1024 + 128)
        return signed * low_half(planes[1] >> (numbers & 16)), None
    if format not in (Q4_K, Q5_K):
        return low_half(fields(planes[0], 16)), None
    packed, factors = fields(planes[0], 8), planes[2]
    minimums = fields(planes[1], 4) & 15 | (packed >> 2) & 48
    return _small_integers(packed & 63) * low_half(factors), _small_integers(minimums) * low_half(factors >> 16)
