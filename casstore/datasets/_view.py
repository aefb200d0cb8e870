"""An immutable view of a dataset, which maps each index to a position in a pack."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casstore._core import (
    Flattened,
    Generation,
    Generations,
    Manifest,
    Pack,
    ReplacedError,
    Shard,
    decode_packs,
    parsing,
    rebuild,
)
from casstore.datasets import _specs
from casstore.datasets._errors import DatasetError
from casstore.errors import CorruptError


def encode_meta(meta: Any) -> Any:
    return Flattened.of(None, meta).meta_json()


def decode_meta(encoded: Any) -> Any:
    with parsing("a dataset's metadata"):
        return rebuild(Flattened.from_meta_json(encoded).meta)


def widest_spec(name: str, generation: Generation, shards: Sequence[Shard]) -> Any:
    """Return the spec that fits a generation's elements and those that it is appended to."""
    stored = [spec for spec in (generation.spec, *(s.spec for s in shards)) if spec is not None]
    with parsing(f"the spec of {name!r}"):
        return reduce(_specs.widen, map(_specs.decode, stored)) if stored else None


class Interleaving:
    """The order of a generation: one element from each shard in turn.

    Sealed shards that have run out are skipped. The order ends at the first element that an open
    shard has not written yet.
    """

    def __init__(self, shards: Sequence[Shard]) -> None:
        # A phase is a series of rounds over the same shards. It ends when one of them runs out.
        self._starts: list[int] = []
        self._phases: list[tuple[int, list[int]]] = []
        self.length = round_number = 0
        active = [n for n, shard in enumerate(shards) if shard.count or not shard.sealed]
        while active:
            self._starts.append(self.length)
            self._phases.append((round_number, active))
            end = min(shards[n].count for n in active)
            self.length += (end - round_number) * len(active)
            round_number = end
            active = [n for n in active if shards[n].count > end or not shards[n].sealed]
            if waiting := [turn for turn, n in enumerate(active) if shards[n].count == end]:
                self._starts.append(self.length)
                self._phases.append((round_number, active))
                self.length += waiting[0]
                break

    def locate(self, index: int) -> tuple[int, int]:
        """Return the number of an element's shard, and its position in that shard."""
        phase = bisect_right(self._starts, index) - 1
        first_round, active = self._phases[phase]
        round_number, turn = divmod(index - self._starts[phase], len(active))
        return active[turn], first_round + round_number

    def strides(self, offset: int) -> Iterator[tuple[int, int, range]]:
        """Yield (shard, position, indexes) for each shard of each phase.

        `indexes` are those of the shard's elements from `position` on, each plus `offset`.
        """
        bounds = pairwise([*self._starts, self.length])
        for (start, stop), (round_number, active) in zip(bounds, self._phases, strict=True):
            for turn, shard in enumerate(active):
                yield shard, round_number, range(offset + start + turn, offset + stop, len(active))


class Concatenation:
    """The other order of a generation: shard after shard, up to the end of the first open one."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        last = next((n for n, shard in enumerate(shards) if not shard.sealed), len(shards))
        self._starts = [0, *accumulate(shard.count for shard in shards[: last + 1])]
        self.length = self._starts[-1]

    def locate(self, index: int) -> tuple[int, int]:
        shard = bisect_right(self._starts, index) - 1
        return shard, index - self._starts[shard]

    def strides(self, offset: int) -> Iterator[tuple[int, int, range]]:
        for shard, (start, stop) in enumerate(pairwise(self._starts)):
            yield shard, 0, range(offset + start, offset + stop)


class Part:
    """One generation of a view. `segments` has, for each shard, the packs of each segment."""

    def __init__(
        self,
        name: str,
        generation: Generation,
        shards: Sequence[Shard],
        segments: Sequence[list[list[Pack]]],
        interleave: bool = True,
    ) -> None:
        self.name, self.interleave = name, interleave
        self.generation = generation
        self.shards = shards
        self.segments = segments
        self.complete = all(shard.sealed for shard in shards)
        self.nbytes = sum(shard.nbytes for shard in shards)
        self._order = Interleaving(shards) if interleave else Concatenation(shards)
        self.length = self._order.length
        self._packs = [
            [pack for packs in (*segment_packs, shard.packs) for pack in packs]
            for shard, segment_packs in zip(shards, segments, strict=True)
        ]
        self._starts = [[0, *accumulate(p.elements for p in packs)] for packs in self._packs]
        if [starts[-1] for starts in self._starts] != [shard.count for shard in shards]:
            raise CorruptError(
                f"the dataset {name!r} is damaged: its packs do not add up to its length"
            )

    @classmethod
    def read(
        cls,
        generations: Generations,
        name: str,
        generation: Generation,
        shards: Sequence[Shard],
        interleave: bool,
        known: Sequence[list[list[Pack]]] | None = None,
    ) -> "Part":
        """Read a part. The segments in `known` are not read again."""
        segments = []
        for shard, old in zip(shards, known or [[] for _ in shards], strict=True):
            numbers = shard.segment_numbers[len(old) :]
            new = [decode_packs(generations.segment(name, shard, number)) for number in numbers]
            segments.append(old + new)
        return cls(name, generation, shards, segments, interleave)

    def refreshed(self, generations: Generations) -> "Part":
        name = self.name
        shards = [
            old if old.sealed else generations.shard(name, self.generation, old.number)
            for old in self.shards
        ]
        generation = generations.require_listed(name, self.generation.id)
        for old, new in zip(self.shards, shards, strict=True):
            if old.count and new.restarts != old.restarts:
                raise ReplacedError(f"shard {old.number} of {name!r} was written again")
        if [shard.version for shard in shards] == [shard.version for shard in self.shards]:
            return self
        # Take only the metadata from the root. Its `complete` may be newer than these heads.
        meta = self.generation.meta if generation.meta is None else generation.meta
        generation = self.generation._replace(meta=meta)
        return self.read(generations, name, generation, shards, self.interleave, self.segments)

    def locate(self, index: int) -> tuple[Pack, int]:
        """Return an element's pack, and its position in that pack."""
        shard, position = (0, index) if len(self._packs) == 1 else self._order.locate(index)
        starts = self._starts[shard]
        number = bisect_right(starts, position) - 1
        return self._packs[shard][number], position - starts[number]

    def packs(self, offset: int, limit: int) -> list[tuple[Pack, list[range]]]:
        """Return this part's share of `View.packs`. Its indexes start at `offset`."""
        ranges_of: dict[tuple[int, int], list[range]] = {}
        for shard, position, indexes in self._order.strides(offset):
            starts, indexes = self._starts[shard], indexes[: bisect_left(indexes, limit)]
            while indexes:
                number = bisect_right(starts, position) - 1
                count, position = starts[number + 1] - position, starts[number + 1]
                ranges_of.setdefault((shard, number), []).append(indexes[:count])
                indexes = indexes[count:]
        return [(self._packs[shard][n], ranges) for (shard, n), ranges in ranges_of.items()]


