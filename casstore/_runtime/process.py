"""The resource limits of this process, and state that a forked child must not inherit."""

import importlib
import math
import os
import platform
import resource
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_FORKED_WITHOUT_EXEC = 0x40
_CPU_KIND_FIELDS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


def read_kernel_file(path: str) -> str:
    """Return the text of a file in `/proc` or `/sys`, or "" if it cannot be read."""
    with suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read())
    return ""


def is_forked() -> bool:
    """Return whether this is a forked child, even if it first imported casstore after the fork."""
    status = read_kernel_file("/proc/self/stat").rpartition(")")[2].split()
    return _forks > 0 or (len(status) > 6 and bool(int(status[6]) & _FORKED_WITHOUT_EXEC))


def thin_out(table: dict[Any, Any], most: int) -> None:
    """Remove every second entry of a dict that has `most` entries or more.

    This is not LRU, which would always miss when a checkpoint larger than the dict is scanned in
    order. Each step is one atomic operation, so it is safe with threads, signal handlers and
    Ctrl-C. The caches of cachetools would need a lock, and an interrupt can leave them
    inconsistent.
    """
    if len(table) >= most:
        for key in list(table)[::2]:
            table.pop(key, None)


class PerProcess(Generic[T]):
    """A value that is created on first use, and created again in each forked child."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # A child keeps its parent's value unused: finalising it could free the parent's resources.
        self._values: dict[int, T] = {}

    def __call__(self) -> T:
        try:
            return self._values[_forks]
        except KeyError:
            return self._values.setdefault(_forks, self._make())


@cache
def optional_module(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError, RuntimeError):
        return None


def quota_in_cores(root: str = "/") -> int | None:
    """Return the tightest CPU quota of this process's control groups, rounded up to cores."""
    quotas = []
    for line in read_kernel_file(f"{root}proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            mount, files = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may mount only its own group, as the root, so try every depth.
        steps = group.rstrip("/").split("/")
        for depth in range(len(steps)):
            folder = f"{root}sys/fs/cgroup{mount}{'/'.join(steps[: depth + 1])}"
            numbers = " ".join(read_kernel_file(f"{folder}/{file}") for file in files).split()
            if len(numbers) == 2 and all(n.isdecimal() and int(n) for n in numbers):
                quotas.append(math.ceil(int(numbers[0]) / int(numbers[1])))
    return min(quotas, default=None)


_quota = PerProcess(quota_in_cores)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, (cores, _quota())), default=1)


def describe_cpu() -> tuple[str, list[str | None], int]:
    """Return the CPU's model, the fields that identify its generation, and the usable cores."""
    fields: dict[str, str] = {}
    for line in read_kernel_file("/proc/cpuinfo").splitlines():
        field, _, value = line.partition(":")
        fields.setdefault(field.strip(), value.strip())
    model = fields.get("model name") or platform.processor() or "unknown"
    return f"{model} {platform.machine()}", list(map(fields.get, _CPU_KIND_FIELDS)), usable_cores()


def descriptor_share(*, one_in: int, at_most: int) -> int:
    """Return the descriptor limit divided by `one_in`, but at least 2 and at most `at_most`."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return at_most
    return max(2, min(at_most, limit // one_in))
