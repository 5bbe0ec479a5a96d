"""With a trained draft, answers keep their bits, and the draft sees the same text however the work is scheduled."""

import random
import re
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import jax
import ml_dtypes
import numpy as np
import pytest

from jaxinfer import LLM, JaxinferWarning, SamplingParams
from jaxinfer.cli.chat import _summary
from jaxinfer.engine.drafts.trained import TrainedDraft
from jaxinfer.scheduling.sequences import Span
from jaxinfer.scheduling.speculation import Speculator
from tests.drafts.pairs import DATA, LOOPED, edited_folder
from tests.engine.checks import check_pages, scheduling
from tests.engine.test_same_answer import answers
from tests.ops.backends import slow
from tests.tiny_models import read_raw_gguf, write_raw_gguf

pytestmark = pytest.mark.filterwarnings("ignore:.*(reference|tokenizer)")

_draw = random.Random(0)
STEM = _draw.choices(range(256), k=140)
PROMPTS = [[7], STEM[:60], STEM[:129], [*STEM, 1, 2, 3], _draw.choices(range(256), k=100)]
_common = SamplingParams(max_tokens=70, logprobs=2, ignore_eos=True, seed=3)
PARAMS = [
    replace(_common, temperature=0, max_tokens=140),
    replace(_common, n=2, logit_bias={10: 100, 11: 100}, top_k=2, temperature=50),  # it tosses a coin
    replace(_common, temperature=1.2, top_k=0, frequency_penalty=0.02),
    replace(_common, temperature=0, prompt_logprobs=1),
    replace(_common, mirostat=2, max_tokens=20),
]


def with_few_words(output):
    """A random draft is right now and then if it shares an output matrix that favours two tokens."""
    output = output.copy()
    output[10], output[11] = output[10] * 12, output[10] * -12
    return output


def write_target(draft, path):
    if draft.startswith("qwen"):
        return edited_folder(draft, path, lambda old: old | {"lm_head.weight": with_few_words(old["lm_head.weight"])})
    keys, tensors = read_raw_gguf(LOOPED)
    output = with_few_words(tensors["output.weight"][1].view(ml_dtypes.bfloat16)).view(np.uint8)
    return write_raw_gguf(path, keys, tensors | {"output.weight": ("BF16", output)})


class Eager(TrainedDraft):
    """It neither looks up nor goes by the clock, so what it verifies does not depend on the machine's load."""

    def __init__(self, llm, cost):
        super().__init__(llm.engine.runner, llm.engine.speculator.drafter, cost, cost)

    def look_up(self, rows):
        return super().look_up([(sequence, Bound()) for sequence, _ in rows])

    def timed(self, rows, drafted, seconds):
        self.drafted += drafted


class Corrected(Eager):
    """A random draft is seldom right, so on one known text every third first guess is put right."""

    def __init__(self, llm, cost, text):
        super().__init__(llm, cost)
        self.text = text

    def propose(self, rows, room):
        drafts = super().propose(rows, room)
        for (sequence, _), draft in zip(rows, drafts, strict=True):
            known = len(sequence.tokens)
            if draft and known % 3 == 0 and sequence.tokens == self.text[:known]:
                draft[0] = self.text[known]
        return drafts


class Bound:
    can_speculate = False


class Oracle(Speculator):
    """Knows the text, and guesses two tokens of it."""

    def __init__(self, text):
        super().__init__(0)
        self.text = text

    def propose(self, rows, room):
        return [self.text[len(sequence.tokens) : -1][:2] for sequence, _ in rows]


class Listener(Speculator):
    """Asks the draft at every token, and verifies nothing."""

    def __init__(self, runner):
        super().__init__(0)
        self.runner, self.max_plain_steps = runner, 1

    def propose(self, rows, room):
        self.runner.guess([Span(sequence, sequence.computed, sequence.tokens[-1:]) for sequence, _ in rows], 1)
        return [[] for _ in rows]


