"""`/query` for tensors and files. All of it blocks."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote

from starlette.requests import Request

from casstore._engine.loading import rereading
from casstore._engine.ranges import RangeReader
from casstore._engine.selecting import node_at
from casstore._engine.slicing import Slice, SliceReader
from casstore._engine.store import Store
from casstore._format import limits, names
from casstore._format.dtypes import TensorSpec
from casstore._format.manifest import Manifest
from casstore._format.tree import BYTES, Branch, Node, Path, Tensor, arrays_in, key_of
from casstore._runtime.memory import Data, as_memory
from casstore._storage.manifests import check_version
from casstore.errors import NotFoundError
from casstore.interop._mlfs import SUFFIX as META
from casstore.server import _protocol as protocol
from casstore.server import _tree
from casstore.server._protocol import BadIndexError, BadRequestError, quoted
from casstore.server._requests import Parameters
from casstore.server._responses import Download

_MAX_META_BYTES = 4096


class _Found(NamedTuple):
    """A file is a tensor of bytes."""

    tensor: Tensor
    inline: Data
    headers: dict[str, str]


def _small_file(data: bytes) -> Tensor:
    return Tensor(BYTES, TensorSpec("uint8", (len(data),)), inline_at=0)


def _path_in(root: Node, key: str | None) -> Path:
    """Plain text also stands for an integer key, if there is no such string key."""
    if key is None:
        return ()
    if isinstance(root, Branch) and key not in root.children and not key.startswith("["):
        return (next((each for each in root.children if str(each) == key), key),)
    return protocol.parse_key(key)


def _slice_of(shape: tuple[int, ...], parameters: Parameters) -> Slice:
    if "range" in parameters and "index" in parameters:
        raise BadRequestError("give range or index, not both")
    index: Any = protocol.parse_range(parameters.get("range", ""), shape)
    index = index or protocol.parse_index(parameters.get("index", ""))
    try:
        wanted = Slice(shape, index)
    except IndexError as error:
        raise BadIndexError(str(error)) from None
    except ValueError as error:
        raise BadRequestError(str(error)) from None
    limits.enforce("the number of dimensions", len(wanted.shape), limits.DIMENSIONS)
    return wanted


class Queries:
    def __init__(self, store: Store, ranges: RangeReader) -> None:
        self._store = store
        self._parts = store._parts
        self._slices = SliceReader(self._parts.chunks, ranges)
        # An equal manifest from an earlier request has its tree parsed already.
        self._parsed: Callable[[Manifest], Manifest] = lru_cache(16)(lambda manifest: manifest)

    def answer(self, request: Request, parameters: Parameters, *, as_tensor: bool) -> Download:
        name = parameters.name()

        def attempt(seen: list[Manifest]) -> Download:
            find = self._tensor if as_tensor else self._file
            tensor, inline, headers = find(name, parameters, seen)
            wanted = _slice_of(tensor.spec.shape, parameters)
            spec = TensorSpec(tensor.spec.dtype, wanted.shape)
            if tensor.kind != BYTES:
                headers[protocol.DTYPE], headers[protocol.DIMS] = protocol.format_spec(spec)
                headers[protocol.TRAITS] = protocol.format_traits(tensor.kind, tensor.traits)
            if appends := request.headers.get(protocol.DIGEST) == protocol.APPENDED:
                headers[protocol.DIGEST] = protocol.APPENDED
            headers["cache-control"] = "no-store"
            reads = self._slices.reads(tensor, as_memory(inline), wanted)
            head_only = request.method == "HEAD"
            return Download(reads, spec.nbytes, headers, head_only=head_only, append_digest=appends)

        return rereading(self._parts, attempt)

    def _find(self, name: str, parameters: Parameters, seen: list[Manifest]) -> _Found:
        """The small tensors, which may be megabytes, are read only for one of them."""
        manifest, inline = self._parsed(self._parts.manifests.head(name)), as_memory(b"").data
        node = self._leaf(manifest, parameters)
        if isinstance(node, Tensor) and node.inline_at is not None:
            manifest, small = self._parts.manifests.whole(name, verify=self._parts.verify)
            node, inline = self._leaf(self._parsed(manifest), parameters), memoryview(small)
        seen.append(manifest)
        headers = {protocol.VERSION: manifest.version}
        if isinstance(node, bytes):
            return _Found(_small_file(node), node, headers)
        return _Found(node, inline, headers)

    def _leaf(self, manifest: Manifest, parameters: Parameters) -> Tensor | bytes:
        check_version(manifest, parameters.get("if_version"))
        path = _path_in(manifest.value, parameters.get("key"))
        node = node_at(manifest.name, manifest.value, path)
        if isinstance(node, Tensor | bytes):
            return node
        place = f"{key_of(path)!r} in " if path else ""
        keys = (f": give a key, such as {key_of(at)!r}" for at, _ in arrays_in(node, path))
        raise BadRequestError(
            f"{place}{quoted(manifest.name)} is not a tensor or a file{next(keys, '')}"
        )

    def _tensor(self, name: str, parameters: Parameters, seen: list[Manifest]) -> _Found:
        found = self._find(name, parameters, seen)
        if found.tensor.kind != BYTES:
            return found
        # A tensor that was uploaded as MLFS keeps it: a raw file, and its `.meta`.
        meta = None
        if "key" not in parameters and self._parts.manifests.exists(name + META):
            size = self._store.info(name + META).nbytes
            meta = self._store.load(name + META) if size <= _MAX_META_BYTES else None
        if not isinstance(meta, bytes):
            raise NotFoundError(
                f"{quoted(name)} holds plain bytes, with no {META} to describe them"
            )
        spec, size = _tree.parse_meta(name, meta), found.tensor.spec.nbytes
        if spec.nbytes != size:
            raise BadRequestError(f"{quoted(name)} has {size:,} bytes, but its {META} says {spec}")
        return found._replace(tensor=replace(found.tensor, kind="numpy", spec=spec))

    def _file(self, name: str, parameters: Parameters, seen: list[Manifest]) -> _Found:
        spec = None
        if not self._parts.manifests.exists(name):
            if name.endswith(META):
                spec = _tree.tensor_spec(self._store, name.removesuffix(META))
            if spec is None:
                name = _tree.with_extension(self._store, name)
        if spec is None:
            found = self._find(name, parameters, seen)
        else:
            found = _Found(_small_file(meta := _tree.format_meta(spec)), meta, {})
        _, dot, extension = name.rpartition("/")[2].partition(".")
        found.headers["dtype"] = quote(names.encode_text(extension)) if dot else "text"
        return found
