"""One name as it stood at one moment, in a form that can be compared and written elsewhere."""

import os
from abc import ABC, abstractmethod
from dataclasses import replace

from casstore._engine.parts import Parts
from casstore._format import datasets, manifest
from casstore._format.digests import digest_of
from casstore._format.manifest import Manifest
from casstore._format.tree import Chunk
from casstore._storage.base import Writer


class Parcel(ABC):
    chunks: list[Chunk]
    identity: str
    """Equal for equal content, whenever and wherever it was saved."""

    def __init__(self, head: Manifest) -> None:
        self.name, self.version = head.name, head.version
        self.manifest_bytes = head.head_bytes + head.inline_bytes

    @abstractmethod
    def deliver(self, target: Parts, writer: Writer, overwrite: bool) -> int:
        """Its chunks must be durable there. Gives the bytes written."""


def read_parcel(parts: Parts, name: str, *, whole: bool) -> Parcel:
    """Unless it is read `whole`, with its small tensors, it can only be compared."""
    head, file = parts.manifests.verbatim(name) if whole else (parts.manifests.head(name), b"")
    return _Dataset(parts, head) if head.is_dataset else _Value(head, file)


class _Value(Parcel):
    """The manifest moves as it is, so the value keeps its version and its time."""

    def __init__(self, head: Manifest, file: bytes) -> None:
        super().__init__(head)
        self._file = file
        self.chunks = head.chunks
        self.identity = digest_of(head.inline_digest + head.table + head.document)

    def deliver(self, target: Parts, writer: Writer, overwrite: bool) -> int:
        assert self._file
        target.manifests.commit(writer, self.name, [self._file], overwrite, None)
        return len(self._file)


class _Dataset(Parcel):
    """What a reader would see. It arrives as a new generation, so that it appears all at once."""

    def __init__(self, parts: Parts, root: Manifest) -> None:
        super().__init__(root)
        self._generation, self._shards = parts.generations.visible(root)
        self._segments = [
            [parts.generations.segment(root.name, shard, n) for n in range(shard.segments)]
            for shard in self._shards
        ]
        by_shard = [
            [chunk for part in segments for chunk in part.chunks] + shard.chunks
            for shard, segments in zip(self._shards, self._segments, strict=True)
        ]
        self.chunks = [chunk for chunks in by_shard for chunk in chunks]
        states = [(shard.count, shard.sealed, shard.error) for shard in self._shards]
        self.identity = digest_of(manifest.encode_json([self._generation.spec, states, by_shard]))

    def deliver(self, target: Parts, writer: Writer, overwrite: bool) -> int:
        complete = all(shard.sealed for shard in self._shards)
        generation = self._generation._replace(id=os.urandom(16).hex(), complete=complete)
        files: dict[str, bytes] = {}
        for original, segments in zip(self._shards, self._segments, strict=True):
            shard = replace(original, generation=generation.id)
            for number, part in enumerate(segments):
                packs = datasets.decode_packs(part)
                frozen = replace(shard, segments=number, packs=packs, chunks=part.chunks)
                files[shard.segment_name(number)] = datasets.encode_segment(frozen)
            if shard.version is not None:
                files[shard.name] = datasets.encode_shard(shard)
        for name, file in files.items():
            target.generations.manifests.commit(writer, name, [file], True, None)
        root = target.generations.commit_root(writer, self.name, [generation], overwrite, None)
        return root.head_bytes + sum(map(len, files.values()))
