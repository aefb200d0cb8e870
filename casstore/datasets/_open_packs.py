"""Reads verified records from one open pack: whole, or only some of their fields."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from casstore._core import (
    CHECKSUM_BYTES,
    ENTRY,
    Column,
    Content,
    File,
    InMemory,
    Objects,
    Pack,
    PackFile,
    cached_bytes,
    decode_directory,
    decode_index,
    engine,
    evict,
    layout_numbers,
    parallel_map,
    parsing,
    short_hash,
)
from casstore.datasets._fields import Keys, joined, projection_of
from casstore.datasets._records import Layout, layout_of
from casstore.errors import CorruptError

_unpack_entry, _ENTRY_BYTES = ENTRY.unpack_from, ENTRY.size

_SEEK_BYTES = 256 << 10  # a disk reads about this much in sequence in the time of one random read
_FETCH_AFTER_SHARE = 8

Record = tuple[bytes, bytes, Objects]
"""An element's layout, its verified record, and where its large tensors are."""
Records = dict[int, Record]


def fetch_if_cold(file: File) -> None:
    """Read a file into the page cache, if it is on a local disk and most of it is not there."""
    cached = cached_bytes(file.fd, 0, file.size) if file.may_be_cold else None
    if cached is not None and cached < file.size // 2:
        evict(file.fd)  # a small page in the cache leaves no room for a huge one
        engine.call([("fetch", file.fd, file.size)])


class Index(NamedTuple):
    """The verified index of a pack."""

    entries: bytes
    layouts: list[bytes]
    checksums: bytes
    columns: list[Column]
    """The column of each wanted key, or none if records are read whole."""

    @classmethod
    def read(cls, content: Content, pack: Pack, keys: Keys | None, by_checksum: bool) -> "Index":
        def verified(part: str, start: int, size: int, expected: str) -> bytes:
            data = content.read_range(start, size) if 0 <= size <= content.size - start else b""
            if short_hash(data).hex() != expected:
                raise CorruptError(f"{part} of {content.file.label} does not match its hash")
            return data

        start = content.size - pack.index_bytes
        index = verified("the index", start, pack.index_bytes, pack.index_hash)
        if len(index) < pack.elements * ENTRY.size:
            raise CorruptError(f"the index of {content.file.label} is too short")
        entries, layouts, checksums = decode_index(index, pack.elements)
        columns = []
        if keys is not None and pack.large_keys is not None:
            with parsing(f"the index of {content.file.label}"):
                if (places := decode_directory(layouts[-1])).keys() >= set(keys):
                    for key in keys:
                        data = verified(f"the column {key!r}", *places[key])
                        columns.append(Column(data, pack.elements))
        by_checksum &= len(checksums) == pack.elements * CHECKSUM_BYTES
        return cls(entries, layouts, checksums if by_checksum else b"", columns)

    @property
    def nbytes(self) -> int:
        return len(self.entries) + sum(column.nbytes for column in self.columns)


