"""The formats' descriptions, against the `gguf` package."""

import gguf
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.quant.array import abstract_array
from jaxinfer.quant.block_packing import join_blocks
from jaxinfer.quant.blocks import block_values, grid_words, split_blocks
from jaxinfer.quant.formats import FORMATS, MXFP4
from jaxinfer.quant.plain_blocks import plain_rows

QUANTIZED = [format for format in FORMATS.values() if format.quantized]
every_format = pytest.mark.parametrize("format", QUANTIZED, ids=str)


def random_blocks(format):
    return np.random.default_rng(0).integers(0, 256, (2000, format.block_bytes), np.uint8)


@every_format
def test_any_bytes_mean_what_they_do_in_gguf(format):
    """The factors are random too, so some are subnormal, infinite or NaN."""
    kind, blocks = gguf.GGMLQuantizationType[format.name], random_blocks(format)
    assert (format.ggml_type, format.block_values, format.block_bytes) == (kind, *gguf.GGML_QUANT_SIZES[kind])
    if format == MXFP4:
        blocks[:, 0] = np.maximum(blocks[:, 0], 2)  # XLA flushes float32's subnormals
    with np.errstate(all="ignore"):
        want = gguf.quants.dequantize(blocks, kind)
    parts = split_blocks(format, plain_rows(format, blocks))
    got = block_values(format, type(parts)(*(part if part is None else jnp.asarray(part) for part in parts)))
    np.testing.assert_array_equal(got, want)


def test_every_mxfp4_exponent_is_kept():
    blocks = np.zeros((256, MXFP4.block_bytes), np.uint8)
    blocks[:, 0] = np.arange(256)
    factors = split_blocks(MXFP4, plain_rows(MXFP4, blocks)).factors.copy().view(jnp.bfloat16)
    np.testing.assert_array_equal(factors[:, 0].astype(np.float64), 2.0 ** (np.arange(256) - 128))


@every_format
def test_joining_undoes_splitting(format):
    blocks = plain_rows(format, random_blocks(format))
    np.testing.assert_array_equal(join_blocks(format, split_blocks(format, blocks)), blocks)


@every_format
def test_no_code_can_point_outside_a_table(format):
    codes = 2 ** sum(format.code_bits)
    if format.grid:
        assert len(grid_words(format)) == codes and not (grid_words(format) & 0x88888888).any()
    assert len(format.codebook) in (0, 16 if format.grid else codes)


@every_format
@pytest.mark.parametrize("layout", ["gguf", "cpu"])
def test_a_matrix_stays_near_its_size_in_the_file(format, layout):
    (plane,) = abstract_array(format, layout, 1, 1024, 4096).planes
    limit = 1.35 if format.name.startswith(("IQ2", "IQ3")) else 1.1
    assert plane.size * plane.dtype.itemsize <= limit * 1024 * format.row_bytes(4096)
