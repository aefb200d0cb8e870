"""Reads records out of packs, with one `pread` and one hash once a pack is open.

On a bucket, a pack is either fetched whole or read by ranges, and the requests of a batch overlap.
"""

import itertools
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from casstore._core import (
    BUFFER_BYTES,
    CHECKSUM_BYTES,
    ENTRY,
    Content,
    InMemory,
    Job,
    Objects,
    Pack,
    PerProcess,
    decode_index,
    descriptor_share,
    engine,
    parallel_map,
    short_hash,
)
from casstore.errors import ConflictError, CorruptError

R = TypeVar("R")

_INDEX_BUDGET = 256 << 20
_LEAST_OPEN, _MOST_OPEN = 16, 1024
_MOST_IN_MEMORY = 16
_MOST_READING_AHEAD = 64

# A damaged copy, or an object that was repaired or collected: either way, open it again.
_STALE = (CorruptError, ConflictError)

_entry_at, _ENTRY_BYTES = ENTRY.unpack_from, ENTRY.size
_Index = tuple[bytes, list[bytes], bytes]
Record = tuple[bytes, bytes]
"""An element's layout, and its checked record."""
_Records = dict[int, Record]

# Oldest first, over all readers, to bound their descriptors and their memory together.
_on_disk: "deque[tuple[weakref.ref[PackReader], str]]" = deque()
_in_memory: "deque[tuple[weakref.ref[PackReader], str]]" = deque()


class OpenPack:
    """A pack's file and its checked index."""

    def __init__(self, content: Content, index: _Index, verify: bool) -> None:
        self.file = file = content.file
        self.is_whole = file.local_path is not None or isinstance(file, InMemory)
        """Whether it is on this machine. Otherwise every read is a request."""
        self._content = content
        self._entries, self._layouts, self._checksums = index
        self._verify = verify
        self._read: Callable[[int, int], bytes] = content.read_range
        if content.index is None:
            self._read = file.read

    def record(self, position: int, read: Callable[[int, int], bytes] | None = None) -> Record:
        start, size, layout, expected = _entry_at(self._entries, position * _ENTRY_BYTES)
        if start + size > self._content.size or layout >= len(self._layouts):
            raise CorruptError(f"the index of {self.file.label} points outside it")
        record, at = (read or self._read)(start, size), position * CHECKSUM_BYTES
        checksum = self._checksums[at : at + CHECKSUM_BYTES]
        if self._verify and not engine.matches(record, checksum, expected):
            raise CorruptError(f"element {position} of {self.file.label} does not match its hash")
        return self._layouts[layout], record

    def records(self, positions: Iterable[int]) -> _Records:
        return {position: self.record(position) for position in positions}

    def run(self, positions: Sequence[int]) -> _Records:
        """Neighbours, with one read."""
        entries = [_entry_at(self._entries, each * _ENTRY_BYTES) for each in positions]
        stop = min(max(start + size for start, size, *_ in entries), self._content.size)
        first = min(stop, *(start for start, *_ in entries))
        span = self._read(first, stop - first)

        def read(start: int, size: int) -> bytes:
            return span[start - first : start - first + size]

        return {position: self.record(position, read) for position in positions}


def _runs_in(positions: Iterable[int]) -> list[list[int]]:
    runs = itertools.groupby(enumerate(sorted(positions)), lambda each: each[1] - each[0])
    return [[position for _, position in run] for _, run in runs]


