"""The save pipeline: chunks, hashed and written in parallel, and then the manifest."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeGuard

import numpy as np

from casstore._arrays.base import DeviceSource, Source
from casstore._engine.flatten import Flattened
from casstore._engine.info import Info, info_of
from casstore._engine.parts import Parts
from casstore._format import limits, manifest, names
from casstore._format.digests import digest_of
from casstore._format.dtypes import plane_width
from casstore._format.tree import BYTES, Chunk, Node, Tensor
from casstore._gpu.devices import optional_module
from casstore._runtime import task
from casstore._runtime.budget import BUFFER_BYTES, scratch
from casstore._runtime.memory import Data, Memory
from casstore._runtime.threads import parallel_map
from casstore._storage.base import Writer

CHUNK_BYTES = BUFFER_BYTES
SMALL_BYTES = 64 << 10
_SYNC_BOUND_BYTES = 4 << 20  # below this, a sync of its own costs a file as much as its writing
_INLINE_BUDGET = 16 << 20
_TINY_BYTES = 256  # inline even past the budget: no larger than a few entries in the JSON


class Condition(NamedTuple):
    overwrite: bool = True
    if_version: str | None = None


def save(parts: Parts, name: str, flattened: Flattened, condition: Condition) -> Info:
    parts.require_writable()
    parts.manifests.check_condition(name, *condition)  # again at the commit; this one saves work
    task.begin("saving", flattened.nbytes)
    inline = pack_small_tensors(flattened.sources)
    chunked = {t: source for t, source in flattened.sources.items() if t.inline_at is None}
    with writer_for(parts, chunked) as writer, parts.holding_off_collection():
        store_chunks(parts, writer, chunked)
        body = manifest.encode_body(flattened.value, flattened.meta)
        trees = flattened.value, flattened.meta
        return commit(parts, writer, name, body, inline.data, trees, condition)


def writer_for(parts: Parts, chunked: dict[Tensor, Source]) -> Writer:
    # Compressed chunks are synced one by one, so that the disk works while the next are encoded.
    small_bytes = SMALL_BYTES if parts.chunks.compress else _SYNC_BOUND_BYTES
    small_files = sum(tensor.spec.nbytes <= small_bytes for tensor in chunked)
    return parts.writer(small_files)


def store_chunks(parts: Parts, writer: Writer, sources: dict[Tensor, Source]) -> None:
    """Store each source, and give its tensor the chunks. The caller holds off collection."""
    pending = [(t, start) for t in sources for start in range(0, t.spec.nbytes, CHUNK_BYTES)]
    claims: dict[str, object] = {}
    chunks = parallel_map(
        lambda each: _store_chunk(parts, writer, claims, sources[each[0]], each[1]),
        pending,
        parts.io_width(),
    )
    for (tensor, _), chunk in zip(pending, chunks, strict=True):
        tensor.chunks.append(chunk)


@contextmanager
def self_contained(name: str, flattened: Flattened) -> Iterator[list[Data]]:
    """The pieces of a manifest that holds all of its tensors, and so needs no chunk."""
    limits.enforce("the size of the value in bytes", flattened.nbytes, limits.MANIFEST_INLINE_BYTES)
    with scratch(place_inline(flattened.sources, lambda size, end: True)) as inline:
        _fill_inline(inline, flattened.sources)
        body = manifest.encode_body(flattened.value, flattened.meta)
        yield [manifest.encode_head(name, *body, inline.data), inline.data]


def commit(
    parts: Parts,
    writer: Writer,
    name: str,
    body: tuple[bytes, bytes],
    inline: Data,
    trees: tuple[Node, Node],
    condition: Condition,
) -> Info:
    head = manifest.encode_head(name, *body, inline)
    info = info_of(manifest.decode_head(head, len(head) + len(inline), names.path_of(name)), *trees)
    writer.flush()
    parts.manifests.commit(writer, name, [head, inline], *condition)
    return info


def pack_small_tensors(sources: dict[Tensor, Source]) -> Memory:
    inline = np.empty(place_inline(sources, _fits_manifest), np.uint8)
    _fill_inline(inline, sources)
    return inline


def _fits_manifest(size: int, end: int) -> bool:
    return size <= _TINY_BYTES or (size <= SMALL_BYTES and end + size <= _INLINE_BUDGET)


def place_inline(
    tensors: Iterable[Tensor], fits: Callable[[int, int], bool], alignment: int = manifest.ALIGNMENT
) -> int:
    """Place each tensor whose size `fits` after the bytes placed so far, and give their total."""
    end = 0
    for tensor in tensors:
        if fits(size := tensor.spec.nbytes, end):
            tensor.inline_at = end + -end % alignment
            end = tensor.inline_at + size
    return end


def _fill_inline(inline: Memory, sources: dict[Tensor, Source]) -> None:
    end = 0
    for tensor, source in sources.items():
        if (start := tensor.inline_at) is not None:
            if start > end:
                inline[end:start] = 0
            end = start + tensor.spec.nbytes
            if end > start:
                source.read_into(inline[start:end], 0)
                task.advance(end - start)


def _store_chunk(
    parts: Parts, writer: Writer, claims: dict[str, object], source: Source, start: int
) -> Chunk:
    size = min(CHUNK_BYTES, source.spec.nbytes - start)
    with _private_copy(source, start, size) as (digest, data):
        # Tied weights and zeroed moments repeat within one value. The first thread stores them.
        if claims.setdefault(digest, claim := object()) is claim:
            width = None if source.kind == BYTES else plane_width(source.spec.dtype)
            parts.chunks.add(writer, digest, data.data, width)
    task.advance(size)
    return Chunk(digest, size)


def reachable_on_device(source: Source) -> TypeGuard[DeviceSource]:
    """Without CuPy, a GPU array is read through its own framework."""
    return isinstance(source, DeviceSource) and optional_module("cupy") is not None


@contextmanager
def _private_copy(source: Source, start: int, size: int) -> Iterator[tuple[str, Memory]]:
    """What is hashed is what is written, even if the caller changes the array meanwhile."""
    if reachable_on_device(source):
        from casstore._gpu.save import fetch_chunk

        with fetch_chunk(source, start, start + size) as fetched:
            yield fetched
    else:
        with scratch(size) as data:
            source.read_into(data, start)
            yield digest_of(data.data), data
