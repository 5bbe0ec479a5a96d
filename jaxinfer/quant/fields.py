"""Small integers packed into bytes: the one rule that weight tiles and cache pages share.

Codes are packed along the axis that a dot product sums over, and each 32-bit word belongs to one output. Field f of
byte j of word w holds code `4 * (w * fields + f) + j`, where a byte has `fields = 8 // bits` fields, lowest first. A
shift and a mask then leave four consecutive codes in a word, which is what integer dot instructions take.
"""

import jax
import jax.numpy as jnp
import numpy as np


def _shifts(bits: int) -> np.ndarray:
    """Where each of a word's codes starts, as [codes per word, 1]."""
    return np.array([[8 * byte + bits * field] for field in range(8 // bits) for byte in range(4)], np.int32)


def unpack_words(words: jax.Array, bits: int) -> jax.Array:
    """int32 [..., W, N] to unsigned codes, int32 [..., W * 32 / bits, N]."""
    codes = (words[..., None, :] >> _shifts(bits)) & ((1 << bits) - 1)
    return codes.reshape(*words.shape[:-2], -1, words.shape[-1])


def pack_words(codes: jax.Array, bits: int) -> jax.Array:
    """The inverse of `unpack_words`."""
    grouped = codes.astype(jnp.int32).reshape(*codes.shape[:-2], -1, 32 // bits, codes.shape[-1])
    return (grouped << _shifts(bits)).sum(-2, dtype=jnp.int32)
