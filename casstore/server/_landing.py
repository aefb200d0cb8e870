"""Fills an array, on the host or a GPU, from a body that ends in its own digest."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from blake3 import blake3

from casstore._arrays.base import DeviceSpan, Target
from casstore._format.digests import DIGEST_BYTES
from casstore._runtime.budget import BUFFER_BYTES
from casstore._runtime.memory import Memory
from casstore.errors import CorruptError
from casstore.server._batches import Batches


class GarbledError(CorruptError):
    """What arrived is not what the server sent."""


class Landing:
    def __init__(self, target: Target) -> None:
        assert target.memory is not None
        self._memory, self._finish = target.memory, target.finish
        self._digest = np.empty(DIGEST_BYTES, np.uint8)
        self._batches = Batches(_windows(self._memory, self._digest))
        self._due = self._memory.size + DIGEST_BYTES
        self._hasher = blake3()
        self._delivered = 0

    @property
    def is_light(self) -> bool:
        """Whether `deliver` takes less time than a hop to a thread."""
        return not isinstance(self._memory, DeviceSpan) and self._memory.size <= 1 << 20

    def gather(self, piece: bytes) -> Iterator[Memory]:
        """The batches that this piece completes. Deliver each before taking the next."""
        self._due -= len(piece)
        if self._due < 0:
            raise GarbledError("the answer is longer than its tensor")
        return (batch for batch in self._batches.add(piece) if batch is not self._digest)

    def deliver(self, batch: Memory) -> None:
        self._hasher.update(batch.data)
        start, self._delivered = self._delivered, self._delivered + batch.size
        if isinstance(self._memory, DeviceSpan):
            from casstore._gpu.load import upload_checked

            upload_checked(batch, self._memory[start : self._delivered])

    def finish(self) -> Any:
        if self._due:
            raise GarbledError("the answer is shorter than its tensor")
        if self._hasher.digest() != self._digest.tobytes():
            raise GarbledError("the tensor that arrived does not match its digest")
        return self._finish()


def _windows(memory: Memory | DeviceSpan, last: Memory) -> Iterator[Memory]:
    starts = range(0, memory.size, BUFFER_BYTES)
    if isinstance(memory, DeviceSpan):
        staged = np.empty(min(memory.size, BUFFER_BYTES), np.uint8)
        yield from (staged[: memory.size - start] for start in starts)
    else:
        yield from (memory[start : start + BUFFER_BYTES] for start in starts)
    yield last
