"""Copy-on-write mappings of files, laid side by side in one range of addresses."""

import ctypes
import mmap
import sys
from functools import cache

import numpy as np

from casstore._runtime.memory import HUGE_PAGE, MADV_POPULATE_READ, Memory, address_of, advise, libc
from casstore._runtime.process import read_kernel_file

_MAP_FIXED, _MS_ASYNC = 0x10, 1
_DEFAULT_MAP_COUNT = 65530

_size, _int = ctypes.c_size_t, ctypes.c_int
libc.mmap.argtypes = [ctypes.c_void_p, _size, _int, _int, _int, ctypes.c_int64]
libc.mmap.restype = ctypes.c_void_p
libc.msync.argtypes = [ctypes.c_void_p, _size, _int]

# Each live mapping holds a reference to this, so they are counted with no lock and no finaliser.
_in_use = object()


class _Range(mmap.mmap):
    mappings: list[object]


@cache
def mapping_budget() -> int:
    """Half of the kernel's count. A process that reaches all of it can no longer allocate."""
    return int(read_kernel_file("/proc/sys/vm/max_map_count") or _DEFAULT_MAP_COUNT) // 2


def reserve(size: int, files: int) -> Memory | None:
    """Untouched memory for that many `map_file` calls, or None if mappings are running out."""
    if sys.getrefcount(_in_use) + files > mapping_budget():
        return None
    try:
        # The kernel aligns whole huge pages, and then maps a cached file's huge pages at once.
        length = size if size < HUGE_PAGE else size + -size % HUGE_PAGE
        pages = _Range(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        return None
    pages.mappings = [_in_use] * (files + (length > size))
    return np.frombuffer(pages, np.uint8, size)


def map_file(fd: int, out: Memory) -> bool:
    """Put a file in place of whole pages from `reserve`. False leaves them as they were."""
    address, protection = address_of(out), mmap.PROT_READ | mmap.PROT_WRITE
    if libc.mmap(address, out.size, protection, mmap.MAP_PRIVATE | _MAP_FIXED, fd, 0) == address:
        return True
    code = ctypes.get_errno()
    if libc.msync(address, out.size, _MS_ASYNC):  # the failure has left a hole
        raise OSError(code, "A chunk cannot be mapped: load it without mmap=True")
    return False


def populate(out: Memory) -> bool:
    """Page a mapped file in. If that works, touching it cannot raise `SIGBUS` for a bad read."""
    return advise(address := address_of(out), address + out.size, MADV_POPULATE_READ)
