"""A host program may turn on jax_enable_x64. No result may change, and no type may widen."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxinfer import LLM, SamplingParams, decode, load_model, ops
from jaxinfer.cache.pool import abstract_pool
from jaxinfer.config import CACHE_FORMATS
from jaxinfer.layer_spec import PageGeometry
from jaxinfer.ops.paged_attention import partial_attention
from jaxinfer.tools.targets import tpu
from tests.tiny_models import GOLDEN

PARAMS = SamplingParams(seed=1, max_tokens=6, presence_penalty=1, logprobs=2, ignore_eos=True)


@pytest.fixture
def turn_on():
    """For every thread, as a program would."""
    before = jax.config.jax_enable_x64
    yield partial(jax.config.update, "jax_enable_x64", True)
    jax.config.update("jax_enable_x64", before)


def test_an_llm_gives_the_same_bits(tiny_llm, tiny_folder, turn_on):
    (expected,) = tiny_llm.generate("the rain", PARAMS)
    turn_on()
    with LLM(tiny_folder, progress=False) as llm:
        assert llm.generate("the rain", PARAMS)[0].choices == expected.choices


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_the_functional_layer_keeps_its_types(turn_on, backend):
    turn_on()
    model, tokens = load_model(GOLDEN / "qwen2-q4_0.gguf", backend=backend), np.ones((2, 5), np.int64)

    def run(cache):
        logits, cache = model(tokens, cache, np.array([3, 5]))
        return logits, *decode(model, tokens, cache, PARAMS)

    empty = jax.eval_shape(partial(model.init_cache, 2, 128, "q4"))
    logits, drawn, cache = jax.eval_shape(run, empty)
    assert (logits.dtype, drawn.dtype) == (np.float32, np.int32)
    assert [leaf.dtype for leaf in jax.tree.leaves(cache)] == [leaf.dtype for leaf in jax.tree.leaves(empty)]


def test_a_pallas_kernel_still_lowers(turn_on):
    turn_on()
    q, k = (jax.ShapeDtypeStruct((8, heads, 128), np.float32) for heads in (4, 2))
    batch = ops.RaggedBatch(*(np.zeros(shape, np.int32) for shape in (5, 4, (4, 3), 4)))
    attend = jax.jit(partial(partial_attention, slot=1, window=None, backend=tpu.chip_backend("v5e")))
    trace = partial(attend.trace, q, (k, k), abstract_pool(PageGeometry(2, 128), 2, CACHE_FORMATS["f16"], 9, 4), batch)
    assert tpu.lower("attention", trace, {"attend_f16", "append"}).faults == ()