@contextmanager
def confidences(runner):
    """Yields the draft's confidence in its first guess, by the text before it. It depends on all of that text."""
    heard, own = {}, runner.guess

    def guess(spans, steps):
        guesses = own(spans, steps)
        heard.update({tuple(span.sequence.tokens): each[1][0] for span, each in zip(spans, guesses, strict=True)})
        return guesses

    runner.guess = guess
    try:
        yield heard
    finally:
        del runner.guess


class Pair(NamedTuple):
    llm: LLM
    plain: LLM  # the same without a draft
    expected: list  # its answers
    confidence: dict  # the draft's at every token, with one sequence at a time and no draft verified


CASES = [("dspark.gguf", "f16"), ("qwen35", "q4")]
MORE_CASES = [("dspark-causal", "q8"), ("dspark", "q4"), ("qwen35", "f16"), ("qwen35moe", "q3")]


@pytest.fixture(scope="module", params=[*CASES, *(pytest.param(case, marks=slow) for case in MORE_CASES)], ids="-".join)
def pair(request, tmp_path_factory):
    name, kv_cache = request.param
    model = write_target(name, tmp_path_factory.mktemp("pair") / "model")
    speculate, options = model if name.startswith("qwen") else DATA / name, {"kv_cache": kv_cache, "progress": False}
    with LLM(model, speculate=speculate, **options) as llm, LLM(model, speculate="off", **options) as plain:
        with scheduling(plain, sharing=False, rows=1):
            expected = answers(plain.generate(PROMPTS, PARAMS))
        runner = llm.engine.runner
        with scheduling(llm, sharing=False, rows=1, speculator=Listener(runner)), confidences(runner) as confidence:
            assert answers(llm.generate(PROMPTS, PARAMS)) == expected
        assert np.std(list(confidence.values())) > 0.05
        yield Pair(llm, plain, expected, confidence)


@contextmanager
def drafting(pair, cost=0.01, at_least=10, **limits):
    """Yields the scheduler, and afterwards checks what the draft made of each text."""
    (choice,), _ = pair.expected[0]
    with (
        scheduling(
            pair.llm, speculator=Corrected(pair.llm, cost, [*PROMPTS[0], *choice.tokens]), **limits
        ) as scheduler,
        confidences(pair.llm.engine.runner) as heard,
    ):
        yield scheduler
    heard = {text: value for text, value in heard.items() if list(text) not in PROMPTS}  # those were read whole
    assert len(heard) >= at_least
    # Guessing for several sequences is another program than for one, and XLA may round otherwise in it.
    np.testing.assert_allclose(list(heard.values()), [pair.confidence[text] for text in heard], atol=1e-2)


def test_in_a_batch_with_a_cold_or_warm_cache(pair):
    with drafting(pair, rows=3):
        cold = pair.llm.generate(PROMPTS, PARAMS)
        warm = pair.llm.generate(PROMPTS[::-1], PARAMS[::-1])[::-1]
        verified = pair.llm.engine.speculator.drafted
    assert answers(cold) == answers(warm) == pair.expected
    assert warm[2].cached_tokens == 128
    accepted = sum(len(choice.tokens) for result in cold + warm for choice in result.choices)
    accepted -= sum(result.steps for result in cold + warm)
    assert 20 < accepted < verified - 20


def test_with_odd_chunks_and_preemption(pair):
    engine = pair.llm.engine
    requests = [engine.prompts.completion(prompt, params) for prompt, params in zip(PROMPTS, PARAMS, strict=True)]
    with drafting(pair, pages=6 + 2 * engine.runner.sizes.format.sink_pages, chunk=37, rows=4) as scheduler:
        for request in requests:
            engine.add(request)
        while engine.busy:
            engine.step()
            check_pages(scheduler)
    assert scheduler.preemptions
    assert answers([request.result for request in requests]) == pair.expected


def test_the_loop_on_the_device_keeps_the_drafts_cache_up_to_date(pair):
    with drafting(pair, cost=0.9, at_least=2):
        (result,) = pair.llm.generate(PROMPTS[0], PARAMS[0])
    assert answers([result]) == pair.expected[:1] and result.tokens_per_step == 1


