"""Who may call, and how much they may send and queue."""

import asyncio
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxinfer.protocol import anthropic
from jaxinfer.protocol.fields import Json
from jaxinfer.protocol.replies import error_body
from jaxinfer.server.settings import Settings
from jaxinfer.server.worker import log

BODY_SECONDS = 60
SHUTTING_DOWN = "the server is shutting down; send the request again"


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def response(self, scope: Scope) -> Response:
        log.info("%s %a | %d %a", scope["method"], scope["path"][:100], self.status, str(self)[:300])
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        if scope["path"].startswith("/v1/messages"):
            return json_response(anthropic.error_body(self.status, str(self)), self.status, headers)
        return json_response(error_body(self.status, str(self), self.code), self.status, headers)


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


class Gate:
    """Checks the key, and refuses web pages outright: CORS alone hides a reply but still runs the call."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"]) if scope["type"] == "http" else None
        await (refusal.response(scope) if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> Refusal | None:
        origin, key = headers.get("origin"), self._settings.api_key
        if origin is not None and not {origin, "*"} & set(self._settings.origins):
            return Refusal(403, f"pages from {origin:.100} may not call this server; start it with --allow-origin")
        if key is None or path == "/health":
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if any(secrets.compare_digest(each.strip().encode("latin-1"), key.encode()) for each in given):
            return None
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        return Refusal(401, message, "invalid_api_key")


class Places:
    """Counts the sequences that run or wait. Only the event loop uses it."""

    def __init__(self, total: int) -> None:
        self.total, self.taken = total, 0

    @contextmanager
    def take(self, count: int) -> Iterator[None]:
        if self.taken + count > self.total:
            raise Refusal(429, "the server's queue is full; try again shortly, or raise --max-queue", "queue_full")
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count


async def bounded_body(request: Request, limit: int) -> bytes:
    too_large = Refusal(413, f"the request is larger than {limit:,} bytes; shorten it, or raise --max-body-mib")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"the request's body did not arrive within {BODY_SECONDS} seconds") from None
    return bytes(body)
