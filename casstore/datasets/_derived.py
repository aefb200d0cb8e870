"""Datasets that are made of the elements of others: selections and mixtures."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import reduce
from itertools import accumulate
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casstore._core import Job, Pack, limits
from casstore.datasets import _specs
from casstore.datasets._errors import SpecError
from casstore.datasets._indexing import listed_indexes
from casstore.datasets._open_packs import Located, OpenPack, Record
from casstore.datasets._orders import PackMap
from casstore.datasets._sequence import Elements
from casstore.errors import CorruptError

_MAX_REPEATED = 1 << 28

_Indexes = NDArray[np.int64]


class Selectable(Elements):
    """A dataset that `select` and `mix` take."""

    @property
    def spec(self) -> Any:
        raise NotImplementedError

    @property
    def meta(self) -> Any:
        raise NotImplementedError

    def _sources(self) -> "list[Selectable]":
        """Return the stored datasets that have the elements, as they are now."""
        return [self._copy()]

    def _in_sources(self, indexes: _Indexes) -> _Indexes:
        """Return where some elements are in the concatenation of the sources."""
        return indexes

    def select(self, indexes: Any) -> "DerivedDataset":
        """Return a dataset of the elements at `indexes`, in that order. No element is read.

        `indexes` is a slice, or a list, range, array or tensor of ints, which may repeat.
        """
        sources = self._sources()
        return DerivedDataset(sources, self._in_sources(_checked_indexes(indexes, len(self))))


class _Picks:
    """Maps indexes into the concatenation of some views. With no `indexes`, it is all of that."""

    complete = True

    def __init__(self, views: list[PackMap], indexes: _Indexes | None) -> None:
        self._views, self.indexes = views, indexes
        self.starts = [0, *accumulate(view.length for view in views)]
        self.length = self.starts[-1] if indexes is None else len(indexes)
        self.owners: dict[str, int] = {}
        """For each pack that `pack_numbers` has returned, the number of a view that has it."""

    def locate(self, index: int) -> tuple[int, int]:
        """Return the number of an element's view, and its index there."""
        index = index if self.indexes is None else self.indexes.item(index)
        number = bisect_right(self.starts, index) - 1
        return number, index - self.starts[number]

    def pack_numbers(self, limit: int) -> tuple[list[Pack], NDArray[np.unsignedinteger[Any]]]:
        packs: list[Pack] = []
        numbers = np.empty(self.starts[-1], np.uint32)
        for number, view in enumerate(self._views):
            own, pack_of = view.pack_numbers(view.length)
            numbers[self.starts[number] : self.starts[number + 1]] = pack_of + np.uint32(len(packs))
            self.owners |= dict.fromkeys((pack.chunk.digest for pack in own), number)
            packs += own
        picked = numbers[:limit] if self.indexes is None else numbers[self.indexes[:limit]]
        is_used = np.bincount(picked, minlength=len(packs)) > 0
        renumbered: Any = (np.cumsum(is_used) - is_used).astype(np.min_scalar_type(len(packs)))
        return [packs[number] for number in np.flatnonzero(is_used)], renumbered[picked]


class DerivedDataset(Selectable):
    """The result of `Dataset.select` or `mix`, which is read as a `Dataset` is.

    It is never stored, and later changes to its sources do not affect it.
    """

    _view: _Picks

    def __init__(self, sources: list[Selectable], indexes: _Indexes | None) -> None:
        self._stored = sources
        self._view = _Picks([source._view for source in sources], indexes)
        self._concurrency = max(source._concurrency for source in sources)

    def __repr__(self) -> str:
        return f"<DerivedDataset: {len(self):,} elements>"

    @property
    def spec(self) -> Any:
        """The spec that fits the elements of all sources. It is `object` if they differ in kind."""
        specs = [spec for source in self._stored if (spec := source.spec) is not None]
        try:
            return reduce(_specs.widen, specs) if specs else None
        except SpecError:
            return object

    @property
    def meta(self) -> Any:
        """The metadata of the sources if all have the same, and otherwise None."""
        first, *others = (source.meta for source in self._stored)
        return first if all(other == first for other in others) else None

    def _sources(self) -> list[Selectable]:
        return self._stored

    def _in_sources(self, indexes: _Indexes) -> _Indexes:
        return indexes if self._view.indexes is None else self._view.indexes[indexes]

    def _locate(self, index: int) -> Located:
        number, index = self._view.locate(index)
        return self._stored[number]._locate(index)

    def _record(self, index: int) -> Record:
        number, index = self._view.locate(index)
        return self._stored[number]._record(index)

    def _fetch(self, indexes: Sequence[int], held: Mapping[str, Job[OpenPack]]) -> list[Record]:
        places = [self._view.locate(index) for index in indexes]
        wanted: dict[int, list[int]] = {}
        for number, index in places:
            wanted.setdefault(number, []).append(index)
        fetched = {n: iter(self._stored[n]._fetch(own, held)) for n, own in wanted.items()}
        return [next(fetched[number]) for number, _ in places]

    def _prefetch(self, pack: Pack) -> OpenPack:
        return self._stored[self._view.owners[pack.chunk.digest]]._prefetch(pack)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except CorruptError as error:
            for source in self._stored:  # one that was replaced raises DatasetError instead
                try:
                    with source._reading():
                        raise error
                except CorruptError:
                    if len(self._stored) == 1:
                        raise
            raise


