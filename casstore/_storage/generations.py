"""The heads and segments of datasets, in `datasets/`. They live as long as a root lists them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from casstore._format import datasets, manifest, names
from casstore._format.datasets import Generation, Shard
from casstore._format.manifest import Manifest
from casstore._runtime.threads import parallel_map
from casstore._storage.base import Storage, Writer
from casstore._storage.manifests import Manifests
from casstore.errors import ConflictError, CorruptError

_CHUNKS_PER_SEGMENT = 256


class ReplacedError(ConflictError):
    """The dataset was replaced or deleted, and then collected, while it was in use."""


class DamagedPartError(CorruptError):
    path = ""


class Generations:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._roots = Manifests(storage)
        self.manifests = Manifests(storage, datasets.TREE)

    def is_listed(self, name: str, generation: str) -> bool:
        root = self._roots.head_at(names.path_of(name))
        listed = datasets.decode_root(root) if root is not None and root.is_dataset else []
        return any(each.id == generation for each in listed)

    def require_listed(self, name: str, generation: str) -> None:
        if not self.is_listed(name, generation):
            raise ReplacedError(f"the dataset {name!r} has been replaced or deleted")

    def shard(self, name: str, generation: Generation, number: int) -> Shard:
        unopened = Shard(generation.id, number)
        with self._reading(name, unopened, unopened.name) as path:
            if (head := self.manifests.head_at(path)) is not None:
                return datasets.decode_shard(generation.id, number, head)
            if generation.complete:
                raise CorruptError(f"{path} is missing")
        return unopened

    def shards(self, name: str, generation: Generation) -> list[Shard]:
        read = partial(self.shard, name, generation)
        return parallel_map(read, range(generation.shards), self._storage.min_width)

    def visible(self, root: Manifest) -> tuple[Generation, list[Shard]]:
        """What a reader opens: the newest generation that is complete, or else the newest."""
        newest = None
        for generation in reversed(datasets.decode_root(root)):
            shards = self.shards(root.name, generation)
            if all(shard.sealed for shard in shards):
                return generation, shards
            newest = newest or (generation, shards)
        assert newest is not None
        return newest

    def segment(self, name: str, shard: Shard, segment: int) -> Manifest:
        return self._part(name, shard, shard.segment_name(segment))

    def parts_of(self, name: str, shard: Shard) -> list[Manifest]:
        segments = [self.segment(name, shard, segment) for segment in range(shard.segments)]
        return segments + ([self._part(name, shard, shard.name)] if shard.version else [])

    def all_parts(self, root: Manifest) -> list[Manifest]:
        shards = (s for each in datasets.decode_root(root) for s in self.shards(root.name, each))
        return [part for shard in shards for part in self.parts_of(root.name, shard)]

    def _part(self, name: str, shard: Shard, part: str) -> Manifest:
        with self._reading(name, shard, part) as path:
            if (found := self.manifests.head_at(path)) is None:
                raise CorruptError(f"{path} is missing")
            return found

    @contextmanager
    def _reading(self, name: str, shard: Shard, part: str) -> Iterator[str]:
        path = self.manifests.path_of(part)
        try:
            yield path
        except CorruptError as error:
            self.require_listed(name, shard.generation)
            damaged = DamagedPartError(f"the dataset {name!r} is damaged: {error}")
            damaged.path = path
            raise damaged from None

    # The callers of all that follows hold the collection lock.

    def commit_root(
        self,
        writer: Writer,
        name: str,
        generations: list[Generation],
        overwrite: bool,
        if_version: str | None,
    ) -> Manifest:
        head = datasets.encode_root(name, generations)
        self._roots.commit(writer, name, [head], overwrite, if_version)
        return manifest.decode_head(head, len(head), names.path_of(name))

    def commit_shard(self, writer: Writer, shard: Shard) -> Shard:
        """Replace the head that `shard.version` names. Its chunks must have been flushed."""
        if len(shard.chunks) >= _CHUNKS_PER_SEGMENT:
            self._commit_segment(writer, shard)
            shard = replace(shard, segments=shard.segments + 1, packs=[], chunks=[])
        head, path = datasets.encode_shard(shard), self.manifests.path_of(shard.name)
        self.manifests.commit(writer, shard.name, [head], shard.version is not None, shard.version)
        return replace(shard, version=manifest.decode_head(head, len(head), path).version)

    def _commit_segment(self, writer: Writer, shard: Shard) -> None:
        """A writer that died may have left one. A writer that took the shard over must keep its."""
        name, overwrite, version = shard.segment_name(shard.segments), True, None
        with suppress(CorruptError):
            left = self.manifests.head_at(self.manifests.path_of(name))
            overwrite, version = left is not None, left.version if left else None
        self.manifests.check_condition(shard.name, shard.version is not None, shard.version)
        self.manifests.commit(writer, name, [datasets.encode_segment(shard)], overwrite, version)

    def stored(self) -> set[str]:
        folders = (path.rpartition("/")[2] for path in self._storage.children(datasets.TREE)[0])
        found = {folder.partition(".")[0] for folder in folders if names.is_name_folder(folder)}
        return set(filter(datasets.is_generation_id, found))

    def remove(self, generation: str, dry_run: bool) -> int:
        """Gives the bytes freed. Its folder may go too, because no id is ever used again."""
        freed = 0
        for folder, paths in self.manifests.walk(generation):
            freed += sum(self._storage.size(path) or 0 for path in paths)
            if not dry_run:
                for path in paths:
                    self._storage.discard(path)
                self._storage.discard_folder(folder)
        return freed
