"""Progress bars."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from casstore._runtime.task import reporting_to


class _Bars:
    """One bar for each stage."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._updating = threading.Lock()

    def begin(self, stage: str, total: int | None, unit: str) -> None:
        from tqdm import tqdm

        self.close()
        self._bar = tqdm(
            desc=stage,
            total=total,
            unit=unit if unit == "B" else f" {unit}",
            unit_scale=unit == "B",
            unit_divisor=1024,
            leave=False,
            file=sys.stderr,
        )

    def advance(self, amount: int) -> None:
        if self._bar is not None:
            with self._updating:
                self._bar.update(amount)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextmanager
def showing_progress(wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return
    bars = _Bars()
    try:
        with reporting_to(bars):
            yield
    finally:
        bars.close()
