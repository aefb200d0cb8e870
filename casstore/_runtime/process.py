"""What this process may use, and state that must not cross a fork."""

import os
import resource
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from casstore._runtime.quota import quota_in_cores

T = TypeVar("T")

_FORKED_WITHOUT_EXEC = 0x40

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


def is_forked() -> bool:
    """The kernel also knows of a fork from before this module was imported."""
    with suppress(OSError, ValueError, IndexError), open("/proc/self/stat", "rb") as status:
        if int(status.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC:
            return True
    return _forks > 0


class PerProcess(Generic[T]):
    """A value made on first use, and again in each forked child."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # A child keeps its parent's value unused: finalising it could free the parent's resources.
        self._values: dict[int, T] = {}

    def __call__(self) -> T:
        try:
            return self._values[_forks]
        except KeyError:
            return self._values.setdefault(_forks, self._make())


_quota = PerProcess(quota_in_cores)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, (cores, _quota())), default=1)


def descriptor_share(*, one_in: int, at_most: int) -> int:
    """How many of something to allow, given one for every `one_in` descriptors of the limit."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return at_most
    return max(2, min(at_most, limit // one_in))
