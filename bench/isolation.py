"""Contenders with a process each.

In a shared heap, one contender's freed memory and huge pages would go on serving the others, and
hide their peaks.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

from bench.contenders import Contender, Sample
from bench.limits import freshen
from casstore._runtime.memory import libc

_own: list[Contender] = []


def _adopt(make: Callable[[], Contender]) -> str:
    _own.append(make())
    return _own[0].name


def _refresh_memory(size: int) -> None:
    """Have the run pay for its page faults, as a program's first load does."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
    freshen(size)


def _measure(size: int, warm_up: bool, verify: bool) -> Sample:
    return _own[0].measure(warm_up=warm_up, verify=verify, settle=partial(_refresh_memory, size))


class Isolated:
    def __init__(self, pool: ProcessPoolExecutor, make: Callable[[], Contender], size: int) -> None:
        self._pool = pool
        self._size = size
        self.name = pool.submit(_adopt, make).result()

    def measure(self, *, warm_up: bool, verify: bool) -> Sample:
        return self._pool.submit(_measure, self._size, warm_up, verify).result()


def forking() -> multiprocessing.context.BaseContext:
    """Starts processes from a clean one that has only imported the suites in use."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [name for name in sys.modules if name.startswith("bench.suites.")]
    )
    return context


@contextmanager
def isolated(makers: Iterable[Callable[[], Contender]], size: int) -> Iterator[list[Isolated]]:
    """Each maker is pickled, and called in the process that then runs its contender.

    `size` is how many bytes a run may newly touch, in the page cache too.
    """
    context = forking()
    with ExitStack() as stack:
        found = [
            Isolated(stack.enter_context(ProcessPoolExecutor(1, context)), make, size)
            for make in makers
        ]
        os.sync()  # or the first contender pays for what the makers wrote
        yield found
