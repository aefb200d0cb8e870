"""Verified reads of part of an object that has no block checksums.

A raw file has only one digest, so the first partial read hashes the whole file. It also caches a
hash of each block, so that later reads verify only the blocks that they touch.
"""

import threading
from contextlib import suppress

from blake3 import blake3
from cachetools import LRUCache

from casstore._engine.jobs import Check
from casstore._format.digests import DIGEST_BYTES
from casstore._repository.objects.content import Content
from casstore._runtime.memory import PAGE, Memory, aligned_memory
from casstore.errors import CorruptError

_BLOCK_BYTES = 64 << 10
_LARGE_FROM_BYTES = 1 << 30
_LARGE_BLOCK_BYTES = 1 << 20
_REMEMBERED_BYTES = 16 << 20
_ENTRY_COST = 256


def _block_bytes(content: Content) -> int:
    if content.index is not None:
        return content.index.block_bytes
    return _BLOCK_BYTES if content.size < _LARGE_FROM_BYTES else _LARGE_BLOCK_BYTES


def _block_hashes(data: Memory, block: int) -> bytes:
    return b"".join(
        blake3(data.data[at : at + block]).digest() for at in range(0, data.size, block)
    )


class RangeReader:
    """Reads ranges on any thread. The cached hashes are keyed by digest, so they never go stale."""

    def __init__(self, *, verify: bool) -> None:
        self._verify = verify
        self._hashes = LRUCache[tuple[str, int], bytes](
            _REMEMBERED_BYTES, getsizeof=lambda hashes: len(hashes) + _ENTRY_COST
        )
        self._lock = threading.Lock()

    def read(self, content: Content, start: int, stop: int) -> Memory:
        """Return the bytes from `start` to `stop`, in new memory."""
        block = _block_bytes(content)
        first, last = content.blocks_around(start, stop, block)
        if 2 * (last - first) > content.size:
            first, last = 0, content.size
        # On AMD, the kernel copies up to five times slower to a place just past a page's start.
        out = aligned_memory(last - first, PAGE)
        if out.size == content.size:
            content.read_into(out, 0, Check.DIGEST if self._verify else Check.NOTHING)
        else:
            content.read_into(out, first, Check.FRAMES if self._verify else Check.NOTHING)
            if self._verify and content.index is None:
                found, at = _block_hashes(out, block), first // block * DIGEST_BYTES
                if found != self._hashes_of(content)[at : at + len(found)]:
                    raise CorruptError(f"{content.file.label} does not match its digest")
        return out[start - first : stop - first]

    def _hashes_of(self, content: Content) -> bytes:
        key = content.digest, content.size  # a file that was cut short still has valid blocks
        with self._lock:
            hashes = self._hashes.get(key)
        if hashes is None:
            block = _block_bytes(content)
            hashes = b"".join(_block_hashes(piece, block) for piece in content.pieces(verify=True))
            with self._lock, suppress(ValueError):  # it is larger than the whole cache
                self._hashes[key] = hashes
        return hashes
