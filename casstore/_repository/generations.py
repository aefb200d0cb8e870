"""Reads the generations of datasets: their history and their shards, in `datasets/`.

These child manifests are kept for as long as a root lists their generation. Methods that take
`name`, the dataset's name, use it to tell damage from a dataset that has been replaced.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

from casstore._format import datasets
from casstore._format.datasets import Generation, Listing, Shard
from casstore._format.manifest import Manifest
from casstore._repository.committing import Dependencies
from casstore._repository.manifests import Manifests
from casstore._repository.snapshot import ReplacedError, damaged
from casstore._repository.transaction import Transaction
from casstore._runtime.threads import parallel_map
from casstore.errors import CorruptError


def replaced(name: str) -> ReplacedError:
    return ReplacedError(f"the dataset {name!r} has been replaced or deleted")


class Generations:
    def __init__(self, roots: Manifests) -> None:
        self._roots = roots
        self.manifests = Manifests(roots.backend, datasets.TREE)
        self._concurrency = roots.backend.concurrency

    def find_root(self, name: str) -> Manifest | None:
        return self._roots.find(name)

    @staticmethod
    def listing_of(root: Manifest | None) -> Listing:
        """Return the content of a root. It is empty if `root` is not a dataset."""
        return datasets.decode_root(root) if root is not None and root.is_dataset else Listing()

    def listed_in(
        self, root: Manifest | None, pages: list[Manifest] | None = None
    ) -> list[Generation]:
        """Return all generations, with those of the history. Append the pages read to `pages`."""
        listing = self.listing_of(root)
        older: dict[str, tuple[Generation, ...]] = {}
        child = listing.history
        while root is not None and child is not None:
            if child in older:
                raise damaged(root.name, CorruptError("its history has a cycle"))
            with self.reading_history(root, child):
                page = self.read_child(child)
                older[child], child = datasets.decode_page(page)
            if pages is not None:
                pages.append(page)
        appends = [generation for group in reversed(older.values()) for generation in group]
        return [*listing.generations[:1], *appends, *listing.generations[1:]]

    def job_nodes(self, root: Manifest) -> list[Manifest]:
        """Return all nodes of a dataset's index of jobs."""
        nodes: dict[str, Manifest] = {}
        unread = list(filter(None, [self.listing_of(root).jobs]))
        while unread:
            if (child := unread.pop()) not in nodes:
                with self.reading_history(root, child):
                    nodes[child] = self.read_child(child)
                    unread += datasets.decode_job_node(nodes[child]).nodes.values()
        return list(nodes.values())

    @contextmanager
    def reading_history(self, root: Manifest, child: str) -> Iterator[None]:
        """Name the dataset in a `CorruptError`, or raise `ReplacedError` if its root changed."""
        try:
            yield
        except CorruptError as error:
            if not self._roots.is_at(root.name, root.version):
                raise replaced(root.name) from None
            error.path = self.manifests.path_of(child)
            raise damaged(root.name, error, f"the dataset {root.name!r}") from None

    def require_listed(self, name: str, generation_id: str) -> Generation:
        """Return a generation as it is listed now. Raise `ReplacedError` if it is absent."""
        listed = list(self.listing_of(root := self.find_root(name)).generations)
        if all(generation.id != generation_id for generation in listed):
            listed = self.listed_in(root)
        for generation in listed:
            if generation.id == generation_id:
                return generation
        raise replaced(name)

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
                head = self.read_child(shard.name)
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
                self.read_child(shards[0].name)

    def visible(
        self, root: Manifest, known: Mapping[str, list[Shard]] | None = None
    ) -> list[tuple[Generation, list[Shard]]]:
        """Return the generations that a reader opens, oldest first, each with its shards.

        These are the complete generations, or else the newest one alone. The shards in `known`, by
        the id of their generation, are not read again.
        """
        listed, known = self.listed_in(root), known or {}

        def read(generation: Generation) -> tuple[Generation, list[Shard]]:
            return generation, known.get(generation.id) or self.shards(root.name, generation)

        if datasets.has_jobs(root):
            finished = self._finished_in(root.name, listed)
        else:
            finished = self._sealed_in(root.name, listed)
        if finished:
            return parallel_map(read, finished, self._concurrency)
        newest = read(listed[-1])
        # A killed writer of casstore 0.1.0 may have stored a given spec and no head.
        if not listed[-1].spec_given:
            self.require_opened(root.name, *newest)
        return [newest]

    def _finished_in(self, name: str, listed: list[Generation]) -> list[Generation]:
        """Return the complete generations, with one whose last writer died before marking it.

        That concerns a job without a name, which no retry recognises. The next writer marks it.
        """
        finished, last = [generation for generation in listed if generation.complete], listed[-1]
        if finished and len(listed) == len(finished) + 1 and not datasets.is_named(last.job):
            with suppress(CorruptError):
                follows = last.start is None or last.after == finished[-1].id
                if follows and all(shard.sealed for shard in self.shards(name, last)):
                    return [last] if last.start is None else listed
        return finished

    def _sealed_in(self, name: str, listed: list[Generation]) -> list[Generation]:
        """Return the finished generations of a root from before 0.3, which may not mark them."""
        for index in reversed(range(len(listed))):
            generation = listed[index]
            if generation.complete or all(shard.sealed for shard in self.shards(name, generation)):
                return datasets.parts_up_to(listed, index)
        return []

    def segment(self, name: str, shard: Shard, number: int) -> Manifest:
        with self.reading(name, shard.generation, shard.segment_name(number)):
            return self.read_child(shard.segment_name(number))

    def read_child(self, child: str) -> Manifest:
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
        listing: Listing,
        overwrite: bool,
        if_version: str | None = None,
        needs: Dependencies | None = None,
    ) -> Manifest:
        """Replace a root. Pass `needs` if it adds generations that already have children."""
        head = datasets.encode_root(name, listing)
        return transaction.commit(name, head, b"", overwrite, if_version, needs=needs)
