"""`stats()`: accounts for a store's bytes. It reads manifests and indexes, but no content."""

from dataclasses import dataclass, field

from casstore._format.digests import RAW
from casstore._format.manifest import Manifest
from casstore._format.tree import tensors_in
from casstore._repository.references import References, visit_names
from casstore._repository.repository import Repository
from casstore._runtime.progress import advance, begin_stage


@dataclass(frozen=True)
class Stats:
    """The sizes in a store.

    `stored_bytes` is `logical_bytes` minus the savings, plus the overhead and the garbage.
    """

    names: int
    blobs: int
    chunks: int
    logical_bytes: int
    """The sum of every value's `nbytes` and every blob's size."""
    stored_bytes: int
    """The sizes of all manifests, chunks and blobs on disk."""
    dedup_saved_bytes: int
    compression_saved_bytes: int
    overhead_bytes: int
    """The size of the manifests, without their inline tensors."""
    garbage_bytes: int
    """The size of the chunks that no name references, which `gc()` removes."""
    patch_saved_bytes: int = 0
    """Negative if the bases and patches of the remaining names are larger than their content."""
    disk_bytes: int | None = field(default=None, compare=False)
    """The disk usage of the store's directory, as `du` counts it. None on a bucket."""
    inodes: int | None = field(default=None, compare=False)
    """The number of files and folders in the store's directory. None on a bucket."""


def measure(repository: Repository) -> Stats:
    rows: list[tuple[int, int, int]] = []
    unique: dict[str, int] = {}
    distinct: dict[str, int] = {}  # like `unique`, but a patched chunk counts, not its recipe
    children: dict[str, int] = {}  # by name, because a copy of a dataset shares them

    def count(manifest: Manifest, needed: References) -> None:
        tensors = [] if manifest.is_dataset else [each for _, each in tensors_in(manifest.value)]
        small = sum(tensor.spec.nbytes for tensor in tensors if not tensor.chunks)
        held = needed.chunks if manifest.is_dataset else [c for t in tensors for c in t.chunks]
        rows.append((manifest.file_bytes, small, sum(chunk.size for chunk in held)))
        distinct.update((chunk.digest, chunk.size) for chunk in held)
        unique.update((chunk.digest, chunk.size) for chunk in needed.chunks)
        children.update({child.name: child.file_bytes for child in needed.children})

    begin_stage("reading names", None, "names")
    visit_names(repository, count)
    manifest_bytes, small, listed = (sum(row[column] for row in rows) for column in range(3))
    manifest_bytes += sum(children.values())

    begin_stage("measuring files", None, "files")
    chunks = garbage = content_bytes = 0
    present: dict[str, int] = {}
    for at, size in repository.chunks.with_sizes():
        chunks += 1
        if at.digest in unique:
            content_bytes += size
            present[at.digest] = unique[at.digest]
        else:
            garbage += size
        advance(1)
    blobs: dict[str, int] = {}
    for at, stored in repository.blobs.with_sizes():
        if at.suffix == RAW:
            blobs[at.digest] = stored
        elif (content := repository.blobs.open_file(at, first_bytes=0)) is not None:
            with content:
                blobs[at.digest] = content.size
        else:
            continue
        content_bytes += stored
        advance(1)

    disk_bytes, inodes = repository.local.usage() if repository.directory else (None, None)
    return Stats(
        names=len(rows),
        blobs=len(blobs),
        chunks=chunks,
        logical_bytes=small + listed + sum(blobs.values()),
        stored_bytes=manifest_bytes + content_bytes + garbage,
        dedup_saved_bytes=listed - sum(distinct.values()),
        compression_saved_bytes=sum(present.values()) + sum(blobs.values()) - content_bytes,
        overhead_bytes=manifest_bytes - small,
        garbage_bytes=garbage,
        patch_saved_bytes=sum(distinct.values()) - sum(unique.values()),
        disk_bytes=disk_bytes,
        inodes=inodes,
    )
