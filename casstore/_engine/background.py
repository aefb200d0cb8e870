"""Saves that go on after their call has returned, and commit in call order."""

import logging
import os
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import Any

from casstore._engine.bridge import wait_for
from casstore._engine.info import Info
from casstore._runtime.task import wait_until
from casstore._runtime.threads import settle

_THREAD_NAME = "casstore-background"
_BACKLOG_SAVES = 2
_BACKLOG_BYTES = 256 << 20

_log = logging.getLogger("casstore")


class BackgroundSave(Future[Info]):
    """A `concurrent.futures.Future` that can also be awaited. It cannot be cancelled."""

    _failure_seen = False

    def result(self, timeout: float | None = None) -> Info:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure = super().exception(timeout)
        self._failure_seen = True
        return failure

    def cancel(self) -> bool:
        return False

    def __await__(self) -> Generator[Any, None, Info]:
        yield from wait_for(self).__await__()
        return self.result()


class Ticket:
    """A place in the queue, taken before the snapshot is."""

    def __init__(self, name: str, nbytes: int) -> None:
        self.name = name
        self.nbytes = nbytes
        self.future = BackgroundSave()
        self.work: Callable[[], Info] | None = None


class BackgroundQueue:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._tickets: deque[Ticket] = deque()
        self._serving = False
        self._failures: list[Ticket] = []
        weakref.finalize(self, _log_unseen, os.getpid(), self._failures)

    @contextmanager
    def place_for(self, name: str, nbytes: int) -> Iterator[Ticket]:
        """The place is given up on leaving, unless work has been submitted for it."""
        ticket = Ticket(name, nbytes)
        try:
            with self._changed:
                self._tickets.append(ticket)
            yield ticket
        finally:
            with self._changed:
                if ticket.work is None and ticket in self._tickets:
                    self._tickets.remove(ticket)
                    self._changed.notify_all()

    def wait_for_room(self, ticket: Ticket) -> None:
        """Snapshots must not pile up without end when saves come faster than the disk."""

        def has_room() -> bool:
            ahead = list(takewhile(lambda other: other is not ticket, self._tickets))
            return len(ahead) < _BACKLOG_SAVES or sum(t.nbytes for t in ahead) < _BACKLOG_BYTES

        with self._changed:
            wait_until(self._changed, has_room)

    def submit(self, ticket: Ticket, work: Callable[[], Info]) -> None:
        with self._changed:
            ticket.work = work
            self._changed.notify_all()
            if self._serving:
                return
            # Not a daemon: the interpreter waits for it before it exits.
            thread = threading.Thread(target=self._serve, name=_THREAD_NAME, daemon=False)
            with suppress(RuntimeError):
                if threading.main_thread().is_alive():
                    thread.start()
            self._serving = True
        if thread.ident is None:
            self._serve()  # the interpreter is exiting, and waits for no new thread

    def wait(self, *names: str) -> None:
        """Wait for the saves so far to these names, or to all names."""
        if not self._tickets or threading.current_thread().name == _THREAD_NAME:
            return  # a future's callback would be waiting for itself
        with self._changed:
            # Not those still to be snapshot: that may need the very thread that is waiting here.
            earlier = {t for t in self._tickets if t.work and (not names or t.name in names)}
            wait_until(self._changed, lambda: earlier.isdisjoint(self._tickets))

    def raise_unseen_failure(self) -> None:
        with self._changed:
            unseen = _unseen(self._failures)
            self._failures.clear()
        if unseen:
            first = unseen[0][1]
            first.add_note(f"in the background save of {unseen[0][0]!r}")
            for name, failure in unseen[1:]:
                first.add_note(f"the background save of {name!r} failed too: {failure}")
            raise first

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: not self._tickets or self._tickets[0].work)
                if not self._tickets or (work := self._tickets[0].work) is None:
                    self._serving = False
                    return
                ticket = self._tickets[0]
            settle(ticket.future, work)
            with self._changed:
                if (error := Future.exception(ticket.future)) is not None:
                    traceback.clear_frames(error.__traceback__)  # they hold the snapshot
                    self._failures[:] = [t for t in self._failures if not t.future._failure_seen]
                    self._failures.append(ticket)
                self._tickets.popleft()
                ticket.work = work = None
                self._changed.notify_all()


def _unseen(failures: list[Ticket]) -> list[tuple[str, BaseException]]:
    unseen = (ticket for ticket in failures if not ticket.future._failure_seen)
    return [(ticket.name, error) for ticket in unseen if (error := ticket.future.exception())]


def _log_unseen(pid: int, failures: list[Ticket]) -> None:
    for name, error in _unseen(failures) if os.getpid() == pid else ():
        _log.error("the background save of %r failed, and nobody asked", name, exc_info=error)
