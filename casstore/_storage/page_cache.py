"""Large reads and writes, at the rate of the disk rather than that of 4 KiB pages."""

import ctypes
import errno
import fcntl
import mmap
import os
import platform
import sys
from contextlib import suppress
from functools import cache, partial

from casstore._runtime.memory import HUGE_PAGE, Data, Memory, as_memory, libc
from casstore._runtime.pages import huge_pages_enabled

LARGE_BYTES = 128 << 10

_BLOCK = 4096
_CACHESTAT = 451  # Linux 6.5
_MADV_POPULATE_READ = 22
_HAS_CACHESTAT = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
_Range, _Counts = ctypes.c_uint64 * 2, ctypes.c_uint64 * 5
# It keeps the GIL: the call takes less time than handing that over does.
_cachestat = ctypes.PYFUNCTYPE(
    ctypes.c_long, ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long
)(("syscall", libc))

_SHIFT_BYTES = 48


def write_past(fd: int, data: Data) -> int:
    """Write whole blocks of a new file with `O_DIRECT`, and say how many bytes that took care of.

    It takes none where the memory is not aligned or the file system refuses.
    """
    if as_memory(data).ctypes.data % _BLOCK:
        return 0
    written = 0
    try:
        _set_direct(fd, True)
        written = os.writev(fd, [memoryview(data)[: len(data) - len(data) % _BLOCK]])
    except OSError as error:
        # EFAULT is for memory that a driver has mapped. Neither error comes after any writing.
        if error.errno not in (errno.EINVAL, errno.EFAULT):
            raise
    _set_direct(fd, False)
    return written


def _set_direct(fd: int, direct: bool) -> None:
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT if direct else 0)


def cached_bytes(fd: int, offset: int, size: int) -> int | None:
    """How much of a range is in the page cache, if the kernel will say."""
    counts = _Counts()
    if not _HAS_CACHESTAT or _cachestat(_CACHESTAT, fd, _Range(offset, size), counts, 0) != 0:
        return None
    return int(counts[0]) * mmap.PAGESIZE


def fetch(fd: int, offset: int, size: int) -> None:
    """Bring a cold range into the page cache, in huge pages. The read that follows meets any error.

    Readahead starts anew with small pages in every file, and a chunk ends before it gains speed.
    `O_DIRECT` is as fast as this, but leaves nothing for the next load, or for the other ranks.
    """
    if offset % HUGE_PAGE or not huge_pages_enabled() or cached_bytes(fd, offset, size) != 0:
        return
    with (
        suppress(OSError, ValueError),
        mmap.mmap(fd, size, prot=mmap.PROT_READ, offset=offset) as pages,
    ):
        # `pages.madvise` would keep the GIL, and with it any event loop, while it waits.
        advise = partial(libc.madvise, as_memory(memoryview(pages)).ctypes.data, size)
        # One huge page at a time and none beyond. Populating raises no SIGBUS, as a touch may.
        if advise(mmap.MADV_HUGEPAGE) == 0 == advise(mmap.MADV_RANDOM):
            advise(_MADV_POPULATE_READ)


@cache
def _is_amd() -> bool:
    with suppress(OSError), open("/proc/cpuinfo", "rb") as cpus:
        return b"AuthenticAMD" in cpus.read(256)
    return False


def copies_slowly(out: Memory, offset: int) -> bool:
    """AMD's string copy crawls when its target is a few bytes further into a page than its source.

    The kernel reads with that instruction, and large NumPy arrays start 16 bytes into a page.
    """
    return _is_amd() and 0 < (out.ctypes.data - offset) % _BLOCK < 32


def read_shifted(fd: int, out: Memory, offset: int) -> int:
    """Read most of `out` to a place just ahead, then move it back. Gives the count of bytes."""
    count = os.preadv(fd, [out[_SHIFT_BYTES:].data], offset)
    address = out.ctypes.data
    ctypes.memmove(address, address + _SHIFT_BYTES, count)
    return count
