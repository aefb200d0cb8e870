"""Sends single requests to a bucket through obstore, and turns failures into `OSError`."""

import errno
import io
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from casstore._backends.bucket.library import obstore
from casstore._backends.bucket.profiles import no_credentials
from casstore._backends.bucket.settings import Service
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.jobs import interruptible
from casstore._runtime.memory import Data, as_memory
from casstore._runtime.process import PerProcess

T = TypeVar("T")

CONCURRENCY = 16
"""The number of concurrent requests that is needed to hide their latency."""
RETRIES = 10
STALL_SECONDS = 30.0
_RETRY_SECONDS = 180.0
# The slowest speed to allow for each of several concurrent uploads.
_SLOWEST_BYTES_PER_SECOND = 20_000

_MARK = "casstore"
_PAGE_OBJECTS = 1000
_STREAM_BYTES = 256 << 10
_ONE_REQUEST_BYTES = 64 << 20
_PART_BYTES = 8 << 20
_MAX_PARTS = 10_000
_PARTS_IN_FLIGHT_BYTES = 96 << 20


class NoBucketError(OSError):
    pass


class RefusedError(Exception):
    """A request's condition does not hold, or a competing conditional write was in progress."""


class Entry(NamedTuple):
    path: str
    size: int
    written_at: float
    e_tag: str | None
    version: str | None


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

    # Reading

    def _reader(self) -> Any:
        # Allow a slow download plenty of time, as long as data keeps arriving.
        return self._connection(_RETRY_SECONDS, timeout=6 * 3600, read_timeout=STALL_SECONDS)

    def get(self, path: str, **options: Any) -> Response | None:
        """Request an object, with obstore's options `head`, `range` and `if_match`."""

        def get() -> Response:
            result = obstore().get(self._reader(), path, options=options)
            entry, is_marked = _entry(result.meta), result.attributes.get(_MARK) == _mark_of(path)
            if options.get("head"):
                return Response(entry, is_marked, iter(()))
            if "range" in options or entry.size <= _STREAM_BYTES:
                return Response(entry, is_marked, iter([memoryview(result.bytes())]))
            return Response(entry, is_marked, self._iterate(path, result.stream(_STREAM_BYTES)))

        with suppress(FileNotFoundError):
            return self._request(path, get)
        return None

    def head(self, path: str) -> Entry | None:
        return None if (response := self.get(path, head=True)) is None else response.entry

    def entries(self, folder: str) -> Iterator[Entry]:
        """Yield all objects below a folder, fetching them page by page."""

        def pages() -> Iterator[Any]:
            yield from obstore().list(self._reader(), folder, chunk_size=_PAGE_OBJECTS)

        for page in self._iterate(folder, pages()):
            yield from map(_entry, page)

    def children(self, folder: str) -> list[Entry]:
        """Return the objects that are directly in a folder."""
        found = self._request(folder, lambda: obstore().list_with_delimiter(self._reader(), folder))
        entries = map(_entry, found["objects"])
        return [entry for entry in entries if entry.path.rpartition("/")[0] == folder]

    def _iterate(self, path: str, stream: Iterator[T]) -> Iterator[T]:
        while (item := self._request(path, partial(next, stream, None))) is not None:
            yield item

    # Writing

    def put(self, path: str, content: Data | Path) -> None:
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        if size <= (_PART_BYTES if isinstance(content, Path) else _ONE_REQUEST_BYTES):
            data = content.read_bytes() if isinstance(content, Path) else _immutable_copy(content)
            return self._upload(path, lambda: data, size, use_multipart=False)
        part = max(_PART_BYTES, -(-size // _MAX_PARTS))
        return self._upload(
            path,
            partial(_parts, content, part),
            part,
            use_multipart=True,
            chunk_size=part,
            max_concurrency=max(2, _PARTS_IN_FLIGHT_BYTES // part),
        )

    def put_if(self, path: str, content: Data, current: Entry | None) -> None:
        """Upload if the object is still `current` (None means absent), or raise `RefusedError`."""
        mode: object = "create"
        if current is not None:
            tags = {"e_tag": current.e_tag, "version": current.version}
            mode = {kind: tag for kind, tag in tags.items() if tag is not None}
        data = _immutable_copy(content)
        self._upload(path, lambda: data, len(data), use_multipart=False, mode=mode)

    def _upload(self, path: str, body: Callable[[], object], size: int, **options: Any) -> None:
        """Upload in requests of `size` bytes, and retry after a timeout.

        obstore does not report an upload's progress, so a stall looks like a slow connection. A
        large upload therefore gets more time on each try. Its first timeout depends on the speed of
        the previous large upload.
        """
        in_parts, waited = options["use_multipart"], 0.0
        took = self._seconds_per_byte * size

        def put(seconds: float) -> None:
            # This limit lets obstore retry errors, but not timeouts. In a multipart upload it can
            # also retry a stalled part once, which is cheaper than starting again.
            writer = self._connection(seconds * (1.5 if in_parts else 0.9), timeout=seconds)
            obstore().put(writer, path, body(), attributes={_MARK: _mark_of(path)}, **options)

        while True:
            seconds, began = STALL_SECONDS, time.monotonic()
            while seconds < min(2 * took, size / _SLOWEST_BYTES_PER_SECOND):
                seconds *= 4
            try:
                self._request(path, partial(put, seconds), changes=True)
            except TimeoutError:
                took = seconds
                waited += seconds
                if waited >= _RETRY_SECONDS:
                    raise
                continue
            if size > STALL_SECONDS * _SLOWEST_BYTES_PER_SECOND and not in_parts:
                self._seconds_per_byte = (time.monotonic() - began) / size
            return

    def delete(self, path: str) -> None:
        """Delete an object. Do not retry a timeout: a late first try could delete a later write."""
        self._delete(path, lambda: self._connection(0.9 * STALL_SECONDS, timeout=STALL_SECONDS))

    def delete_if(self, current: Entry) -> None:
        """Delete the object if it is still `current`, or raise `RefusedError`.

        obstore has no conditional delete, so this opens a connection that adds the header.
        """
        headers = self._service.only_if(current.e_tag, current.version)
        self._delete(current.path, partial(self._connect, _RETRY_SECONDS, default_headers=headers))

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
        retries = {"max_retries": RETRIES, "retry_timeout": timedelta(seconds=retry_seconds)}
        return self._service.connect(retries, options)

    def _request(self, path: str, send: Callable[[], T], *, changes: bool = False) -> T:
        errors, service = obstore().exceptions, self._service
        changed = f"{service.endpoint} {service.location}/{path}" if changes else None
        try:
            return interruptible(send, changed)
        except (errors.AlreadyExistsError, errors.PreconditionError):
            raise RefusedError from None
        except (errors.BaseError, FileNotFoundError) as error:
            raise self._explain(error, path) from None

    def _explain(self, error: Exception, path: str) -> OSError:
        """Convert obstore's error to an `OSError`. The status and code are only in its text."""
        service, text = self._service, str(error)
        url = f"{service.location}/{path}"
        summary = " ".join(text.partition("Debug source:")[0].split())
        status, code, message = (
            match[1] if (match := re.search(pattern, summary)) else ""
            for pattern in (r"status code: (\d+)", "<Code>(.*?)<", "<Message>(.*?)<")
        )
        reason = f"{code}: {message}" if code else summary
        if code == "NoSuchBucket":
            return NoBucketError(errno.ENXIO, f"There is no bucket {service.bucket!r}", url)
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError(errno.ENOENT, "No such object", url)
        if re.search("/latest/api/token|/computeMetadata/", summary):
            advice = "none are in the environment or on the instance, and a profile needs boto3"
            return no_credentials(service.location, advice)
        if "External AWS credential provider" in summary:
            return no_credentials(service.location, summary.partition("provider: ")[2] or summary)
        if status in ("401", "403") or code in ("ExpiredToken", "InvalidToken"):
            reason = reason if code else f"status {status}"
            return PermissionError(errno.EACCES, f"The credentials were refused ({reason})", url)
        if status == "416":
            return OSError(errno.ERANGE, "The requested range is beyond the object's end", url)
        if "kind: Timeout" in text or code == "RequestTimeout":
            return TimeoutError(errno.ETIMEDOUT, f"The service does not answer ({reason})", url)
        if "kind: Connect" in text:
            return ConnectionError(errno.EHOSTUNREACH, f"Cannot reach the service ({reason})", url)
        # Not EIO, which callers treat as damaged data.
        return OSError(errno.EPROTO, f"The service failed ({reason})", url)
