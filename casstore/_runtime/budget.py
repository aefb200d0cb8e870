"""Bounded sets of reusable resources. They cap the memory that all operations use together."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from casstore._runtime.memory import Memory, huge_memory
from casstore._runtime.process import PerProcess
from casstore._runtime.task import wait_until

T = TypeVar("T")

BUFFER_BYTES = 8 << 20
_BUFFERS = 12


class Lender(Generic[T]):
    """Lends up to `limit` items, made on demand. A borrower must not borrow a second one."""

    def __init__(self, make: Callable[[], T], limit: int) -> None:
        self._make = make
        self._limit = limit
        self._free: list[T] = []
        self._lent: set[object] = set()
        self._returned = threading.Condition()

    @contextmanager
    def borrow(self) -> Iterator[T]:
        # A token, not a count: giving it back is right wherever Ctrl-C interrupts the taking.
        token, item = object(), None
        try:
            with self._returned:
                wait_until(self._returned, lambda: len(self._lent) < self._limit)
                self._lent.add(token)
                item = self._free.pop() if self._free else None
            if item is None:
                item = self._make()
            yield item
        finally:
            with self._returned:
                self._lent.discard(token)
                if item is not None:
                    self._free.append(item)
                self._returned.notify()


_buffers = PerProcess(lambda: Lender(partial(huge_memory, BUFFER_BYTES), _BUFFERS))


@contextmanager
def scratch(size: int) -> Iterator[Memory]:
    """Borrow `size` bytes of private memory."""
    with _buffers().borrow() as buffer:
        yield buffer[:size] if size <= BUFFER_BYTES else np.empty(size, np.uint8)
