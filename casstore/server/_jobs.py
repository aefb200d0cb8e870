"""Blocking work that runs on the store's threads while its request carries on."""

from collections import deque
from collections.abc import Callable
from typing import Generic, Self, TypeVar

import anyio

from casstore._core import Bridge, Job

R = TypeVar("R")

_CHANGES_AT_ONCE = 8  # half of the store's threads
_SHARED_JOBS = 4

_transfers: set[object] = set()


class Threads(Bridge):
    def __init__(self) -> None:
        super().__init__()
        self._changing = anyio.Semaphore(_CHANGES_AT_ONCE)

    async def change(self, function: Callable[[], R]) -> R:
        """Run work that takes the store's locks. Writes that wait for gc must not stop reads."""
        async with self._changing:
            return await self.run(function, outlast=True)


class Jobs(Generic[R]):
    """Jobs whose results come in order. Once it is left, none of them still runs."""

    def __init__(self, *, in_turn: bool = False) -> None:
        self._in_turn = in_turn
        self._jobs: deque[Job[R]] = deque()

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def has_room(self) -> bool:
        """Whether to work ahead. Transfers share a few jobs, because each holds a chunk."""
        return len(self) < _SHARED_JOBS // len(_transfers) and not (self._in_turn and self)

    async def __aenter__(self) -> Self:
        _transfers.add(self)
        return self

    async def __aexit__(self, *_: object) -> None:
        _transfers.discard(self)
        for job in [job for job in self._jobs if not job.cancel()]:
            await job.outlast()
        self._jobs.clear()

    def start(self, function: Callable[[], R]) -> None:
        self._jobs.append(Job[R]().start(function))

    async def next_result(self) -> R:
        if not self._jobs[0].done():
            await self._jobs[0].wait()
        return self._jobs.popleft().result()
