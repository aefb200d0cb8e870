"""Contenders with a process each.

In a shared heap, one contender's freed memory and huge pages would go on serving the others, and
hide their peaks.
"""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager

from bench.contenders import Contender, Sample
from casstore._runtime.memory import libc

_own: list[Contender] = []


def _adopt(make: Callable[[], Contender]) -> str:
    _own.append(make())
    return _own[0].name


def _give_back_free_memory() -> None:
    """Every run then pays for fresh pages, as a program's first load does."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def _measure(warm_up: bool, verify: bool) -> Sample:
    return _own[0].measure(warm_up=warm_up, verify=verify, settle=_give_back_free_memory)


class Isolated:
    def __init__(self, pool: ProcessPoolExecutor, make: Callable[[], Contender]) -> None:
        self._pool = pool
        self.name = pool.submit(_adopt, make).result()

    def measure(self, *, warm_up: bool, verify: bool) -> Sample:
        return self._pool.submit(_measure, warm_up, verify).result()


@contextmanager
def isolated(makers: Iterable[Callable[[], Contender]]) -> Iterator[list[Isolated]]:
    """Each maker is pickled, and called in the process that then runs its contender."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.formats"])
    with ExitStack() as stack:
        found = [
            Isolated(stack.enter_context(ProcessPoolExecutor(1, context)), make) for make in makers
        ]
        os.sync()  # or the first contender pays for what the makers wrote
        yield found
