"""`gc()`: removes the chunks that no manifest lists, and dead writers' temporary files."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from casstore._engine.parts import Parts
from casstore._format import names
from casstore._format.datasets import decode_root
from casstore._runtime import task
from casstore._runtime.threads import parallel_map
from casstore._storage import locks
from casstore._storage.manifests import Manifests
from casstore._storage.objects import ObjectFile
from casstore._storage.staging import clear_dead_writers, pinned_digests
from casstore.errors import ConflictError, CorruptError


@dataclass(frozen=True)
class GcReport:
    """What `gc()` removed, or with `dry_run` would remove."""

    removed_chunks: int
    removed_temporary_files: int
    freed_bytes: int
    dry_run: bool


def collect(parts: Parts, *, dry_run: bool, offline: bool, timeout: float) -> GcReport:
    storage = parts.storage
    if not dry_run:
        parts.require_writable()
        if not offline and (hazard := storage.lock_hazard):
            raise ConflictError(
                f"gc cannot see writers on other hosts, because {hazard}: "
                "stop them all, and then pass offline=True"
            )
    marks = _Marks(parts)
    marks.update()
    unlisted = [at for at in parts.chunks if at.digest not in marks.digests]
    dead = parts.generations.stored() - marks.generations
    if (unlisted or dead) and storage.has_lost(names.TREE):
        raise CorruptError(f"{storage.root}/{names.TREE} is missing, so gc removes nothing")
    sizes: list[int] = []
    parts_bytes = 0
    if unlisted or dead:
        with nullcontext() if dry_run else locks.collecting(storage.local, timeout):
            if not parts.read_only:
                marks.digests |= pinned_digests(storage.local)
            folders = marks.update()
            if not dry_run:
                # A delete or overwrite that a power cut undid would bring back a gutted value.
                storage.sync(folders)
            garbage = [at for at in unlisted if at.digest not in marks.digests]
            task.begin("sweeping", len(garbage), "files")
            swept = parallel_map(lambda at: _sweep(parts, at, dry_run), garbage, parts.io_width())
            sizes = [size for size in swept if size is not None]
            parts_bytes = sum(
                parts.generations.remove(each, dry_run) for each in dead - marks.generations
            )
    temporary = [] if parts.read_only else list(clear_dead_writers(storage.local, dry_run=dry_run))
    return GcReport(len(sizes), len(temporary), sum(sizes) + parts_bytes + sum(temporary), dry_run)


class _Marks:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._versions: dict[str, str] = {}
        self.digests: set[str] = set()
        self.generations: set[str] = set()

    def update(self) -> list[str]:
        """Mark what every manifest not seen before needs. Gives the folders that it listed."""
        task.begin("marking", None, "names")
        folders = self._mark_below(self._parts.manifests, None)
        for generation in list(self.generations):
            folders += self._mark_below(self._parts.generations.manifests, generation)
        return folders

    def _mark_below(self, manifests: Manifests, prefix: str | None) -> list[str]:
        found = list(manifests.walk(prefix))
        paths = [path for _, paths in found for path in paths]
        parallel_map(partial(self._mark, manifests), paths, self._parts.storage.min_width)
        return [folder for folder, paths in found if paths or prefix is None]

    def _mark(self, manifests: Manifests, path: str) -> None:
        try:
            manifest = manifests.head_at(path)
            if manifest is not None and self._versions.get(path) != manifest.version:
                self.digests.update([chunk.digest for chunk in manifest.chunks])
                if manifest.is_dataset and manifests is self._parts.manifests:
                    self.generations.update([each.id for each in decode_root(manifest)])
                self._versions[path] = manifest.version
        except CorruptError as error:
            raise CorruptError(
                f"{error}. Its chunks are unknown, so gc removes nothing: "
                "save that name again, or delete it"
            ) from None
        task.advance(1)


def _sweep(parts: Parts, at: ObjectFile, dry_run: bool) -> int | None:
    size = parts.storage.size(at.path)
    if not dry_run:
        parts.storage.discard(at.path)
    task.advance(1)
    return size
