"""Real signals and real forks."""

import gc
import multiprocessing
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path

import pytest

from jaxinfer import LLM, SamplingParams, UnsupportedError, load_model
from jaxinfer.cli import main
from jaxinfer.process import hearing_ctrl_c
from tests.engine.checks import check_idle
from tests.engine.fake_runner import END, expected_tokens
from tests.engine.test_core import make_engine, request, text


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A shell's background job starts with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@hearing_ctrl_c()  # as `LLM` does; JAX's garbage-collector callback would drop one now and then
def test_ctrl_c_at_any_moment_spares_the_lock_and_another_threads_prompts():
    engine, draw, theirs, stop = make_engine(pages=24), random.Random(0), [], threading.Event()

    def other_user():
        while not stop.is_set():
            theirs.extend(engine.run([request(engine, text(len(theirs) % 3, 70), max_tokens=30, stop_token_ids=[END])]))

    other = threading.Thread(target=other_user, daemon=True)
    other.start()
    try:
        for _ in range(40):
            go = threading.Event()
            presser = threading.Thread(
                target=lambda go=go: (go.wait(), time.sleep(draw.random() / 100), press_ctrl_c())
            )
            presser.start()
            with suppress(KeyboardInterrupt):
                go.set()
                while True:
                    list(engine.run([request(engine, text(5, 70), max_tokens=30)]))
            presser.join()
    finally:
        stop.set()
        other.join(60)
    assert not other.is_alive() and theirs
    assert all(one.result.tokens == expected_tokens(one, one.choices[0]) and not one.error for one in theirs)
    assert engine._turn.acquire(timeout=60)


def test_ctrl_c_does_not_wait_for_the_step_and_the_step_is_not_lost(monkeypatch):
    engine, heard = make_engine(), threading.Event()
    mine, theirs = (request(engine, text(seed, 30), max_tokens=20, stop_token_ids=[END]) for seed in (0, 1))

    def slow_push(*arguments, push=mine.choices[0].output.push, **options):
        press_ctrl_c()
        assert heard.wait(60)
        return push(*arguments, **options)

    monkeypatch.setattr(mine.choices[0].output, "push", slow_push)
    engine.add(theirs)
    with pytest.raises(KeyboardInterrupt):
        list(engine.run([mine]))
    heard.set()
    engine.wait(lambda: theirs.done)
    assert mine.error == "cancelled" and theirs.result.tokens == expected_tokens(theirs, theirs.choices[0])
    assert engine.runner.computed_tokens == 30 + 30 + len(theirs.result.tokens) - 1
    check_idle(engine)


def test_ctrl_c_in_a_garbage_collector_callback_still_ends_the_start(tiny_folder, monkeypatch):
    def callback(*_):
        gc.callbacks.remove(callback)
        raise KeyboardInterrupt

    def slow_start(*_, **__):
        gc.callbacks.append(callback)
        gc.collect(0)
        time.sleep(30)
        pytest.fail("Ctrl-C was swallowed")

    hook = sys.unraisablehook
    monkeypatch.setattr("jaxinfer.llm.describe", slow_start)
    with pytest.raises(KeyboardInterrupt):
        LLM("any")
    monkeypatch.setattr("jaxinfer.llm.LLM", slow_start)
    assert main(["generate", str(tiny_folder), "Hi"]) == 130
    assert sys.unraisablehook is hook


def test_work_can_be_done_while_the_interpreter_exits():
    """As with `atexit.register(llm.close)`."""
    program = "import atexit, jaxinfer.process as i; atexit.register(i.uninterrupted, lambda: print('done'))"
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True, timeout=60) == "done\n"


def test_a_forked_child_is_told_to_use_spawn(tiny_llm, tiny_folder, tmp_path):
    params = SamplingParams(max_tokens=100, ignore_eos=True)
    stream = tiny_llm.stream("a", params)
    next(stream)

    def child():
        for call in (
            lambda: tiny_llm.generate("a"),
            lambda: list(stream),
            lambda: tiny_llm.save_prefix([1] * 64, tmp_path / "prefix"),
            lambda: LLM(tiny_folder),
            lambda: load_model(tiny_folder),
        ):
            with pytest.raises(UnsupportedError, match="spawn"):
                call()
        tiny_llm.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    with warnings.catch_warnings(action="ignore"):  # both Python and JAX warn of the fork
        process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
    assert len(list(stream)) == 99
