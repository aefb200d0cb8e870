"""Tombstones, which stand for deleted manifests on a bucket where a DELETE would not be safe.

A tombstone is smaller than any manifest, so a listing identifies it by its size. It starts like a
manifest of an unknown format, so that older releases refuse it.
"""

import os
import struct

from blake3 import blake3

from casstore._format.manifest import MAGIC, PREAMBLE_BYTES
from casstore._format.names import SUFFIX

_NONCE_BYTES = 16
_FORMAT = 0xFFFF

SIZE = PREAMBLE_BYTES + _NONCE_BYTES


def new() -> bytes:
    """Return the content of a tombstone. It is unique, so that no ETag recurs."""
    return _encode(os.urandom(_NONCE_BYTES))


def has_size_of_one(path: str, size: int) -> bool:
    return size == SIZE and path.endswith(SUFFIX)


def is_one(content: bytes) -> bool:
    return len(content) == SIZE and content == _encode(content[-_NONCE_BYTES:])


def _encode(nonce: bytes) -> bytes:
    covered = struct.pack("<QI", SIZE, _FORMAT) + nonce
    return MAGIC + blake3(covered).digest() + covered
