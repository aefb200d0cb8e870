"""Stores the chunks of a transaction, through the engine.

In a directory, content in host memory is patched in one batch and written in another, and so is
each batch that is staged from a GPU. Every other part is stored alone, from a private copy. That
applies to strided arrays, chunks whose files need repair, and all writes to a bucket or under a
lease.
"""

from collections.abc import Iterable
from functools import partial

from casstore._backends.base import Writer
from casstore._backends.directory_writer import DirectoryWriter
from casstore._engine.jobs import Folder, Write
from casstore._format import digests
from casstore._format.chunks import Chunk
from casstore._repository.objects.chunks import Chunks
from casstore._repository.objects.patching import Patcher, Revision
from casstore._repository.objects.sources import Part, store_in_batches
from casstore._runtime.memory import Memory
from casstore._runtime.operations import count_dedup_hit
from casstore._runtime.progress import advance

_ROUND_CHUNKS = 512  # bounds the patches in memory and the files in tmp/


class ChunkStorer:
    def __init__(self, chunks: Chunks, writer: Writer) -> None:
        self._chunks, self._writer = chunks, writer
        self._patcher = Patcher(chunks, writer)
        self.limit_patches = self._patcher.limit
        self._claims: dict[str, object] = {}
        """The digests that this transaction has stored, or that one of its threads is storing."""
        self._written: set[str] = set()

    def store(self, parts: list[Part]) -> list[Chunk]:
        """Store each part, whole or as a patch, unless the store has it already."""
        chunks = []
        for first in range(0, len(parts), _ROUND_CHUNKS):
            chunks += self._store_round(parts[first : first + _ROUND_CHUNKS])
        return chunks

    def count_dedup_hits(self, chunks: Iterable[Chunk]) -> None:
        """Log a dedup hit for each chunk, except for the first use of one that was written."""
        for chunk in chunks:
            if chunk.digest in self._written:
                self._written.remove(chunk.digest)
            else:
                count_dedup_hit()

    def _store_round(self, parts: list[Part]) -> list[Chunk]:
        promising, stored = self._patcher.survey(parts), dict[Part, Chunk]()
        batched: dict[Part, Chunk | None] = {}
        if (target := self._chunks.batch_target(self._writer)) is not None:
            batched = store_in_batches(parts, partial(self._store_batch, *target, promising))
            stored = {part: chunk for part, chunk in batched.items() if chunk is not None}

        def store_alone(part: Part) -> None:
            stored[part] = self._store_alone(part, part in promising and part not in batched)
            if part not in batched:  # the engine has reported the others' progress
                advance(part.size)

        self._chunks.backend.parallel_map(
            store_alone, [part for part in parts if part not in stored]
        )
        return self._patcher.finish([stored[part] for part in parts])

    def _store_batch(
        self,
        writer: DirectoryWriter,
        folder: Folder,
        promising: set[Part],
        contents: dict[Part, Memory],
    ) -> dict[Part, Chunk]:
        patched = self._patch_batch({p: each for p, each in contents.items() if p in promising})
        whole = {p: each for p, each in contents.items() if p not in patched}
        return patched | self._write_batch(writer, folder, whole)

    def _patch_batch(self, contents: dict[Part, Memory]) -> dict[Part, Chunk]:
        revisions = {p: Revision(each, p.base, p.width) for p, each in contents.items() if p.base}
        found = zip(revisions, self._patcher.patch(list(revisions.values())), strict=True)
        stored = {part: chunk for part, chunk in found if chunk is not None}
        for part, chunk in stored.items():
            if self._claim(chunk) and chunk != part.base:
                self._written.add(chunk.digest)
        advance(sum(part.size for part in stored))
        return stored

    def _write_batch(
        self, writer: DirectoryWriter, folder: Folder, contents: dict[Part, Memory]
    ) -> dict[Part, Chunk]:
        """Store parts whole. Return the chunks of the parts that need no further work."""
        if not contents:
            return {}
        jobs = [
            Write(
                memory,
                part.width,
                writer.staging.reserve(),
                part.base.digest if part.base else None,
            )
            for part, memory in contents.items()
        ]
        results = writer.write_objects(jobs, folder, compress=self._chunks.compress, counted=True)
        paths = {}
        for job, (chunk, suffix) in zip(jobs, results, strict=True):
            if suffix is None:
                writer.staging.forget(job.location)
            elif self._claim(chunk):
                paths[job.location] = digests.path_of(self._chunks.tree, chunk.digest, suffix)
                self._written.add(chunk.digest)
        writer.add_written(paths)

        # The engine wrote no file for the others: they equal their base, or have a file already.
        chunks = {part: chunk for part, (chunk, _) in zip(contents, results, strict=True)}
        unchanged, found = list[Chunk](), dict[Chunk, Memory]()
        for part, chunk in chunks.items():
            if chunk.digest in self._claims:
                continue
            if part.base is not None and part.base.patches and part.base == chunk:
                unchanged.append(part.base)
            else:
                found[chunk] = contents[part]
        for chunk in self._patcher.reuse(unchanged) | self._chunks.adopt_valid(writer, found):
            self._claim(chunk)
        return {part: chunk for part, chunk in chunks.items() if chunk.digest in self._claims}

    def _store_alone(self, part: Part, is_promising: bool) -> Chunk:
        with part.source.chunk(part.start, part.size) as (chunk, data):
            if not self._claim(chunk):
                return chunk
            base = part.base
            if base is not None and base.patches and base == chunk and self._patcher.reuse([base]):
                return chunk
            is_patched = False
            if base is not None and is_promising and base != chunk:
                is_patched = any(self._patcher.patch([Revision(data, base, part.width, chunk)]))
            if is_patched or self._chunks.add(self._writer, chunk.digest, data.data, part.width):
                self._written.add(chunk.digest)
        return chunk

    def _claim(self, chunk: Chunk) -> bool:
        """Return whether this is the first claim of a chunk. The first claimant must store it.

        Chunks repeat within a value, for example in tied weights and zeroed moments.
        """
        claim = object()
        return self._claims.setdefault(chunk.digest, claim) is claim
