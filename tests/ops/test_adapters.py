"""`linear` with an adapter for each token."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer import ops
from jaxinfer.backends import first_use
from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.backends.gradients import product as packed
from jaxinfer.formulas import Adapted, Gate, LowRank
from jaxinfer.ops.linear import linear
from jaxinfer.quant.array import Norm, StackedWeight
from jaxinfer.quant.formats import Q4_0, Q6_K, Q8_0
from tests.ops.backends import slow
from tests.ops.test_matmul import activations, random_rows

ROWS, COLUMNS, RANK = 531, 1056, 16  # both end inside a kernel's block
CHOSEN = np.int32([1, 1, 1, 1, -1, 0, 2, 2, -1, -1, 0, 0, 1, 2, 0, 0, 0, 0, 0])


def two_layers(backend, format, rows, columns):
    """A weight whose layer 1 is in its second bank, and that layer's values."""
    raw, values = random_rows(format, rows + 2, columns)
    banks = (ops.pack(data, format.name, backend=backend).banks[0] for data in (raw[:-2], raw[2:]))
    return StackedWeight(tuple(banks), ((0, -1), (-1, 0))), values[2:]


def term(seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return LowRank(*(jnp.asarray(rng.normal(0, 0.1, (3, 2, RANK, size)), dtype) for size in (COLUMNS, ROWS)))


@partial(jax.jit, static_argnums=(0, 1))
def run(backend, gate, x, weights, norm, terms, chosen):
    """With the adapters, and without."""
    call = partial(linear, x, weights, 1, len(x), choose_backend(backend), norm=norm, gated=gate)
    return call(adapted=Adapted(terms, chosen)), call()


def test_each_token_adds_its_own_adapter(backend):
    weights = (two_layers(backend, Q4_0, ROWS, COLUMNS)[0],) * 3
    x, gains = activations(len(CHOSEN), COLUMNS), 1 + activations(2, COLUMNS, 1) / 64
    terms = term(0), None, term(1, jnp.bfloat16 if backend in ("cpu", "xla") else np.float32)
    adapted, plain = jax.tree.map(np.asarray, run(backend, Gate.NONE, x, weights, Norm(gains, 1e-5), terms, CHOSEN))
    normed = x / np.sqrt(np.mean(np.float64(x) ** 2, -1, keepdims=True) + 1e-5) * gains[1]
    for got, base, own in zip(adapted, plain, terms, strict=True):
        np.testing.assert_array_equal(got[CHOSEN < 0], base[CHOSEN < 0])
        a, b = (np.asarray(factor, np.float64)[CHOSEN, 1] for factor in own or term(0))
        update = np.einsum("tr,trn->tn", np.einsum("tk,trk->tr", normed, a), b) * (CHOSEN >= 0)[:, None] * bool(own)
        np.testing.assert_allclose(got, base + update, atol=1e-5 * np.abs(update).max(), rtol=1e-6)


@pytest.mark.parametrize("gate", [Gate.SILU, pytest.param(Gate.GELU, marks=slow)], ids=["silu", "gelu"])
def test_a_gated_token_has_the_bits_that_it_has_alone(backend, gate):
    weight = ops.pack(random_rows(Q8_0, ROWS, COLUMNS)[0], "Q8_0", backend=backend)
    weights = (weight.replace(indices=((0, 0),)),) * 2
    x, terms = activations(len(CHOSEN), COLUMNS) / 16, (term(0), term(1))
    (together,), (base,) = jax.tree.map(np.asarray, run(backend, gate, x, weights, None, terms, CHOSEN))
    np.testing.assert_array_equal(together[CHOSEN < 0], base[CHOSEN < 0])
    assert (together != base).any(-1)[CHOSEN >= 0].all()
    for token in 1, 5, 13:
        only_own = jax.tree.map(lambda bank, token=token: np.asarray(bank)[CHOSEN[token], None], terms)
        (alone,), _ = run(backend, gate, x[token, None], weights, None, only_own, np.int32([0]))
        np.testing.assert_array_equal(alone[0], together[token])
    kernels = choose_backend(backend).kernels

    @jax.jit
    def apart(x, weights):
        """What a gradient runs."""
        products = linear(x, weights, 1, len(x), choose_backend(backend), adapted=Adapted(terms, CHOSEN))
        return kernels.gate(gate, *products, jnp.int32(len(x)))

    np.testing.assert_array_equal(apart(x, weights), together)


@pytest.mark.parametrize("name", ["gate", "add_low_rank"])
def test_the_adapters_kernels_pass_their_check_on_first_use(backend, name):
    if backend not in ("gpu", "interpret"):
        pytest.skip("only the Triton lowering has these kernels")
    outcome = first_use.check_float_op(choose_backend(backend).kernels, name)
    assert outcome.passed and outcome.same_bits


@pytest.mark.parametrize("layout", ["xla", pytest.param("interpret", marks=slow)])
@pytest.mark.parametrize(("block", "rows"), [(0, 300), (2, 96)])
def test_a_gradient_expands_a_weight_piece_by_piece(layout, block, rows, monkeypatch):
    monkeypatch.setattr(packed, "EXPANDED_VALUES", 40 * 256)
    weight, values = two_layers(layout, Q6_K, 300, 256)
    own, slopes = values[block * rows :][:rows], activations(3, rows)
    gradient = jax.grad(lambda x: (packed.product(x, weight, 1, block, rows) * slopes).sum())
    got = jax.jit(gradient)(activations(3, 256))
    np.testing.assert_allclose(got, slopes @ np.float64(own), atol=1e-5 * np.abs(got).max())
