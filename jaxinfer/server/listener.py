"""The socket and the HTTP server on it."""

import ipaddress
import os
import socket

import uvicorn
from starlette.types import ASGIApp

from jaxinfer.errors import InputError

SHUTDOWN_SECONDS = 2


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


def http_server(app: ASGIApp) -> uvicorn.Server:
    """Its `run([listener])` serves until Ctrl-C or until `should_exit` is set."""
    return uvicorn.Server(
        uvicorn.Config(
            app, log_config=None, access_log=False, ws="none", lifespan="on", timeout_graceful_shutdown=SHUTDOWN_SECONDS
        )
    )
