"""One way to do a piece of work, and how a run of it is measured."""

import gc
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple


def _nothing(*_: object) -> None:
    pass


class Sample(NamedTuple):
    seconds: float
    peak_bytes: int | None
    """How far the process's resident memory rose, mapped files included, where that is known."""


@dataclass
class Contender:
    name: str
    run: Callable[[], Any]
    prepare: Callable[[], object] = _nothing
    """Untimed, before each run."""
    verify: Callable[[Any], object] = _nothing
    """Raises if the result of `run` is wrong."""
    finish: Callable[[], object] = _nothing
    """Untimed, after each run: waits for what `run` left going."""

    def measure(self, *, warm_up: bool, verify: bool, settle: Callable = _nothing) -> Sample:
        """`settle` is called last before the clock starts."""
        result = None
        if warm_up:
            # Memory that has lain free is slow to touch, under some hypervisors very slow.
            self.prepare()
            result = self.run()
            self.finish()
        self.prepare()
        del result  # only now, so that its memory has no time to go stale
        settle()
        before = reset_peak()
        gc.disable()
        try:
            start = time.perf_counter()
            result = self.run()
            seconds = time.perf_counter() - start
        finally:
            gc.enable()
        peak = None if before is None else max(0, memory_status("VmHWM") - before)
        self.finish()
        if verify:
            self.verify(result)
        return Sample(seconds, peak)


def memory_status(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) << 10


def reset_peak() -> int | None:
    """Bring the peak of resident memory down to the present size, and give that."""
    with suppress(OSError, TypeError):  # sandboxes lack the file, or the field
        Path("/proc/self/clear_refs").write_text("5")
        return memory_status("VmHWM")
    return None
