"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from jaxinfer.engine.core import BaseEngine
from jaxinfer.engine.requests import Prompts
from jaxinfer.errors import CapacityError, JaxinferError
from jaxinfer.protocol.calls import Call, chat_call, completion_call, read_body
from jaxinfer.protocol.replies import Json, Reply, error_body, start_reply
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.server.guards import SHUTTING_DOWN, Gate, Places, Refusal, bounded_body, json_response
from jaxinfer.server.settings import Settings
from jaxinfer.server.worker import Job, Worker, log

KEEP_ALIVE_SECONDS = 15  # a long prompt can take minutes, and proxies drop a silent stream
_ROUTES = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"


def build_app(engine: BaseEngine, settings: Settings) -> Starlette:
    worker, places = Worker(engine), Places(engine.rows + settings.max_queue)
    model = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "jaxinfer"}
    model["max_model_len"] = engine.prompts.context

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        with worker.running():
            yield

    async def health(_: HttpRequest) -> Response:
        if not worker.alive:
            raise Refusal(503, "the engine has stopped; restart the server")
        return json_response({"status": "ok"})

    async def models(request: HttpRequest) -> Response:
        return json_response(model if request.path_params else {"object": "list", "data": [model]})

    generation = partial(_Generation, engine.prompts, settings, worker, places)
    cors = Middleware(
        CORSMiddleware, allow_origins=settings.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
    )
    return Starlette(
        routes=[
            Route(
                "/v1/chat/completions",
                generation(partial(chat_call, template_args=settings.template_args)),
                methods=["POST"],
            ),
            Route("/v1/completions", generation(completion_call), methods=["POST"]),
            Route("/v1/models", models),
            Route("/v1/models/{name:path}", models),
            Route("/health", health),
        ],
        middleware=[cors, Middleware(Gate, settings)],
        exception_handlers=dict.fromkeys((Refusal, JaxinferError, HTTPException, Exception), _error_response),
        lifespan=lifespan,
    )


async def _error_response(request: HttpRequest, error: Exception) -> Response:
    if isinstance(error, JaxinferError):
        error = Refusal(400, str(error), "context_length_exceeded" if isinstance(error, CapacityError) else None)
    elif isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}; the routes are {_ROUTES}")
    elif not isinstance(error, Refusal):
        error = Refusal(500, "the server failed; its log has the cause")
    return error.response(request.scope)


@dataclass
class _Generation:
    """A route that generates. It is plain ASGI, so that a place is held and a hang-up noticed up to the last byte."""

    prompts: Prompts
    settings: Settings
    worker: Worker
    places: Places
    read: Callable[[Json, SamplingParams], Call]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.places.take(1):
            try:
                data = await bounded_body(HttpRequest(scope, receive), self.settings.max_body_bytes)
            except ClientDisconnect:
                return
            call = await asyncio.to_thread(lambda: self.read(read_body(data), self.settings.defaults))
            for name in call.ignored:
                _report_ignored(name)
            if (sequences := len(call.prompts) * call.params.n) > self.places.total:
                raise Refusal(400, f"n times the prompts is {sequences}; this server takes {self.places.total} at once")
            with self.places.take(sequences - 1):
                job = Job(f"POST {scope['path']}", await asyncio.to_thread(call.requests, self.prompts))
                reply = start_reply(call, job.requests, self.settings.name, self.prompts.tokenizer)
                self.worker.submit(job)
                try:
                    answer = _stream(job, reply, send) if call.stream else _send_whole(job, reply, scope, receive, send)
                    await _until_hang_up(answer, receive)
                except asyncio.CancelledError:
                    self.worker.cancel(job, SHUTTING_DOWN)
                    raise
                finally:
                    self.worker.cancel(job)


@lru_cache(256)
def _report_ignored(name: str) -> None:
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


async def _stream(job: Job, reply: Reply, send: Send) -> None:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    await StreamingResponse(_events(job, reply), headers=headers, media_type="text/event-stream").stream_response(send)


async def _events(job: Job, reply: Reply) -> AsyncIterator[str]:
    def written(event: Json) -> str:
        return f"data: {json.dumps(event)}\n\n"

    done = False
    while not done:
        if not await job.wait(KEEP_ALIVE_SECONDS):
            yield ": waiting\n\n"
        done = job.done  # read first: every chunk is there by the time this is true
        chunks = list(job.new_chunks())
        if job.error:
            yield written(error_body(job.error_status, job.error))
            return
        if events := [event for place, chunk in chunks for event in reply.events(place, chunk)]:
            yield "".join(map(written, events))
    if reply.call.stream_usage:
        yield written(reply.usage_event())
    yield "data: [DONE]\n\n"
