"""Flat host memory."""

import ctypes
import io
import mmap
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Memory: TypeAlias = NDArray[np.uint8]
"""One-dimensional and contiguous."""

Data: TypeAlias = bytes | bytearray | memoryview

HUGE_PAGE = 2 << 20
_PREFAULT_FROM_BYTES = 512 << 10  # less is mostly reused heap, which is mapped already
_MADV_POPULATE_WRITE = 23  # older kernels than Linux 5.14 refuse it, which does no harm

libc = ctypes.CDLL(None, use_errno=True)
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def as_memory(data: Data) -> Memory:
    return np.frombuffer(data, np.uint8)


def aligned_memory(size: int, alignment: int = 64) -> Memory:
    """From the heap, and by default aligned to a cache line."""
    memory = np.empty(size + alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:size]


def huge_memory(size: int) -> Memory:
    """Fresh, aligned to a page, and given back to the system once dropped."""
    pages = mmap.mmap(-1, size or 1, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, size)


def same_bytes(one: Memory, other: Memory) -> bool:
    return one.size == other.size and not libc.memcmp(one.ctypes.data, other.ctypes.data, one.size)


def prefer_huge_pages(memory: Memory) -> None:
    """Make the first touch of fresh memory cheaper: one fault fills 2 MiB instead of 4 KiB."""
    if memory.size < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return
    address = memory.ctypes.data
    start = address + -address % mmap.PAGESIZE
    libc.madvise(start, address + memory.size - start, mmap.MADV_HUGEPAGE)


def prefault(memory: Memory) -> None:
    """Map memory that is about to be filled in one call, instead of one fault for each page."""
    if memory.size >= _PREFAULT_FROM_BYTES and sys.platform == "linux":
        address = memory.ctypes.data
        start = address - address % mmap.PAGESIZE
        libc.madvise(start, address + memory.size - start, _MADV_POPULATE_WRITE)


def blank_bytes(size: int) -> tuple[Memory, Callable[[], bytes]]:
    """Memory to fill, and a function that then gives it as `bytes`.

    That makes no copy if every view of the memory has been dropped first.
    """
    stream = io.BytesIO(bytes(size))
    memory = as_memory(stream.getbuffer())
    prefer_huge_pages(memory)
    return memory, stream.getvalue
