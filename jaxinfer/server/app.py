"""The table of routes, and what stands around all of them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from jaxinfer.engine.core import BaseEngine
from jaxinfer.errors import CapacityError, JaxinferError
from jaxinfer.protocol.anthropic import MessagesReply, messages_call
from jaxinfer.protocol.calls import chat_call, completion_call
from jaxinfer.protocol.replies import ChatReply, CompletionReply
from jaxinfer.protocol.responses import ResponsesReply, responses_call
from jaxinfer.protocol.tokens import count_tokens, detokenize, tokenize
from jaxinfer.protocol.vectors import EmbeddingsCall, RerankCall
from jaxinfer.server.guards import Gate, Places, Refusal, json_response
from jaxinfer.server.metrics import CountRequests, Metrics
from jaxinfer.server.models import Models
from jaxinfer.server.routes import Generating, Reading, Service, Tokenizing
from jaxinfer.server.settings import Settings
from jaxinfer.server.worker import Worker


def build_app(engine: BaseEngine, settings: Settings) -> Starlette:
    worker, places = Worker(engine), Places(engine.rows + settings.max_queue)
    models, metrics = Models(settings, engine.prompts.context, engine.prompts.adapter_names), Metrics(engine, places)
    service = Service(engine.prompts, models, worker, places, metrics, settings.max_body_bytes)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        with worker.running():
            yield

    async def health(_: HttpRequest) -> Response:
        if not worker.alive:
            raise Refusal(503, "the engine has stopped; restart the server")
        return json_response({"status": "ok"})

    async def list_models(_: HttpRequest) -> Response:
        return json_response({"object": "list", "data": list(map(models.describe, models.all))})

    async def show_model(request: HttpRequest) -> Response:
        return json_response(models.describe(models.choose(request.path_params["name"])))

    posted = {
        "/v1/chat/completions": Generating(service, chat_call, ChatReply),
        "/v1/completions": Generating(service, lambda body, params, _: completion_call(body, params), CompletionReply),
        "/v1/responses": Generating(service, responses_call, ResponsesReply),
        "/v1/messages": Generating(service, messages_call, MessagesReply),
        "/v1/messages/count_tokens": Tokenizing(service, count_tokens),
        "/v1/embeddings": Reading(service, lambda body, prompts, model: EmbeddingsCall(body, prompts, model.pooling)),
        "/v1/rerank": Reading(service, lambda body, prompts, _: RerankCall(body, prompts)),
        "/tokenize": Tokenizing(service, tokenize),
        "/detokenize": Tokenizing(service, lambda body, prompts, *_: detokenize(body, prompts)),
    }
    routes = [
        *(Route(path, route, methods=["POST"]) for path, route in posted.items()),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", show_model),
        Route("/health", health),
        Route("/metrics", metrics.report),
    ]
    cors = Middleware(
        CORSMiddleware, allow_origins=settings.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
    )
    return Starlette(
        routes=routes,
        middleware=[
            Middleware(CountRequests, metrics, {route.path for route in routes}),
            cors,
            Middleware(Gate, settings),
        ],
        exception_handlers=dict.fromkeys((Refusal, JaxinferError, HTTPException, Exception), _error_response),
        lifespan=lifespan,
    )


async def _error_response(request: HttpRequest, error: Exception) -> Response:
    if isinstance(error, JaxinferError):
        error = Refusal(400, str(error), "context_length_exceeded" if isinstance(error, CapacityError) else None)
    elif isinstance(error, HTTPException):
        routes = ", ".join(
            f"{min(route.methods)} {route.path}" for route in request.app.routes if not route.param_convertors
        )
        error = Refusal(error.status_code, f"{error.detail}; the routes are {routes}")
    elif not isinstance(error, Refusal):
        error = Refusal(500, "the server failed; its log has the cause")
    return error.response(request.scope)
