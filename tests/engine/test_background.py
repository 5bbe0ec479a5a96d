"""The calls for asyncio."""

import asyncio
import inspect
import subprocess
import sys
import threading
from contextlib import aclosing
from dataclasses import replace

import pytest

from jaxinfer import CapacityError, InputError, JaxinferWarning
from jaxinfer.engine import background
from jaxinfer.engine.background import Job, Worker
from jaxinfer.engine.parallel import Replicas
from tests.engine.checks import check_idle
from tests.engine.test_core import make_engine, request, text
from tests.ops.backends import slow
from tests.server.serving import wait_for
from tests.test_llm import GREEDY, HELLO

LONG = replace(GREEDY, max_tokens=400)


def wait_until_idle(worker):
    wait_for(lambda: worker._thread is None)
    check_idle(worker.engine)


async def collect(chunks):
    return [chunk async for chunk in chunks]


def test_the_calls_share_one_batch_and_give_the_blocking_calls_results(tiny_llm, monkeypatch):
    expected = [*tiny_llm.generate(["a", "b"], GREEDY), *tiny_llm.chat(HELLO, GREEDY) * 2]
    engine, widths = tiny_llm.engine, []

    def step_once_all_are_there(step=engine.step):
        wait_for(lambda: widths or len(engine._inbox) == 4)
        widths.append(len(step()))

    async def calls():
        stream = collect(tiny_llm.astream(HELLO, GREEDY))
        return await asyncio.gather(tiny_llm.agenerate(["a", "b"], GREEDY), tiny_llm.achat(HELLO, GREEDY), stream)

    monkeypatch.setattr(engine, "step", step_once_all_are_there)
    texts, chats, chunks = asyncio.run(calls())
    assert [result.choices for result in (*texts, *chats, chunks[-1].result)] == [each.choices for each in expected]
    assert "".join(chunk.text for chunk in chunks) == expected[-1].text and widths[0] == 4
    assert inspect.iscoroutinefunction(tiny_llm.agenerate)
    wait_until_idle(tiny_llm._worker)


@pytest.mark.parametrize("way", ["agenerate", "astream", "break"])
def test_cancelling_frees_the_pages_and_spares_the_others(tiny_llm, monkeypatch, way):
    engine, added = tiny_llm.engine, []
    (expected,) = tiny_llm.generate("b", LONG)

    def is_cancelled(task):
        return task.done or (task, "cancelled") in list(engine._inbox)

    def step_once_until_cancelled(step=engine.step):
        wait_for(lambda: not added[0].choices[0].sampler.generated or is_cancelled(added[0]))
        step()

    async def first_chunk():
        async with aclosing(tiny_llm.astream("ac", LONG)) as chunks:
            await anext(chunks)

    async def calls():
        call = {
            "agenerate": lambda: tiny_llm.agenerate("ac", LONG),
            "astream": lambda: collect(tiny_llm.astream("ac", LONG)),
        }
        victim = asyncio.create_task(call.get(way, first_chunk)())
        await asyncio.to_thread(wait_for, lambda: added and added[0].choices[0].sampler.generated)
        other = asyncio.create_task(tiny_llm.agenerate("b", LONG))
        if way != "break":
            victim.cancel()
        return await other

    monkeypatch.setattr(engine, "add", lambda task, add=engine.add: (added.append(task), add(task)))
    monkeypatch.setattr(engine, "step", step_once_until_cancelled)
    assert asyncio.run(calls())[0].choices == expected.choices
    assert added[0].error == "cancelled" and len(added[0].result.tokens) == 1
    wait_until_idle(tiny_llm._worker)


def test_bad_prompts_and_failed_steps_are_reported_as_by_the_blocking_calls(tiny_llm, monkeypatch):
    with pytest.warns(JaxinferWarning, match="1 of 2"):
        long, good = asyncio.run(tiny_llm.agenerate([[1] * 600, "a"], GREEDY))
    assert "context" in long.error and good.error is None and asyncio.run(tiny_llm.achat([])) == []
    with pytest.raises(CapacityError):
        asyncio.run(collect(tiny_llm.astream([1] * 600)))
    with monkeypatch.context() as patch:
        patch.setattr(tiny_llm.engine.runner, "forward", lambda spans: 1 / 0)
        for call in (tiny_llm.agenerate("xy", GREEDY), collect(tiny_llm.astream("xy", GREEDY))):
            with pytest.raises(ZeroDivisionError):
                asyncio.run(call)
        wait_until_idle(tiny_llm._worker)
    assert asyncio.run(tiny_llm.agenerate("a", GREEDY))[0].choices == good.choices


@pytest.mark.parametrize("copies", [1, 2])
def test_tasks_are_built_as_the_queue_has_room_beside_a_blocking_call(monkeypatch, copies):
    monkeypatch.setattr(background, "QUEUE_LENGTH", 8)
    engine = make_engine() if copies == 1 else Replicas([make_engine(), make_engine()])
    worker, built = Worker(engine), []

    def tasks():
        for number in range(200):
            built.append(request(engine, text(number, 3)))
            yield built[-1]

    async def calls():
        blocking = asyncio.create_task(asyncio.to_thread(list, engine.run([request(engine, [1], max_tokens=300)])))
        ended = []
        async for task in worker.run(tasks()):
            ended.append(task)
            assert len(built) <= len(ended) + engine.rows + 8 + background.PORTION
        return ended + await blocking

    ended = asyncio.run(calls())
    assert len(set(ended)) == 201 and all(task.done and not task.error for task in ended)


def test_a_blocking_call_lets_the_next_in_line_step(monkeypatch):
    """Or a stream's chunks would wait until that call has ended."""
    engine, steppers = make_engine(), []
    rival = threading.Thread(target=engine.step)

    def step(step=engine._step):
        if not steppers:
            rival.start()
            wait_for(engine._next_in_line.locked)
        steppers.append(threading.current_thread())
        return step()

    monkeypatch.setattr(engine, "_step", step)
    list(engine.run([request(engine, [1], max_tokens=100)]))
    assert steppers.index(rival) == 1


def test_a_job_ends_when_its_loop_or_its_engine_closes():
    engine = make_engine()
    worker, orphan, late = Worker(engine), request(engine, [1], True, max_tokens=400), request(engine, [1], True)

    async def make_job():
        return Job([orphan])

    worker.submit(asyncio.run(make_job()))
    wait_until_idle(worker)
    assert orphan.error == "cancelled"
    engine.closed = True
    with pytest.raises(InputError, match="closed"):
        asyncio.run(collect(worker.stream(late)))


@slow
def test_the_process_waits_for_the_step_under_way_and_no_longer():
    program = """
import asyncio, threading, time
from jaxinfer.engine.background import Job, Worker
from jaxinfer.engine.requests import Task

class Endless:
    add = staticmethod(lambda task: None)
    cancel = staticmethod(Task.fail)
    stepping = threading.Event()
    def step(self):
        print("begin", flush=True); self.stepping.set(); time.sleep(0.2); print("end", flush=True)

async def submit():
    Worker(Endless()).submit(Job([Task([], [])]))
asyncio.new_event_loop().run_until_complete(submit())
Endless.stepping.wait()
"""
    assert subprocess.run([sys.executable, "-c", program], check=True, capture_output=True).stdout.endswith(b"end\n")
