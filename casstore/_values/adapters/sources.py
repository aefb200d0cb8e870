"""Sources that several adapters share."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from casstore._format.chunks import Chunk
from casstore._format.dtypes import ITEM_BYTES, TensorSpec
from casstore._format.slices import boxes
from casstore._gpu.devices import DeviceSource, cupy_runs_on
from casstore._repository.objects.sources import MemorySource, Source, Stager, Traits
from casstore._runtime.memory import DeviceSpan, Memory


def flat_bytes(array: NDArray[Any]) -> Memory:
    """Return a view of the bytes of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)


def is_stored_layout(array: NDArray[Any]) -> bool:
    """Return whether the array is laid out as it is stored: in C order and little-endian."""
    return array.flags.c_contiguous and array.dtype.byteorder != ">"


class StridedSource(Source):
    """An array of any layout. It is copied a part at a time, so it is never duplicated whole.

    `to_host` converts a part of the array to a NumPy array with elements of the same size.
    """

    def __init__(
        self,
        kind: str,
        spec: TensorSpec,
        traits: Traits,
        array: Any,
        to_host: Callable[[Any], NDArray[Any]] = np.asarray,
    ) -> None:
        super().__init__(kind, spec, traits)
        self._array = array
        self._to_host = to_host

    def read_into(self, out: Memory, start: int) -> None:
        offset = 0
        for part in map(self._to_host, self._parts(start, start + out.size)):
            little = part.dtype.newbyteorder("<") if part.dtype.byteorder == ">" else part.dtype
            out[offset : offset + part.nbytes].view(little).reshape(part.shape)[...] = part
            offset += part.nbytes

    def _parts(self, start: int, stop: int) -> list[Any]:
        if (start, stop) == (0, self.spec.nbytes):
            return [self._array]
        item = ITEM_BYTES[self.spec.dtype]
        return [
            self._array[box.index] for box in boxes(self.spec.shape, start // item, stop // item)
        ]


class GpuSource(StridedSource, DeviceSource):
    """An array on a GPU.

    `memory` is the array's own memory if that has the stored layout. Otherwise it is a function
    that makes a contiguous copy of a part of the array on the GPU.
    """

    def __init__(
        self,
        kind: str,
        spec: TensorSpec,
        traits: Traits,
        array: Any,
        to_host: Callable[[Any], NDArray[Any]],
        device: int,
        memory: DeviceSpan | Callable[[Any], DeviceSpan],
    ) -> None:
        super().__init__(kind, spec, traits, array, to_host)
        self.device = device
        self._memory = memory

    def stager(self) -> Stager | None:
        if not (isinstance(self._memory, DeviceSpan) and reachable_on_device(self)):
            return None
        from casstore._gpu.save import store_staged

        return store_staged

    def chunk(self, start: int, size: int) -> AbstractContextManager[tuple[Chunk, Memory]]:
        if not reachable_on_device(self):
            return super().chunk(start, size)
        from casstore._gpu.save import fetch_chunk

        return fetch_chunk(self, start, start + size)

    def spans(self, start: int, stop: int) -> list[DeviceSpan]:
        if isinstance(self._memory, DeviceSpan):
            return [self._memory[start:stop]]
        return list(map(self._memory, self._parts(start, stop)))


def reachable_on_device(source: Source) -> TypeGuard[DeviceSource]:
    """Return whether the source is on a GPU that CuPy can use.

    Other GPU arrays are copied to the host by their own framework.
    """
    return isinstance(source, DeviceSource) and cupy_runs_on(source.device)


def host_source(kind: str, spec: TensorSpec, traits: Traits, array: NDArray[Any]) -> Source:
    if is_stored_layout(array):
        return MemorySource(kind, spec, traits, flat_bytes(array))
    return StridedSource(kind, spec, traits, array)
