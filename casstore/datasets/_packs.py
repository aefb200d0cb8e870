"""Reads records from packs. Once a pack is open, a record costs one `pread` and one checksum.

A pack in a bucket is either fetched whole or read by ranges, with a batch's requests in parallel.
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

_MAX_INDEX_BYTES = 256 << 20
_MIN_OPEN, _MAX_OPEN = 16, 1024
_MAX_IN_MEMORY = 16
_MAX_READING_AHEAD = 64

# An open pack raises these if its copy is damaged, or its file was repaired or collected.
_STALE = (CorruptError, ConflictError)

_unpack_entry, _ENTRY_BYTES = ENTRY.unpack_from, ENTRY.size
_Index = tuple[bytes, list[bytes], bytes]
Record = tuple[bytes, bytes]
"""An element's layout and its verified record."""
_Records = dict[int, Record]
Place = tuple[Pack, int]
"""An element's pack, and its position in that pack."""
_Wanted = tuple[Pack, set[int]]

# The whole packs that readers keep open, oldest first. All readers share these eviction queues, so
# that the limits on descriptors and on memory hold for the process.
_on_disk: "deque[tuple[weakref.ref[PackReader], str]]" = deque()
_in_memory: "deque[tuple[weakref.ref[PackReader], str]]" = deque()


class OpenPack:
    """A pack's open file and its verified index."""

    def __init__(self, content: Content, index: _Index, verify: bool) -> None:
        self.file = file = content.file
        self.is_whole = file.local_path is not None or isinstance(file, InMemory)
        """Whether the whole pack is on this machine. Otherwise every read is a request."""
        self._content = content
        self._entries, self._layouts, self._checksums = index
        self._verify = verify
        self._read: Callable[[int, int], bytes] = content.read_range
        if content.index is None:
            self._read = file.read

    def record(self, position: int, read: Callable[[int, int], bytes] | None = None) -> Record:
        start, size, layout, expected = _unpack_entry(self._entries, position * _ENTRY_BYTES)
        if start + size > self._content.size or layout >= len(self._layouts):
            raise CorruptError(f"the index of {self.file.label} points outside that file")
        record, offset = (read or self._read)(start, size), position * CHECKSUM_BYTES
        checksum = self._checksums[offset : offset + CHECKSUM_BYTES]
        if self._verify and not engine.matches(record, checksum, expected):
            raise CorruptError(f"element {position} of {self.file.label} does not match its hash")
        return self._layouts[layout], record

    def records(self, positions: Iterable[int]) -> _Records:
        return {position: self.record(position) for position in positions}

    def read_run(self, positions: Sequence[int]) -> _Records:
        """Read the records at consecutive positions with a single read."""
        entries = [_unpack_entry(self._entries, position * _ENTRY_BYTES) for position in positions]
        stop = min(max(start + size for start, size, *_ in entries), self._content.size)
        first = min(stop, *(start for start, *_ in entries))
        span = self._read(first, stop - first)

        def read(start: int, size: int) -> bytes:
            return span[start - first : start - first + size]

        return {position: self.record(position, read) for position in positions}


def _consecutive_runs(positions: Iterable[int]) -> list[list[int]]:
    runs = itertools.groupby(enumerate(sorted(positions)), lambda pair: pair[1] - pair[0])
    return [[position for _, position in run] for _, run in runs]


