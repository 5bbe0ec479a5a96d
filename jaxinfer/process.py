"""Ctrl-C and fork, the two things that can befall a process in the middle of the engine's work.

Python raises KeyboardInterrupt in the main thread only, between any two of its instructions. No `try` can make a step
safe from that, so the main thread hands its steps to another thread and only waits.

JAX's threads do not survive a fork, so a child that computes would wait for them for ever.
"""

import _thread
import atexit
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from jaxinfer.errors import UnsupportedError

T = TypeVar("T")
_POLL_SECONDS = 0.1  # a signal that reaches another thread does not wake the main one
_RESEND_SECONDS = 0.02

# Unlike the queues and futures that are written in Python, a SimpleQueue cannot be left locked by an interrupt.
_jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
_helper: threading.Thread | None = None
_jax_was_running = False


def uninterrupted(work: Callable[[], T]) -> T:
    """Returns `work()`. Ctrl-C is raised here at once, while the work goes on to its end in the background."""
    if threading.current_thread() is not threading.main_thread() or not _has_helper():
        return work()
    outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def job() -> None:
        try:
            outcome.put((work(), None))
        except BaseException as error:
            outcome.put((None, error))

    _jobs.put(job)
    while True:
        with suppress(Empty):
            result, error = outcome.get(timeout=_POLL_SECONDS)
            break
    if error is not None:
        raise error
    return result  # type: ignore[no-any-return]


def _has_helper() -> bool:
    """Starts it if need be. As the interpreter exits, threads first cannot start and then no longer run."""
    global _helper

    def serve() -> None:
        while True:
            _jobs.get()()

    if sys.is_finalizing():
        return False
    if _helper is None or not _helper.is_alive():  # a forked child inherits no thread
        _helper = threading.Thread(target=serve, name="jaxinfer-steps", daemon=True)
        try:
            _helper.start()
        except RuntimeError:
            return False
    return True


@atexit.register
def _finish_interrupted_work() -> None:
    """A thread that is still inside JAX when the interpreter shuts down aborts the process."""
    if _helper is not None and _helper.is_alive():
        uninterrupted(lambda: None)


@contextmanager
def hearing_ctrl_c() -> Iterator[None]:
    """Sends Ctrl-C again when it lands where Python drops exceptions, as in JAX's garbage-collector callback."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = sys.unraisablehook

    def hook(dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt:
            _thread.start_new_thread(_resend, ())  # `threading` takes locks that the interrupted code may hold
        else:
            previous(dropped)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = previous


def _resend() -> None:
    time.sleep(_RESEND_SECONDS)  # until the main thread has left the hook, which would drop it as well
    if os.name == "posix":
        os.kill(os.getpid(), signal.SIGINT)  # a real signal also ends a wait
    else:
        _thread.interrupt_main()


@contextmanager
def without_collecting() -> Iterator[None]:
    """For importing JAX, where the garbage collector would take a fifth of the time and find next to nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def inherited_jax() -> bool:
    """Whether this process was forked from one that had started JAX."""
    return _jax_was_running


def refuse_if_forked() -> None:
    if _jax_was_running:
        raise UnsupportedError(
            "this process was forked from one that had started JAX, which does not survive a fork; start workers with "
            "multiprocessing.get_context('spawn') and load the model in each, or share one LLM between threads"
        )


def _note_fork() -> None:
    global _jax_was_running
    # Importing JAX starts nothing. Its first use makes a client for each platform.
    _jax_was_running = bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
