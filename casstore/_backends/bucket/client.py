"""Sends requests to a bucket through obstore.

A request that gets no answer may still take effect at any later time. obstore would hide that by
sending it again, so its retries are switched off wherever a late copy could do harm. Callers then
either retry by themselves, or pass a set, `unanswered`, to which the path is added in that case.
"""

import io
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from casstore._backends.bucket.failures import Retries, explain, may_still_arrive
from casstore._backends.bucket.library import obstore
from casstore._backends.bucket.settings import Service
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.jobs import interruptible
from casstore._runtime.memory import Data, as_memory
from casstore._runtime.process import PerProcess

T = TypeVar("T")

CONCURRENCY = 16
"""The number of concurrent requests that is needed to hide their latency."""
RETRIES = 40
STALL_SECONDS = 30.0
_RETRY_SECONDS = 180.0
# obstore's own retries last seconds. Unlike ours, they can resume a download or repeat one part.
_OBSTORE_RETRIES = 10
# The slowest speed to allow for each of several concurrent uploads.
_SLOWEST_BYTES_PER_SECOND = 20_000

_MARK = "casstore"
_AWAITED = "casstore-awaited"
_PAGE_OBJECTS = 1000
_STREAM_BYTES = 256 << 10
_ONE_REQUEST_BYTES = 64 << 20
_PART_BYTES = 8 << 20
_MAX_PARTS = 10_000
_PARTS_IN_FLIGHT_BYTES = 96 << 20


class Entry(NamedTuple):
    path: str
    size: int
    written_at: float
    e_tag: str | None
    version: str | None
    awaited: tuple[str, ...] = ()
    """The states of this path that late requests may require. A listing does not include them."""


class Response(NamedTuple):
    entry: Entry
    is_marked: bool
    """Whether casstore uploaded the object to this path. Any other write removes the mark."""
    body: Iterator[Data]
    """The content. For a ranged request, it is a single piece that has already arrived."""


def _entry(meta: dict[str, Any]) -> Entry:
    written_at = meta["last_modified"].timestamp()
    return Entry(meta["path"], meta["size"], written_at, meta["e_tag"], meta["version"])


def _mark_of(path: str) -> str:
    return path.rpartition("/")[2]


def _immutable_copy(content: Data) -> Data:
    """Copy mutable content, since an abandoned request keeps running while its buffer is reused."""
    return content if isinstance(content, bytes) else as_memory(content).copy().data


def _parts(content: Data | Path, size: int) -> Iterator[bytes]:
    """Yield the parts of an upload. Cancellation raises here, which aborts the upload."""
    with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
        while True:
            part = file.read(size)
            check_cancelled()  # after the read, since a cancelled caller may have reused the file
            if not part:
                return
            yield part


