"""The convolution and the gated delta rule, against float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.errors import InputError
from jaxinfer.ops.recurrent import DeltaWeights, causal_conv, gated_delta
from jaxinfer.quant.array import Norm

LAYERS, LAYER, ROWS, SLOTS, SLOT, EPS = 3, 1, 6, 3, 2, 1e-6


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


class Conv:
    def __init__(self, channels, taps, silu):
        self.taps, self.silu = normal(0, LAYERS, channels, taps), silu
        self.widths, self.row = [channels], (taps - 1, channels)

    def __call__(self, inputs, rows, slot, batch, backend):
        return causal_conv(*inputs, jnp.asarray(self.taps), LAYER, rows, slot, batch, backend, silu=self.silu)

    def expected(self, x, history):
        line = np.concatenate([history, x])
        y = np.stack([(line[t : t + len(history) + 1] * self.taps[LAYER].T).sum(0) for t in range(len(x))])
        return y * sigmoid(y) if self.silu else y, line[len(x) :]


class Delta:
    def __init__(self, key_heads, heads, dim):
        decay = -np.exp(normal(1, LAYERS, heads) - 2)
        self.weights = DeltaWeights(decay, normal(2, LAYERS, heads), Norm(1 + normal(3, LAYERS, dim) / 4, EPS))
        self.key_heads, self.row = key_heads, (heads, dim, dim)
        self.widths = [(2 * key_heads + heads) * dim, heads * dim, heads, heads]

    def __call__(self, inputs, rows, slot, batch, backend):
        return gated_delta(*inputs, jax.tree.map(jnp.asarray, self.weights), LAYER, rows, slot, batch, backend)

    def expected(self, qkv, gate, beta, alpha, state):
        (heads, dim, _), state = self.row, state.copy()
        q, k, v = np.split(qkv.reshape(len(qkv), -1, dim), [self.key_heads, 2 * self.key_heads], 1)
        q, k = (x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        decay = np.exp(self.weights.decay[LAYER] * np.logaddexp(0, alpha + self.weights.dt_bias[LAYER]))
        out = np.empty_like(v)
        for t, j in np.ndindex(len(qkv), heads):
            key = k[t, j % self.key_heads]
            state[j] *= decay[t, j]
            state[j] += np.outer(key, sigmoid(beta[t, j]) * (v[t, j] - key @ state[j]))
            out[t, j] = q[t, j % self.key_heads] @ state[j] / np.sqrt(dim)
        out *= self.weights.norm.weight[LAYER] / np.sqrt((out**2).mean(-1, keepdims=True) + EPS)
        return out.reshape(gate.shape) * gate * sigmoid(gate), state


OPS = {
    "conv-4-silu": Conv(640, 4, True),
    "conv-3": Conv(77, 3, False),
    "conv-8": Conv(64, 8, False),
    "delta-32": Delta(2, 4, 32),
    "delta-128": Delta(1, 2, 128),
}


def ragged(lengths, past, tails):
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    return RaggedBatch(starts, np.int32(past), np.zeros((len(past), 1), np.int32), np.int32(tails))


def compiled(op, backend, slot=SLOT):
    chosen = choose_backend(backend)
    return jax.jit(lambda inputs, rows, batch: op(inputs, rows, slot, batch, chosen), donate_argnums=1)


def inputs_for(op, tokens):
    return [normal(10 + i, tokens, width) for i, width in enumerate(op.widths)]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_ragged_batch_follows_the_formulas_and_touches_only_its_own_rows(backend, op):
    """Sequences without tokens name a row that another owns, and one that nobody does."""
    batch = ragged([2, 0, 37, 1, 3, 0], [5, 0, 9, 0, 0, 0], [4, 4, 0, 3, 1, 2])
    inputs, before = inputs_for(op, 48), normal(4, ROWS, SLOTS, *op.row)
    before[[3, 1], SLOT] = np.nan  # new sequences do not read what their rows held
    for x in inputs:
        x[43:] = np.nan
    y, after = map(np.array, compiled(op, backend, (np.int32(SLOT - 1), np.int32(1)))(inputs, before.copy(), batch))
    for s in 0, 2, 3, 4:
        own, row = slice(*batch.starts[s : s + 2]), (batch.tails[s], SLOT)
        start = before[row].astype(np.float64) if batch.past[s] else np.zeros(op.row)
        expected_y, expected_row = op.expected(*(x[own].astype(np.float64) for x in inputs), start)
        assert_close(y[own], expected_y)
        assert_close(after[row], expected_row)
        after[row] = before[row]
    np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize("name", ["conv-4-silu", "delta-32", "delta-128"])
def test_bits_do_not_depend_on_chunks_or_neighbours(backend, name):
    op = OPS[name]
    run, inputs, rows = compiled(op, backend), inputs_for(op, 40), normal(4, ROWS, SLOTS, *op.row)
    whole, final = run(inputs, rows.copy(), ragged([40], [0], [1]))
    pieces, done = [], 0
    for length, neighbour, tokens in (1, 0, 1), (2, 3, 24), (1, 0, 1), (19, 5, 24), (17, 1, 24):
        step = [normal(done, tokens, x.shape[1]) for x in inputs]
        for padded, x in zip(step, inputs, strict=True):
            padded[neighbour : neighbour + length] = x[done : done + length]
        batch = ragged([neighbour, length], [7, done], [0, 3]) if neighbour else ragged([length], [done], [3])
        y, rows = run(step, rows, batch)
        pieces.append(np.asarray(y)[neighbour : neighbour + length])
        done += length
    np.testing.assert_array_equal(np.concatenate(pieces), whole)
    np.testing.assert_array_equal(np.asarray(rows)[3, SLOT], np.asarray(final)[1, SLOT])


@pytest.mark.parametrize("backend", ["xla", "cpu"])
@pytest.mark.parametrize("name", ["conv-4-silu", "delta-32"])
@pytest.mark.parametrize("tokens", [1, 8])
def test_the_rows_are_not_copied(backend, name, tokens):
    op = OPS[name]
    rows = jax.ShapeDtypeStruct((64, 32, *op.row), np.float32)
    program = compiled(op, backend).lower(inputs_for(op, tokens), rows, ragged([1, 0], [3, 0], [0, 1])).compile()
    memory = program.memory_analysis()
    assert memory.alias_size_in_bytes == 4 * rows.size
    assert memory.temp_size_in_bytes < rows.size


def test_shapes_that_do_not_fit_are_named():
    backend, batch, conv, delta = choose_backend("xla"), ragged([1], [0], [0]), OPS["conv-3"], OPS["delta-32"]
    with pytest.raises(InputError, match=r"history is float32 \[1, 3, 3, 77\], not float32 \[any, any, 2, 77\]"):
        conv(inputs_for(conv, 1), normal(0, 1, 3, 3, 77), 0, batch, backend)
    with pytest.raises(InputError, match="2 to 8 taps, not 9"):
        Conv(77, 9, False)(inputs_for(conv, 1), normal(0, 1, 3, 8, 77), 0, batch, backend)
    with pytest.raises(InputError, match="an Nk that divides 4"):
        delta([normal(0, 1, 320), *inputs_for(delta, 1)[1:]], normal(0, 1, 3, *delta.row), 0, batch, backend)
