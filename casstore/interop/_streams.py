"""Sources whose bytes cannot be read at an offset of a file, in bounded memory."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from casstore import TensorSpec
from casstore._core import FileSource, Memory, source_of

_AHEAD_BYTES = 256 << 20
_PIECE_BYTES = 1 << 20


class DeferredSource(FileSource):
    """An array that is loaded whole when it is first read, and dropped once all of it has been."""

    def __init__(self, kind: str, spec: TensorSpec, path: Path, load: Callable[[], Any]) -> None:
        super().__init__(spec, path, 0, os.stat(path))
        self.kind = kind
        self._load = load
        self._lock = threading.Lock()
        self._loaded: Any = None
        self._unread = 0

    def read_into(self, out: Memory, start: int) -> None:
        with self._lock:
            if self._unread <= 0:
                self._loaded, self._unread = source_of(self._load()), self.spec.nbytes
                super().read_into(out[:0], 0)  # raises if the file has changed
            source, self._unread = self._loaded, self._unread - out.size
            if self._unread <= 0:
                self._loaded = None
        source.read_into(out, start)


class SequentialSource(FileSource):
    """An array in a stream that reads quickly only forwards, such as a member of a zip archive.

    Threads ask for chunks almost in order, so what one passes over is kept for the others.
    """

    def __init__(
        self, spec: TensorSpec, path: Path, open_stream: Callable[[], IO[bytes]], dtype: Any
    ) -> None:
        super().__init__(spec, path, 0, os.stat(path))
        self._open = open_stream
        self._dtype = dtype
        self._lock = threading.Lock()
        self._stream: IO[bytes] | None = None
        self._at = 0
        self._passed: dict[int, bytes] = {}

    def read_into(self, out: Memory, start: int) -> None:
        first, stop = start - start % _PIECE_BYTES, start + out.size
        with self._lock:
            for at in range(first, stop, _PIECE_BYTES):
                piece = self._piece(at)
                low, high = max(start, at), min(stop, at + _PIECE_BYTES)
                out.data[low - start : high - start] = memoryview(piece)[low - at : high - at]
                if high < at + len(piece):
                    self._keep(at, piece)
        if self._dtype.byteorder == ">":
            out.view(self._dtype).byteswap(inplace=True)

    def _piece(self, start: int) -> bytes:
        if start in self._passed:
            return self._passed.pop(start)
        if self._stream is None or start < self._at:
            self._stream, self._at = self._open(), 0
        while True:
            at, piece = self._at, self._next(self._stream)
            if at == start:
                return piece
            self._keep(at, piece)

    def _next(self, stream: IO[bytes]) -> bytes:
        size = min(_PIECE_BYTES, self.spec.nbytes - self._at)
        self._stream = None  # after an error, nobody knows where it is
        piece = stream.read(size)
        self._at += size
        self._stream = stream if self._at < self.spec.nbytes else None
        return piece

    def _keep(self, start: int, piece: bytes) -> None:
        self._passed[start] = piece
        if len(self._passed) * _PIECE_BYTES > _AHEAD_BYTES:
            del self._passed[next(iter(self._passed))]
