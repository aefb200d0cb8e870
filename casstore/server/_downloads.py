"""Builds the responses of `/query` and `/blobs/{digest}`. These functions block."""

import itertools
import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from casstore import Store, TensorSpec
from casstore._core import (
    Branch,
    FileContent,
    Node,
    Path,
    Repository,
    Selection,
    Snapshot,
    Tensor,
    as_memory,
    check_spec,
    parse_digest,
    parts_of_file,
    path_in_folder,
    tensors_in,
)
from casstore.errors import NotFoundError, UnsupportedValueError
from casstore.server import _file_tree
from casstore.server import _protocol as protocol
from casstore.server._protocol import META, BadIndexError, BadRequestError, key_of, quoted
from casstore.server._requests import Parameters
from casstore.server._responses import Download

_MAX_META_BYTES = 4096
_RANGE = re.compile(r"bytes=([0-9]{0,30})-([0-9]{0,30})", re.IGNORECASE)
_PIECE_BYTES = 4 << 20


def _path_in(root: Node, key: str | None) -> Path:
    """Convert the `key` parameter to a path. `7` means the integer key if there is no key "7"."""
    if key is None:
        return ()
    if isinstance(root, Branch) and key not in root.children and not key.startswith("["):
        return path_in_folder(root, next((at for at in root.children if str(at) == key), key))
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
        self._manifests = self._repository.manifests
        # Returns an equal manifest from an earlier request, whose tree is already parsed.
        self._cached_manifest = lru_cache(16)(lambda manifest: manifest)

    def respond(
        self, request: Request, parameters: Parameters, *, as_tensor: bool, has_slot: bool
    ) -> Response:
        name = parameters.name()
        meta_spec = None  # set if `name` is the generated .meta file of a stored tensor
        headers = {"cache-control": "no-store"}
        if append_digest := request.headers.get(protocol.DIGEST) == protocol.APPENDED:
            headers[protocol.DIGEST] = protocol.APPENDED
        if not as_tensor and "key" not in parameters:
            if not self._store.exists(name):
                if name.endswith(META):
                    meta_spec = _file_tree.tensor_spec(self._store, name.removesuffix(META))
                name = name if meta_spec else self._add_extension(name)
            _, dot, extension = name.rpartition("/")[2].partition(".")
            headers["dtype"] = quote(extension, errors="surrogatepass") if dot else "text"
        head_only = request.method == "HEAD"
        send = partial(
            Download, head_only=head_only, append_digest=append_digest, has_slot=has_slot
        )

        def download(snapshot: Snapshot) -> Response:
            if meta_spec:
                text = _file_tree.format_meta(meta_spec)
                return send([partial(as_memory, text)], len(text), headers)
            parts = self._parts(snapshot, parameters)
            found, inline = headers | {protocol.VERSION: snapshot.version}, None
            if not (isinstance(tensor := parts[0], Tensor) and tensor.is_array):
                if not as_tensor:
                    return send_file(FileContent(snapshot, parts), found)
                inline = tensor if isinstance(tensor, bytes) else None
                file = _as_file(tensor) if isinstance(tensor, bytes) else tensor
                tensor = self._apply_meta_file(name, file, parameters)
            selected = _slice_of(tensor.spec.shape, parameters)
            check_spec(spec := TensorSpec(tensor.spec.dtype, selected.shape))
            found[protocol.DTYPE], found[protocol.DIMS] = protocol.format_spec(spec)
            found[protocol.TRAITS] = protocol.format_traits(tensor.kind, tensor.traits)
            if not as_tensor and "key" not in parameters:  # MLFS keeps a tensor as a file
                return send_file(FileContent(snapshot, [tensor]), found)
            return send(snapshot.stream(tensor, selected, inline), spec.nbytes, found)

        def send_file(content: FileContent, found: dict[str, str]) -> Response:
            # With its digest appended, the body is not the file, so a range has no meaning.
            status, selected = 200, range(content.size)
            if not append_digest:
                status, selected = _select(request, content.snapshot.version, content.size, found)
            if status == 304:
                return Response(None, status, found)
            pieces = list(content.pieces(selected.start, selected.stop))
            return send(content.snapshot.reads_of(pieces), len(selected), found, status)

        # Inline tensors can add up to megabytes, so they are read only if the query needs them.
        stored_as = name.removesuffix(META) if meta_spec else name
        return self._repository.read(stored_as, download, inline=False)

    def _add_extension(self, stem: str) -> str:
        """Return the first name of the form `stem.EXTENSION`, preferring any other to a .meta."""
        matches = [
            name
            for name in self._manifests.siblings(f"{stem}.")
            if name.startswith(f"{stem}.") and "/" not in name[len(stem) :]
        ]
        if not matches:
            raise NotFoundError(
                f"there is no file named {quoted(stem)}, with any extension or none"
            )
        return min(matches, key=lambda name: (name.endswith(META), name))

    def _parts(self, snapshot: Snapshot, parameters: Parameters) -> list[bytes | Tensor]:
        """Return the tensor that a query asks for, or the parts of the file."""
        snapshot.require_version(parameters.get("if_version"))
        snapshot.manifest = self._cached_manifest(snapshot.manifest)
        path = _path_in(snapshot.node(), parameters.get("key"))
        node = snapshot.node(path)
        if isinstance(node, Tensor | bytes):
            return [node]
        with suppress(UnsupportedValueError):
            return parts_of_file(snapshot, path)
        place = f"{key_of(path)!r} in " if path else ""
        arrays = (key_of(key) for key, tensor in tensors_in(node, path) if tensor.is_array)
        hint = next((f": give a key, such as {key!r}" for key in arrays), "")
        raise BadRequestError(f"{place}{quoted(snapshot.name)} is not a tensor or a file{hint}")

    def _apply_meta_file(self, name: str, file: Tensor, parameters: Parameters) -> Tensor:
        """Interpret a raw file as the tensor that its `.meta` file describes, as MLFS does."""
        meta = None
        if "key" in parameters:
            raise NotFoundError(
                f"{quoted(parameters['key'])} in {quoted(name)} holds plain bytes, not a tensor: "
                f"query it without range, index or Content-Type: {protocol.TENSOR}"
            )
        if self._store.exists(name + META):
            size = self._store.info(name + META).nbytes
            meta = self._store.load(name + META) if size <= _MAX_META_BYTES else None
        if not isinstance(meta, bytes):
            raise NotFoundError(
                f"{quoted(name)} holds plain bytes, with no {META} to describe them"
            )
        spec, size = _file_tree.parse_meta(name, meta), file.spec.nbytes
        if spec.nbytes != size:
            raise BadRequestError(f"{quoted(name)} has {size:,} bytes, but its {META} says {spec}")
        return replace(file, kind="numpy", spec=spec)


