"""The socket and the HTTP server on it."""

import asyncio
import ipaddress
import math
import os
import signal
import socket
import time
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from jaxinfer.errors import InputError
from jaxinfer.server.drain import Drain

_LAST_WORDS_SECONDS = 2
_TICK_SECONDS = 0.05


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


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, drain_seconds: float) -> None:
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


def http_server(app: ASGIApp, drain_seconds: float = 0) -> uvicorn.Server:
    """Its `run([listener])` serves until Ctrl-C, SIGTERM or `should_exit`. The last two leave requests time to end."""
    return _Server(app, drain_seconds)
