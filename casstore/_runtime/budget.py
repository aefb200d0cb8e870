"""Bounded sets of reusable resources. They cap the memory that all operations use together."""

import mmap
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

import numpy as np

from casstore._runtime.memory import Memory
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


def _page_aligned_buffer() -> Memory:
    pages = mmap.mmap(-1, BUFFER_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


_buffers = PerProcess(lambda: Lender(_page_aligned_buffer, _BUFFERS))


@contextmanager
def scratch(size: int) -> Iterator[Memory]:
    """Borrow `size` bytes of private memory."""
    with _buffers().borrow() as buffer:
        yield buffer[:size] if size <= BUFFER_BYTES else np.empty(size, np.uint8)
