"""`stats()`: where a store's bytes go. It reads manifests and indexes, but no content."""

from contextlib import suppress
from dataclasses import dataclass

from casstore._engine.parts import Parts
from casstore._format.tree import tensors_in
from casstore._runtime import task
from casstore._storage.generations import ReplacedError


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


def measure(parts: Parts) -> Stats:
    names = small = listed = manifest_bytes = 0
    unique: dict[str, int] = {}
    counted_parts: set[str] = set()
    task.begin("reading names", None, "names")
    for path in parts.manifests.paths():
        task.checkpoint()
        if (manifest := parts.manifests.head_at(path)) is None:
            continue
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
    for at in parts.chunks:
        if (size := parts.directory.size(at.path)) is not None:
            chunks += 1
            if at.digest in unique:
                content_bytes += size
                present[at.digest] = unique[at.digest]
            else:
                garbage += size
        task.advance(1)
    blobs: dict[str, int] = {}
    for at in parts.blobs:
        if (content := parts.blobs.open_file(at)) is not None:
            with content:
                content_bytes += content.file.size
                blobs[at.digest] = content.size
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
