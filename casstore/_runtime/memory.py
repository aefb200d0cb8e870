"""Flat memory, on the host and on a GPU."""

import ctypes
import io
import mmap
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Memory: TypeAlias = NDArray[np.uint8]
"""A one-dimensional, contiguous array of bytes."""

Data: TypeAlias = bytes | bytearray | memoryview

PAGE, HUGE_PAGE = mmap.PAGESIZE, 2 << 20

# Linux's values, which are missing in a Python built with old headers.
MADV_HUGEPAGE = 14
MADV_POPULATE_READ = 22  # Linux 5.14

libc = ctypes.CDLL(None, use_errno=True)
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
# This one keeps the GIL, for advice that takes no time. Beside a busy thread, releasing costs 5 ms.
_advise_at_once = ctypes.PYFUNCTYPE(ctypes.c_int, *libc.madvise.argtypes)(("madvise", libc))


@dataclass(frozen=True, slots=True)
class DeviceSpan:
    """Contiguous GPU memory."""

    device: int
    address: int
    size: int
    owner: object
    wait: Callable[[], object]
    """A function that waits for the stream that last used this memory."""

    def __getitem__(self, bounds: slice) -> "DeviceSpan":
        start, stop, _ = bounds.indices(self.size)
        return DeviceSpan(self.device, self.address + start, stop - start, self.owner, self.wait)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self.address, False
        return {"shape": (self.size,), "typestr": "|u1", "data": data, "version": 3}


def advise(start: int, stop: int, advice: int) -> bool:
    """Call `madvise` on a range of addresses, and return whether it succeeded."""
    return sys.platform == "linux" and not libc.madvise(start, stop - start, advice)


def address_of(memory: Memory) -> int:
    if memory.size and memory.flags.writeable:  # several times faster than `memory.ctypes`
        return ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    return memory.ctypes.data


def as_memory(data: Data) -> Memory:
    return np.frombuffer(data, np.uint8)


def aligned_memory(size: int, alignment: int = 64) -> Memory:
    """Allocate from the heap, by default aligned to a cache line."""
    memory = np.empty(size + alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:size]


def huge_memory(size: int) -> Memory:
    """Map new pages, huge if possible. They return to the system when the array is dropped."""
    pages = mmap.mmap(-1, size or 1, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    prefer_huge_pages(memory := np.frombuffer(pages, np.uint8, size))
    return memory


def prefer_huge_pages(memory: Memory) -> None:
    """Make the first touch of fresh memory cheaper: one fault fills 2 MiB instead of 4 KiB."""
    if memory.size >= HUGE_PAGE and sys.platform == "linux":
        lead = -(address := address_of(memory)) % PAGE
        _advise_at_once(address + lead, memory.size - lead, MADV_HUGEPAGE)


def blank_bytes(size: int) -> tuple[Memory, Callable[[], bytes]]:
    """Return memory to fill, and a function that then returns its content as `bytes`.

    The function makes no copy if every view of the memory has been dropped first.
    """
    stream = io.BytesIO(bytes(size))
    memory = as_memory(stream.getbuffer())
    prefer_huge_pages(memory)
    return memory, stream.getvalue
