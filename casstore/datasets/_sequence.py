"""The reading methods that stored datasets share with selections and mixtures."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any, Literal, Self

from casstore._core import Job, Pack
from casstore.datasets import _stacking
from casstore.datasets._batches import Batches
from casstore.datasets._indexing import TorchDataset, listed_indexes
from casstore.datasets._open_packs import Located, OpenPack, Record
from casstore.datasets._orders import EpochPlan, PackMap
from casstore.datasets._waiting import Wait
from casstore.errors import CorruptError
from casstore.store import Framework


class Elements(TorchDataset):
    """A sequence of verified elements. Subclasses say where each index is."""

    _view: PackMap
    _concurrency: int
    """The number of requests to run at once. It is 1 if reads do not wait for a network."""

    def _locate(self, index: int) -> Located:
        """Return where an element is, without opening anything."""
        raise NotImplementedError

    def _record(self, index: int) -> Record:
        raise NotImplementedError

    def _fetch(self, indexes: Sequence[int], held: Mapping[str, Job[OpenPack]]) -> list[Record]:
        """Read records with concurrent requests. `held` has running `_prefetch` jobs by digest."""
        raise NotImplementedError

    def _prefetch(self, pack: Pack) -> OpenPack:
        raise NotImplementedError

    def _reading(self) -> AbstractContextManager[None]:
        """Return a context that tells damage from a dataset that has been replaced."""
        raise NotImplementedError

    def _waiting_for(self, length: int) -> Wait:
        """Return a wait that ends once there are `length` elements, or no more will come."""
        return Wait("", None, lambda: True)

    def _copy(self, **changes: Any) -> Self:
        """Return a copy that shares the open files, and that `refresh()` does not affect."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    def __len__(self) -> int:
        return self._view.length

    def __getitem__(self, index: Any) -> Any:
        """Return an element, or a list for a slice or for a list, array or tensor of indexes."""
        length = self._view.length
        if type(index) is not int or not 0 <= index < length:
            if isinstance(index, slice):
                return self.__getitems__(range(length)[index])
            if (indexes := listed_indexes(index)) is not None:
                return self.__getitems__(indexes)
            index = _checked_index(length, index)
        try:
            return _stacking.read_element(self, index, None)
        except CorruptError:
            with self._reading():
                raise

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Return several elements, for torch's `DataLoader`. Requests run in parallel."""
        if self._concurrency > 1 and hasattr(indices, "tolist"):
            indices = indices.tolist()
        if self._concurrency == 1 or not all(isinstance(index, Integral) for index in indices):
            return [self[index] for index in indices]
        indexes = [_checked_index(len(self), index) for index in indices]
        with self._reading():
            return _stacking.elements(self._fetch(indexes, {}), None, self._concurrency)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def batches(
        self,
        size: int,
        *,
        shuffle: bool | Literal["packs"] = False,
        seed: int = 0,
        epoch: int = 0,
        start: int = 0,
        limit: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        device: Any = None,
        framework: Framework | None = None,
    ) -> Batches:
        """Return one rank's prefetched batches of one epoch, for `for` or `async for`.

        `seed` and `epoch` decide the shuffle. `shuffle="packs"` mixes 32 packs at a time, so that
        each pack is fetched once. `start` is the number of the epoch's elements that all ranks
        together have already consumed. `limit` restricts the epoch to the first `limit` elements,
        and waits for them to be written.

        A batch has the structure of its elements, with the leaves stacked. With `collate`, a batch
        is `collate(elements)` instead. The result also works as the dataset of a torch `DataLoader`
        with `batch_size=None`.
        """
        plan = EpochPlan(size, shuffle, seed, epoch, start, limit, rank, world_size, drop_last)
        return Batches(self, plan, collate, device, framework)


def _checked_index(length: int, index: Any) -> int:
    if not -length <= (number := operator.index(index)) < length:
        raise IndexError(f"index {number} is out of range for {length} elements")
    return number % length
