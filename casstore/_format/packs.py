"""A pack is a chunk that holds many elements of a dataset: their records, and then an index.

A layout is the tree that elements of the same structure share. It has a slot for each piece of
plain data. A record has the bytes of one element's inline tensors, and then its slots as JSON.
"""

import struct
from collections.abc import Sequence

from blake3 import blake3

from casstore._format.checksums import checksum
from casstore._runtime.memory import Data

HASH_BYTES = 16
ENTRY = struct.Struct("<III16s")  # a record's offset, size, layout number and hash
# Separates the layouts from the checksums. The JSON of a layout contains neither byte.
_CHECKSUMS_SEPARATOR = b"\n\0"
# In a pack with more records than this, they are too small for checksums to save any time.
_MAX_CHECKSUMS = 8192


def short_hash(data: Data) -> bytes:
    return blake3(data).digest(HASH_BYTES)


def encode_pack(records: Sequence[tuple[bytes, Data]]) -> tuple[bytes, bytes]:
    """Return the pack of these (layout, record) pairs, and the index at the end of that pack."""
    layouts: dict[bytes, int] = {}
    entries, offset = [], 0
    for layout, record in records:
        number = layouts.setdefault(layout, len(layouts))
        entries.append(ENTRY.pack(offset, len(record), number, short_hash(record)))
        offset += len(record)
    checksums = (
        [checksum(record) for _, record in records] if len(records) <= _MAX_CHECKSUMS else []
    )
    index = b"".join((*entries, b"\n".join(layouts), _CHECKSUMS_SEPARATOR, *checksums))
    return b"".join([*(record for _, record in records), index]), index


def decode_index(index: bytes, elements: int) -> tuple[bytes, list[bytes], bytes]:
    """Return the index, which starts with the entries, its layouts, and its checksums or b""."""
    layouts, _, checksums = index[elements * ENTRY.size :].partition(_CHECKSUMS_SEPARATOR)
    return index, layouts.split(b"\n"), checksums
