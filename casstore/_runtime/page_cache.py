"""Queries, fills and empties Linux's page cache, as far as the kernel allows."""

import ctypes
import mmap
import os
import platform
import sys
from contextlib import suppress

from casstore._runtime.memory import libc

_CACHESTAT = 451  # Linux 6.5
_KNOWN_SYSCALLS = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
_Range, _Counts = ctypes.c_uint64 * 2, ctypes.c_uint64 * 5
if _KNOWN_SYSCALLS:
    _long, _pointer = ctypes.c_long, ctypes.c_void_p
    # PYFUNCTYPE keeps the GIL, because releasing it would take longer than the call.
    _syscall = ctypes.PYFUNCTYPE(_long, _long, _long, _pointer, _pointer, _long)(("syscall", libc))


def cached_bytes(fd: int, offset: int, size: int) -> int | None:
    """Return how many bytes of a range are in the page cache, or None if that is unknown."""
    counts = _Counts()
    if not _KNOWN_SYSCALLS or _syscall(_CACHESTAT, fd, _Range(offset, size), counts, 0) != 0:
        return None
    return int(counts[0]) * mmap.PAGESIZE


def read_ahead(fd: int, size: int) -> None:
    """Start reading a file into the page cache, if none of it is there yet."""
    if cached_bytes(fd, 0, size) == 0:
        with suppress(AttributeError, OSError):
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_WILLNEED)


def evict(fd: int) -> None:
    """Drop a file's clean pages from the page cache."""
    with suppress(AttributeError, OSError):
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
