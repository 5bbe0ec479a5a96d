import warnings
from functools import partial

import gguf
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxinfer import errors, ops
from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.errors import InputError
from jaxinfer.ops.linear import Gate, linear
from jaxinfer.quant.array import Norm, StackedWeight
from jaxinfer.quant.formats import F16, FORMATS, MXFP4, Q4_0, Q4_K, Q6_K, Q8_0
from tests.ops.backends import matmul_inputs, weight_precision
from tests.ops.test_gates import gelu

FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
FACTOR_BYTES = {"Q2_K": slice(80, 84), "Q3_K": slice(108, 110), "Q6_K": slice(208, 210)}  # of a block's f16 numbers
FACTOR_BYTES |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], slice(0, 4))
every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


def random_rows(format, rows, columns, seed=0):
    """GGUF bytes and their values. Rows 0 and 1 have every bit set and none set: the extremes of each integer sum."""
    rng = np.random.default_rng(seed)
    if not format.quantized:
        values = rng.standard_normal((rows, columns)).astype(FLOATS[format.name])
        return values.view(np.uint8), values.astype(np.float32)
    blocks = rng.integers(0, 256, (rows, columns // format.block_values, format.block_bytes), np.uint8)
    blocks[0], blocks[1] = 255, 128 if format == Q8_0 else 0
    if format == Q6_K:
        blocks[:2, :, 192:208] = 128
    if format == MXFP4:
        blocks[..., 0] = rng.integers(120, 124, blocks.shape[:2])
    else:
        place = FACTOR_BYTES.get(format.name, slice(0, 2))
        scales = rng.uniform(0.5, 1, (*blocks.shape[:2], (place.stop - place.start) // 2)) / format.block_values
        blocks[..., place] = (scales * rng.choice([-1, 1], scales.shape)).astype(np.float16).view(np.uint8)
    raw = blocks.reshape(rows, -1)
    return raw, gguf.quants.dequantize(raw, gguf.GGMLQuantizationType(format.ggml_type))


def columns_for(format):
    return {256: 768, 32: 352, 1: 101}[format.block_values]


def activations(tokens, columns, seed=1):
    return np.random.default_rng(seed).standard_normal((tokens, columns), np.float32)


def assert_product(got, x, matrix, backend, format):
    """At most twice as wrong, for each token, as a plain float32 loop on the inputs at the back end's precision."""
    plain = np.zeros((len(x), len(matrix)), np.float32)
    for inputs, weights in zip(matmul_inputs(backend, format, x).T, matrix.T, strict=True):
        plain += np.outer(inputs, weights)
    matrix = matrix.astype(np.float64)
    exact = x @ matrix.T
    allowed = np.linalg.norm(plain - exact, axis=1)
    sizes = np.linalg.norm(np.abs(x) @ np.abs(matrix.T), axis=1)
    allowed += weight_precision(backend, format) * sizes / np.sqrt(x.shape[1] / 32)  # a group of 32 shares its scale
    float32_sums = 2.0**-22 * sizes
    assert (np.linalg.norm(got - exact, axis=1) <= 2 * allowed + float32_sums).all()


@every_format
def test_repacking_is_lossless(backend, format):
    raw, values = random_rows(format, 37, columns_for(format))
    weight = ops.pack(raw, format.name, backend=backend)
    np.testing.assert_array_equal(jax.jit(ops.dequantize)(weight), values)
    embed = jax.jit(choose_backend(backend).kernels.embed)
    rows = embed(jnp.array([36, 0, 17, 37, -1]), weight.banks[0], jnp.int32(5))
    np.testing.assert_array_equal(rows[:3], values[[36, 0, 17]])
    assert np.isnan(rows[3:]).all()


@every_format
def test_product_is_accurate_and_independent_of_the_batch(backend, format):
    raw, values = random_rows(format, 277, columns_for(format))
    weight = ops.pack(raw, format.name, backend=backend)
    x = activations(75, values.shape[1])
    x[0], x[1], x[2], x[3] = 1, -1, 0, x[3] * 1e6
    product = jax.jit(partial(ops.matmul, backend=backend))
    together = np.asarray(product(x, weight))
    assert_product(together, x, values, backend, format)
    for part in slice(70, 71), slice(1, 4):
        np.testing.assert_array_equal(product(x[part], weight), together[part])


@pytest.mark.parametrize("rows", [4096, 4100])
def test_a_result_that_outgrows_the_cpus_caches(backend, rows):
    if backend != "cpu":
        pytest.skip("only the CPU kernels store it in another way")
    raw, values = random_rows(Q4_K, rows, 256)
    weight, x = ops.pack(raw, "Q4_K", backend=backend), activations(270, 256)
    product = jax.jit(partial(ops.matmul, backend=backend))
    together = np.asarray(product(x, weight))
    assert_product(together[-3:], x[-3:], values, backend, Q4_K)
    np.testing.assert_array_equal(together, np.vstack([product(part, weight) for part in np.split(x, 3)]))


@pytest.mark.parametrize("format", [Q4_K, Q4_0, F16], ids=lambda format: format.name)
def test_live_count_threads_and_bad_neighbours_change_nothing(backend, format):
    raw, values = random_rows(format, 200, columns_for(format))
    weight, x = ops.pack(raw, format.name, backend=backend), activations(14, values.shape[1])

    def runner(threads):
        chosen = choose_backend(backend, threads if backend == "cpu" else None)
        return jax.jit(lambda x, weight, count: linear(x, (weight,), 0, count, chosen)[0])

    run = runner(1)
    whole = np.asarray(run(x, weight, 14))
    for count in range(14):
        padded = np.where(np.arange(14)[:, None] < count, x, np.nan)
        np.testing.assert_array_equal(np.asarray(run(padded, weight, count))[:count], whole[:count])
    x[5, 40] = np.nan
    poisoned = np.asarray((runner(5) if backend == "cpu" else run)(x, weight, 14))
    assert np.isnan(poisoned[5]).all()
    np.testing.assert_array_equal(np.delete(poisoned, 5, 0), np.delete(whole, 5, 0))


def test_fused_steps_on_layers_of_mixed_formats(backend):
    chosen, formats = choose_backend(backend), [Q6_K, Q4_K, Q6_K]
    rng = np.random.default_rng(2)
    matrices = [random_rows(format, 40, 256, seed) for seed, format in enumerate(formats)]
    banks = [ops.pack(raw, f.name, backend=backend).banks[0] for f, (raw, _) in zip(formats, matrices, strict=True)]
    six_bit = jax.tree.map(lambda first, last: jnp.concatenate([first, last]), banks[0], banks[2])
    bias, gains = rng.standard_normal((3, 40), np.float32), rng.standard_normal((3, 256), np.float32)
    weight = StackedWeight((six_bit, banks[1]), ((0, -1, 1), (-1, 0, -1)))
    x, residual = activations(5, 256), activations(5, 40)

    @jax.jit
    def run(weight, layer):
        norm, biased = Norm(jnp.asarray(gains), 1e-2), weight.replace(bias=jnp.asarray(bias))
        pair = linear(x, (weight, biased), layer, 5, chosen, norm=norm)
        gated = partial(linear, x, (weight, biased), layer, 5, chosen, norm=norm, residual=residual)
        return *pair, *gated(gated=True), *gated(gated=Gate.GELU)

    for layer, format in enumerate(formats):
        plain, biased, gated, gelu_gated = map(np.asarray, run(weight, layer))
        normed = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-2) * gains[layer]
        assert_product(plain, normed, matrices[layer][1], backend, format)
        np.testing.assert_array_equal(biased, plain + bias[layer])
        silu = plain * (1 + np.tanh(plain.astype(np.float64) / 2)) / 2
        np.testing.assert_allclose(gated, residual + silu * biased, rtol=1e-5, atol=1e-5)
        np.testing.assert_allclose(gelu_gated, residual + gelu(plain) * biased, rtol=1e-5, atol=1e-5)
        np.testing.assert_array_equal(ops.dequantize(weight, layer), matrices[layer][1])


@pytest.mark.parametrize(("tokens", "activation"), [(3, Gate.SILU), (40, Gate.SILU), (40, Gate.GELU)])
def test_a_gate_that_feeds_the_next_weight_gives_the_same_bits(backend, tokens, activation):
    """Both sums are long enough to be split, and the rows end inside a tile."""
    chosen, x = choose_backend(backend), activations(tokens + 2, 1280)
    shapes = (Q4_K, 1184, 1280), (Q4_K, 1184, 1280), (Q8_0, 40, 1184)
    matrices = [random_rows(*shape, seed) for seed, shape in enumerate(shapes)]
    weights = [ops.pack(raw, shape[0].name, backend=backend) for shape, (raw, _) in zip(shapes, matrices, strict=True)]

    @jax.jit
    def run(gate, up, down):
        apart, fed = (linear(x, (gate, up), 0, tokens, chosen, gated=activation, feeds=to)[0] for to in (None, down))
        return apart, *(linear(inputs, (down,), 0, tokens, chosen)[0] for inputs in (apart, fed))

    gated, from_apart, from_fed = (np.asarray(result)[:tokens] for result in run(*weights))
    np.testing.assert_array_equal(from_fed, from_apart)
    assert_product(from_fed, gated, matrices[2][1], backend, Q8_0)


@pytest.mark.parametrize("size", [2.0**-12, 127.0])
def test_sums_neither_overflow_nor_vanish(backend, size):
    """Equal signs give the largest sum that weights of this size can, whatever the scale of each block of inputs."""
    values = np.full((16, 384), size, np.float32)
    raw = gguf.quants.quantize(values, gguf.GGMLQuantizationType.Q4_0)
    x = np.float32([[1 - 2**-11] * 3, [1e-20, 1e-20, 0], [1e20, 1e10, 1]]).repeat(128, 1)
    got = jax.jit(partial(ops.matmul, backend=backend))(x, ops.pack(raw, "Q4_0", backend=backend))
    np.testing.assert_allclose(got, x.astype(np.float64) @ values.T, rtol=2.0**-7)


def test_weights_that_could_overflow_a_gpus_sums_are_announced(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    small, large = (np.full((2, 64), size, np.float32) for size in (100, 200))
    with warnings.catch_warnings(action="error"):
        ops.pack(gguf.quants.quantize(small, gguf.GGMLQuantizationType.Q8_0), "Q8_0", backend="interpret")
    with pytest.warns(errors.JaxinferWarning, match="Q8_0 weights may reach 128.*mosaic"):
        ops.pack(gguf.quants.quantize(large, gguf.GGMLQuantizationType.Q8_0), "Q8_0", backend="interpret")


def test_norm_and_rope(backend):
    kernels = choose_backend(backend).kernels
    x, gains = activations(33 * 3, 42).reshape(33, 3, 42), activations(2, 42)
    angles = activations(33, 21, seed=3)

    @jax.jit
    def run(x, cos, sin):
        count = jnp.int32(len(x))
        return kernels.rope(kernels.rms_norm(x, Norm(jnp.asarray(gains), 1e-3), jnp.int32(1), count), cos, sin, count)

    got = np.asarray(run(x, np.cos(angles), np.sin(angles)))
    normed = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3) * gains[1]
    turned = (normed[..., :21] + 1j * normed[..., 21:]) * np.exp(1j * angles)[:, None]
    np.testing.assert_allclose(got, np.concatenate([turned.real, turned.imag], -1), atol=2e-6, rtol=2e-6)
    np.testing.assert_array_equal(run(x[-1:], np.cos(angles)[-1:], np.sin(angles)[-1:]), got[-1:])


def test_transforms_work(backend):
    raw, values = random_rows(Q4_0, 20, 64)
    product = partial(ops.matmul, weight=ops.pack(raw, "q4_0", backend=backend), backend=backend)
    x = activations(3, 64)

    @jax.jit
    def transformed(x):
        return jax.vmap(product)(x), jax.jacrev(product)(x[0]), jax.jacfwd(product)(x[0])

    batched, *jacobians = transformed(x)
    assert_product(np.asarray(batched), x, values, backend, Q4_0)
    for jacobian in jacobians:
        np.testing.assert_allclose(jacobian, values, rtol=2e-3 if backend in ("gpu", "mosaic", "tpu") else 1e-6)


def test_reference_reads_every_layout_and_expands_only_a_tile(backend):
    raw, values = random_rows(Q4_K, 8192, 256)
    weight, x = ops.pack(raw, "Q4_K", backend=backend), activations(2, 256)
    compiled = jax.jit(partial(ops.matmul, backend="xla")).lower(x, weight).compile()
    assert_product(np.asarray(compiled(x, weight)), x, values, "xla", Q4_K)
    assert compiled.memory_analysis().temp_size_in_bytes < values.nbytes / 4


def test_mistakes_are_named():
    raw, _ = random_rows(Q4_0, 4, 64)
    weight = ops.pack(raw, "Q4_0", backend="xla")
    for call, message in [
        (lambda: ops.matmul(np.ones((2, 32)), weight, backend="xla"), "rows of 64"),
        (lambda: ops.matmul(np.ones(64), weight, 1, backend="xla"), "layer=1"),
        (lambda: ops.matmul(np.ones(64), weight, backend="cuda"), "choose one of"),
        (lambda: ops.pack(raw, "Q8_K"), "no kernel"),
        (lambda: ops.pack(raw[:, 1:], "Q4_0"), "multiple of 18"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
