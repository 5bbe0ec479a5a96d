"""The socket, the HTTP server on it, and stopping that without leaving a client with half a reply."""

import asyncio
import ipaddress
import math
import os
import signal
import socket
import time
from types import FrameType

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxinfer.errors import InputError
from jaxinfer.protocol.replies import written
from jaxinfer.server.guards import SHUTTING_DOWN, Refusal
from jaxinfer.server.routes import STREAMED_REPLY

_LAST_WORDS_SECONDS = 2
_TICK_SECONDS = 0.05


class Drain:
    """Wraps the routes, and can end all that are under way with an error in their API's shape."""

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
            elif STREAMED_REPLY in scope and (last["type"] == "http.response.start" or last.get("more_body")):
                event = written(scope[STREAMED_REPLY].failure(503, SHUTTING_DOWN))
                await send({"type": "http.response.body", "body": event.encode()})


def bind(host: str, port: int) -> socket.socket:
    """Claims the address, so that a taken port shows before the model is loaded. Port 0 takes any free one."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    if os.name == "posix":
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host.strip("[]") or "127.0.0.1", port))
    except (OSError, TypeError) as error:
        listener.close()
        raise InputError(f"cannot listen on {host}, port {port}: {error}; choose another --host or --port") from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


class Server(uvicorn.Server):
    """`run([listener])` serves until Ctrl-C, SIGTERM or `should_exit`. The last two leave requests time to end."""

    def __init__(self, app: ASGIApp, drain_seconds: float = 0) -> None:
        self._drain, self._drain_seconds = Drain(app), drain_seconds
        super().__init__(uvicorn.Config(self._drain, log_config=None, access_log=False, ws="none", lifespan="on"))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Only a first SIGTERM drains. Unlike uvicorn's own handler, it lets the process end with status 0."""
        if sig != signal.SIGTERM or self.should_exit:
            self._drain_seconds = 0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        async def end_requests_in_time() -> None:
            began = time.monotonic()
            while True:
                if time.monotonic() - began >= self._drain_seconds:
                    self._drain.end_requests()
                await asyncio.sleep(_TICK_SECONDS)

        # uvicorn's own limit cuts connections without a word, so it is left for clients that have stopped reading.
        self.config.timeout_graceful_shutdown = math.ceil(self._drain_seconds) + _LAST_WORDS_SECONDS
        ending = asyncio.create_task(end_requests_in_time())
        try:
            await super().shutdown(sockets)
        finally:
            ending.cancel()
