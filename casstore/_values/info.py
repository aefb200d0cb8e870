"""What is known of a value without reading its tensors."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from casstore._format.dtypes import TensorSpec
from casstore._format.manifest import Manifest, parsing
from casstore._format.tree import Key, Node, arrays_in, from_json, key_of, tensors_in
from casstore._repository.repository import Repository
from casstore._values.tree.rebuilding import rebuild

_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class Info:
    """One version of a named value."""

    name: str
    version: str
    """Opaque, and new with every write. Pass it as `if_version=`."""
    meta: Any
    """What was saved as `meta=`."""
    nbytes: int
    """The size of its arrays and long `bytes`, before dedup and compression."""
    saved_at: datetime
    tensors: dict[Key, TensorSpec] = field(repr=False)
    """By top-level key, by tuple path if nested, or by `()` for a bare array."""
    is_dataset: bool = False
    """If so, `meta` has `elements`, `shards`, `complete` and any `meta`. `tensors` is empty."""


def info_of(manifest: Manifest, value: Node, meta: Node) -> Info:
    return Info(
        name=manifest.name,
        version=manifest.version,
        meta=rebuild(meta),
        nbytes=sum(tensor.spec.nbytes for _, tensor in tensors_in(value)),
        saved_at=_saved_at(manifest),
        tensors={key_of(path): tensor.spec for path, tensor in arrays_in(value)},
    )


def describe(repository: Repository, manifest: Manifest) -> Info:
    if not manifest.is_dataset:
        return info_of(manifest, manifest.value, manifest.meta)
    parts = repository.generations.visible(manifest)
    shards = [shard for _, own in parts for shard in own]
    meta: dict[str, Any] = {
        "elements": sum(shard.count for shard in shards),
        "shards": max(generation.shards for generation, _ in parts),
        "complete": all(shard.sealed for shard in shards),
    }
    for generation, _ in parts:
        if generation.meta is not None:
            with parsing(f"the metadata of {manifest.name!r}"):
                meta["meta"] = rebuild(from_json(generation.meta, [], 0))
    nbytes = sum(shard.nbytes for shard in shards)
    return Info(manifest.name, manifest.version, meta, nbytes, _saved_at(manifest), {}, True)


def _saved_at(manifest: Manifest) -> datetime:
    return _EPOCH + timedelta(microseconds=manifest.saved_at_ns // 1000)
