"""Blocking work that runs on the store's threads while its request carries on."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, Self, TypeVar

import anyio

from casstore._engine.bridge import Bridge, outlast_cancellation, wait_for
from casstore._runtime.threads import start_operation

R = TypeVar("R")

_CHANGES_AT_ONCE = 8  # half of the store's threads
_SHARED_JOBS = 4

_transfers: set[object] = set()


class Threads(Bridge):
    def __init__(self) -> None:
        super().__init__()
        self._changing = anyio.Semaphore(_CHANGES_AT_ONCE)

    async def change(self, function: Callable[[], R]) -> R:
        """For work that takes the store's locks. Writes that wait for gc must not stop reads."""
        async with self._changing:
            return await self.run(function, outlast=True)


class Jobs(Generic[R]):
    """Results come in the order of the starts. Once it is left, nothing of it still runs."""

    def __init__(self, *, in_turn: bool = False) -> None:
        self._in_turn = in_turn
        self._cancelled = threading.Event()
        self._outcomes: deque[Future[R]] = deque()

    def __len__(self) -> int:
        return len(self._outcomes)

    @property
    def has_room(self) -> bool:
        """For work ahead of need. Each job holds a chunk, and a crowd keeps the cores busy."""
        return len(self) < _SHARED_JOBS // len(_transfers) and not (self._in_turn and self)

    async def __aenter__(self) -> Self:
        _transfers.add(self)
        return self

    async def __aexit__(self, *_: object) -> None:
        _transfers.discard(self)
        self._cancelled.set()
        for outcome in [outcome for outcome in self._outcomes if not outcome.cancel()]:
            await outlast_cancellation(outcome)
        self._outcomes.clear()

    def start(self, function: Callable[[], R]) -> None:
        outcome = Future[R]()
        start_operation(function, outcome, self._cancelled)
        self._outcomes.append(outcome)

    async def next_result(self) -> R:
        if not self._outcomes[0].done():
            await wait_for(self._outcomes[0])
        return self._outcomes.popleft().result()
