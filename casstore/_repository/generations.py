"""Reads the generations of datasets: the heads and segments of their shards, in `datasets/`.

These child manifests are kept for as long as a root lists their generation. Methods that take
`name`, the dataset's name, use it to tell damage from a dataset that has been replaced.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from casstore._format import datasets
from casstore._format.datasets import Generation, Shard
from casstore._format.manifest import Manifest
from casstore._repository.committing import Dependencies
from casstore._repository.manifests import Manifests
from casstore._repository.snapshot import ReplacedError, damaged
from casstore._repository.transaction import Transaction
from casstore._runtime.threads import parallel_map
from casstore.errors import CorruptError


class Generations:
    def __init__(self, roots: Manifests) -> None:
        self._roots = roots
        self.manifests = Manifests(roots.backend, datasets.TREE)
        self._concurrency = roots.backend.concurrency

    def find_root(self, name: str) -> Manifest | None:
        return self._roots.find(name)

    @staticmethod
    def listed_in(root: Manifest | None) -> list[Generation]:
        """Return a dataset's generations, oldest first, or [] if `root` is not a dataset."""
        return datasets.decode_root(root) if root is not None and root.is_dataset else []

    @staticmethod
    def index_in(listed: list[Generation], name: str, generation_id: str) -> int:
        """Return the index of a generation in `listed`. Raise `ReplacedError` if it is absent."""
        for index, generation in enumerate(listed):
            if generation.id == generation_id:
                return index
        raise ReplacedError(f"the dataset {name!r} has been replaced or deleted")

    def require_listed(self, name: str, generation_id: str) -> Generation:
        """Return a generation as the root lists it now. Raise `ReplacedError` if it is absent."""
        listed = self.listed_in(self.find_root(name))
        return listed[self.index_in(listed, name, generation_id)]

    @contextmanager
    def reading(self, name: str, generation_id: str, child: str | None = None) -> Iterator[None]:
        """Name the dataset in a `CorruptError`, or raise `ReplacedError` if it was replaced."""
        try:
            yield
        except CorruptError as error:
            self.require_listed(name, generation_id)
            error.path = error.path if child is None else self.manifests.path_of(child)
            raise damaged(name, error, f"the dataset {name!r}") from None

    def head(self, name: str, generation: Generation, number: int) -> tuple[Shard, Manifest | None]:
        """Return a shard and its head. The head is None if no writer has opened the shard."""
        shard = Shard(generation.id, number)
        with self.reading(name, generation.id, shard.name):
            if (head := self.manifests.find(shard.name)) is None:
                has_data = generation.shards > 1 and self.manifests.exists(shard.segment_name(0))
                if not (generation.complete or has_data):
                    return shard, None
                # A head precedes its first segment, but both may have been written just now.
                head = self._read_child(shard.name)
            return datasets.decode_shard(generation.id, number, head), head

    def heads(self, name: str, generation: Generation) -> list[tuple[Shard, Manifest | None]]:
        read = partial(self.head, name, generation)
        return parallel_map(read, range(generation.shards), self._concurrency)

    def shard(self, name: str, generation: Generation, number: int) -> Shard:
        return self.head(name, generation, number)[0]

    def shards(self, name: str, generation: Generation) -> list[Shard]:
        return [shard for shard, _ in self.heads(name, generation)]

    def require_opened(self, name: str, generation: Generation, shards: list[Shard]) -> None:
        """Raise `CorruptError` if there is a spec but no head. Writers commit a head first."""
        if generation.spec is not None and not any(shard.version for shard in shards):
            with self.reading(name, generation.id, shards[0].name):
                self._read_child(shards[0].name)

    def visible(self, root: Manifest) -> list[tuple[Generation, list[Shard]]]:
        """Return the generations that a reader opens, oldest first, each with its shards.

        These are the newest generation whose shards are all sealed, and those that it is appended
        to. If there is no such generation, a reader opens the newest one alone.
        """
        listed, unfinished = self.listed_in(root), []

        def read(generation: Generation) -> tuple[Generation, list[Shard]]:
            return generation, self.shards(root.name, generation)

        for index in reversed(range(len(listed))):
            generation, shards = read(listed[index])
            if all(shard.sealed for shard in shards):
                earlier = datasets.parts_up_to(listed, index)[:-1]
                return [*parallel_map(read, earlier, self._concurrency), (generation, shards)]
            unfinished.append((generation, shards))
        # A killed writer of casstore 0.1.0 may have stored a given spec and no head.
        if not listed[-1].spec_given:
            self.require_opened(root.name, *unfinished[0])
        return unfinished[:1]

    def segment(self, name: str, shard: Shard, number: int) -> Manifest:
        with self.reading(name, shard.generation, shard.segment_name(number)):
            return self._read_child(shard.segment_name(number))

    def _read_child(self, child: str) -> Manifest:
        if (manifest := self.manifests.find(child)) is None:
            raise CorruptError(f"{self.manifests.path_of(child)} is missing")
        return manifest

    def stored(self) -> set[str]:
        """Return the ids of the generations that have a folder, whether or not they are listed."""
        folders = (folder.split("/") for folder, _ in self.manifests.walk(None, []))
        ids = {parts[1].partition(".")[0] for parts in folders if len(parts) == 2}
        return set(filter(datasets.is_generation_id, ids))

    def commit_root(
        self,
        transaction: Transaction,
        name: str,
        generations: list[Generation],
        overwrite: bool,
        if_version: str | None = None,
        needs: Dependencies | None = None,
    ) -> Manifest:
        """Replace a root. Pass `needs` if it adds generations that already have children."""
        head = datasets.encode_root(name, generations)
        return transaction.commit(name, head, b"", overwrite, if_version, needs=needs)
