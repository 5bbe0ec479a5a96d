"""Cases beyond the shared op suite, in which a wrong access would go unseen anywhere but on the executor."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from jaxinfer import ops
from jaxinfer.backends import storage
from jaxinfer.backends.dispatch import Backend, choose_backend
from jaxinfer.backends.kernel_cases import random_weight
from jaxinfer.ops.linear import linear
from jaxinfer.quant.array import Norm, StackedWeight
from jaxinfer.quant.formats import FORMATS, IQ2_S, IQ3_XXS, Q4_K, Q5_0, Q6_K
from tests.ops import test_attention
from tests.ops.backends import needs_kernels
from tests.ops.test_attention import Sequences
from tests.ops.test_matmul import activations, assert_product, columns_for, random_rows
from tools.ptx.program import launch_count


def product(backend, x, weights, count=None, layer=0, **options):
    run = jax.jit(partial(linear, backend=choose_backend(backend), **options))
    (result,) = run(x, weights, layer, len(x) if count is None else count)
    return np.asarray(result)


def stack(backend, format, layers, rows, columns):
    return random_weight(format, Backend(backend).kernels, layers, rows, columns)


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_every_format_with_ragged_edges_and_extreme_rows(backend, format):
    raw, values = random_rows(format, 277, columns_for(format))
    x, before = activations(3, values.shape[1]) * np.float32([[1], [1e20], [1e-20]]), launch_count()
    got = product(backend, x, (ops.pack(raw, format.name, backend=backend),))
    assert_product(got, x.astype(np.float64), values, backend, format)
    assert launch_count() > before


@pytest.mark.parametrize(("format", "columns"), [(Q5_0, 576), (Q6_K, 10752)], ids=["Q5_0", "Q6_K"])
def test_split_sums_give_the_bits_of_prefill(backend, format, columns):
    """So few rows fill a card only if the long sums are split."""
    weight = stack(backend, format, 1, 40, columns).replace(bias=activations(1, 40))
    x, residual = activations(35, columns), activations(35, 40)
    many = product(backend, x, (weight,), residual=residual)
    few = product(backend, x[:9], (weight,), count=7, residual=residual[:9])
    np.testing.assert_array_equal(few[:7], many[:7])
    assert np.isfinite(many).all()


@pytest.mark.parametrize("formats", [(Q4_K, Q6_K), (IQ2_S, IQ3_XXS)], ids=["plain", "grids"])
def test_gated_mixed_banks_with_no_tokens_and_with_a_layer_out_of_range(backend, formats):
    banks = tuple(stack(backend, format, 1, 70, 256).banks[0] for format in formats)
    weights = StackedWeight(banks, ((-1, 0), (0, -1))), stack(backend, Q4_K, 2, 70, 256)
    x, options = activations(2, 256), {"norm": Norm(jnp.ones((2, 256)), 1e-5), "gated": True}
    assert np.isnan(product(backend, x, weights, count=0, **options)).all()  # nothing was written
    for layer in 0, 1, 9:
        want = product("xla", x, weights, layer=min(layer, 1), **options)
        got = product(backend, x, weights, layer=layer, **options)
        np.testing.assert_allclose(got, want, atol=2**-8 * np.abs(want).max())


@pytest.mark.parametrize(
    ("cache", "shape"),
    [
        ("q4", {"group": 6, "dim": 80}),
        ("f16", {"group": 3, "dim": 48, "window": 70}),
        ("q3", {"group": 1, "dim": 128}),
    ],
    ids=["q4", "f16", "q3"],
)
def test_attention_across_page_edges(backend, cache, shape):
    """The second step reads a tail, packs it and reuses it, and the third packs a page in decode."""
    batch = Sequences(backend, cache, [132, 0, 64], **shape)
    steps = [
        batch.step(counts, tokens)[0] for counts, tokens in (([60, 0, 63], 125), ([71, 0, 0], 125), ([1, 0, 1], 3))
    ]
    batch.assert_right([np.concatenate(parts) for parts in zip(*steps, strict=True)])


def test_ids_outside_the_pool_and_an_empty_batch_touch_nothing(backend):
    batch = Sequences(backend, "q8", [200], group=1, dim=16)
    before = jax.tree.map(np.copy, batch.pool)
    batch.step([0], 3)
    batch.past[:], batch.tails[:] = 190, 7
    batch.step([3], 3, pages=np.int32([[-1, 99, -5]]))
    jax.tree.map(np.testing.assert_array_equal, batch.pool, before)


# Of the large arrays below, only the pages that are touched take memory; but the system must grant their size.
needs_address_space = pytest.mark.skipif(psutil.virtual_memory().total < 10 << 30, reason="needs 10 GiB of memory")


@needs_address_space
def test_64_bit_offsets_into_a_stack_of_weights(backend):
    raw, values = random_rows(Q4_K, 1024, 2048)
    (bank,) = ops.pack(raw, "Q4_K", backend=backend).banks
    layers = 2**32 // max(plane.nbytes for plane in bank.planes) + 2

    def as_last_layer(plane):
        stacked = storage.host_zeros(jax.ShapeDtypeStruct((layers, *plane.shape[1:]), plane.dtype))
        stacked[-1] = plane[0]
        return jax.device_put(stacked, may_alias=True)

    weight, x = StackedWeight((jax.tree.map(as_last_layer, bank),), (tuple(range(layers)),)), activations(2, 2048)
    assert_product(product(backend, x, (weight,), layer=layers - 1), x, values, backend, Q4_K)


@needs_address_space
@needs_kernels
@pytest.mark.parametrize(("cache", "key_bytes"), [("f16", 2**33), ("q4", 2**32)], ids=["f16", "q4"])
def test_64_bit_offsets_into_a_pool(backend, monkeypatch, cache, key_bytes):
    """The pages lie beyond 2**32 elements of f16, or 2**32 bytes of q4."""
    large = Sequences(backend, cache, [130], dim=64)
    small_pool, skipped = large.pool, key_bytes // large.pool.keys[0].nbytes
    paged = {name: plane for name, plane in vars(small_pool).items() if hasattr(plane, "shape") and "tail" not in name}
    grown = {name: jax.ShapeDtypeStruct((skipped + len(x), *x.shape[1:]), x.dtype) for name, x in paged.items()}
    large.pool = storage.allocate_pool(small_pool.replace(**grown), jax.devices()[0])
    large.pages += skipped
    attend = test_attention.compiled(large.backend, None)

    def in_place(*arguments):
        program = jax.jit(attend, donate_argnums=2).lower(*arguments).compile()
        assert program.memory_analysis().temp_size_in_bytes < 2**28
        return program(*arguments)

    monkeypatch.setattr(test_attention, "compiled", lambda *_: in_place)
    results = large.finish(100, most=100)
    # An offset that wrapped around alike in every kernel would give the right results, but fill other pages.
    large.pool = large.pool.replace(**{name: np.asarray(getattr(large.pool, name))[skipped:] for name in paged})
    large.pages -= skipped
    large.assert_right(results)
    assert large.pool.values[large.pages[0, 1], test_attention.SLOT].any()
