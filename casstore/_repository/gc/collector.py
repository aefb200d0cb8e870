"""`gc()`: removes unreferenced chunks, the temporary files of dead writers, and empty folders.

`Garbage` marks and sweeps. A protocol drives it so that no running write loses a chunk: locks
where all hosts share them, and leases elsewhere. docs/format.md specifies both.
"""

from dataclasses import dataclass, field

from casstore._backends.base import Writer
from casstore._backends.opening import format_of
from casstore._backends.staging import clear_dead_writers, pinned_digests
from casstore._repository import locks
from casstore._repository.gc.garbage import Garbage
from casstore._repository.gc.leasing import LeaseCollector
from casstore._repository.repository import Repository
from casstore.errors import ConflictError


@dataclass(frozen=True)
class GcReport:
    """What `gc()` removed, or with `dry_run` would remove."""

    removed_chunks: int
    removed_temporary_files: int
    freed_bytes: int
    dry_run: bool
    deferred_chunks: int = 0
    """Chunks that were kept because a write on another host may still need them."""
    removed_folders: int = field(default=0, compare=False)
    """Empty folders. A dry run does not count them."""


def collect(repository: Repository, *, dry_run: bool, offline: bool, timeout: float) -> GcReport:
    backend = repository.backend
    has_leases = backend.needs_leases()
    if not dry_run:
        repository.require_writable()
        if not offline:
            require_visible_writers(repository, has_leases)

    def attempt() -> GcReport:
        with backend.writer(durable=True) as writer, backend.writer(durable=False) as unsynced:
            garbage = Garbage(repository, writer, dry_run=dry_run)
            leases = LeaseCollector(repository, unsynced) if has_leases and not offline else None
            if dry_run:
                temporary = _count(repository, garbage, leases)
            elif leases is not None:
                temporary = leases.collect(garbage, timeout)
            else:
                temporary = _collect_under_locks(repository, garbage, writer, timeout, has_leases)
            garbage.remove_empty_folders()
        return GcReport(
            removed_chunks=len(garbage.chunk_sizes),
            removed_temporary_files=len(temporary),
            freed_bytes=sum(garbage.chunk_sizes + garbage.child_sizes + temporary),
            dry_run=dry_run,
            deferred_chunks=0 if leases is None else len(garbage.deferred()),
            removed_folders=garbage.removed_folders,
        )

    return repository.local.even_if_full(attempt)


def require_visible_writers(repository: Repository, has_leases: bool) -> None:
    hazard = repository.backend.gc_hazard()
    # Upgrading the marker here would not stop a writer that has the store open already.
    if hazard is None and has_leases and format_of(repository.backend) == 1:
        hazard = "writers need no lease in a store of format 1, until you call `upgrade()`"
    if hazard is not None:
        raise ConflictError(
            f"gc cannot see writers on other hosts, because {hazard}: "
            "stop them all, and then pass offline=True"
        )


def _count(repository: Repository, garbage: Garbage, leases: LeaseCollector | None) -> list[int]:
    """Make a dry run. Like each protocol, it returns the sizes of the dead temporary files."""
    garbage.find(set if leases is None else leases.read_pins)
    if garbage.candidates:
        garbage.confirm(set() if repository.read_only else pinned_digests(repository.local))
        garbage.sweep(garbage.unreferenced(garbage.candidates), lambda item, path: None)
    return [] if repository.read_only else clear_dead_writers(repository.local, dry_run=True)


def _collect_under_locks(
    repository: Repository, garbage: Garbage, writer: Writer, timeout: float, clear_leases: bool
) -> list[int]:
    """Sweep while an exclusive lock keeps all writers out."""
    garbage.find()
    if garbage.candidates or clear_leases:
        with locks.collecting(repository.local, timeout):
            garbage.confirm(pinned_digests(repository.local))
            items = garbage.unreferenced(garbage.candidates)
            if clear_leases:
                LeaseCollector(repository, writer).sweep_offline(garbage, items)
            else:
                garbage.sweep(items, lambda item, path: writer.discard(path))
    return clear_dead_writers(repository.local)
