"""Sources for arrays that cannot be read at a file offset. Both keep memory use bounded."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from casstore import TensorSpec
from casstore._core import FileSource, Memory, Source, source_of

Read = Callable[[int], bytes]
"""Returns exactly that many further bytes of a stream."""

_AHEAD_BYTES = 256 << 20
_PIECE_BYTES = 1 << 20


class DeferredSource(FileSource):
    """An array that is loaded whole on the first read, and released after its last byte is read."""

    def __init__(self, kind: str, spec: TensorSpec, path: Path, load: Callable[[], Any]) -> None:
        super().__init__(spec, path, 0, os.stat(path))
        self.kind = kind
        self._load = load
        self._lock = threading.Lock()
        self._loaded: Source | None = None
        self._unread = 0

    def read_into(self, out: Memory, start: int) -> None:
        with self._lock:
            if self._unread <= 0:
                self._loaded, self._unread = source_of(self._load()), self.spec.nbytes
                super().read_into(out[:0], 0)  # raises if the file has changed
            source, self._unread = self._loaded, self._unread - out.size
            if self._unread <= 0:
                self._loaded = None
        assert source is not None
        source.read_into(out, start)


class SequentialSource(FileSource):
    """An array in a stream that is fast only when read forwards, such as a member of a zip archive.

    Threads request chunks almost in order, so pieces that one thread skips are kept for the others.
    """

    def __init__(
        self, spec: TensorSpec, path: Path, open_stream: Callable[[], Read], dtype: np.dtype[Any]
    ) -> None:
        super().__init__(spec, path, 0, os.stat(path))
        self._open = open_stream
        self._dtype = dtype
        self._lock = threading.Lock()
        self._stream: Read | None = None
        self._position = 0
        self._skipped: dict[int, bytes] = {}

    def read_into(self, out: Memory, start: int) -> None:
        first, stop = start - start % _PIECE_BYTES, start + out.size
        with self._lock:
            for offset in range(first, stop, _PIECE_BYTES):
                piece = self._piece(offset)
                low, high = max(start, offset), min(stop, offset + _PIECE_BYTES)
                overlap = memoryview(piece)[low - offset : high - offset]
                out.data[low - start : high - start] = overlap
                if high < offset + len(piece):
                    self._keep(offset, piece)
        if self._dtype.byteorder == ">":
            out.view(self._dtype).byteswap(inplace=True)

    def _piece(self, start: int) -> bytes:
        if start in self._skipped:
            return self._skipped.pop(start)
        if self._stream is None or start < self._position:
            self._stream, self._position = self._open(), 0
        while True:
            offset, piece = self._position, self._read_next(self._stream)
            if offset == start:
                return piece
            self._keep(offset, piece)

    def _read_next(self, read: Read) -> bytes:
        size = min(_PIECE_BYTES, self.spec.nbytes - self._position)
        self._stream = None  # if the read fails, the stream's position is unknown
        piece = read(size)
        self._position += size
        self._stream = read if self._position < self.spec.nbytes else None
        return piece

    def _keep(self, start: int, piece: bytes) -> None:
        self._skipped[start] = piece
        if len(self._skipped) * _PIECE_BYTES > _AHEAD_BYTES:
            del self._skipped[next(iter(self._skipped))]
