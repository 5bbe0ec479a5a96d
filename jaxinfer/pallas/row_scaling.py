"""What happens to a row of activations before a GPU matmul, in plain `jnp` that both lowerings share."""

import jax
import jax.numpy as jnp
from jax import lax

_PEAK_EXPONENT = 14  # a row's largest value is scaled to between 2**14 and 2**15, just inside f16's range


def normed(values: jax.Array, weight: jax.Array, length: int, eps: float) -> jax.Array:
    """`values` is one whole row of `length` entries and any number of zeros, in any shape."""
    return values * lax.rsqrt((values * values).reshape(-1).sum() * (1 / length) + eps) * weight


def excess_exponent(values: jax.Array) -> jax.Array:
    """The power of two by which to divide a row, so that it keeps its precision in f16 whatever its size."""
    magnitudes = lax.bitcast_convert_type(values, jnp.int32) & 0x7FFFFFFF
    return jnp.maximum((magnitudes.reshape(-1).max() >> 23) - 127 - _PEAK_EXPONENT, -100)
