"""What `/metrics` reports to Prometheus."""

from collections.abc import Callable, Collection, Iterable
from typing import cast

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxinfer.engine.core import BaseEngine, Engine
from jaxinfer.engine.parallel import Replicas
from jaxinfer.results import Result
from jaxinfer.server.guards import Places

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000)
_HUNG_UP = 499  # nginx's status for a client that left before the reply began


class Metrics:
    """Each server has its own registry, so that several can share a process."""

    def __init__(self, engine: BaseEngine, places: Places) -> None:
        self._registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"jaxinfer_{name}", meaning, labels, registry=self._registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"jaxinfer_{name}", meaning, ["model"], registry=self._registry, buckets=_SECONDS)

        self.requests = counter("requests", "HTTP requests that have ended.", "route", "status")
        self._answers = counter("answers", "Choices that have ended.", "model", "finish_reason")
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached ones included.", "model")
        self._cached = counter("cached_tokens", "Prompt tokens that came from the prefix cache.", "model")
        self._generated = counter("generated_tokens", "Tokens written.", "model")
        self._queue = histogram("queue_seconds", "Time that a prompt waited for the batch.")
        self._first_token = histogram("first_token_seconds", "Time to a prompt's first token, waiting included.")
        self._answer = histogram("answer_seconds", "Time to a prompt's last token, waiting included.")
        self._watch(engine, places)

    def _watch(self, engine: BaseEngine, places: Places) -> None:
        copies = engine.engines if isinstance(engine, Replicas) else [cast(Engine, engine)]

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(f"jaxinfer_{name}", meaning, registry=self._registry).set_function(read)

        def running() -> int:
            return sum(len(copy.scheduler.running) for copy in copies)

        def cache_usage() -> float:
            stores = [copy.scheduler.store for copy in copies]
            return sum(store.held for store in stores) / sum(store.total for store in stores)

        gauge("sequences_running", "Sequences in the batch.", running)
        gauge("sequences_waiting", "Sequences accepted and not in the batch.", lambda: max(0, places.taken - running()))
        gauge("cache_usage_ratio", "The share of the KV cache's pages that sequences hold.", cache_usage)

    def record(self, model: str, results: Iterable[Result]) -> None:
        for result in results:
            for choice in result.choices:
                self._answers.labels(model, choice.finish_reason).inc()
                self._generated.labels(model).inc(len(choice.tokens))
            if (timings := result.timings).started:
                self.count_prompt(model, len(result.prompt_tokens), result.cached_tokens)
                self._queue.labels(model).observe(timings.queued)
            if not result.error:
                self._first_token.labels(model).observe(timings.queued + timings.prefill)
                self._answer.labels(model).observe(timings.queued + timings.prefill + timings.decode)

    def count_prompt(self, model: str, tokens: int, cached: int = 0) -> None:
        self._prompt.labels(model).inc(tokens)
        self._cached.labels(model).inc(cached)

    async def report(self, _: Request) -> Response:
        return Response(generate_latest(self._registry), media_type="text/plain; version=0.0.4")


class CountRequests:
    """Middleware. Paths other than `routes` share one label, or callers could make as many series as they like."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Collection[str]) -> None:
        self._app, self._metrics, self._routes = app, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        status = None

        async def noting_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting_send)
        except Exception:
            status = 500
            raise
        finally:
            route = scope["path"] if scope["path"] in self._routes else "other"
            self._metrics.requests.labels(route, status or _HUNG_UP).inc()
