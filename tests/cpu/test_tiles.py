"""The CPU matmul changes its method with the number of tokens, and must not change a bit."""

from functools import partial

import gguf
import jax
import numpy as np
import pytest

from jaxinfer import ops
from jaxinfer.quant.formats import FORMATS
from tests.ops.backends import needs_kernels
from tests.ops.test_matmul import activations, assert_product, random_rows


@needs_kernels
@pytest.mark.parametrize("format", [format for format in FORMATS.values() if format.block_values == 256], ids=str)
def test_every_method_gives_the_same_bits(format):
    raw, values = random_rows(format, 41, 768)
    weight, x = ops.pack(raw, format.name, backend="cpu"), activations(2 * 128 + 64 + 22, 768)
    x[0], x[129] = 1, -1  # the largest sums
    product = jax.jit(partial(ops.matmul, backend="cpu"))
    together = np.asarray(product(x, weight))
    assert_product(together, x, values, "cpu", format)
    for tokens in 2, 18:
        pieces = [product(piece, weight) for piece in x.reshape(-1, tokens, 768)]
        np.testing.assert_array_equal(np.concatenate(pieces), together)


@needs_kernels
@pytest.mark.parametrize("code", [0x00, 0xFF], ids=["lowest", "highest"])
def test_the_largest_levels_overflow_no_narrow_sum(code):
    """Any number of equal inputs, side by side or spread over the quads that share a sum."""
    block = np.full((1, 136), code, np.uint8)
    block[0, :8] = 0x00, 0x3C, *[0] * 6  # a factor of 1, and scales of -32
    values = gguf.quants.dequantize(block, gguf.GGMLQuantizationType.IQ4_XS)
    spread = np.arange(16).reshape(4, 2, 2).swapaxes(0, 1).ravel()
    x = np.float32([np.isin(np.arange(256), order[:n]) for order in (range(16), spread) for n in range(1, 17)])
    x = np.concatenate([x, -x])
    for tokens in x, x[:4], x[16:20]:
        got = ops.matmul(tokens, ops.pack(block, "IQ4_XS", backend="cpu"), backend="cpu")
        np.testing.assert_allclose(got, tokens @ values.T, rtol=0.5 / 31)  # half a step of the smallest code
