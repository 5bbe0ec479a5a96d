"""The experts' cases beyond the shared op suite, in which a wrong access would go unseen anywhere but here."""

import jax
import numpy as np
import pytest

from jaxinfer.backends import first_use, storage
from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.formulas import ExpertWeights, Gate, Routing
from jaxinfer.quant.formats import BF16, IQ3_XXS, Q4_K, Q5_1
from jaxinfer.quant.gpu_layout import TILE_ROWS
from tests.ops.test_experts import EXPERTS, USED, by_numpy, mixture, runner, uneven_routing
from tests.ops.test_matmul import activations
from tests.ptx.test_kernels import needs_address_space

UNWRITTEN = 0x7FDA7FDA  # the executor refuses to read two of these in a row


@pytest.mark.parametrize(
    ("format", "gate"), [(Q4_K, Gate.SILU), (Q5_1, Gate.GELU), (BF16, Gate.CLAMPED), (IQ3_XXS, Gate.SILU)], ids=str
)
def test_the_check_on_first_use_passes(backend, format, gate):
    """Its sums are split, and its two batches take different tiles."""
    outcome = first_use.check_experts(choose_backend(backend).kernels, format, gate)
    assert outcome.passed and outcome.same_bits


@pytest.mark.usefixtures("triton")
def test_an_unchosen_expert_is_never_read(backend):
    """Expert 1 begins and ends inside the layout's tiles, beside experts that are chosen."""
    weights, _, gate = mixture(backend, "MXFP4")

    def marked(weight):
        rows = weight.rows // EXPERTS
        tiles, places = np.divmod(np.arange(rows, 2 * rows), TILE_ROWS)
        planes = [np.array(plane) for plane in weight.banks[1].planes]
        for plane in planes:
            plane[0, tiles, :, places] = UNWRITTEN
        return weight.replace(banks=(weight.banks[0], weight.banks[1].replace(planes=tuple(planes))))

    x, shares, run = activations(1, weights.width), np.full((1, USED), 1 / USED, np.float32), runner(backend, gate)
    around, unreadable = Routing(np.int32([[0, 2, 4]]), shares), ExpertWeights(*map(marked, weights))
    np.testing.assert_array_equal(run(x, around, unreadable, 1), run(x, around, weights, 1))
    with pytest.raises(Exception, match="unwritten"):
        np.asarray(run(x, Routing(np.int32([[0, 1, 4]]), shares), unreadable, 1))


def test_more_choices_than_the_sort_reads_at_once_and_repeated_ones(backend):
    weights, plain, gate = mixture(backend, "F16")
    x, (_, shares) = activations(700, weights.width), uneven_routing(700)
    routing = Routing(np.random.default_rng(0).integers(-1, EXPERTS + 1, shares.shape, np.int32), shares)
    got, exact = runner(backend, gate)(x, routing, weights, 690), by_numpy(x, routing, plain, gate)
    allowed = np.abs(by_numpy(x, routing, plain, gate, backend) - exact).max()
    np.testing.assert_allclose(got[:690], exact[:690], atol=2 * allowed)


@needs_address_space
@pytest.mark.parametrize("case", ["Q4_K", "MXFP4"])
def test_64_bit_offsets_into_a_bank_of_experts(backend, case):
    """Experts that fill the layout's tiles are addressed in one way, and the others in another."""
    weights, _, gate = mixture(backend, case)
    x, routing, run = activations(2, weights.width), uneven_routing(2), runner(backend, gate)
    other, bank = weights.down.banks
    matrices = 2**32 // max(plane.nbytes for plane in bank.planes) + 2

    def as_last_matrix(plane):
        stacked = storage.host_zeros(jax.ShapeDtypeStruct((matrices, *plane.shape[1:]), plane.dtype))
        stacked[-1] = plane[0]
        return jax.device_put(stacked, may_alias=True)

    down = weights.down.replace(
        banks=(other, jax.tree.map(as_last_matrix, bank)), indices=((0, -1), (-1, matrices - 1))
    )
    np.testing.assert_array_equal(run(x, routing, weights._replace(down=down), 2), run(x, routing, weights, 2))
