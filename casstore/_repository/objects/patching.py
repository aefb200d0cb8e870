"""Stores a chunk as a patch against an earlier version of it, where that is clearly smaller."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from casstore._backends.base import Writer
from casstore._engine import engine
from casstore._engine.jobs import Check, Diff, Diffed, Read, raise_errors
from casstore._format.checksums import summary
from casstore._format.chunks import Chunk, Patch, Recipe, objects_of, sample_of
from casstore._format.frames import WIDTHS
from casstore._format.tree import Node, Path, tensors_in
from casstore._repository.objects.chunks import Chunks
from casstore._repository.objects.reading import ChunkReader, ignoring_damage
from casstore._repository.objects.sources import Part
from casstore._runtime.buffers import second_scratch
from casstore._runtime.memory import Memory
from casstore._runtime.threads import cpu_concurrency

MOST_PATCHES = 16
_WORTH_PATCHING = 0.75  # as a share of the chunk's size if stored whole
# Shares of the chunk's size:
_MOST_PATCH_SHARE = 1 / 8  # the limit on a recipe's patches together
_LASTING_PATCH_SHARE = 5  # that limit where `Base` asks for the least space
_WORTH_MERGING = 1 / 16  # the limit on one patch that replaces a full recipe's
_SURELY_WORTH_IT = 1 / 64  # below this, a patch is not compared with compression

_PROBE_STRIDE, _PROBES = 5, 4  # 4 probes meet each of up to 4 alternating kinds of tensor
_PACKED_BYTES = 128 << 10  # a larger patch has a file to itself
_PACK_BYTES = 512 << 10
_HELD_BYTES = 2 << 20  # patches held for each core before large ones are written


class Base(str):
    """The name of a base that its owner will prune, so that large patches would cost space.

    A chunk's patches together may have `share` of its size. The tensors below the `lasting` keys
    will stay, so they get longer recipes than usual.
    """

    share: float
    lasting: list[Path]

    def __new__(cls, name: str, share: float, lasting: list[Path]) -> Self:
        base = super().__new__(cls, name)
        base.share, base.lasting = share, lasting
        return base

    def __reduce__(self) -> tuple[type, tuple[str, float, list[Path]]]:
        return Base, (self[:], self.share, self.lasting)


class Revision(NamedTuple):
    """New content, and the stored version that it may be a patch against."""

    content: Memory
    base: Chunk
    width: int | None
    chunk: Chunk | None = None
    """The content's hashes, if it is a private copy.

    None if the caller may still be changing it.
    """


@dataclass(slots=True)
class _NewPatch:
    data: bytes
    applies_to: bytes
    placed: Patch | None = None


class _Draft(NamedTuple):
    """A recipe whose newest patches may not be stored yet."""

    base: Chunk
    merged: _NewPatch | None = None
    step: _NewPatch | None = None


class _Outcome(NamedTuple):
    """A patch that is small enough, with the hashes of the old and the new version."""

    old: Chunk
    new: Chunk | None
    patch: bytes


class Patcher:
    """Makes and stores the patches of one transaction. Several threads may use it."""

    def __init__(self, chunks: Chunks, writer: Writer) -> None:
        self._chunks = chunks.checking()  # bases are verified even with verify=False
        self._writer = writer
        self._reader = ChunkReader(self._chunks)
        self._is_valid: dict[str, bool] = {}
        self._drafts: dict[Chunk, _Draft] = {}
        self._recipes: dict[Chunk, Recipe] = {}
        self._shares: dict[str, float] = {}  # the limits from `Base`, by the base chunk's digest

    # Choosing what to patch

    def limit(self, base: Base, value: Node) -> None:
        """Apply a base's limits to the patches against the chunks of its value."""
        for path, tensor in tensors_in(value):
            is_lasting = any(path[: len(key)] == key for key in base.lasting)
            share = _LASTING_PATCH_SHARE if is_lasting else min(base.share, _WORTH_PATCHING)
            self._shares |= {chunk.digest: share for chunk in tensor.chunks}

    def _largest_patch(self, base: Chunk) -> float:
        return min(self._shares.get(base.digest, 1), _WORTH_PATCHING)

    def _room(self, base: Chunk) -> float:
        """Return how many bytes all patches of a recipe that continues `base` may have."""
        return self._shares.get(base.digest, math.inf) * base.size

    def _is_full(self, chunk: Chunk) -> bool:
        """Return whether one more patch would make the chunk's recipe too slow to load."""
        is_lasting = self._shares.get(chunk.digest) == _LASTING_PATCH_SHARE
        most = _LASTING_PATCH_SHARE if is_lasting else _MOST_PATCH_SHARE
        return len(chunk.patches) >= MOST_PATCHES or _patch_bytes(chunk) > most * chunk.size

    def survey(self, parts: list[Part]) -> set[Part]:
        """Return the parts for which reading the base is likely to be worthwhile.

        A sample of every fifth part is tried first, and parts inside a long run without gain are
        ruled out. Adam's moments form such runs, and sampling each would slow their save.
        """
        if not (bases := {part: part.base for part in parts if part.base is not None}):
            return set()
        probes = list(bases)[::_PROBE_STRIDE]
        promising = self._try_samples({part: bases[part] for part in probes})
        found, others = [part in promising for part in probes], {}
        for at, (part, base) in enumerate(bases.items()):
            first = min(max(at // _PROBE_STRIDE - _PROBES // 2 + 1, 0), len(found) - _PROBES)
            if first >= 0 and not any(found[first : first + _PROBES]) and not base.patches:
                continue
            if at % _PROBE_STRIDE:
                others[part] = base
        return promising | self._try_samples(others)

    def _try_samples(self, bases: dict[Part, Chunk]) -> set[Part]:
        """Return the parts whose recipe has room, or whose sample gives a small patch."""
        promising = {
            part for part, base in bases.items() if base.patches and not self._is_full(base)
        }
        reads = {}
        for part, base in bases.items():
            if part not in promising:
                sample = sample_of(part.size)
                old = np.empty(sample.stop - sample.start, np.uint8)
                reads[part] = Read(base.whole, old, sample.start, sample.stop)
        unchecked = ChunkReader(self._chunks, Check.NOTHING)
        if not (tried := list(compress(reads, unchecked.try_reading(list(reads.values()))))):
            return promising
        samples, jobs = [_sample_of(part) for part in tried], []
        for part, new in zip(tried, samples, strict=True):
            most = _WORTH_MERGING if bases[part].patches else self._largest_patch(bases[part])
            jobs.append(Diff(reads[part].out, new, _number_bytes(part.width), int(most * new.size)))
        results = engine.diff(jobs, {}, Check.NOTHING, sum(job.limit for job in jobs))
        patches = [each.patch if isinstance(each, Diffed) else None for each in results]
        widths = [part.width for part in tried]
        verdicts = self._beat_compression(patches, samples, widths, [bases[p] for p in tried])
        return promising.union(compress(tried, verdicts))

    def _beat_compression(
        self,
        patches: list[bytes | None],
        contents: list[Memory],
        widths: list[int | None],
        bases: list[Chunk],
    ) -> list[bool]:
        """Return whether each patch is clearly smaller than its content stored whole."""
        verdicts, trials = [patch is not None for patch in patches], {}
        for number, (patch, content) in enumerate(zip(patches, contents, strict=True)):
            if patch and self._chunks.compress and len(patch) > _SURELY_WORTH_IT * content.size:
                sample = bytes(content.data[sample_of(content.size)])
                trials[number] = sample, len(patch) / content.size
        jobs = [(sample, widths[number]) for number, (sample, _) in trials.items()]
        for number, alone in zip(trials, engine.encode(jobs) if jobs else [], strict=True):
            sample, share = trials[number]
            verdicts[number] = share <= self._largest_patch(bases[number]) * alone.size / len(
                sample
            )
        return verdicts

    # Making patches

    def reuse(self, bases: list[Chunk]) -> set[Chunk]:
        """Keep the recipes of unchanged chunks. Return the chunks whose recipes are valid."""
        return self._keep({base: _Draft(base) for base in bases})

    def patch(self, revisions: list[Revision]) -> list[Chunk | None]:
        """Store content as patches. Return each chunk, or None if it must be stored whole."""
        jobs = [
            Diff(
                base,
                new,
                _number_bytes(width),
                int(self._largest_patch(base) * new.size),
                chunk is None,
            )
            for new, base, width, chunk in revisions
        ]
        stored: list[Chunk | None] = [None] * len(jobs)
        for outcomes in self._diff(jobs):
            chunks = {
                n: chunk for n, at in outcomes.items() if (chunk := revisions[n].chunk or at.new)
            }
            steps = {chunk: (revisions[n], outcomes[n]) for n, chunk in chunks.items()}
            kept = self._keep(self._draft(steps))
            for number, chunk in chunks.items():
                stored[number] = chunk if chunk in kept else None
        return stored

    def _draft(self, steps: dict[Chunk, tuple[Revision, _Outcome]]) -> dict[Chunk, _Draft]:
        """Return a recipe for each chunk that is worth one. Full recipes are merged first."""
        drafts = {chunk: _Draft(at.old) for chunk, (_, at) in steps.items() if chunk == at.old}
        files = self._chunks.find_files([chunk for chunk in steps if chunk not in drafts])
        new = {chunk: steps[chunk] for chunk, found in files.items() if not found}
        verdicts = self._beat_compression(
            [outcome.patch for _, outcome in new.values()],
            [revision.content for revision, _ in new.values()],
            [revision.width for revision, _ in new.values()],
            [revision.base for revision, _ in new.values()],
        )
        merges = {}
        for chunk, (revision, (base, _, patch)) in compress(new.items(), verdicts):
            draft = _Draft(base, None, _NewPatch(patch, summary(base.checksums)))
            room = self._room(base) - len(patch)
            if self._is_full(base) or _patch_bytes(base) > room:
                width, limit = (
                    _number_bytes(revision.width),
                    int(min(_WORTH_MERGING * base.size, room)),
                )
                merges[chunk] = draft, Diff(base.whole, base, width, limit)
            else:
                drafts[chunk] = draft
        full = list(merges)
        for outcomes in self._diff([job for _, job in merges.values()]):
            for number, (whole, _, patch) in outcomes.items():
                merged = _NewPatch(patch, summary(whole.checksums)) if patch else None
                drafts[full[number]] = merges[full[number]][0]._replace(base=whole, merged=merged)
        return drafts

    def _diff(self, jobs: list[Diff]) -> Iterator[dict[int, _Outcome]]:
        """Run the jobs in batches, and yield the patches of each batch by their job numbers.

        A job whose base is damaged, or whose patch is too large, has no outcome.
        """
        folder = self._chunks.backend.folder(self._chunks.tree)
        pending, alone = dict[int, Chunk](), dict[int, Chunk]()
        for number, job in enumerate(jobs):
            assert isinstance(job.old, Chunk)
            (pending if folder and job.old.checksums else alone)[number] = job.old
        budget = _HELD_BYTES * min(cpu_concurrency(), 8)
        while folder and pending:
            batch, outcomes = list(pending), {}
            results = engine.diff([jobs[n] for n in batch], folder, self._chunks.check, budget)
            for number, result in zip(batch, results, strict=True):
                if isinstance(result, Diffed):
                    if (old := pending.pop(number)) and result.patch is not None:
                        outcomes[number] = _Outcome(old, result.chunk, result.patch)
                elif result is not None:
                    alone[number] = pending.pop(number)
            yield outcomes
        for number, old in alone.items():
            if (outcome := self._diff_alone(jobs[number], old)) is not None:
                yield {number: outcome}

    def _diff_alone(self, job: Diff, base: Chunk) -> _Outcome | None:
        """Run one job on versions that are read through Python, so that any damage is recorded."""
        with ignoring_damage(), second_scratch(base.size) as old:
            self._reader.read(Read.whole(base, old))
            if not base.checksums:
                base = replace(base, checksums=engine.checksums([old.data])[0])
            if isinstance(new := job.new, Chunk):
                self._reader.read(Read.whole(new, new := np.empty(base.size, np.uint8)))
            [result] = engine.diff([job._replace(old=old, new=new)], {}, Check.NOTHING, 0)
            raise_errors([result])
            if isinstance(result, Diffed) and result.patch is not None:
                return _Outcome(base, result.chunk, result.patch)
        return None

    # Storing them

    def _keep(self, drafts: dict[Chunk, _Draft]) -> set[Chunk]:
        """Adopt the objects that each recipe references.

        Return the chunks whose objects are valid.
        """
        needed = objects_of(draft.base for draft in drafts.values())
        unseen = dict.fromkeys(each for each in needed if each.digest not in self._is_valid)
        valid = self._chunks.adopt_valid(self._writer, unseen)
        self._is_valid |= {each.digest: each in valid for each in unseen}
        kept = set(drafts)
        if bad := {each for each in needed if not self._is_valid[each.digest]}:
            kept = {chunk for chunk in kept if bad.isdisjoint(objects_of([drafts[chunk].base]))}
        large = []
        for chunk, draft in drafts.items():
            if chunk in kept and self._drafts.setdefault(chunk, draft) is draft:
                new = filter(None, (draft.merged, draft.step))
                large += [[each] for each in new if len(each.data) > _PACKED_BYTES]
        self._store_packs(large)
        return kept

    def finish(self, chunks: list[Chunk]) -> list[Chunk]:
        """Store the pending patches in the order of `chunks`.

        Return the chunks with their recipes.
        """
        if not (self._drafts or self._recipes):
            return chunks
        drafts = {each: self._drafts.pop(each) for each in chunks if each in self._drafts}
        # Merged patches get their own packs, because a reader that has the base does not need them.
        packs = _packed(each.merged for each in drafts.values())
        self._store_packs(packs + _packed(each.step for each in drafts.values()))
        for chunk, (base, *new) in drafts.items():
            if patches := base.patches + tuple(each.placed for each in new if each and each.placed):
                self._recipes[chunk] = Recipe(base.whole, patches)
        return [
            Chunk(each.digest, each.size, each.checksums, self._recipes.get(each))
            for each in chunks
        ]

    def _store_packs(self, packs: list[list[_NewPatch]]) -> None:
        datas = [b"".join(each.data for each in members) for members in packs]
        for members, pack in zip(packs, self._chunks.add_raw(self._writer, datas), strict=True):
            start = 0
            for each in members:
                each.placed, each.data = Patch(pack, start, len(each.data), each.applies_to), b""
                start += each.placed.size


def _patch_bytes(chunk: Chunk) -> int:
    return sum([patch.size for patch in chunk.patches])


def _number_bytes(width: int | None) -> int:
    return width if width in WIDTHS else 1


def _sample_of(part: Part) -> Memory:
    sample = sample_of(part.size)
    if (memory := part.memory) is not None:
        return memory[sample]
    out = np.empty(sample.stop - sample.start, np.uint8)
    part.source.read_into(out, part.start + sample.start)
    return out


def _packed(new: Iterable[_NewPatch | None]) -> list[list[_NewPatch]]:
    packs: list[list[_NewPatch]] = []
    room = 0
    for each in new:
        if each is not None and each.placed is None:
            if len(each.data) > room:
                packs.append([])
                room = _PACK_BYTES
            packs[-1].append(each)
            room -= len(each.data)
    return packs
