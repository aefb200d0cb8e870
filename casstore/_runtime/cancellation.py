"""Cancellation of the running operation, and backoff for operations that poll."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from casstore._runtime.finalisers import give_up_after, may_wait_for_itself

POLL_SECONDS = 0.02

cancellation: ContextVar[Sequence[object]] = ContextVar("cancellation", default=())
"""The running operation's cancellation flag. It becomes non-empty when the caller stops waiting."""


class OperationCancelled(BaseException):
    """Unwinds an operation whose caller has stopped waiting. No caller ever sees it."""


def check_cancelled() -> None:
    """Raise `OperationCancelled` if the running operation has been cancelled."""
    if cancellation.get():
        raise OperationCancelled


def check_waiting(since: float) -> None:
    """Raise if a wait that began at this `time.monotonic()` must end. Call it at each poll."""
    check_cancelled()
    if may_wait_for_itself():
        give_up_after(since)


def may_be_cancelled() -> bool:
    """Return whether this code runs on behalf of a caller that can cancel it."""
    return isinstance(cancellation.get(), list)


@contextmanager
def uncancellable() -> Iterator[None]:
    """Ignore cancellation inside the block, for a step that must not be skipped."""
    token = cancellation.set(())
    try:
        yield
    finally:
        cancellation.reset(token)


class Backoff:
    """Pauses that double from `first` to `longest` seconds. Jitter shortens each by up to half."""

    def __init__(self, first: float = 0.0002, longest: float = 0.01) -> None:
        self._pause, self._longest = first, longest
        self._since = time.monotonic()

    def next_pause(self) -> float:
        pause, self._pause = self._pause, min(2 * self._pause, self._longest)
        return pause * (1 - os.urandom(1)[0] / 512)  # not `random`: ranks may share a seed

    def sleep(self) -> None:
        check_waiting(self._since)
        time.sleep(self.next_pause())
