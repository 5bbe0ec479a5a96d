"""The CPU matmul changes its method with the number of tokens, and must not change a bit."""

from functools import partial

import gguf
import jax
import numpy as np
import pytest

from jaxinfer import ops
from jaxinfer.cpu.tuning import tuned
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


@needs_kernels
@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "F16"])
def test_no_tuning_changes_a_bit(name):
    """There are enough tiles that each stream takes several, and a few are left over."""
    raw, values = random_rows(FORMATS[name], 16 * 75 - 3, 512)
    weight, x = ops.pack(raw, name, backend="cpu"), activations(15, 512)
    together = np.asarray(ops.matmul(x, weight, backend="cpu"))
    assert_product(together, x, values, "cpu", FORMATS[name])
    for streams, distance in (1, 0), (2, 2048), (4, 1 << 20):
        with tuned(streams, distance):
            for tokens in 3, 15:
                np.testing.assert_array_equal(ops.matmul(x[:tokens], weight, backend="cpu"), together[:tokens])


@needs_kernels
def test_a_tuning_is_checked_and_put_back():
    with tuned(1, 100) as usual, tuned(4, 200) as outer:
        assert (outer.streams, outer.distance) == (1, 100)
    with pytest.raises(ValueError, match="1, 2 or 4"), tuned(3, 0):
        pass
    with tuned(1, 0) as after:
        assert bytes(after) == bytes(usual)
