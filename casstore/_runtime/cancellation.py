"""Cancellation of the running operation, and the pauses of one that polls."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

POLL_SECONDS = 0.02

cancellation: ContextVar[Sequence[object]] = ContextVar("cancellation", default=())
"""Not empty once the caller has gone."""


class Abandoned(BaseException):
    """Unwinds an operation whose caller has stopped waiting. No caller ever sees it."""


def check_cancelled() -> None:
    """Stop here if the caller has gone."""
    if cancellation.get():
        raise Abandoned


def may_be_cancelled() -> bool:
    return isinstance(cancellation.get(), list)


@contextmanager
def uncancellable() -> Iterator[None]:
    """Ignore cancellation, for a step that must follow the one before it."""
    token = cancellation.set(())
    try:
        yield
    finally:
        cancellation.reset(token)


class Backoff:
    """Pauses that double from `first` to `longest` seconds, each cut by up to half at random."""

    def __init__(self, first: float = 0.0002, longest: float = 0.01) -> None:
        self._pause, self._longest = first, longest

    def next_pause(self) -> float:
        pause, self._pause = self._pause, min(2 * self._pause, self._longest)
        return pause * (1 - os.urandom(1)[0] / 512)  # not `random`: ranks may share a seed

    def sleep(self) -> None:
        check_cancelled()
        time.sleep(self.next_pause())
