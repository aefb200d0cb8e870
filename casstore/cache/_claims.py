"""Ensures that only one thread, task or process computes a missing entry.

A claim locks one byte of the namespace's lock file, at an offset taken from the key's digest. So
different keys do not wait for each other, no key leaves a file behind, and the kernel releases the
claims of a process that dies.
"""

import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar

import anyio

from casstore._core import Backoff, Job, Lock, PerProcess
from casstore.cache._entries import Entries

_enclosing_claims: ContextVar[tuple["_Claim", ...]] = ContextVar("enclosing_claims", default=())


class _Table:
    """This process's claims. Claims on one lock file share a descriptor while any of them lasts."""

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.claims: dict[str, dict[str, _Claim]] = {}
        self.lock_files: dict[str, Lock] = {}


_table = PerProcess(_Table)


class _Claim:
    def __init__(self, entries: Entries, digest: str) -> None:
        self._repository = entries.repository
        self._lock_name, self._digest = f"{entries.group}-claims", digest
        self._lock_id = f"{self._repository.local_root}/{self._lock_name}"
        self._table = _table()
        self.thread = threading.get_ident()
        self.released = Job[None]()

    def take_in_process(self) -> "_Claim":
        """Become this process's holder of the key if it has none. Return the holder."""
        with self._table.mutex:
            return self._table.claims.setdefault(self._lock_id, {}).setdefault(self._digest, self)

    def pauses_until_taken(self) -> Iterator[float]:
        """Poll for the file lock and yield the pauses. A blocking lock could not be cancelled."""
        backoff = Backoff(0.001, 0.05)
        while not self._repository.read_only and self._is_held_elsewhere():
            yield backoff.next_pause()

    def _is_held_elsewhere(self) -> bool:
        """Try to take the lock. If locking fails, return False: computing twice is harmless."""
        try:
            with self._table.mutex:
                if self._lock_id not in self._table.lock_files:
                    self._table.lock_files[self._lock_id] = self._repository.lock(self._lock_name)
                self._set_lock(True)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _set_lock(self, locked: bool) -> None:
        if file := self._table.lock_files.get(self._lock_id):
            file.set_byte(int(self._digest[:15], 16), locked=locked)

    def release(self) -> None:
        if self._table is not _table():  # this is a child that was forked during the computation
            return
        with self._table.mutex:
            claims = self._table.claims.get(self._lock_id, {})
            if claims.get(self._digest) is self:
                with suppress(OSError):
                    self._set_lock(False)
                del claims[self._digest]
                if not claims:
                    del self._table.claims[self._lock_id]
                    if file := self._table.lock_files.pop(self._lock_id, None):
                        file.release()
        self.released.set_result(None)


@contextmanager
def _new_claim(entries: Entries, digest: str) -> Iterator[_Claim]:
    claim, outer = _Claim(entries, digest), _enclosing_claims.get()
    try:
        _enclosing_claims.set((*outer, claim))
        yield claim
    finally:
        claim.release()
        _enclosing_claims.set(outer)


@contextmanager
def claiming(entries: Entries, digest: str) -> Iterator[None]:
    """Hold the claim on an entry. Wait for its current holder, unless that would deadlock."""
    with _new_claim(entries, digest) as claim:
        while (holder := claim.take_in_process()) not in _enclosing_claims.get():
            # The holder may be a task on the event loop that this call blocks.
            if holder.thread == claim.thread:
                break
            holder.released.result()
        if holder is claim:
            for pause in claim.pauses_until_taken():
                time.sleep(pause)
        yield


@asynccontextmanager
async def claiming_async(entries: Entries, digest: str) -> AsyncIterator[None]:
    """Hold the claim on an entry from a task, which occupies no thread while it waits."""
    with _new_claim(entries, digest) as claim:
        while (holder := claim.take_in_process()) not in _enclosing_claims.get():
            await holder.released.wait()
        if holder is claim:
            for pause in claim.pauses_until_taken():
                await anyio.sleep(pause)
        yield
