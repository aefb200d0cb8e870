"""What the clients send, and what they make of the answers. Each client adds only its I/O."""

import json
import random
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

import httpx
import numpy as np
from blake3 import blake3

from casstore._engine.flatten import flatten
from casstore._engine.requests import Request, check_version_argument, path_of
from casstore._format.names import check_name, check_prefix
from casstore._format.tree import BYTES, Key, Tensor
from casstore._runtime.memory import Memory
from casstore._runtime.task import checkpoint
from casstore.errors import MismatchError, UnsupportedValueError
from casstore.server import _protocol as protocol
from casstore.server._landing import GarbledError, Landing

_PIECE_BYTES = 1 << 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_PASSING_STATUSES = (408, 429, 502, 503, 504)


class _UnavailableError(ConnectionError):
    pass


FAILURES = (httpx.RequestError, GarbledError, MismatchError, _UnavailableError)
"""What another try may cure."""


class Call:
    def __init__(self, method: str, route: str, **parameters: str | None) -> None:
        given = {name: value for name, value in parameters.items() if value is not None}
        self.method = method
        self.url = f"{route}?{urlencode(given, errors='surrogatepass')}"
        self.headers: dict[str, str] = {}

    def check(self, response: httpx.Response) -> None:
        """Raise what the server raised. The response has been read."""
        if (status := response.status_code) == 200:
            return
        message = response.text.strip()
        if kind := protocol.ERRORS.get(response.headers.get(protocol.ERROR, "")):
            raise kind(message)
        kind = _UnavailableError if status in _PASSING_STATUSES else OSError
        raise kind(f"the server answered {status}: {protocol.quoted(message)}")

    def pause_after(self, failure: Exception, tries: int, retries: int, url: object) -> float:
        """The seconds until the next try, if there is to be one."""
        # A write that may have landed is not repeated: it could undo someone's later write.
        harmless = self.method == "GET" or isinstance(failure, (*_NEVER_SENT, MismatchError))
        if harmless and tries <= retries:
            pause = min(_FIRST_PAUSE * 2.0 ** min(tries - 1, 16), _LONGEST_PAUSE)
            return pause * random.SystemRandom().uniform(0.5, 1)  # ranks may share a seed
        if isinstance(failure, GarbledError | MismatchError):
            raise failure
        kind = TimeoutError if isinstance(failure, httpx.TimeoutException) else ConnectionError
        outcome = f"failed {tries} time(s)" if harmless else "may or may not have taken effect"
        cause = str(failure) or type(failure).__name__
        raise kind(f"{self.method} to {url} {outcome}: {cause}") from failure


def names(prefix: str) -> Call:
    return Call("GET", "names", prefix=check_prefix(prefix))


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
        flattened = flatten(tensor, None)
        if not isinstance(flattened.value, Tensor) or flattened.value.kind == BYTES:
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
        """The server stores nothing else, so an array that changes meanwhile is not torn."""
        hasher = blake3()
        for piece in self._pieces():
            hasher.update(piece.data)
        self.headers[protocol.DIGEST] = hasher.hexdigest()

    def body(self) -> Iterator[bytes]:
        return (piece.tobytes() for piece in self._pieces())

    def _pieces(self) -> Iterator[Memory]:
        size = self._source.spec.nbytes
        buffer = np.empty(min(size, _PIECE_BYTES), np.uint8)
        for start in range(0, size, _PIECE_BYTES):
            checkpoint()
            self._source.read_into(piece := buffer[: size - start], start)
            yield piece


class Query(Call):
    """Make it on the caller's thread, whose GPU and stream it records."""

    def __init__(
        self,
        name: str,
        index: Any,
        key: Key,
        device: Any,
        framework: str | None,
        if_version: str | None,
    ) -> None:
        self._request = Request(device, framework)
        super().__init__(
            "GET",
            "query",
            name=check_name(name),
            key=json.dumps(path_of(key)) if key != () else None,
            index=protocol.format_index(index),
            if_version=check_version_argument(if_version),
        )
        self.headers = {"content-type": protocol.TENSOR, protocol.DIGEST: protocol.APPENDED}

    def landing(self, headers: httpx.Headers) -> Landing:
        if headers.get(protocol.DIGEST) != protocol.APPENDED:
            raise OSError("the answer has no digest, so it is not from a casstore server")
        try:
            spec = protocol.parse_spec(headers[protocol.DTYPE], headers[protocol.DIMS])
            kind, traits = protocol.parse_traits(headers[protocol.TRAITS])
        except (KeyError, ValueError) as error:
            raise GarbledError(f"the answer's headers describe no tensor: {error}") from None
        placement = self._request.placement(kind)
        return Landing(placement.adapter.allocate(spec, traits, placement))
