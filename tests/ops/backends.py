"""The back ends that the shared op suite runs on, and the precision that each works at."""

import os

import numpy as np
import pytest

from jaxinfer.cpu import library

BACKENDS = ["xla", "interpret", "interpret-mosaic", "interpret-tpu"]
BACKENDS += [f"cpu:{name}" for name in (library.instruction_sets() if library.load() else [])]
# The significant bits of a product's operands in the Pallas kernels: f16 on a GPU and bf16 on a TPU.
OPERAND_BITS = dict.fromkeys(["gpu", "mosaic", "interpret", "interpret-mosaic"], 11) | {"tpu": 8, "interpret-tpu": 8}
# For these, the CPU kernels keep two neighbouring inputs' codes within 127 together, and four such pairs within 254.
ROUNDED_IN_PAIRS = {"IQ4_XS", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"}
needs_kernels = pytest.mark.skipif(library.load() is None, reason="the C++ kernels are not built")

# The interpreter takes seconds to compile each shape, so by default it runs the cases whose names match one of these.
QUICK_INTERPRETED = {
    "interpret": (
        *(f"lossless[interpret-{name}]" for name in ("F32", "BF16", "Q5_0", "Q8_0", "Q4_K", "Q6_K", "IQ2_S")),
        "batch[interpret-Q4_K",
        "precision[interpret-IQ2_XXS",
        "fused",
        "no_experts_adds",
        "adapters_kernels",
        "and_rope",
        "bit[interpret-f16",
        "transforms",
    ),
    "interpret-mosaic": ("batch[interpret-mosaic-Q4_K", "and_rope", "transforms", "windows[interpret-mosaic-q3"),
    "interpret-tpu": ("lossless", "batch[interpret-tpu-Q4_K", "transforms", "windows[interpret-tpu-q4"),
}
# The reference's attention compiles slowly too.
SLOW_REFERENCE = (
    "has_alone[xla-silu",
    "chunks[xla-q8",
    "chunks[xla-q3",
    "windows[xla-q8",
    "windows[xla-q3",
    "prefill[xla-q4",
    "merge[xla-q4",
)
RUNS_SLOW_TESTS = bool(os.environ.get("JAXINFER_SLOW_TESTS"))
SLOW_REASON = "slow; set JAXINFER_SLOW_TESTS=1"
slow = pytest.mark.skipif(not RUNS_SLOW_TESTS, reason=SLOW_REASON)


def strict_tpu_interpreter(**options):
    """JAX's model of a TPU's memories and pipeline: fresh memory is NaN, and an access out of bounds is an error."""
    from jax.experimental.pallas import tpu as pltpu

    return pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(**options))


@pytest.fixture(params=BACKENDS)
def backend(request):
    """A back end's name, with the CPU kernels switched to each instruction set that this processor has."""
    name, _, instruction_set = request.param.partition(":")
    is_quick = name not in QUICK_INTERPRETED or any(part in request.node.name for part in QUICK_INTERPRETED[name])
    is_quick = is_quick and not any(part in request.node.name for part in SLOW_REFERENCE)
    if not (is_quick or RUNS_SLOW_TESTS or request.config.getoption("backend", None)):
        pytest.skip(SLOW_REASON)
    if name == "interpret-tpu" and RUNS_SLOW_TESTS:
        with strict_tpu_interpreter():
            yield name
        return
    if not instruction_set:
        yield name
        return
    before = library.instruction_set()
    library.select(instruction_set)
    yield name
    library.select(before)


def matmul_inputs(backend, format, x):
    """x as the back end's matmul sees it, after any rounding."""
    if backend in OPERAND_BITS and (format.name != "F32" or "mosaic" in backend):
        fraction, exponent = np.frexp(x)
        levels = 2 ** (8 if format.name == "BF16" and "mosaic" not in backend else OPERAND_BITS[backend])
        return np.ldexp(np.rint(fraction * levels) / levels, exponent)
    if backend != "cpu" or not format.quantized:
        return x
    blocks = x.reshape(len(x), -1, format.block_values)
    sizes = np.abs(blocks)
    if format.name in ROUNDED_IN_PAIRS:
        pairs = sizes.reshape(*sizes.shape[:2], 16, 4, 2, 2).sum(-1)
        sizes = np.maximum(pairs.max(3), pairs.sum(3) / 2).reshape(*sizes.shape[:2], -1)
    step = np.maximum(sizes.max(-1, keepdims=True) / 127, 1e-38)
    return (np.rint(blocks / step) * step).reshape(x.shape)


def weight_precision(backend, format):
    """The relative error of a weight inside the back end's matmul. Pallas kernels round it to an operand."""
    bits = OPERAND_BITS.get(backend)
    is_narrowed = (format.name == "F16" and bits == 8) or (format.name == "F32" and "mosaic" in backend)
    return 2.0**-bits if bits and (format.quantized or is_narrowed) else 0


def attention_precision(backend, cache):
    """The relative error of one rounded operand in the back end's attention."""
    if backend == "cpu" and cache != "f16":
        return 2.0**-13 if cache == "q8" else 2.0**-7
    return 2.0 ** -OPERAND_BITS.get(backend, 20)
