"""Dealing tasks among engines, on runners that check every read of the cache."""

import threading

import pytest

from jaxinfer import InputError
from jaxinfer.engine.parallel import Replicas
from tests.engine.checks import check_idle
from tests.engine.test_core import make_engine, request, text


@pytest.fixture
def replicas():
    replicas = Replicas([make_engine() for _ in range(3)])
    yield replicas
    while replicas.busy:
        replicas.step()
    for engine in replicas.engines:
        check_idle(engine)
    assert not replicas._assigned


def requests(engine, count):
    return [request(engine, text(i, 5 + 60 * (i % 3)), max_tokens=20, seed=i) for i in range(count)]


def test_every_copy_works_and_results_are_those_of_one(replicas):
    alone = make_engine()
    expected, dealt = requests(alone, 30), requests(replicas, 30)
    list(alone.run(expected))
    assert set(replicas.run(dealt, queue_length=2)) == set(dealt)
    assert [task.result.tokens for task in dealt] == [task.result.tokens for task in expected]
    assert all(engine.runner.computed_tokens > alone.runner.computed_tokens / 10 for engine in replicas.engines)


def test_a_slow_copy_holds_up_no_other(replicas, monkeypatch):
    going, slow = threading.Event(), replicas.engines[0]
    step = slow.step
    monkeypatch.setattr(slow, "step", lambda: going.wait() and step())
    first, *others = tasks = requests(replicas, 3)
    running = replicas.run(tasks)
    try:
        assert {next(running), next(running)} == set(others)
    finally:
        going.set()
    assert list(running) == [first]


def test_a_failing_step_raises_and_cancels_the_rest(replicas, monkeypatch):
    tasks = requests(replicas, 2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(replicas.engines[1].runner, "forward", lambda spans: 1 / 0)
        list(replicas.run(tasks))
    assert tasks[1].error == "cancelled"
    assert not any(task.error for task in replicas.run(requests(replicas, 6)))


def test_a_lone_conversation_stays_with_its_prefix(replicas):
    results = [next(replicas.run([request(replicas, text(0, length))])).result for length in (100, 200, 300)]
    assert [result.cached_tokens for result in results] == [0, 64, 192]


def test_closing_ends_every_copys_tasks():
    replicas = Replicas([make_engine() for _ in range(2)])
    for engine in replicas.engines:
        engine.runner.close = lambda: None
    tasks = requests(replicas, 4)
    for task in tasks:
        replicas.add(task)
    replicas.step()
    replicas.close()
    assert {task.error for task in tasks} == {"the LLM was closed"}
    with pytest.raises(InputError, match="closed"):
        replicas.step()
