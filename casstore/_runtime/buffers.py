"""Bounded pools of reusable resources. They cap the memory that all operations use together."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

import numpy as np

from casstore._runtime.cancellation import POLL_SECONDS, check_waiting
from casstore._runtime.memory import Memory, huge_memory
from casstore._runtime.process import PerProcess

T = TypeVar("T")

BUFFER_BYTES = 8 << 20
_BUFFERS = 12
_SECOND_BUFFERS = 8


class ResourcePool(Generic[T]):
    """A pool that lends up to `limit` items, which it creates on demand.

    A thread must not borrow a second item from the same pool, or it may deadlock. The pool uses no
    lock, because a signal handler could interrupt the thread that holds it.
    """

    def __init__(self, make: Callable[[], T], limit: int) -> None:
        self._make = make
        self._free: list[T] = []
        self._permits = SimpleQueue[None]()
        for _ in range(limit):
            self._permits.put(None)

    @contextmanager
    def borrow(self) -> Iterator[T]:
        permit: list[None] = []
        since = time.monotonic()
        try:
            while not permit:
                try:  # a single call, so that Ctrl-C cannot come between taking and recording it
                    permit.extend(map(self._permits.get, (True,), (POLL_SECONDS,)))
                except Empty:
                    check_waiting(since)
            try:
                item = self._free.pop()
            except IndexError:
                item = self._make()
            try:
                yield item
            finally:
                self._free.append(item)
        finally:
            if permit:
                self._permits.put(None)


def _pool_of_buffers(count: int) -> Callable[[], ResourcePool[Memory]]:
    return PerProcess(lambda: ResourcePool(partial(huge_memory, BUFFER_BYTES), count))


_buffers, _second_buffers = _pool_of_buffers(_BUFFERS), _pool_of_buffers(_SECOND_BUFFERS)


@contextmanager
def scratch(size: int, pool: Callable[[], ResourcePool[Memory]] = _buffers) -> Iterator[Memory]:
    """Borrow `size` bytes of private memory."""
    with pool().borrow() as buffer:
        yield buffer[:size] if size <= BUFFER_BYTES else np.empty(size, np.uint8)


def second_scratch(size: int) -> AbstractContextManager[Memory]:
    """Like `scratch`, but for a thread that may already hold a buffer from `scratch`."""
    return scratch(size, _second_buffers)
