"""Joins the small pieces that come off a socket into buffers that are worth a hop to a thread."""

from collections.abc import Iterator

import numpy as np

from casstore._core import Memory


class Batches:
    """Fills `buffers` in turn. They must not be empty, and must have room for all that comes."""

    def __init__(self, buffers: Iterator[Memory]) -> None:
        self._buffers = buffers
        self._buffer: Memory | None = None
        self._filled = 0

    def add(self, piece: bytes) -> Iterator[Memory]:
        """Copy a piece in, and give the buffers that it completes."""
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

    def rest(self) -> Memory:
        return np.empty(0, np.uint8) if self._buffer is None else self._buffer[: self._filled]
