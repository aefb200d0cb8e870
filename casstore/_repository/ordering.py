"""Makes the writes to a name, through one store object, commit in the order of their calls.

Each call takes a ticket. A write waits for the earlier writes that had started when it was called,
because those finish without help from its thread. An earlier write that had not started, for
example because a signal handler interrupted it, cannot be waited for. The later write supersedes
it: it never commits, and its caller sees a success, as if its value had been overwritten at once. A
superseded conditional write raises `ConflictError`.

This module takes no lock that a signal handler could find held.
"""

import itertools
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from casstore._runtime.cancellation import POLL_SECONDS, check_cancelled
from casstore._runtime.process import PerProcess

_clock = itertools.count()
_open = PerProcess(list["Ticket"])


class Ticket:
    """A call's place in the order of writes to `names`, or to all names if there are none.

    `store` identifies the store object. No other write waits for a `lengthy` call.
    """

    def __init__(self, store: object, location: str, *names: str, lengthy: bool = False) -> None:
        self._store, self._location, self.names = store, location, names
        self._name_set = frozenset(names)
        self._lengthy = lengthy or not names
        self._caller = threading.get_ident()
        self.runner: int | None = None
        self._started_at = math.inf
        self._superseded: set[str] = set()
        self.is_closed = False
        self._closing = threading.Lock()
        self._closing.acquire()
        self._called_at = next(_clock)
        _open().append(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        """Record that the write can now finish without its caller's thread."""
        if not self._lengthy:
            self._started_at = min(self._started_at, next(_clock))

    def close(self) -> None:
        self.is_closed = True
        with suppress(ValueError):
            _open().remove(self)
            self._closing.release()

    def ahead(self) -> list["Ticket"]:
        """Return the open tickets, of any store, that had started before this one was taken."""
        started = (each for each in self._earlier() if each._started_at < self._called_at)
        return [each for each in started if not each.is_closed]

    def must_wait(self) -> bool:
        return any(map(self._follows, self.ahead()))

    def wait(self) -> None:
        for earlier in self.ahead():
            if self._follows(earlier) and earlier.runner != threading.get_ident():
                earlier.join()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for earlier writes, and keep later ones waiting until the block ends."""
        try:
            self.runner = threading.get_ident()
            self.start()
            self.wait()
            yield
        finally:
            self.close()

    def join(self) -> None:
        """Wait until this ticket is closed."""
        while not self.is_closed:
            check_cancelled()
            if self._closing.acquire(timeout=POLL_SECONDS):
                self._closing.release()

    def is_superseded(self, name: str) -> bool:
        return name in self._superseded

    def supersede_earlier(self, name: str, *, conditional: bool) -> None:
        """Supersede the earlier writes to a name. The caller holds that name's lock."""
        for earlier in self._earlier():
            # If this write's condition held, a racing call from another thread counts as the later
            # one.
            racing = conditional and earlier._caller != self._caller and not earlier._lengthy
            if (
                (name in earlier._name_set or not earlier.names)
                and self._follows(earlier)
                and not racing
            ):
                earlier._superseded.add(name)

    def _earlier(self) -> list["Ticket"]:
        tickets = _open().copy()
        return tickets[: tickets.index(self)] if self in tickets else []

    def _follows(self, other: "Ticket") -> bool:
        if self.names and other.names and self._name_set.isdisjoint(other._name_set):
            return False
        # The calls of one thread are ordered even if they use different store objects.
        same_thread = (other._caller, other._location) == (self._caller, self._location)
        return same_thread or other._store is self._store
