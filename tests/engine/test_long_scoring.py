import tracemalloc

import numpy as np
import pytest

from jaxinfer import LLM, SamplingParams
from jaxinfer.runtime.programs import SCORE
from tests.tiny_models import write_folder

VOCABULARY, TOKENS = 166_144, 600
BUDGET = 96 << 20  # a quarter of what the logits of all positions would take


def test_a_long_prompt_with_a_large_vocabulary_is_scored_where_generation_fits(tmp_path):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1, "max_position_embeddings": 1024}
    ids = np.random.default_rng(0).integers(VOCABULARY, size=TOKENS).tolist()
    with LLM(write_folder(tmp_path, head_dim=16, **sizes), memory=BUDGET, backend="cpu", progress=False) as llm:
        start = llm.logits(ids[:40]).astype(np.float64)
        llm.score([(ids[:1], ids[1:2])])  # compiles, which tracing would slow
        tracemalloc.start()
        try:
            (score,) = llm.score([(ids[:1], ids[1:])])
            (result,) = llm.generate(ids, SamplingParams(max_tokens=1, prompt_logprobs=20))
            on_host = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        compiled = {key: program.memory_analysis() for key, program in llm.engine.runner.programs._compiled.items()}
        planned = llm.plan.device["logits"] + llm.plan.device["scratch"]

    scoring = [needs for key, needs in compiled.items() if key[0] is SCORE]
    assert scoring and all(needs.output_size_in_bytes < 4 * VOCABULARY for needs in scoring)  # no row leaves whole
    assert max(needs.temp_size_in_bytes + needs.output_size_in_bytes for needs in compiled.values()) <= planned < BUDGET
    assert on_host < 8 * 4 * VOCABULARY
    expected = start[np.arange(40), ids[1:41]] - np.log(np.exp(start).sum(-1))
    assert score.token_logprobs[:40] == pytest.approx(expected, abs=1e-5)
    assert len(score.token_logprobs) == TOKENS - 1
    assert score.token_logprobs == [entry.logprob for entry in result.prompt_logprobs[1:]]
