from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer import ops
from jaxinfer.cache.pool import abstract_pool
from jaxinfer.config import CACHE_FORMATS
from jaxinfer.errors import InputError
from jaxinfer.layer_spec import PageGeometry
from jaxinfer.loaders.open import describe
from jaxinfer.ops.paged_attention import partial_attention
from jaxinfer.pallas.tpu.calls import Block, Tuning, launch
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.tools.doctor import workloads
from jaxinfer.tools.targets import tpu
from tests.ops.backends import slow
from tests.tiny_models import write_folder


@slow
@pytest.mark.parametrize("chip", ["v4", "v6e"])
def test_every_format_lowers(chip):
    results = {lowered.name: lowered.faults for lowered in tpu.lower_kernels(chip)}
    assert len(results) == 26 and not any(results.values()), results


def test_a_widened_model_is_held_to_the_kernels_that_it_runs(tmp_path):
    folder = write_folder(tmp_path / "model", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    model = describe(folder, quantize="iq4_xs")
    decode = next(tpu.lower_steps(model.config, model.tensors, Sizes(CACHE_FORMATS["f16"], 8, 128, 8, 4, 4)))
    assert decode.faults == () and "matmul_q8_0" in [kernel.name for kernel in decode.kernels]


@pytest.mark.parametrize(
    ("cache_name", "kv_heads", "group", "dim"), [("f16", 32, 1, 256), ("q8", 2, 256, 256), ("q3", 8, 3, 80)]
)
def test_the_largest_and_the_oddest_heads_lower_within_the_budget(cache_name, kv_heads, group, dim):
    pool = abstract_pool(PageGeometry(kv_heads, dim), 2, CACHE_FORMATS[cache_name], 9, 4)
    q, k = (jax.ShapeDtypeStruct((512, heads, dim), np.float32) for heads in (kv_heads * group, kv_heads))
    batch = ops.RaggedBatch(*(np.zeros(shape, np.int32) for shape in (5, 4, (4, 100), 4)))
    attend = jax.jit(partial(partial_attention, slot=1, window=None, backend=tpu.chip_backend("v5e")))
    trace = partial(attend.trace, q, (k, k), pool, batch)
    assert tpu.lower("attention", trace, {f"attend_{cache_name}", "append"}).faults == ()


@pytest.mark.parametrize(
    ("dtype", "rows", "block_rows", "interpret", "fault"),
    [
        (np.float32, 8, 8, True, "has no double kernel"),
        (np.float16, 8, 8, False, "double has a float16 get"),
        (jnp.bfloat16, 16, 16, False, "double has a bfloat16 add"),
        (np.float32, 8192, 8192, False, "double takes 16,777,216 bytes of vector memory"),
        (np.float32, 16, 4, False, "does not lower"),
    ],
)
def test_planted_faults_are_found(dtype, rows, block_rows, interpret, fault):
    def kernel(point, tables, source, target, scratch):
        target[...] = source[...] + source[...]

    def double(x):
        block = Block(x, (block_rows, 128), lambda *_: (0, 0))
        return launch("double", kernel, (1,), (), block, block, Tuning(interpret=interpret))

    trace = partial(jax.jit(double).trace, jax.ShapeDtypeStruct((rows, 128), dtype))
    assert tpu.lower("planted", trace, {"double"}).faults[0].startswith(fault)


@pytest.mark.parametrize("tokens", [1, 512])
@pytest.mark.parametrize("workload", [workloads.route, workloads.experts])
def test_the_reference_of_a_mixture_of_experts_lowers(workload, tokens):
    work = workload(tpu.chip_backend("v5e"), tokens, 0)
    assert tpu.lower("experts", partial(jax.jit(work.function).trace, *work.arguments), set()).faults == ()


def test_an_unknown_chip_is_named():
    with pytest.raises(InputError, match=r"'v3' is not a TPU .* v5e"):
        tpu.chip_backend("v3")
