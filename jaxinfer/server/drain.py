"""Stopping the server without leaving a client with half a reply."""

import asyncio
import json

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxinfer.protocol.replies import error_body
from jaxinfer.server.guards import Refusal

SHUTTING_DOWN = "the server is shutting down; send the request again"


class Drain:
    """Wraps the routes, and can end all that are under way with an error in OpenAI's shape."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._deadlines: set[asyncio.Timeout] = set()

    def end_requests(self) -> None:
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        last: Message | None = None

        async def noting_send(message: Message) -> None:
            nonlocal last
            await send(message)
            last = message

        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                try:
                    await self._app(scope, receive, noting_send)
                finally:
                    self._deadlines.remove(deadline)
        except TimeoutError:
            if not deadline.expired():
                raise
            if last is None:
                await Refusal(503, SHUTTING_DOWN).response(scope)(scope, receive, send)
            elif last["type"] == "http.response.start" or last.get("more_body"):  # only a stream is open for long
                event = f"data: {json.dumps(error_body(503, SHUTTING_DOWN))}\n\n"
                await send({"type": "http.response.body", "body": event.encode()})
