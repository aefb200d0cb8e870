"""Copy-on-write mappings of files, placed side by side in one address range."""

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

# Each live mapping references this object, so its reference count is the number of mappings. That
# needs neither a lock nor a finaliser.
_in_use = object()


class _Range(mmap.mmap):
    mappings: list[object]


@cache
def mapping_budget() -> int:
    """Return half of the kernel's limit on mappings. At the full limit, allocations fail."""
    return int(read_kernel_file("/proc/sys/vm/max_map_count") or _DEFAULT_MAP_COUNT) // 2


def reserve(size: int, files: int) -> Memory | None:
    """Reserve addresses for `files` calls of `map_file`. Return None if that exceeds the budget."""
    if sys.getrefcount(_in_use) + files > mapping_budget():
        return None
    try:
        # The kernel aligns a multiple of the huge page size, and can then map cached huge pages.
        length = size if size < HUGE_PAGE else size + -size % HUGE_PAGE
        pages = _Range(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        return None
    padding_mappings = 1 if length > size else 0
    pages.mappings = [_in_use] * (files + padding_mappings)
    return np.frombuffer(pages, np.uint8, size)


def map_file(fd: int, out: Memory) -> bool:
    """Map a file over whole pages from `reserve`. Return False if the pages are unchanged."""
    address, protection = address_of(out), mmap.PROT_READ | mmap.PROT_WRITE
    if libc.mmap(address, out.size, protection, mmap.MAP_PRIVATE | _MAP_FIXED, fd, 0) == address:
        return True
    code = ctypes.get_errno()
    if libc.msync(address, out.size, _MS_ASYNC):  # the failed call has unmapped the pages
        raise OSError(code, "A chunk cannot be mapped: load it without mmap=True")
    return False


def populate(out: Memory) -> bool:
    """Page in a mapped file. Return True if that worked, so no read error can raise `SIGBUS`."""
    return advise(address := address_of(out), address + out.size, MADV_POPULATE_READ)
