"""A dataset as it stood at one moment."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

from casstore._core import Flattened, Generation, ReplacedError, Repository, Shard, parsing, rebuild
from casstore.datasets import _specs
from casstore.datasets._errors import DatasetError
from casstore.errors import CorruptError


def encode_meta(meta: Any) -> Any:
    return Flattened.of(None, meta).meta_json()


def decode_meta(encoded: Any) -> Any:
    with parsing("a dataset's metadata"):
        return rebuild(Flattened.from_meta_json(encoded).meta)


def widest_spec(name: str, generation: Generation, shards: Sequence[Shard]) -> Any:
    """The spec of a generation's elements, and of those that it is appended to."""
    stored = [spec for spec in (generation.spec, *(s.spec for s in shards)) if spec is not None]
    with parsing(f"the spec of {name!r}"):
        return reduce(_specs.widen, map(_specs.decode, stored)) if stored else None


class Interleaving:
    """One element from each shard in turn, up to the first that an open shard has yet to write."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        # In a phase, the same shards take turns. It ends when one of them runs out.
        self._starts: list[int] = []
        self._phases: list[tuple[int, list[int]]] = []
        self.length = round_ = 0
        active = [n for n, shard in enumerate(shards) if shard.count or not shard.sealed]
        while active:
            self._starts.append(self.length)
            self._phases.append((round_, active))
            end = min(shards[n].count for n in active)
            self.length += (end - round_) * len(active)
            round_ = end
            active = [n for n in active if shards[n].count > end or not shards[n].sealed]
            if waiting := [turn for turn, n in enumerate(active) if shards[n].count == end]:
                self._starts.append(self.length)
                self._phases.append((round_, active))
                self.length += waiting[0]
                break

    def locate(self, index: int) -> tuple[int, int]:
        """The shard, and the position in it."""
        phase = bisect_right(self._starts, index) - 1
        first_round, active = self._phases[phase]
        round_, turn = divmod(index - self._starts[phase], len(active))
        return active[turn], first_round + round_

    def stretches(self, offset: int) -> Iterator[tuple[int, int, range]]:
        """In order, a shard, a position in it, and the indexes plus `offset` from there on."""
        bounds = pairwise([*self._starts, self.length])
        for (start, stop), (round_, active) in zip(bounds, self._phases, strict=True):
            for turn, shard in enumerate(active):
                yield shard, round_, range(offset + start + turn, offset + stop, len(active))


class Part:
    """One generation. It maps each of its indexes to a pack of a shard."""

    def __init__(
        self,
        name: str,
        generation: Generation,
        shards: Sequence[Shard],
        segments: Sequence[list[Any]],
    ) -> None:
        self.name = name
        self.generation = generation
        self.shards = shards
        self.segments = segments
        self.complete = all(shard.sealed for shard in shards)
        self.nbytes = sum(shard.nbytes for shard in shards)
        self._order = Interleaving(shards)
        self.length = self._order.length
        self._packs = [
            [pack for packs in (*frozen, shard.packs) for pack in packs]
            for shard, frozen in zip(shards, segments, strict=True)
        ]
        self._starts = [[0, *accumulate(p.elements for p in each)] for each in self._packs]
        if [starts[-1] for starts in self._starts] != [shard.count for shard in shards]:
            raise CorruptError(f"the packs of the dataset {name!r} do not add up to its length")

    @classmethod
    def read(
        cls,
        repository: Repository,
        name: str,
        generation: Generation,
        shards: Sequence[Shard],
        known: Sequence[list[Any]] | None = None,
    ) -> "Part":
        """Make a part, reading only the segments that are not `known`."""
        segments = []
        for shard, old in zip(shards, known or [[] for _ in shards], strict=True):
            numbers = range(len(old), shard.segments)
            new = [repository.generations.packs_in(name, shard, number) for number in numbers]
            segments.append(old + new)
        return cls(name, generation, shards, segments)

    def refreshed(self, repository: Repository) -> "Part":
        generations, name = repository.generations, self.name
        shards = [
            old if old.sealed else generations.head(name, self.generation, old.number)[0]
            for old in self.shards
        ]
        generation = generations.require_listed(name, self.generation.id)
        if [shard.version for shard in shards] == [shard.version for shard in self.shards]:
            return self
        # Not its `complete`, which may be newer than these heads.
        generation = self.generation._replace(meta=generation.meta)
        return self.read(repository, name, generation, shards, self.segments)

    def locate(self, index: int) -> tuple[Any, int]:
        """The pack of an element, and its position in that."""
        shard, position = (0, index) if len(self._packs) == 1 else self._order.locate(index)
        starts = self._starts[shard]
        at = bisect_right(starts, position) - 1
        return self._packs[shard][at], position - starts[at]

    def packs(self, offset: int, limit: int) -> list[tuple[Any, list[range]]]:
        """As `View.packs`, if this part's indexes start at `offset`."""
        found: dict[tuple[int, int], list[range]] = {}
        for shard, position, indexes in self._order.stretches(offset):
            starts, indexes = self._starts[shard], indexes[: bisect_left(indexes, limit)]
            while indexes:
                at = bisect_right(starts, position)
                count, position = starts[at] - position, starts[at]
                found.setdefault((shard, at - 1), []).append(indexes[:count])
                indexes = indexes[count:]
        return [(self._packs[shard][at], ranges) for (shard, at), ranges in found.items()]


