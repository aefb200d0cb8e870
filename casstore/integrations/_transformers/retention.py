"""Implements Trainer's `save_total_limit` as a retention rule of `Checkpoints`."""

import math
from collections.abc import Mapping
from typing import Any

from casstore import BackgroundSave, Info, Store
from casstore.checkpoints import Checkpoints
from casstore.store import Location

BEST_STEP = "best_step"


class TrainerCheckpoints(Checkpoints):
    """Keeps the most recently saved steps, up to the limit. The newest and the best always stay."""

    def __init__(
        self,
        store: Store,
        name: str,
        arguments: Any,
        deltas: bool,
        mirror: Store | Location | None,
    ) -> None:
        self._limit = max(arguments.save_total_limit or 0, 0)
        metric = arguments.metric_for_best_model
        self._metric = metric and f"eval_{metric.removeprefix('eval_')}"
        self.final_best_step: int | None = None
        """The best step, once training has ended. With a limit of 1, only this step is kept."""
        super().__init__(
            store,
            name,
            keep_last=self._limit or None,
            metric=self._metric,
            mode="max" if arguments.greater_is_better else "min",
            deltas=deltas,
            mirror=mirror,
        )
        if mirror is not None and self.latest is None:
            # This raises if the mirror is unreachable. Starting over would evict its steps.
            self.resume(keys=[])

    def save(
        self, step: int, state: Any, metrics: Mapping[str, Any] | None = None
    ) -> BackgroundSave:
        unevaluated = {self._metric: math.nan} if self._metric else {}
        return super().save(step, state, {**unevaluated, **(metrics or {})})

    def _expired(self, infos: Mapping[int, Info | None], current: int) -> list[int]:
        readable = {step: info for step, info in infos.items() if info}
        if not self._limit or current not in readable:
            return []
        if self._limit == 1 and self.final_best_step in readable:
            return [step for step in infos if step != self.final_best_step]
        by_age = sorted(readable, key=lambda step: (readable[step].saved_at, step))
        # Later saves may have committed since the save of `current`.
        newest = {current, by_age[-1]}
        kept = (newest | {_best_of(readable[step]) for step in newest}) & infos.keys()
        others = [step for step in (*(infos.keys() - readable.keys()), *by_age) if step not in kept]
        return others[: max(len(infos) - self._limit, 0)]


def _best_of(info: Info) -> int | None:
    match info.meta:
        case {"metrics": dict(metrics)}:
            return metrics.get(BEST_STEP)
    return None
