"""Waits for writers, from blocking code and from an event loop alike."""

import time
from collections.abc import Callable

import anyio

from casstore._core import Backoff, Bridge
from casstore.datasets._errors import WaitTimeoutError

_PAUSES = 0.004, 0.2


class Wait:
    """Calls `ready` until it is true. `timeout` bounds the time in which `progress` stays put."""

    def __init__(
        self,
        what: str,
        timeout: float | None,
        ready: Callable[[], bool],
        progress: Callable[[], object] = lambda: None,
    ) -> None:
        self._what = what
        self._timeout = timeout
        self._ready = ready
        self._progress = progress
        self._seen, self._since, self._backoff = progress(), time.monotonic(), Backoff(*_PAUSES)

    def block(self) -> None:
        while not self._ready():
            time.sleep(self._next_pause())

    async def sleep(self) -> None:
        while not await Bridge().run(self._ready):  # noqa: ASYNC110 - writers are other processes
            await anyio.sleep(self._next_pause())

    def _next_pause(self) -> float:
        if (progress := self._progress()) != self._seen:
            self._seen, self._since, self._backoff = progress, time.monotonic(), Backoff(*_PAUSES)
        elif self._timeout is not None and time.monotonic() - self._since >= self._timeout:
            raise WaitTimeoutError(
                f"timed out after {self._timeout:g} s of waiting for {self._what}"
            )
        return self._backoff.next_pause()
