"""The writer's side of the lease protocol. `gc/leasing.py` has the collector's side.

docs/format.md specifies the protocol, and explains why it is safe however long either side is
paused. A key is a chunk's digest or the id of a dataset's generation.
"""

import errno
import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from casstore._backends import lease_files
from casstore._backends.base import Backend, Fence
from casstore._backends.lease_files import BEAT, COLLECTORS, LEASE, PIN, PROPOSAL, SWEEP, LeaseFile
from casstore._runtime.threads import parallel_map

BEAT_SECONDS = 20
_LEASE_TRIES = 3

Lines = dict[str, set[str]]
"""The lines of a proposal or a sweep, grouped by key."""


def lapsed(name: str, outcome: str = "is not saved") -> TimeoutError:
    return TimeoutError(
        errno.ETIMEDOUT,
        f"{name!r} {outcome}: the write was paused or cut off for so long that gc treated it as "
        "abandoned, or gc ran with offline=True. Write it again",
    )


class Pins:
    """Protects chunks from collectors on any host, for as long as its heartbeat continues."""

    def __init__(self, backend: Backend) -> None:
        self._id = lease_files.new_id()
        self._backend = backend
        self._writer = backend.writer(durable=False)
        self._numbers = itertools.count(1)
        self._files: set[LeaseFile] = set()
        self._pid = os.getpid()
        self._ended = threading.Event()
        # At interpreter exit no thread can start. The lease then lapses as if paused.
        with suppress(RuntimeError):
            threading.Thread(target=self._beat, name="casstore-lease", daemon=True).start()

    def add(self, lines: Iterable[str]) -> LeaseFile:
        self._write(file := LeaseFile(PIN, self._id, next(self._numbers)), lines)
        return file

    def _write(self, file: LeaseFile, lines: Iterable[str] = ()) -> None:
        self._files.add(file)
        file.write(self._writer, lines)

    def _beat(self) -> None:
        while not self._ended.wait(BEAT_SECONDS):
            with suppress(OSError):
                self._write(LeaseFile(BEAT, self._id))

    def close(self, *, hurried: bool = False) -> None:
        """Remove the lease files. With `hurried`, wait only briefly for that."""

        def remove() -> None:
            with self._writer:
                paths = [file.path for file in sorted(self._files)]
                parallel_map(self._writer.discard, paths, self._backend.concurrency)

        if os.getpid() == self._pid and not self._ended.is_set():
            self._ended.set()
            lease_files.remove_best_effort(remove, hurried=hurried)


class Lease(Pins):
    """Protects all chunks that no collector had proposed when the lease began.

    A collector may revoke a lease whose heartbeat has stopped. `known` caches the collectors' files
    across leases. A lease may be used from any thread.
    """

    def __init__(self, backend: Backend, known: dict[LeaseFile, Lines]) -> None:
        super().__init__(backend)
        self.secured: set[str] = set()
        """The digests of the chunks that were seen, under this lease, to have a file that will
        stay.
        """
        self._known = known
        self._file = LeaseFile(LEASE, self._id)
        self._proposals: list[Lines] = []
        self._sweeps: list[Lines] = []
        # The sweeps as they were just after each key was claimed.
        self._claimed: dict[str, list[Lines]] = {}
        self._wanted: list[str] = []
        self._claiming = threading.Lock()

    def begin(self) -> None:
        for number in range(_LEASE_TRIES):
            self._file = LeaseFile(LEASE, self._id, number)
            self._write(self._file)
            if not self.may_reappear:
                break
        while True:
            proposals = self._read(files := self._list(), PROPOSAL)
            # A proposal that has gone may have become a sweep since the listing.
            if None not in proposals:
                break
        self._proposals = list(filter(None, proposals))
        self._sweeps = self._read_sweeps(files)
        for gone in self._known.copy().keys() - files:
            self._known.pop(gone, None)

    def _list(self) -> list[LeaseFile]:
        # A collector writes its sweep before it removes its proposal. A sorted listing always shows
        # one of the two. An unsorted one can miss both, so it is repeated.
        rounds = range(1 if self._backend.lists_in_order else 2)
        return sorted(
            {n for _ in rounds for n in lease_files.list_files(self._backend, COLLECTORS)}
        )

    def _read(self, files: list[LeaseFile], kind: str) -> list[Lines | None]:
        def read(file: LeaseFile) -> Lines | None:
            if (found := self._known.get(file)) is None:
                if (lines := file.read(self._backend)) is None:
                    return None
                found = defaultdict(set)
                for line in lines:
                    found[lease_files.key_of(line)].add(line)
                self._known[file] = found
            return found

        return [read(file) for file in files if file.kind == kind]

    def _read_sweeps(self, files: list[LeaseFile]) -> list[Lines]:
        return list(filter(None, self._read(files, SWEEP)))

    def claim(self, keys: Iterable[str]) -> None:
        """Pin the keys that a collector has proposed. Call this before looking at their files."""
        proposed = (key for key in keys if any(key in each for each in self._proposals))
        if wanted := [key for key in proposed if key not in self._claimed]:
            self._wanted += wanted
            with self._claiming:  # one thread pins the keys of all waiting threads
                if not all(key in self._claimed for key in wanted):
                    self.add(batch := sorted(set(self._wanted.copy()) - self._claimed.keys()))
                    self._claimed |= dict.fromkeys(batch, self._sweeps_by_now())

    def _sweeps_by_now(self) -> list[Lines]:
        return self._read_sweeps(lease_files.list_files(self._backend, COLLECTORS))

    def being_swept(self, keys: Iterable[str]) -> set[str]:
        """Like `announced`, for many keys, but read the sweeps again."""
        sweeps = self._sweeps_by_now()
        return {line for key in keys for each in sweeps for line in each.get(key, ())}

    def announced(self, key: str) -> set[str]:
        """Return the chunk's files, or the generation, that are announced for removal."""
        self.claim([key])
        return {line for each in self._claimed.get(key, self._sweeps) for line in each.get(key, ())}

    def pin(self, keys: Iterable[str], fence: Fence) -> LeaseFile | None:
        """Pin a manifest's keys until its commit is settled.

        Return None if the lease was revoked.
        """
        file = self.add([" ".join(fence), *keys])
        if not self.holds():
            return None
        self._files.remove(file)  # keep it on close: an unanswered request may take effect
        return file

    def settle(self, pins: Iterable[LeaseFile]) -> None:
        """Record that the commit of these pins has taken effect or never will, so they can go."""
        self._files.update(pins)

    def holds(self) -> bool:
        """Return whether the lease's file exists. A collector removes it to revoke the lease."""
        return self._file.exists(self._backend)

    @property
    def may_reappear(self) -> bool:
        """Whether a late request may write the lease's file again after it has been revoked."""
        return self._file.path in self._writer.unanswered
