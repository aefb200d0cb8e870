"""Ensures that only one thread, task or process computes a missing entry.

A claim locks one byte of the namespace's lock file, at an offset taken from the key's digest. So
different keys do not wait for each other, no key leaves a file behind, and the kernel releases the
claims of a process that dies.
"""

import threading
import time
from collections.abc import AsyncIterator, Generator, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from contextvars import ContextVar

import anyio

from casstore._core import Backoff, Job, Lock, PerProcess
from casstore.cache._entries import Entries
from casstore.cache._waits import WaitBoard
from casstore.errors import ConflictError

# The kernel searches a file's locks one by one. Keys of a batch past this number are not claimed.
_MAX_LOCKS = 2048

_enclosing_claims: ContextVar[tuple["_Claim", ...]] = ContextVar("enclosing_claims", default=())

_Key = tuple[str, str]
"""A store's folder, and an entry's namespace and digest."""


class _Table:
    """This process's claims. Claims on one lock file share a descriptor while any of them lasts."""

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.holders: dict[_Key, _Claim] = {}
        self.lock_files: dict[_Key, tuple[Lock, set[_Claim]]] = {}
        self.boards: dict[str, WaitBoard] = {}


_table = PerProcess(_Table)


class _Claim:
    """The right to compute some of `digests`. It waits only while it has none of them."""

    def __init__(self, entries: Entries, digests: Sequence[str], *, blocks: bool) -> None:
        self._entries, self._digests, self._blocks = entries, digests, blocks
        self._repository, self._root = entries.repository, entries.repository.local_root
        self._lock_key = self._root, f"{entries.group}-claims"
        self._table, self._thread = _table(), threading.get_ident()
        self._outer = _enclosing_claims.get()
        self._held: list[str] = []
        self._wanted: list[_Key] = []  # what the computation under this claim is waiting for
        self._released = Job[None]()
        self.granted: list[str] = []

    def _key(self, digest: str) -> _Key:
        return self._root, f"{self._entries.group}/{digest}"

    def waits(self) -> Generator[float | Job[None], None, None]:
        """Yield pauses and jobs to wait for, until there is something to compute."""
        self.granted = list(filter(self._take, self._digests))
        if self.granted or not self._digests:
            return
        first, backoff, start = self._digests[0], Backoff(0.001, 0.05), time.monotonic()
        with self._waiting_for(wanted := self._key(first)):
            while not self._take(first):
                holder = self._table.holders.get(wanted)
                # Poll for a file lock, because a blocking call could not be cancelled.
                yield backoff.next_pause() if holder is None else holder._released
                if holder is None and self._outer:
                    self._check_other_processes(wanted, start)
        self.granted = [first, *filter(self._take, self._digests[1:])]

    def _take(self, digest: str) -> bool:
        """Try to claim an entry. Return whether the caller may compute it."""
        with self._table.mutex:
            if (holder := self._table.holders.get(key := self._key(digest))) is not None:
                # The holder may be a task on the event loop that this call blocks.
                return holder in self._outer or (self._blocks and holder._thread == self._thread)
            if len(self._held) < _MAX_LOCKS:
                if not self._repository.read_only and self._is_locked_elsewhere(digest):
                    return False
                self._held.append(digest)
                self._table.holders[key] = self
            return True

    def _is_locked_elsewhere(self, digest: str) -> bool:
        """Try to take the lock. If locking fails, return False: computing twice is harmless."""
        files = self._table.lock_files
        try:
            if self._lock_key not in files:
                files[self._lock_key] = self._repository.lock(self._lock_key[1]), set()
            file, users = files[self._lock_key]
            users.add(self)
            file.set_byte(int(digest[:15], 16), locked=True)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    @contextmanager
    def _waiting_for(self, wanted: _Key) -> Iterator[None]:
        with self._table.mutex:
            self._require_no_cycle(wanted, {})
            for outer in self._outer:
                outer._wanted.append(wanted)
        try:
            yield
        finally:
            if self._outer and self._table is _table():
                with self._table.mutex:
                    for outer in self._outer:
                        outer._wanted.remove(wanted)
                    if (board := self._table.boards.get(self._root)) is not None:
                        board.post(self._waits_in_store())

    def _check_other_processes(self, wanted: _Key, start: float) -> None:
        with self._table.mutex:
            board = self._table.boards.setdefault(self._root, WaitBoard())
            others = board.exchange(self._repository, self._waits_in_store, start)
            self._require_no_cycle(wanted, others)

    def _waits_in_store(self) -> dict[str, list[str]]:
        return {
            name: [wanted for root, wanted in holder._wanted if root == self._root]
            for (store, name), holder in self._table.holders.items()
            if holder._wanted and store == self._root
        }

    def _require_no_cycle(self, wanted: _Key, others: dict[str, list[str]]) -> None:
        """Follow what each holder waits for, and raise if that leads back to this computation."""
        pending, seen = [wanted], {wanted}
        for root, name in pending:
            if (holder := self._table.holders.get((root, name))) in self._outer:
                raise ConflictError(
                    f"a computation in the cache {self._entries.namespace!r} asked for a key whose "
                    "own computation is waiting for it, so neither could end: remove the cycle "
                    "between their keys"
                )
            elsewhere = others.get(name, ()) if root == self._root else ()
            following = (
                {(root, each) for each in elsewhere} if holder is None else {*holder._wanted}
            )
            pending += following - seen
            seen |= following

    def release(self) -> None:
        if self._table is not _table():  # this is a child that was forked during the computation
            return
        with self._table.mutex:
            file, users = self._table.lock_files.get(self._lock_key, (None, set()))
            for digest in self._held:
                if file is not None:
                    with suppress(OSError):
                        file.set_byte(int(digest[:15], 16), locked=False)
                self._table.holders.pop(self._key(digest), None)
            users.discard(self)
            if file is not None and not users:
                del self._table.lock_files[self._lock_key]
                file.release()
        self._released.set_result(None)


@contextmanager
def _new_claim(entries: Entries, digests: Sequence[str], *, blocks: bool) -> Iterator[_Claim]:
    claim, outer = _Claim(entries, digests, blocks=blocks), _enclosing_claims.get()
    try:
        _enclosing_claims.set((*outer, claim))
        yield claim
    finally:
        claim.release()
        _enclosing_claims.set(outer)


@contextmanager
def claiming(entries: Entries, digests: Sequence[str]) -> Iterator[list[str]]:
    """Claim and yield those of the entries that nobody is computing. Wait until there is one."""
    with _new_claim(entries, digests, blocks=True) as claim, closing(claim.waits()) as waits:
        for wait in waits:
            if isinstance(wait, Job):
                wait.result()
            else:
                time.sleep(wait)
        yield claim.granted


@asynccontextmanager
async def claiming_async(entries: Entries, digests: Sequence[str]) -> AsyncIterator[list[str]]:
    """Like `claiming`, for a task, which occupies no thread while it waits."""
    with _new_claim(entries, digests, blocks=False) as claim, closing(claim.waits()) as waits:
        for wait in waits:
            await (wait.wait() if isinstance(wait, Job) else anyio.sleep(wait))
        yield claim.granted
