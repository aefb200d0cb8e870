"""One generation of a dataset as it stood at one moment, and the reading of its records."""

import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from itertools import accumulate
from typing import Any

from casstore._engine.parts import Parts
from casstore._format import packs
from casstore._format.datasets import Generation, Pack, Shard, decode_packs
from casstore._format.manifest import parsing
from casstore._format.packs import ENTRY, short_hash
from casstore._runtime.process import descriptor_share
from casstore._storage.content import Content
from casstore.datasets import _specs
from casstore.datasets._errors import DatasetError, reporting_replacement
from casstore.datasets._layouts import Layout, layout_of
from casstore.datasets._order import Interleaving
from casstore.errors import CorruptError

_INDEX_BUDGET = 256 << 20

# Oldest first, over all datasets, to bound their descriptors together.
_opened: "deque[tuple[weakref.ref[Records], str]]" = deque()


class Snapshot:
    """Never changes, and pickles small: it lists packs, not elements."""

    def __init__(
        self,
        name: str,
        generation: Generation,
        shards: Sequence[Shard],
        segments: Sequence[list[list[Pack]]],
    ) -> None:
        self.name = name
        self.generation = generation
        self.shards = shards
        self.segments = segments
        self.complete = all(shard.sealed for shard in shards)
        self.nbytes = sum(shard.nbytes for shard in shards)
        self._order = Interleaving(shards)
        self.length = self._order.length
        self._packs = [
            [pack for packs in (*frozen, shard.packs) for pack in packs]
            for shard, frozen in zip(shards, segments, strict=True)
        ]
        self._starts = [[0, *accumulate(p.elements for p in each)] for each in self._packs]
        if [starts[-1] for starts in self._starts] != [shard.count for shard in shards]:
            raise CorruptError(f"the packs of the dataset {name!r} do not add up to its length")

    @classmethod
    def read(
        cls,
        parts: Parts,
        name: str,
        generation: Generation,
        shards: Sequence[Shard],
        known: Sequence[list[list[Pack]]] | None = None,
    ) -> "Snapshot":
        """Reads only the segments that are not `known`."""
        segments = []
        for shard, old in zip(shards, known or [[] for _ in shards], strict=True):
            new = (
                parts.generations.segment(name, shard, n) for n in range(len(old), shard.segments)
            )
            segments.append([*old, *map(decode_packs, new)])
        return cls(name, generation, shards, segments)

    def refreshed(self, parts: Parts) -> "Snapshot":
        if self.complete:
            return self
        generations, name = parts.generations, self.name
        shards = [
            old if old.sealed else generations.shard(name, self.generation, old.number)
            for old in self.shards
        ]
        generations.require_listed(name, self.generation.id)
        if [shard.version for shard in shards] == [shard.version for shard in self.shards]:
            return self
        return self.read(parts, name, self.generation, shards, self.segments)

    @property
    def spec(self) -> Any:
        specs = [self.generation.spec, *(shard.spec for shard in self.shards)]
        stored = [spec for spec in specs if spec is not None]
        with parsing(f"the spec of {self.name!r}"):
            return reduce(_specs.widen, map(_specs.decode, stored)) if stored else None

    def raise_failure(self) -> None:
        for shard in self.shards:
            if shard.error is not None:
                raise DatasetError(
                    f"the writer of shard {shard.number} of {self.name!r} failed: {shard.error}"
                )

    def locate(self, index: int) -> tuple[Pack, int]:
        shard, position = (0, index) if len(self._packs) == 1 else self._order.locate(index)
        starts = self._starts[shard]
        at = bisect_right(starts, position) - 1
        return self._packs[shard][at], position - starts[at]


class Records:
    """Reads an element with one `pread` and one hash, once its pack is open."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self._verify = parts.verify
        # A file closes once it is dropped and nobody is reading it, and every read gives its own
        # offset, so threads and forks need no lock.
        self._files: dict[str, Content] = {}
        self._indexes: dict[str, tuple[bytes, list[bytes]]] = {}
        self._index_bytes = 0

    def read(self, snapshot: Snapshot, index: int, may_retry: bool = True) -> tuple[Layout, bytes]:
        pack, position = snapshot.locate(index)
        digest = pack.chunk.digest
        try:
            content = self._files.get(digest) or self._open(snapshot, pack, position)
            entries, layouts = self._indexes.get(digest) or self._read_index(content, pack)
            start, size, layout, expected = ENTRY.unpack_from(entries, position * ENTRY.size)
            if start + size > content.size or layout >= len(layouts):
                raise CorruptError(f"the index of {content.file.label} points outside it")
            record = content.read_range(start, size)
            if self._verify and short_hash(record) != expected:
                raise CorruptError(
                    f"element {index} in {content.file.label} does not match its hash"
                )
            return layout_of(layouts[layout]), record
        except CorruptError as error:
            self._files.pop(digest, None)  # a repair puts a new file in its place
            if may_retry and self.parts.chunks.drop_damaged_copies(error, [pack.chunk]):
                return self.read(snapshot, index, may_retry=False)
            raise self.explain(snapshot, error) from None

    def explain(self, snapshot: Snapshot, error: CorruptError) -> CorruptError:
        with reporting_replacement():
            self.parts.generations.require_listed(snapshot.name, snapshot.generation.id)
        return CorruptError(f"the dataset {snapshot.name!r} is damaged: {error}")

    def _open(self, snapshot: Snapshot, pack: Pack, position: int) -> Content:
        chunks = self.parts.chunks
        # Fetching a whole pack pays if it will stay cached, or is being read from its start.
        whole = chunks.room is None or snapshot.nbytes <= chunks.room or position == 0
        content = (chunks.open if whole else chunks.open_for_parts)(*pack.chunk)
        self._files[pack.chunk.digest] = content
        _opened.append((weakref.ref(self), pack.chunk.digest))
        with suppress(IndexError):
            while len(_opened) > descriptor_share(one_in=8, at_most=chunks.most_open):
                owner, digest = _opened.popleft()
                if (records := owner()) is not None:
                    records._files.pop(digest, None)
        return content

    def _read_index(self, content: Content, pack: Pack) -> tuple[bytes, list[bytes]]:
        index = content.read_range(content.size - pack.index_bytes, pack.index_bytes)
        if short_hash(index).hex() != pack.index_hash or len(index) < pack.elements * ENTRY.size:
            raise CorruptError(f"the index of {content.file.label} does not match its hash")
        if self._index_bytes > _INDEX_BUDGET:
            self._indexes, self._index_bytes = {}, 0
        self._index_bytes += len(index)
        found = index[: pack.elements * ENTRY.size], packs.layouts_in(index, pack.elements)
        self._indexes[pack.chunk.digest] = found
        return found