class Client:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._connections = PerProcess(dict[tuple[float, ...], Any])
        self._seconds_per_byte = 0.0  # the duration of the last large upload, by its size
        self._has_worked = False
        self.unrecorded: dict[str, tuple[str, ...]] = {}
        """For each path, the states that are awaited, but not yet in an object's `awaited`."""

    # Reading

    def _reader(self) -> Any:
        # Allow a slow download plenty of time, as long as data keeps arriving.
        return self._connection(_RETRY_SECONDS, timeout=6 * 3600, read_timeout=STALL_SECONDS)

    def get(self, path: str, **options: Any) -> Response | None:
        """Request an object, with obstore's options `head`, `range` and `if_match`."""

        def get() -> Response:
            result = obstore().get(self._reader(), path, options=options)
            awaited = tuple(result.attributes.get(_AWAITED, "").split())
            entry = _entry(result.meta)._replace(awaited=awaited)
            is_marked = result.attributes.get(_MARK) == _mark_of(path)
            if options.get("head"):
                return Response(entry, is_marked, iter(()))
            if "range" in options or entry.size <= _STREAM_BYTES:
                return Response(entry, is_marked, iter([memoryview(result.bytes())]))
            return Response(entry, is_marked, self._iterate(path, result.stream(_STREAM_BYTES)))

        with suppress(FileNotFoundError):
            return self._read(path, get)
        return None

    def head(self, path: str) -> Entry | None:
        return None if (response := self.get(path, head=True)) is None else response.entry

    def entries(self, folder: str) -> Iterator[Entry]:
        """Yield all objects below a folder, fetching them page by page."""
        pages: list[Iterator[Any]] = []

        def next_page() -> Any:
            # A failed listing cannot go on, so a retry starts a new one where that one ended.
            if not pages:
                pages.append(obstore().list(self._reader(), folder, **options))
            page = next(listing := pages.pop(), None)
            pages.append(listing)
            return page

        options: dict[str, object] = {"chunk_size": _PAGE_OBJECTS}
        while page := self._read(folder, next_page):
            options["offset"] = page[-1]["path"]
            yield from map(_entry, page)

    def children(self, folder: str) -> list[Entry]:
        """Return the objects that are directly in a folder."""
        found = self._read(folder, lambda: obstore().list_with_delimiter(self._reader(), folder))
        entries = map(_entry, found["objects"])
        return [entry for entry in entries if entry.path.rpartition("/")[0] == folder]

    def _read(self, path: str, send: Callable[[], T]) -> T:
        # obstore has retried a stall for minutes already.
        return self.retrying(lambda _: self._request(path, send), if_stalled=False)

    def _iterate(self, path: str, stream: Iterator[T]) -> Iterator[T]:
        while (item := self._request(path, partial(next, stream, None))) is not None:
            yield item

    # Writing, with retries

    def add(self, path: str, content: Data | Path) -> None:
        """Upload content that never differs for this path, so that a late copy does no harm."""
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        options: dict[str, Any] = {"use_multipart": False}
        body: Callable[[], object]
        if size <= (_PART_BYTES if isinstance(content, Path) else _ONE_REQUEST_BYTES):
            data = content.read_bytes() if isinstance(content, Path) else _immutable_copy(content)
            body = lambda: data  # noqa: E731
        else:
            size = max(_PART_BYTES, -(-size // _MAX_PARTS))
            body, at_once = partial(_parts, content, size), max(2, _PARTS_IN_FLIGHT_BYTES // size)
            options = {"use_multipart": True, "chunk_size": size, "max_concurrency": at_once}
        self.retrying(partial(self._upload, path, body, size, is_repeatable=True, **options))

    def put(self, path: str, content: Data, unanswered: set[str]) -> None:
        self.retrying(partial(self.put_once, path, content), partial(unanswered.add, path))

    def delete(self, path: str, unanswered: set[str]) -> None:
        """Delete an object. A stall is not retried, so that cleaning up does not take minutes."""
        on_unanswered = partial(unanswered.add, path)
        self.retrying(lambda _: self.delete_once(path), on_unanswered, if_stalled=False)

    def retrying(
        self,
        send: Callable[[Retries], T],
        on_unanswered: Callable[[], None] = lambda: None,
        *,
        if_stalled: bool = True,
    ) -> T:
        """Call `send` until it succeeds, fails for good, or has failed for minutes."""
        retries = self.new_retries()
        while True:
            try:
                return send(retries)
            except OSError as error:
                if may_still_arrive(error):
                    on_unanswered()
                is_wrong_address = isinstance(error, ConnectionError) and not self._has_worked
                if is_wrong_address or (isinstance(error, TimeoutError) and not if_stalled):
                    raise
                retries.wait_or_raise(error)

    def new_retries(self) -> Retries:
        return Retries(RETRIES, _RETRY_SECONDS)

    # Writing, with one request

    def put_once(self, path: str, content: Data, retries: Retries | None = None) -> None:
        self._put(path, content, retries)

    def put_if(
        self,
        path: str,
        content: Data,
        current: Entry | None,
        retries: Retries,
        awaited: tuple[str, ...] = (),
    ) -> Entry:
        """Upload if the object is still `current` (None means absent), or raise `RefusedError`."""
        mode: object = "create"
        if current is not None:
            tags = {"e_tag": current.e_tag, "version": current.version}
            mode = {kind: tag for kind, tag in tags.items() if tag is not None}
        result = self._put(path, content, retries, mode=mode, awaited=" ".join(awaited))
        return Entry(path, len(content), 0, result["e_tag"], result["version"], awaited)

    def _put(self, path: str, content: Data, retries: Retries | None, **options: Any) -> Any:
        data, retries = _immutable_copy(content), retries or self.new_retries()
        return self._upload(path, lambda: data, len(data), retries, use_multipart=False, **options)

    def _upload(
        self,
        path: str,
        body: Callable[[], object],
        size: int,
        retries: Retries,
        *,
        is_repeatable: bool = False,
        awaited: str = "",
        **options: Any,
    ) -> Any:
        """Upload in requests of `size` bytes.

        obstore does not report an upload's progress, so a stall looks like a slow connection. A
        large upload therefore gets more time on each try. Its first timeout depends on the speed of
        the previous large upload.
        """
        in_parts, seconds, began = options["use_multipart"], STALL_SECONDS, time.monotonic()
        took = retries.exceeded_timeout or self._seconds_per_byte * size
        while seconds < min(2 * took, size / _SLOWEST_BYTES_PER_SECOND):
            seconds *= 4
        # This limit lets obstore retry errors, but not timeouts. In a multipart upload it can also
        # retry a stalled part once, which is cheaper than starting again.
        retry_seconds = seconds * (1.5 if in_parts else 0.9) if is_repeatable else 0
        attributes = {_MARK: _mark_of(path)} | ({_AWAITED: awaited} if awaited else {})

        def put() -> Any:
            writer = self._connection(retry_seconds, timeout=seconds)
            return obstore().put(writer, path, body(), attributes=attributes, **options)

        try:
            result = self._request(path, put, changes=True)
        except TimeoutError:
            retries.exceeded_timeout = seconds
            raise
        if size > STALL_SECONDS * _SLOWEST_BYTES_PER_SECOND and not in_parts:
            self._seconds_per_byte = (time.monotonic() - began) / size
        return result

    def delete_once(self, path: str) -> None:
        self._delete(path, lambda: self._connection(0, timeout=STALL_SECONDS))

    def delete_if(self, current: Entry) -> None:
        """Delete the object if it is still `current`, or raise `RefusedError`.

        obstore has no conditional delete, so this opens a connection that adds the header.
        """
        headers = self._service.only_if(current.e_tag, current.version)
        options = {"default_headers": headers, "timeout": timedelta(seconds=STALL_SECONDS)}
        self._delete(current.path, partial(self._connect, 0, **options))

    def _delete(self, path: str, connection: Callable[[], Any]) -> None:
        with suppress(FileNotFoundError):
            self._request(path, lambda: obstore().delete(connection(), path), changes=True)

    # Requests

    def _connection(self, retry_seconds: float, **timeouts: float) -> Any:
        """Return a connection with these timeouts. obstore cannot set them for each request."""
        key, connections = (retry_seconds, *timeouts.values()), self._connections()
        if key not in connections:
            durations = {name: timedelta(seconds=value) for name, value in timeouts.items()}
            connections.setdefault(key, self._connect(retry_seconds, **durations))
        return connections[key]

    def _connect(self, retry_seconds: float, **options: Any) -> Any:
        """Open a connection on which obstore retries for at most `retry_seconds`."""
        count = min(RETRIES, _OBSTORE_RETRIES) if retry_seconds else 0
        retries = {"max_retries": count, "retry_timeout": timedelta(seconds=retry_seconds)}
        return self._service.connect(retries, options)

    def _request(self, path: str, send: Callable[[], T], *, changes: bool = False) -> T:
        service = self._service
        changed = f"{service.endpoint} {service.location}/{path}" if changes else None
        try:
            result = interruptible(send, changed)
        except (obstore().exceptions.BaseError, FileNotFoundError) as error:
            self._has_worked |= isinstance(error, FileNotFoundError)
            raise explain(error, service, path, has_worked=self._has_worked) from None
        self._has_worked = True
        return result
