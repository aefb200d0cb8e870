"""Reads records from packs. Once a pack is open, a record costs one `pread` and one checksum.

A pack in a bucket is either fetched whole or read by ranges, with a batch's requests in parallel.
"""

import itertools
import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from casstore._core import (
    BUFFER_BYTES,
    Content,
    File,
    Job,
    Objects,
    Pack,
    PerProcess,
    descriptor_share,
    parallel_map,
)
from casstore.datasets._fields import Keys
from casstore.datasets._open_packs import (
    Index,
    OpenFields,
    OpenPack,
    Record,
    Records,
    fetch_if_cold,
)
from casstore.errors import ConflictError, CorruptError

R = TypeVar("R")

_MAX_INDEX_BYTES = 256 << 20
_MIN_OPEN, _MAX_OPEN = 16, 1024
_MAX_IN_MEMORY = 16
_MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_MAX_READING_AHEAD = 64

# An open pack raises these if its copy is damaged, or its file was repaired or collected.
_STALE = (CorruptError, ConflictError)

Place = tuple[Pack, int]
"""An element's pack, and its position in that pack."""
_Wanted = tuple[Pack, set[int]]

# The whole packs that readers keep open, oldest first. All readers share these eviction queues, so
# that the limits on descriptors and on memory hold for the process.
_on_disk: "deque[tuple[weakref.ref[PackReader], str]]" = deque()
_in_memory: "deque[tuple[weakref.ref[PackReader], str]]" = deque()


def _consecutive_runs(positions: Iterable[int]) -> list[list[int]]:
    runs = itertools.groupby(enumerate(sorted(positions)), lambda pair: pair[1] - pair[0])
    return [[position for _, position in run] for _, run in runs]


