"""Asks Linux what is in its page cache. Where a call is absent or refused, nothing is known."""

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
    # It keeps the GIL: the call takes less time than handing that over does.
    _syscall = ctypes.PYFUNCTYPE(_long, _long, _long, _pointer, _pointer, _long)(("syscall", libc))


def cached_bytes(fd: int, offset: int, size: int) -> int | None:
    """How much of a range is in the page cache, if the kernel will say."""
    counts = _Counts()
    if not _KNOWN_SYSCALLS or _syscall(_CACHESTAT, fd, _Range(offset, size), counts, 0) != 0:
        return None
    return int(counts[0]) * mmap.PAGESIZE


def read_ahead(fd: int, size: int) -> None:
    """Start bringing a cold file into the page cache."""
    if cached_bytes(fd, 0, size) == 0:
        with suppress(AttributeError, OSError):
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_WILLNEED)
