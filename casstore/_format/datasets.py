"""The manifests of a dataset: its root, its history, and the heads and segments of its shards.

The root has the dataset's name and lists generations: the current one, those appended to it, and
those that jobs are still writing. Each shard of a generation has a head, which every commit
replaces. To keep commits small, a head's chunks move to an immutable segment once there are many,
and old appends move from the root to immutable pages of history.
"""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from casstore._format import manifest
from casstore._format.chunks import Chunk
from casstore._format.manifest import Manifest, parsing

TREE = "datasets"
MAX_SHARDS = 1 << 16
CODE = "code:"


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
    job: str | None = None
    """Who writes it: "write:" or "append:" and a job's name, or "code:" and a digest."""
    arguments: Any = None
    """For a job without a name, hashes of the arguments that all of its writers had so far."""
    after: str | None = None
    """For an unfinished append, the id of the last complete generation when it started."""


class Listing(NamedTuple):
    """The content of a root."""

    generations: tuple[Generation, ...] = ()
    """The complete generations in order, and then the unfinished ones, oldest first."""
    history: str | None = None
    """The name of the newest page. The pages' generations follow the first of `generations`."""
    jobs: str | None = None
    """The name of the top node of the index that finds the named jobs of those pages."""
    replaced: tuple[str, ...] = ()
    """The latest jobs that a rewrite has replaced."""

    @property
    def finished(self) -> list[Generation]:
        return [generation for generation in self.generations if generation.complete]

    @property
    def unfinished(self) -> list[Generation]:
        return [generation for generation in self.generations if not generation.complete]


class Page(NamedTuple):
    generations: tuple[Generation, ...]
    previous: str | None


class JobNode(NamedTuple):
    """A node of a trie over the hashes of jobs. It has either `jobs` or `nodes`."""

    jobs: dict[str, Generation]
    nodes: dict[str, str]
    """The name of the node for each next hex digit."""


class Pack(NamedTuple):
    chunk: Chunk
    elements: int
    index_bytes: int
    index_hash: str
    large_keys: tuple[str | int, ...] | None = None
    """The fields that have no column, or take over a quarter of it. None if it has no columns."""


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
    cursor: Any = None
    """The encoded value of the last `flush(cursor=...)`."""
    cursor_count: int = 0
    """The value of `count` at that flush."""
    uses_start: bool = False
    """Whether the writer chose its elements by a count that included `start`."""
    restarts: int = 0
    """How often a writer has dropped the shard's elements, to write it again."""
    first_segment: int = 0
    """The segments before this one hold dropped elements. Their names are never used again."""
    packs: list[Pack] = field(default_factory=list)
    """The packs that are not in a segment yet."""
    chunks: list[Chunk] = field(default_factory=list)
    """The chunks of those packs, and of the large tensors in their elements."""

    @property
    def name(self) -> str:
        return f"{self.generation}/{self.number}"

    @property
    def segment_numbers(self) -> range:
        return range(self.first_segment, self.segments)

    def segment_name(self, segment: int) -> str:
        return f"{self.name}-{segment}"


def is_named(job: str | None) -> bool:
    return job is not None and not job.startswith(CODE)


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


def _encode_generation(generation: Generation) -> dict[str, Any]:
    return {name: value for name, value in generation._asdict().items() if value is not None}


def _decode_generations(items: Iterable[dict[str, Any]]) -> tuple[Generation, ...]:
    generations = tuple(Generation(**fields) for fields in items)
    for generation in generations:
        _check_counts(generation.shards, generation.start or 0)
        _check_texts(generation.job)
        if not (is_generation_id(generation.id) and 0 < generation.shards <= MAX_SHARDS):
            raise ValueError("a generation has an invalid id or number of shards")
    return generations


def _check_texts(*texts: Any) -> None:
    if not all(text is None or (type(text) is str and text) for text in texts):
        raise ValueError("a name is not text")


def encode_root(name: str, listing: Listing, saved_at_ns: int | None = None) -> bytes:
    document = listing._asdict() | {"generations": [*map(_encode_generation, listing.generations)]}
    return _encode(name, [], document, manifest.DATASET_PARTS | manifest.DATASET_JOBS, saved_at_ns)


def has_jobs(root: Manifest) -> bool:
    """Return whether a root was written by 0.3 or later."""
    return bool(root.features & manifest.DATASET_JOBS)


def parts_up_to(generations: list[Generation], last: int) -> list[Generation]:
    """Return the generations that `generations[last]` is appended to, and then that one."""
    first = last
    while first > 0 and generations[first].start is not None:
        first -= 1
    return generations[first : last + 1]


