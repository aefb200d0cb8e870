"""Reports the running operation's progress, stage by stage, to a bar or a callback."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

Progress: TypeAlias = bool | Callable[[str, int, int | None], object]


class _Stages:
    def __init__(self, progress: Progress) -> None:
        self._report = progress if callable(progress) else None
        self._bar: Any = None
        self._stage, self._done = "", 0
        self._total: int | None = None
        self._updating = threading.RLock()

    def begin(self, stage: str, total: int | None, unit: str) -> None:
        self.close()
        self._stage, self._done, self._total = stage, 0, total
        if self._report is None:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=stage,
                total=total,
                unit=unit if unit == "B" else f" {unit}",
                unit_scale=unit == "B",
                unit_divisor=1024,
                leave=False,
                file=sys.stderr,
            )
        self.advance(0)

    def advance(self, amount: int) -> None:
        with self._updating:
            self._done += amount
            if self._bar is not None:
                self._bar.update(amount)
            elif self._report is not None and self._stage:
                # The callback's own store calls must not count as progress.
                token = _stages.set(None)
                try:
                    self._report(self._stage, self._done, self._total)
                finally:
                    _stages.reset(token)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


_stages: ContextVar[_Stages | None] = ContextVar("progress", default=None)


@contextmanager
def showing_progress(progress: Progress | None) -> Iterator[None]:
    """Report the progress of the operations inside the block.

    True shows a bar, and a function is called with each update. False keeps the setting of an
    enclosing block. None turns reporting off, even inside such a block.
    """
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise TypeError(f"progress must be True, False or a function, not {progress!r}")
    if progress is False:
        yield
        return
    token = _stages.set(stages := None if progress is None else _Stages(progress))
    try:
        yield
    finally:
        _stages.reset(token)
        if stages is not None:
            stages.close()


def begin_stage(stage: str, total: int | None, unit: str = "B") -> None:
    if (stages := _stages.get()) is not None:
        stages.begin(stage, total, unit)


def advance(amount: int) -> None:
    if (stages := _stages.get()) is not None:
        stages.advance(amount)
