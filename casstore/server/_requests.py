"""A request's parameters and body, checked."""

from collections.abc import AsyncGenerator
from urllib.parse import parse_qsl

import anyio
import numpy as np
from blake3 import blake3
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from casstore import TensorSpec
from casstore._core import Memory, Transaction, check_name, parse_digest
from casstore.errors import MismatchError
from casstore.server._batches import Batches
from casstore.server._errors import BodyTooLargeError
from casstore.server._protocol import DIGEST, BadRequestError, parse_integer, quoted
from casstore.server._transfers import SMALL_BYTES, Slot

IDLE_SECONDS = 60.0


def content_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def parse_flag(text: str, what: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise BadRequestError(f"{what} is true or false, not {quoted(text)}")
    return text.lower() == "true"


def name_of(path: str) -> str:
    """The name that a path stands for. `..` is a segment like any other."""
    return "/".join(segment for segment in path.split("/") if segment not in ("", "."))


class Parameters(dict[str, str]):
    """A request's parameters. An unknown or repeated one is refused, lest it give wrong data."""

    def __init__(self, request: Request, *allowed: str) -> None:
        try:
            query = request.scope["query_string"].decode()
            pairs = parse_qsl(query, keep_blank_values=True, errors="surrogatepass")
        except UnicodeError:
            raise BadRequestError("the query string is not UTF-8") from None
        for parameter, value in pairs:
            if parameter not in allowed:
                raise BadRequestError(
                    f"{quoted(parameter)} is not a parameter of this route and Content-Type, "
                    f"which take {', '.join(allowed)}"
                )
            if parameter in self:
                raise BadRequestError(f"{parameter} is given twice")
            self[parameter] = value

    def __missing__(self, parameter: str) -> str:
        raise BadRequestError(f"the parameter {parameter} is missing")

    def name(self, *, or_root: bool = False) -> str:
        """The name to act on: `path` as MLFS reads it, or `name` to the letter."""
        if "name" in self and "path" in self:
            raise BadRequestError("give path or name, not both")
        if name := self["name"] if "name" in self else name_of(self["path"]):
            return check_name(name)
        if not or_root:
            raise BadRequestError("the path is empty, or is the root")
        return name


class Body:
    """A request's body. What its headers alone rule out is refused before a byte is read."""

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
        self._declared = None if length is None else parse_integer(length, "Content-Length")
        self._check_limit(max(self._declared or 0, spec.nbytes if spec else 0))
        if self._declared is not None:
            self._check_size(self._declared, ended=True)

    async def chunks(self) -> AsyncGenerator[Memory, None]:
        """Yield full chunks, and then, only if the body was valid, a shorter or empty one."""
        if self._declared is None or self._declared > SMALL_BYTES:
            await Slot.of(self._request).take()
        chunk_bytes = Transaction.CHUNK_BYTES
        room = chunk_bytes if self._declared is None else min(chunk_bytes, self._declared + 1)
        batches, more = Batches(np.empty(room, np.uint8) for _ in iter(int, 1)), True
        while more:
            piece, more = await self._receive()
            self.size += len(piece)
            self._check_size(self.size, ended=not more)
            if self._digest is not None:
                self._hasher.update(piece)  # small, and still in the CPU's cache
            for chunk in batches.add(piece):
                yield chunk
        if self._digest is not None and (found := self._hasher.hexdigest()) != self._digest:
            raise MismatchError(f"the body has the digest {found}, not {self._digest}")
        yield batches.rest()

    async def _receive(self) -> tuple[bytes, bool]:
        with anyio.move_on_after(IDLE_SECONDS):
            message = await self._request.receive()
            if message["type"] != "http.request":
                raise ClientDisconnect("the upload was abandoned")
            return message.get("body", b""), message.get("more_body", False)
        problem = f"no byte of the body came for {IDLE_SECONDS:g} s"
        raise HTTPException(408, problem, {"connection": "close"})

    def _check_limit(self, size: int) -> None:
        if size > self._max_bytes:
            raise BodyTooLargeError(
                f"the body is over this server's limit of {self._max_bytes:,} bytes"
            )

    def _check_size(self, size: int, *, ended: bool) -> None:
        self._check_limit(size)
        if (due := self._spec.nbytes if self._spec else self._declared) is None:
            return
        if size > due or (ended and size < due):
            raise BadRequestError(
                f"the body is too {'long' if size > due else 'short'}: it has "
                f"{'' if ended else 'at least '}{size:,} bytes, and "
                f"{self._spec or 'its Content-Length'} needs {due:,}"
            )
