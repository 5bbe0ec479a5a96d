"""What the server adds to the engine's background thread: its log, and a status for each failure."""

import contextlib
import logging
from collections.abc import Iterator

from jaxinfer.engine import background
from jaxinfer.engine.requests import Request
from jaxinfer.results import throughput, tokens_per_step

log = logging.getLogger("jaxinfer.server")
HUNG_UP = "the client hung up"


class Job(background.Job[Request]):
    """The requests of one call."""

    def __init__(self, label: str, requests: list[Request]) -> None:
        super().__init__(requests)
        self.label = label

    @property
    def error_status(self) -> int:
        """Trying again cannot help a request whose own settings could not be followed."""
        return 500 if self.failure or any(request.engine_failed for request in self.tasks) else 400

    def ended(self) -> None:
        log.info("%s", self.summary())

    def summary(self) -> str:
        results = [request.result for request in self.tasks if request.result]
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
