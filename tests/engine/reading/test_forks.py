"""Sequences that go back for each label, on a runner that checks every read of the cache."""

import math
import random

import pytest

from jaxinfer.config import CACHE_FORMATS
from jaxinfer.engine.reading.labels import Classifying
from jaxinfer.engine.requests import NOT_FINITE
from tests.engine.checks import check_idle, check_pages
from tests.engine.fake_runner import END, chain, expected_tokens, logprob
from tests.engine.test_core import CONTEXT, STATES, SteadyLookup, make_engine, request, text


def expected_probabilities(prompt, endings):
    likelihoods = {
        label: math.exp(sum(map(logprob, chain(prompt + tokens)[len(prompt) - 1 :], tokens)))
        for label, tokens in endings.items()
    }
    return {label: likelihood / sum(likelihoods.values()) for label, likelihood in likelihoods.items()}


def labels_of(lengths):
    return {str(number): text(100 + number, length) for number, length in enumerate(lengths)}


@pytest.mark.parametrize(
    ("format", "state"), [("f16", ""), ("q4", ""), ("f16", "rows"), ("f16", "window"), ("q4", "rows and window")]
)
def test_random_arrivals_in_a_tight_pool_give_each_label_its_own_likelihood(format, state):
    preemptions = 0
    for seed in range(8):
        draw = random.Random(seed)
        engine = make_engine(
            format,
            rows=draw.choice([1, 2, 3, 8]),
            chunk=draw.choice([8, 37, 64, 200]),
            pages=CACHE_FORMATS[format].pages_for(CONTEXT) + draw.choice([0, 2, 40]),
            idle=draw.choice([0, 3, 100]),
            sharing=draw.random() < 0.8,
            speculator=draw.choice([None, SteadyLookup(0.02)]),
            state=state,
        )
        coming, endings, answers = [], {}, []
        for _ in range(8):
            prompt = text(draw.randrange(2), draw.choice([1, 2, 62, 63, 64, 65, 127, 128, 129, 250]))
            labels = labels_of(draw.choices([1, 2, 3, 3, 9, 64, 70], k=draw.choice([2, 5])))
            endings[task := Classifying(prompt, labels)] = labels
            # It shares pages with a label, and past the fork.
            answers.append(request(engine, prompt + labels["0"], max_tokens=draw.choice([1, 90]), stop_token_ids=[END]))
            coming += draw.sample([task, answers[-1]], 2)
        while coming or engine.busy:
            while coming and draw.random() < 0.4:
                engine.add(coming.pop())
            engine.runner.interrupt = draw.choice(["keeps", "loses"]) if draw.random() < 0.01 else None
            try:
                engine._step()
            except KeyboardInterrupt:
                assert not engine.scheduler.running
            check_pages(engine.scheduler)
        check_idle(engine)
        for task, labels in endings.items():
            assert task.done and task.result.probabilities == pytest.approx(
                expected_probabilities(task.prompt, labels), rel=1e-9, abs=0
            )
        assert all(one.result.tokens == expected_tokens(one, one.choices[0]) for one in answers)
        preemptions += engine.scheduler.preemptions
    assert preemptions > 10


@pytest.mark.parametrize("state", ["", *STATES])
@pytest.mark.parametrize("sharing", [True, False])
@pytest.mark.parametrize(
    ("format", "length", "again"), [("f16", 300, 0), ("q4", 300, 0), ("f16", 319, 0), ("q4", 319, 62)]
)
def test_the_prompt_is_computed_once(format, length, again, sharing, state):
    """But for its last page, where labels pass the end of a quantized one."""
    engine = make_engine(format, chunk=512, state=state, sharing=sharing)
    list(engine.run([Classifying(text(seed, length), labels_of([3] * 8)) for seed in range(6)]))
    assert engine.runner.computed_tokens == 6 * (length - 1 + 8 * 3 + 7 * again)


def test_nan_in_one_label_ends_the_others_too(monkeypatch):
    engine, task = make_engine(rows=1, state="rows"), Classifying(text(0, 100), labels_of([2, 2, 70]))
    monkeypatch.setattr("tests.engine.fake_runner.logprob", lambda *_: math.nan)
    assert next(engine.run([task])).result.error == NOT_FINITE
    check_idle(engine)