def _as_file(data: bytes) -> Tensor:
    return Tensor("bytes", TensorSpec("uint8", (len(data),)), inline_at=0)


def blob_response(store: Store, request: Request, *, has_slot: bool) -> Response:
    try:
        digest = parse_digest(request.path_params["digest"])
    except ValueError as error:
        raise BadRequestError(str(error)) from None
    with (repository := Repository.of(store)).open_blob(digest, whole=False) as content:
        size = content.size
    headers: dict[str, str] = {}
    status, selected = _select(request, digest, size, headers)
    if status == 304:
        return Response(None, status, headers)
    if status == 200:
        pieces, head_only = store.stream(digest), request.method == "HEAD"
        next_piece = itertools.repeat(lambda: as_memory(next(pieces, b"")))
        return Download(
            next_piece, size, headers, head_only=head_only, sequential=True, has_slot=has_slot
        )
    read, stop = partial(repository.read_blob_range, digest, size), selected.stop
    starts = selected[::_PIECE_BYTES]
    reads = (partial(read, start, min(start + _PIECE_BYTES, stop)) for start in starts)
    return Download(reads, len(selected), headers, status, has_slot=has_slot)


def _select(request: Request, tag: str, size: int, headers: dict[str, str]) -> tuple[int, range]:
    """Apply a request's conditions and `Range`. Return the status and the bytes to send.

    `tag` identifies the content. The headers of the response are added to `headers`.
    """
    etag = f'"{tag}"'
    headers |= {"etag": etag, "accept-ranges": "bytes"}
    if not _matches_etag(request.headers.get("if-match", "*"), etag):
        raise HTTPException(412, "If-Match does not match the ETag", {"etag": etag})
    if _matches_etag(request.headers.get("if-none-match", "").replace("W/", ""), etag):
        return 304, range(0)
    if request.method == "HEAD" or request.headers.get("if-range", etag) != etag:
        return 200, range(size)
    if (selected := _parse_range(request.headers.get("range", ""), size)) is None:
        return 200, range(size)
    headers["content-range"] = f"bytes {selected.start}-{selected.stop - 1}/{size}"
    return 206, selected


def _matches_etag(header: str, etag: str) -> bool:
    return any(tag.strip() in (etag, "*") for tag in header.split(","))


def _parse_range(header: str, size: int) -> range | None:
    """Parse a `Range` header. Return None, meaning everything, unless it is one valid range."""
    if not (match := _RANGE.fullmatch(header)) or not any(match.groups()):
        return None
    first, last = match.groups()
    if not first:
        selected = range(max(size - int(last), 0), size)
    elif last and int(last) < int(first):
        return None
    else:
        selected = range(int(first), min(int(last) + 1, size) if last else size)
    if not selected:
        problem = f"the range selects none of the {size:,} bytes"
        raise HTTPException(416, problem, {"content-range": f"bytes */{size}"})
    return selected
