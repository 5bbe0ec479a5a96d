"""The back ends that the shared op suite runs on, and the precision that each works at."""

import os

import numpy as np
import pytest

from jaxinfer.cpu import library

BACKENDS = ["xla", "interpret", *(f"cpu:{name}" for name in (library.instruction_sets() if library.load() else []))]
needs_kernels = pytest.mark.skipif(library.load() is None, reason="the C++ kernels are not built")

# The interpreter takes seconds to compile each shape, so by default it runs the cases whose names match one of these.
QUICK_INTERPRETED = "lossless", "batch[interpret-Q4_K", "fused", "rope", "transforms", "chunks[interpret-q4"
RUNS_SLOW_TESTS = bool(os.environ.get("JAXINFER_SLOW_TESTS"))
SLOW_REASON = "slow in the interpreter; set JAXINFER_SLOW_TESTS=1"
slow = pytest.mark.skipif(not RUNS_SLOW_TESTS, reason=SLOW_REASON)


@pytest.fixture(params=BACKENDS)
def backend(request):
    """A back end's name, with the CPU kernels switched to each instruction set that this processor has."""
    name, _, instruction_set = request.param.partition(":")
    if name == "interpret" and not RUNS_SLOW_TESTS and not any(part in request.node.name for part in QUICK_INTERPRETED):
        pytest.skip(SLOW_REASON)
    if not instruction_set:
        yield name
        return
    before = library.instruction_set()
    library.select(instruction_set)
    yield name
    library.select(before)


def matmul_inputs(backend, format, x):
    """x as the back end's matmul sees it, after any rounding."""
    if backend == "interpret" and format.name != "F32":
        fraction, exponent = np.frexp(x)
        levels = 2 ** (8 if format.name == "BF16" else 11)
        return np.ldexp(np.rint(fraction * levels) / levels, exponent)
    if backend != "cpu" or not format.quantized:
        return x
    blocks = x.reshape(len(x), -1, format.block_values)
    step = np.maximum(np.abs(blocks).max(-1, keepdims=True) / 127, 1e-38)
    return (np.rint(blocks / step) * step).reshape(x.shape)


def weight_precision(backend, format):
    """The relative error of a weight inside the back end's matmul. The GPU kernels unpack weights to f16."""
    return 2.0**-11 if backend == "interpret" and format.quantized else 0


def attention_precision(backend, cache):
    """The relative error of one rounded operand in the back end's attention."""
    if backend == "cpu" and cache != "f16":
        return 2.0**-13 if cache == "q8" else 2.0**-7
    return 2.0**-11 if backend == "interpret" else 2.0**-20
