"""Tokens and logprobs are the same, bit for bit, however the work is scheduled."""

import json
import random
import subprocess
import sys
from dataclasses import replace

import pytest

from jaxinfer import LLM, SamplingParams
from jaxinfer.grammar.choice import random_key
from jaxinfer.scheduling.speculation import PromptLookup, Speculator
from tests.engine.checks import check_pages, scheduling
from tests.models.test_families import DATA
from tests.ops.backends import slow

_draw = random.Random(0)
STEM = _draw.choices(range(256), k=140)
PROMPTS = [[7], STEM[:60], STEM[:64], STEM[:129], [*STEM, 1, 2, 3], _draw.choices(range(256), k=100), [5, 6, 7] * 20]
_common = SamplingParams(max_tokens=70, logprobs=2, ignore_eos=True, seed=3)
PARAMS = [
    replace(_common, temperature=0, max_tokens=200),
    replace(_common, n=2, max_tokens=200, logit_bias={1: 9, 2: 8}),  # it repeats itself, so lookup guesses
    replace(_common, temperature=1.2, top_k=0, repetition_penalty=1.2, frequency_penalty=0.1),
    replace(_common, temperature=0, prompt_logprobs=1),
    replace(_common, mirostat=2, max_tokens=20),
    replace(_common, regex="[a-f]{12}", ignore_eos=False),
    replace(_common, min_tokens=9, logit_bias={263: 4}, ignore_eos=False),
]


def answers(results):
    assert not any(result.error for result in results)
    return [(result.choices, result.prompt_logprobs) for result in results]


FAMILIES = ["qwen35", "lfm2", "gemma4", "qwen35moe", "gemma4moe", "gpt-oss"]
QUICK_FAMILY = "gpt-oss"  # experts, attention sinks and windows
SLOW = [pytest.param(name, marks=slow) for name in FAMILIES if name != QUICK_FAMILY]


@pytest.fixture(scope="module", params=["f16", "q8", "q4", "q3", "mixed", QUICK_FAMILY, *SLOW])
def llm(request, tiny_folder):
    if request.param == "f16":
        yield request.getfixturevalue("tiny_llm")
    elif request.param == "mixed":
        yield request.getfixturevalue("mixed_llm")
    elif request.param in FAMILIES:
        with LLM(DATA / request.param, quantize="q8_0", kv_cache="q4", progress=False) as family:
            yield family
    else:
        with LLM(tiny_folder, kv_cache=request.param, progress=False) as quantized:
            yield quantized


def run_alone(llm):
    with scheduling(llm, sharing=False, rows=1):
        return answers(llm.generate(PROMPTS, PARAMS))


@pytest.fixture(scope="module")
def alone(llm):
    return run_alone(llm)


class Oracle(Speculator):
    """Knows the answers, and spoils one guess in five, so that drafts end at every place in a page."""

    def __init__(self, alone):
        super().__init__(0)
        self.truth = {tuple(prompt): choices for prompt, (choices, _) in zip(PROMPTS, alone, strict=True)}
        self.draw = random.Random(0)

    def propose(self, rows, room):
        drafts = []
        for _, sampler in rows:
            index = [random_key(sampler.params.seed, n).tolist() for n in range(sampler.params.n)].index([*sampler.key])
            rest = self.truth[tuple(sampler.prompt_ids)][index].tokens[len(sampler.generated) :]
            rest = rest[: room // len(rows) * sampler.can_speculate]
            drafts.append([token ^ (self.draw.random() < 0.2) for token in rest])
        return drafts


def test_in_a_batch_in_any_order_with_a_cold_or_warm_cache(llm, alone):
    with scheduling(llm):
        assert answers(llm.generate(PROMPTS, PARAMS)) == alone
        warm = llm.generate(PROMPTS[::-1], PARAMS[::-1])[::-1]
    assert answers(warm) == alone
    assert [result.cached_tokens for result in warm] == [0, 0, 0, 0, 128, 64, 0]


def test_with_random_arrivals_odd_chunks_and_preemption(llm, alone):
    draw, engine = random.Random(1), llm.engine
    requests = [engine.prompts.completion(prompt, params) for prompt, params in zip(PROMPTS, PARAMS, strict=True)]
    with scheduling(llm, pages=6 + 2 * engine.runner.sizes.format.sink_pages, chunk=37) as scheduler:
        for request in requests:
            engine.add(request)
            for _ in range(draw.randrange(3)):
                engine.step()
        while engine.busy:
            engine.step()
            check_pages(scheduler)
    assert scheduler.preemptions
    assert answers([request.result for request in requests]) == alone


def test_with_drafts_that_are_partly_wrong(llm, alone):
    for speculator in (Oracle(alone), PromptLookup(0.02)):
        with scheduling(llm, rows=3, speculator=speculator):
            assert answers(llm.generate(PROMPTS, PARAMS)) == alone
        assert speculator.drafted


def test_logprobs_agree_between_generating_and_scoring(llm, alone):
    (choice,), _ = alone[3]
    (score,) = llm.score([(PROMPTS[3], choice.tokens)])
    assert score.token_logprobs == [entry.logprob for entry in choice.logprobs]
    assert score.is_greedy


def test_with_a_draft_model(tiny_llm, tiny_folder):
    with LLM(tiny_folder, speculate=tiny_folder, max_batch=2, progress=False) as llm:
        speculator = llm.engine.speculator
        speculator.token_cost = 0.2  # the first estimate differs between processors
        speculator.timed = lambda rows, drafted, seconds: steps.append(drafted)
        steps = []
        assert answers(llm.generate(PROMPTS, PARAMS)) == run_alone(tiny_llm)
        steps.clear()
        llm.generate(PROMPTS[5], _common)
    assert len(steps) < 20  # a model agrees with itself, even when it samples


def test_in_a_new_process_with_other_threads(tiny_llm, tiny_folder):
    threads = tiny_llm.engine.runner.model.backend.threads + 1
    flags = ["--threads", str(threads), "--max-batch", "1", "--seed", "5", "--max-tokens", "80", "--logprobs", "1"]
    command = [sys.executable, "-m", "jaxinfer", "generate", str(tiny_folder), "--raw", "--json", "hello " * 20, *flags]
    printed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    (result,) = tiny_llm.generate("hello " * 20, SamplingParams(seed=5, max_tokens=80, logprobs=1))
    assert printed["choices"] == json.loads(json.dumps(result.to_dict()))["choices"]
