"""Describes a stored value without reading its tensors."""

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
    """A description of one version of a named value."""

    name: str
    version: str
    """An opaque string that changes with every write. Pass it as `if_version=`."""
    meta: Any
    """The value that was passed as `meta=`."""
    nbytes: int
    """The size of a file, or of a value's arrays and long `bytes`, before dedup and compression."""
    saved_at: datetime
    tensors: dict[Key, TensorSpec] = field(repr=False)
    """The spec of each array. The key is a tuple path if nested, and `()` for a bare array."""
    is_dataset: bool = False
    """Whether the name holds a dataset. If so, `tensors` is empty, and `meta` is a dict of
    `elements`, `shards`, `complete`, the dataset's own `meta` if it has any, and `error` if one of
    its writers has failed."""


def info_of(manifest: Manifest, value: Node, meta: Node) -> Info:
    sizes = (tensor.spec.nbytes for _, tensor in tensors_in(value))
    return Info(
        name=manifest.name,
        version=manifest.version,
        meta=rebuild(meta),
        nbytes=len(value) if isinstance(value, bytes) else sum(sizes),
        saved_at=_saved_at(manifest),
        tensors={key_of(path): tensor.spec for path, tensor in arrays_in(value)},
    )


def describe(repository: Repository, manifest: Manifest) -> Info:
    """Return the `Info` of a value or a dataset."""
    if not manifest.is_dataset:
        return info_of(manifest, manifest.value, manifest.meta)
    generations = repository.generations.visible(manifest)
    shards = [shard for _, group in generations for shard in group]
    meta: dict[str, Any] = {
        "elements": sum(shard.count for shard in shards),
        "shards": max(generation.shards for generation, _ in generations),
        "complete": all(shard.sealed for shard in shards),
    }
    if error := next((shard.error for shard in shards if shard.error is not None), None):
        meta["error"] = error
    for generation, _ in generations:
        if generation.meta is not None:
            with parsing(f"the metadata of {manifest.name!r}"):
                meta["meta"] = rebuild(from_json(generation.meta, [], 0))
    nbytes = sum(shard.nbytes for shard in shards)
    return Info(manifest.name, manifest.version, meta, nbytes, _saved_at(manifest), {}, True)


def _saved_at(manifest: Manifest) -> datetime:
    return _EPOCH + timedelta(microseconds=manifest.saved_at_ns // 1000)
