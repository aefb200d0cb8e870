"""`gc()`: removes the chunks that no manifest lists, dead writers' files, and empty folders."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from casstore._backends import lease_files
from casstore._backends.base import Writer
from casstore._backends.local import parent_of
from casstore._backends.opening import format_of
from casstore._backends.staging import clear_dead_writers, pinned_digests
from casstore._format import digests, marker, names
from casstore._format.manifest import Manifest
from casstore._repository import locks
from casstore._repository.gc.leasing import UNFENCED_SECONDS, Sweeper
from casstore._repository.references import References, visit_names
from casstore._repository.repository import Repository
from casstore._runtime.progress import advance, begin_stage
from casstore.errors import ConflictError, CorruptError

_ROUND_LINES = 1 << 16  # a collector that dies leaves writers a list of so many


@dataclass(frozen=True)
class GcReport:
    """What `gc()` removed, or with `dry_run` would remove."""

    removed_chunks: int
    removed_temporary_files: int
    freed_bytes: int
    dry_run: bool
    deferred_chunks: int = 0
    """Those that a write on another host may still need. A later call looks at them again."""
    removed_folders: int = field(default=0, compare=False)
    """Empty ones. `dry_run` does not count them."""


def gc_hazard(repository: Repository, *, is_upgraded: bool) -> str | None:
    """Why a collector here may fail to see a writer on another host."""
    if repository.directory is None:
        hazard: str | None = "a bucket has no locks"
    else:
        mount = repository.local.mount
        hazard = mount.lock_hazard or mount.cache_hazard
        if not mount.needs_leases:
            return hazard
    return None if is_upgraded else f"{hazard}, and 0.1.0 may be among them until `upgrade()`"


def collect(repository: Repository, *, dry_run: bool, offline: bool, timeout: float) -> GcReport:
    backend = repository.backend
    is_upgraded = format_of(backend) >= marker.WITHOUT_FIRST_RELEASE
    if not dry_run:
        repository.require_writable()
        if not offline and (hazard := gc_hazard(repository, is_upgraded=is_upgraded)):
            raise ConflictError(
                f"gc cannot see writers on other hosts, because {hazard}: "
                "stop them all, and then pass offline=True"
            )
    has_leases = backend.needs_leases()

    def attempt() -> GcReport:
        with backend.writer(durable=True) as writer, backend.writer(durable=False) as for_notes:
            run = _Collection(repository, writer, dry_run=dry_run, is_upgraded=is_upgraded)
            sweeper = Sweeper(repository, for_notes)
            if dry_run:
                run.count(sweeper.pinned if has_leases and not offline else set)
            elif has_leases and is_upgraded and not offline:
                # The lock keeps an offline collector on this host from clearing this one's files.
                with locks.holding_off_collection(repository.local):
                    run.beside_leases(sweeper, timeout)
            else:
                run.under_locks(timeout, clears_leases=has_leases and offline)
            return run.finish()

    return repository.local.even_if_full(attempt)


class _Collection:
    """One call. A line is a chunk's path, or a generation's id."""

    def __init__(
        self, repository: Repository, writer: Writer, *, dry_run: bool, is_upgraded: bool
    ) -> None:
        self._repository, self._writer, self._dry_run = repository, writer, dry_run
        self._marks = _Marks(repository)
        self._removes_folders = is_upgraded and not (dry_run or repository.directory is None)
        self._garbage: dict[str, str] = {}  # the key of each line
        self._sizes: dict[str, int | None] = {}  # of the chunks among them, until they are swept
        self._emptied: list[str] = []
        self._chunks: list[int] = []
        self._children: list[int] = []
        self._temporary: list[int] = []
        self._deferred = self._removed_folders = 0

    def count(self, pinned: Callable[[], set[str]]) -> None:
        repository = self._repository
        self._find_garbage(pinned)
        if self._garbage:
            self._mark_for_good(set() if repository.read_only else pinned_digests(repository.local))
            self._sweep(self._unmarked(self._garbage), lambda *_: None)
        if not repository.read_only:
            self._temporary = clear_dead_writers(repository.local, dry_run=True)

    def under_locks(self, timeout: float, *, clears_leases: bool) -> None:
        backend, local = self._repository.backend, self._repository.local
        self._find_garbage(set)
        if self._garbage or clears_leases:
            with locks.collecting(local, timeout):
                self._mark_for_good(pinned_digests(local))
                self._sweep(self._unmarked(self._garbage), lambda _, at: self._writer.discard(at))
                for folder in (lease_files.WRITERS, lease_files.COLLECTORS) * clears_leases:
                    paths = [note.path for note in lease_files.listed(backend, folder)]
                    self._repository.parallel_map(self._writer.discard, paths)
        self._temporary = clear_dead_writers(local)

    def beside_leases(self, sweeper: Sweeper, timeout: float) -> None:
        sweeper.clear_dead_writers()
        self._find_garbage(sweeper.pinned)
        sweeper.propose(set(self._garbage.values()))
        clear = sweeper.await_writers(timeout)
        if sweeper.has_met_writers and clear:  # so that writers are not warned off what is in use
            self._marks.keys |= sweeper.pinned()
            self._marks.update()
        lines = self._unmarked(self._garbage, among=set[str]().union(*clear.values()))
        for start in range(0, len(lines), _ROUND_LINES):
            with sweeper.announcing(announced := lines[start : start + _ROUND_LINES]) as remove:
                standing = set[str]().union(*(clear.get(at, ()) for at in sweeper.standing()))
                self._mark_for_good(sweeper.pinned_for_good())
                self._sweep(self._unmarked(announced, among=standing), remove)
        for proposal in clear:
            sweeper.withdraw(proposal)
        self._deferred = len(self._unmarked(self._sizes))
        local, before = self._repository.local, None
        # In a shared folder, a free lock says nothing of other hosts.
        if self._repository.directory:
            has_any = clear_dead_writers(local, dry_run=True)
            before = sweeper.times()[0] - UNFENCED_SECONDS if has_any else 0
        self._temporary = clear_dead_writers(local, before=before)

    def _find_garbage(self, pinned: Callable[[], set[str]]) -> None:
        """A first look, with no lock, so that writers wait only for what changes meanwhile."""
        repository, marks = self._repository, self._marks
        folders, generations = list(repository.chunks.folders()), repository.generations.stored()
        marks.keys |= pinned()
        named = marks.update()
        for folder, found in folders:
            unlisted = {at: size for at, size in found.items() if at.digest not in marks.keys}
            self._garbage |= {at.path: at.digest for at in unlisted}
            self._sizes |= {at.path: size for at, size in unlisted.items()}
            self._emptied += [folder] * (len(unlisted) == len(found))
        self._garbage |= {each: each for each in generations - marks.keys}
        # Now, or each would have to be synced.
        self._remove_folders(folder for folder, count in named.items() if not count)

    def _unmarked(self, lines: Iterable[str], among: set[str] | None = None) -> list[str]:
        keys = ((line, self._garbage[line]) for line in lines)
        unmarked = ((line, key) for line, key in keys if key not in self._marks.keys)
        return sorted(line for line, key in unmarked if among is None or key in among)

    def _mark_for_good(self, pinned: set[str]) -> None:
        """The last look before a sweep."""
        self._marks.keys |= pinned
        if not (folders := self._marks.update()):
            root = self._repository.backend.root
            raise CorruptError(f"{root}/{names.TREE} is missing, so gc removes nothing")
        if not self._dry_run:
            # A delete or overwrite that a power cut undid would bring back a gutted value.
            self._writer.sync({*folders, *self._marks.child_folders})

    def _sweep(self, lines: list[str], remove: Callable[[str, str], None]) -> None:
        repository = self._repository

        def sweep(line: str | None, path: str) -> int | None:
            size = self._sizes.pop(path, None) or repository.backend.size(path)
            remove(line or path, path)
            advance(1)
            return size

        def sweep_all(line: str | None, paths: list[str]) -> list[int]:
            sizes = repository.parallel_map(partial(sweep, line), paths)
            return [size for size in sizes if size is not None]

        paths = [line for line in lines if "/" in line]
        begin_stage("sweeping", len(paths), "files")
        self._chunks += sweep_all(None, paths)
        for generation in (line for line in lines if "/" not in line):
            for folder, children in repository.generations.manifests.walk(generation):
                self._children += sweep_all(generation, list(children))
                remove(generation, f"{folder}/")  # on any format, because no id is used again

    def _remove_folders(self, folders: Iterable[str]) -> None:
        if self._removes_folders:
            self._removed_folders += self._repository.local.remove_if_empty(folders)

    def finish(self) -> GcReport:
        if self._removes_folders:
            backend, blobs = self._repository.backend, self._repository.blobs.tree
            listing = backend.walk(blobs, digests.is_fan_out_folder, [])
            self._remove_folders([*self._emptied, *(at for at, found in listing if not found)])
        return GcReport(
            len(self._chunks),
            len(self._temporary),
            sum(self._chunks + self._children + self._temporary),
            self._dry_run,
            self._deferred,
            self._removed_folders,
        )


class _Marks:
    """All that any manifest seen so far needs."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self.keys: set[str] = set()
        """Digests, and the ids of generations."""
        self.child_folders: set[str] = set()
        self._versions: set[str] = set()

    def update(self) -> dict[str, int]:
        """Mark what has changed, and give the folders of names."""
        begin_stage("marking", None, "names")
        try:
            return visit_names(self._repository, self._mark, skip=self._versions)
        except CorruptError as error:
            if not isinstance(error, OSError):
                advice = "so gc removes nothing: bring it back, write that name again, or delete it"
                error.args = (f"{error}. Its chunks are unknown, {advice}",)
            raise

    def _mark(self, manifest: Manifest, needed: References) -> None:
        self.keys.update([chunk.digest for chunk in needed.chunks])
        self.keys.update([generation.id for generation, _ in needed.generations])
        path_of = self._repository.generations.manifests.path_of
        self.child_folders.update([parent_of(path_of(child.name)) for child in needed.children])
        if not needed.generations:  # a dataset grows under an unchanged root
            self._versions.add(manifest.version)
