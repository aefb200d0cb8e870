"""Sources that several adapters share."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casstore._arrays.base import DeviceSource, DeviceSpan, Source, Traits
from casstore._arrays.indexing import boxes
from casstore._format.dtypes import ITEM_BYTES, TensorSpec
from casstore._runtime.memory import Memory


def flat_bytes(array: NDArray[Any]) -> Memory:
    """A view of an array that is contiguous in C order."""
    return array.reshape(-1).view(np.uint8)


def is_stored_layout(array: NDArray[Any]) -> bool:
    return array.flags.c_contiguous and array.dtype.byteorder != ">"


class MemorySource(Source):
    def __init__(self, kind: str, spec: TensorSpec, traits: Traits, memory: Memory) -> None:
        super().__init__(kind, spec, traits)
        self.memory = memory

    def read_into(self, out: Memory, start: int) -> None:
        out[:] = self.memory[start : start + out.size]


class StridedSource(Source):
    """Copies a few boxes of an array at a time, so no layout needs a second whole array.

    `to_host` gives a part of the array as a NumPy array with elements of the same size.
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
        at = 0
        for part in map(self._to_host, self._parts(start, start + out.size)):
            little = part.dtype.newbyteorder("<") if part.dtype.byteorder == ">" else part.dtype
            out[at : at + part.nbytes].view(little).reshape(part.shape)[...] = part
            at += part.nbytes

    def _parts(self, start: int, stop: int) -> list[Any]:
        if (start, stop) == (0, self.spec.nbytes):
            return [self._array]
        item = ITEM_BYTES[self.spec.dtype]
        return [
            self._array[box.index] for box in boxes(self.spec.shape, start // item, stop // item)
        ]


class GpuSource(StridedSource, DeviceSource):
    """`memory` is the array's own, or else a function that packs a part of it on the device."""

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

    def spans(self, start: int, stop: int) -> list[DeviceSpan]:
        if isinstance(self._memory, DeviceSpan):
            return [self._memory[start:stop]]
        return list(map(self._memory, self._parts(start, stop)))


def host_source(kind: str, spec: TensorSpec, traits: Traits, array: NDArray[Any]) -> Source:
    if is_stored_layout(array):
        return MemorySource(kind, spec, traits, flat_bytes(array))
    return StridedSource(kind, spec, traits, array)


def content_of(source: Source) -> Memory:
    """All of it, on the host. It may be the source's own memory."""
    if isinstance(source, MemorySource):
        return source.memory
    content = np.empty(source.spec.nbytes, np.uint8)
    if content.size:
        source.read_into(content, 0)
    return content
