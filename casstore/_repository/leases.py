"""The writer's half of collecting without locks. `sweeping.py` has the collector's.

docs/format.md states the protocol, and why it is safe however long either side is paused. A key is
a chunk's digest, or the id of a dataset's generation.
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
from casstore._backends.lease_files import BEAT, COLLECTORS, LEASE, PIN, PROPOSAL, SWEEP, Note
from casstore._runtime.threads import parallel_map

BEAT_SECONDS = 20

Lines = dict[str, set[str]]
"""The lines of a proposal or a sweep, by their keys."""


def lapsed(name: str, outcome: str = "is not saved") -> TimeoutError:
    return TimeoutError(
        errno.ETIMEDOUT,
        f"{name!r} {outcome}: the write was paused or cut off for so long that gc took it for "
        "dead, or gc ran offline. Write it again",
    )


class Pins:
    """Keeps chunks from collectors on any host, for as long as a thread shows signs of life."""

    def __init__(self, backend: Backend) -> None:
        self._id = lease_files.new_id()
        self._backend = backend
        self._writer = backend.writer(durable=False)
        self._numbers = itertools.count(1)
        self._notes: set[Note] = set()
        self._pid = os.getpid()
        self._ended = threading.Event()
        with suppress(RuntimeError):  # at exit. It then lapses like a paused one's.
            threading.Thread(target=self._beat, name="casstore-lease", daemon=True).start()

    def add(self, lines: Iterable[str]) -> Note:
        self._write(note := Note(PIN, self._id, next(self._numbers)), lines)
        return note

    def _write(self, note: Note, lines: Iterable[str] = ()) -> None:
        self._notes.add(note)
        note.write(self._writer, lines)

    def _beat(self) -> None:
        while not self._ended.wait(BEAT_SECONDS):
            with suppress(OSError):
                self._write(Note(BEAT, self._id))

    def close(self, *, hurried: bool = False) -> None:
        def remove() -> None:
            with self._writer:
                paths = [note.path for note in sorted(self._notes)]
                parallel_map(self._writer.discard, paths, self._backend.concurrency)

        if os.getpid() == self._pid and not self._ended.is_set():
            self._ended.set()
            lease_files.tidy_up(remove, hurried=hurried)


class Lease(Pins):
    """Keeps collectors from all that they had not proposed when it began, unless it is revoked.

    `known` holds the collectors' files that earlier leases have read. Any threads may use it.
    """

    def __init__(self, backend: Backend, known: dict[Note, Lines]) -> None:
        super().__init__(backend)
        self.secured: set[str] = set()
        """The chunks that were seen, under this lease, to have a file that stays."""
        self._known = known
        self._note = Note(LEASE, self._id)
        self._proposals: list[Lines] = []
        self._sweeps: list[Lines] = []
        self._claimed: dict[str, list[Lines]] = {}  # with the sweeps as of just after the claim
        self._wanted: list[str] = []
        self._claiming = threading.Lock()

    def begin(self) -> None:
        self._write(self._note)
        while True:
            proposals = self._read(notes := self._list(), PROPOSAL)
            if None not in proposals:  # or else its sweep may have been announced since the listing
                break
        self._proposals = list(filter(None, proposals))
        self._sweeps = self._read_sweeps(notes)
        for gone in self._known.copy().keys() - notes:
            self._known.pop(gone, None)

    def _list(self) -> list[Note]:
        # A sweep comes before its proposal goes. A bucket lists them in the order that shows one
        # of the two, and a directory in any order.
        rounds = range(1 if self._backend.lists_in_order else 2)
        return sorted({n for _ in rounds for n in lease_files.listed(self._backend, COLLECTORS)})

    def _read(self, notes: list[Note], kind: str) -> list[Lines | None]:
        def read(note: Note) -> Lines | None:
            if (found := self._known.get(note)) is None:
                if (lines := note.read(self._backend)) is None:
                    return None
                found = defaultdict(set)
                for line in lines:
                    found[lease_files.key_of(line)].add(line)
                self._known[note] = found
            return found

        return [read(note) for note in notes if note.kind == kind]

    def _read_sweeps(self, notes: list[Note]) -> list[Lines]:
        return list(filter(None, self._read(notes, SWEEP)))

    def claim(self, keys: Iterable[str]) -> None:
        """Pin those that are proposed. It comes before any look at their files."""
        proposed = (key for key in keys if any(key in each for each in self._proposals))
        if wanted := [key for key in proposed if key not in self._claimed]:
            self._wanted += wanted
            with self._claiming:  # one thread asks for all that have gathered
                if not all(key in self._claimed for key in wanted):
                    self.add(batch := sorted(set(self._wanted.copy()) - self._claimed.keys()))
                    self._claimed |= dict.fromkeys(batch, self._sweeps_by_now())

    def _sweeps_by_now(self) -> list[Lines]:
        return self._read_sweeps(lease_files.listed(self._backend, COLLECTORS))

    def is_being_swept(self, keys: Iterable[str]) -> bool:
        sweeps = self._sweeps_by_now()
        return any(key in each for key in keys for each in sweeps)

    def doomed(self, key: str) -> set[str]:
        """The files of a chunk, or the generation, that a collector may remove at any time."""
        self.claim([key])
        return {line for each in self._claimed.get(key, self._sweeps) for line in each.get(key, ())}

    def pin(self, keys: Iterable[str], fence: Fence) -> Note | None:
        """Keep what a manifest needs for as long as it can land. None if the lease is revoked."""
        note = self.add([" ".join(fence), *keys])
        if not self.holds():
            return None
        self._notes.remove(note)  # a request with no answer may yet land
        return note

    def settle(self, pins: Iterable[Note]) -> None:
        """Note that the manifest of these pins has landed, or never will."""
        self._notes.update(pins)

    def holds(self) -> bool:
        return self._note.exists(self._backend)