class PackReader:
    """Reads records, and keeps recently used packs open. With `keys`, it reads only those fields.

    `total_bytes` is always the size of the whole dataset. It decides how packs are fetched.
    """

    def __init__(self, chunks: Objects, keys: Keys | None) -> None:
        self.chunks, self._keys = chunks, keys
        self.concurrency = chunks.backend.concurrency
        # Threads and forked children use these with no lock: every read passes its own offset,
        # and a dropped pack's file closes only when its last read has returned.
        self.whole: dict[str, OpenPack] = {}
        self._ranged: dict[str, OpenPack] = {}
        self._reading_ahead: OrderedDict[str, OpenPack] = OrderedDict()
        self._on_local_disk: set[str] = set()
        """The packs that were in a bucket's local cache when they were last opened."""
        self._indexes: dict[str, Index] = {}
        self._index_bytes = 0
        self._opening_locks = PerProcess(dict[str, "threading.RLock"])

    def read(self, pack: Pack, position: int, total_bytes: int) -> Record:
        def use(opened: OpenPack) -> Record:
            record = opened.record(position)
            if opened.for_engine is None:
                opened.note_read(pack, len(record[1]), may_fetch=total_bytes <= _MEMORY_BYTES // 2)
            return record

        if (opened := self.whole.get(pack.chunk.digest)) is not None:
            try:
                return use(opened)
            except CorruptError:
                self.whole.pop(pack.chunk.digest, None)  # open it again: it may have been repaired
        return self._use(pack, self._should_fetch_whole(pack, (position,), total_bytes), use)

    def prefetch(self, pack: Pack) -> OpenPack:
        """Fetch a whole pack, or its columns. Only the caller keeps it open."""
        whole = not self._wants_little_of(pack)

        def use(content: Content) -> OpenPack:
            if whole and isinstance(content.file, File):
                fetch_if_cold(content.file)
                content.file.prefetch()  # on other file systems
            return self._open(content, pack)

        return self.chunks.read(
            pack.chunk.digest, pack.chunk.size, use, whole=whole, keep_open=True
        )

    def _wants_little_of(self, pack: Pack) -> bool:
        if self._keys is None or pack.large_keys is None:
            return False
        return not any(key in pack.large_keys for key in self._keys)

    def fetch(
        self, places: Sequence[Place], total_bytes: int, held: Mapping[str, Job[OpenPack]]
    ) -> list[Record]:
        """Read records with concurrent requests. `held` has running `prefetch` jobs by digest."""
        wanted: dict[str, _Wanted] = {}
        for pack, position in places:
            wanted.setdefault(pack.chunk.digest, (pack, set()))[1].add(position)
        records: dict[str, Records] = {}
        for digest, (pack, positions) in wanted.items():  # local reads are faster without threads
            with suppress(*_STALE):
                # In a mixture, another reader may have opened the same pack for other keys.
                if digest in held and held[digest].result().keys == self._keys:
                    records[digest] = held[digest].result().records(positions)
                elif (opened := self.whole.get(digest)) is not None:
                    records[digest] = opened.records(positions)
                elif digest in self._on_local_disk:
                    records[digest] = self._from_cache(pack, positions)
        if absent := [wanted[digest] for digest in wanted if not records.get(digest)]:
            records |= self._fetch_absent(absent, total_bytes)
        return [records[pack.chunk.digest][position] for pack, position in places]

    def _from_cache(self, pack: Pack, positions: Iterable[int]) -> Records:
        """Read records from the local cache's copy of a pack. Return {} if that was evicted."""

        def use(content: Content) -> Records:
            if content.file.local_path is None:
                self._on_local_disk.clear()  # this pack was evicted, so others probably were too
                return {}
            opened = self._open(content, pack)
            records = opened.records(positions)
            self._keep_whole(content.digest, opened)
            return records

        chunk = pack.chunk
        return self.chunks.read(chunk.digest, chunk.size, use, whole=False, keep_open=True)

    def _fetch_absent(self, wanted: list[_Wanted], total_bytes: int) -> dict[str, Records]:
        """Open the packs in parallel, and then read the remote ones by ranges, in parallel."""

        def open_pack(job: tuple[Pack, set[int], bool]) -> Records:
            pack, positions, whole = job
            # With the lock, batches that are fetched at the same time open a pack only once.
            with self._opening_locks().setdefault(pack.chunk.digest, threading.RLock()):
                return self._use(
                    pack, whole, lambda opened: opened.records(positions if opened.is_whole else ())
                )

        def read_run(job: tuple[Pack, list[int]]) -> Records:
            pack, run = job
            return self._use(pack, False, lambda opened: opened.read_run(run))

        records: dict[str, Records] = {pack.chunk.digest: {} for pack, _ in wanted}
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
        if self._wants_little_of(pack):
            return False
        cache_bytes = self.chunks.backend.cache_bytes
        if cache_bytes is None or total_bytes <= cache_bytes // 2:
            return True
        return max(positions) == len(positions) - 1 or 2 * len(positions) > pack.elements

    def _use(self, pack: Pack, whole: bool, use: Callable[[OpenPack], R]) -> R:
        """Return `use(open pack)`, and keep the pack open. A stale pack is opened again."""
        digest = pack.chunk.digest
        for kept in (self.whole, self._ranged):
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
        self.whole[digest] = opened
        queue.append((weakref.ref(self), digest))
        with suppress(IndexError):
            while len(queue) > limit:
                owner, oldest = queue.popleft()
                if (reader := owner()) is not None:
                    reader.whole.pop(oldest, None)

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
        if (index := self._indexes.get(content.digest)) is None:
            index = Index.read(content, pack, self._keys, self.chunks.by_checksum)
            if self._index_bytes > _MAX_INDEX_BYTES:
                self._indexes, self._ranged, self._index_bytes = {}, {}, 0
            self._index_bytes += index.nbytes
            self._indexes[content.digest] = index
        if self._keys is None:
            return OpenPack(content, index, self.chunks)
        return OpenFields(content, index, self.chunks, self._keys)
