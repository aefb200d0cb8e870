"""`/query` for tensors and files, and `/blobs/{digest}` with `ETag` and `Range`. All blocking."""

import itertools
import re
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from casstore import Store, TensorSpec
from casstore._core import (
    Branch,
    Node,
    Path,
    Repository,
    Selection,
    Snapshot,
    Tensor,
    check_spec,
    parse_digest,
    tensors_in,
)
from casstore.errors import NotFoundError
from casstore.server import _protocol as protocol
from casstore.server import _tree
from casstore.server._protocol import META, BadIndexError, BadRequestError, key_of, quoted
from casstore.server._requests import Parameters
from casstore.server._responses import Download

_MAX_META_BYTES = 4096
_RANGE = re.compile(r"bytes=([0-9]{0,30})-([0-9]{0,30})", re.IGNORECASE)
_PIECE_BYTES = 4 << 20


def _path_in(root: Node, key: str | None) -> Path:
    """The path that a key names. Plain text also stands for an integer key."""
    if key is None:
        return ()
    if isinstance(root, Branch) and key not in root.children and not key.startswith("["):
        return (next((each for each in root.children if str(each) == key), key),)
    return protocol.parse_key(key)


def _slice_of(shape: tuple[int, ...], parameters: Parameters) -> Selection:
    if "range" in parameters and "index" in parameters:
        raise BadRequestError("give range or index, not both")
    index: Any = protocol.parse_range(parameters.get("range", ""), shape)
    index = index or protocol.parse_index(parameters.get("index", ""))
    try:
        return Selection(shape, index)
    except IndexError as error:
        raise BadIndexError(str(error)) from None
    except ValueError as error:
        raise BadRequestError(str(error)) from None


class Queries:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._repository = Repository.of(store)
        # An equal manifest from an earlier request has its tree parsed already.
        self._parsed = lru_cache(16)(lambda manifest: manifest)

    def answer(
        self, request: Request, parameters: Parameters, *, as_tensor: bool, has_slot: bool
    ) -> Download:
        name, described = parameters.name(), None
        headers = {"cache-control": "no-store"}
        if appends := request.headers.get(protocol.DIGEST) == protocol.APPENDED:
            headers[protocol.DIGEST] = protocol.APPENDED
        if not as_tensor:
            if not self._store.exists(name):
                if name.endswith(META):
                    described = _tree.tensor_spec(self._store, name.removesuffix(META))
                name = name if described else _tree.with_extension(self._store, name)
            _, dot, extension = name.rpartition("/")[2].partition(".")
            headers["dtype"] = quote(extension, errors="surrogatepass") if dot else "text"

        def download(snapshot: Snapshot) -> Download:
            leaf = _tree.format_meta(described) if described else self._leaf(snapshot, parameters)
            tensor, content = (_as_file(leaf), leaf) if isinstance(leaf, bytes) else (leaf, None)
            if as_tensor and not tensor.is_array:
                tensor = self._described(name, tensor, parameters)
            wanted = _slice_of(tensor.spec.shape, parameters)
            check_spec(spec := TensorSpec(tensor.spec.dtype, wanted.shape))
            own = {} if described else {protocol.VERSION: snapshot.version}
            if tensor.is_array:
                own[protocol.DTYPE], own[protocol.DIMS] = protocol.format_spec(spec)
                own[protocol.TRAITS] = protocol.format_traits(tensor.kind, tensor.traits)
            reads, head_only = snapshot.stream(tensor, wanted, content), request.method == "HEAD"
            return Download(
                reads,
                spec.nbytes,
                headers | own,
                head_only=head_only,
                append_digest=appends,
                has_slot=has_slot,
            )

        # The small tensors, which may be megabytes, are read only if one of them is asked for.
        stored_as = name.removesuffix(META) if described else name
        return self._repository.read(stored_as, download, inline=False)

    def _leaf(self, snapshot: Snapshot, parameters: Parameters) -> Tensor | bytes:
        snapshot.require_version(parameters.get("if_version"))
        snapshot.manifest = self._parsed(snapshot.manifest)
        node = snapshot.node(path := _path_in(snapshot.node(), parameters.get("key")))
        if isinstance(node, Tensor | bytes):
            return node
        place = f"{key_of(path)!r} in " if path else ""
        arrays = (at for at, tensor in tensors_in(node, path) if tensor.is_array)
        hint = next((f": give a key, such as {key_of(at)!r}" for at in arrays), "")
        raise BadRequestError(f"{place}{quoted(snapshot.name)} is not a tensor or a file{hint}")

    def _described(self, name: str, file: Tensor, parameters: Parameters) -> Tensor:
        """The tensor that was uploaded as MLFS keeps one: a raw file, and its `.meta`."""
        meta = None
        if "key" not in parameters and self._store.exists(name + META):
            size = self._store.info(name + META).nbytes
            meta = self._store.load(name + META) if size <= _MAX_META_BYTES else None
        if not isinstance(meta, bytes):
            raise NotFoundError(
                f"{quoted(name)} holds plain bytes, with no {META} to describe them"
            )
        spec, size = _tree.parse_meta(name, meta), file.spec.nbytes
        if spec.nbytes != size:
            raise BadRequestError(f"{quoted(name)} has {size:,} bytes, but its {META} says {spec}")
        return replace(file, kind="numpy", spec=spec)


def _as_file(data: bytes) -> Tensor:
    return Tensor("bytes", TensorSpec("uint8", (len(data),)), inline_at=0)


def answer_blob(store: Store, request: Request, *, has_slot: bool) -> Response:
    try:
        digest = parse_digest(request.path_params["digest"])
    except ValueError as error:
        raise BadRequestError(str(error)) from None
    with (repository := Repository.of(store)).open_blob(digest, whole=False) as content:
        size = content.size
    etag = f'"{digest}"'
    headers = {"etag": etag, "accept-ranges": "bytes"}
    if not _matches(request.headers.get("if-match", "*"), etag):
        raise HTTPException(412, "If-Match names another blob", headers)
    if _matches(request.headers.get("if-none-match", "").replace("W/", ""), etag):
        return Response(status_code=304, headers=headers)
    head_only, wanted = request.method == "HEAD", None
    if not head_only and request.headers.get("if-range", etag) == etag:
        wanted = _parse_range(request.headers.get("range", ""), size)
    if wanted is None:
        pieces = store.stream(digest)  # the last comes only if the whole blob was right
        in_turn = itertools.repeat(lambda: np.frombuffer(next(pieces, b""), np.uint8))
        return Download(
            in_turn, size, headers, head_only=head_only, in_turn=True, has_slot=has_slot
        )
    read, stop = partial(repository.blobs.read_range, digest, size), wanted.stop
    headers["content-range"] = f"bytes {wanted.start}-{stop - 1}/{size}"
    reads = (partial(read, at, min(at + _PIECE_BYTES, stop)) for at in wanted[::_PIECE_BYTES])
    return Download(reads, len(wanted), headers, 206, has_slot=has_slot)


def _matches(header: str, etag: str) -> bool:
    return any(tag.strip() in (etag, "*") for tag in header.split(","))


def _parse_range(header: str, size: int) -> range | None:
    """Parse one well-formed range. Anything else is None, for which HTTP sends the whole."""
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
