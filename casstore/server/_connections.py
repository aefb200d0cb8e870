"""Drops connections that stall or send too much before the app sees a request.

uvicorn only times out connections that are between requests, and with httptools it buffers headers,
trailers and pipelined requests without a limit.
"""

import asyncio
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from casstore.server import _requests
from casstore.server._protocol import ERROR

_HAS_HTTPTOOLS = find_spec("httptools") is not None
if TYPE_CHECKING or _HAS_HTTPTOOLS:
    from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol as _Protocol
    from uvicorn.protocols.http.httptools_impl import RequestResponseCycle
else:
    from uvicorn.protocols.http.h11_impl import H11Protocol as _Protocol

KEEP_ALIVE_SECONDS = 75  # longer than clients' keep-alive, so no request hits a closing socket
_CHECKS_PER_IDLE_TIMEOUT = 15
_MAX_PIPELINED = 64
_LINGER_SECONDS = 5


class GuardedProtocol(_Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._unparsed = 0  # the bytes received since the last complete head or piece of a body
        self._is_refused = False
        self._earlier: list[RequestResponseCycle] = []  # pipelined before `self.cycle`
        self._last_state: tuple[Any, int] = (None, 0)
        self._changed_at = self.loop.time()
        self._check_progress()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._disconnect()
        super().connection_lost(exc)

    def _unanswered(self) -> "list[RequestResponseCycle]":
        return [
            each for each in (*self._earlier, self.cycle) if each and not each.response_complete
        ]

    def _disconnect(self) -> None:
        """Tell the app that no request can be answered. uvicorn tells only the last one."""
        for cycle in self._unanswered():
            cycle.disconnected = True
            cycle.message_event.set()

    def _check_progress(self) -> None:
        """Abort if the client has stopped reading a response, or never finishes its headers."""
        unsent, now = self.transport.get_write_buffer_size(), self.loop.time()
        waiting_for_app = not unsent and self.cycle is not None and not self.cycle.response_complete
        if waiting_for_app or self._last_state != (self.cycle, unsent):
            self._last_state, self._changed_at = (self.cycle, unsent), now
        timeout = _requests.IDLE_SECONDS if unsent else KEEP_ALIVE_SECONDS
        self._timer = self.loop.call_later(
            _requests.IDLE_SECONDS / _CHECKS_PER_IDLE_TIMEOUT, self._check_progress
        )
        if now - self._changed_at > timeout:
            self.transport.abort()  # `close` would wait for the client to read the unsent data

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._unparsed += len(data)
        super().data_received(data)
        if not _HAS_HTTPTOOLS:
            self._unparsed = len(self.conn.trailing_data[0])  # type: ignore[attr-defined]
        if self._unparsed > _requests.MAX_HEAD_BYTES:
            self._refuse("431 Request Header Fields Too Large", "LimitError", _requests.LONG_HEAD)

    # Only httptools calls these three.

    def on_headers_complete(self) -> None:
        self._earlier = self._unanswered()
        if len(self._earlier) > _MAX_PIPELINED:
            raise ValueError("too many pipelined requests")  # leads to `send_400_response`
        self._unparsed = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed = 0
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse("400 Bad Request", "ValueError", "the request is not valid HTTP")

    def _refuse(self, status: str, kind: str, problem: str) -> None:
        """Answer without the app, and end the connection."""
        if self._is_refused:
            return None
        self._is_refused = True
        self._disconnect()
        if any(cycle.response_started or not cycle.more_body for cycle in self._unanswered()):
            # The client would take the refusal for an earlier request's answer, or part of it.
            return self.transport.abort()
        head = [
            f"HTTP/1.1 {status}",
            "content-type: text/plain; charset=utf-8",
            f"content-length: {len(problem) + 1}",
            f"{ERROR}: {kind}",
            "connection: close",
        ]
        self.transport.write("\r\n".join([*head, "", f"{problem}\n"]).encode())
        # Closing with unread data would reset the connection, and the client would miss the answer.
        self.transport.write_eof()
        self.flow.resume_reading()
        self._timer.cancel()
        self._timer = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)
        return None
