"""The kernels as a card gets them: with real f16, and with every access checked."""

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl

from jaxinfer import ops
from jaxinfer.ops.dispatch import Backend
from jaxinfer.ops.gpu_checks import unchecked
from jaxinfer.ops.kernel_cases import random_weight
from jaxinfer.ops.linear import linear
from jaxinfer.ops.paged_attention import partial_attention
from jaxinfer.pallas import gpu_attention, gpu_matmul, triton
from jaxinfer.pallas.tiles import Tuning, tuning_for
from jaxinfer.quant.array import Norm, StackedWeight
from jaxinfer.quant.formats import FORMATS, Q4_K, Q5_0, Q6_K
from tests.ops import test_attention
from tests.ops.test_matmul import activations, assert_product, columns_for, random_rows
from tests.pallas.strict import Fault, strict_pallas_call

CONSUMER, HOPPER = tuning_for(120, 30), tuning_for(90, 132)


@pytest.fixture(autouse=True)
def _strict(monkeypatch):
    monkeypatch.setattr(pl, "pallas_call", strict_pallas_call())


def product(x, weights, tuning, count=None, layer=0, norm=None, residual=None, gated=False):
    count = np.int32(len(x) if count is None else count)
    results = gpu_matmul.linear(x, weights, np.int32(layer), count, norm, residual, gated, tuning=tuning)
    return [np.asarray(result) for result in results]


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda i, x, out: out.__setitem__(i[0], x[i[0] + 1]), "outside"),
        (lambda i, x, out: out.__setitem__(0, x[i[0]]), "race"),
        (lambda i, x, out: out.__setitem__(i[0], out[i[0]]), "never written"),
    ],
)
def test_the_checks_can_fail(kernel, message):
    x = np.ones(2, np.float32)
    with pytest.raises(Fault, match=message):
        triton.launch("wrong", kernel, (2,), x, x, interpret=False)


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_every_format_with_ragged_edges(format):
    raw, values = random_rows(format, 137, columns_for(format))
    x = activations(3, values.shape[1]) * np.float32([[1], [1e20], [1e-20]])
    (got,) = product(x, (ops.pack(raw, format.name, backend="interpret"),), CONSUMER)
    assert_product(got, x.astype(np.float64), values, "interpret", format)


@pytest.mark.parametrize(("tuning", "format", "columns"), [(CONSUMER, Q5_0, 576), (HOPPER, Q6_K, 10752)])
def test_split_sums_give_the_bits_of_prefill(tuning, format, columns):
    rng = np.random.default_rng(0)
    weight = random_weight(format, unchecked(Tuning()), 1, 40, columns).replace(
        bias=rng.standard_normal((1, 40), np.float32)
    )
    x, residual = activations(35, columns), activations(35, 40)
    (many,) = product(x, (weight,), tuning, residual=residual)
    (few,) = product(x[:9], (weight,), tuning, count=7, residual=residual[:9])
    np.testing.assert_array_equal(few[:7], many[:7])
    assert np.isfinite(many).all() and tuning.splits(40, 84) > 1


def test_mixed_banks_with_no_tokens_and_with_a_layer_out_of_range():
    banks = tuple(random_weight(format, unchecked(Tuning()), 1, 70, 256).banks[0] for format in (Q4_K, Q6_K))
    mixed, plain = StackedWeight(banks, ((-1, 0), (0, -1))), random_weight(Q4_K, unchecked(Tuning()), 2, 70, 256)
    x, norm = activations(2, 256), Norm(np.ones((2, 256), np.float32), 1e-5)
    assert np.isnan(product(x, (mixed, plain), CONSUMER, count=0)).all()
    for layer in 0, 1, 9:
        (got,) = product(x, (mixed, plain), CONSUMER, layer=layer, norm=norm, gated=True)
        (want,) = jax.jit(reference_gate)(x, (mixed, plain), min(layer, 1), norm)
        np.testing.assert_allclose(got, want, atol=2**-8 * np.abs(want).max())


def reference_gate(x, weights, layer, norm):
    return linear(x, weights, layer, len(x), Backend("xla"), norm=norm, gated=True)


@pytest.fixture
def sequences(monkeypatch):
    """The shared suite's sequences, run without `jit` on kernels that are cut for a card."""

    def make(tuning: Tuning, *arguments, **options):
        class Card:
            class kernels:
                def attention(*arguments):
                    return gpu_attention.attention(*arguments, tuning=tuning)

        def uncompiled(_, window):
            return lambda *arguments: partial_attention(*arguments, test_attention.SLOT, window, Card)

        monkeypatch.setattr(test_attention, "compiled", uncompiled)
        return test_attention.Sequences("interpret", *arguments, **options)

    return make


@pytest.mark.parametrize(
    ("tuning", "cache", "shape"),
    [
        (CONSUMER, "q4", {"group": 6, "dim": 80}),
        (CONSUMER, "f16", {"group": 3, "dim": 48, "window": 70}),
        (HOPPER, "q3", {"group": 1, "dim": 128}),
    ],
)
def test_attention_across_page_edges(sequences, tuning, cache, shape):
    """The second step reads a tail, packs it and reuses it, and the third packs a page in decode."""
    batch = sequences(tuning, cache, [132, 0, 64], **shape)
    steps = [batch.step(counts, tokens)[0] for counts, tokens in (([60, 0, 63], 125), ([71, 0, 0], 71), ([1, 0, 1], 3))]
    batch.assert_right([np.concatenate(parts) for parts in zip(*steps, strict=True)])


def test_ids_outside_the_pool_and_an_empty_batch_touch_nothing(sequences):
    batch = sequences(CONSUMER, "q8", [200], group=1, dim=16)
    before = jax.tree.map(np.copy, batch.pool)
    batch.step([0], 1)
    batch.past[:], batch.tails[:] = 190, 7
    batch.step([3], 3, pages=np.int32([[-1, 99, -5]]))
    jax.tree.map(np.testing.assert_array_equal, batch.pool, before)
