"""Lowering for a TPU that need not be here. It shows what Pallas accepts, not what the TPU's compiler will."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.extend.core as jax_core
import numpy as np

from jaxinfer.backends import tpu
from jaxinfer.backends.dispatch import Backend
from jaxinfer.cache.pool import abstract_pool
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.config import CACHE_FORMATS, PAGE_TOKENS, ModelConfig
from jaxinfer.errors import InputError
from jaxinfer.layer_spec import PageGeometry
from jaxinfer.loaders.assemble import abstract_model
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.loaders.held import held_tensors
from jaxinfer.ops.linear import linear
from jaxinfer.ops.paged_attention import partial_attention
from jaxinfer.pallas.tpu.calls import SMEM_BUDGET, VMEM_BUDGET
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.quant.array import StackedWeight, abstract_array
from jaxinfer.quant.tpu_layout import tiled_bytes
from jaxinfer.runtime.programs import DECODE, FORWARD, Programs

# JAX's name for each chip, and the cores that share a kernel on it.
CHIPS = {"v4": ("TPU v4", 2), "v5e": ("TPU v5 lite", 1), "v5p": ("TPU v5", 2), "v6e": ("TPU v6 lite", 1)}
# Narrower values than 32 bits are only moved, converted or multiplied as matrices: a v4 does little else with them.
_NARROW_OPS = {"get", "convert_element_type", "bitcast", "dot_general"}


class Kernel(NamedTuple):
    name: str
    vmem_bytes: int  # two buffers for each block, and the scratch
    smem_bytes: int


class Lowered(NamedTuple):
    name: str
    kernels: tuple[Kernel, ...]  # the largest of each name
    faults: tuple[str, ...]


def _chip(chip: str) -> tuple[str, int]:
    if chip.strip().lower() not in CHIPS:
        raise InputError(f"{chip!r} is not a TPU that can be lowered for; choose one of {', '.join(CHIPS)}")
    return CHIPS[chip.strip().lower()]


def chip_backend(chip: str) -> Backend:
    """The back end that `LLM` would choose on this chip."""
    return Backend("tpu", tuning=tpu.Tuning(cores=_chip(chip)[1]))


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax_core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _footprint(call: Any) -> Kernel:
    mapping, refs = call.params["grid_mapping"], [ref.aval for ref in call.params["jaxpr"].invars]
    tables, end = mapping.num_index_operands, len(refs) - mapping.num_scratch_operands
    sizes = [tiled_bytes(ref.shape, ref.dtype.itemsize) for ref in refs[tables:]]
    scalars = sum(4 * math.prod(ref.shape) for ref in refs[:tables])
    return Kernel(call.params["name"], sum(sizes) + sum(sizes[: end - tables]), scalars)


def _kernel_faults(call: Any) -> Iterator[str]:
    """What Pallas lets through, and a TPU's compiler is known to refuse."""
    name, vmem, smem = _footprint(call)
    for memory, size, budget in ("vector", vmem, VMEM_BUDGET), ("scalar", smem, SMEM_BUDGET):
        if size > budget:
            yield f"{name} takes {size:,} bytes of {memory} memory, and its budget is {budget:,}"
    for equation in _equations(call.params["jaxpr"]):
        for result in equation.outvars:
            dtype, operation = result.aval.dtype, equation.primitive.name
            if dtype == np.float16 or (dtype.itemsize != 4 and dtype != np.bool_ and operation not in _NARROW_OPS):
                yield f"{name} has a {dtype} {operation}"


def lower(name: str, trace: Callable[[], jax.stages.Traced], expected: set[str], chip: str = "v5e") -> Lowered:
    """Lowers what `trace` gives. It is a fault if that fails, or a kernel in `expected` is not in the result."""
    kind, cores = _chip(chip)
    device = jax.sharding.AbstractDevice(kind, cores, "tpu")
    try:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
            traced = trace()
            text = traced.lower(lowering_platforms=("tpu",)).as_text()
    except Exception as error:  # Pallas refuses in many ways
        return Lowered(name, (), (f"does not lower ({type(error).__name__}: {str(error).strip()[:300]})",))
    present = set(re.findall(r'@tpu_custom_call\(.*kernel_name = "(\w+)"', text))
    calls = [equation for equation in _equations(traced.jaxpr.jaxpr) if equation.primitive.name == "pallas_call"]
    faults = [f"has no {kernel} kernel" for kernel in sorted(expected - present)]
    faults += ["calls back to the host"] * bool(re.search(r"stablehlo\.(send|recv|infeed|outfeed)", text))
    faults += dict.fromkeys(fault for call in calls for fault in _kernel_faults(call))
    largest = {kernel.name: kernel for kernel in sorted(map(_footprint, calls))}
    return Lowered(name, tuple(largest.values()), tuple(faults))


def lower_steps(
    config: ModelConfig, tensors: Mapping[str, TensorInfo], sizes: Sizes, chip: str = "v5e"
) -> Iterator[Lowered]:
    """The engine's own decode program, sampling included, and its prefill program."""
    backend = chip_backend(chip)
    programs = Programs(abstract_model(config, tensors, backend), sizes, None, "tpu")
    held = held_tensors(tensors, backend)
    layers = [info for name, info in held.items() if name.startswith("blk.") and len(info.shape) == 2]
    expected = {"append", f"attend_{sizes.format.name}", *(f"matmul_{info.format.name.lower()}" for info in layers)}
    for name, key in ("decode", (DECODE, programs.row_counts[0])), ("prefill", (FORWARD, sizes.chunk)):
        yield lower(name, partial(programs.trace, *key), expected, chip)


def lower_kernels(chip: str = "v5e") -> Iterator[Lowered]:
    """Each weight format and cache format, for decode and for prefill, at the sizes of Llama-3-8B."""
    backend, sequences, entries = chip_backend(chip), 8, 8192 // PAGE_TOKENS

    def array(*shape: int, dtype: type = np.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    project = jax.jit(lambda x, weight, layer, count: linear(x, (weight,), layer, count, backend))
    attend = jax.jit(partial(partial_attention, window=4096, backend=backend))
    batch = RaggedBatch(array(sequences + 1), array(sequences), array(sequences, entries), array(sequences))
    for step, tokens in ("decode", sequences), ("prefill", 512):
        x, q, k = (array(tokens, *rest, dtype=np.float32) for rest in ([14336], [32, 128], [8, 128]))
        for format in backend.kernels.formats:
            weight = StackedWeight((abstract_array(format, "tpu", 2, 4096, 14336),), ((0, 1),))
            trace = partial(project.trace, x, weight, array(), array())
            yield lower(f"{format.name} matmul, {step}", trace, {f"matmul_{format.name.lower()}"}, chip)
        for name, cache in CACHE_FORMATS.items():
            pool = abstract_pool(PageGeometry(8, 128), 2, cache, entries, sequences)
            trace = partial(attend.trace, q, (k, k), pool, batch, array())
            yield lower(f"{name} attention, {step}", trace, {f"attend_{name}", "append"}, chip)
