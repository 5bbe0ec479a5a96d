"""How much work the prefix cache saves a model with recurrent state and windows, counted in computed tokens."""

import random
from itertools import takewhile
from operator import eq

import pytest

from jaxinfer import SamplingParams
from jaxinfer.config import PAGE_TOKENS
from jaxinfer.engine.requests import OPENING_TOKENS
from jaxinfer.scheduling.sequences import Mark
from jaxinfer.text.chat.template import ChatTemplate
from tests.engine.checks import scheduling
from tests.engine.test_core import STATES, make_engine, request, text
from tests.tiny_models import CHATML

# These letters have no merges, so an answer is encoded again as it was drawn.
LETTERS = SamplingParams(seed=0, max_tokens=100, logprobs=0, logit_bias=dict.fromkeys(b"wxyz", 50))
THINKING = CHATML.replace("assistant\n", "assistant\n<think>\n")


@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_a_ten_turn_chat_computes_each_turns_new_tokens_and_little_else(mixed_llm, monkeypatch, drops_reasoning):
    engine, draw, computed = mixed_llm.engine, random.Random(0), []
    forward = engine.runner.forward

    def counted(spans):
        computed[-1] += sum(len(span.tokens) for span in spans)
        return forward(spans)

    monkeypatch.setattr(engine.runner, "forward", counted)
    monkeypatch.setattr(
        engine.prompts, "template", ChatTemplate(mixed_llm.tokenizer, THINKING if drops_reasoning else None)
    )
    messages, before = [], []
    with scheduling(mixed_llm):
        for _ in range(10):
            messages.append({"role": "user", "content": "?" * draw.randrange(10, 150)})
            computed.append(0)
            (result,) = mixed_llm.chat(messages, LETTERS)
            new = len(result.prompt_tokens) - len(list(takewhile(bool, map(eq, before, result.prompt_tokens))))
            assert new <= computed[-1] <= new + PAGE_TOKENS + OPENING_TOKENS * drops_reasoning
            before = result.prompt_tokens + result.tokens
            messages.append({"role": "assistant", "content": "an answer" if drops_reasoning else result.text})
    with scheduling(mixed_llm, sharing=False):
        computed.append(0)
        assert mixed_llm.chat(messages[:-1], LETTERS)[0].choices == result.choices
    assert computed[-1] == len(result.prompt_tokens) > 1000


@pytest.mark.parametrize("state", STATES)
def test_tool_rounds_leave_the_snapshot_that_the_next_question_needs(state):
    """Templates keep reasoning between tool calls, and drop all of it once the user speaks again."""
    engine = make_engine(rows=1, state=state, context=4096)

    def cached(prompt, role):
        task = request(engine, prompt, max_tokens=100)
        task.sequences[0].ending = Mark.TOOL_RESULT if role == "tool" else Mark.PROMPT
        result = next(engine.run([task])).result
        return result.cached_tokens, prompt + result.tokens

    question = text(0, 300)
    _, history = cached(question, "user")
    for turn in range(1, 9):
        expected = (len(history) - 1) // PAGE_TOKENS * PAGE_TOKENS
        found, history = cached(history + text(turn, 150), "tool")
        assert found == expected
    assert cached(question + text(9, 100), "user")[0] == 256


@pytest.mark.parametrize("state", STATES)
def test_a_system_prompt_stays_cached_through_many_requests(state):
    engine, system = make_engine(rows=2, pages=200, idle=200, state=state, context=4096), text(0, 640)
    tasks = (request(engine, system + text(1 + i, 500), max_tokens=80) for i in range(12))
    found = [next(engine.run([task])).result.cached_tokens for task in tasks]
    assert found[2:] == [640] * 10  # the second request shows where they part


@pytest.mark.parametrize("state", STATES)
def test_a_second_question_on_a_long_text_reads_only_its_end(state):
    engine, document = make_engine(rows=1, state=state, context=4096), text(0, 2000)
    first, second = (next(engine.run([request(engine, document + text(seed, 100))])).result for seed in (1, 2))
    assert first.cached_tokens == 0 and second.cached_tokens >= 2000 - 4 * PAGE_TOKENS


def test_window_pages_do_not_grow_with_the_sequence():
    engine = make_engine(rows=1, chunk=64, sharing=False, state="window", context=4096)
    list(engine.run([request(engine, text(0, 2000), max_tokens=300)]))
    assert len(engine.runner.pages) == 36 and len(engine.runner.window_pages) <= 4