def test_a_saved_prefix_brings_the_drafts_cache(pair, tmp_path):
    with scheduling(pair.llm):
        pair.llm.save_prefix(STEM, tmp_path / "saved")
    with scheduling(pair.llm):
        pair.llm.generate([9] * 200, replace(_common, max_tokens=1))  # overwrites those pages
    with drafting(pair):
        pair.llm.load_prefix(tmp_path / "saved")
        results = pair.llm.generate(PROMPTS[2], PARAMS[2])
    assert results[0].cached_tokens == 128 and answers(results) == pair.expected[2:3]


def test_a_saved_prefix_serves_with_the_draft_or_without(pair, tmp_path):
    for llm, name in ((pair.llm, "with"), (pair.plain, "without")):
        with scheduling(llm):
            llm.save_prefix(STEM, tmp_path / name)
        with scheduling(llm):
            llm.generate([9] * 200, replace(_common, max_tokens=1))
    with scheduling(pair.plain), scheduling(pair.llm, speculator=Eager(pair.llm, 0.01)):
        pair.plain.load_prefix(tmp_path / "with")
        with pytest.warns(JaxinferWarning, match="saved without this draft"):
            pair.llm.load_prefix(tmp_path / "without")
        for llm in (pair.llm, pair.plain):
            results = llm.generate(PROMPTS[2], PARAMS[2])
            assert results[0].cached_tokens == 128 and answers(results) == pair.expected[2:3]
        pair.llm.save_prefix(STEM, tmp_path / "still-without")  # from the pages that were loaded
        with pytest.warns(JaxinferWarning, match="still-without was saved without this draft"):
            pair.llm.load_prefix(tmp_path / "still-without")
        assert pair.plain.load_prefix(tmp_path / "still-without") == 128
    pair.llm.engine.hidden_from_draft.clear()


def test_tokens_per_step_counts_the_models_steps(pair, monkeypatch):
    engine, steps = pair.llm.engine, []
    run = engine._run
    monkeypatch.setattr(engine.runner, "max_steps", 1)
    monkeypatch.setattr(engine, "_run", lambda plan: steps.append(plan) or run(plan))
    (choice,), _ = pair.expected[0]
    with scheduling(pair.llm, speculator=Oracle([*PROMPTS[0], *choice.tokens])):
        (result,) = pair.llm.generate(PROMPTS[0], PARAMS[0])
    assert result.tokens_per_step == result.to_dict()["tokens_per_step"] == 140 / len(steps) > 2.5
    assert re.search(rf"\| {140 / len(steps):.2f} tokens/step \|", _summary(result, 512))
    assert pair.plain.generate(PROMPTS[0], PARAMS[0])[0].tokens_per_step == 1


def test_the_plan_counts_what_is_allocated(pair):
    def size(tree):
        return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))

    runner, plan = pair.llm.engine.runner, pair.llm.plan
    assert (plan.draft["weights"], plan.device["weights"]) == (size(runner.model.draft), size(runner.model))
    if runner.model.backend.kernels.layout != "tpu":  # which pads its arrays
        assert (plan.draft["cache"], plan.device["cache"]) == (size(runner.state.draft), size(runner.state))


def test_version_3_of_a_saved_prefix_still_loads():
    """The file is the first 64 of the fixture's tokens, with an f16 cache and the CPU kernels."""
    golden = np.load(DATA / "dspark.npz")
    anchor = golden["anchors"][5]
    with LLM(LOOPED, speculate=DATA / "dspark.gguf", kv_cache="f16", progress=False) as llm:
        runner = llm.engine.runner
        with scheduling(llm, speculator=Listener(runner)), confidences(runner) as heard:
            llm.load_prefix(DATA.parent / "prefix" / "version-3-dspark.prefix")
            (result,) = llm.generate(golden["tokens"][: anchor + 1].tolist(), SamplingParams(max_tokens=1))
    assert result.cached_tokens == anchor == 64
    assert list(heard.values()) == pytest.approx([golden["confidence"][5, 0]], abs=2e-3)