class PackReader:
    """In its calls, `total_bytes` is the size of all packs in use."""

    def __init__(self, chunks: Objects) -> None:
        self.chunks = chunks
        self.concurrency = chunks.backend.concurrency
        # A file closes once it is dropped and nobody is reading it, and every read gives its own
        # offset, so threads and forks need no lock.
        self._whole: dict[str, OpenPack] = {}
        self._ranged: dict[str, OpenPack] = {}
        self._reading_ahead: OrderedDict[str, OpenPack] = OrderedDict()
        self._cached: set[str] = set()
        """Those that came from this machine's disk when they were last opened."""
        self._indexes: dict[str, _Index] = {}
        self._index_bytes = 0
        self._turns = PerProcess(dict[str, "threading.RLock"])

    def read(self, pack: Pack, position: int, total_bytes: int) -> Record:
        if (opened := self._whole.get(pack.chunk.digest)) is not None:
            try:
                return opened.record(position)
            except CorruptError:
                self._whole.pop(pack.chunk.digest, None)  # a repair puts a new file in its place
        whole = self._pays_whole(pack, (position,), total_bytes)
        return self._use(pack, whole, lambda opened: opened.record(position))

    def open_whole(self, pack: Pack) -> OpenPack:
        """Fetch a pack, for a caller that holds it for as long as it is needed."""

        def use(content: Content) -> OpenPack:
            content.file.prefetch()
            return self._with_index(content, pack)

        return self.chunks.read(pack.chunk.digest, pack.chunk.size, use, keep_open=True)

    def fetch(
        self,
        places: Sequence[tuple[Pack, int]],
        total_bytes: int,
        held: Mapping[str, Job[OpenPack]],
    ) -> list[Record]:
        """Read records with their requests overlapping. `held` has jobs of `open_whole`."""
        wanted: dict[str, tuple[Pack, set[int]]] = {}
        for pack, position in places:
            wanted.setdefault(pack.chunk.digest, (pack, set()))[1].add(position)
        found: dict[str, _Records] = {}
        for digest, (pack, positions) in wanted.items():  # threads would only slow these
            with suppress(CorruptError):
                if digest in held:
                    found[digest] = held[digest].result().records(positions)
                elif (opened := self._whole.get(digest)) is not None:
                    found[digest] = opened.records(positions)
                elif digest in self._cached:
                    found[digest] = self._from_cache(pack, positions)
        if absent := [each for digest, each in wanted.items() if not found.get(digest)]:
            found |= self._request(absent, total_bytes)
        return [found[pack.chunk.digest][position] for pack, position in places]

    def _from_cache(self, pack: Pack, positions: Iterable[int]) -> _Records:
        def use(content: Content) -> _Records:
            if content.file.local_path is None:
                self._cached.clear()  # it was evicted, and others will have been
                return {}
            records = (opened := self._with_index(content, pack)).records(positions)
            self._keep_whole(content.digest, opened)
            return records

        chunk = pack.chunk
        return self.chunks.read(chunk.digest, chunk.size, use, whole=False, keep_open=True)

    def _request(
        self, wanted: list[tuple[Pack, set[int]]], total_bytes: int
    ) -> dict[str, _Records]:
        """Open the packs together, and then read the ranges together."""
        jobs = [(*each, self._pays_whole(*each, total_bytes)) for each in wanted]

        def open_pack(job: tuple[Pack, set[int], bool]) -> _Records:
            pack, positions, whole = job
            # Batches that are fetched at the same time share the requests for a pack.
            with self._turns().setdefault(pack.chunk.digest, threading.RLock()):
                return self._use(
                    pack, whole, lambda at: at.records(positions if at.is_whole else ())
                )

        def read_run(job: tuple[Pack, list[int]]) -> _Records:
            return self._use(job[0], False, lambda opened: opened.run(job[1]))

        found: dict[str, _Records] = {pack.chunk.digest: {} for pack, _ in wanted}
        closed = [job for job in jobs if job[0].chunk.digest not in self._ranged]
        threads = self.concurrency * (1 if any(whole for *_, whole in closed) else 2)
        for job, records in zip(closed, parallel_map(open_pack, closed, threads), strict=True):
            found[job[0].chunk.digest] = records
        unread = (each for each in wanted if not found[each[0].chunk.digest])
        runs = [(pack, run) for pack, positions in unread for run in _runs_in(positions)]
        for run, records in zip(
            runs, parallel_map(read_run, runs, 2 * self.concurrency), strict=True
        ):
            found[run[0].chunk.digest] |= records
        return found

    def _pays_whole(self, pack: Pack, positions: Collection[int], total_bytes: int) -> bool:
        """Whether a pack will stay cached, is being read from its start, or is mostly wanted."""
        if (room := self.chunks.backend.cache_bytes) is None or total_bytes <= room // 2:
            return True
        return max(positions) == len(positions) - 1 or 2 * len(positions) > pack.elements

    def _use(self, pack: Pack, whole: bool, use: Callable[[OpenPack], R]) -> R:
        """Give `use` the open pack, and keep that open."""
        digest = pack.chunk.digest
        for kept in (self._whole, self._ranged):
            if (opened := kept.get(digest)) is not None:
                try:
                    result = use(opened)
                except _STALE:
                    kept.pop(digest, None)
                    continue
                if not opened.is_whole:
                    self._keep_ranged(digest, opened)
                return result

        def first_use(content: Content) -> R:
            result = use(opened := self._with_index(content, pack))
            (self._keep_whole if opened.is_whole else self._keep_ranged)(digest, opened)
            return result

        self._cached.discard(digest)
        return self.chunks.read(digest, pack.chunk.size, first_use, whole=whole, keep_open=True)

    def _keep_whole(self, digest: str, opened: OpenPack) -> None:
        line, most = _in_memory, _MOST_IN_MEMORY
        if opened.file.local_path is not None:
            line, most = _on_disk, _MOST_OPEN
            if (room := self.chunks.backend.cache_bytes) is not None:  # it cannot be evicted
                most = max(_LEAST_OPEN, min(most, room // BUFFER_BYTES // 4))
                self._cached.add(digest)
            most = descriptor_share(one_in=8, at_most=most)
        self._whole[digest] = opened
        line.append((weakref.ref(self), digest))
        with suppress(IndexError):
            while len(line) > most:
                owner, oldest = line.popleft()
                if (reader := owner()) is not None:
                    reader._whole.pop(oldest, None)

    def _keep_ranged(self, digest: str, opened: OpenPack) -> None:
        """Keep it for as long as its index, since opening is a request. Few keep their buffers."""
        self._ranged[digest] = self._reading_ahead[digest] = opened
        with suppress(KeyError):
            self._reading_ahead.move_to_end(digest)
            while len(self._reading_ahead) > _MOST_READING_AHEAD:
                self._reading_ahead.popitem(last=False)[1].file.release()

    def _with_index(self, content: Content, pack: Pack) -> OpenPack:
        index = self._indexes.get(content.digest) or self._read_index(content, pack)
        return OpenPack(content, index, self.chunks.verify)

    def _read_index(self, content: Content, pack: Pack) -> _Index:
        index = content.read_range(content.size - pack.index_bytes, pack.index_bytes)
        if short_hash(index).hex() != pack.index_hash or len(index) < pack.elements * ENTRY.size:
            raise CorruptError(f"the index of {content.file.label} does not match its hash")
        if self._index_bytes > _INDEX_BUDGET:
            self._indexes, self._ranged, self._index_bytes = {}, {}, 0
        self._index_bytes += len(index)
        entries, layouts, checksums = decode_index(index, pack.elements)
        found = entries, layouts, checksums if self.chunks.by_checksum else b""
        self._indexes[content.digest] = found
        return found