class View:
    """A generation and those appended to it, concatenated. It is immutable, and cheap to pickle.

    A view of a single shard takes its metadata from `whole`, the view of all shards.
    """

    def __init__(self, parts: Sequence[Part], whole: "View | None" = None) -> None:
        self._parts = parts
        self._is_whole = whole is None
        self._starts = [0, *accumulate(part.length for part in parts)]
        last = parts[-1]  # only the last part can be unfinished
        self.name, self.generation, self.complete = last.name, last.generation, last.complete
        self.shards = [shard for part in parts for shard in part.shards]
        self.length = self._starts[-1]
        self.nbytes = sum(part.nbytes for part in parts)
        metas = [part.generation.meta for part in (whole or self)._parts]
        self.encoded_meta = next((meta for meta in reversed(metas) if meta is not None), None)
        self.locate = last.locate if len(parts) == 1 else self._locate_among_parts

    @classmethod
    def read(
        cls, generations: Generations, root: Manifest, interleave: bool, known: Sequence[Part] = ()
    ) -> "View":
        old = {part.generation.id: part for part in known}
        visible = generations.visible(root, {id_: list(part.shards) for id_, part in old.items()})
        return cls(
            [
                old.get(generation.id)
                or Part.read(generations, root.name, generation, shards, interleave)
                for generation, shards in visible
            ]
        )

    def refreshed(self, generations: Generations) -> "View":
        """Return the view with the elements that its unfinished generation has gained."""
        if self.complete or (last := self._parts[-1].refreshed(generations)) is self._parts[-1]:
            return self
        return View([*self._parts[:-1], last], None if self._is_whole else self)

    def with_appends(self, generations: Generations) -> "View":
        """Return the view with the appends that have finished since. A rewrite is ignored."""
        if not (self._is_whole and self.complete):
            return self
        root = generations.find_root(self.name)
        finished = generations.listing_of(root).finished
        if root is None or not finished or finished[-1].id == self.generation.id:
            return self
        if finished[0].id == self._parts[0].generation.id:
            with suppress(ReplacedError):
                view = self.read(generations, root, self._parts[0].interleave, self._parts)
                if list(view._parts[: len(self._parts)]) == list(self._parts):
                    return view
        return self

    def shard_views(self) -> list["View"]:
        """Return a view for each shard number, with that shard of every part."""
        by_number: dict[int, list[Part]] = {}
        for part in self._parts:
            for shard, segments in zip(part.shards, part.segments, strict=True):
                alone = Part(self.name, part.generation, [shard], [segments])
                by_number.setdefault(shard.number, []).append(alone)
        return [View(parts, self) for parts in by_number.values()]

    def packs(self, limit: int) -> list[tuple[Pack, list[range]]]:
        """Return the packs of the first `limit` elements with their indexes, by first index."""
        parts = zip(self._parts, self._starts, strict=False)
        pairs = (pair for part, offset in parts for pair in part.packs(offset, limit))
        return sorted(pairs, key=lambda pair: pair[1][0].start)

    def pack_numbers(self, limit: int) -> tuple[list[Pack], NDArray[np.unsignedinteger[Any]]]:
        packs = self.packs(limit)
        numbers = np.empty(limit, np.min_scalar_type(len(packs)))
        for number, (_, ranges) in enumerate(packs):
            for indexes in ranges:
                numbers[indexes.start : indexes.stop : indexes.step] = number
        return [pack for pack, _ in packs], numbers

    @property
    def spec(self) -> Any:
        specs = (widest_spec(self.name, part.generation, part.shards) for part in self._parts[::-1])
        return next((spec for spec in specs if spec is not None), None)

    def raise_failure(self) -> None:
        """Raise `DatasetError` if the writer of a shard has failed."""
        for shard in self._parts[-1].shards:
            if shard.error is not None:
                raise DatasetError(
                    f"the writer of shard {shard.number} of {self.name!r} failed: {shard.error}"
                )

    def _locate_among_parts(self, index: int) -> tuple[Pack, int]:
        number = bisect_right(self._starts, index) - 1
        return self._parts[number].locate(index - self._starts[number])
