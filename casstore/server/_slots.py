"""Limits the number of large transfers, because each holds a chunk or two in memory."""

from typing import Self

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request

from casstore.server._protocol import BUSY, RETRY_AFTER_SECONDS

SMALL_BYTES = 256 << 10
"""A transfer up to this size needs no slot, so it never waits behind a large transfer."""
WAIT_SECONDS = 30.0  # shorter than the clients' default timeout

_WAITING_PER_SLOT = 4
_SCOPE_KEY = "casstore.slot"


class Slot:
    """A request's claim on a transfer slot. Exiting the context releases the slot, if held."""

    def __init__(self, slots: anyio.CapacityLimiter, request: Request) -> None:
        self._slots = slots
        self._is_held = False
        request.scope[_SCOPE_KEY] = self

    @classmethod
    def of(cls, request: Request) -> Self:
        return request.scope[_SCOPE_KEY]  # type: ignore[no-any-return]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_held:
            self._slots.release_on_behalf_of(self)

    def take_if_free(self) -> bool:
        if not self._is_held:
            try:
                self._slots.acquire_on_behalf_of_nowait(self)
            except anyio.WouldBlock:
                return False
            self._is_held = True
        return True

    async def take(self) -> None:
        """Wait for a slot. Respond with 503 if the queue is full or the wait times out."""
        limit = self._slots.total_tokens
        if self.take_if_free():
            return
        if self._slots.statistics().tasks_waiting < _WAITING_PER_SLOT * limit:
            with anyio.move_on_after(WAIT_SECONDS):
                await self._slots.acquire_on_behalf_of(self)
                self._is_held = True
                return
        problem = f"the server is busy with its {limit} large transfers: try again later"
        raise HTTPException(503, problem, {"retry-after": str(RETRY_AFTER_SECONDS), BUSY: "true"})


class NeedsSlotError(Exception):
    """A download turned out to be large, and its request holds no slot."""
