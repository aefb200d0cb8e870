"""A pack is a chunk that holds many elements of a dataset: their records, and then an index.

A layout is the tree that like elements share, with a slot for each piece of plain data. A record is
the bytes of an element's small tensors, and then JSON for its slots.
"""

import struct
from collections.abc import Sequence

from blake3 import blake3

from casstore._format.checksums import checksum
from casstore._runtime.memory import Data

HASH_BYTES = 16
ENTRY = struct.Struct("<III16s")  # offset and size of the record, number of its layout, its hash
# JSON has neither of these bytes raw. A reader of format 1 takes what follows for unused layouts.
_BEFORE_CHECKSUMS = b"\n\0"
# More records than this are so small that checksums would cost more space and time than they save.
_MOST_CHECKSUMS = 8192


def short_hash(data: Data) -> bytes:
    return blake3(data).digest(HASH_BYTES)


def encode(records: Sequence[tuple[bytes, Data]]) -> tuple[bytes, bytes]:
    """The pack of these layouts and records, and the index that it ends with."""
    layouts: dict[bytes, int] = {}
    entries, offset = [], 0
    for layout, record in records:
        number = layouts.setdefault(layout, len(layouts))
        entries.append(ENTRY.pack(offset, len(record), number, short_hash(record)))
        offset += len(record)
    checksums = (
        [checksum(record) for _, record in records] if len(records) <= _MOST_CHECKSUMS else []
    )
    index = b"".join((*entries, b"\n".join(layouts), _BEFORE_CHECKSUMS, *checksums))
    return b"".join([*(record for _, record in records), index]), index


def decode_index(index: bytes, elements: int) -> tuple[bytes, list[bytes], bytes]:
    """What starts with the entries, the layouts, and the records' checksums if there are any."""
    layouts, _, checksums = index[elements * ENTRY.size :].partition(_BEFORE_CHECKSUMS)
    return index, layouts.split(b"\n"), checksums
