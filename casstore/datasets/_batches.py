"""The batches of one epoch, fetched ahead of their consumer."""

import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from casstore._engine.bridge import Bridge, wait_for
from casstore._engine.requests import Request
from casstore._runtime.threads import start_operation
from casstore.datasets._errors import whole_number
from casstore.datasets._order import permutation, share
from casstore.datasets._snapshot import Snapshot
from casstore.datasets._stacking import Stacking, to_device
from casstore.errors import CorruptError

if TYPE_CHECKING:
    from casstore.datasets._dataset import Dataset

_AHEAD = 2


@dataclass
class EpochPlan:
    size: int
    shuffle: bool
    seed: int
    epoch: int
    start: int
    limit: int | None
    rank: int
    world_size: int
    drop_last: bool

    def __post_init__(self) -> None:
        self.size = whole_number("size", self.size, least=1)
        self.world_size = whole_number("world_size", self.world_size, least=1)
        self.rank = whole_number("rank", self.rank, below=self.world_size)
        self.start = whole_number("start", self.start)
        self.seed, self.epoch = whole_number("seed", self.seed), whole_number("epoch", self.epoch)
        self.limit = None if self.limit is None else whole_number("limit", self.limit)

    def steps(self, length: int) -> int:
        steps, rest = divmod(max(0, length - self.start), self.size * self.world_size)
        return steps + (rest > 0 and not self.drop_last)

    def order(self, length: int) -> Any:
        whole = permutation(length, self.seed, self.epoch) if self.shuffle else range(length)
        return whole[self.start :]


class Batches:
    """What `Dataset.batches` gives. It has a length, and each loop over it starts again."""

    def __init__(
        self,
        dataset: "Dataset",
        plan: EpochPlan,
        collate: Callable[[list[Any]], Any] | None,
        device: Any,
        framework: str | None,
    ) -> None:
        if plan.limit is None and plan.world_size > 1 and not dataset.complete:
            raise ValueError(
                "the ranks may see different lengths of an unfinished dataset: pass limit="
            )
        self._dataset = dataset
        self._plan = plan
        self._limit = len(dataset) if plan.limit is None else plan.limit
        self._collate = collate
        self._framework = framework
        self._request = partial(Request, device, framework)
        self._request()  # a bad device raises here, not at the first batch

    @property
    def _length(self) -> int:
        return min(self._limit, len(self._dataset)) if self._dataset.complete else self._limit

    def __len__(self) -> int:
        return self._plan.steps(self._length)

    def __iter__(self) -> Iterator[Any]:
        self._dataset._waiting_for(self._limit).block()
        with closing(self._prefetched(self._plan.order(self._length))) as futures:
            for future in futures:
                yield future.result()

    async def __aiter__(self) -> AsyncIterator[Any]:
        await self._dataset._waiting_for(self._limit).sleep()
        order = await Bridge().run(partial(self._plan.order, self._length))
        with closing(self._prefetched(order)) as futures:
            for future in futures:
                await wait_for(future)
                yield future.result()

    def _prefetched(self, order: Sequence[int]) -> Generator[Future[Any], None, None]:
        plan, snapshot, request = self._plan, self._dataset._snapshot, self._request()
        ahead: deque[Future[Any]] = deque()
        cancelled, reading = threading.Event(), threading.Lock()
        try:
            for step in range(len(self)):
                indices = share(order, step, plan.size, plan.rank, plan.world_size)
                ahead.append(Future())
                fetch = partial(self._fetch, snapshot, indices, request, reading)
                start_operation(fetch, ahead[-1], cancelled)
                if len(ahead) > _AHEAD:
                    yield ahead.popleft()
            while ahead:
                yield ahead.popleft()
        finally:
            cancelled.set()
            for future in ahead:
                future.cancel()

    def _fetch(
        self, snapshot: Snapshot, indices: list[int], request: Request, reading: threading.Lock
    ) -> Any:
        records, framework = self._dataset._records, self._framework
        chunks = records.parts.chunks
        with reading:  # threads that read small elements side by side only contend for Python
            found = [records.read(snapshot, index) for index in indices]
            try:
                if self._collate is None:
                    batch = Stacking(found, chunks, framework).build()
                else:
                    batch = [layout.decode(record, chunks, framework) for layout, record in found]
            except CorruptError as error:
                raise records.explain(snapshot, error) from None
        if self._collate is not None:
            batch = self._collate(batch)
        return to_device(batch, request, chunks) if request.wants_gpu else batch
