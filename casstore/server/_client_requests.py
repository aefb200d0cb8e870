"""The requests of both clients, with their retry policy and response parsing. No network I/O."""

import json
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

import httpx
import numpy as np
from blake3 import blake3

from casstore import Info, TensorSpec
from casstore._core import Backoff, Flattened, Memory, Request, Tensor, Traits, check_name
from casstore.errors import CorruptError, MismatchError, UnsupportedValueError
from casstore.server import _protocol as protocol
from casstore.server._buffers import BufferFiller
from casstore.store import Key

R = TypeVar("R")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_TEMPORARY_STATUSES = (408, 429, 502, 503, 504)
_BUSY_RESPONSES_PER_RETRY = 20  # a queue of many ranks can take minutes without any failure
_BUFFER_BYTES = 8 << 20


class DamagedResponseError(CorruptError):
    """The response that arrived differs from the response that the server sent."""


class _UnavailableError(ConnectionError):
    """The server or a proxy returned a status that is usually temporary."""


class _BusyError(_UnavailableError):
    """The server itself, not a proxy, refused the request before acting on it."""


RETRYABLE_ERRORS = (httpx.RequestError, DamagedResponseError, MismatchError, _UnavailableError)


class ClientRequest(Generic[R]):
    """One request, across all of its attempts. `parse` turns a 200 response into the result."""

    def __init__(
        self,
        method: str,
        route: str,
        parse: Callable[[httpx.Response], R],
        **parameters: str | None,
    ) -> None:
        given = {name: value for name, value in parameters.items() if value is not None}
        self.method = method
        self.url = f"{route}?{urlencode(given, errors='surrogatepass')}"
        self.headers: dict[str, str] = {}
        self._parse = parse
        self._backoff = Backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
        self._failures = self._busy_responses = 0

    def result(self, response: httpx.Response) -> R:
        """Parse a response whose body has been read, or raise the error that the server sent."""
        if (status := response.status_code) == 200:
            return self._parse(response)
        message = response.text.strip()
        if kind := protocol.ERRORS.get(response.headers.get(protocol.ERROR, "")):
            raise kind(message)
        kind = _UnavailableError if status in _TEMPORARY_STATUSES else OSError
        kind = _BusyError if status == 503 and protocol.BUSY in response.headers else kind
        raise kind(f"the server returned status {status}: {protocol.quoted(message)}")

    def retry_delay(self, failure: Exception, retries: int, url: str) -> float:
        """Return the seconds to wait before the next attempt, or raise if none is allowed."""
        if isinstance(failure, _BusyError):
            self._busy_responses += 1
            if self._busy_responses <= retries * _BUSY_RESPONSES_PER_RETRY:
                return protocol.RETRY_AFTER_SECONDS + self._backoff.next_pause()
            raise ConnectionError(f"{self.method} to {url} was refused: {failure}") from None
        # Repeating a write that may have committed could undo another client's later write.
        repeatable = self.method == "GET" or isinstance(failure, (*_NEVER_SENT, MismatchError))
        self._failures += 1
        if repeatable and self._failures <= retries:
            return self._backoff.next_pause()
        if isinstance(failure, DamagedResponseError | MismatchError):
            raise failure
        kind = TimeoutError if isinstance(failure, httpx.TimeoutException) else ConnectionError
        outcome = (
            f"failed {self._failures} time(s)" if repeatable else "may or may not have taken effect"
        )
        cause = str(failure) or type(failure).__name__
        raise kind(f"{self.method} to {url} {outcome}: {cause}") from failure


def names(prefix: str) -> ClientRequest[list[str]]:
    prefix = "" if prefix == "" else check_name(prefix)
    return ClientRequest("GET", "names", httpx.Response.json, prefix=prefix)


def info(name: str) -> ClientRequest[Info]:
    name = check_name(name)
    return ClientRequest("GET", "info", lambda reply: protocol.parse_info(reply.json()), name=name)


def delete(name: str, recursive: bool) -> ClientRequest[None]:
    name, flag = check_name(name), _flag("recursive", recursive)
    return ClientRequest("DELETE", "delete", lambda _: None, name=name, recursive=flag)


def _version(response: httpx.Response) -> str:
    return response.headers[protocol.VERSION]


def _flag(option: str, flag: bool) -> str:
    if not isinstance(flag, bool):  # the string "no" is truthy, and must not delete data
        raise TypeError(f"{option} must be True or False, not {flag!r}")
    return str(flag).lower()


