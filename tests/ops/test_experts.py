from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer import ops
from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.formulas import ExpertWeights, Gate, Routing
from jaxinfer.quant.array import StackedWeight
from jaxinfer.quant.formats import F16, IQ4_XS, MXFP4, Q4_K, Q5_0, Q6_K, Q8_0
from tests.ops.backends import matmul_inputs, weight_precision
from tests.ops.test_gates import gelu
from tests.ops.test_matmul import activations, random_rows

EXPERTS, USED = 5, 3
# The formats of gate and up and of down, the two widths, and the gate. Widths of 96 and 160 end inside a GPU's tile.
CASES = {
    "Q4_K": (Q4_K, Q6_K, 256, 256, Gate.SILU),
    "IQ4_XS": (IQ4_XS, Q5_0, 256, 96, Gate.GELU),
    "MXFP4": (MXFP4, MXFP4, 160, 96, Gate.CLAMPED),
    "F16": (F16, Q8_0, 64, 32, Gate.SILU),
}


def stacked(backend, format, rows, columns, seed, biased):
    """Layer 1 of a weight whose layer 0 is in another bank, and its values and bias by expert."""
    raw, values = random_rows(format, EXPERTS * rows + 2, columns, seed)
    other = ops.pack(random_rows(Q8_0, EXPERTS * rows, columns)[0], "Q8_0", backend=backend)
    bias = activations(2, EXPERTS * rows, seed) * biased
    banks = *other.banks, *ops.pack(raw[2:], format.name, backend=backend).banks
    weight = StackedWeight(banks, ((0, -1), (-1, 0)), jnp.asarray(bias) if biased else None)
    return weight, (format, values[2:].reshape(EXPERTS, rows, columns), bias[1].reshape(EXPERTS, rows))


def mixture(backend, case):
    first, last, width, ffn_width, gate = CASES[case]
    shapes = (first, ffn_width, width), (first, ffn_width, width), (last, width, ffn_width)
    packed, plain = zip(*(stacked(backend, *s, i, gate == Gate.CLAMPED) for i, s in enumerate(shapes)), strict=True)
    return ExpertWeights(*packed), plain, gate


def uneven_routing(tokens, seed=0):
    """Expert 0 is nearly everyone's, and expert 4 nobody's."""
    rng = np.random.default_rng(seed)
    chosen = [rng.choice(EXPERTS, USED, replace=False, p=[0.8, 0.1, 0.07, 0.03, 0]) for _ in range(tokens)]
    return Routing(np.int32(chosen), np.float32(rng.dirichlet(np.ones(USED), tokens)))


def by_numpy(x, routing, plain, gate, backend=None):
    """In float64, or with the back end's rounding of the inputs and noise as large as its rounding of the weights."""
    rng = np.random.default_rng(0)

    def product(inputs, which, expert):
        format, values, bias = plain[which]
        matrix = values[expert].astype(np.float64)
        if backend:
            inputs = matmul_inputs(backend, format, inputs)
            matrix *= 1 + (2.0**-21 + weight_precision(backend, format)) * rng.standard_normal(matrix.shape)
        return inputs @ matrix.T + bias[expert]

    total = np.zeros(x.shape)
    for expert in range(EXPERTS):
        g, u = product(x, 0, expert), product(x, 1, expert)
        if gate == Gate.CLAMPED:
            g, u = np.minimum(g, 7), u.clip(-7, 7)
            hidden = g * (1 + np.tanh(1.702 * g / 2)) / 2 * (u + 1)
        else:
            hidden = u * (gelu(g) if gate == Gate.GELU else g * (1 + np.tanh(g / 2)) / 2)
        total += product(hidden, 2, expert) * (routing.shares * (routing.chosen == expert)).sum(1, keepdims=True)
    return total


def runner(backend, gate, threads=None):
    kernels = choose_backend(backend, threads if backend == "cpu" else None).kernels
    return jax.jit(lambda x, routing, weights, count: kernels.experts(x, routing, weights, jnp.int32(1), count, gate))


@pytest.mark.parametrize("case", CASES)
def test_experts_are_accurate_and_independent_of_the_batch(backend, case):
    weights, plain, gate = mixture(backend, case)
    x, routing = activations(150, weights.width) * (8 if gate == Gate.CLAMPED else 1), uneven_routing(150)
    run = runner(backend, gate)
    together = np.asarray(run(x, routing, weights, 150))
    exact = by_numpy(x, routing, plain, gate)
    allowed = np.linalg.norm(by_numpy(x, routing, plain, gate, backend) - exact)
    assert np.linalg.norm(together - exact) < 2 * allowed
    for part in slice(140, 141), slice(3, 20):
        some = Routing(routing.chosen[part], routing.shares[part])
        np.testing.assert_array_equal(run(x[part], some, weights, len(x[part])), together[part])


def test_padding_threads_and_bad_neighbours_change_no_experts_result(backend):
    weights, _, gate = mixture(backend, "Q4_K")
    x, routing, run = activations(14, weights.width), uneven_routing(14), runner(backend, gate, 1)
    whole = np.asarray(run(x, routing, weights, 14))
    for count in 0, 1, 9:
        is_live = np.arange(14)[:, None] < count
        wild = Routing(np.where(is_live, routing.chosen, 1 << 30), np.where(is_live, routing.shares, np.nan))
        np.testing.assert_array_equal(run(np.where(is_live, x, np.nan), wild, weights, count)[:count], whole[:count])
    x[5, 40] = np.nan
    poisoned = np.asarray((runner(backend, gate, 7) if backend == "cpu" else run)(x, routing, weights, 14))
    assert np.isnan(poisoned[5]).all()
    np.testing.assert_array_equal(np.delete(poisoned, 5, 0), np.delete(whole, 5, 0))


def test_a_choice_that_is_no_experts_adds_nothing(backend):
    weights, _, gate = mixture(backend, "F16")
    x, (chosen, shares), run = activations(6, weights.width), uneven_routing(6), runner(backend, gate)
    is_absent = (np.arange(6)[:, None] >> np.arange(USED) & 1 > 0) | (np.arange(6)[:, None] == 0)
    absent = Routing(np.where(is_absent, [-1, EXPERTS, -70], chosen), shares)
    np.testing.assert_array_equal(run(x, absent, weights, 6), run(x, Routing(chosen, shares * ~is_absent), weights, 6))


@pytest.mark.parametrize(("experts", "used"), [(6, 2), (256, 8), (3, 3)])
def test_the_router_takes_the_largest_logits_and_the_lower_number_in_a_tie(backend, experts, used):
    logits = np.round(activations(40, experts) * 4) / 2  # full of ties
    logits[0], logits[1, 1], logits[2, 0], logits[3] = 0, np.nan, np.inf, logits[3] * 1e4
    route = jax.jit(partial(choose_backend(backend).kernels.route), static_argnums=1)
    chosen, shares = map(np.asarray, route(logits, used, jnp.int32(40)))
    assert np.isnan(shares[1:3]).all() and (chosen >= 0).all() and (chosen < experts).all()
    sound = np.isfinite(logits).all(1)
    expected = np.argsort(-logits[sound], 1, kind="stable")[:, :used]
    np.testing.assert_array_equal(chosen[sound], expected)
    largest = np.take_along_axis(logits[sound], expected, 1).astype(np.float64)
    powers = np.exp(largest - largest[:, :1])
    np.testing.assert_allclose(shares[sound], powers / powers.sum(1, keepdims=True), rtol=2e-6, atol=1e-30)
    np.testing.assert_array_equal(route(logits[30:31], used, jnp.int32(1)).shares, shares[30:31])
