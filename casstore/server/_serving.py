"""Runs an app on uvicorn."""

import copy
import ipaddress
import logging
import socket
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from casstore.errors import CasStoreError
from casstore.server._connections import KEEP_ALIVE_SECONDS, GuardedProtocol
from casstore.server._requests import MAX_HEAD_BYTES

_BACKLOG = 2048
_SHUTDOWN_SECONDS = 30
_LOOPBACK_SEND_BYTES = 512 << 10


def listen(host: str, port: int, *, beyond_loopback: bool) -> socket.socket:
    """Open a listening socket. Without `beyond_loopback`, `host` must resolve to loopback."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise ValueError(f"cannot resolve the host {host!r}: {error.strerror}") from None
    family, kind, protocol, _, address = min(addresses, key=lambda entry: entry[0])  # IPv4 first
    on_loopback = ipaddress.ip_address(address[0]).is_loopback
    if not (beyond_loopback or on_loopback):
        raise ValueError(
            f"serving on {host} would let other machines in without a token: "
            "set CASSTORE_TOKEN, give --token-file, or give --no-auth"
        )
    listener = socket.socket(family, kind, protocol)  # asyncio needs `protocol` for TCP_NODELAY
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if on_loopback:  # there is no latency to hide, and a small buffer stays in the CPU's cache
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LOOPBACK_SEND_BYTES)
        listener.bind(address)
        listener.listen(_BACKLOG)
    except OSError as error:
        listener.close()
        raise OSError(error.errno, error.strerror, f"{host}:{port}") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _without_traceback(record: logging.LogRecord) -> bool:
    """Log a download that failed with a casstore error as one line, without the traceback."""
    if record.exc_info and isinstance(error := record.exc_info[1], CasStoreError):
        record.msg, record.args, record.exc_info = "a download was aborted: %r", (error,), None
    return True


def run(app: ASGIApp, listener: socket.socket, *, access_log: bool = False) -> None:
    logs: dict[str, Any] = copy.deepcopy(uvicorn.config.LOGGING_CONFIG)
    logs["handlers"]["access"]["stream"] = "ext://sys.stderr"
    logs["loggers"]["uvicorn.error"] = {"level": "WARNING", "filters": [_without_traceback]}
    logs["loggers"]["casstore"] = {"handlers": ["default"], "propagate": False}
    config = uvicorn.Config(
        app,
        log_config=logs,
        access_log=access_log,
        backlog=_BACKLOG,
        proxy_headers=False,
        http=GuardedProtocol,
        h11_max_incomplete_event_size=MAX_HEAD_BYTES,
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    uvicorn.Server(config).run([listener])
