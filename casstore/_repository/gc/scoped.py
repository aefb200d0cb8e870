"""Collects only certain chunks, such as those of a run's deleted steps, and stalls no writer.

Every name is still marked, since any may share those chunks. docs/format.md explains why
collecting in two steps is safe.
"""

import os
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from typing import NamedTuple

from casstore._backends.opening import format_of, upgrade
from casstore._backends.staging import clear_dead_writers, pinned_digests
from casstore._format import digests, names
from casstore._repository import locks
from casstore._repository.gc.collector import require_visible_writers
from casstore._repository.gc.garbage import Garbage
from casstore._repository.gc.leasing import LeaseCollector
from casstore._repository.repository import Repository
from casstore._runtime.cancellation import Backoff
from casstore._runtime.mounts import Mount
from casstore.errors import ConflictError

_SMALL_STORE = 256  # the size up to which writers may wait for a mark
_CHUNKS_PER_NAME = 32  # marking this many chunks takes about as long as reading a manifest
_GATE_SECONDS = 0.1
_PATIENT_SECONDS, _LONG_GATE_SECONDS = 600, 60
_LEASE_SECONDS = 10
_CACHE_SECONDS, _CACHE_MARGIN = 60, 1.5


class Pause(NamedTuple):
    seconds: float
    is_for_writers: bool = False
    """Whether it waits for running writes. Otherwise it waits for caches, and must not be cut."""


class ScopedCollection:
    """Removes those of the chunks in `scope` that nothing references."""

    def __init__(self, repository: Repository, scope: set[str]) -> None:
        self._repository, self._scope = repository, scope
        self.deferred: set[str] = set()
        """The digests that a write on another host may still need."""
        self.store_size = 0
        """The cost of a mark, in names. It is known once `run` has yielded or returned."""

    def run(self) -> Generator[Pause, None, None]:
        """Collect. Yield each pause to the caller, with no lock held."""
        repository = self._repository
        has_leases = repository.backend.needs_leases()
        lag = 0 if has_leases else _cache_lag(repository.local.mount)
        if not lag:
            require_visible_writers(repository, has_leases)
        # These writers stage no file, so they hold no lock during a pause.
        with repository.backend.writer(durable=True) as writer:
            garbage = Garbage(repository, writer, dry_run=False, scope=self._scope)
            if has_leases:
                with repository.backend.writer(durable=False) as unsynced:
                    LeaseCollector(repository, unsynced).collect(garbage, _LEASE_SECONDS)
                self.deferred = set(garbage.deferred())
            else:
                garbage.find()
            self.store_size = garbage.marked_names + garbage.count_references() // _CHUNKS_PER_NAME

            def sweep() -> None:
                garbage.confirm(pinned_digests(repository.local))
                items = garbage.unreferenced(garbage.candidates)
                garbage.sweep(items, lambda item, path: writer.discard(path))

            if garbage.candidates and not has_leases:
                if lag or self.store_size > _SMALL_STORE:
                    yield from self._collect_in_two_steps(garbage, lag)
                else:
                    yield from self._without_writers(sweep)
                clear_dead_writers(repository.local)
            garbage.remove_empty_folders()

    def _collect_in_two_steps(self, garbage: Garbage, lag: float) -> Generator[Pause, None, None]:
        repository, local = self._repository, self._repository.local
        if format_of(repository.backend) == 1:  # a reader of that format finds no spare
            upgrade(repository.backend)
        spares: dict[str, str] = {}

        def set_aside() -> None:
            garbage.live |= pinned_digests(local)
            for path in garbage.unreferenced(garbage.candidates):
                if (parsed := digests.parse_path(path)) is not None:
                    spare = digests.spare_path_of(*parsed, os.urandom(16).hex())
                    with suppress(FileNotFoundError):
                        os.rename(local.locate(path), local.locate(spare))
                        spares[spare] = parsed[0]

        yield from self._without_writers(set_aside)
        if lag:
            yield Pause(lag)
            yield from self._without_writers(lambda: None)
            yield Pause(lag)
        garbage.confirm(pinned_digests(local))
        self._require_no_leases()
        needed = {path: digest for path, digest in spares.items() if digest in garbage.live}
        with repository.backend.writer(durable=True) as writer:
            repository.parallel_map(writer.discard, sorted(spares.keys() - needed.keys()))
            with locks.blocking_gc(local):
                for digest in set(needed.values()):
                    repository.chunks.restore(writer, digest)
                    # Another writer may have made the ordinary file, without syncing it.
                    for at in repository.chunks.present(digest):
                        if (file := repository.backend.open(at.path, 0)) is not None:
                            with file:
                                writer.adopt(file)
                writer.flush()
        if needed and lag:  # other hosts may still look for these chunks among the spares
            yield Pause(lag)
        with repository.backend.writer(durable=True) as writer:
            for path, digest in needed.items():
                if repository.chunks.exists(digest):
                    writer.discard(path)

    def _without_writers(self, work: Callable[[], None]) -> Generator[Pause, None, None]:
        """Call `work` at a moment with no running write. New writes wait only briefly for that."""
        began, backoff = time.monotonic(), Backoff(0.5, 10)
        while True:
            # If such a moment never comes by itself, a stall is better than a full disk.
            is_overdue = time.monotonic() - began > _PATIENT_SECONDS
            timeout = _LONG_GATE_SECONDS if is_overdue else _GATE_SECONDS

            def attempt(timeout: float = timeout) -> bool:
                with ExitStack() as held:
                    try:
                        held.enter_context(locks.collecting(self._repository.local, timeout))
                    except ConflictError:
                        return False
                    self._require_no_leases()
                    work()
                    return True

            if self._repository.local.even_if_full(attempt):
                return
            began = time.monotonic() if is_overdue else began
            yield Pause(backoff.next_pause(), is_for_writers=True)

    def _require_no_leases(self) -> None:
        if self._repository.backend.needs_leases():
            raise ConflictError("a host that shares no lock has started to use the store")


def count_names(repository: Repository, most: int) -> int:
    """Return the number of names and their folders. Stop counting soon after `most`."""
    count = 0
    for _, paths in repository.backend.walk(names.TREE, names.is_name_folder):
        if (count := count + 1 + len(paths)) > most:
            break
    return count


def _cache_lag(mount: Mount) -> float:
    """Return how long an NFS client may miss a change, or 0 if waiting is no help or not needed."""
    is_bounded = mount.kind in ("nfs", "nfs4") and not mount.options & {"nocto", "softreval"}
    if not (is_bounded and mount.cache_hazard and mount.lock_hazard is None):
        return 0
    given = dict(option.split("=", 1) for option in mount.options if "=" in option)
    default = 0 if "noac" in mount.options else given.get("actimeo", _CACHE_SECONDS)
    longest = max(float(given.get(option, default)) for option in ("acdirmax", "acregmax"))
    return _CACHE_MARGIN * max(longest, 0.01)
