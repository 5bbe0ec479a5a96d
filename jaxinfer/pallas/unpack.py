"""Packed words to f16, two values to an instruction, as both GPU lowerings do it.

No integer is converted to a float. A code is OR-ed into the mantissa of an f16 power of two, chosen so that the code
counts in the right unit where it lies, and a subtraction then leaves it exactly.
"""

from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.cache.codec import F16_MAX

PAGE_UNIT = 16  # pages are unpacked in these units, since a rotation can take f16 values beyond f16's range
_MANTISSA_BITS = 10


class Instructions(Protocol):
    """What a lowering does in its own way to int32 words [rows, n]. Other arithmetic on them is plain `jnp`."""

    def interleave(self, *arrays: jax.Array) -> jax.Array:
        """Takes from each of 2**n arrays in turn, along a row."""

    def repeat(self, x: jax.Array, runs: int) -> jax.Array:
        """Repeats a row's words, so that each of a step's `runs` equal runs of columns has its own."""

    def mask_and_merge(self, words: jax.Array, mask: int, others: jax.Array | int) -> jax.Array:
        """`words & mask | others`."""

    def subtract_from_halves(self, words: jax.Array, number: float) -> jax.Array:
        """Subtracts from both f16 numbers in each word."""

    def pick_bytes(self, table: Sequence[int], choices: jax.Array) -> jax.Array:
        """`picked_bytes`, in one instruction."""

    def look_up(self, table: jax.Array, indices: jax.Array) -> jax.Array:
        """Loads entries of an int32 vector in device memory."""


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


def table_words(table: Sequence[int]) -> list[int]:
    """Eight bytes as the two registers of `prmt`."""
    return np.array(table, np.uint8).view("<i4").tolist()


def picked_bytes(table: Sequence[int], choices: jax.Array) -> jax.Array:
    """What `prmt` makes of eight bytes below 128: each of the low four nibbles picks one, or with its top bit 0."""
    first, second = table_words(table)
    places = lax.broadcasted_iota(jnp.int32, (*choices.shape, 4), choices.ndim)
    nibbles = choices[..., None] >> 4 * places
    picked = jnp.where(nibbles & 4, second, first) >> 8 * (nibbles & 3) & 255
    return (jnp.where(nibbles & 8, 0, picked) << 8 * places).sum(-1, dtype=jnp.int32)


def _moved_down(words: jax.Array, bits: int) -> jax.Array:
    return lax.shift_right_logical(words, bits) if bits >= 0 else words << -bits


def _pair_starts(bits: int) -> list[tuple[int, int]]:
    """For each pair of a word's codes, in `pair_order`: the first one's bit in its byte, and that byte's bit."""
    return [(start, byte) for start in range(0, 8, bits) for byte in (0, 8)]


def _pair_mask(bits: int, at: int) -> int:
    """Two codes, at bits `at` and 16 + `at`."""
    return ((1 << bits) - 1) * 0x10001 << at


def level_pairs(
    lowering: Instructions, planes: Sequence[jax.Array], plane_bits: Sequence[int], middle: float, unit: float
) -> jax.Array:
    """`unit * (code - middle)`, as words of two f16 numbers in `pair_order`.

    The planes have the codes' low and any high bits, packed as `fields` describes.
    """
    bits, starts = plane_bits[0], _pair_starts(plane_bits[0])
    lowest = int(middle % 1 > 0)  # a middle between two codes needs one mantissa bit below them
    bytes_in_place = {byte: _moved_down(planes[0], byte - lowest) for byte in (0, 8)}
    pairs = []
    for number, (start, byte) in enumerate(starts):
        at = lowest + start
        base = unit * 2 ** (_MANTISSA_BITS - at)  # the f16 number whose mantissa counts in units at bit `at`
        exponents = int(np.float16(base).view(np.uint16)) * 0x10001
        pair = lowering.mask_and_merge(bytes_in_place[byte], _pair_mask(bits, at), exponents)
        if len(plane_bits) == 2:
            high_starts = _pair_starts(plane_bits[1])[number :: len(starts)]
            high = lowering.interleave(*(_moved_down(planes[1], sum(start) - at - bits) for start in high_starts))
            pair = lowering.mask_and_merge(high, _pair_mask(plane_bits[1], at + bits), pair)
        pairs.append(lowering.subtract_from_halves(pair, base + unit * middle))
    return lowering.interleave(*pairs)


def page_level_pairs(lowering: Instructions, words: jax.Array, bits: int) -> jax.Array:
    """A cache page's codes, counted from the middle of their range, in `PAGE_UNIT`s."""
    return level_pairs(lowering, [words], [bits], ((1 << bits) - 1) / 2, 1 / PAGE_UNIT)
