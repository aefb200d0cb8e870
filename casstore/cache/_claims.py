"""Who computes a missing entry.

A claim locks one byte of a lock file, chosen by the key's digest. So no two keys wait for each
other, no file is left behind for a key, and a dead process holds nothing.
"""

import fcntl
import struct
import threading
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar

import anyio

from casstore._engine.bridge import wait_for
from casstore._engine.parts import Parts
from casstore._runtime.process import PerProcess
from casstore._storage.locks import Lock

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05
_FLOCK = struct.Struct("hhqqi4x")  # Linux's: type, whence, start, length, pid

_enclosing: ContextVar[tuple["_Claim", ...]] = ContextVar("enclosing_claims", default=())


class _Table:
    """This process's claims, by lock file. They share one descriptor for as long as any lasts."""

    def __init__(self) -> None:
        self.guard = threading.RLock()
        self.claims: dict[str, dict[str, _Claim]] = {}
        self.files: dict[str, Lock] = {}


_table = PerProcess(_Table)


class _Claim:
    def __init__(self, parts: Parts, lock_name: str, digest: str) -> None:
        self._parts, self._lock_name, self._digest = parts, lock_name, digest
        self._file = parts.storage.local.locate(lock_name)
        self._table = _table()
        self.thread = threading.get_ident()
        self.released = Future[None]()

    def take_in_process(self) -> "_Claim":
        """Gives the holder, which is this claim if there was none."""
        with self._table.guard:
            return self._table.claims.setdefault(self._file, {}).setdefault(self._digest, self)

    def pauses_until_taken(self) -> Iterator[float]:
        """Polls, because a blocking lock cannot be cancelled."""
        pause = _FIRST_PAUSE
        while not self._parts.read_only and self._is_held_elsewhere():
            yield pause
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _is_held_elsewhere(self) -> bool:
        """Where there are no such locks, computing twice is better than failing."""
        try:
            with self._table.guard:
                if self._file not in self._table.files:
                    self._table.files[self._file] = Lock(self._parts.storage.local, self._lock_name)
                self._set_lock(fcntl.F_WRLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _set_lock(self, kind: int) -> None:
        if (file := self._table.files.get(self._file)) and hasattr(fcntl, "F_OFD_SETLK"):
            byte = int(self._digest[:15], 16)
            fcntl.fcntl(file.fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, 0, byte, 1, 0))

    def release(self) -> None:
        if self._table is not _table():  # in a child, forked while computing
            return
        with self._table.guard:
            claims = self._table.claims.get(self._file, {})
            if claims.get(self._digest) is self:
                with suppress(OSError):
                    self._set_lock(fcntl.F_UNLCK)
                del claims[self._digest]
                if not claims:
                    del self._table.claims[self._file]
                    if file := self._table.files.pop(self._file, None):
                        file.release()
        self.released.set_result(None)


@contextmanager
def _new_claim(parts: Parts, lock_name: str, digest: str) -> Iterator[_Claim]:
    claim, outer = _Claim(parts, lock_name, digest), _enclosing.get()
    try:
        _enclosing.set((*outer, claim))
        yield claim
    finally:
        claim.release()
        _enclosing.set(outer)


@contextmanager
def claiming(parts: Parts, lock_name: str, digest: str) -> Iterator[None]:
    """Wait until nobody else computes this entry, unless that somebody waits for the caller."""
    with _new_claim(parts, lock_name, digest) as claim:
        while (holder := claim.take_in_process()) not in _enclosing.get():
            if holder.thread == claim.thread:  # a task of the event loop that this call blocks
                break
            holder.released.result()
        if holder is claim:
            for pause in claim.pauses_until_taken():
                time.sleep(pause)
        yield


@asynccontextmanager
async def claiming_async(parts: Parts, lock_name: str, digest: str) -> AsyncIterator[None]:
    """A waiting task occupies no thread."""
    with _new_claim(parts, lock_name, digest) as claim:
        while (holder := claim.take_in_process()) not in _enclosing.get():
            await wait_for(holder.released)
        if holder is claim:
            for pause in claim.pauses_until_taken():
                await anyio.sleep(pause)
        yield
