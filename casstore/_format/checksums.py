"""Checksums that verify reads: an XXH3-128 of each block of a chunk.

A checksum only detects damage. Content is always identified by its BLAKE3 digest.
"""

from xxhash import xxh3_128 as running_checksum
from xxhash import xxh3_128_digest as checksum

from casstore._runtime.memory import Data

__all__ = ["checksum", "running_checksum"]

BLOCK_BYTES = 512 << 10  # 1 MiB loads as fast, and 256 KiB or 2 MiB up to 15% slower
CHECKSUM_BYTES = 16


def checksums_size(content_bytes: int) -> int:
    """Return the size in bytes of the checksums for content of this size."""
    return -(-content_bytes // BLOCK_BYTES) * CHECKSUM_BYTES


def checksums_of(data: Data) -> bytes:
    """Return the concatenated checksums of the blocks of `data`."""
    view = memoryview(data)
    return b"".join(
        checksum(view[start : start + BLOCK_BYTES]) for start in range(0, len(view), BLOCK_BYTES)
    )


def checksums_between(checksums: bytes, start: int, stop: int) -> bytes:
    """Return the checksums of the blocks that hold bytes `start` to `stop` of a chunk."""
    return checksums[start // BLOCK_BYTES * CHECKSUM_BYTES : checksums_size(stop)]


def summary(checksums: bytes) -> bytes:
    """Return one checksum for a whole chunk, computed from the checksums of its blocks."""
    return checksum(checksums)
