"""The collector's half of collecting without locks. `leases.py` has the writer's."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from casstore._backends import lease_files
from casstore._backends.base import Writer
from casstore._backends.lease_files import (
    AWAITED,
    BEAT,
    COLLECTORS,
    LEASE,
    PIN,
    PROPOSAL,
    SWEEP,
    WRITERS,
    Note,
)
from casstore._repository.repository import Repository
from casstore._runtime.cancellation import Backoff

QUIET_SECONDS = 60
"""After so long with no sign of life, a writer is not worth waiting for."""
LEASE_SECONDS = 600
"""After so long, it counts as dead."""
UNFENCED_SECONDS = 86_400
"""So long a dead writer's files stay, if nothing shows that it has done with them."""


class Sweeper:
    """One collector's dealings with writers."""

    def __init__(self, repository: Repository, writer: Writer) -> None:
        self._repository, self._backend, self._writer = repository, repository.backend, writer
        self._pins: dict[Note, list[str]] = {}
        self._proposals: dict[str, set[str]] = {}
        self._quiet: set[str] = set()
        self.has_met_writers = False

    def _listed(self, folder: str, kind: str) -> list[Note]:
        return [note for note in lease_files.listed(self._backend, folder) if note.kind == kind]

    def times(self) -> tuple[float, dict[Note, float]]:
        """Now, and when each writer's file was written, by the clock that stamps those."""
        (own := Note(BEAT, lease_files.new_id())).write(self._writer)
        found = self._backend.times(WRITERS)
        self._writer.discard(own.path)
        notes = {note: at for path, at in found.items() if (note := lease_files.note_at(path))}
        return notes.pop(own, 0.0), notes

    def clear_dead_writers(self) -> None:
        """Revoke the leases that have lapsed, and remove the pins that can no longer matter."""
        if not lease_files.listed(self._backend, WRITERS):
            return
        self.has_met_writers = True
        (now, times), owners = self.times(), defaultdict[str, list[Note]](list)
        for note in sorted(times):
            owners[note.owner].append(note)
        for owner, notes in owners.items():
            if (silence := now - max(map(times.__getitem__, notes))) > LEASE_SECONDS:
                self._writer.discard(Note(LEASE, owner).path)  # first, so that no pin follows
                spent = [n.path for n in notes if n.kind != LEASE and self._is_spent(n, silence)]
                self._repository.parallel_map(self._writer.discard, spent)
            elif silence > QUIET_SECONDS:
                self._quiet.add(owner)

    def _is_spent(self, note: Note, silence: float) -> bool:
        """Fence off the manifest that a pin is for, if any, and say whether the pin may go."""
        lines = note.read(self._backend) if note.kind == PIN else None
        if (fence := lease_files.fence_in(lines or [])) is None:
            return True
        may_be_sure = silence > UNFENCED_SECONDS or not self._backend.requests_may_arrive_late
        return may_be_sure and self._writer.fence_off(fence)

    def pinned(self) -> set[str]:
        """The keys in all pins that have been seen."""
        new = [note for note in self._listed(WRITERS, PIN) if note not in self._pins]
        found = self._repository.parallel_map(lambda note: note.read(self._backend) or [], new)
        self._pins.update(zip(new, found, strict=True))
        return {line for lines in self._pins.values() for line in lines}

    def propose(self, garbage: set[str]) -> None:
        """Take up the proposals of earlier calls, and make one for the rest."""
        notes = lease_files.listed(self._backend, COLLECTORS)
        for owner in sorted({note.owner for note in notes if note.kind != SWEEP}):
            keys = Note(PROPOSAL, owner).read(self._backend) or ()
            self._proposals[owner] = garbage.intersection(keys)
            if not self._proposals[owner]:
                self.withdraw(owner)
        if rest := garbage.difference(*self._proposals.values()):
            Note(PROPOSAL, owner := lease_files.new_id()).write(self._writer, sorted(rest))
            self._proposals[owner] = rest

    def withdraw(self, proposal: str) -> None:
        self._writer.discard(Note(PROPOSAL, proposal).path)
        self._writer.discard(Note(AWAITED, proposal).path)
        del self._proposals[proposal]

    def await_writers(self, timeout: float) -> dict[str, set[str]]:
        """Wait for the writers that may not know of the proposals. Gives those that are clear."""
        if not self._proposals:
            return {}
        deadline, backoff = time.monotonic() + timeout, Backoff(0.02, 2)
        live, awaited = self._live_leases(), {}
        for proposal in self._proposals:
            earlier = Note(AWAITED, proposal).read(self._backend) if live else []
            awaited[proposal] = live if earlier is None else live.intersection(earlier)
            if earlier is None:
                Note(AWAITED, proposal).write(self._writer, sorted(live))
        hopeful = [each for each in awaited.values() if not each & self._quiet]
        while any(live & each for each in hopeful) and time.monotonic() < deadline:
            backoff.sleep()
            live, self.has_met_writers = self._live_leases(), True
        return {at: keys for at, keys in self._proposals.items() if not live & awaited[at]}

    def _live_leases(self) -> set[str]:
        return {note.owner for note in self._listed(WRITERS, LEASE)}

    @contextmanager
    def announcing(self, lines: list[str]) -> Iterator[Callable[[str, str], None]]:
        """Warn writers off some files. Gives the function that removes a path for one line."""
        note, unanswered = Note(SWEEP, lease_files.new_id()), set[str]()

        def remove(line: str, path: str) -> None:
            unanswered.add(f"{line} {path}")
            self._writer.discard(path)
            unanswered.remove(f"{line} {path}")

        def end() -> None:
            with self._backend.writer(durable=False) as writer:
                if unanswered:  # such a request may yet take effect
                    note.write(writer, sorted({each.split()[0] for each in unanswered}))
                else:
                    writer.discard(note.path)

        try:
            note.write(self._writer, lines)
            yield remove
        except BaseException:
            lease_files.tidy_up(end, hurried=True)
            raise
        lease_files.tidy_up(end, hurried=False)

    def standing(self) -> set[str]:
        """The proposals that nobody has withdrawn."""
        return {note.owner for note in self._listed(COLLECTORS, PROPOSAL)}

    def pinned_for_good(self) -> set[str]:
        self.pinned()  # a claim that goes during this round may have been followed by another pin
        return self.pinned()
