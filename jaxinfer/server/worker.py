"""The thread that steps the engine, and the jobs through which the event loop follows it."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Iterator

from jaxinfer.engine.core import BaseEngine
from jaxinfer.engine.requests import Request
from jaxinfer.results import Chunk, throughput, tokens_per_step

log = logging.getLogger("jaxinfer.server")
HUNG_UP = "the client hung up"


class Job:
    """The requests of one call. It is made on the event loop, and the worker wakes it from its own thread."""

    def __init__(self, label: str, requests: list[Request]) -> None:
        self.label, self.requests = label, requests
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()

    @property
    def done(self) -> bool:
        return all(request.done for request in self.requests)

    @property
    def error(self) -> str | None:
        return next((request.error for request in self.requests if request.error), None)

    @property
    def error_status(self) -> int:
        """Trying again cannot help a request whose own settings could not be followed."""
        return 500 if any(request.engine_failed for request in self.requests) else 400

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
            self._loop.call_soon_threadsafe(self._news.set)

    async def wait(self, seconds: float | None = None) -> bool:
        """Whether there was news in time."""
        try:
            async with asyncio.timeout(seconds):
                await self._news.wait()
        except TimeoutError:
            return False
        self._news.clear()
        return True

    def new_chunks(self) -> Iterator[tuple[int, Chunk]]:
        for place, request in enumerate(self.requests):
            while request.chunks:
                yield place, request.chunks.popleft()

    def summary(self) -> str:
        results = [request.result for request in self.requests if request.result]
        choices = [choice for result in results for choice in result.choices]
        prefill, decode = (
            f"{tokens / seconds:.1f} tokens/s" if tokens and seconds else "no speed"
            for tokens, seconds in throughput(results).values()
        )
        return (
            f"{self.label} | prompt {sum(len(result.prompt_tokens) for result in results)} tokens, "
            f"{sum(result.cached_tokens for result in results)} cached, {prefill} | "
            f"generated {sum(len(choice.tokens) for choice in choices)} tokens, {decode}, "
            f"{tokens_per_step(results):.2f} tokens/step | "
            + (self.error or ", ".join(sorted({choice.finish_reason for choice in choices})))
        )


class Worker:
    def __init__(self, engine: BaseEngine) -> None:
        self._engine = engine
        self._jobs: dict[Job, None] = {}
        self._work, self._stopping = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="jaxinfer-engine", daemon=True)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and not self._engine.closed

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._thread.start()
        try:
            yield
        finally:
            self._stopping = True
            self._work.set()
            self._thread.join()

    def submit(self, job: Job) -> None:
        self._jobs[job] = None
        for request in job.requests:
            self._engine.add(request)
        self._work.set()

    def cancel(self, job: Job, reason: str = HUNG_UP) -> None:
        for request in job.requests:
            self._engine.cancel(request, reason)
        self._work.set()

    def _run(self) -> None:
        while not self._stopping:
            if not self._engine.busy:
                self._work.wait()
            self._work.clear()
            try:
                if self._engine.busy:
                    self._engine.step()
            except BaseException as error:  # a panic in a Rust library is no Exception
                log.exception("error: a step failed, and so do the requests under way")
                for job in list(self._jobs):
                    self.cancel(job, f"the engine failed ({type(error).__name__}); the server's log has the cause")
            self._publish()

    def _publish(self) -> None:
        for job in list(self._jobs):
            if done := job.done:
                del self._jobs[job]
                log.info("%s", job.summary())
            if done or any(request.chunks for request in job.requests):
                job.wake()
