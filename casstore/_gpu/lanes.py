"""A lane is one thread's way to a GPU: a stream, pinned host memory and scratch on the device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from casstore._arrays.for_cupy import using_device
from casstore._gpu.devices import as_device_errors
from casstore._runtime.budget import BUFFER_BYTES, Lender
from casstore._runtime.memory import Memory

COPY_LANES = 12
LOAD_LANES = 2


class Lane:
    """Its methods queue work on its stream. Only `download` and `wait` block."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._scratch: dict[str, Any] = {}

    @cached_property
    def _pinned(self) -> Memory:
        return np.frombuffer(cupy.cuda.alloc_pinned_memory(BUFFER_BYTES), np.uint8, BUFFER_BYTES)

    def host(self, size: int) -> Memory:
        return self._pinned[:size] if size <= BUFFER_BYTES else np.empty(size, np.uint8)

    def scratch(self, purpose: str, size: int, *, zeroed: bool = False) -> int:
        """The address of device memory that is kept for this purpose, and grows as needed.

        It is taken from the driver: a framework's pool would tie it to the caller's stream.
        """
        if purpose not in self._scratch or self._scratch[purpose].size < size:
            self.wait()  # queued work may still use the memory that this replaces
            memory = cupy.cuda.Memory(size + size // 8 + 256)
            if zeroed:
                cupy.cuda.runtime.memsetAsync(memory.ptr, 0, memory.size, self.stream.ptr)
            self._scratch[purpose] = memory
        return int(self._scratch[purpose].ptr)

    def copy(self, target: int, source: int, size: int) -> None:
        runtime = cupy.cuda.runtime
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self.stream.ptr)

    def upload(self, target: int, data: NDArray[Any]) -> None:
        """Pinned `data` must stay as it is until `wait`. The driver copies other data at once."""
        self.copy(target, data.ctypes.data, data.nbytes)

    def upload_table(self, purpose: str, table: NDArray[Any]) -> int:
        address = self.scratch(purpose, table.nbytes)
        self.upload(address, np.ascontiguousarray(table))
        return address

    def download(self, out: NDArray[Any], source: int) -> None:
        self.copy(out.ctypes.data, source, out.nbytes)
        self.wait()

    def wait(self) -> None:
        self.stream.synchronize()


_lenders: dict[tuple[int, str], Lender[Lane]] = {}


@contextmanager
def _borrow(gpu: int, role: str, limit: int) -> Iterator[Lane]:
    lender = _lenders.setdefault((gpu, role), Lender(partial(Lane, gpu), limit))
    with as_device_errors(gpu), using_device(gpu), lender.borrow() as lane:
        try:
            yield lane
        finally:
            lane.wait()  # nothing stays in flight, whatever went wrong


def copy_lane(gpu: int) -> AbstractContextManager[Lane]:
    """For moving one chunk."""
    return _borrow(gpu, "copy", COPY_LANES)


def load_lane(gpu: int) -> AbstractContextManager[Lane]:
    """For directing a whole load. There are few, which bounds the files in flight."""
    return _borrow(gpu, "load", LOAD_LANES)
