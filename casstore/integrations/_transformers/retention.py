"""Implements Trainer's `save_total_limit` as a retention rule of `Checkpoints`."""

from typing import Any

from casstore import Store
from casstore.checkpoints import Checkpoints
from casstore.checkpoints._retention import before_divergence, metrics_in
from casstore.checkpoints._stored import Infos, metas_of
from casstore.store import Location

BEST_STEP = "best_step"


class TrainerCheckpoints(Checkpoints):
    """Keeps the last steps, up to the limit. The newest and the best always stay."""

    def __init__(
        self,
        store: Store,
        name: str,
        arguments: Any,
        deltas: bool,
        mirror: Store | Location | None,
        restart: bool,
    ) -> None:
        self._limit = max(arguments.save_total_limit or 0, 0)
        metric = arguments.metric_for_best_model
        self.final_best_step: int | None = None
        """The best step, once training has ended. With a limit of 1, only this step is kept."""
        super().__init__(
            store,
            name,
            keep_last=self._limit or None,
            metric=metric and f"eval_{metric.removeprefix('eval_')}",
            mode="max" if arguments.greater_is_better else "min",
            deltas=deltas,
            mirror=mirror,
            restart=restart,
        )
        if self._mirror is not None and self._mirror.is_unknown and self.latest is None:
            self._mirror.refresh()  # raise, or the training would start over

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"keep_last": None}  # that alone would delete the best step

    def _check_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        """Accept a step that has not been evaluated."""

    def _expired(self, infos: Infos, current: int) -> list[int]:
        metas = metas_of(infos)
        if not self._limit or current not in metas:
            return []
        if self._limit == 1 and self.final_best_step in metas:
            return [step for step in infos if step != self.final_best_step]
        kept = {step for step in metas if step >= current} | before_divergence(metas)
        best = [metrics_in(metas[step]).get(BEST_STEP) for step in kept]
        kept |= {step for step in infos if step in best}
        others = sorted(infos.keys() - kept, key=lambda step: (step in metas, step))
        return others[: max(len(infos) - self._limit, 0)]
