"""Decides which checkpoints to keep, with no I/O."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any


def check_count(label: str, number: object, minimum: int) -> int:
    if getattr(number, "shape", None) == ():  # such as the step of a JAX train state
        number = number.item()  # type: ignore[attr-defined]
    if isinstance(number, bool) or not isinstance(number, Integral):
        raise TypeError(f"{label} must be an int, not {number!r}")
    if int(number) < minimum:
        raise ValueError(f"{label} must be at least {minimum}, not {number}")
    return int(number)


@dataclass(frozen=True)
class Retention:
    keep_last: int | None
    keep_best: int
    keep_every: int | None
    metric: str | None
    mode: str

    def __post_init__(self) -> None:
        check_count("keep_best", self.keep_best, 0)
        for label, number in (("keep_last", self.keep_last), ("keep_every", self.keep_every)):
            if number is not None:
                check_count(label, number, 1)
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {self.mode!r}")
        if not isinstance(self.metric, str | None):
            raise TypeError(f"metric must be the name of a metric, not {self.metric!r}")
        if self.keep_best and self.metric is None:
            raise ValueError("keep_best= needs metric=, the metric that ranks the steps")

    @property
    def keeps_all(self) -> bool:
        return self.keep_last is None and self.keep_every is None and not self.keep_best

    def ranked(self, metas: Mapping[int, Any]) -> list[int]:
        """Return the steps that have the metric, best first. The earlier step wins a tie."""
        scores = []
        for step, meta in metas.items():
            metrics = meta.get("metrics") if isinstance(meta, dict) else None
            value = metrics.get(self.metric) if isinstance(metrics, dict) else None
            if isinstance(value, Real) and not math.isnan(value):
                scores.append((float(value) * (1 if self.mode == "min" else -1), step))
        return [step for _, step in sorted(scores)]

    def expired(self, steps: list[int], metas: Mapping[int, Any], current: int) -> list[int]:
        """Return the steps that may be deleted from a run that is at step `current`.

        `metas` has the metadata of the readable steps. Steps above `current` date from before a
        rollback. They are kept, and do not count towards `keep_last`.
        """
        if self.keeps_all or not (reached := sorted(step for step in metas if step <= current)):
            return []
        kept = {*reached[-(self.keep_last or 1) :], *self.ranked(metas)[: self.keep_best]}
        if self.keep_every is not None:
            kept.update(step for step in steps if step % self.keep_every == 0)
        return [step for step in steps if step < reached[-1] and step not in kept]
