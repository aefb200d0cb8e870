"""The heads and segments of datasets, in `datasets/`. They live as long as a root lists them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from casstore._format import datasets, packs
from casstore._format.chunks import Chunk
from casstore._format.datasets import Generation, Pack, Shard
from casstore._format.manifest import Manifest
from casstore._repository.committing import Needs
from casstore._repository.manifests import Manifests
from casstore._repository.snapshot import ReplacedError, damaged
from casstore._repository.transaction import Transaction
from casstore._runtime.memory import Data
from casstore._runtime.threads import parallel_map
from casstore.errors import CorruptError

_CHUNKS_PER_SEGMENT = 256


class Generations:
    def __init__(self, roots: Manifests) -> None:
        self._roots = roots
        self.manifests = Manifests(roots.backend, datasets.TREE)
        self._concurrency = roots.backend.concurrency

    @staticmethod
    def listed_in(root: Manifest | None) -> list[Generation]:
        """The generations of a dataset, oldest first. Anything else has none."""
        return datasets.decode_root(root) if root is not None and root.is_dataset else []

    parts_up_to = staticmethod(datasets.parts_up_to)

    def require_listed(self, name: str, generation: str) -> Generation:
        for each in self.listed_in(self._roots.find(name)):
            if each.id == generation:
                return each
        raise ReplacedError(f"the dataset {name!r} has been replaced or deleted")

    @contextmanager
    def reading(self, name: str, generation: str, child: str | None = None) -> Iterator[None]:
        """Tell damage inside from a dataset that was replaced and collected meanwhile."""
        try:
            yield
        except CorruptError as error:
            self.require_listed(name, generation)
            error.path = error.path if child is None else self.manifests.path_of(child)
            raise damaged(name, error, f"the dataset {name!r}") from None

    def head(self, name: str, generation: Generation, number: int) -> tuple[Shard, Manifest | None]:
        """A shard, and its head unless no writer has opened it."""
        shard = Shard(generation.id, number)
        with self.reading(name, generation.id, shard.name):
            if (head := self.manifests.find(shard.name)) is None:
                # A head is there before its first segment, which may have come since.
                has_data = generation.shards > 1 and self.manifests.exists(shard.segment_name(0))
                if not (generation.complete or has_data):
                    return shard, None
                head = self._child(shard.name)
            return datasets.decode_shard(generation.id, number, head), head

    def heads(self, name: str, generation: Generation) -> list[tuple[Shard, Manifest | None]]:
        read = partial(self.head, name, generation)
        return parallel_map(read, range(generation.shards), self._concurrency)

    def require_opened(self, name: str, generation: Generation, shards: list[Shard]) -> None:
        """Raise if there is a spec and no head. A writer has its head before it gives a spec."""
        if generation.spec is not None and not any(shard.version for shard in shards):
            with self.reading(name, generation.id, shards[0].name):
                self._child(shards[0].name)

    def visible(self, root: Manifest) -> list[tuple[Generation, list[Shard]]]:
        """What a reader opens: the newest generation that is complete, or else the newest.

        Those that it is appended to come before it.
        """
        listed, unfinished = self.listed_in(root), []

        def read(generation: Generation) -> tuple[Generation, list[Shard]]:
            return generation, [shard for shard, _ in self.heads(root.name, generation)]

        for at in reversed(range(len(listed))):
            newest = _, shards = read(listed[at])
            if all(shard.sealed for shard in shards):
                earlier = self.parts_up_to(listed, at)[:-1]
                return [*parallel_map(read, earlier, self._concurrency), newest]
            unfinished.append(newest)
        if not unfinished[0][0].spec_given:  # 0.1.0 writes a given spec a moment before the head
            self.require_opened(root.name, *unfinished[0])
        return unfinished[:1]

    def segment(self, name: str, shard: Shard, number: int) -> Manifest:
        with self.reading(name, shard.generation, shard.segment_name(number)):
            return self._child(shard.segment_name(number))

    def packs_in(self, name: str, shard: Shard, segment: int) -> list[Pack]:
        return datasets.decode_packs(self.segment(name, shard, segment))

    def _child(self, child: str) -> Manifest:
        if (found := self.manifests.find(child)) is None:
            raise CorruptError(f"{self.manifests.path_of(child)} is missing")
        return found

    def stored(self) -> set[str]:
        """The ids of the generations that have a folder."""
        folders = (folder.split("/") for folder, _ in self.manifests.walk(None, []))
        found = {steps[1].partition(".")[0] for steps in folders if len(steps) == 2}
        return set(filter(datasets.is_generation_id, found))

    def commit_root(
        self,
        transaction: Transaction,
        name: str,
        generations: list[Generation],
        overwrite: bool,
        if_version: str | None = None,
        needs: Needs | None = None,
    ) -> Manifest:
        """`needs` is for generations that have children, and that the old root does not list."""
        head = datasets.encode_root(name, generations)
        return transaction.commit(name, head, b"", overwrite, if_version, needs=needs)

    def commit_shard(
        self,
        transaction: Transaction,
        generation: Generation,
        shard: Shard,
        records: Sequence[tuple[bytes, Data]],
        large: Sequence[Chunk],
    ) -> Shard:
        """Add a pack of layouts and records, and replace the head that `shard.version` names."""
        added, chunks = [], [*large]
        if records:
            data, index = packs.encode(records)
            chunks.append(transaction.put_bytes(data, 1))
            added.append(Pack(chunks[-1], len(records), len(index), packs.short_hash(index).hex()))
        shard = replace(
            shard,
            count=shard.count + len(records),
            nbytes=shard.nbytes + sum(chunk.size for chunk in chunks),
            packs=shard.packs + added,
            chunks=shard.chunks + chunks,
        )
        # Among several shards, only a segment shows that a missing head is not an unopened one.
        needs_witness = generation.shards > 1 and shard.chunks and not shard.segments
        if needs_witness or len(shard.chunks) >= _CHUNKS_PER_SEGMENT:
            self._commit_segment(transaction, shard)
            shard = replace(shard, segments=shard.segments + 1, packs=[], chunks=[])
        head, condition = datasets.encode_shard(shard), (shard.version is not None, shard.version)
        committed = transaction.commit(
            shard.name, head, b"", *condition, tree=self.manifests, needs=Needs(chunks)
        )
        return replace(shard, version=committed.version)

    def _commit_segment(self, transaction: Transaction, shard: Shard) -> None:
        """Replace a segment that a dead writer left, but not one of a writer that took over."""
        name, overwrite, version = shard.segment_name(shard.segments), True, None
        with suppress(CorruptError):
            left = self.manifests.find(name)
            overwrite, version = left is not None, left.version if left else None
        self.manifests.check_condition(shard.name, shard.version is not None, shard.version)
        segment = datasets.encode_segment(shard)
        transaction.commit(name, segment, b"", overwrite, version, tree=self.manifests)
