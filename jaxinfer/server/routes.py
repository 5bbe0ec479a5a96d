"""The routes that take a JSON body. All go through `JsonRoute`, and so through the same limits and cancellation."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from jaxinfer.engine import background
from jaxinfer.engine.reading.vectors import Embedding, Reranking
from jaxinfer.engine.requests import Prompts, Request
from jaxinfer.protocol.calls import Call
from jaxinfer.protocol.fields import Json, read_body
from jaxinfer.protocol.replies import Reply, written
from jaxinfer.protocol.vectors import TextsCall
from jaxinfer.results import Result
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.server.guards import SHUTTING_DOWN, Places, Refusal, bounded_body, json_response
from jaxinfer.server.metrics import Metrics
from jaxinfer.server.models import Model, Models
from jaxinfer.server.worker import Job, Worker, log
from jaxinfer.text.tokenizer import Tokenizer

KEEP_ALIVE_SECONDS = 15  # a long prompt or tool call can take minutes, and proxies drop a silent stream
PORTION = 32  # of one request's texts, that are in the engine at once
STREAMED_REPLY = "jaxinfer.reply"  # a key of the ASGI scope, for ending a stream from outside


@dataclass(frozen=True)
class Service:
    """What the routes of one server share."""

    prompts: Prompts
    models: Models
    worker: Worker
    places: Places
    metrics: Metrics
    max_body_bytes: int


@dataclass
class JsonRoute(ABC):
    """It is plain ASGI, so that a place is held and a hang-up noticed up to the last byte."""

    service: Service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.service.places.take(1):
            try:
                data = await bounded_body(HttpRequest(scope, receive), self.service.max_body_bytes)
            except ClientDisconnect:
                return
            body = await asyncio.to_thread(read_body, data)
            await self.answer(body, self.service.models.choose(body.get("model")), scope, receive, send)

    @abstractmethod
    async def answer(self, body: Json, model: Model, scope: Scope, receive: Receive, send: Send) -> None: ...


@dataclass
class Tokenizing(JsonRoute):
    """A route that needs no weights. `work` returns the reply, and the fields that it ignored."""

    work: Callable[[Json, Prompts, SamplingParams, Mapping[str, Any]], tuple[Json, list[str]]]

    async def answer(self, body: Json, model: Model, scope: Scope, receive: Receive, send: Send) -> None:
        reply, ignored = await asyncio.to_thread(
            self.work, body, self.service.prompts, model.defaults, model.template_args
        )
        _report_ignored(ignored)
        response = await asyncio.to_thread(json_response, reply)
        await response(scope, receive, send)


@dataclass
class Generating(JsonRoute):
    """`read` translates an API's request into a `Call`, and `reply` translates the outcome back."""

    read: Callable[[Json, SamplingParams, Mapping[str, Any]], Call]
    reply: Callable[[Call, list[Request], str, Tokenizer], Reply]

    async def answer(self, body: Json, model: Model, scope: Scope, receive: Receive, send: Send) -> None:
        prompts, places = self.service.prompts, self.service.places
        call = await asyncio.to_thread(self.read, body, model.defaults, model.template_args)
        _report_ignored(call.ignored)
        if (sequences := len(call.prompts) * call.params.n) > places.total:
            raise Refusal(400, f"n times the prompts is {sequences}; this server takes {places.total} at once")
        with places.take(sequences - 1):
            requests = await asyncio.to_thread(call.requests, prompts)
            job = _CountedJob(f"POST {scope['path']}", requests, partial(self.service.metrics.record, model.name))
            reply = self.reply(call, requests, model.name, prompts.tokenizer)
            send_reply = _stream if call.stream else _send_whole
            with _submitted(job, self.service.worker):
                await _until_hang_up(send_reply(job, reply, scope, receive, send), receive)


