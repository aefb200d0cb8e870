"""What the clients send, and what they make of the answers. Each client adds only its I/O."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

import httpx
import numpy as np
from blake3 import blake3

from casstore import TensorSpec
from casstore._core import Backoff, Flattened, Memory, Request, Tensor, check_name
from casstore.errors import CorruptError, MismatchError, UnsupportedValueError
from casstore.server import _protocol as protocol
from casstore.server._batches import Batches
from casstore.store import Key

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_PASSING_STATUSES = (408, 429, 502, 503, 504)
_BUSY_PER_TRY = 20  # a line of many ranks takes minutes, and is no failure
_WINDOW_BYTES = 8 << 20


class GarbledError(CorruptError):
    """What arrived is not what the server sent."""


class _UnavailableError(ConnectionError):
    pass


class _BusyError(_UnavailableError):
    """The server itself, and no proxy, says that it has done nothing."""


FAILURES = (httpx.RequestError, GarbledError, MismatchError, _UnavailableError)
"""The failures that a retry may cure."""


class Call:
    def __init__(self, method: str, route: str, **parameters: str | None) -> None:
        given = {name: value for name, value in parameters.items() if value is not None}
        self.method = method
        self.url = f"{route}?{urlencode(given, errors='surrogatepass')}"
        self.headers: dict[str, str] = {}
        self._backoff, self._tries = Backoff(_FIRST_PAUSE, _LONGEST_PAUSE), 0
        self._busy_answers = 0

    def check(self, response: httpx.Response) -> None:
        """Raise what the server raised. The response has been read."""
        if (status := response.status_code) == 200:
            return
        message = response.text.strip()
        if kind := protocol.ERRORS.get(response.headers.get(protocol.ERROR, "")):
            raise kind(message)
        kind = _UnavailableError if status in _PASSING_STATUSES else OSError
        kind = _BusyError if status == 503 and protocol.BUSY in response.headers else kind
        raise kind(f"the server answered {status}: {protocol.quoted(message)}")

    def pause_after(self, failure: Exception, retries: int, url: object) -> float:
        """The seconds until the next try, if there is to be one."""
        if isinstance(failure, _BusyError):
            self._busy_answers += 1
            if self._busy_answers <= retries * _BUSY_PER_TRY:
                return protocol.RETRY_AFTER_SECONDS + self._backoff.next_pause()
            raise ConnectionError(f"{self.method} to {url} was not let in: {failure}") from None
        # A write that may have landed is not repeated: it could undo someone's later write.
        harmless = self.method == "GET" or isinstance(failure, (*_NEVER_SENT, MismatchError))
        self._tries += 1
        if harmless and self._tries <= retries:
            return self._backoff.next_pause()
        if isinstance(failure, GarbledError | MismatchError):
            raise failure
        kind = TimeoutError if isinstance(failure, httpx.TimeoutException) else ConnectionError
        outcome = (
            f"failed {self._tries} time(s)" if harmless else "may or may not have taken effect"
        )
        cause = str(failure) or type(failure).__name__
        raise kind(f"{self.method} to {url} {outcome}: {cause}") from failure


def names(prefix: str) -> Call:
    return Call("GET", "names", prefix="" if prefix == "" else check_name(prefix))


def info(name: str) -> Call:
    return Call("GET", "info", name=check_name(name))


def delete(name: str, recursive: bool) -> Call:
    return Call("DELETE", "delete", name=check_name(name), recursive=_flag("recursive", recursive))


def _flag(option: str, flag: bool) -> str:
    if not isinstance(flag, bool):  # "no" must not delete or replace anything
        raise TypeError(f"{option} must be True or False, not {flag!r}")
    return str(flag).lower()


class Upload(Call):
    def __init__(self, name: str, tensor: Any, overwrite: bool) -> None:
        flattened = Flattened.of(tensor)
        if not isinstance(flattened.value, Tensor) or not flattened.value.is_array:
            raise UnsupportedValueError(f"upload takes one array, not a {type(tensor).__name__}")
        self._source = source = flattened.sources[flattened.value]
        dtype, dims = protocol.format_spec(source.spec)
        super().__init__("POST", "upload", name=check_name(name), dtype=dtype, dims=dims)
        self.headers = {
            "content-type": protocol.TENSOR,
            "content-length": str(source.spec.nbytes),
            protocol.TRAITS: protocol.format_traits(source.kind, source.traits),
            protocol.REPLACE: _flag("overwrite", overwrite),
        }

    def take_digest(self) -> None:
        """Hash the array. The server stores nothing else, so one that changes is not torn."""
        hasher = blake3()
        for piece in self._source.pieces():
            hasher.update(piece.data)
        self.headers[protocol.DIGEST] = hasher.hexdigest()

    def body(self) -> Iterator[bytes]:
        return (piece.tobytes() for piece in self._source.pieces())


class Receiver:
    """Fills an array, on the host or a GPU, from a body that ends in its own digest."""

    def __init__(self, request: Request, kind: str, spec: TensorSpec, traits: Any) -> None:
        self._target = request.allocate(kind, spec, traits)
        memory = self._target.memory
        self._host = memory if isinstance(memory, np.ndarray) else None
        self._digest = np.empty(protocol.DIGEST_BYTES, np.uint8)
        self._batches = Batches(_windows(self._host, spec.nbytes, self._digest))
        self._due = spec.nbytes + protocol.DIGEST_BYTES
        self._hasher = blake3()
        self._delivered = 0

    @property
    def is_light(self) -> bool:
        """Whether `deliver` takes less time than a hop to a thread."""
        return self._host is not None and self._host.size <= 1 << 20

    def gather(self, piece: bytes) -> Iterator[Memory]:
        """The batches that this piece completes. Deliver each before taking the next."""
        self._due -= len(piece)
        if self._due < 0:
            raise GarbledError("the answer is longer than its tensor")
        return (batch for batch in self._batches.add(piece) if batch is not self._digest)

    def deliver(self, batch: Memory) -> None:
        self._hasher.update(batch.data)
        start, self._delivered = self._delivered, self._delivered + batch.size
        if self._host is None:
            self._target.upload(start, batch)

    def finish(self) -> Any:
        if self._due:
            raise GarbledError("the answer is shorter than its tensor")
        if self._hasher.digest() != self._digest.tobytes():
            raise GarbledError("the tensor that arrived does not match its digest")
        return self._target.finish()


def _windows(host: Memory | None, size: int, last: Memory) -> Iterator[Memory]:
    """Where the body goes: the array itself, or one buffer on its way to a GPU."""
    staged = np.empty(min(size, _WINDOW_BYTES) if host is None else 0, np.uint8)
    for start in range(0, size, _WINDOW_BYTES):
        yield staged[: size - start] if host is None else host[start : start + _WINDOW_BYTES]
    yield last


class Query(Call):
    """A read of a tensor. Make it on the caller's thread, whose GPU and stream it records."""

    def __init__(
        self,
        name: str,
        index: Any,
        key: Key,
        device: Any,
        framework: str | None,
        if_version: str | None,
    ) -> None:
        self._request = Request(device, framework, [key], if_version=if_version)
        super().__init__(
            "GET",
            "query",
            name=check_name(name),
            key=json.dumps(*self._request.keys or ()) if key != () else None,
            index=protocol.format_index(index),
            if_version=if_version,
        )
        self.headers = {"content-type": protocol.TENSOR, protocol.DIGEST: protocol.APPENDED}

    def receiver(self, headers: httpx.Headers) -> Receiver:
        if headers.get(protocol.DIGEST) != protocol.APPENDED:
            raise OSError("the answer has no digest, so it is not from a casstore server")
        try:
            spec = protocol.parse_spec(headers[protocol.DTYPE], headers[protocol.DIMS])
            kind, traits = protocol.parse_traits(headers[protocol.TRAITS])
        except (KeyError, ValueError) as error:
            raise GarbledError(f"the answer's headers describe no tensor: {error}") from None
        return Receiver(self._request, kind, spec, traits)
