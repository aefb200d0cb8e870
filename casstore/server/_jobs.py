"""Runs the blocking work of requests on the store's threads."""

from collections import deque
from collections.abc import Callable
from typing import Generic, Self, TypeVar

import anyio

from casstore._core import AsyncRunner, Job

R = TypeVar("R")

_MAX_CONCURRENT_WRITES = 8  # half of the store's threads
_SHARED_JOBS = 4  # divided among all running transfers, because each job holds a chunk in memory

_active_queues: set[object] = set()


class StoreThreads(AsyncRunner):
    def __init__(self) -> None:
        super().__init__()
        self._write_limit = anyio.Semaphore(_MAX_CONCURRENT_WRITES)

    async def run_write(self, function: Callable[[], R]) -> R:
        """Run a write. Only a few run at once, so writes that wait for gc cannot starve reads."""
        async with self._write_limit:
            return await self.run(function, wait_if_cancelled=True)


class JobQueue(Generic[R]):
    """One transfer's jobs, with results in start order. Exiting cancels or awaits every job."""

    def __init__(self, *, sequential: bool = False) -> None:
        self._sequential = sequential
        self._jobs: deque[Job[R]] = deque()

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def has_room(self) -> bool:
        """Whether this transfer may start another job before it collects a result."""
        if self._sequential and self._jobs:
            return False
        return len(self) < _SHARED_JOBS // len(_active_queues)

    async def __aenter__(self) -> Self:
        _active_queues.add(self)
        return self

    async def __aexit__(self, *_: object) -> None:
        _active_queues.discard(self)
        for job in [job for job in self._jobs if not job.cancel()]:
            await job.wait_if_cancelled()
        self._jobs.clear()

    def start(self, function: Callable[[], R]) -> None:
        self._jobs.append(Job[R]().start(function))

    async def next_result(self) -> R:
        if not self._jobs[0].done():
            await self._jobs[0].wait()
        return self._jobs.popleft().result()
