"""The saves of one `Checkpoints` object that are in flight, or whose failure is not yet raised."""

import concurrent.futures
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from casstore import BackgroundSave
from casstore._core import GarbageList


class Plan(NamedTuple):
    """How one step is to be saved."""

    meta: dict[str, Any]
    base: str | None = None
    first_abandoned: int | None = None
    """The step from which the save abandons existing steps, if it is a rollback."""
    replaced: GarbageList | None = None


class Save(NamedTuple):
    step: int
    future: BackgroundSave
    plan: Plan

    @property
    def failure(self) -> BaseException | None:
        # `future.exception()` would mark the error as seen, and then `close` would not raise it.
        return Future.exception(self.future) if self.future.done() else None


class Saves:
    """Takes no lock, so that a signal handler may save at any moment."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._saves: list[Save] = []

    def add(self, save: Save) -> None:
        self._saves.append(save)

    def remove(self, save: Save) -> bool:
        with suppress(ValueError):
            self._saves.remove(save)
            return True
        return False

    def in_flight(self) -> list[Save]:
        return [each for each in self._saves.copy() if not each.future.done()]

    def wait(self) -> None:
        concurrent.futures.wait([each.future for each in self.in_flight()])

    def raise_unseen_failure(self, pending: BaseException | None) -> None:
        """Raise the first failure that no caller has retrieved, or note them all on `pending`."""
        error = pending
        for save in self._saves.copy():
            if save.failure is None or not self.remove(save) or save.future._failure_seen:
                continue
            name, failure = f"{self._prefix}{save.step}", save.future.exception()
            if error is not None:
                error.add_note(f"the background save of {name!r} failed too: {failure}")
            elif (error := failure) is not None:
                error.add_note(f"in the background save of {name!r}")
        if error is not None and pending is None:
            raise error


def after_saves(metas: dict[int, Any], saves: list[Save]) -> dict[int, Any]:
    """Return the steps' metadata as it will be once these saves have committed."""
    for step, _, plan in saves:
        if plan.first_abandoned is not None:
            metas = {other: meta for other, meta in metas.items() if other < plan.first_abandoned}
        metas[step] = plan.meta
    return metas
