"""Moves GPU memory through pinned host memory in batches, which the engine fills or reads.

Several threads each take a batch at a time, so that copies overlap the engine's work.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from casstore._gpu.streams import BATCH_STREAMS, STAGING_BYTES, Stream
from casstore._runtime.memory import DeviceSpan, Memory
from casstore._runtime.threads import parallel_map

T = TypeVar("T")
R = TypeVar("R")

_ALIGNMENT = 256


def padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def map_batches(
    function: Callable[[list[T], int], R], items: Sequence[T], size_of: Callable[[T], int]
) -> list[R]:
    """Call `function` with each batch of consecutive items, and the pinned bytes that it needs."""
    batches: list[list[T]] = []
    sizes: list[int] = []
    for item in items:
        size = padded(size_of(item))
        if not batches or sizes[-1] + size > STAGING_BYTES:
            batches.append([])
            sizes.append(0)
        batches[-1].append(item)
        sizes[-1] += size
    pairs = list(zip(batches, sizes, strict=True))
    return parallel_map(lambda pair: function(*pair), pairs, BATCH_STREAMS)


@dataclass(slots=True)
class _Copy:
    owner: object
    address: int
    offset: int
    size: int


class Staged:
    """A buffer for each span, in the pinned memory of a stream."""

    def __init__(self, stream: Stream, spans: list[DeviceSpan]) -> None:
        self._stream = stream
        self._copies: list[_Copy] = []
        offsets, end = [], 0
        for span in spans:
            # Each copy releases the GIL, so merge neighbours. A copy must stay in one allocation.
            last = self._copies[-1] if self._copies else None
            if not (last and last.owner is span.owner and last.address + last.size == span.address):
                end = padded(end)
                self._copies.append(last := _Copy(span.owner, span.address, end, 0))
            offsets.append(end)
            last.size += span.size
            end += span.size
        self._memory = stream.host(end)
        self.buffers: list[Memory] = [
            self._memory[at : at + span.size] for at, span in zip(offsets, spans, strict=True)
        ]

    def upload(self) -> None:
        """Copy the buffers to their spans, and wait for that."""
        for each in self._copies:
            self._stream.upload(each.address, self._memory[each.offset : each.offset + each.size])
        self._stream.wait()

    def download(self) -> list[Memory]:
        """Fill the buffers from their spans, and return them."""
        start = self._memory.ctypes.data
        for each in self._copies:
            self._stream.copy(start + each.offset, each.address, each.size)
        self._stream.wait()
        return self.buffers
