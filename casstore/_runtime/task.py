"""The running operation's link to its caller: cancellation one way, progress the other."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol


class Abandoned(BaseException):
    """Unwinds an operation whose caller has stopped waiting. No caller ever sees it."""


class Progress(Protocol):
    def begin(self, stage: str, total: int | None, unit: str) -> None: ...

    def advance(self, amount: int) -> None: ...


cancellation: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)
_progress: ContextVar[Progress | None] = ContextVar("progress", default=None)

_POLL_SECONDS = 0.02


def checkpoint() -> None:
    """Stop here if the caller has gone."""
    cancelled = cancellation.get()
    if cancelled is not None and cancelled.is_set():
        raise Abandoned


def wait_until(condition: threading.Condition, ready: Callable[[], object]) -> None:
    """`condition.wait_for(ready)`, but open to cancellation."""
    while not condition.wait_for(ready, _POLL_SECONDS):
        checkpoint()


@contextmanager
def reporting_to(progress: Progress | None) -> Iterator[None]:
    token = _progress.set(progress)
    try:
        yield
    finally:
        _progress.reset(token)


def begin(stage: str, total: int | None, unit: str = "B") -> None:
    if (progress := _progress.get()) is not None:
        progress.begin(stage, total, unit)


def advance(amount: int) -> None:
    if (progress := _progress.get()) is not None:
        progress.advance(amount)


@contextmanager
def uncancellable() -> Iterator[None]:
    """For a step that must follow the one before it, whether or not the caller still waits."""
    token = cancellation.set(None)
    try:
        yield
    finally:
        cancellation.reset(token)
