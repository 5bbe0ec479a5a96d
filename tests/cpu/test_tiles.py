"""The CPU matmul changes its method with the number of tokens, and must not change a bit."""

from functools import partial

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
