"""Decides who computes a missing entry.

A claim locks one byte of a lock file, chosen by the key's digest. So no two keys wait for each
other, no file is left behind for a key, and a dead process holds nothing.
"""

import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import anyio

from casstore._core import Backoff, Job, PerProcess
from casstore.cache._entries import Entries

_enclosing: ContextVar[tuple["_Claim", ...]] = ContextVar("enclosing_claims", default=())


class _Table:
    """This process's claims, by lock file. They share one descriptor for as long as any lasts."""

    def __init__(self) -> None:
        self.guard = threading.RLock()
        self.claims: dict[str, dict[str, _Claim]] = {}
        self.files: dict[str, Any] = {}


_table = PerProcess(_Table)


class _Claim:
    def __init__(self, entries: Entries, digest: str) -> None:
        self._repository = entries.repository
        self._lock_name, self._digest = entries.claims_lock, digest
        self._file = self._repository.local.locate(self._lock_name)
        self._table = _table()
        self.thread = threading.get_ident()
        self.released = Job[None]()

    def take_in_process(self) -> "_Claim":
        """Become the holder in this process if there is none, and give the holder."""
        with self._table.guard:
            return self._table.claims.setdefault(self._file, {}).setdefault(self._digest, self)

    def pauses_until_taken(self) -> Iterator[float]:
        """Poll for the lock, because a blocking one cannot be cancelled."""
        backoff = Backoff(0.001, 0.05)
        while not self._repository.read_only and self._is_held_elsewhere():
            yield backoff.next_pause()

    def _is_held_elsewhere(self) -> bool:
        """Try to take the lock. Without file locks, compute twice rather than fail."""
        try:
            with self._table.guard:
                if self._file not in self._table.files:
                    self._table.files[self._file] = self._repository.local.lock(self._lock_name)
                self._set_lock(True)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _set_lock(self, locked: bool) -> None:
        if file := self._table.files.get(self._file):
            file.set_byte(int(self._digest[:15], 16), locked=locked)

    def release(self) -> None:
        if self._table is not _table():  # in a child, forked while computing
            return
        with self._table.guard:
            claims = self._table.claims.get(self._file, {})
            if claims.get(self._digest) is self:
                with suppress(OSError):
                    self._set_lock(False)
                del claims[self._digest]
                if not claims:
                    del self._table.claims[self._file]
                    if file := self._table.files.pop(self._file, None):
                        file.release()
        self.released.set_result(None)


@contextmanager
def _new_claim(entries: Entries, digest: str) -> Iterator[_Claim]:
    claim, outer = _Claim(entries, digest), _enclosing.get()
    try:
        _enclosing.set((*outer, claim))
        yield claim
    finally:
        claim.release()
        _enclosing.set(outer)


@contextmanager
def claiming(entries: Entries, digest: str) -> Iterator[None]:
    """Wait until nobody else computes this entry, unless that somebody waits for the caller."""
    with _new_claim(entries, digest) as claim:
        while (holder := claim.take_in_process()) not in _enclosing.get():
            if holder.thread == claim.thread:  # a task of the event loop that this call blocks
                break
            holder.released.result()
        if holder is claim:
            for pause in claim.pauses_until_taken():
                time.sleep(pause)
        yield


@asynccontextmanager
async def claiming_async(entries: Entries, digest: str) -> AsyncIterator[None]:
    """`claiming` for a task, which occupies no thread while it waits."""
    with _new_claim(entries, digest) as claim:
        while (holder := claim.take_in_process()) not in _enclosing.get():
            await holder.released.wait()
        if holder is claim:
            for pause in claim.pauses_until_taken():
                await anyio.sleep(pause)
        yield