def _checked_indexes(indexes: Any, length: int) -> _Indexes:
    if isinstance(indexes, slice):
        indexes = range(length)[indexes]
    if isinstance(indexes, range):
        _check_bounds([indexes[0], indexes[-1]] if indexes else [], length)
        array = np.arange(indexes.start, indexes.stop, indexes.step, dtype=np.int64)
    elif isinstance(indexes, np.ndarray) and indexes.ndim == 1 and indexes.dtype.kind in "iu":
        _check_bounds([int(indexes.min()), int(indexes.max())] if indexes.size else [], length)
        array = indexes.astype(np.int64)
    elif (listed := listed_indexes(list(indexes) if type(indexes) is tuple else indexes)) is None:
        raise TypeError(
            "select takes a slice, or a list, range, array or tensor of ints, "
            f"not {type(indexes).__name__}"
        )
    else:
        _check_bounds([min(listed), max(listed)] if listed else [], length)
        array = np.array(listed, np.int64)
    array[array < 0] += length
    return array


def _check_bounds(extremes: list[int], length: int) -> None:
    for index in extremes:
        if not -length <= index < length:
            raise IndexError(f"index {index} is out of range for {length} elements")


def mix(
    datasets: Iterable[Selectable], *, weights: Iterable[float] | None = None
) -> DerivedDataset:
    """Return one dataset with the elements of several, which may be in different stores.

    Without `weights`, it is their concatenation. With `weights`, each dataset has that share of the
    elements, spread evenly. The result is as short as it can be with every element in it, so the
    datasets that are too small for their share repeat. A weight of 0 leaves a dataset out.
    """
    if isinstance(datasets, Elements):
        raise TypeError("mix takes a list of datasets, not one dataset")
    if not (parts := list(datasets)):
        raise ValueError("mix needs at least one dataset")
    for part in parts:
        if not isinstance(part, Selectable):
            raise TypeError(f"mix takes a list of Dataset objects, not of {type(part).__name__}")
        if not part._view.complete:
            raise ValueError(f"{part!r} is unfinished: wait for it, or select some of its elements")
    if weights is None and not any(isinstance(part, DerivedDataset) for part in parts):
        return DerivedDataset([part._copy() for part in parts], None)
    lengths = [len(part) for part in parts]
    counts = lengths if weights is None else _counts(lengths, list(weights))
    sources, picks = _Sources(), []
    for part, length, count in zip(parts, lengths, counts, strict=True):
        rounds, rest = divmod(count, length or 1)
        # Spread a partial repeat over the dataset, whose elements may be sorted.
        repeats = np.tile(np.arange(length), rounds), np.arange(rest) * length // (rest or 1)
        picks.append(sources.add(part, np.concatenate(repeats)))
    indexes = np.concatenate(picks)
    if weights is not None:
        times = np.concatenate([(np.arange(count) + 0.5) / (count or 1) for count in counts])
        indexes = indexes[np.argsort(times, kind="stable")]
    return DerivedDataset(sources.stored, indexes)


class _Sources:
    """The sources of a mixture. Selections of one dataset share its entry, and so its packs."""

    def __init__(self) -> None:
        self.stored: list[Selectable] = []
        self._starts: dict[int, int] = {}
        self._length = 0

    def add(self, part: Selectable, indexes: _Indexes) -> _Indexes:
        """Add the sources of `part`, and return where its `indexes` are in all sources."""
        old_starts, shifts = [0], []
        for source in part._sources():
            if (start := self._starts.get(id(source._view))) is None:
                start = self._starts[id(source._view)] = self._length
                self.stored.append(source)
                self._length += len(source)
            shifts.append(start - old_starts[-1])
            old_starts.append(old_starts[-1] + len(source))
        indexes = part._in_sources(indexes)
        shift: _Indexes = np.array(shifts)[np.searchsorted(old_starts, indexes, "right") - 1]
        return indexes + shift


def _counts(lengths: list[int], weights: list[Any]) -> list[int]:
    """Return how many elements each dataset gives to a mixture."""
    if len(weights) != len(lengths):
        raise ValueError(f"mix has {len(lengths)} datasets, but {len(weights)} weights")
    numbers = [weight.item() if hasattr(weight, "item") else weight for weight in weights]
    if not all(isinstance(number, Real) and not isinstance(number, bool) for number in numbers):
        raise TypeError(f"weights must be numbers, not {numbers}")
    if not (all(math.isfinite(number) and number >= 0 for number in numbers) and any(numbers)):
        raise ValueError(f"weights must be finite, at least 0, and not all 0, but are {numbers}")
    pairs = list(zip(lengths, map(Fraction, numbers), strict=True))
    if any(weight and not length for length, weight in pairs):
        raise ValueError("an empty dataset cannot have a share of a mixture: give it the weight 0")
    scale = max(length / weight for length, weight in pairs if weight)
    counts = [round(scale * weight) for _, weight in pairs]
    repeated = sum(counts) - sum(lengths)
    limits.enforce("the number of elements that these weights repeat", repeated, _MAX_REPEATED)
    return counts
