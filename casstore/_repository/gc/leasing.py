"""The collector's side of the lease protocol. `leases.py` has the writer's side."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from casstore._backends import lease_files
from casstore._backends.base import Writer
from casstore._backends.lease_files import (
    AWAITED,
    BEAT,
    COLLECTORS,
    ENDED,
    LEASE,
    PIN,
    PROPOSAL,
    SWEEP,
    WRITERS,
    LeaseFile,
)
from casstore._backends.staging import clear_dead_writers
from casstore._repository import locks
from casstore._repository.gc.garbage import Garbage, Remove
from casstore._repository.repository import Repository
from casstore._runtime.cancellation import Backoff

QUIET_SECONDS = 60
"""A collector does not wait for a writer that has had no heartbeat for this long."""
LEASE_SECONDS = 600
"""A writer that has had no heartbeat for this long counts as dead."""
UNFENCED_SECONDS = 86_400
"""How long after it was sent a request that got no answer may still take effect."""


_ROUND_ITEMS = 1 << 16  # if the collector dies, writers must read a sweep of this length


def _rounds(items: list[str]) -> Iterator[list[str]]:
    return (items[start : start + _ROUND_ITEMS] for start in range(0, len(items), _ROUND_ITEMS))


class LeaseCollector:
    """Collects beside writers that share no lock with it."""

    def __init__(self, repository: Repository, writer: Writer) -> None:
        self._repository, self._backend, self._writer = repository, repository.backend, writer
        self._pins: dict[LeaseFile, list[str]] = {}
        self._proposals: dict[str, set[str]] = {}
        self._quiet: set[str] = set()
        self._has_met_writers = False
        self._unconfirmed: dict[str, set[str]] = {}  # others' proposals that may reappear
        self._has_seen_sweeps = False
        self._now: float | None = None

    def collect(self, garbage: Garbage, timeout: float) -> list[int]:
        """Propose, wait, announce and sweep. Return the sizes of the dead temporary files."""
        # The lock keeps an offline collector on this host from removing this one's lease files.
        with locks.blocking_gc(self._repository.local):
            self._revoke_dead_writers()
            garbage.find(self.read_pins)
            self._propose(set(garbage.candidates.values()), garbage.scope)
            ready = self._await_writers(timeout)
            if self._has_met_writers and ready:  # avoid announcing chunks that are now in use
                garbage.mark(self.read_pins())
            items = garbage.unreferenced(
                garbage.candidates, among=set[str]().union(*ready.values())
            )
            for announced in _rounds(items):
                with self._announcing(announced) as remove:
                    proposed = set[str]().union(*(ready[p] for p in self._still_open(set(ready))))
                    garbage.confirm(self._read_pins_twice())
                    garbage.sweep(garbage.unreferenced(announced, among=proposed), remove)
            swept = set[str]().union(*ready.values())
            for proposal in [
                *ready,
                *(p for p, keys in self._unconfirmed.items() if keys <= swept),
            ]:
                self._withdraw(proposal)
            if self._has_seen_sweeps:
                self._clear_ended_sweeps()
            self._writer.clear_tombstones(self._is_old, offline=False)
            self._backend.drop_cached_except(garbage.live)
            return self._clear_temporary_files()

    def sweep_offline(self, garbage: Garbage, items: list[str]) -> None:
        """Sweep while nothing else runs, and clear what dead writers and collectors have left."""
        if self._backend.requests_may_arrive_late:
            self.read_pins()
            for fence in filter(None, map(lease_files.fence_in, self._pins.values())):
                self._writer.fence_off(fence)
        for folder in (WRITERS, COLLECTORS):
            files = lease_files.list_files(self._backend, folder)
            paths = [file.path for file in files if not self._has_ended(file)]
            self._repository.parallel_map(self._writer.discard, paths)
        self._clear_ended_sweeps()
        for announced in _rounds(items):
            if self._backend.requests_may_arrive_late:
                with self._announcing(announced) as remove:
                    garbage.sweep(announced, remove)
            else:
                garbage.sweep(announced, lambda _, path: self._writer.discard(path))
        self._writer.clear_tombstones(self._is_old, offline=True)
        self._backend.drop_cached_except(garbage.live)

    def _has_ended(self, file: LeaseFile) -> bool:
        return file.kind == SWEEP and (file.read(self._backend) or [])[:1] == [ENDED]

    def _clear_ended_sweeps(self) -> None:
        for path, written_at in self._backend.times(COLLECTORS).items():
            file = lease_files.parse_path(path)
            if file is not None and self._is_old(written_at) and self._has_ended(file):
                self._writer.discard(path)

    def _is_old(self, written_at: float) -> bool:
        """Return whether every request that was sent before this time has ended."""
        if self._now is None:
            self._now = self._write_times()[0]
        return self._now - written_at > UNFENCED_SECONDS

    def _clear_temporary_files(self) -> list[int]:
        local, before = self._repository.local, None
        # In a shared directory a free lock says nothing about other hosts, so go by age.
        if self._repository.directory:
            has_any = clear_dead_writers(local, dry_run=True)
            before = self._write_times()[0] - UNFENCED_SECONDS if has_any else 0
        return clear_dead_writers(local, before=before)

    def _listed(self, folder: str, kind: str) -> list[LeaseFile]:
        return [file for file in lease_files.list_files(self._backend, folder) if file.kind == kind]

    def _write_times(self) -> tuple[float, dict[LeaseFile, float]]:
        """Return the current time and the time of each writer's file, by the storage's clock."""
        (own := LeaseFile(BEAT, lease_files.new_id())).write(self._writer)
        found = self._backend.times(WRITERS)
        self._writer.discard(own.path)
        files = {file: at for path, at in found.items() if (file := lease_files.parse_path(path))}
        return files.pop(own, 0.0), files

    def _revoke_dead_writers(self) -> None:
        """Revoke the leases that have lapsed, and remove the pins that no longer matter."""
        if not lease_files.list_files(self._backend, WRITERS):
            return
        self._has_met_writers = True
        (now, times), owners = self._write_times(), defaultdict[str, list[LeaseFile]](list)
        for file in sorted(times):
            owners[file.owner].append(file)
        for owner, files in owners.items():
            if (silence := now - max(map(times.__getitem__, files))) > LEASE_SECONDS:
                # Remove the lease first, so that its writer cannot commit.
                for file in sorted(
                    {LeaseFile(LEASE, owner), *(n for n in files if n.kind == LEASE)}
                ):
                    self._writer.discard(file.path)
                spent = [n.path for n in files if n.kind != LEASE and self._is_spent(n, silence)]
                self._repository.parallel_map(self._writer.discard, spent)
            elif silence > QUIET_SECONDS:
                self._quiet.add(owner)

    def _is_spent(self, file: LeaseFile, silence: float) -> bool:
        """Stop the commit that a pin is for, if any. Return whether the pin may be removed."""
        lines = file.read(self._backend) if file.kind == PIN else None
        if (fence := lease_files.fence_in(lines or [])) is None:
            return True
        may_be_sure = silence > UNFENCED_SECONDS or not self._backend.requests_may_arrive_late
        return may_be_sure and self._writer.fence_off(fence)

    def read_pins(self) -> set[str]:
        """Return the keys in all pins that this collector has seen."""
        new = [file for file in self._listed(WRITERS, PIN) if file not in self._pins]
        found = self._repository.parallel_map(lambda file: file.read(self._backend) or [], new)
        self._pins.update(zip(new, found, strict=True))
        return {line for lines in self._pins.values() for line in lines}

    def _propose(self, garbage: set[str], scope: set[str] | None) -> None:
        """Take over the proposals of earlier calls, and write a new one for the remaining keys."""
        files = lease_files.list_files(self._backend, COLLECTORS)
        self._has_seen_sweeps = any(file.kind == SWEEP for file in files)
        for owner in sorted({file.owner for file in files if file.kind != SWEEP}):
            proposed = LeaseFile(PROPOSAL, owner).read(self._backend) or []
            if scope is not None and not scope.issuperset(proposed):
                continue  # this collector has not looked at those chunks
            if not (keys := garbage.intersection(proposed)):
                self._withdraw(owner)
            elif LeaseFile(AWAITED, owner) in files:  # its author was answered at the first try
                self._proposals[owner] = keys
            else:
                self._unconfirmed[owner] = keys
        if rest := garbage.difference(*self._proposals.values()):
            LeaseFile(PROPOSAL, owner := lease_files.new_id()).write(self._writer, sorted(rest))
            self._proposals[owner] = rest

    def _withdraw(self, proposal: str) -> None:
        self._writer.discard(LeaseFile(PROPOSAL, proposal).path)
        self._writer.discard(LeaseFile(AWAITED, proposal).path)

    def _may_reappear(self, proposal: str) -> bool:
        """Return whether a late request may write a proposal again after it has been withdrawn."""
        return LeaseFile(PROPOSAL, proposal).path in self._writer.unanswered

    def _await_writers(self, timeout: float) -> dict[str, set[str]]:
        """Wait for the writers that may not have seen the proposals.

        Return the proposals that no longer have such a writer, with their keys.
        """
        if not self._proposals:
            return {}
        deadline, backoff = time.monotonic() + timeout, Backoff(0.02, 2)
        live, awaited = self._live_leases(), {}
        for proposal in self._proposals:
            earlier = LeaseFile(AWAITED, proposal).read(self._backend) if live else []
            awaited[proposal] = live if earlier is None else live.intersection(earlier)
            if earlier is None and not self._may_reappear(proposal):
                LeaseFile(AWAITED, proposal).write(self._writer, sorted(live))
        hopeful = [each for each in awaited.values() if not each & self._quiet]
        while any(live & each for each in hopeful) and time.monotonic() < deadline:
            backoff.sleep()
            live, self._has_met_writers = self._live_leases(), True
        return {at: keys for at, keys in self._proposals.items() if not live & awaited[at]}

    def _live_leases(self) -> set[str]:
        return {file.owner for file in self._listed(WRITERS, LEASE)}

    @contextmanager
    def _announcing(self, lines: list[str]) -> Iterator[Remove]:
        """Announce items for removal, so that writers avoid them. Yield a `Remove`."""
        file, unanswered = LeaseFile(SWEEP, lease_files.new_id()), set[str]()

        def remove(line: str, path: str) -> None:
            unanswered.add(f"{line} {path}")
            self._writer.discard(path)
            if path not in self._writer.unanswered:
                unanswered.remove(f"{line} {path}")

        def end() -> None:
            with self._backend.writer(durable=False) as writer:
                if unanswered:  # an unanswered request may still take effect
                    file.write(writer, [ENDED, *sorted({each.split()[0] for each in unanswered})])
                else:
                    writer.discard(file.path)

        try:
            file.write(self._writer, lines)
            yield remove
        except BaseException:
            lease_files.remove_best_effort(end, hurried=True)
            raise
        lease_files.remove_best_effort(end, hurried=False)

    def _still_open(self, proposals: set[str]) -> set[str]:
        """Return the proposals that every running writer has seen. Write the sweep first."""
        # A writer may have begun while a proposal was missing. Later writers see the sweep.
        if any(map(self._may_reappear, proposals)) and self._live_leases():
            proposals = {each for each in proposals if not self._may_reappear(each)}
        return proposals & self._open_proposals()

    def _open_proposals(self) -> set[str]:
        """Return the proposals that nobody has withdrawn."""
        return {file.owner for file in self._listed(COLLECTORS, PROPOSAL)}

    def _read_pins_twice(self) -> set[str]:
        # A pin that is removed during the first listing may have been replaced by a newer one.
        self.read_pins()
        return self.read_pins()