class View:
    """A generation and those appended to it, in a row. It never changes, and pickles small."""

    def __init__(self, parts: Sequence[Part], whole: "View | None" = None) -> None:
        self._parts = parts
        self._is_whole = whole is None
        self._starts = [0, *accumulate(part.length for part in parts)]
        last = parts[-1]  # no other can be unfinished
        self.name, self.generation, self.complete = last.name, last.generation, last.complete
        self.shards = [shard for part in parts for shard in part.shards]
        self.length = self._starts[-1]
        self.nbytes = sum(part.nbytes for part in parts)
        metas = [part.generation.meta for part in (whole or self)._parts]
        self.encoded_meta = next((meta for meta in reversed(metas) if meta is not None), None)
        self.locate = last.locate if len(parts) == 1 else self._locate_among_parts

    @classmethod
    def read(cls, repository: Repository, root: Any, known: Sequence[Part] = ()) -> "View":
        old = {part.generation.id: part for part in known}
        return cls(
            [
                old.get(generation.id) or Part.read(repository, root.name, generation, shards)
                for generation, shards in repository.generations.visible(root)
            ]
        )

    def refreshed(self, repository: Repository) -> "View":
        """With what its writers have added since."""
        if self.complete or (last := self._parts[-1].refreshed(repository)) is self._parts[-1]:
            return self
        return View([*self._parts[:-1], last], None if self._is_whole else self)

    def grown(self, repository: Repository) -> "View":
        """With the appends that have been finished since, unless the dataset was replaced."""
        if not (self._is_whole and self.complete):
            return self
        root = repository.manifests.find(self.name)
        if self.generation.id not in [
            each.id for each in repository.generations.listed_in(root)[:-1]
        ]:
            return self
        with suppress(ReplacedError):
            view = self.read(repository, root, self._parts)
            if self._parts[-1] in view._parts:
                return view
        return self

    def each_shard(self) -> list["View"]:
        """For each shard's number, that shard of every part."""
        by_number: dict[int, list[Part]] = {}
        for part in self._parts:
            for shard, segments in zip(part.shards, part.segments, strict=True):
                alone = Part(self.name, part.generation, [shard], [segments])
                by_number.setdefault(shard.number, []).append(alone)
        return [View(parts, self) for parts in by_number.values()]

    def packs(self, limit: int) -> list[tuple[Any, list[range]]]:
        """The packs of the first `limit` elements with their indexes, by their first index."""
        parts = zip(self._parts, self._starts, strict=False)
        found = (each for part, offset in parts for each in part.packs(offset, limit))
        return sorted(found, key=lambda each: each[1][0].start)

    @property
    def spec(self) -> Any:
        specs = (widest_spec(self.name, part.generation, part.shards) for part in self._parts[::-1])
        return next((spec for spec in specs if spec is not None), None)

    def raise_failure(self) -> None:
        for shard in self._parts[-1].shards:
            if shard.error is not None:
                raise DatasetError(
                    f"the writer of shard {shard.number} of {self.name!r} failed: {shard.error}"
                )

    def _locate_among_parts(self, index: int) -> tuple[Any, int]:
        at = bisect_right(self._starts, index) - 1
        return self._parts[at].locate(index - self._starts[at])
