"""The gates and the soft cap, against float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.backends.dispatch import choose_backend


def gelu(x):
    x = x.astype(np.float64)
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


# How to call each op, and its formula.
OPS = {
    "sigmoid_gate": (lambda op, x, gate, count: op(x, gate, count), lambda x, gate: x * (1 + np.tanh(gate / 2)) / 2),
    "gelu_gate": (lambda op, x, gate, count: op(x, gate, count), lambda x, gate: x * gelu(gate)),
    "soft_cap": (lambda op, x, gate, count: op(gate, 30.0, count), lambda x, gate: 30 * np.tanh(gate / 30)),
}


@pytest.mark.parametrize("name", OPS)
def test_values_follow_the_formula_in_any_batch(backend, name):
    """A token's values end inside a vector, and the gates go far into both tails."""
    (call, formula), op = OPS[name], getattr(choose_backend(backend).kernels, name)
    run = jax.jit(lambda x, gate, count: call(op, x, gate, jnp.int32(count)))
    x, gate = np.random.default_rng(0).standard_normal((2, 11, 3, 367), np.float32)
    gate *= np.float32([1, 4, 40])[:, None]
    gate[1, 0, :5] = 0, 1e4, -1e4, 1e30, -1e30
    x[9:] = gate[9:] = np.nan
    got = np.asarray(run(x, gate, 9))[:9]
    want = formula(x[:9].astype(np.float64), gate[:9].astype(np.float64))
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, equal_nan=False)
    np.testing.assert_array_equal(run(x[7:8], gate[7:8], 1), got[7:8])
