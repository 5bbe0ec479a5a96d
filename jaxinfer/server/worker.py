"""What the server adds to the engine's background thread: its log, and a status for each failure."""

import contextlib
import logging
from collections.abc import Iterator
from typing import TypeVar

from jaxinfer.engine import background
from jaxinfer.engine.requests import Request, Task
from jaxinfer.results import throughput, tokens_per_step

log = logging.getLogger("jaxinfer.server")
HUNG_UP = "the client hung up"
T = TypeVar("T", bound=Task)


class Job(background.Job[T]):
    """The tasks of one call."""

    def __init__(self, label: str, tasks: list[T]) -> None:
        super().__init__(tasks)
        self.label = label
        self.requests: list[Request] = [task for task in tasks if isinstance(task, Request)]  # those that generate

    @property
    def error_status(self) -> int:
        """Trying again cannot help a request whose own settings could not be followed. Other tasks have none."""
        return 500 if not self.requests or any(request.engine_failed for request in self.requests) else 400

    def ended(self) -> None:
        log.info("%s", self.summary())

    def summary(self) -> str:
        if not self.requests:
            tokens = sum(len(task.prompt) for task in self.tasks)
            return f"{self.label} | {len(self.tasks)} texts, {tokens} tokens | {self.error or 'done'}"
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


class Worker(background.Worker):
    @property
    def alive(self) -> bool:
        return not self.engine.closed

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.stop()

    def cancel(self, job: background.Job, reason: str = HUNG_UP) -> None:
        super().cancel(job, reason)

    def step_failed(self, error: BaseException) -> str:
        log.error("error: a step failed, and so do the requests under way", exc_info=error)
        return f"{super().step_failed(error)}; the server's log has the cause"
