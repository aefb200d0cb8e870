"""A bounded window of kvikio reads.

A kvikio future keeps neither its file nor its buffer alive, and cannot be cancelled. So the window
references both, and waits for every read before it closes.
"""

import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple, NoReturn, Self

from casstore._format.chunks import Chunk
from casstore._repository.objects.base import Objects
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.memory import DeviceSpan
from casstore._runtime.process import descriptor_share
from casstore.errors import DeviceError

_TASK_BYTES = 2 << 20
MAX_FILES = 64


class _Read(NamedTuple):
    file: Any
    future: Any
    span: DeviceSpan
    chunk: Chunk
    on_done: Callable[[], None]


class Window:
    def __init__(self, kvikio: ModuleType, chunks: Objects) -> None:
        self._kvikio = kvikio
        self._chunks = chunks
        self._reads: deque[_Read] = deque()
        self._limit = descriptor_share(one_in=16, at_most=MAX_FILES)  # kvikio opens each file twice
        self._task_bytes = None if "KVIKIO_TASK_SIZE" in os.environ else _TASK_BYTES

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._reads:
            read = self._reads.popleft()
            with suppress(Exception):
                read.future.get()
            read.file.close()

    def read(
        self, chunk: Chunk, location: str, span: DeviceSpan, on_done: Callable[[], None]
    ) -> None:
        """Start filling `span` from the start of a file. `on_done` is called on this thread."""
        check_cancelled()
        self.settle(leaving=self._limit - 1)
        file = None
        try:
            file = self._kvikio.CuFile(location, "r")
            future = file.pread(span, span.size, 0, self._task_bytes)
        except RuntimeError as error:
            if file is not None:
                file.close()
            self._raise_cause(chunk, error)
        self._reads.append(_Read(file, future, span, chunk, on_done))

    def settle(self, leaving: int = 0) -> None:
        """Wait for the oldest reads, until at most `leaving` are in flight."""
        while len(self._reads) > leaving:
            check_cancelled()
            read = self._reads.popleft()
            try:
                with read.file:
                    count = read.future.get()
            except RuntimeError as error:
                self._raise_cause(read.chunk, error)
            if count != read.span.size:
                self._raise_cause(read.chunk, f"it read {count:,} of {read.span.size:,} bytes")
            read.on_done()

    def _raise_cause(self, chunk: Chunk, problem: object) -> NoReturn:
        """Raise the cause of a failed read. kvikio does not tell, so check the file on the host."""
        with self._chunks.open(chunk.digest, chunk.size) as content:
            content.check()
        raise DeviceError(
            f"kvikio could not read {content.file.label}, although the file is intact ({problem}). "
            "To load without kvikio, set CASSTORE_GPU_READS=streams"
        )
