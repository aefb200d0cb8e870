"""Parses and validates the parameters and body of an incoming request."""

import itertools
from collections.abc import AsyncGenerator
from urllib.parse import parse_qsl

import anyio
import numpy as np
from blake3 import blake3
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from casstore import TensorSpec
from casstore._core import Memory, Transaction, check_name, parse_digest
from casstore.errors import LimitError, MismatchError
from casstore.server._buffers import BufferFiller
from casstore.server._errors import http_error
from casstore.server._protocol import DIGEST, BadRequestError, parse_integer, quoted
from casstore.server._slots import SMALL_BYTES, Slot

IDLE_SECONDS = 60.0
MAX_HEAD_BYTES = 64 << 10
LONG_HEAD = f"the request's URL and headers exceed the limit of {MAX_HEAD_BYTES:,} bytes"
_MAX_UNUSED_BODY_BYTES = 64 << 10


def check_limits(request: Request) -> None:
    """Refuse a long head, and a large body on a route that takes none."""
    scope = request.scope
    size = len(scope["path"]) + len(scope["query_string"])
    if size + sum(len(name) + len(value) + 4 for name, value in scope["headers"]) > MAX_HEAD_BYTES:
        raise http_error(431, LimitError, LONG_HEAD)
    length = request.headers.get("content-length", "0")
    if (
        request.method != "POST"
        and parse_integer(length, "Content-Length") > _MAX_UNUSED_BODY_BYTES
    ):
        problem = f"this route takes no body, and ignores at most {_MAX_UNUSED_BODY_BYTES:,} bytes"
        raise http_error(413, LimitError, problem)


def content_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def parse_flag(text: str, what: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise BadRequestError(f"{what} must be true or false, not {quoted(text)}")
    return text.lower() == "true"


def path_to_name(path: str) -> str:
    """Convert an MLFS path to a name by dropping empty and `.` segments. `..` is not special."""
    return "/".join(segment for segment in path.split("/") if segment not in ("", "."))


class Parameters(dict[str, str]):
    """Query parameters. Unknown and repeated ones raise, so a typo cannot return wrong data."""

    def __init__(self, request: Request, *allowed: str) -> None:
        try:
            query = request.scope["query_string"].decode()
            pairs = parse_qsl(query, keep_blank_values=True, errors="surrogatepass")
        except UnicodeError:
            raise BadRequestError("the query string is not UTF-8") from None
        for parameter, value in pairs:
            if parameter not in allowed:
                raise BadRequestError(
                    f"{quoted(parameter)} is not a parameter for this route and Content-Type: "
                    f"the parameters are {', '.join(allowed)}"
                )
            if parameter in self:
                raise BadRequestError(f"the parameter {parameter} is given twice")
            self[parameter] = value

    def __missing__(self, parameter: str) -> str:
        raise BadRequestError(f"the parameter {parameter} is missing")

    def name(self, *, allow_root: bool = False) -> str:
        """Return the `name` parameter unchanged, or the `path` parameter converted to a name."""
        if "name" in self and "path" in self:
            raise BadRequestError("give path or name, not both")
        if name := self["name"] if "name" in self else path_to_name(self["path"]):
            return check_name(name)
        if not allow_root:
            raise BadRequestError("the path is empty, or is the root")
        return name


class Body:
    """A request's body. The constructor validates the headers before any of the body is read."""

    def __init__(self, request: Request, max_bytes: int, spec: TensorSpec | None = None) -> None:
        self._request = request
        self._max_bytes = max_bytes
        self._spec = spec
        self._hasher = blake3()
        self.size = 0
        if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
            raise HTTPException(415, f"Content-Encoding {quoted(encoding)} is not supported")
        self._digest = request.headers.get(DIGEST)
        try:
            self._digest = None if self._digest is None else parse_digest(self._digest)
        except ValueError as error:
            raise BadRequestError(f"{DIGEST}: {error}") from None
        length = request.headers.get("content-length")
        self._content_length = None if length is None else parse_integer(length, "Content-Length")
        self._check_limit(max(self._content_length or 0, spec.nbytes if spec else 0))
        if self._content_length is not None:
            self._check_size(self._content_length, ended=True)

    async def chunks(self) -> AsyncGenerator[Memory, None]:
        """Yield the full chunks, validate the body, and then yield a last short or empty chunk."""
        if self._content_length is None or self._content_length > SMALL_BYTES:
            await Slot.of(self._request).take()
        chunk_bytes = Transaction.CHUNK_BYTES
        buffer_bytes = (
            chunk_bytes
            if self._content_length is None
            else min(chunk_bytes, self._content_length + 1)
        )
        filler = BufferFiller(np.empty(buffer_bytes, np.uint8) for _ in itertools.count())
        more = True
        while more:
            piece, more = await self._receive()
            self.size += len(piece)
            self._check_size(self.size, ended=not more)
            if self._digest is not None:
                self._hasher.update(piece)  # the piece is small and still in the CPU's cache
            for chunk in filler.add(piece):
                yield chunk
        if self._digest is not None and (actual := self._hasher.hexdigest()) != self._digest:
            raise MismatchError(f"the body has the digest {actual}, but {DIGEST} is {self._digest}")
        yield filler.remainder()

    async def _receive(self) -> tuple[bytes, bool]:
        with anyio.move_on_after(IDLE_SECONDS):
            message = await self._request.receive()
            if message["type"] != "http.request":
                raise ClientDisconnect("the client disconnected during the upload")
            return message.get("body", b""), message.get("more_body", False)
        problem = f"the upload timed out: no data arrived for {IDLE_SECONDS:g} seconds"
        raise HTTPException(408, problem, {"connection": "close"})

    def _check_limit(self, size: int) -> None:
        if size > self._max_bytes:
            problem = f"the body exceeds this server's limit of {self._max_bytes:,} bytes"
            raise http_error(413, LimitError, problem)

    def _check_size(self, size: int, *, ended: bool) -> None:
        self._check_limit(size)
        if (expected := self._spec.nbytes if self._spec else self._content_length) is None:
            return
        if size > expected or (ended and size < expected):
            raise BadRequestError(
                f"the body is too {'long' if size > expected else 'short'}: it has "
                f"{'' if ended else 'at least '}{size:,} bytes, and "
                f"{self._spec or 'its Content-Length'} needs {expected:,}"
            )
