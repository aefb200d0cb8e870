"""The CPU time that control groups allow. A container sees all of its host's cores regardless."""

import math
import os


def quota_in_cores(root: str = "/") -> int | None:
    """The tightest quota on this process's group and those above it, rounded up."""
    quotas = []
    for line in _read(f"{root}proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            mount, files = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may have only its own group mounted, at the top.
        steps = group.rstrip("/").split("/")
        for depth in range(len(steps)):
            folder = f"{root}sys/fs/cgroup{mount}{'/'.join(steps[: depth + 1])}"
            numbers = " ".join(_read(f"{folder}/{file}") for file in files).split()
            if len(numbers) == 2 and all(n.isdecimal() and int(n) for n in numbers):
                quotas.append(math.ceil(int(numbers[0]) / int(numbers[1])))
    return min(quotas, default=None)


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
