"""Reads a dataset."""

import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from typing import Any, Literal, Self

from casstore import AsyncStore, Store
from casstore._core import AsyncRunner, Repository, Snapshot, check_name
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

_FOLLOW_BYTES = 1 << 20


class Dataset(TorchDataset):
    """A sequence of verified elements. It can be passed directly to a torch `DataLoader`.

    The object shows the dataset as it was when opened, until `refresh()`. An element's index never
    changes. While a dataset is first being written, its length is that of the gap-free prefix.

    `spec` is checked against the stored spec. `wait=True` waits for the dataset to exist. `timeout`
    is the number of seconds without progress after which any wait raises `TimeoutError`.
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
        """Open a dataset without blocking the event loop. The arguments are the constructor's."""
        dataset = cls.__new__(cls)
        await dataset._opening(store, name, spec, wait, timeout).wait()
        return dataset

    def _opening(
        self, store: Store | AsyncStore, name: str, spec: Any, wait: bool, timeout: float | None
    ) -> Wait:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or at least 0, not {timeout!r}")
        self._connect(store)
        self._wanted_spec = None if spec is None else _specs.decode(_specs.encode(spec))
        self._timeout = timeout
        return Wait(
            f"the dataset {name!r}", timeout, partial(self._try_open, check_name(name), wait)
        )

    def _connect(self, store: Store | AsyncStore) -> None:
        repository = Repository.of(store)
        self._store, self._generations = store, repository.generations
        self._elements = ElementReader(repository.chunks)

    def _try_open(self, name: str, wait: bool) -> bool:
        def read(root: Snapshot) -> View:
            if not root.manifest.is_dataset:
                raise DatasetError(f"{name!r} is a value, not a dataset: read it with load()")
            return View.read(self._generations, root.manifest)

        try:
            self._set_view(Repository.of(self._store).read(name, read, inline=False))
        except NotFoundError:
            if wait:
                return False
            raise NotFoundError(f"there is no dataset {name!r} in {self._store.location}") from None
        self._view.raise_failure()
        return True

    def _set_view(self, view: View) -> None:
        if self._wanted_spec is not None and (stored := view.spec) is not None:
            _specs.require_fit(stored, self._wanted_spec)
        self._view = view

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_generations": None, "_elements": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connect(self._store)

    def __repr__(self) -> str:
        state = "" if self.complete else " so far"
        return f"<Dataset {self._view.name!r}: {len(self):,} elements{state}>"

    @property
    def spec(self) -> Any:
        """The structure of the elements. None until a writer adds an element or passes a spec."""
        return self._view.spec

    @property
    def meta(self) -> Any:
        """The value that the writers passed as `meta=`, such as the names of classes, or None."""
        return decode_meta(self._view.encoded_meta)

    @property
    def complete(self) -> bool:
        """Whether every shard was sealed at the last `refresh()`."""
        return self._view.complete

    @property
    def shards(self) -> list[Self]:
        """Each shard as a separate dataset, for reading the shards in another order."""
        datasets = []
        for view in self._view.shard_views():
            dataset = object.__new__(type(self))
            vars(dataset).update(vars(self), _view=view)
            datasets.append(dataset)
        return datasets

    def refresh(self) -> None:
        """Pick up new and appended elements. Raise `DatasetError` if a writer failed."""
        self._catch_up()
        self._set_view(self._view.with_appends(self._generations))
        self._view.raise_failure()

    def _catch_up(self) -> None:
        with reporting_replacement():
            self._set_view(self._view.refreshed(self._generations))

    def _waiting_for(self, length: int) -> Wait:
        """Return a wait that ends once there are `length` elements, or the dataset is complete."""

        def ready() -> bool:
            if len(self) < length:
                self._catch_up()
            if len(self) < length:
                self._view.raise_failure()
            return len(self) >= length or self.complete

        subject = f"the writers of {self._view.name!r}"
        return Wait(subject, self._timeout, ready, lambda: [s.version for s in self._view.shards])

    def __len__(self) -> int:
        return self._view.length

    def __getitem__(self, index: Any) -> Any:
        """Return an element, or a list of elements for a slice or a list of indexes."""
        view = self._view
        if type(index) is not int or not 0 <= index < view.length:
            if isinstance(index, slice):
                return self.__getitems__(range(view.length)[index])
            if (indexes := listed_indexes(index)) is not None:
                return self.__getitems__(indexes)
            index = _checked_index(view.length, index)
        pack, position = view.locate(index)
        try:
            return self._elements.element(pack, position, view.nbytes)
        except CorruptError:
            with self._reading(view):
                raise

    @contextmanager
    def _reading(self, view: View) -> Iterator[None]:
        with reporting_replacement(), self._generations.reading(view.name, view.generation.id):
            try:
                yield
            except CorruptError:
                view.refreshed(self._generations)  # raises if a shard was written again
                raise

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Return several elements, for torch's `DataLoader`. Requests run in parallel."""
        view, elements = self._view, self._elements
        if not (elements.is_high_latency and all(isinstance(index, Integral) for index in indices)):
            return [self[index] for index in indices]
        places = [view.locate(_checked_index(view.length, index)) for index in indices]
        with self._reading(view):
            fetched = elements.fetch(places, view.nbytes, {})
            return elements.elements(places, view.nbytes, None, fetched)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def follow(self, *, start: int = 0) -> "_Follower":
        """Yield the elements from `start` on as they are written, until every shard is sealed.

        Use it with `for` or `async for`. If a writer has failed, `DatasetError` is raised after the
        elements that are readable.
        """
        return _Follower(self, whole_number("start", start))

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


class _Follower:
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
            await self._dataset._waiting_for(self._next + 1).wait()
            self._keep(await AsyncRunner().run(self._fetch))
        if not self._fetched:
            raise StopAsyncIteration
        return self._fetched.popleft()

    def _fetch(self) -> list[Any]:
        """Read up to about `_FOLLOW_BYTES` of elements, to spread the cost of a thread switch."""
        shards = self._dataset._view.shards
        average = sum(shard.nbytes for shard in shards) / max(1, sum(s.count for s in shards))
        count = 1 + int(_FOLLOW_BYTES / max(average, 4096))
        return list(self._dataset[self._next : self._next + count])

    def _keep(self, elements: list[Any]) -> None:
        self._fetched += elements
        self._next += len(elements)
