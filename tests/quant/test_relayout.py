"""The change of layout on the device, against packing the file's rows for each back end."""

import jax
import numpy as np
import pytest

from jaxinfer import ops
from jaxinfer.quant.formats import FORMATS, Q8_0
from jaxinfer.quant.relayout import relaid
from tests.ops.backends import needs_kernels

pytestmark = [needs_kernels, pytest.mark.filterwarnings("ignore:Some .* weights may", "ignore:invalid value")]


def packed(format, rows, columns, backend, seed=0):
    """Any bytes at all, so some factors and floats are NaN."""
    raw = np.random.default_rng(seed).integers(0, 256, (rows, format.row_bytes(columns)), np.uint8)
    return ops.pack(raw, format.name, backend=backend).banks[0]


def assert_same_bytes(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for mine, theirs in zip(got.planes, want.planes, strict=True):
        assert mine.dtype == theirs.dtype
        np.testing.assert_array_equal(np.asarray(mine).view(np.uint8), np.asarray(theirs).view(np.uint8))


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_relaying_gives_the_bytes_of_repacking(format):
    shape = 150, 3 * max(format.block_values, 96)  # both sides end inside a tile
    assert_same_bytes(jax.jit(relaid)(packed(format, *shape, "cpu")), packed(format, *shape, "interpret"))


def test_every_matrix_of_a_bank_is_relaid_when_the_passes_overlap():
    def bank(backend):
        matrices = [packed(Q8_0, 7 * 128 - 20, 64, backend, seed) for seed in range(5)]
        return jax.tree.map(lambda *planes: np.concatenate(planes), *matrices)

    assert_same_bytes(jax.jit(relaid)(bank("cpu")), bank("interpret"))


def test_another_layout_is_refused():
    with pytest.raises(ValueError, match="not 'gguf'"):
        relaid(packed(Q8_0, 16, 32, "xla"))
