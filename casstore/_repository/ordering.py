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
import operator
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Self

from casstore._runtime.cancellation import POLL_SECONDS, check_waiting
from casstore._runtime.finalisers import give_up_after
from casstore._runtime.process import PerProcess

_QUEUES = 1 << 14
_ALL_NAMES = -1

_clock = itertools.count()
_open = PerProcess(dict["Ticket", None])
# The open tickets by a hash of their names, so that a call looks only at those that may concern
# it. A queue is never removed, because that could not be done without a lock.
_queues = PerProcess(dict[int, list["Ticket"]])


def _queue_of(name: str) -> list["Ticket"]:
    return _queues().get(hash(name) % _QUEUES, [])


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
        numbers = {hash(name) % _QUEUES for name in names} or {_ALL_NAMES}
        self._queues = [_queues().setdefault(number, []) for number in numbers]
        for queue in self._queues:
            queue.append(self)
        _open()[self] = None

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
        with suppress(KeyError):
            del _open()[self]
            for queue in self._queues:
                queue.remove(self)
            self._closing.release()

    def is_behind(self, other: "Ticket") -> bool:
        """Return whether another write is still open, and had started before this call."""
        return other._started_at < self._called_at and not other.is_closed

    def _waits_for(self, other: "Ticket") -> bool:
        return self.is_behind(other) and self._follows(other)

    def must_wait(self) -> bool:
        # In a long queue of writes to one name, the oldest decides without a look at the others.
        oldest = (ticket for queue in self._queues for ticket in queue[:1])
        return any(map(self._waits_for, oldest)) or any(map(self._waits_for, self._earlier()))

    def wait(self) -> None:
        for earlier in self._earlier():
            if self._waits_for(earlier) and earlier.runner != threading.get_ident():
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
        since = time.monotonic()
        while not self.is_closed:
            check_waiting(since)
            # Only a finaliser waits on this thread, and the ticket may be in the thread's queue.
            if threading.current_thread().name == "casstore-batch":
                give_up_after(since)
            if self._closing.acquire(timeout=POLL_SECONDS):
                self._closing.release()

    def is_superseded(self, name: str) -> bool:
        return name in self._superseded

    def supersede_earlier(self, name: str, *, conditional: bool) -> None:
        """Supersede the earlier writes to a name. The caller holds that name's lock."""
        for earlier in self._earlier([_queue_of(name)]):
            # If this write's condition held, a racing call from another thread counts as the later
            # one.
            racing = conditional and earlier._caller != self._caller and not earlier._lengthy
            if (
                (name in earlier._name_set or not earlier.names)
                and self._follows(earlier)
                and not racing
            ):
                earlier._superseded.add(name)

    def _earlier(self, queues: Iterable[list["Ticket"]] | None = None) -> list["Ticket"]:
        """Return the tickets that were taken before this one, and may share a name with it."""
        if self.is_closed:
            return []
        if queues is None and not self.names:
            found = list(_open())
        else:
            found = _queues().get(_ALL_NAMES, []).copy()
            for queue in queues or self._queues:
                # This runs no Python code, so no other thread can change the queue meanwhile.
                found.extend(itertools.takewhile(partial(operator.is_not, self), queue))
        return [ticket for ticket in found if ticket._called_at < self._called_at]

    def _follows(self, other: "Ticket") -> bool:
        if self.names and other.names and self._name_set.isdisjoint(other._name_set):
            return False
        # The calls of one thread are ordered even if they use different store objects.
        same_thread = (other._caller, other._location) == (self._caller, self._location)
        return same_thread or other._store is self._store
