"""Sources: the content of tensors that are about to be stored."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from casstore._engine import engine
from casstore._format.chunks import Chunk
from casstore._format.dtypes import TensorSpec, plane_width
from casstore._format.tree import BYTES
from casstore._runtime.buffers import scratch
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.files import File
from casstore._runtime.memory import Memory
from casstore.errors import ConflictError

Traits = dict[str, Any]
StoreBatch = Callable[[dict["Part", Memory]], dict["Part", Chunk]]
"""Stores parts whose bytes are in host memory, and returns the chunks of those that are done."""
Stager = Callable[[list["Part"], StoreBatch], dict["Part", Chunk | None]]
"""Brings parts into host memory in batches. Its result is as for `store_in_batches`."""

_PIECE_BYTES = 1 << 20
_KEEP_GIL_BYTES = 64 << 10  # NumPy would release the GIL even for a copy this short


def width_of(kind: str, dtype: str) -> int | None:
    """Return the size in bytes of a tensor's numbers, or None for bytes of an unknown kind."""
    return None if kind == BYTES else plane_width(dtype)


class Source(ABC):
    """A tensor's content, as little-endian bytes in C order. Any thread may read any range."""

    on_device = False

    def __init__(self, kind: str, spec: TensorSpec, traits: Traits | None = None) -> None:
        self.kind = kind
        self.spec = spec
        self.traits = traits or {}

    @abstractmethod
    def read_into(self, out: Memory, start: int) -> None:
        """Fill `out` with whole elements, from byte `start` on."""

    def stager(self) -> Stager | None:
        """Return the function that brings this source to the engine in batches, if there is one."""
        return None

    def chunk(self, start: int, size: int) -> AbstractContextManager[tuple[Chunk, Memory]]:
        """Borrow a private copy of a range, with its hashes.

        They agree even if the array changes.
        """
        return self._hashed_copy(start, size)

    @contextmanager
    def _hashed_copy(self, start: int, size: int) -> Iterator[tuple[Chunk, Memory]]:
        with scratch(size) as data:
            self.read_into(data, start)
            yield engine.hash([data.data])[0], data

    def pieces(self) -> Iterator[Memory]:
        """Yield the content through one reused buffer."""
        size = self.spec.nbytes
        buffer = np.empty(min(size, _PIECE_BYTES), np.uint8)
        for start in range(0, size, _PIECE_BYTES):
            check_cancelled()
            self.read_into(piece := buffer[: size - start], start)
            yield piece

    def copy(self) -> "MemorySource":
        """Return a copy of the content in host memory."""
        content = np.empty(self.spec.nbytes, np.uint8)
        if content.size:
            self.read_into(content, 0)
        return MemorySource(self.kind, self.spec, self.traits, content)


class MemorySource(Source):
    def __init__(self, kind: str, spec: TensorSpec, traits: Traits, memory: Memory) -> None:
        super().__init__(kind, spec, traits)
        self.memory = memory

    def read_into(self, out: Memory, start: int) -> None:
        if out.size <= _KEEP_GIL_BYTES:
            out.data[:] = self.memory.data[start : start + out.size]
        else:
            out[:] = self.memory[start : start + out.size]


@dataclass(eq=False, slots=True)
class Part:
    """A range of a source that becomes one chunk."""

    source: Source
    start: int
    size: int
    base: Chunk | None = None
    """An earlier version of the chunk, against which it may be patched."""

    @property
    def width(self) -> int | None:
        return width_of(self.source.kind, self.source.spec.dtype)

    @property
    def memory(self) -> Memory | None:
        """The bytes, if the engine can read them in place.

        The caller may still be changing them.
        """
        if isinstance(self.source, MemorySource):
            return self.source.memory[self.start : self.start + self.size]
        return None


def store_in_batches(parts: list[Part], store: StoreBatch) -> dict[Part, Chunk | None]:
    """Pass to `store` the parts that are in host memory, or that can be staged there.

    Return the chunk of each such part, or None if it must still be stored alone. Several threads
    may call `store` at once.
    """
    in_place: dict[Part, Memory] = {}
    staged: dict[Stager, list[Part]] = defaultdict(list)
    for part in parts:
        if (memory := part.memory) is not None:
            in_place[part] = memory
        elif (stager := part.source.stager()) is not None:
            staged[stager].append(part)
    chunks: dict[Part, Chunk | None] = {**dict.fromkeys(in_place), **store(in_place)}
    for stager, group in staged.items():
        chunks |= stager(group, store)
    return chunks


class FileSource(Source):
    """A range of a file outside the store. With a size in place of a spec, it is saved as `bytes`.

    It holds no descriptor, so any number can exist. `status` is the file's status when its header
    was read, and a read raises if the file has changed since.
    """

    def __init__(
        self, spec: TensorSpec | int, path: os.PathLike[str], offset: int, status: os.stat_result
    ) -> None:
        if isinstance(spec, int):
            super().__init__(BYTES, TensorSpec("uint8", (spec,)))
        else:
            super().__init__("numpy", spec)
        self._path, self._offset, self._identity = str(path), offset, _identity(status)

    def read_into(self, out: Memory, start: int) -> None:
        with File(self._path, self._path) as file:
            try:
                file.read_into(out, self._offset + start)
            finally:
                if _identity(os.fstat(file.fd)) != self._identity:
                    raise ConflictError(
                        f"{self._path} changed while it was being imported: import it again"
                    )


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
