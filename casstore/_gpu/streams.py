"""Pooled CUDA streams, each with pinned host memory and scratch on the device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from casstore._gpu.contexts import using_device
from casstore._gpu.devices import as_device_errors, unless_out_of_memory
from casstore._runtime.buffers import BUFFER_BYTES, ResourcePool
from casstore._runtime.memory import Memory

COPY_STREAMS = 12
LOAD_STREAMS = 2
BATCH_STREAMS = 4
STAGING_BYTES = 64 << 20


def default_stream_is_busy(gpu: int) -> bool:
    with using_device(gpu):
        return not cupy.cuda.Stream.null.done


class Stream:
    """A CUDA stream and its buffers, for one thread at a time. Copies to the GPU are queued."""

    def __init__(self, gpu: int, pinned_bytes: int) -> None:
        self.gpu = gpu
        self.handle = cupy.cuda.Stream.null
        self._pinned_bytes = pinned_bytes
        self._pinned: Memory | None = None
        self._scratch: dict[str, Any] = {}

    def open(self) -> None:
        """Create the CUDA stream. While the GPU is too full for that, use the default stream."""
        if self.handle is cupy.cuda.Stream.null:
            with unless_out_of_memory():
                self.handle = cupy.cuda.Stream(non_blocking=True)

    def host(self, size: int) -> Memory:
        """Return host memory, pinned if possible. Each call may return the same memory."""
        if self._pinned is None:
            with unless_out_of_memory():
                memory = cupy.cuda.alloc_pinned_memory(self._pinned_bytes)
                self._pinned = np.frombuffer(memory, np.uint8, self._pinned_bytes)
        if self._pinned is None or size > self._pinned_bytes:
            return np.empty(size, np.uint8)
        return self._pinned[:size]

    def scratch(self, purpose: str, size: int, *, zeroed: bool = False) -> int:
        """Return the address of device memory that is kept for this purpose, growing it if needed.

        The memory comes from the driver, because a framework's pool would tie it to the caller's
        stream. The driver may have none left, so every caller needs a way to do without it.
        """
        if purpose not in self._scratch or self._scratch[purpose].size < size:
            self.wait()  # queued work may still use the memory that this replaces
            memory = cupy.cuda.Memory(size + size // 8 + 256)
            if zeroed:
                cupy.cuda.runtime.memsetAsync(memory.ptr, 0, memory.size, self.handle.ptr)
            self._scratch[purpose] = memory
        return int(self._scratch[purpose].ptr)

    def copy(self, target: int, source: int, size: int) -> None:
        runtime = cupy.cuda.runtime
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self.handle.ptr)

    def upload(self, target: int, data: NDArray[Any]) -> None:
        """Queue a copy to the device. Pinned `data` must stay as it is until `wait`."""
        self.copy(target, data.ctypes.data, data.nbytes)

    def upload_table(self, purpose: str, table: NDArray[Any]) -> int:
        address = self.scratch(purpose, table.nbytes)
        self.upload(address, np.ascontiguousarray(table))
        return address

    def download(self, out: NDArray[Any], source: int) -> None:
        self.copy(out.ctypes.data, source, out.nbytes)
        self.wait()

    def wait(self) -> None:
        self.handle.synchronize()


_pools: dict[tuple[int, str], ResourcePool[Stream]] = {}


@contextmanager
def _borrow(gpu: int, role: str, limit: int, pinned_bytes: int = BUFFER_BYTES) -> Iterator[Stream]:
    pool = _pools.setdefault((gpu, role), ResourcePool(partial(Stream, gpu, pinned_bytes), limit))
    with as_device_errors(gpu), using_device(gpu), pool.borrow() as stream:
        stream.open()
        try:
            yield stream
        finally:
            stream.wait()  # leave no work in flight, even after an error


def copy_stream(gpu: int) -> AbstractContextManager[Stream]:
    """Borrow a stream for moving one chunk."""
    return _borrow(gpu, "copy", COPY_STREAMS)


def batch_stream(gpu: int, size: int) -> AbstractContextManager[Stream]:
    """Borrow a stream for moving a batch of `size` bytes."""
    if size <= BUFFER_BYTES:
        return copy_stream(gpu)
    return _borrow(gpu, "batch", BATCH_STREAMS, STAGING_BYTES)


def load_stream(gpu: int) -> AbstractContextManager[Stream]:
    """Borrow a stream for a whole load. Having few of these bounds the number of open files."""
    return _borrow(gpu, "load", LOAD_STREAMS)
