"""The batches of one epoch, fetched ahead of their consumer."""

import operator
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from typing import Any, Protocol

from casstore._core import Bridge, Job, PerProcess, Request, to_device
from casstore.datasets._errors import SpecError
from casstore.datasets._indexing import TorchDataset
from casstore.datasets._orders import EpochPlan, Order
from casstore.datasets._stacking import ElementReader
from casstore.datasets._view import View
from casstore.datasets._waiting import Wait
from casstore.datasets._window import Window
from casstore.errors import MismatchError

_AHEAD = 2
_FREE = nullcontext()


class _Dataset(Protocol):
    _view: View
    _elements: ElementReader

    def _waiting_for(self, length: int) -> Wait: ...

    def _reading(self, view: View) -> AbstractContextManager[None]: ...


class Batches(TorchDataset):
    """One epoch's batches. It has a length, and each loop over it starts again.

    It can be indexed by step, so it is also a dataset for a `DataLoader` with `batch_size=None`.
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
        self._collate = collate
        self._framework = framework
        self._request = partial(Request, device, framework)
        self._request()  # a bad device raises here, not at the first batch
        self._indexed = PerProcess(list[tuple[Order, Window]])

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
        with closing(self._prefetched(*self._begin())) as futures:
            for future in futures:
                yield future.result()

    async def __aiter__(self) -> AsyncIterator[Any]:
        await self._dataset._waiting_for(self._limit).sleep()
        with closing(self._prefetched(*await Bridge().run(self._begin))) as futures:
            for future in futures:
                await future.wait()
                yield future.result()

    def __getitem__(self, step: int) -> Any:
        """One batch. Packs are fetched ahead for a caller whose steps rise."""
        if not (begun := self._indexed()):
            self._dataset._waiting_for(self._limit).block()
            begun.append(self._begin())
        order, window = begun[0]
        if not -order.steps <= (step := operator.index(step)) < order.steps:
            raise IndexError(f"step {step} is out of range for {order.steps} batches")
        step %= order.steps
        try:
            return self._fetch(order, step, window.move_to(step), self._request(), _FREE)
        except BaseException:
            begun.clear()  # a pack that failed is fetched again
            raise

    def _begin(self) -> tuple[Order, Window]:
        elements = self._dataset._elements
        order = self._plan.order(self._dataset._view, self._length)
        fetches_packs = elements.concurrency > 1 or self._plan.shuffle == "packs"
        return order, Window(order.visits() if fetches_packs else [], elements.open_whole)

    def _prefetched(self, order: Order, window: Window) -> Generator[Job[Any], None, None]:
        ahead: deque[Job[Any]] = deque()
        shared = self._request(), threading.Lock()
        try:
            for step in range(order.steps):
                # The packs' jobs start first, so that the batch's cannot take their threads.
                fetch = partial(self._fetch, order, step, window.move_to(step), *shared)
                ahead.append(Job[Any]().start(fetch))
                while len(ahead) > (_AHEAD if step < order.steps - 1 else 0):
                    yield ahead[0]  # it stays listed, so that it is cancelled too
                    ahead.popleft()
        finally:
            for future in ahead:
                future.cancel()
            window.close()

    def _fetch(
        self,
        order: Order,
        step: int,
        packs: dict[str, Job[Any]],
        request: Request,
        turn: AbstractContextManager[object],
    ) -> Any:
        elements, view = self._dataset._elements, order.view
        build = elements.batch if self._collate is None else elements.elements
        # Threads that read small elements concurrently only contend for Python. Requests overlap.
        reading, building = (_FREE, turn) if elements.concurrency > 1 else (turn, _FREE)
        with reading, self._dataset._reading(view):
            places = [view.locate(index) for index in order.share(step)]
            fetched = (
                elements.fetch(places, view.nbytes, packs) if elements.concurrency > 1 else None
            )
            with building:
                try:
                    batch = build(places, view.nbytes, self._framework, fetched)
                except MismatchError as error:
                    raise SpecError(f"{error}: pass collate= to join them") from None
        if self._collate is not None:
            batch = self._collate(batch)
        return to_device(batch, request) if request.wants_gpu else batch
