"""`stats()`: where a store's bytes go. It reads manifests and indexes, but no content."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from casstore._engine.parts import Parts
from casstore._format.digests import RAW
from casstore._format.manifest import Manifest
from casstore._format.tree import tensors_in
from casstore._runtime import task
from casstore._runtime.threads import parallel_map
from casstore._storage.generations import ReplacedError

_HEADS_AT_ONCE = 64


@dataclass(frozen=True)
class Stats:
    """`stored_bytes` is `logical_bytes`, less both savings, plus overhead and garbage."""

    names: int
    blobs: int
    chunks: int
    logical_bytes: int
    """Every value's `nbytes`, and every blob's size."""
    stored_bytes: int
    """The sizes of all manifests, chunks and blobs on disk."""
    dedup_saved_bytes: int
    compression_saved_bytes: int
    overhead_bytes: int
    """Manifests, apart from the small tensors in them."""
    garbage_bytes: int
    """Chunks that no name needs, which `gc()` removes."""


def _heads(parts: Parts) -> Iterator[Manifest]:
    paths = parts.manifests.paths()
    for start in range(0, len(paths), _HEADS_AT_ONCE):
        batch = paths[start : start + _HEADS_AT_ONCE]
        yield from filter(
            None, parallel_map(parts.manifests.head_at, batch, parts.storage.min_width)
        )


def measure(parts: Parts) -> Stats:
    names = small = listed = manifest_bytes = 0
    unique: dict[str, int] = {}
    counted_parts: set[str] = set()
    task.begin("reading names", None, "names")
    for manifest in _heads(parts):
        names += 1
        holders = [manifest]
        if manifest.is_dataset:
            with suppress(ReplacedError):
                holders += parts.generations.all_parts(manifest)
        else:
            small += sum(t.spec.nbytes for _, t in tensors_in(manifest.value) if not t.chunks)
        for holder in holders:
            if holder is manifest or holder.name not in counted_parts:  # a copy shares them
                manifest_bytes += holder.head_bytes + holder.inline_bytes
            listed += sum(chunk.size for chunk in holder.chunks)
            unique.update(holder.chunks)
        counted_parts.update(part.name for part in holders[1:])
        task.advance(1)

    task.begin("measuring files", None, "files")
    chunks = garbage = content_bytes = 0
    present: dict[str, int] = {}
    for at, size in parts.chunks.with_sizes():
        chunks += 1
        if at.digest in unique:
            content_bytes += size
            present[at.digest] = unique[at.digest]
        else:
            garbage += size
        task.advance(1)
    blobs: dict[str, int] = {}
    for at, stored in parts.blobs.with_sizes():
        if at.suffix == RAW:
            blobs[at.digest] = stored
        elif (content := parts.blobs.open_file(at, first_bytes=0)) is not None:
            with content:
                blobs[at.digest] = content.size
        else:
            continue
        content_bytes += stored
        task.advance(1)

    return Stats(
        names=names,
        blobs=len(blobs),
        chunks=chunks,
        logical_bytes=small + listed + sum(blobs.values()),
        stored_bytes=manifest_bytes + content_bytes + garbage,
        dedup_saved_bytes=listed - sum(unique.values()),
        compression_saved_bytes=sum(present.values()) + sum(blobs.values()) - content_bytes,
        overhead_bytes=manifest_bytes - small,
        garbage_bytes=garbage,
    )
