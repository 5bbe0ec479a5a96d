"""The thread that steps the engine for asyncio, and the jobs through which an event loop follows it."""

import asyncio
import atexit
import threading
from collections.abc import AsyncGenerator, Iterator
from itertools import islice
from typing import Generic, TypeVar

from jaxinfer.engine.core import QUEUE_LENGTH, BaseEngine
from jaxinfer.engine.requests import Request, Task
from jaxinfer.results import Chunk

PORTION = 32  # tasks that `Worker.run` builds before it hands them to the engine
T = TypeVar("T", bound=Task)


class Job(Generic[T]):
    """Tasks that one coroutine waits for. It is made on the event loop, and the worker wakes it from its own thread."""

    def __init__(self, tasks: list[T], news: asyncio.Event | None = None) -> None:
        """Jobs that share their `news` can be waited for together."""
        self.tasks = tasks
        self.failure: BaseException | None = None  # of the step that ended it
        self._loop, self._news = asyncio.get_running_loop(), news or asyncio.Event()

    @property
    def done(self) -> bool:
        return all(task.done for task in self.tasks)

    @property
    def error(self) -> str | None:
        return next((task.error for task in self.tasks if task.error), None)

    @property
    def has_chunks(self) -> bool:
        return any(isinstance(task, Request) and task.chunks for task in self.tasks)

    def new_chunks(self) -> Iterator[tuple[int, Chunk]]:
        """What its streamed requests have written since the last call, each with its request's place."""
        for place, task in enumerate(self.tasks):
            while isinstance(task, Request) and task.chunks:
                yield place, task.chunks.popleft()

    async def wait(self, seconds: float | None = None) -> bool:
        """Whether there was news in time: it has ended, or has chunks."""
        try:
            async with asyncio.timeout(seconds):
                await self._news.wait()
        except TimeoutError:
            return False
        self._news.clear()
        return True

    def wake(self) -> bool:
        """False if its loop has closed, so that nobody waits."""
        try:
            self._loop.call_soon_threadsafe(self._news.set)
        except RuntimeError:
            return False
        return True

    def ended(self) -> None:
        """The worker's thread calls this once, when every task is done."""


class Worker:
    """Its thread lives while there are jobs. They share the batch with other loops' jobs and blocking calls."""

    def __init__(self, engine: BaseEngine) -> None:
        self.engine = engine
        self._jobs: dict[Job, None] = {}
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def submit(self, job: Job) -> None:
        for task in job.tasks:
            self.engine.add(task)
        with self._starting:
            self._jobs[job] = None
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._step_until_idle, name="jaxinfer-engine", daemon=True)
                self._thread.start()

    def cancel(self, job: Job, reason: str = "cancelled") -> None:
        """Frees its pages, at the latest after the step that is under way. A job that is done stays as it is."""
        for task in job.tasks:
            self.engine.cancel(task, reason)

    def stop(self) -> None:
        """Cancels every job, and waits for the thread."""
        for job in list(self._jobs):
            self.cancel(job)
        if thread := self._thread:
            thread.join()

    async def run(self, tasks: Iterator[T]) -> AsyncGenerator[T, None]:
        """`BaseEngine.run` for asyncio. A thread builds the tasks, so that tokenizing does not hold up the loop."""
        news, live = asyncio.Event(), dict[Job[T], None]()
        room, has_more = self.engine.rows + QUEUE_LENGTH, True
        try:
            while has_more or live:
                if has_more and room > 0:
                    portion = await asyncio.to_thread(list, islice(tasks, PORTION))
                    has_more = len(portion) == PORTION
                    for task in portion:
                        live[job := Job([task], news)] = None
                        room -= len(task.sequences)
                        self.submit(job)
                    continue
                await news.wait()
                news.clear()
                for job in [job for job in live if job.done]:
                    if job.failure:
                        raise job.failure
                    del live[job]
                    room += len(job.tasks[0].sequences)
                    yield job.tasks[0]
        finally:
            for job in live:
                self.cancel(job)

    async def stream(self, request: Request) -> AsyncGenerator[Chunk, None]:
        job, done = Job([request]), False
        try:
            self.submit(job)
            while not done:
                await job.wait()
                done = job.done  # read first: every chunk is there by the time this is true
                for _, chunk in job.new_chunks():
                    if job.failure:
                        raise job.failure
                    yield chunk
        finally:
            self.cancel(job)

    def step_failed(self, error: BaseException) -> str:
        """The error that the jobs under way end with."""
        return f"the engine failed ({type(error).__name__})"

    def _step_until_idle(self) -> None:
        at_exit = atexit.register(lambda: self.stop())  # a thread that is still inside JAX then aborts the process
        try:
            while self._publish():
                self._step()
        finally:
            atexit.unregister(at_exit)

    def _step(self) -> None:
        try:
            self.engine.step()
        except BaseException as error:  # a panic in a Rust library is no Exception
            reason = self.step_failed(error)
            for job in list(self._jobs):
                job.failure = None if job.done else error
                self.cancel(job, reason)

    def _publish(self) -> bool:
        """Wakes the jobs that have news. Once none is left it returns false, and the next job starts a new thread."""
        for job in list(self._jobs):
            if done := job.done:
                del self._jobs[job]
                job.ended()
            if (done or job.has_chunks) and not job.wake():
                self.cancel(job)
        with self._starting:
            if not self._jobs:
                self._thread = None
            return bool(self._jobs)
