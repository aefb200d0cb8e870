"""`copy()`: a second name for a value or a dataset, in the same store."""

from casstore._engine.info import Info, describe
from casstore._engine.parts import Parts
from casstore._engine.saving import Condition, commit
from casstore._format.manifest import Manifest
from casstore._format.tree import Chunk
from casstore._runtime.threads import parallel_map
from casstore._storage.base import Writer
from casstore.errors import ConflictError


def copy(parts: Parts, source: str, target: str, condition: Condition) -> Info:
    with parts.writer() as writer, parts.holding_off_collection():
        original, inline = parts.manifests.whole(source, verify=True)
        parts.manifests.check_condition(target, *condition)
        if original.is_dataset:
            return _copy_dataset(parts, writer, original, target, condition)
        _adopt(parts, writer, original.chunks)
        body, trees = (original.table, original.document), (original.value, original.meta)
        return commit(parts, writer, target, body, inline, trees, condition)


def _adopt(parts: Parts, writer: Writer, chunks: list[Chunk]) -> None:
    """The target of a copy may be a sound value, which a damaged source must not replace."""
    parallel_map(
        lambda each: parts.chunks.adopt(writer, *each), list(set(chunks)), parts.io_width()
    )


def _copy_dataset(
    parts: Parts, writer: Writer, root: Manifest, target: str, condition: Condition
) -> Info:
    generation, shards = parts.generations.visible(root)
    if not all(shard.sealed for shard in shards):
        raise ConflictError(f"the dataset {root.name!r} cannot be copied until it is complete")
    held = [part for shard in shards for part in parts.generations.parts_of(root.name, shard)]
    _adopt(parts, writer, [chunk for part in held for chunk in part.chunks])
    for part in held:
        parts.generations.manifests.adopt(writer, part.name)
    writer.flush()
    copied = [generation._replace(complete=True)]
    return describe(parts, parts.generations.commit_root(writer, target, copied, *condition))
