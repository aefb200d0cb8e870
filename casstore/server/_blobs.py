"""`/blobs/{digest}`, with `ETag` and `Range`. All of it blocks."""

import re

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from casstore._engine import blobs
from casstore._engine.parts import Parts
from casstore._engine.ranges import RangeReader
from casstore._format.digests import parse_digest
from casstore._runtime.memory import as_memory
from casstore.server._protocol import BadRequestError
from casstore.server._responses import Download, Pieces

_RANGE = re.compile(r"bytes=([0-9]{0,30})-([0-9]{0,30})", re.IGNORECASE)
_PIECE_BYTES = 4 << 20


def answer(parts: Parts, ranges: RangeReader, request: Request) -> Response:
    try:
        digest = parse_digest(request.path_params["digest"])
    except ValueError as error:
        raise BadRequestError(str(error)) from None
    with blobs.open_blob(parts, digest) as content:
        size = content.size
    etag = f'"{digest}"'
    headers = {"etag": etag, "accept-ranges": "bytes"}
    if not _matches(request.headers.get("if-match", "*"), etag):
        raise HTTPException(412, "If-Match names another blob", headers)
    if _matches(request.headers.get("if-none-match", "").replace("W/", ""), etag):
        return Response(status_code=304, headers=headers)
    if request.method == "HEAD":
        return Download(None, size, headers)
    in_range = request.headers.get("if-range", etag) == etag
    if (
        wanted := _parse_range(request.headers.get("range", ""), size) if in_range else None
    ) is None:
        return Download(_whole(parts, digest), size, headers)
    headers["content-range"] = f"bytes {wanted.start}-{wanted.stop - 1}/{size}"
    pieces = _whole(parts, digest) if len(wanted) == size else _part(parts, ranges, digest, wanted)
    return Download(pieces, len(wanted), headers, 206)


def _matches(header: str, etag: str) -> bool:
    return any(tag.strip() in (etag, "*") for tag in header.split(","))


def _parse_range(header: str, size: int) -> range | None:
    """None for all but one well-formed range. HTTP then asks for the whole."""
    if not (match := _RANGE.fullmatch(header)) or not any(match.groups()):
        return None
    first, last = match.groups()
    if not first:
        wanted = range(max(size - int(last), 0), size)
    elif last and int(last) < int(first):
        return None
    else:
        wanted = range(int(first), min(int(last) + 1, size) if last else size)
    if not wanted:
        problem = f"the range selects nothing of a blob of {size:,} bytes"
        raise HTTPException(416, problem, {"content-range": f"bytes */{size}"})
    return wanted


def _whole(parts: Parts, digest: str) -> Pieces:
    for piece in blobs.stream(parts, digest):
        yield as_memory(piece)


def _part(parts: Parts, ranges: RangeReader, digest: str, wanted: range) -> Pieces:
    with blobs.open_blob(parts, digest) as content:
        for start in wanted[::_PIECE_BYTES]:
            yield ranges.read(content, start, min(start + _PIECE_BYTES, wanted.stop))