@dataclass
class Reading(JsonRoute):
    """Embeds or reranks. The texts run a portion at a time, so that many neither fill the queue nor hold up others."""

    read: Callable[[Json, Prompts, Model], TextsCall]

    async def answer(self, body: Json, model: Model, scope: Scope, receive: Receive, send: Send) -> None:
        places = self.service.places
        call = await asyncio.to_thread(self.read, body, self.service.prompts, model)
        _report_ignored(call.ignored)

        async def run_and_send() -> None:
            results: list[Any] = []
            while len(results) < len(call.ids):
                # It has one place already, so it is never refused midway. It leaves half of all places to others.
                spare = max(0, places.total // 2 - places.taken)
                portion = call.ids[len(results) :][: min(PORTION, 1 + spare)]
                with places.take(len(portion) - 1):
                    results += await self._run(list(map(call.task, portion)), model)
            log.info("POST %s | %d texts, %d tokens", scope["path"], len(results), call.tokens)
            response = await asyncio.to_thread(lambda: json_response(call.reply(results, model.name)))
            await response(scope, receive, send)

        await _until_hang_up(run_and_send(), receive)

    async def _run(self, tasks: list[Embedding | Reranking], model: Model) -> list[Any]:
        adapter = self.service.prompts.adapter(model.defaults.lora)
        with _submitted(job := background.Job([task.with_adapter(adapter) for task in tasks]), self.service.worker):
            while not job.done:
                await job.wait()
        if job.error:
            raise Refusal(500, job.error)
        self.service.metrics.count_prompt(model.name, sum(len(task.prompt) for task in tasks))
        return await asyncio.to_thread(lambda: [task.result for task in tasks])


class _CountedJob(Job):
    """A cancelled request may end after its route has returned, so the job counts it, and not the route."""

    def __init__(self, label: str, requests: list[Request], record: Callable[[list[Result]], None]) -> None:
        super().__init__(label, requests)
        self._record = record

    def ended(self) -> None:
        self._record([request.result for request in self.tasks if request.result])
        super().ended()


@contextmanager
def _submitted(job: background.Job, worker: Worker) -> Iterator[None]:
    """However the block is left, the job does not go on."""
    worker.submit(job)
    try:
        yield
    except asyncio.CancelledError:
        worker.cancel(job, SHUTTING_DOWN)
        raise
    finally:
        worker.cancel(job)


def _report_ignored(names: list[str]) -> None:
    for name in names:
        _report_once(name)


@lru_cache(256)
def _report_once(name: str) -> None:
    log.warning("warning: requests have the field %a, which is not known and is ignored", name)


async def _until_hang_up(answer: Coroutine[Any, Any, None], receive: Callable[[], Awaitable[Any]]) -> None:
    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    answering, listening = asyncio.create_task(answer), asyncio.create_task(hang_up())
    try:
        await asyncio.wait((answering, listening), return_when=asyncio.FIRST_COMPLETED)
        if answering.done():
            answering.result()
    finally:
        answering.cancel()
        listening.cancel()


async def _send_whole(job: Job, reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
    while not job.done:
        await job.wait()
    if job.error:
        raise Refusal(job.error_status, job.error)
    response = await asyncio.to_thread(lambda: json_response(reply.whole()))
    await response(scope, receive, send)


async def _stream(job: Job, reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
    scope[STREAMED_REPLY] = reply
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    await StreamingResponse(_events(job, reply), headers=headers, media_type="text/event-stream").stream_response(send)


async def _events(job: Job, reply: Reply) -> AsyncIterator[str]:
    if opening := written(reply.opening()):
        yield opening
    done, write_by = False, time.monotonic() + KEEP_ALIVE_SECONDS
    while not done:
        await job.wait(write_by - time.monotonic())
        done = job.done  # read first: every chunk is there by the time this is true
        chunks = list(job.new_chunks())
        if job.error:
            yield written(reply.failure(job.error_status, job.error))
            return
        events = written(event for place, chunk in chunks for event in reply.events(place, chunk))
        if events or time.monotonic() >= write_by:  # the chunks of a tool call make no events until it is whole
            yield events or ": waiting\n\n"
            write_by = time.monotonic() + KEEP_ALIVE_SECONDS
    yield written(reply.closing())
