"""Reads a dataset."""

import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from typing import Any, Literal, Self

from casstore import AsyncStore, Store
from casstore._core import Bridge, Repository, Snapshot, check_name
from casstore.datasets import _specs
from casstore.datasets._batches import Batches
from casstore.datasets._errors import DatasetError, reporting_replacement, whole_number
from casstore.datasets._indexing import TorchDataset, listed_indexes
from casstore.datasets._orders import EpochPlan
from casstore.datasets._stacking import ElementReader
from casstore.datasets._view import View, decode_meta
from casstore.datasets._waiting import Wait
from casstore.errors import CorruptError, NotFoundError
from casstore.store import Framework

_HOP_BYTES = 1 << 20


class Dataset(TorchDataset):
    """A sequence of checked elements. It works as it is in a torch `DataLoader`.

    It stays as it was opened until `refresh()`, and an index never moves. While it is first being
    written, its length is the gap-free prefix.

    `spec` is checked against the stored one. `wait` waits for the dataset to exist. `timeout`
    bounds every wait's time without progress, in seconds.
    """

    def __init__(
        self,
        store: Store | AsyncStore,
        name: str,
        *,
        spec: Any = None,
        wait: bool = False,
        timeout: float | None = None,
    ) -> None:
        self._opening(store, name, spec, wait, timeout).block()

    @classmethod
    async def open_async(
        cls,
        store: Store | AsyncStore,
        name: str,
        *,
        spec: Any = None,
        wait: bool = False,
        timeout: float | None = None,
    ) -> Self:
        """The constructor, awaited."""
        dataset = cls.__new__(cls)
        await dataset._opening(store, name, spec, wait, timeout).sleep()
        return dataset

    def _opening(
        self, store: Store | AsyncStore, name: str, spec: Any, wait: bool, timeout: float | None
    ) -> Wait:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout is a number of seconds or None, not {timeout!r}")
        self._store, self._repository = store, Repository.of(store)
        self._elements = ElementReader(self._repository.chunks)
        self._wanted = None if spec is None else _specs.decode(_specs.encode(spec))
        self._timeout = timeout
        return Wait(
            f"the dataset {name!r}", timeout, partial(self._try_open, check_name(name), wait)
        )

    def _try_open(self, name: str, wait: bool) -> bool:
        def read(root: Snapshot) -> View:
            if not root.manifest.is_dataset:
                raise DatasetError(f"{name!r} is a value, not a dataset: read it with load()")
            return View.read(self._repository, root.manifest)

        try:
            self._adopt(self._repository.read(name, read, inline=False))
        except NotFoundError:
            if wait:
                return False
            raise NotFoundError(f"there is no dataset {name!r} in {self._store.location}") from None
        self._view.raise_failure()
        return True

    def _adopt(self, view: View) -> None:
        if self._wanted is not None and (stored := view.spec) is not None:
            _specs.require_fit(stored, self._wanted)
        self._view = view

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_repository": None, "_elements": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        repository = Repository.of(state["_store"])
        vars(self).update(state, _repository=repository, _elements=ElementReader(repository.chunks))

    def __repr__(self) -> str:
        state = "" if self.complete else " so far"
        return f"<Dataset {self._view.name!r}: {len(self):,} elements{state}>"

    @property
    def spec(self) -> Any:
        """What the elements look like. None while there is neither an element nor a given spec."""
        return self._view.spec

    @property
    def meta(self) -> Any:
        """What its writers gave as `meta=`, such as the names of its classes, or None."""
        return decode_meta(self._view.encoded_meta)

    @property
    def complete(self) -> bool:
        """Whether every shard was sealed at the last `refresh()`."""
        return self._view.complete

    @property
    def shards(self) -> list[Self]:
        """Each shard as a dataset of its own, for reading them in another order."""
        datasets = []
        for view in self._view.each_shard():
            datasets.append(dataset := object.__new__(type(self)))
            vars(dataset).update(vars(self), _view=view)
        return datasets

    def refresh(self) -> None:
        """See what has been written or appended since. Raises `DatasetError` if a writer failed."""
        self._catch_up()
        self._adopt(self._view.grown(self._repository))
        self._view.raise_failure()

    def _catch_up(self) -> None:
        with reporting_replacement():
            self._adopt(self._view.refreshed(self._repository))

    def _waiting_for(self, length: int) -> Wait:
        """A wait until there are that many elements, or the dataset is complete."""

        def ready() -> bool:
            if len(self) < length:
                self._catch_up()
            if len(self) < length:
                self._view.raise_failure()
            return len(self) >= length or self.complete

        what = f"the writers of {self._view.name!r}"
        return Wait(what, self._timeout, ready, lambda: [s.version for s in self._view.shards])

    def __len__(self) -> int:
        return self._view.length

    def __getitem__(self, index: Any) -> Any:
        """An element, or a list of them for a slice or a list of indexes."""
        view = self._view
        if type(index) is not int or not 0 <= index < view.length:
            if isinstance(index, slice):
                return self.__getitems__(range(view.length)[index])
            if (indexes := listed_indexes(index)) is not None:
                return self.__getitems__(indexes)
            index = _within(view.length, index)
        pack, position = view.locate(index)
        try:
            return self._elements.element(pack, position, view.nbytes)
        except CorruptError:
            with self._reading(view):
                raise

    @contextmanager
    def _reading(self, view: View) -> Iterator[None]:
        generations = self._repository.generations
        with reporting_replacement(), generations.reading(view.name, view.generation.id):
            yield

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Fetch several elements, for torch's `DataLoader`. On a bucket, the requests overlap."""
        view, elements = self._view, self._elements
        if not (elements.concurrency > 1 and all(isinstance(index, Integral) for index in indices)):
            return [self[index] for index in indices]
        places = [view.locate(_within(view.length, index)) for index in indices]
        with self._reading(view):
            fetched = elements.fetch(places, view.nbytes, {})
            return elements.elements(places, view.nbytes, None, fetched)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def follow(self, *, start: int = 0) -> "_Following":
        """The elements from `start` on as they come, until every shard is sealed.

        For `for` and `async for`. A writer's failure is raised after what was written before it.
        """
        return _Following(self, whole_number("start", start))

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
        """One rank's batches of one epoch, fetched ahead, for `for` and `async for`.

        `seed` and `epoch` fix the shuffle. `shuffle="packs"` mixes 32 packs at a time, so that each
        is fetched once. `start` counts the epoch's elements that all ranks together have consumed.
        `limit` makes the epoch the first `limit` elements, and waits for them. A batch has its
        elements' structure with the leaves stacked, or is what `collate` makes of the list of them.

        The result is also a dataset for a torch `DataLoader` with `batch_size=None`.
        """
        plan = EpochPlan(size, shuffle, seed, epoch, start, limit, rank, world_size, drop_last)
        return Batches(self, plan, collate, device, framework)


def _within(length: int, index: Any) -> int:
    if not -length <= (number := operator.index(index)) < length:
        raise IndexError(f"index {number} is out of range for {length} elements")
    return number % length


class _Following:
    def __init__(self, dataset: Dataset, start: int) -> None:
        self._dataset = dataset
        self._next = start
        self._fetched: deque[Any] = deque()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._fetched:
            self._dataset._waiting_for(self._next + 1).block()
            self._keep(self._fetch())
        if not self._fetched:
            raise StopIteration
        return self._fetched.popleft()

    async def __anext__(self) -> Any:
        if not self._fetched:
            await self._dataset._waiting_for(self._next + 1).sleep()
            self._keep(await Bridge().run(self._fetch))
        if not self._fetched:
            raise StopAsyncIteration
        return self._fetched.popleft()

    def _fetch(self) -> list[Any]:
        shards = self._dataset._view.shards
        average = sum(shard.nbytes for shard in shards) / max(1, sum(s.count for s in shards))
        count = 1 + int(_HOP_BYTES / max(average, 4096))
        return list(self._dataset[self._next : self._next + count])

    def _keep(self, elements: list[Any]) -> None:
        self._fetched += elements
        self._next += len(elements)
