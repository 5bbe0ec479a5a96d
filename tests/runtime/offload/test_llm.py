"""The memory options, as a user of `LLM` meets them."""

import numpy as np
import pytest

from jaxinfer import LLM, CapacityError, SamplingParams
from jaxinfer.loaders.streaming import StreamingCheckpoint
from tests.tiny_models import write_folder

CONTEXT = 2048
TOKENS = np.random.default_rng(1).integers(0, 256, 1500).tolist()
PARAMS = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
OPTIONS = {"context": CONTEXT, "kv_cache": "f16", "max_batch": 2, "threads": 1, "progress": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return write_folder(folder, "nanbeige", dtype=np.float32, max_position_embeddings=CONTEXT, num_hidden_layers=4)


def answers(llm):
    """A long prompt between two short ones, and then the long one's next turn."""
    results = llm.generate([TOKENS[-70:], TOKENS, TOKENS[100:105]], PARAMS)
    return results + llm.generate([TOKENS + results[1].tokens + [7]], PARAMS)


@pytest.fixture(scope="module")
def roomy(model):
    with LLM(model, **OPTIONS) as llm:
        return llm.plan, answers(llm)


@pytest.mark.filterwarnings("ignore:max_batch=2 is lowered")
@pytest.mark.parametrize("options", [{}, {"kv_placement": "host", "device_layers": 1}])
def test_a_small_budget_spills_and_gives_the_same_answers(model, roomy, options):
    plan, expected = roomy
    memory = plan.device_bytes - plan.device["cache"] * 15 // 16
    with LLM(model, memory=memory, **OPTIONS | options) as llm:
        assert llm.plan.device_bytes <= memory
        assert llm.plan.device_context < len(TOKENS) // 2
        results = answers(llm)
    assert results[-1].cached_tokens > 1400
    for got, want in zip(results, expected, strict=True):
        assert got.tokens == want.tokens
        np.testing.assert_allclose(*([e.logprob for e in r.logprobs] for r in (got, want)), atol=1e-3)


def test_a_refusal_comes_before_any_weight_is_read(model, monkeypatch):
    monkeypatch.delattr(StreamingCheckpoint, "read")
    with pytest.raises(CapacityError, match="quantize="):
        LLM(model, memory="500KiB")
