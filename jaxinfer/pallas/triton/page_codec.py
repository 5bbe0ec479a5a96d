"""`cache.codec` for one tile inside a kernel: the same results from the few operations that lowerings have."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.cache.codec import CLIP_RATIOS, covering_step, unbiasing_stretch
from jaxinfer.pallas.triton.calls import iota
from jaxinfer.pallas.unpack import join, low_half, to_f16


def _unzip(x: jax.Array) -> list[jax.Array]:
    """The even and the odd columns of x [R, n]."""
    return [part.reshape(len(x), -1) for part in jnp.split(x.reshape(len(x), -1, 2), 2, -1)]


def split_words(words: jax.Array) -> jax.Array:
    """int32 [R, n] as f16 [R, 2n]."""
    return join(low_half(words), low_half(words >> 16)).reshape(len(words), -1)


def join_words(halves: jax.Array) -> jax.Array:
    """f16 [R, 2n] as int32 [R, n]."""
    low, high = _unzip(lax.bitcast_convert_type(halves, jnp.int16).astype(jnp.int32))
    return low & 0xFFFF | high << 16


def hadamard(x: jax.Array, dim: int, scale: float = 1.0) -> jax.Array:
    """Rotates and scales the rows of float32 x [R, padded D], whose heads have `dim` channels."""
    size, shape = dim & -dim, x.shape
    for level in range(size.bit_length() - 1):
        x = x.reshape(-1, 2, 1 << level)
        # A pair's sum as integers, less one's own bits, is the other's bits. Triton makes one shuffle of that.
        bits = lax.bitcast_convert_type(x, jnp.int32)
        others = lax.bitcast_convert_type(bits.sum(1, keepdims=True) - bits, jnp.float32)
        x = jnp.where(iota(x.shape, 1) == 0, others + x, others - x)
    return x.reshape(shape) * (scale * size**-0.5)


def hadamard_signs(rows: jax.Array, columns: jax.Array, dim: int) -> jax.Array:
    """These entries of the same rotation's matrix, unscaled and as f16, for rows that are f16 already."""
    size = dim & -dim
    signs = 1 - 2 * (lax.population_count(rows & columns & size - 1) & 1)
    return jnp.where((rows ^ columns) < size, signs, 0).astype(jnp.float16)


def quantize_rows(x: jax.Array, counted: jax.Array, bits: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Words [R * bits / 32, n], and an f16 scale and center [R, 1] fitted to each row's `counted` [1, n] entries."""
    top = (1 << bits) - 1

    def total(terms: jax.Array) -> jax.Array:
        return jnp.where(counted, terms, 0.0).sum(1, keepdims=True)

    def levels(scale: jax.Array, center: jax.Array) -> jax.Array:
        steps = (x - center) * jnp.where(scale > 0, 1 / scale, 0.0)
        return jnp.clip(jnp.floor(steps + (top + 1) / 2), 0.0, float(top)) - top / 2

    count = counted.astype(jnp.float32).sum(1, keepdims=True)
    mean = total(x) / count
    low = jnp.where(counted, x, jnp.inf).min(1, keepdims=True)
    high = jnp.where(counted, x, -jnp.inf).max(1, keepdims=True)

    def try_ratio(index: jax.Array, best: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        ratio = sum((index == i).astype(jnp.float32) * value for i, value in enumerate(CLIP_RATIOS[bits]))
        proposed = levels(ratio * (high - low) / top, mean + ratio * ((high + low) / 2 - mean))
        level_mean, covariance = total(proposed) / count, total(proposed * (x - mean))
        slope = covariance / jnp.maximum(total((proposed - level_mean) ** 2), 1e-6)
        fit = slope * covariance, slope, mean - slope * level_mean
        return tuple(jnp.where((index == 0) | (fit[0] > best[0]), new, old) for new, old in zip(fit, best, strict=True))

    explained, slope, middle = lax.fori_loop(0, len(CLIP_RATIOS[bits]), try_ratio, (mean, mean, mean))
    center = to_f16(middle)
    step = covering_step(slope, center - middle, top)
    codes = (levels(step, center.astype(jnp.float32)) + top / 2).astype(jnp.int32)
    scale = to_f16(step * unbiasing_stretch(total((x - mean) ** 2), explained))
    grouped = codes.reshape(-1, 32 // bits, x.shape[1])
    place = lax.broadcasted_iota(jnp.int32, grouped.shape, 1)
    return (grouped << 8 * (place & 3) + bits * (place >> 2)).sum(1), scale, center
