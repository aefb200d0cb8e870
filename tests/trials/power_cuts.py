"""Cuts the power to a real file system between every two system calls of every write.

The file system is an image on a loop device. A copy of the image, taken while it is mounted, holds
only what has reached the device.
"""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from casstore import CorruptError, Store
from tests.trials import disks, syscalls, workload
from tests.trials.workload import State


class _Cutter:
    def __init__(self, image: Path, kind: str, disk: Path, eager_journal: bool) -> None:
        self._image, self._kind = image, kind
        self._counters = disks.counters_of(image)
        self._unrelated = disk / "unrelated"
        self._eager_journal = eager_journal
        self._taken: list[tuple[disks.Extents, str]] = []
        self._taken_at: str | None = None
        self.cuts = self.images = 0

    def _writes(self) -> str | None:
        """How many the device has finished, or None while any request is under way."""
        counters = self._counters.read_text().split()
        return counters[4] if counters[8] == "0" else None

    def cut(self, where: str) -> None:
        self.cuts += 1
        if self._eager_journal:
            # Any other program's fsync commits our renames too, but not our files' data.
            with self._unrelated.open("wb") as file:
                os.fsync(file.fileno())
        while not self._taken or self._writes() != self._taken_at:
            if (writes := self._writes()) is not None:
                extents = disks.read_image(self._image)
                if self._writes() == writes:  # or else it would mix two moments
                    self._taken.append((extents, where))
                    self._taken_at = writes

    def require_between(self, before: State, after: State) -> None:
        """Mount each image taken since the last call."""
        while self._taken:
            image, where = self._taken.pop(0)
            workload.require_between(self._recover(image, where), before, after, where)
            self.images += 1

    def _recover(self, image: disks.Extents, where: str) -> State:
        disks.write_image(copy := self._image.with_name("copy.img"), self._kind, image)
        with disks.mounted(copy, self._kind) as disk:
            try:
                store = Store(disk / "home" / "store")
                store.gc()
                assert store.check().ok, f"{where}: {store.check().damage}"
                assert not workload.temporary_files(Path(store.location)), where
                return workload.read_state(store)
            except CorruptError as error:
                raise AssertionError(f"{where}: {error}") from None


def cut_everywhere(
    folder: Path, seed: int, *, eager_journal: bool, kind: str = "ext4", one_step_in: int = 1
) -> tuple[int, int]:
    """Gives the number of cuts, and of the different images among them."""
    with (
        workload.in_memory(folder) as scratch,
        disks.mounted(image := disks.make_image(scratch / "disk.img", kind), kind) as disk,
        workload.scaled_down(),
    ):
        cutter, root = _Cutter(image, kind, disk, eager_journal), disk / "home" / "store"
        for number, step in enumerate(workload.steps(seed), seed):

            def hook(name: str, real: Callable[..., Any], arguments: Any, step: Any = step) -> Any:
                result = real(*arguments)
                if name in syscalls.CHANGING:
                    cutter.cut(f"in {step.title}, after {name}")
                return result

            if step.set_up:
                step.set_up(root)
            if number % one_step_in:
                step.act(root)
                continue
            with syscalls.intercepted(hook):
                step.act(root)
            cutter.require_between(step.before, step.after)
            cutter.cut(f"after {step.title}")
            cutter.require_between(step.after, step.after)
        return cutter.cuts, cutter.images


def run(kind: str, folder: Path, repeats: float, seed: int) -> str:
    """A fraction of a repeat cuts only that share of the kinds of write."""
    options = {"kind": kind, "one_step_in": max(1, round(1 / repeats))}
    counts = [
        cut_everywhere(folder, seed + repeat, eager_journal=eager_journal, **options)
        for repeat in range(math.ceil(repeats))
        for eager_journal in (False, True)
    ]
    cuts, images = map(sum, zip(*counts, strict=True))
    return f"{cuts:,} cuts, {images:,} different images"
