"""What is particular to weights on a GPU: their size in its layout, and the range of the f16 that they unpack to."""

import warnings
from functools import partial

import gguf
import jax
import numpy as np
import pytest

from jaxinfer import errors, ops
from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.quant.array import abstract_array
from jaxinfer.quant.formats import FORMATS, IQ2_XXS, IQ3_XXS, IQ4_XS, MXFP4, Q2_K
from jaxinfer.quant.gpu_layout import grid_table
from tests.ops.test_matmul import FACTOR_BYTES, activations, assert_product, random_rows

every_quantized = pytest.mark.parametrize(
    "format", [format for format in FORMATS.values() if format.quantized], ids=str
)
MOST_GROWTH = dict.fromkeys(["Q3_K", "IQ4_XS", "MXFP4"], 1.1)  # over the file's bytes; other types have none
MOST_GROWTH |= dict.fromkeys(["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"], 1.35)


def scaled_rows(format, raw, exponent):
    """The rows times about 2 ** exponent, and their values."""
    blocks = raw.reshape(len(raw), -1, format.block_bytes).copy()
    if format == MXFP4:
        blocks[..., 0] = blocks[..., 0].astype(int) + exponent
    else:
        factors = blocks[..., FACTOR_BYTES.get(format.name, slice(0, 2))].view(np.float16)
        factors[...] = np.ldexp(factors, exponent)
    raw = blocks.reshape(raw.shape)
    return raw, gguf.quants.dequantize(raw, gguf.GGMLQuantizationType(format.ggml_type))


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_weights_are_held_at_about_the_size_of_the_file(format):
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.name]]
    held = sum(plane.size * plane.dtype.itemsize for plane in abstract_array(format, "gpu", 1, 1024, 4096).planes)
    assert 1 <= held / (1024 * 4096 // values * size) <= MOST_GROWTH.get(format.name, 1)


@pytest.mark.parametrize("format", [format for format in FORMATS.values() if format.grid], ids=str)
def test_every_index_that_a_file_can_hold_is_in_the_grid(format):
    assert len(grid_table(format)) == {"IQ2_XS": 512, "IQ2_S": 1024}.get(format.name, 256) == 2 ** sum(format.code_bits)


@every_quantized
def test_weights_that_could_overflow_a_sum_are_announced_and_smaller_ones_are_not(format, monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    raw, values = random_rows(format, 8, 512)
    exponent = int(np.ceil(np.log2(128 / np.abs(values).max())))  # the least that takes a weight to 128
    with warnings.catch_warnings(action="error"):
        ops.pack(scaled_rows(format, raw, exponent - 2)[0], format.name, backend="interpret")
    with pytest.warns(errors.JaxinferWarning, match=f"{format.name} weights may reach 128.*backend='mosaic'"):
        ops.pack(scaled_rows(format, raw, exponent)[0], format.name, backend="interpret")
    with pytest.warns(errors.JaxinferWarning, match=f"{format.name} weights may pass f16's range.*backend='xla'"):
        ops.pack(scaled_rows(format, raw, exponent + 9)[0], format.name, backend="interpret")


@pytest.mark.filterwarnings("ignore:Some MXFP4 weights may pass")
def test_mxfp4_is_dequantized_exactly_far_beyond_the_range_of_f16():
    raw = random_rows(MXFP4, 250, 32)[0].copy()
    raw[:, 0] = np.arange(2, 252)  # every exponent whose weights are normal float32 numbers
    got = jax.jit(ops.dequantize)(ops.pack(raw, "MXFP4", backend="interpret"))
    np.testing.assert_array_equal(got, gguf.quants.dequantize(raw, gguf.GGMLQuantizationType.MXFP4))


@pytest.mark.parametrize("format", [MXFP4, Q2_K, IQ4_XS, IQ3_XXS, IQ2_XXS], ids=str)
def test_factors_below_the_normal_range_of_f16_keep_their_precision(backend, format):
    if choose_backend(backend).kernels.layout != "gpu":
        pytest.skip("this back end does not unpack to f16")
    raw, values = scaled_rows(format, random_rows(format, 40, 256)[0], -16 if format == MXFP4 else -10)
    x = activations(3, 256)
    got = jax.jit(partial(ops.matmul, backend=backend))(x, ops.pack(raw, format.name, backend=backend))
    assert_product(np.asarray(got), x, values, backend, format)
