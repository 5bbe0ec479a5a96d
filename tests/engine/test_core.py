"""The engine, scheduler, prefix cache and speculation together, on a runner that checks every read of the cache."""

import random
import threading
from dataclasses import replace

import pytest

from jaxinfer import SamplingParams, Tokenizer
from jaxinfer.config import CACHE_FORMATS
from jaxinfer.engine.core import Engine
from jaxinfer.engine.requests import Prompts
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.scheduling.room import Room
from jaxinfer.scheduling.speculation import PromptLookup
from jaxinfer.text.chat.template import ChatTemplate
from tests.engine.checks import check_idle, check_pages
from tests.engine.fake_runner import END, VOCABULARY, FakeRunner, expected_tokens

CONTEXT = 448
STATES = ["rows", "window", "rows and window"]


class SteadyLookup(PromptLookup):
    """It ignores measured times, so how much it drafts does not depend on the machine's load."""

    def timed(self, rows, drafted, seconds):
        self.drafted += drafted


def make_engine(
    format="f16", rows=4, chunk=128, pages=64, host=0, idle=64, sharing=True, speculator=None, state="", context=CONTEXT
):
    """`state` names what the model has beside pages. That gets the least room that a plan would give it."""
    format = CACHE_FORMATS[format]
    sizes = Sizes(format, rows, chunk, max(rows, 8), format.pages_for(context), pages, host, idle)
    if "rows" in state:
        sizes = replace(sizes, recurrent=Room(rows + 4, 4))
    if "window" in state:
        behind = 2 + format.sink_pages
        room = Room(rows * (behind + 2) + chunk // 64 + 4 * behind, 4 * behind)
        sizes = replace(sizes, window=room, window_reach=2)
    prompts = Prompts(ChatTemplate(Tokenizer(None, "fake")), VOCABULARY, context, {})
    return Engine(FakeRunner(sizes), prompts, sharing, speculator)


def request(engine, prompt, stream=False, **settings):
    return engine.prompts.completion(prompt, SamplingParams(**{"seed": 0, "max_tokens": 4, **settings}), stream=stream)


def text(seed, length):
    return random.Random(seed).choices(range(END), k=length)


@pytest.mark.parametrize(
    ("format", "state"), [("f16", ""), ("q4", ""), ("f16", "rows"), ("q4", "window"), ("q4", "rows and window")]
)
def test_random_arrivals_in_a_tight_pool_give_each_request_its_solo_answer(format, state):
    preemptions = reused = drafted = 0
    for seed in range(25):
        draw = random.Random(seed)
        least = CACHE_FORMATS[format].pages_for(CONTEXT)
        host = draw.choice([0, 0, 3])
        engine = make_engine(
            format,
            rows=draw.choice([1, 3, 8]),
            chunk=draw.choice([8, 37, 64, 200]),
            pages=least + draw.choice([0, 2, 12]) - host,
            host=host,
            idle=draw.choice([0, 3, 100]),
            sharing=draw.random() < 0.8,
            speculator=draw.choice([None, SteadyLookup(0.02)]),
            state=state,
        )
        coming, live, cancelled = [], [], set()
        for _ in range(12):
            stem = text(draw.randrange(2), draw.choice([0, 63, 64, 65, 128, 200]))
            prompt = stem + text(draw.randrange(3), draw.choice([1, 1, 30, 64, 150]))
            settings = {"seed": draw.randrange(3), "n": draw.choice([1, 1, 3]), "max_tokens": draw.choice([1, 40, 150])}
            coming.append(request(engine, prompt, draw.random() < 0.3, stop_token_ids=[END], **settings))
        while coming or engine.busy:
            while coming and draw.random() < 0.3:
                live.append(coming.pop())
                engine.add(live[-1])
            if live and draw.random() < 0.01 and not (victim := draw.choice(live)).done:
                cancelled.add(victim)
                engine.cancel(victim)
            engine.runner.interrupt = draw.choice(["keeps", "loses"]) if draw.random() < 0.01 else None
            try:
                engine._step()  # `step` would hand each of these thousands to another thread
            except KeyboardInterrupt:
                assert not engine.scheduler.running
            check_pages(engine.scheduler)
        check_idle(engine)
        for done in live:
            assert done.result.error == ("cancelled" if done in cancelled else None)
            for choice, final in zip(done.choices, done.result.choices, strict=True):
                expected = expected_tokens(done, choice)
                assert final.tokens == (expected[: len(final.tokens)] if done in cancelled else expected)
            reused += done.result.cached_tokens
        preemptions += engine.scheduler.preemptions
        drafted += engine.speculator.drafted if engine.speculator else 0
    assert preemptions > 50 and reused > 2000 and drafted > 2000


@pytest.mark.parametrize("state", ["", *STATES])
@pytest.mark.parametrize("format", ["f16", "q4"])
def test_a_prefix_is_computed_once_within_a_batch_between_calls_and_for_n_choices(format, state):
    engine, stem = make_engine(format, chunk=512, state=state), text(0, 200)
    batch = [request(engine, stem + text(i, 10), max_tokens=1) for i in range(1, 7)]
    list(engine.run(batch))
    assert sorted(done.result.cached_tokens for done in batch) == [0] + [192] * 5
    assert engine.runner.computed_tokens == 192 + 6 * 18
    for length, cached in ((193, 192), (192, 0 if "rows" in state else 128), (64, 0)):
        assert next(engine.run([request(engine, stem[:length])])).result.cached_tokens == cached
    before = engine.runner.computed_tokens
    list(engine.run([request(engine, text(9, 130), n=4, max_tokens=1)]))
    assert engine.runner.computed_tokens - before == 128 + 4 * 2


@pytest.mark.parametrize("state", ["", *STATES])
def test_the_next_turn_reuses_the_answer_too(state):
    engine = make_engine(state=state)
    first = next(engine.run([request(engine, text(0, 30), max_tokens=120)])).result
    second = next(engine.run([request(engine, first.prompt_tokens + first.tokens + [1, 2])])).result
    assert second.cached_tokens == 128


@pytest.mark.parametrize("state", ["", *STATES])
def test_interleaved_prefixes_are_grouped_so_that_a_small_cache_suffices(state):
    engine = make_engine(rows=1, idle=2, state=state)
    list(engine.run([request(engine, [*text(i % 3, 128), i], max_tokens=1) for i in range(12)]))
    assert engine.runner.computed_tokens == 3 * 128 + 12


def test_a_long_prompt_does_not_starve_decoding():
    engine = make_engine(chunk=64)
    talker, reader = request(engine, [1], max_tokens=400), request(engine, text(0, 400))
    engine.add(talker)
    engine.step()
    engine.add(reader)
    for _ in range(6):
        engine.step()
    assert engine.runner.steps[1:] == [[1, 63]] * 6 and len(talker.choices[0].sampler.generated) == 7


@pytest.mark.parametrize("shared", [0, 70])
def test_a_newcomer_does_not_wait_for_long_prompts(shared):
    engine = make_engine(chunk=32)
    first, second = request(engine, text(0, 400)), request(engine, text(1, 440))
    engine.add(first)
    engine.add(second)
    engine.step()
    newcomer = request(engine, [*second.prompt[:shared], 1, 2, 3], max_tokens=1)
    list(engine.run([newcomer]))
    # Half of each step is 16 tokens, so the shared page takes four.
    assert len(engine.runner.steps) - 1 == (5 if shared else 1) and newcomer.cached == shared // 64 * 64
    assert all(sum(step) == 32 for step in engine.runner.steps)


def test_short_prompts_do_not_starve_a_long_one_and_equal_ones_take_turns():
    engine = make_engine(chunk=64, rows=8)
    long = request(engine, text(0, 320), max_tokens=1)
    engine.add(long)
    for step in range(10):
        engine.add(request(engine, text(1 + step, 63), max_tokens=1))
        engine.step()
    assert long.done
    engine = make_engine(chunk=64)
    list(engine.run([request(engine, text(seed, 128), max_tokens=1) for seed in range(3)]))
    assert engine.runner.steps == [[64]] * 6


def test_freed_pages_are_used_again_before_new_ones():
    engine = make_engine(idle=0)
    for seed in range(5):
        list(engine.run([request(engine, text(seed, 150))]))
    assert set(engine.runner.pages) == {0, 1, 2}


def test_run_takes_tasks_only_as_places_come_free_and_cancels_when_closed():
    engine, built = make_engine(rows=2), []

    def tasks():
        while True:
            built.append(request(engine, [1], max_tokens=3 + len(built) % 5))
            yield built[-1]

    running = engine.run(tasks(), queue_length=3)
    for ended in range(1, 30):
        next(running)
        assert len(built) <= ended + 5
    running.close()
    assert built[-1].error == "cancelled"
    check_idle(engine)


def test_threads_share_the_engine():
    engine = make_engine(pages=12)
    requests = [request(engine, text(i % 2, 70 + i), max_tokens=100, stop_token_ids=[END]) for i in range(8)]
    threads = [threading.Thread(target=lambda one=one: list(engine.run([one]))) for one in requests]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(one.result.tokens == expected_tokens(one, one.choices[0]) for one in requests)
    check_idle(engine)


def test_an_exception_while_recording_ends_the_tasks_and_leaves_the_engine_usable(monkeypatch):
    engine = make_engine()
    unlucky = request(engine, text(0, 100), max_tokens=50)

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(unlucky.choices[0].output, "push", interrupt)
    with pytest.raises(KeyboardInterrupt):
        list(engine.run([unlucky]))
    assert unlucky.result.error == "a step of the engine failed"
    again = next(engine.run([request(engine, text(0, 100), max_tokens=50, stop_token_ids=[END])]))
    assert again.result.tokens == expected_tokens(again, again.choices[0])
    check_idle(engine)
