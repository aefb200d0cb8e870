"""Drops stalled connections. uvicorn only times out connections that are between requests."""

import asyncio
from typing import TYPE_CHECKING, Any

from casstore.server import _requests

if TYPE_CHECKING:  # uvicorn picks one of two classes at run time, with the same members
    from uvicorn.protocols.http.h11_impl import H11Protocol as AutoHTTPProtocol
else:
    from uvicorn.protocols.http.auto import AutoHTTPProtocol

KEEP_ALIVE_SECONDS = 75  # longer than clients' keep-alive, so no request hits a closing socket
_CHECKS_PER_IDLE_TIMEOUT = 15


class StallTimeoutProtocol(AutoHTTPProtocol):
    """Aborts a connection whose client stops reading a response, or never finishes its headers."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._last_state: tuple[Any, int] = (None, 0)
        self._changed_at = self.loop.time()
        self._check_progress()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _check_progress(self) -> None:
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
