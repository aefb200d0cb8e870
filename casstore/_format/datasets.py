"""The manifests of a dataset: its root, and the heads and segments of its shards.

The root has the dataset's name and lists generations: the current one, those appended to it, and
possibly an unfinished rewrite or append. Each shard of a generation has a head, which every commit
replaces. To keep commits small, a head's chunks move to an immutable segment once there are many.
"""

import functools
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from casstore._format import manifest
from casstore._format.chunks import Chunk
from casstore._format.manifest import Manifest, parsing

TREE = "datasets"
MAX_SHARDS = 1 << 16


class Generation(NamedTuple):
    id: str
    shards: int
    spec: Any = None
    """The encoded spec: the one that a writer was given, or else that of the first element."""
    spec_given: bool = False
    complete: bool = False
    start: int | None = None
    """For an append, the number of elements in the generations that it extends. Otherwise None."""
    meta: Any = None
    """The encoded metadata. A dataset has that of its last generation with any."""


class Pack(NamedTuple):
    chunk: Chunk
    elements: int
    index_bytes: int
    index_hash: str


@dataclass(frozen=True)
class Shard:
    generation: str
    number: int
    version: str | None = None
    """The version of its head. None until a writer has opened the shard."""
    start: int = 0
    """The number of elements from earlier generations that its writer's `count` includes."""
    count: int = 0
    nbytes: int = 0
    segments: int = 0
    sealed: bool = False
    error: str | None = None
    spec: Any = None
    packs: list[Pack] = field(default_factory=list)
    """The packs that are not in a segment yet."""
    chunks: list[Chunk] = field(default_factory=list)
    """The chunks of those packs, and of the large tensors in their elements."""

    @property
    def name(self) -> str:
        return f"{self.generation}/{self.number}"

    def segment_name(self, segment: int) -> str:
        return f"{self.name}-{segment}"


def is_generation_id(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{32}", text) is not None


def _encode(
    name: str,
    chunks: list[Chunk],
    document: dict[str, Any],
    features: int = 0,
    saved_at_ns: int | None = None,
) -> bytes:
    body = manifest.Body(manifest.encode_table(chunks), manifest.encode_json(document))
    body = body._replace(features=manifest.DATASET | features)
    return manifest.encode_head(name, body, b"", saved_at_ns)


def _check_counts(*numbers: Any) -> None:
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError("a count is not a whole number")


def encode_root(name: str, generations: list[Generation], saved_at_ns: int | None = None) -> bytes:
    document = {"generations": [generation._asdict() for generation in generations]}
    return _encode(name, [], document, manifest.DATASET_PARTS, saved_at_ns)


def parts_up_to(generations: list[Generation], last: int) -> list[Generation]:
    """Return the generations that `generations[last]` is appended to, and then that one."""
    first = last
    while first > 0 and generations[first].start is not None:
        first -= 1
    return generations[first : last + 1]


def decode_root(root: Manifest) -> list[Generation]:
    """Return the generations that a root lists, oldest first."""
    with parsing(f"the manifest of {root.name!r}"):
        return list(_parse_generations(root.document))


@functools.lru_cache(maxsize=4)  # a writer reads the root at every commit
def _parse_generations(document: bytes) -> tuple[Generation, ...]:
    listed = tuple(Generation(**fields) for fields in manifest.parse_json(document)["generations"])
    if not listed:
        raise ValueError("it lists no generation")
    for generation in listed:
        _check_counts(generation.shards, generation.start or 0)
        if not (is_generation_id(generation.id) and 0 < generation.shards <= MAX_SHARDS):
            raise ValueError("a generation has an invalid id or number of shards")
    return listed


def _pack_rows(shard: Shard) -> list[list[Any]]:
    return [[shard.chunks.index(chunk), *rest] for chunk, *rest in shard.packs]


def encode_segment(shard: Shard) -> bytes:
    return _encode(shard.segment_name(shard.segments), shard.chunks, {"packs": _pack_rows(shard)})


def decode_packs(child: Manifest) -> list[Pack]:
    """Return the packs that a head or a segment lists."""
    with parsing(f"the manifest of {child.name!r}"):
        rows = manifest.parse_json(child.document)["packs"]
        packs = [Pack(child.chunks[row], *rest) for row, *rest in rows]
        for pack in packs:
            _check_counts(pack.elements, pack.index_bytes, pack.chunk.size - pack.index_bytes)
        return packs


_SHARD_FIELDS = ("start", "count", "nbytes", "segments", "sealed", "error", "spec")


def encode_shard(shard: Shard) -> bytes:
    document = {name: getattr(shard, name) for name in _SHARD_FIELDS}
    return _encode(shard.name, shard.chunks, document | {"packs": _pack_rows(shard)})


def decode_shard(generation: str, number: int, head: Manifest) -> Shard:
    with parsing(f"the manifest of {head.name!r}"):
        document = {"start": 0, **manifest.parse_json(head.document)}
        fields = {name: document[name] for name in _SHARD_FIELDS}
        _check_counts(fields["start"], fields["count"], fields["nbytes"], fields["segments"])
    packs = decode_packs(head)
    return Shard(generation, number, head.version, **fields, packs=packs, chunks=head.chunks)
