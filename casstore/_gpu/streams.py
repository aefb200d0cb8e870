"""Pooled CUDA streams, each with pinned host memory and scratch on the device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from casstore._gpu.contexts import using_device
from casstore._gpu.devices import as_device_errors
from casstore._runtime.buffers import BUFFER_BYTES, ResourcePool
from casstore._runtime.memory import Memory

COPY_STREAMS = 12
LOAD_STREAMS = 2


def default_stream_is_busy(gpu: int) -> bool:
    with using_device(gpu):
        return not cupy.cuda.Stream.null.done


class Stream:
    """A CUDA stream and its buffers, for one thread at a time. Copies to the GPU are queued."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self.handle = cupy.cuda.Stream(non_blocking=True)
        self._scratch: dict[str, Any] = {}

    @cached_property
    def _pinned(self) -> Memory:
        return np.frombuffer(cupy.cuda.alloc_pinned_memory(BUFFER_BYTES), np.uint8, BUFFER_BYTES)

    def host(self, size: int) -> Memory:
        return self._pinned[:size] if size <= BUFFER_BYTES else np.empty(size, np.uint8)

    def scratch(self, purpose: str, size: int, *, zeroed: bool = False) -> int:
        """Return the address of device memory that is kept for this purpose, growing it if needed.

        The memory comes from the driver, because a framework's pool would tie it to the caller's
        stream.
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
def _borrow(gpu: int, role: str, limit: int) -> Iterator[Stream]:
    pool = _pools.setdefault((gpu, role), ResourcePool(partial(Stream, gpu), limit))
    with as_device_errors(gpu), using_device(gpu), pool.borrow() as stream:
        try:
            yield stream
        finally:
            stream.wait()  # leave no work in flight, even after an error


def copy_stream(gpu: int) -> AbstractContextManager[Stream]:
    """Borrow a stream for moving one chunk."""
    return _borrow(gpu, "copy", COPY_STREAMS)


def load_stream(gpu: int) -> AbstractContextManager[Stream]:
    """Borrow a stream for a whole load. Having few of these bounds the number of open files."""
    return _borrow(gpu, "load", LOAD_STREAMS)