def decode_root(root: Manifest) -> Listing:
    with parsing(f"the manifest of {root.name!r}"):
        return _parse_root(root.document)


@functools.lru_cache(maxsize=4)  # a writer reads the root at every commit
def _parse_root(text: bytes) -> Listing:
    document = manifest.parse_json(text)
    if not (generations := _decode_generations(document["generations"])):
        raise ValueError("it lists no generation")
    # Before 0.3, an append could be complete while the generation before it was only sealed.
    finished = max((n + 1 for n, each in enumerate(generations) if each.complete), default=0)
    marked = (each._replace(complete=True) for each in generations[:finished])
    generations = (*marked, *generations[finished:])
    history, jobs = document.get("history"), document.get("jobs")
    _check_texts(history, jobs, *(replaced := tuple(document.get("replaced", ()))))
    return Listing(generations, history, jobs, replaced)


def encode_page(name: str, page: Page) -> bytes:
    generations = [*map(_encode_generation, page.generations)]
    return _encode(name, [], {"generations": generations, "previous": page.previous})


def decode_page(child: Manifest) -> Page:
    with parsing(f"the manifest of {child.name!r}"):
        document = manifest.parse_json(child.document)
        _check_texts(previous := document["previous"])
        return Page(_decode_generations(document["generations"]), previous)


def encode_job_node(name: str, node: JobNode) -> bytes:
    jobs = {digest: [found.id, found.shards] for digest, found in node.jobs.items()}
    return _encode(name, [], {"jobs": jobs, "nodes": node.nodes})


def decode_job_node(child: Manifest) -> JobNode:
    with parsing(f"the manifest of {child.name!r}"):
        document = manifest.parse_json(child.document)
        jobs, nodes = dict(document["jobs"]), dict(document["nodes"])
        _check_texts(*nodes.values())
        fields = ({"id": id_, "shards": shards, "complete": True} for id_, shards in jobs.values())
        return JobNode(dict(zip(jobs, _decode_generations(fields), strict=True)), nodes)


def _pack_rows(shard: Shard) -> list[list[Any]]:
    rows = {chunk.digest: row for row, chunk in enumerate(shard.chunks)}
    return [[rows[chunk.digest], *rest] for chunk, *rest in shard.packs]


def encode_segment(shard: Shard) -> bytes:
    return _encode(shard.segment_name(shard.segments), shard.chunks, {"packs": _pack_rows(shard)})


def decode_packs(child: Manifest) -> list[Pack]:
    """Return the packs that a head or a segment lists."""
    with parsing(f"the manifest of {child.name!r}"):
        rows = manifest.parse_json(child.document)["packs"]
        packs = [_decode_pack(child.chunks[row], *rest) for row, *rest in rows]
        for pack in packs:
            _check_counts(pack.elements, pack.index_bytes, pack.chunk.size - pack.index_bytes)
        return packs


def _decode_pack(
    chunk: Chunk, elements: int, index_bytes: int, index_hash: str, large_keys: Any = None
) -> Pack:
    keys = None if large_keys is None else tuple(large_keys)
    return Pack(chunk, elements, index_bytes, index_hash, keys)


_SHARD_FIELDS = ("count", "nbytes", "segments", "sealed", "error", "spec")
_OPTIONAL_FIELDS = ("start", "cursor", "cursor_count", "uses_start", "restarts", "first_segment")


def encode_shard(shard: Shard) -> bytes:
    document = {name: getattr(shard, name) for name in _SHARD_FIELDS}
    for name in _OPTIONAL_FIELDS:
        if (value := getattr(shard, name)) != getattr(Shard, name):
            document[name] = value
    return _encode(shard.name, shard.chunks, document | {"packs": _pack_rows(shard)})


def decode_shard(generation: str, number: int, head: Manifest) -> Shard:
    packs = decode_packs(head)
    with parsing(f"the manifest of {head.name!r}"):
        document = manifest.parse_json(head.document)
        fields = {name: document[name] for name in _SHARD_FIELDS}
        fields |= {name: document[name] for name in _OPTIONAL_FIELDS if name in document}
        shard = Shard(generation, number, head.version, **fields, packs=packs, chunks=head.chunks)
        _check_counts(shard.start, shard.count, shard.nbytes, shard.cursor_count)
        _check_counts(shard.segments, shard.first_segment, shard.segments - shard.first_segment)
    return shard
