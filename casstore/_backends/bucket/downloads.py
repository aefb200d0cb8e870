"""Presents objects as files that can be read at any offset."""

import errno
import threading
from collections.abc import Callable, Iterator

from casstore._backends.bucket.client import Client, Response
from casstore._backends.bucket.failures import RefusedError
from casstore._runtime.files import Readable
from casstore._runtime.memory import Data, Memory, as_memory
from casstore._runtime.process import PerProcess
from casstore._runtime.threads import parallel_map
from casstore.errors import ConflictError, CorruptError

_REQUEST_BYTES = 8 << 20
_AHEAD_BYTES = 32 << 20
_AHEAD_GROWTH = 4

_Span = tuple[int, Data]  # an offset, and the bytes that start there


class _Download(Readable):
    def __init__(self, response: Response) -> None:
        self.label = response.entry.path
        self.size = response.entry.size

    def read(self, offset: int, size: int) -> bytes:
        return b"".join(self._checked_views(offset, size))

    def read_into(self, out: Memory, offset: int) -> None:
        for view in self._checked_views(offset, out.size):
            out[: len(view)], out = as_memory(view), out[len(view) :]

    def _checked_views(self, offset: int, size: int) -> Iterator[memoryview]:
        if offset + size > self.size:
            raise CorruptError(f"{self.label} is cut short at byte {self.size:,}")
        return self._views(offset, offset + size)

    def _views(self, start: int, stop: int) -> Iterator[memoryview]:
        raise NotImplementedError


class Streamed(_Download):
    """An object read from a single response, so a concurrent replacement cannot affect it."""

    def __init__(self, response: Response) -> None:
        super().__init__(response)
        self._body = response.body
        self._received = bytearray()
        self._reading = threading.Lock()

    def release(self) -> None:
        self._body, self._received = iter(()), bytearray()

    def _views(self, start: int, stop: int) -> Iterator[memoryview]:
        with self._reading:
            while len(self._received) < stop:
                if (piece := next(self._body, None)) is None:
                    raise OSError(errno.EPROTO, "The response ended early", self.label)
                self._received += piece
            return iter([memoryview(self._received[start:stop])])


class Ranged(_Download):
    """An object read with ranged requests. The read-ahead grows while reads are sequential."""

    def __init__(
        self, client: Client, response: Response, first: Data, on_damage: Callable[[], None]
    ) -> None:
        super().__init__(response)
        self._client = client
        self._e_tag = response.entry.e_tag
        self._on_damage = on_damage
        self._spans: list[_Span] = [(0, first)]  # contiguous, in order of offset
        self._window = len(first)
        self._fetching = PerProcess(threading.Lock)

    def mark_damaged(self) -> None:
        self._on_damage()

    def release(self) -> None:
        self._spans = [(0, b"")]

    def _views(self, start: int, stop: int) -> Iterator[memoryview]:
        while start < stop:
            offset, data = self._read_sequentially(start, stop) or self._read_elsewhere(start, stop)
            view = memoryview(data)[start - offset : stop - offset]
            yield view
            start += len(view)

    def _read_sequentially(self, start: int, stop: int) -> _Span | None:
        """Return the span with `start`, if it is buffered or within reach of the read-ahead."""
        with self._fetching():
            spans = self._spans
            while not (held := [s for s in spans if s[0] <= start < s[0] + len(s[1])]):
                end = spans[-1][0] + len(spans[-1][1])
                # Allow a gap, because the threads of a sequential read arrive out of order.
                if not 0 <= start - end <= self._window:
                    return None
                more = self._fetch(end, max(stop, end + _AHEAD_GROWTH * self._window))
                spans = self._spans = spans[-_AHEAD_BYTES // _REQUEST_BYTES :] + more
                self._window = sum(len(data) for _, data in more)
            return held[0]

    def _read_elsewhere(self, start: int, stop: int) -> _Span:
        spans = self._fetch(start, stop)  # outside the lock, so that scattered reads overlap
        with self._fetching():
            self._spans, self._window = spans, sum(len(data) for _, data in spans)
        return spans[0]

    def _fetch(self, start: int, stop: int) -> list[_Span]:
        stop = min(stop, start + _AHEAD_BYTES, self.size)
        offsets = range(start, stop, _REQUEST_BYTES)
        ranges = [(offset, min(offset + _REQUEST_BYTES, stop)) for offset in offsets]
        return parallel_map(self._fetch_range, ranges, len(ranges))

    def _fetch_range(self, span: tuple[int, int]) -> _Span:
        try:
            response = self._client.get(self.label, range=span, if_match=self._e_tag)
        except RefusedError:
            response = None
        if response is None:
            raise ConflictError(f"{self.label} was replaced or deleted while it was being read")
        return span[0], b"".join(response.body)
