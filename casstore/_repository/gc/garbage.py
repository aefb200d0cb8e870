"""Finds garbage by mark and sweep, and removes it. The caller keeps writers out of the way.

An item of garbage is a chunk's path or the id of a dataset's generation. Its key, by which pins
and manifests keep it, is the chunk's digest or that same id.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from casstore._backends.base import Writer
from casstore._backends.local import parent_of
from casstore._backends.opening import upgrade
from casstore._format import digests, names
from casstore._format.manifest import Manifest
from casstore._repository.objects.base import ObjectFile
from casstore._repository.references import References, visit_names
from casstore._repository.repository import Repository
from casstore._runtime.progress import advance, begin_stage
from casstore.errors import CorruptError, NotFoundError

Remove = Callable[[str, str], None]
"""Removes one file or folder. It is given the item of garbage, and then the path."""


class Garbage:
    """The garbage of one collection. A dry run syncs nothing and removes no folder."""

    def __init__(
        self,
        repository: Repository,
        writer: Writer,
        *,
        dry_run: bool,
        scope: set[str] | None = None,
    ) -> None:
        self._repository, self._writer, self._dry_run = repository, writer, dry_run
        self.scope = scope
        """The digests of the only chunks that may be removed, or None for the whole store."""
        self.candidates: dict[str, str] = {}
        """The items that `find` saw unreferenced, with their keys."""
        self.live: set[str] = set()
        """The keys that any pin or manifest has been seen to reference."""
        self._referenced: set[str] = set()  # by manifests alone
        self._marked_versions: set[str] = set()
        self._child_folders: set[str] = set()
        # The digest of each unreferenced file, and its size if the listing gave it.
        self._unswept: dict[str, tuple[str, int | None]] = {}
        self._emptied_folders: list[str] = []
        self.chunk_sizes: list[int] = []
        self.child_sizes: list[int] = []
        self.removed_folders = 0
        self.marked_names = 0
        """The number of names and their folders in the last mark."""

    # Marking

    def find(self, read_pins: Callable[[], set[str]] = set) -> None:
        """Find the candidates. This takes no lock, so that writers wait only for `confirm`."""
        repository = self._repository
        if self.scope is not None:
            self.mark(read_pins())
            unlisted = sorted(self.scope - self._referenced)
            for found in repository.parallel_map(repository.chunks.present, unlisted):
                if found:
                    self._add_candidates(parent_of(found[0].path), dict.fromkeys(found))
            return
        folders, generations = list(repository.chunks.folders()), repository.generations.stored()
        name_counts = self.mark(read_pins())
        for folder, files in folders:
            self._add_candidates(folder, files)
        self.candidates |= {generation: generation for generation in generations - self.live}
        # Remove empty folders of names now, so that `confirm` need not sync them.
        self._remove_folders([folder for folder, count in name_counts.items() if not count])

    def _add_candidates(self, folder: str, files: dict[ObjectFile, int | None]) -> None:
        unlisted = [file for file in files if file.digest not in self._referenced]
        self._unswept |= {file.path: (file.digest, files[file]) for file in unlisted}
        unpinned = [file for file in unlisted if file.digest not in self.live]
        self.candidates |= {file.path: file.digest for file in unpinned}
        if len(unpinned) == len(files):
            self._emptied_folders.append(folder)

    def mark(self, pinned: set[str]) -> dict[str, int]:
        """Mark the pinned keys and all new manifests. Return the count of names in each folder."""
        self.live |= pinned
        begin_stage("marking", None, "names")
        try:
            counts = visit_names(self._repository, self._mark_manifest, skip=self._marked_versions)
        except CorruptError as error:
            if not isinstance(error, OSError):
                advice = "Restore the file, write that name again, or delete it"
                error.args = (f"{error}. Its chunks are unknown, so gc removes nothing. {advice}",)
            raise
        self.marked_names = len(counts) + sum(counts.values())
        return counts

    def _mark_manifest(self, manifest: Manifest, needed: References) -> None:
        self.live.update(listed := [chunk.digest for chunk in needed.chunks])
        self._referenced.update(listed)
        self.live.update([generation.id for generation, _ in needed.generations])
        path_of = self._repository.generations.manifests.path_of
        self._child_folders.update([parent_of(path_of(child.name)) for child in needed.children])
        if not needed.generations:  # a dataset can grow while its root stays the same
            self._marked_versions.add(manifest.version)

    def confirm(self, pinned: set[str]) -> None:
        """Mark for the last time before a sweep, and make the state that was marked durable."""
        if not (folders := self.mark(pinned)):
            root = self._repository.location
            raise CorruptError(
                f"{root}/{names.TREE} is missing, so gc removes nothing: restore that folder"
            )
        if not self._dry_run:
            # If a power cut undid a delete or an overwrite, the old value would lack its chunks.
            self._writer.sync({*folders, *self._child_folders})

    def unreferenced(self, items: Iterable[str], among: set[str] | None = None) -> list[str]:
        """Return the items that are still unmarked. `among` limits the result to those keys."""
        keys = {item: self.candidates[item] for item in items}
        dead = (item for item, key in keys.items() if key not in self.live)
        return sorted(item for item in dead if among is None or keys[item] in among)

    def deferred(self) -> list[str]:
        """Return the digest of each file that no manifest references, and that was not swept."""
        return [digest for digest, _ in self._unswept.values() if digest not in self._referenced]

    def count_references(self) -> int:
        return len(self._referenced)

    # Sweeping

    def sweep(self, items: list[str], remove: Remove) -> None:
        repository = self._repository

        def sweep_file(generation: str | None, path: str) -> int | None:
            size = self._unswept.pop(path, (None, None))[1] or repository.backend.size(path)
            remove(generation or path, path)
            advance(1)
            return size

        def sweep_files(generation: str | None, paths: list[str]) -> list[int]:
            sizes = repository.parallel_map(partial(sweep_file, generation), paths)
            return [size for size in sizes if size is not None]

        paths = [item for item in items if "/" in item]
        begin_stage("sweeping", len(paths), "files")
        self.chunk_sizes += sweep_files(None, paths)
        for generation in (item for item in items if "/" not in item):
            for folder, children in repository.generations.manifests.walk(generation):
                self.child_sizes += sweep_files(generation, list(children))
                remove(generation, f"{folder}/")

    def remove_empty_folders(self) -> None:
        repository = self._repository
        if repository.directory and not self._dry_run:
            empty = self._emptied_folders
            if self.scope is None:
                blobs = repository.backend.walk(
                    repository.blobs.tree, digests.is_fan_out_folder, []
                )
                empty = empty + [at for at, files in blobs if not files]
            self._remove_folders(empty)

    def _remove_folders(self, folders: list[str]) -> None:
        folders = [folder for folder in folders if "/" in folder]  # never a top-level folder
        if folders and self._repository.directory and not self._dry_run:
            # Format 1 promises writers that folders stay. If the marker cannot be upgraded, as on
            # a full disk, the folders are left for a later call.
            with suppress(OSError, NotFoundError):
                upgrade(self._repository.backend)
                self.removed_folders += self._repository.local.remove_if_empty(folders)
