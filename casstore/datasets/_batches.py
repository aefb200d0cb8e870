"""The batches of one epoch, prefetched on other threads."""

import math
import operator
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

from casstore._core import AsyncRunner, Job, Pack, PerProcess, Request, let_others_run, to_device
from casstore.datasets import _stacking
from casstore.datasets._errors import SpecError
from casstore.datasets._indexing import TorchDataset
from casstore.datasets._open_packs import OpenPack, Record
from casstore.datasets._orders import EpochPlan, Order, PackMap
from casstore.datasets._waiting import Wait
from casstore.datasets._window import PackWindow
from casstore.errors import MismatchError

_JOBS_AHEAD = 2
_MAX_JOB_BYTES, _MAX_JOB_STEPS = 32 << 20, 32
_NO_LOCK = nullcontext()


class _Dataset(_stacking.Source, Protocol):
    """The parts of `Elements` that `Batches` uses."""

    _view: PackMap
    _concurrency: int

    def _fetch(self, indexes: Sequence[int], held: Mapping[str, Job[OpenPack]]) -> list[Record]: ...

    def _prefetch(self, pack: Pack) -> OpenPack: ...

    def _reading(self) -> AbstractContextManager[None]: ...

    def _waiting_for(self, length: int) -> Wait: ...


class _Fetched(NamedTuple):
    batches: deque[Any]
    next_steps: int
    """How many steps the next job should take. It is 0 if this job had several, and failed."""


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
                batches = job.result().batches
                while batches:
                    yield batches.popleft()

    async def __aiter__(self) -> AsyncIterator[Any]:
        await self._dataset._waiting_for(self._limit).wait()
        with closing(self._prefetched(*await AsyncRunner().run(self._start_epoch))) as jobs:
            for job in jobs:
                await job.wait()
                batches = job.result().batches
                while batches:
                    yield batches.popleft()
                    if batches:
                        await let_others_run()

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
            packs = window.move_to(step)
            return self._fetch([order.indexes(step)], packs, self._request(), _NO_LOCK)[0][0]
        except BaseException:
            started.clear()  # so that a failed fetch of a pack is not kept
            raise

    def _start_epoch(self) -> tuple[Order, PackWindow]:
        dataset = self._dataset
        order = self._plan.order(dataset._view, self._length)
        fetches_packs = dataset._concurrency > 1 or self._plan.shuffle == "packs"
        return order, PackWindow(order.visits() if fetches_packs else [], dataset._prefetch)

    def _prefetched(self, order: Order, window: PackWindow) -> Generator[Job[_Fetched], None, None]:
        """Yield running jobs, in order. The caller must wait for each before it takes the next."""
        ahead: deque[tuple[range, Job[_Fetched]]] = deque()
        shared = self._request(), threading.Lock()
        step, count, limit = 0, 1, _MAX_JOB_STEPS
        try:
            while ahead or step < order.steps:
                while step < order.steps and len(ahead) <= _JOBS_AHEAD:
                    steps = range(step, step := min(step + min(count, limit), order.steps))
                    # Start the packs' jobs first, or this job could take the thread they need.
                    packs = {k: job for each in steps for k, job in window.move_to(each).items()}
                    fetch = partial(
                        self._fetch_steps, order, steps, packs, *shared, time.monotonic()
                    )
                    ahead.append((steps, Job[_Fetched]().start(fetch)))
                    del packs, fetch  # only the job may keep the packs open
                steps, job = ahead[0]
                yield job  # still in `ahead`, so that closing the generator cancels it
                ahead.popleft()
                if (count := job.result().next_steps) == 0:
                    # Repeat the steps one by one, so that the error is raised in its turn.
                    step, count, limit = steps.start, 1, 1
                    while ahead:
                        ahead.pop()[1].cancel()
        finally:
            for _, job in ahead:
                job.cancel()
            window.close()

    def _fetch_steps(
        self,
        order: Order,
        steps: range,
        packs: dict[str, Job[OpenPack]],
        request: Request,
        lock: AbstractContextManager[object],
        queued_at: float,
    ) -> _Fetched:
        """Fetch some batches, and choose the size of the next job.

        Beside a busy thread, a job of any size waits a few times for the GIL, as its late start
        shows. Jobs grow only then, because memory is quickest if it is reused at once.
        """
        is_late = time.monotonic() - queued_at > sys.getswitchinterval()
        with suppress(Exception) if len(steps) > 1 else nullcontext():
            batches, size = self._fetch([*map(order.indexes, steps)], packs, request, lock)
            wanted = 4 * len(steps) if is_late else len(steps) // 2
            return _Fetched(deque(batches), max(1, min(wanted, int(_MAX_JOB_BYTES / (size + 1)))))
        return _Fetched(deque(), 0)

    def _fetch(
        self,
        steps: list[list[int]],
        packs: dict[str, Job[OpenPack]],
        request: Request,
        lock: AbstractContextManager[object],
    ) -> tuple[list[Any], float]:
        """Return the batch for each list of indexes, and the bytes of the largest, or `inf`."""
        dataset, size = self._dataset, math.inf
        try:
            with dataset._reading():
                if dataset._concurrency == 1 and self._collate is None:
                    batches, size = _stacking.read_batches(dataset, steps, self._framework, lock)
                else:
                    batches = [self._read(indexes, packs, lock) for indexes in steps]
        except SpecError:
            raise
        except MismatchError as error:
            raise SpecError(f"{error}: pass collate= to combine such elements") from None
        if self._collate is not None:
            batches = list(map(self._collate, batches))
        if request.wants_gpu:
            return [to_device(batch, request) for batch in batches], math.inf
        return batches, size

    def _read(
        self,
        indexes: list[int],
        packs: dict[str, Job[OpenPack]],
        lock: AbstractContextManager[object],
    ) -> Any:
        """Return a batch from a bucket, or the elements for `collate`."""
        dataset, framework = self._dataset, self._framework
        if dataset._concurrency == 1:
            with lock:
                return [_stacking.read_element(dataset, index, framework) for index in indexes]
        # Only requests overlap. Threads that build batches would contend for the GIL.
        fetched = dataset._fetch(indexes, packs)
        build = _stacking.stack_fetched if self._collate is None else _stacking.elements
        with lock:
            return build(fetched, framework, dataset._concurrency)
