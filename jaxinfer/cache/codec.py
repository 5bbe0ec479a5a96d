"""Quantizing one page of the cache, in plain JAX. `pool.PagePool` describes the result."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.config import PAGE_TOKENS, SINK_TOKENS, CacheFormat
from jaxinfer.quant.fields import pack_words, unpack_words

F16_MAX = 65504.0
# The shares of a full range that are tried. Fewer bits gain more from clipping; eight gain nothing.
CLIP_RATIOS = {8: (1.0,), 4: (1.0, 0.97, 0.94, 0.91, 0.88, 0.85), 2: (0.85, 0.76, 0.68, 0.6, 0.52, 0.44)}


class PackedPage(NamedTuple):
    keys: jax.Array  # int32 [..., D * bits / 32, 64]
    values: jax.Array  # int32 [..., 64 * bits / 32, D]
    key_ranges: jax.Array  # f16 [..., 2, D]
    value_ranges: jax.Array  # f16 [..., 2, 64]


def to_f16(x: jax.Array) -> jax.Array:
    """Saturates, so that one huge entry does not turn a whole softmax into NaN."""
    return jnp.clip(x, -F16_MAX, F16_MAX).astype(jnp.float16)


def hadamard(x: jax.Array) -> jax.Array:
    """Rotates the last axis in blocks of the largest power of two that divides it. The rotation is its own inverse."""
    size = x.shape[-1] & -x.shape[-1]
    for level in range(size.bit_length() - 1):
        pairs = x.reshape(*x.shape[:-1], -1, 2, 1 << level)
        first, second = pairs[..., 0, :], pairs[..., 1, :]
        x = jnp.stack([first + second, first - second], -2).reshape(x.shape)
    return x * np.float32(size**-0.5)


def hadamard_matrix(dim: int) -> np.ndarray:
    """The same rotation as float32 [dim, dim], for a device that multiplies faster than it shuffles."""
    size, (rows, columns) = dim & -dim, np.indices((dim, dim))
    signs = (-1.0) ** np.bitwise_count(rows & columns & size - 1)
    return (signs * ((rows ^ columns) < size) * size**-0.5).astype(np.float32)


def covering_step(slope: jax.Array, center_error: jax.Array, top: int) -> jax.Array:
    """A large center rounds coarsely in f16. This step still covers the range that was fitted."""
    return slope + jnp.abs(center_error) * (2 / top)


def unbiasing_stretch(spread: jax.Array, explained: jax.Array) -> jax.Array:
    """What undoes the shrinking of a least-squares fit. Over many tokens noise averages out, and shrinking does not."""
    return jnp.clip(spread / jnp.maximum(explained, 1e-30), 1.0, 1.5)


def _quantize_rows(x: jax.Array, counted: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    """Codes [..., R, n] and a range [..., 2, R] per row of x, fitted to the entries where `counted` [n] is true."""
    top = (1 << bits) - 1

    def total(terms: jax.Array) -> jax.Array:
        return jnp.where(counted, terms, 0).sum(-1, keepdims=True)

    def levels(scale: jax.Array | np.ndarray, center: jax.Array) -> jax.Array:
        steps = (x - center) / jnp.where(scale > 0, scale, jnp.inf)
        return jnp.clip(jnp.round(steps + top / 2), 0, top) - top / 2

    count = counted.sum()
    mean = total(x) / count
    low = jnp.where(counted, x, jnp.inf).min(-1, keepdims=True)
    high = jnp.where(counted, x, -jnp.inf).max(-1, keepdims=True)
    # Each clipped range proposes codes, and a least-squares line through them gives the range that is kept.
    ratios = np.array(CLIP_RATIOS[bits], np.float32).reshape(-1, *[1] * x.ndim)
    proposed = levels(ratios * (high - low) / top, mean + ratios * ((high + low) / 2 - mean))
    level_mean = total(proposed) / count
    covariance = total(proposed * (x - mean))
    slopes = covariance / jnp.maximum(total((proposed - level_mean) ** 2), 1e-6)
    best = jnp.argmax(slopes * covariance, 0, keepdims=True)
    fits = slopes, mean - slopes * level_mean, slopes * covariance
    slope, middle, explained = (jnp.take_along_axis(fit, best, 0)[0] for fit in fits)
    center = to_f16(middle)
    step = covering_step(slope, center - middle, top)
    codes = levels(step, center.astype(jnp.float32)) + top / 2
    scale = to_f16(step * unbiasing_stretch(total((x - mean) ** 2), explained))
    return codes, jnp.concatenate([scale, center], -1).swapaxes(-1, -2)


def pack_page(
    keys: jax.Array,
    values: jax.Array,
    is_first: jax.Array,
    format: CacheFormat,
    rotate: Callable[[jax.Array], jax.Array] = hadamard,
) -> PackedPage:
    """Packs f16 keys [..., D, 64] and values [..., 64, D]. A first page's sink tokens stay out of the key ranges."""
    rotated_keys = rotate(keys.astype(jnp.float32).swapaxes(-1, -2)).swapaxes(-1, -2)
    counted = ~is_first | (jnp.arange(PAGE_TOKENS) >= SINK_TOKENS)
    key_codes, key_ranges = _quantize_rows(rotated_keys, counted, format.key_bits)
    every_channel = jnp.ones(values.shape[-1], bool)
    value_codes, value_ranges = _quantize_rows(rotate(values.astype(jnp.float32)), every_channel, format.value_bits)
    return PackedPage(
        pack_words(key_codes, format.key_bits), pack_words(value_codes, format.value_bits), key_ranges, value_ranges
    )


def unpack_page(page: PackedPage, format: CacheFormat) -> tuple[jax.Array, jax.Array]:
    """Float32 keys [..., D, 64] and values [..., 64, D], still rotated."""

    def rows(words: jax.Array, ranges: jax.Array, bits: int) -> jax.Array:
        scale, center = jnp.split(ranges.astype(jnp.float32).swapaxes(-1, -2), 2, -1)
        return center + scale * (unpack_words(words, bits) - ((1 << bits) - 1) / 2)

    return rows(page.keys, page.key_ranges, format.key_bits), rows(page.values, page.value_ranges, format.value_bits)


def pack_sinks(keys: jax.Array, values: jax.Array) -> jax.Array:
    """The sink tokens of a first page's f16 keys [H, D, 64] and values [H, 64, D], as int32 [H, D / 16, 64]."""
    rows = jnp.stack([keys[..., :SINK_TOKENS].swapaxes(-1, -2), values[:, :SINK_TOKENS]], 1)
    return lax.bitcast_convert_type(rows.reshape(len(keys), -1, PAGE_TOKENS, 2), jnp.int32)


def unpack_sinks(words: jax.Array, head_dim: int) -> tuple[jax.Array, jax.Array]:
    """A sink page's key words [H, W, 64] to f16 keys [H, D, 4] and values [H, 4, D]."""
    halves = lax.bitcast_convert_type(words[:, : head_dim // 16], jnp.float16)
    rows = halves.reshape(len(words), 2, SINK_TOKENS, head_dim)
    return rows[:, 0].swapaxes(-1, -2), rows[:, 1]
