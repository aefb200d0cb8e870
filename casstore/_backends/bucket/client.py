"""Single requests to a bucket, with failures as `OSError`. obstore signs them."""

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
"""The number of threads that it takes to hide the latency of each request."""
RETRIES = 10
STALL_SECONDS = 30.0
_RETRY_SECONDS = 180.0
_SLOWEST_BYTES_PER_SECOND = 20_000  # for each of the uploads that share a line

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
    """The condition of a request does not hold, or a rival conditional write was under way."""


class Entry(NamedTuple):
    path: str
    size: int
    written_at: float
    e_tag: str | None
    version: str | None


class Response(NamedTuple):
    entry: Entry
    is_marked: bool
    """casstore put it at this path. Objects are immutable, and any other write drops the mark."""
    body: Iterator[Data]
    """That of a range has arrived already, and is one piece."""


def _entry(meta: dict[str, Any]) -> Entry:
    written_at = meta["last_modified"].timestamp()
    return Entry(meta["path"], meta["size"], written_at, meta["e_tag"], meta["version"])


def _mark_of(path: str) -> str:
    return path.rpartition("/")[2]


def _unchanging(content: Data) -> Data:
    """A request that its caller has left goes on, while the caller's buffer is used again."""
    return content if isinstance(content, bytes) else as_memory(content).copy().data


def _parts(content: Data | Path, size: int) -> Iterator[bytes]:
    """Pieces of an upload, which is aborted if its caller has gone."""
    with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
        while True:
            part = file.read(size)
            check_cancelled()  # after the read, which is void if the caller has let go of the file
            if not part:
                return
            yield part


class Client:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._connections = PerProcess(dict[tuple[float, ...], Any])
        self._seconds_per_byte = 0.0  # what the last large upload took, at least

    # Reading

    def _reader(self) -> Any:
        # A download may take any time on a slow line, as long as it moves.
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
            return Response(entry, is_marked, self._each(path, result.stream(_STREAM_BYTES)))

        with suppress(FileNotFoundError):
            return self._request(path, get)
        return None

    def head(self, path: str) -> Entry | None:
        return None if (response := self.get(path, head=True)) is None else response.entry

    def entries(self, folder: str) -> Iterator[Entry]:
        """All below a folder, fetched page by page."""

        def pages() -> Iterator[Any]:
            yield from obstore().list(self._reader(), folder, chunk_size=_PAGE_OBJECTS)

        for page in self._each(folder, pages()):
            yield from map(_entry, page)

    def children(self, folder: str) -> list[Entry]:
        """The objects directly in a folder."""
        found = self._request(folder, lambda: obstore().list_with_delimiter(self._reader(), folder))
        entries = map(_entry, found["objects"])
        return [entry for entry in entries if entry.path.rpartition("/")[0] == folder]

    def _each(self, path: str, stream: Iterator[T]) -> Iterator[T]:
        while (item := self._request(path, partial(next, stream, None))) is not None:
            yield item

    # Writing

    def put(self, path: str, content: Data | Path) -> None:
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        if size <= (_PART_BYTES if isinstance(content, Path) else _ONE_REQUEST_BYTES):
            data = content.read_bytes() if isinstance(content, Path) else _unchanging(content)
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
        """Upload if `current` is what is there, or else raise `RefusedError`."""
        mode: object = "create"
        if current is not None:
            tags = {"e_tag": current.e_tag, "version": current.version}
            mode = {kind: tag for kind, tag in tags.items() if tag is not None}
        data = _unchanging(content)
        self._upload(path, lambda: data, len(data), use_multipart=False, mode=mode)

    def _upload(self, path: str, body: Callable[[], object], size: int, **options: Any) -> None:
        """Upload in requests of `size` bytes, and again after a timeout.

        obstore does not show an upload's progress, so a stall looks like a slow line. A large
        upload therefore gets more time with each try, and starts from what the last one needed.
        """
        in_parts, waited = options["use_multipart"], 0.0
        took = self._seconds_per_byte * size

        def put(seconds: float) -> None:
            # obstore retries only errors, and one part that stalls, before all must start over.
            writer = self._connection(seconds * (1.5 if in_parts else 0.9), timeout=seconds)
            obstore().put(writer, path, body(), attributes={_MARK: _mark_of(path)}, **options)

        while True:
            seconds, began = STALL_SECONDS, time.monotonic()
            while seconds < min(2 * took, size / _SLOWEST_BYTES_PER_SECOND):
                seconds *= 4
            try:
                self._request(path, partial(put, seconds), changes=True)
            except TimeoutError:
                if (waited := waited + (took := seconds)) >= _RETRY_SECONDS:
                    raise
                continue
            if size > STALL_SECONDS * _SLOWEST_BYTES_PER_SECOND and not in_parts:
                self._seconds_per_byte = (time.monotonic() - began) / size
            return

    def delete(self, path: str) -> None:
        """It is not sent again after a timeout: the first could still land, on a later write."""
        self._delete(path, lambda: self._connection(0.9 * STALL_SECONDS, timeout=STALL_SECONDS))

    def delete_if(self, current: Entry) -> None:
        """Delete if `current` is there. obstore cannot, so a new connection carries the header."""
        headers = self._service.only_if(current.e_tag, current.version)
        self._delete(current.path, partial(self._connect, _RETRY_SECONDS, default_headers=headers))

    def _delete(self, path: str, connection: Callable[[], Any]) -> None:
        with suppress(FileNotFoundError):
            self._request(path, lambda: obstore().delete(connection(), path), changes=True)

    # Requests

    def _connection(self, retry_seconds: float, **timeouts: float) -> Any:
        """obstore's timeouts belong to a connection, so there is one for each set of them."""
        if (key := (retry_seconds, *timeouts.values())) not in (made := self._connections()):
            durations = {name: timedelta(seconds=each) for name, each in timeouts.items()}
            made.setdefault(key, self._connect(retry_seconds, **durations))
        return made[key]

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
        """Turn an error into an `OSError`. obstore gives the status and the code only as text."""
        service, text = self._service, str(error)
        where = f"{service.location}/{path}"
        summary = " ".join(text.partition("Debug source:")[0].split())
        status, code, message = (
            match[1] if (match := re.search(pattern, summary)) else ""
            for pattern in (r"status code: (\d+)", "<Code>(.*?)<", "<Message>(.*?)<")
        )
        said = f"{code}: {message}" if code else summary
        if code == "NoSuchBucket":
            return NoBucketError(errno.ENXIO, f"There is no bucket {service.bucket!r}", where)
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError(errno.ENOENT, "No such object", where)
        if re.search("/latest/api/token|/computeMetadata/", summary):
            advice = "neither the environment nor the instance gives any, and a profile needs boto3"
            return no_credentials(service.location, advice)
        if "External AWS credential provider" in summary:
            return no_credentials(service.location, summary.partition("provider: ")[2] or summary)
        if status in ("401", "403") or code in ("ExpiredToken", "InvalidToken"):
            said = said if code else f"status {status}"
            return PermissionError(errno.EACCES, f"The credentials were refused ({said})", where)
        if status == "416":
            return OSError(errno.ERANGE, "The object is shorter than that", where)
        if "kind: Timeout" in text or code == "RequestTimeout":
            return TimeoutError(errno.ETIMEDOUT, f"The service does not answer ({said})", where)
        if "kind: Connect" in text:
            return ConnectionError(errno.EHOSTUNREACH, f"Cannot reach the service ({said})", where)
        # Not EIO: that would be taken for damage.
        return OSError(errno.EPROTO, f"The service failed ({said})", where)
