import ctypes
from pathlib import Path

import gguf
import numpy as np
import pytest

from jaxinfer.backends.quantize import FLOAT_DTYPES, quantize
from jaxinfer.backends.reference.quantize import QUANTIZERS, quantize_reference
from jaxinfer.cpu import library
from jaxinfer.errors import JaxinferWarning
from jaxinfer.quant.formats import F16, IQ4_NL, IQ4_XS, Q3_K, Q4_0, Q4_K, Q8_0

needs_library = pytest.mark.skipif(library.load() is None, reason="the C++ library is not built")
each_format = pytest.mark.parametrize("target", QUANTIZERS, ids=lambda f: f.name)

# Root mean square errors of ggml_quantize_chunk (llama-cpp-python 0.3.38) on `weights()`.
LLAMA_CPP_ERRORS = {
    "Q4_0": 0.002626,
    "Q5_0": 0.001313,
    "Q8_0": 0.0001648,
    "IQ4_NL": 0.002174,
    "Q5_1": 0.001084,
    "Q3_K": 0.004369,
    "IQ4_XS": 0.002194,
    "Q4_K": 0.002061,
    "Q5_K": 0.001042,
    "Q6_K": 0.0005314,
}


def weights():
    """Heavy-tailed, with columns of different sizes, like a trained matrix."""
    rng = np.random.default_rng(0)
    return (0.02 * rng.standard_t(8, (64, 1024)) * rng.lognormal(0, 0.3, 1024)).astype(np.float32)


def awkward():
    normal = np.random.default_rng(1).standard_normal((24, 256)).astype(np.float32)
    rows = [normal[i] * np.float32(10.0**power) for i, power in enumerate([-44, -20, -9, -7, -6, -5, -3, 0, 2, 4])]
    rows += [np.full(256, value) for value in (0.0, -0.0, 1.0, -1.0, 0.3, 65280.0, -65280.0)]
    rows += [np.abs(normal[10]) + 5, -np.abs(normal[11]) - 5, np.eye(256)[7] * 9, np.sign(normal[12]) * 65280]
    rows += [normal[13] * np.repeat(10.0 ** np.arange(-4, 4), 32), 1 + normal[14] * 1e-6, normal[15] * 1e-6 - 1]
    return np.array(rows, np.float32)


def decode(rows, target):
    return gguf.dequantize(rows, gguf.GGMLQuantizationType(target.ggml_type))


def rms_error(rows, target, values):
    return np.sqrt(np.mean((decode(rows, target) - values) ** 2))


@each_format
def test_the_error_is_below_llama_cpps(target):
    assert rms_error(quantize(weights(), target), target, weights()) < LLAMA_CPP_ERRORS[target.name]


@each_format
def test_the_recorded_errors_are_llama_cpps(target):
    folder = Path(pytest.importorskip("llama_cpp").llama_cpp._base_path)
    ggml = ctypes.CDLL(str(min(folder.glob("libggml-base*"))))
    values, rows = weights(), np.empty((64, target.row_bytes(1024)), np.uint8)
    counts = map(ctypes.c_int64, (0, *values.shape))
    ggml.ggml_quantize_chunk(target.ggml_type, values.ctypes, rows.ctypes, *counts, None)
    assert rms_error(rows, target, values) == pytest.approx(LLAMA_CPP_ERRORS[target.name], rel=1e-3)


@each_format
def test_awkward_values_stay_close(target):
    values = awkward()
    errors = np.abs(decode(quantize(values, target), target) - values).max(axis=1)
    floor = 12 * 2.0**-24 if target.codebook else 2e-7  # half of the codebook's widest gap, at the smallest step
    assert (errors <= np.abs(values).max(axis=1) / 6 + floor).all()
    assert errors[10] == 0


@pytest.mark.parametrize("target", [IQ4_NL, IQ4_XS, Q3_K], ids=str)
def test_outliers_stay_nearly_exact(target):
    """A trained model can hinge on a few such weights, which the mean error does not show."""
    values = weights()
    values[:, 5::256] = outliers = np.linspace(0.3, 0.6, 256, dtype=np.float32).reshape(64, 4)
    misses = decode(quantize(values, target), target)[:, 5::256] / outliers - 1
    assert np.abs(misses).max() < 0.005


@needs_library
@each_format
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_every_instruction_set_gives_the_references_bytes(target, dtype):
    values = np.concatenate([awkward(), weights()[:, :256]]).astype(FLOAT_DTYPES[dtype])
    expected = quantize_reference(values.astype(np.float32).ravel(), target).reshape(len(values), -1)
    usual = library.instruction_set()
    try:
        for name in library.instruction_sets():
            library.select(name)
            np.testing.assert_array_equal(quantize(values, target), expected)
    finally:
        library.select(usual)


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_and_ragged_ends_change_nothing(threads):
    values = np.resize(weights(), (1401, 96))
    expected = quantize_reference(values.ravel(), Q4_0).reshape(1401, -1)
    np.testing.assert_array_equal(quantize(values, Q4_0, threads), expected)


def test_q8_0_never_uses_minus_128():
    assert quantize(weights(), Q8_0).reshape(-1, 34)[:, 2:].view(np.int8).min() == -127


@pytest.mark.parametrize("target", [Q4_K, F16], ids=lambda f: f.name)
@pytest.mark.parametrize(("bad", "dtype"), [(np.nan, "F16"), (-np.inf, "F16"), (np.nan, "BF16"), (7e4, "F32")])
def test_values_out_of_range_are_refused(target, bad, dtype):
    values = np.zeros((2, 256), FLOAT_DTYPES[dtype])
    values[1, 200] = bad
    with pytest.raises(OverflowError):
        quantize(values, target)


def test_without_the_library_it_warns_and_gives_the_same_bytes(monkeypatch):
    expected = quantize(weights(), Q4_K)
    monkeypatch.setattr(library, "_open", lambda: "this test hides the library")
    with pytest.warns(JaxinferWarning, match="many times slower, because this test hides"):
        np.testing.assert_array_equal(quantize(weights(), Q4_K), expected)
