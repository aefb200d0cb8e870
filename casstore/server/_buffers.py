"""Collects small socket reads into buffers large enough to be worth passing to a thread."""

from collections.abc import Iterator

import numpy as np

from casstore._core import Memory


class BufferFiller:
    """Fills `buffers` in order. No buffer may be empty, and together they must fit all the data."""

    def __init__(self, buffers: Iterator[Memory]) -> None:
        self._buffers = buffers
        self._buffer: Memory | None = None
        self._filled = 0

    def add(self, piece: bytes) -> Iterator[Memory]:
        """Copy `piece` into the buffers, and yield each buffer that becomes full."""
        rest = memoryview(piece)
        while rest:
            if (buffer := self._buffer) is None:
                buffer = self._buffer = next(self._buffers)
            count = min(len(rest), buffer.size - self._filled)
            buffer.data[self._filled : self._filled + count] = rest[:count]
            rest, self._filled = rest[count:], self._filled + count
            if self._filled == buffer.size:
                self._buffer, self._filled = None, 0
                yield buffer

    def remainder(self) -> Memory:
        return np.empty(0, np.uint8) if self._buffer is None else self._buffer[: self._filled]
