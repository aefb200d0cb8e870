"""The batches of one epoch, prefetched on other threads."""

import operator
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from typing import Any, Protocol

from casstore._core import AsyncRunner, Job, Pack, PerProcess, Request, to_device
from casstore.datasets import _stacking
from casstore.datasets._errors import SpecError
from casstore.datasets._indexing import TorchDataset
from casstore.datasets._open_packs import OpenPack, Record
from casstore.datasets._orders import EpochPlan, Order, PackMap
from casstore.datasets._waiting import Wait
from casstore.datasets._window import PackWindow
from casstore.errors import MismatchError

_BATCHES_AHEAD = 2
_NO_LOCK = nullcontext()


class _Dataset(Protocol):
    """The parts of `Elements` that `Batches` uses."""

    _view: PackMap
    _concurrency: int

    def _record(self, index: int) -> Record: ...

    def _fetch(self, indexes: Sequence[int], held: Mapping[str, Job[OpenPack]]) -> list[Record]: ...

    def _prefetch(self, pack: Pack) -> OpenPack: ...

    def _reading(self) -> AbstractContextManager[None]: ...

    def _waiting_for(self, length: int) -> Wait: ...


class Batches(TorchDataset):
    """The batches of one epoch. Each loop over this object starts from the first batch.

    It has a length and can be indexed by step, so it also works as the dataset of a `DataLoader`
    with `batch_size=None`.
    """

    def __init__(
        self,
        dataset: _Dataset,
        plan: EpochPlan,
        collate: Callable[[list[Any]], Any] | None,
        device: Any,
        framework: str | None,
    ) -> None:
        if plan.limit is None and plan.world_size > 1 and not dataset._view.complete:
            raise ValueError(
                "the ranks may see different lengths of an unfinished dataset: pass limit="
            )
        self._dataset = dataset
        self._plan = plan
        self._limit = dataset._view.length if plan.limit is None else plan.limit
        if dataset._view.complete or plan.limit is not None:
            plan.check_start(self._length)
        self._collate = collate
        self._framework = framework
        self._request = partial(Request, device, framework)
        self._request()  # reject an invalid device now, and not at the first batch
        self._indexed = PerProcess(list[tuple[Order, PackWindow]])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_indexed": PerProcess(list)}

    @property
    def _length(self) -> int:
        view = self._dataset._view
        return min(self._limit, view.length) if view.complete else self._limit

    def __len__(self) -> int:
        return self._plan.steps(self._length)

    def __iter__(self) -> Iterator[Any]:
        self._dataset._waiting_for(self._limit).block()
        with closing(self._prefetched(*self._start_epoch())) as jobs:
            for job in jobs:
                yield job.result()

    async def __aiter__(self) -> AsyncIterator[Any]:
        await self._dataset._waiting_for(self._limit).wait()
        with closing(self._prefetched(*await AsyncRunner().run(self._start_epoch))) as jobs:
            for job in jobs:
                await job.wait()
                yield job.result()

    def __getitem__(self, step: int) -> Any:
        """Return one batch. Packs are prefetched for a caller that asks for rising steps."""
        if not (started := self._indexed()):
            self._dataset._waiting_for(self._limit).block()
            started.append(self._start_epoch())
        order, window = started[0]
        if not -order.steps <= (step := operator.index(step)) < order.steps:
            raise IndexError(f"step {step} is out of range for {order.steps} batches")
        step %= order.steps
        try:
            return self._fetch(order, step, window.move_to(step), self._request(), _NO_LOCK)
        except BaseException:
            started.clear()  # so that a failed fetch of a pack is not kept
            raise

    def _start_epoch(self) -> tuple[Order, PackWindow]:
        dataset = self._dataset
        order = self._plan.order(dataset._view, self._length)
        fetches_packs = dataset._concurrency > 1 or self._plan.shuffle == "packs"
        return order, PackWindow(order.visits() if fetches_packs else [], dataset._prefetch)

    def _prefetched(self, order: Order, window: PackWindow) -> Generator[Job[Any], None, None]:
        ahead: deque[Job[Any]] = deque()
        shared = self._request(), threading.Lock()
        try:
            for step in range(order.steps):
                # Start the packs' jobs first, or the batch's job could take the thread they need.
                fetch = partial(self._fetch, order, step, window.move_to(step), *shared)
                ahead.append(Job[Any]().start(fetch))
                while len(ahead) > (_BATCHES_AHEAD if step < order.steps - 1 else 0):
                    yield ahead[0]  # still in `ahead`, so that closing the generator cancels it
                    ahead.popleft()
        finally:
            for job in ahead:
                job.cancel()
            window.close()

    def _fetch(
        self,
        order: Order,
        step: int,
        packs: dict[str, Job[OpenPack]],
        request: Request,
        lock: AbstractContextManager[object],
    ) -> Any:
        dataset, framework = self._dataset, self._framework
        try:
            with dataset._reading():
                if dataset._concurrency > 1:
                    # Only requests overlap. Threads that build batches would contend for the GIL.
                    fetched = dataset._fetch(order.indexes(step), packs)
                    build = _stacking.stack_fetched if self._collate is None else _stacking.elements
                    with lock:
                        batch = build(fetched, framework, dataset._concurrency)
                else:
                    with lock:
                        batch = self._read_in_turn(order.indexes(step))
        except SpecError:
            raise
        except MismatchError as error:
            raise SpecError(f"{error}: pass collate= to combine such elements") from None
        if self._collate is not None:
            batch = self._collate(batch)
        return to_device(batch, request) if request.wants_gpu else batch

    def _read_in_turn(self, indexes: list[int]) -> Any:
        read, framework = self._dataset._record, self._framework
        if self._collate is not None:
            return [_stacking.element(read(index), framework) for index in indexes]
        return _stacking.stack(lambda row: read(indexes[row]), len(indexes), framework, 1)