class Upload(ClientRequest[str]):
    def __init__(self, name: str, tensor: Any, overwrite: bool) -> None:
        flattened = Flattened.of(tensor)
        if not isinstance(flattened.value, Tensor) or not flattened.value.is_array:
            raise UnsupportedValueError(f"upload takes one array, not a {type(tensor).__name__}")
        self._source = source = flattened.sources[flattened.value]
        dtype, dims = protocol.format_spec(source.spec)
        super().__init__("POST", "upload", _version, name=check_name(name), dtype=dtype, dims=dims)
        self.headers = {
            "content-type": protocol.TENSOR,
            "content-length": str(source.spec.nbytes),
            protocol.TRAITS: protocol.format_traits(source.kind, source.traits),
            protocol.REPLACE: _flag("overwrite", overwrite),
        }

    def compute_digest(self) -> None:
        """Hash the array, so that the server refuses the upload if the array changes meanwhile."""
        hasher = blake3()
        for piece in self._source.pieces():
            hasher.update(piece.data)
        self.headers[protocol.DIGEST] = hasher.hexdigest()

    def body(self) -> Iterator[bytes]:
        return (piece.tobytes() for piece in self._source.pieces())


class Receiver:
    """Fills an array, on the host or a GPU, from a response body that ends with its digest."""

    def __init__(self, request: Request, kind: str, spec: TensorSpec, traits: Traits) -> None:
        self._target = request.allocate(kind, spec, traits)
        memory = self._target.memory
        self._host = memory if isinstance(memory, np.ndarray) else None
        self._digest = np.empty(protocol.DIGEST_BYTES, np.uint8)
        self._filler = BufferFiller(_body_buffers(self._host, spec.nbytes, self._digest))
        self._remaining = spec.nbytes + protocol.DIGEST_BYTES
        self._hasher = blake3()
        self._delivered = 0

    @property
    def is_small(self) -> bool:
        """Whether calling `deliver` directly is faster than handing the call to a thread."""
        return self._host is not None and self._host.size <= 1 << 20

    def gather(self, piece: bytes) -> Iterator[Memory]:
        """Yield the buffers that `piece` fills. Pass each to `deliver` before taking the next."""
        self._remaining -= len(piece)
        if self._remaining < 0:
            raise DamagedResponseError(
                "the response is longer than the tensor that its headers describe"
            )
        return (buffer for buffer in self._filler.add(piece) if buffer is not self._digest)

    def deliver(self, buffer: Memory) -> None:
        self._hasher.update(buffer.data)
        start, self._delivered = self._delivered, self._delivered + buffer.size
        if self._host is None:
            self._target.upload(start, buffer)

    def finish(self) -> Any:
        if self._remaining:
            raise DamagedResponseError(
                "the response is shorter than the tensor that its headers describe"
            )
        if self._hasher.digest() != self._digest.tobytes():
            raise DamagedResponseError("the tensor that arrived does not match its digest")
        return self._target.finish()


def _body_buffers(host: Memory | None, size: int, digest: Memory) -> Iterator[Memory]:
    """Yield the buffers for a body: parts of `host`, or one reused buffer if bound for a GPU."""
    staged = np.empty(min(size, _BUFFER_BYTES) if host is None else 0, np.uint8)
    for start in range(0, size, _BUFFER_BYTES):
        yield staged[: size - start] if host is None else host[start : start + _BUFFER_BYTES]
    yield digest


class Query(ClientRequest[Any]):
    """A tensor download. Create it on the caller's thread: it records the current GPU stream."""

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
            lambda _: None,  # a successful response is streamed to `receiver` instead
            name=check_name(name),
            key=json.dumps(*self._request.keys or ()) if key != () else None,
            index=protocol.format_index(index),
            if_version=if_version,
        )
        self.headers = {"content-type": protocol.TENSOR, protocol.DIGEST: protocol.APPENDED}

    def receiver(self, headers: httpx.Headers) -> Receiver:
        if headers.get(protocol.DIGEST) != protocol.APPENDED:
            raise OSError("the response has no digest, so it is not from a casstore server")
        try:
            spec = protocol.parse_spec(headers[protocol.DTYPE], headers[protocol.DIMS])
            kind, traits = protocol.parse_traits(headers[protocol.TRAITS])
        except (KeyError, ValueError) as error:
            raise DamagedResponseError(
                f"the response has invalid tensor headers: {error}"
            ) from None
        return Receiver(self._request, kind, spec, traits)