class PackReader:
    """Reads records, and keeps recently used packs open.

    `total_bytes` is always the size of the whole dataset. It decides how packs are fetched.
    """

    def __init__(self, chunks: Objects) -> None:
        self.chunks = chunks
        self.concurrency = chunks.backend.concurrency
        self.is_high_latency = self.concurrency > 1
        """Whether each read waits for a network, so that it pays to `fetch` many at a time."""
        # Threads and forked children use these with no lock: every read passes its own offset,
        # and a dropped pack's file closes only when its last read has returned.
        self._whole: dict[str, OpenPack] = {}
        self._ranged: dict[str, OpenPack] = {}
        self._reading_ahead: OrderedDict[str, OpenPack] = OrderedDict()
        self._on_local_disk: set[str] = set()
        """The packs that were in a bucket's local cache when they were last opened."""
        self._indexes: dict[str, _Index] = {}
        self._index_bytes = 0
        self._opening_locks = PerProcess(dict[str, "threading.RLock"])

    def read(self, pack: Pack, position: int, total_bytes: int) -> Record:
        if (opened := self._whole.get(pack.chunk.digest)) is not None:
            try:
                return opened.record(position)
            except CorruptError:
                self._whole.pop(pack.chunk.digest, None)  # open it again: it may have been repaired
        whole = self._should_fetch_whole(pack, (position,), total_bytes)
        return self._use(pack, whole, lambda opened: opened.record(position))

    def open_whole(self, pack: Pack) -> OpenPack:
        """Fetch a whole pack. The caller keeps it open, and this reader does not."""

        def use(content: Content) -> OpenPack:
            content.file.prefetch()
            return self._open(content, pack)

        return self.chunks.read(pack.chunk.digest, pack.chunk.size, use, keep_open=True)

    def fetch(
        self, places: Sequence[Place], total_bytes: int, held: Mapping[str, Job[OpenPack]]
    ) -> list[Record]:
        """Read records with concurrent requests. `held` has running `open_whole` jobs by digest."""
        wanted: dict[str, _Wanted] = {}
        for pack, position in places:
            wanted.setdefault(pack.chunk.digest, (pack, set()))[1].add(position)
        records: dict[str, _Records] = {}
        for digest, (pack, positions) in wanted.items():  # local reads are faster without threads
            with suppress(CorruptError):
                if digest in held:
                    records[digest] = held[digest].result().records(positions)
                elif (opened := self._whole.get(digest)) is not None:
                    records[digest] = opened.records(positions)
                elif digest in self._on_local_disk:
                    records[digest] = self._from_cache(pack, positions)
        if absent := [wanted[digest] for digest in wanted if not records.get(digest)]:
            records |= self._fetch_absent(absent, total_bytes)
        return [records[pack.chunk.digest][position] for pack, position in places]

    def _from_cache(self, pack: Pack, positions: Iterable[int]) -> _Records:
        """Read records from the local cache's copy of a pack. Return {} if that was evicted."""

        def use(content: Content) -> _Records:
            if content.file.local_path is None:
                self._on_local_disk.clear()  # this pack was evicted, so others probably were too
                return {}
            opened = self._open(content, pack)
            records = opened.records(positions)
            self._keep_whole(content.digest, opened)
            return records

        chunk = pack.chunk
        return self.chunks.read(chunk.digest, chunk.size, use, whole=False, keep_open=True)

    def _fetch_absent(self, wanted: list[_Wanted], total_bytes: int) -> dict[str, _Records]:
        """Open the packs in parallel, and then read the remote ones by ranges, in parallel."""

        def open_pack(job: tuple[Pack, set[int], bool]) -> _Records:
            pack, positions, whole = job
            # With the lock, batches that are fetched at the same time open a pack only once.
            with self._opening_locks().setdefault(pack.chunk.digest, threading.RLock()):
                return self._use(
                    pack, whole, lambda opened: opened.records(positions if opened.is_whole else ())
                )

        def read_run(job: tuple[Pack, list[int]]) -> _Records:
            pack, run = job
            return self._use(pack, False, lambda opened: opened.read_run(run))

        records: dict[str, _Records] = {pack.chunk.digest: {} for pack, _ in wanted}
        closed = [
            (pack, positions, self._should_fetch_whole(pack, positions, total_bytes))
            for pack, positions in wanted
            if pack.chunk.digest not in self._ranged
        ]
        threads = self.concurrency * (1 if any(whole for *_, whole in closed) else 2)
        for (pack, *_), read in zip(closed, parallel_map(open_pack, closed, threads), strict=True):
            records[pack.chunk.digest] = read
        runs = [
            (pack, run)
            for pack, positions in wanted
            if not records[pack.chunk.digest]
            for run in _consecutive_runs(positions)
        ]
        results = parallel_map(read_run, runs, 2 * self.concurrency)
        for (pack, _), read in zip(runs, results, strict=True):
            records[pack.chunk.digest] |= read
        return records

    def _should_fetch_whole(self, pack: Pack, positions: Collection[int], total_bytes: int) -> bool:
        """Return whether a pack will stay cached, is read from its start, or is mostly wanted."""
        cache_bytes = self.chunks.backend.cache_bytes
        if cache_bytes is None or total_bytes <= cache_bytes // 2:
            return True
        return max(positions) == len(positions) - 1 or 2 * len(positions) > pack.elements

    def _use(self, pack: Pack, whole: bool, use: Callable[[OpenPack], R]) -> R:
        """Return `use(open pack)`, and keep the pack open. A stale pack is opened again."""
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
            result = use(opened := self._open(content, pack))
            (self._keep_whole if opened.is_whole else self._keep_ranged)(digest, opened)
            return result

        self._on_local_disk.discard(digest)
        return self.chunks.read(digest, pack.chunk.size, first_use, whole=whole, keep_open=True)

    def _keep_whole(self, digest: str, opened: OpenPack) -> None:
        """Keep a whole pack open, and drop the oldest packs of any reader beyond the limit."""
        queue, limit = _in_memory, _MAX_IN_MEMORY
        if opened.file.local_path is not None:
            queue, limit = _on_disk, _MAX_OPEN
            if (cache_bytes := self.chunks.backend.cache_bytes) is not None:
                # The local cache cannot evict an open pack, so open packs must not fill it.
                limit = max(_MIN_OPEN, min(limit, cache_bytes // BUFFER_BYTES // 4))
                self._on_local_disk.add(digest)
            limit = descriptor_share(one_in=8, at_most=limit)
        self._whole[digest] = opened
        queue.append((weakref.ref(self), digest))
        with suppress(IndexError):
            while len(queue) > limit:
                owner, oldest = queue.popleft()
                if (reader := owner()) is not None:
                    reader._whole.pop(oldest, None)

    def _keep_ranged(self, digest: str, opened: OpenPack) -> None:
        """Keep a remote pack open for as long as its index is kept, since opening costs a request.

        Only the most recently used packs keep their read-ahead buffers.
        """
        self._ranged[digest] = self._reading_ahead[digest] = opened
        with suppress(KeyError):
            self._reading_ahead.move_to_end(digest)
            while len(self._reading_ahead) > _MAX_READING_AHEAD:
                self._reading_ahead.popitem(last=False)[1].file.release()

    def _open(self, content: Content, pack: Pack) -> OpenPack:
        index = self._indexes.get(content.digest) or self._read_index(content, pack)
        return OpenPack(content, index, self.chunks.verify)

    def _read_index(self, content: Content, pack: Pack) -> _Index:
        index = content.read_range(content.size - pack.index_bytes, pack.index_bytes)
        if short_hash(index).hex() != pack.index_hash or len(index) < pack.elements * ENTRY.size:
            raise CorruptError(f"the index of {content.file.label} does not match its hash")
        if self._index_bytes > _MAX_INDEX_BYTES:
            self._indexes, self._ranged, self._index_bytes = {}, {}, 0
        self._index_bytes += len(index)
        entries, layouts, checksums = decode_index(index, pack.elements)
        decoded = entries, layouts, checksums if self.chunks.by_checksum else b""
        self._indexes[content.digest] = decoded
        return decoded
