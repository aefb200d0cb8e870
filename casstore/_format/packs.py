"""A pack is a chunk that holds many elements of a dataset: their records, and then an index.

A layout is the tree that like elements share, with a slot for each piece of plain data. A record is
the bytes of an element's small tensors, and then JSON for its slots.
"""

import struct

from blake3 import blake3

from casstore._runtime.memory import Data

HASH_BYTES = 16
ENTRY = struct.Struct("<III16s")  # offset and size of the record, number of its layout, its hash


def short_hash(data: Data) -> bytes:
    return blake3(data).digest(HASH_BYTES)


class PackBuilder:
    def __init__(self) -> None:
        self._records: list[Data] = []
        self._entries = bytearray()
        self._layouts: dict[bytes, int] = {}
        self._offset = 0
        self.size = 0

    def __len__(self) -> int:
        return len(self._records)

    def add(self, layout: bytes, record: Data) -> None:
        if layout not in self._layouts:
            self._layouts[layout] = len(self._layouts)
            self.size += len(layout) + 1
        entry = ENTRY.pack(self._offset, len(record), self._layouts[layout], short_hash(record))
        self._entries += entry
        self._records.append(record)
        self._offset += len(record)
        self.size += len(record) + ENTRY.size

    def build(self) -> tuple[bytes, bytes]:
        """The pack, and the index that it ends with. JSON has no raw line feed to confuse."""
        index = bytes(self._entries) + b"\n".join(self._layouts)
        return b"".join([*self._records, index]), index


def layouts_in(index: bytes, elements: int) -> list[bytes]:
    return index[elements * ENTRY.size :].split(b"\n")
