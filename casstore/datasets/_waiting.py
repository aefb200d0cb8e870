"""Waits for a dataset's writers, from blocking code or from an event loop."""

import time
from collections.abc import Callable

import anyio

from casstore._core import AsyncRunner, Backoff
from casstore.datasets._errors import WaitTimeoutError

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.004, 0.2


class Wait:
    """Polls `ready` until it is true. It times out if `progress()` is unchanged for `timeout`."""

    def __init__(
        self,
        subject: str,
        timeout: float | None,
        ready: Callable[[], bool],
        progress: Callable[[], object] = lambda: None,
    ) -> None:
        self._subject = subject
        self._timeout = timeout
        self._ready = ready
        self._progress = progress
        self._restart(progress())

    def _restart(self, progress: object) -> None:
        self._last_progress, self._progress_at = progress, time.monotonic()
        self._backoff = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)

    def block(self) -> None:
        while not self._ready():
            time.sleep(self._next_pause())

    async def wait(self) -> None:
        while not await AsyncRunner().run(self._ready):  # noqa: ASYNC110 - writers are other processes
            await anyio.sleep(self._next_pause())

    def _next_pause(self) -> float:
        if (progress := self._progress()) != self._last_progress:
            self._restart(progress)
        elif self._timeout is not None and time.monotonic() - self._progress_at >= self._timeout:
            raise WaitTimeoutError(
                f"timed out after {self._timeout:g} s of waiting for {self._subject}"
            )
        return self._backoff.next_pause()