class OpenPack:
    """A pack's open file and its index."""

    keys: Keys | None = None

    def __init__(self, content: Content, index: Index, chunks: Objects) -> None:
        self.file = file = content.file
        self.is_whole = file.local_path is not None or isinstance(file, InMemory)
        """Whether the whole pack is on this machine. Otherwise every read is a request."""
        self._content, self._chunks, self._verify = content, chunks, chunks.verify
        self._entries, self._layouts, self._checksums, self._columns = index
        self._read: Callable[[int, int], bytes] = content.read_range
        if content.index is None:
            self._read = file.read
        self.for_engine: PackFile | None = None
        """The pack in the engine's form, if the engine should read its records."""
        self._unspent = content.size // _FETCH_AFTER_SHARE
        self.only_layout: Layout | None = None
        """With `for_engine`, the layout of every element, if all have the same."""

    def layout_at(self, position: int) -> Layout | None:
        """Return an element's layout if the engine should read it."""
        number = _unpack_entry(self._entries, position * _ENTRY_BYTES)[2]
        if self.for_engine is None or number >= len(self._layouts):
            return None
        return layout_of(self._layouts[number])

    def note_read(self, pack: Pack, record_bytes: int, may_fetch: bool) -> None:
        """Count a read by Python. After a few, the engine reads a raw, local pack instead.

        If that is cold and `may_fetch`, it is first fetched whole. That is quicker than its records
        one by one, and it fills the page cache with huge pages, which are quicker to copy from.
        """
        file, self._unspent = self.file, self._unspent - max(record_bytes, _SEEK_BYTES)
        if self._unspent > 0 or self._content.index is not None or self.keys is not None:
            return
        if not isinstance(file, File):
            return
        if may_fetch:
            fetch_if_cold(file)
        self.for_engine = PackFile(file.fd, file.size, self._entries, self._checksums, self._verify)
        if not layout_numbers(self._entries, pack.elements).any():
            self.only_layout = self.layout_at(0)

    def record(self, position: int, read: Callable[[int, int], bytes] | None = None) -> Record:
        start, size, layout, expected = _unpack_entry(self._entries, position * _ENTRY_BYTES)
        if start + size > self._content.size or layout >= len(self._layouts):
            raise self._outside()
        record, offset = (read or self._read)(start, size), position * CHECKSUM_BYTES
        checksum = self._checksums[offset : offset + CHECKSUM_BYTES]
        if self._verify and not engine.matches(record, checksum, expected):
            raise self._mismatch(position)
        return self._layouts[layout], record, self._chunks

    def records(self, positions: Iterable[int]) -> Records:
        return {position: self.record(position) for position in positions}

    def read_run(self, positions: Sequence[int]) -> Records:
        """Read the records at consecutive positions with a single read."""
        entries = [_unpack_entry(self._entries, position * _ENTRY_BYTES) for position in positions]
        stop = min(max(start + size for start, size, *_ in entries), self._content.size)
        first = min(stop, *(start for start, *_ in entries))
        span = self._read(first, stop - first)

        def read(start: int, size: int) -> bytes:
            return span[start - first : start - first + size]

        return {position: self.record(position, read) for position in positions}

    def _outside(self) -> CorruptError:
        return CorruptError(f"the index of {self.file.label} points outside that file")

    def _mismatch(self, position: int) -> CorruptError:
        return CorruptError(f"element {position} of {self.file.label} does not match its hash")


Located = tuple[OpenPack | None, int]
"""An element's pack, if that is open and whole, and its position there."""


class OpenFields(OpenPack):
    """Gives records that have only the fields `keys`. Without columns, it cuts whole records."""

    keys: Keys

    def __init__(self, content: Content, index: Index, chunks: Objects, keys: Keys) -> None:
        self.keys = keys
        super().__init__(content, index, chunks)

    def record(self, position: int, read: Callable[[int, int], bytes] | None = None) -> Record:
        if not self._columns:
            text, record, _ = super().record(position, read)
            projection = projection_of(text, self.keys)
            return projection.layout, projection.cut(record), self._chunks
        start, _, layout, _ = _unpack_entry(self._entries, position * _ENTRY_BYTES)
        if layout >= len(self._layouts):
            raise self._outside()
        tensors = [self._cell(column, position, 0, start) for column in self._columns]
        texts = [self._cell(column, position, 1, start) for column in self._columns]
        projection = projection_of(self._layouts[layout], self.keys)
        return projection.layout, joined(tensors, texts), self._chunks

    def _cell(self, column: Column, position: int, part: int, record_start: int) -> bytes:
        if isinstance(cell := column.cell(position, part), bytes):
            return cell
        offset, size, expected = cell
        if record_start + offset + size > self._content.size:
            raise self._outside()
        data = self._read(record_start + offset, size)
        if self._verify and short_hash(data) != expected:
            raise self._mismatch(position)
        return data

    def records(self, positions: Iterable[int]) -> Records:
        if self.is_whole or all(column.is_self_contained for column in self._columns):
            return super().records(positions)
        wanted = list(positions)
        found = parallel_map(self.record, wanted, self._chunks.backend.concurrency)
        return dict(zip(wanted, found, strict=True))

    def read_run(self, positions: Sequence[int]) -> Records:
        return self.records(positions) if self._columns else super().read_run(positions)
