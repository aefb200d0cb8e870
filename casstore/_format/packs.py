"""A pack is a chunk that holds many elements of a dataset: their records, and then an index.

A layout is the tree that elements of the same structure share. It has a slot for each piece of
plain data. A record has the bytes of one element's inline tensors, and then its slots as JSON.

A column finds one field of each element without the rest of its record. It has two cells for each
element, for the field's tensors and for its JSON. A small cell is a copy of those bytes, and any
other has their place and hash. Columns lie between the records and the index.
"""

import struct
from collections.abc import Mapping, Sequence

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from casstore._format.checksums import checksum
from casstore._format.manifest import encode_json, parse_json
from casstore._runtime.memory import Data

HASH_BYTES = 16
ENTRY = struct.Struct("<III16s")  # a record's offset, size, layout number and hash
# Separates the layouts from the checksums. The JSON of a layout contains neither byte.
_CHECKSUMS_SEPARATOR = b"\n\0"
# In a pack with more records than this, they are too small for checksums to save any time.
_MAX_CHECKSUMS = 8192

_REFERENCE = struct.Struct("<I16s")  # the offset of a cell's bytes in their record, and their hash
_IS_REFERENCE = 1 << 31
_COPY_SHARE = 64  # a cell is a copy if it is at most this fraction of its record
_COLUMNS_SHARE = 16  # a pack has no columns if they would add over this fraction to it

Key = str | int
Span = tuple[int, int]
Fields = Mapping[Key, Sequence[tuple[Span, Span]]]
"""For each field, the start and stop of its tensors and of its JSON in each record."""


def short_hash(data: Data) -> bytes:
    return blake3(data).digest(HASH_BYTES)


def encode_pack(
    records: Sequence[tuple[bytes, Data]], fields: Fields | None
) -> tuple[bytes, bytes, tuple[Key, ...] | None]:
    """Return the pack of these (layout, record) pairs, the index at its end, and its large keys."""
    layouts: dict[bytes, int] = {}
    entries, offset = [], 0
    for layout, record in records:
        number = layouts.setdefault(layout, len(layouts))
        entries.append(ENTRY.pack(offset, len(record), number, short_hash(record)))
        offset += len(record)
    checksums = (
        [checksum(record) for _, record in records] if len(records) <= _MAX_CHECKSUMS else []
    )
    columns, large_keys = _encode_columns([record for _, record in records], fields or {})
    lines, directory = list(layouts), []
    for key, column in columns.items():
        directory.append([key, offset, len(column), short_hash(column).hex()])
        offset += len(column)
    if directory:
        lines.append(encode_json({"columns": directory}))
    index = b"".join((*entries, b"\n".join(lines), _CHECKSUMS_SEPARATOR, *checksums))
    pack = b"".join([*(record for _, record in records), *columns.values(), index])
    return pack, index, large_keys if columns else None


def _encode_columns(
    records: list[Data], fields: Fields
) -> tuple[dict[Key, bytes], tuple[Key, ...]]:
    """Return the columns that are worth their space, and the keys of the large fields."""
    total = sum(map(len, records))
    sizes = {
        key: sum(stop - start for pair in spans for start, stop in pair)
        for key, spans in fields.items()
    }
    columns, room = {}, total // _COLUMNS_SHARE
    # For a field that is most of its record, reading the record costs little more.
    for key in sorted((key for key in sizes if sizes[key] <= total // 2), key=sizes.__getitem__):
        column = _encode_column(records, fields[key])
        if (room := room - len(column)) < 0:
            break
        columns[key] = column
    return columns, tuple(key for key in sizes if key not in columns or sizes[key] > total // 4)


def _encode_column(records: list[Data], spans: Sequence[tuple[Span, Span]]) -> bytes:
    sizes: list[int] = []
    cells: list[Data] = []
    for record, pair in zip(records, spans, strict=True):
        for start, stop in pair:
            data = memoryview(record)[start:stop]
            is_copied = len(data) <= max(_REFERENCE.size, len(record) // _COPY_SHARE)
            sizes.append(len(data) if is_copied else len(data) | _IS_REFERENCE)
            cells.append(data if is_copied else _REFERENCE.pack(start, short_hash(data)))
    return b"".join((struct.pack(f"<{len(sizes)}I", *sizes), *cells))


def decode_directory(line: bytes) -> dict[Key, tuple[int, int, str]]:
    """Return the offset, size and hash of each column, from the line that follows the layouts."""
    return {
        key: (int(at), int(size), digest) for key, at, size, digest in parse_json(line)["columns"]
    }


class Column:
    """A decoded column. It raises `ValueError` if `data` is malformed."""

    def __init__(self, data: bytes, elements: int) -> None:
        self._data, self._sizes = data, np.frombuffer(data, "<u4", 2 * elements)
        is_reference = self._sizes >= _IS_REFERENCE
        lengths = np.where(is_reference, _REFERENCE.size, self._sizes).astype(np.int64)
        self._starts = np.cumsum(np.append(self._sizes.nbytes, lengths))
        if self._starts[-1] != len(data):
            raise ValueError("the cells of a column do not add up to its size")
        self.is_self_contained = not is_reference.any()
        self.nbytes = len(data) + self._starts.nbytes

    def cell(self, position: int, part: int) -> bytes | tuple[int, int, bytes]:
        """Return a cell's bytes, or their offset in the record, their size and their hash."""
        size, start = self._sizes.item(2 * position + part), self._starts.item(2 * position + part)
        if size < _IS_REFERENCE:
            return self._data[start : start + size]
        offset, digest = _REFERENCE.unpack_from(self._data, start)
        return offset, size - _IS_REFERENCE, digest


def layout_numbers(index: bytes, elements: int) -> NDArray[np.uint32]:
    """Return a view of the layout number in each entry of an index."""
    return np.frombuffer(index, "<u4", elements * ENTRY.size // 4)[2 :: ENTRY.size // 4]


def decode_index(index: bytes, elements: int) -> tuple[bytes, list[bytes], bytes]:
    """Return the index, which starts with the entries, its layouts, and its checksums or b""."""
    layouts, _, checksums = index[elements * ENTRY.size :].partition(_CHECKSUMS_SEPARATOR)
    return index, layouts.split(b"\n"), checksums
