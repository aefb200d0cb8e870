"""Decides which checkpoints to keep, with no I/O."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from casstore._core import Node, Path, path_of
from casstore.checkpoints._stored import is_archived

_OVERHEAD = 0.02  # the most extra space that small patches may take at any step


def check_count(label: str, number: object, minimum: int) -> int:
    if getattr(number, "shape", None) == ():  # such as the step of a JAX train state
        number = number.item()  # type: ignore[attr-defined]
    if isinstance(number, bool) or not isinstance(number, Integral):
        raise TypeError(f"{label} must be an int, not {number!r}")
    if int(number) < minimum:
        raise ValueError(f"{label} must be at least {minimum}, not {number}")
    return int(number)


def check_keys(keys: object) -> list[Path] | None:
    if keys is None:
        return None
    if not isinstance(keys, list | tuple | set | frozenset):
        raise TypeError(f"archive_keys must be a list of keys, such as ['model'], not {keys!r}")
    if not keys or () in keys:
        raise ValueError("archive_keys must name the keys that old steps keep, such as ['model']")
    return [path_of(key) for key in keys]


@dataclass(frozen=True)
class Retention:
    keep_last: int | None
    keep_best: int
    keep_every: int | None
    metric: str | None
    mode: str
    archive_keys: list[Path] | None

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
        if self.archive_keys and not (self.keep_every or self.keep_best):
            raise ValueError(
                "archive_keys= applies to the steps that keep_every= or keep_best= keeps: pass one "
                "of those, such as keep_every=1 for all steps"
            )

    @property
    def keeps_all(self) -> bool:
        return self.keep_last is None and self.keep_every is None and not self.keep_best

    def ranked(self, metas: Mapping[int, Any]) -> list[int]:
        """Return the steps that have the metric, best first. The earlier step wins a tie."""
        scores = []
        for step, meta in metas.items():
            value = metrics_in(meta).get(self.metric)
            if isinstance(value, Real) and not math.isnan(value):
                scores.append((float(value) * (1 if self.mode == "min" else -1), step))
        return [step for _, step in sorted(scores)]

    def unranked(self, metas: Mapping[int, Any]) -> list[int]:
        """Return the steps of another program that cannot be ranked, and so may be the best."""
        foreign = (
            s for s, meta in metas.items() if not (isinstance(meta, dict) and "metrics" in meta)
        )
        return sorted(foreign) if self.keep_best else []

    def expired(self, steps: list[int], metas: Mapping[int, Any], current: int) -> list[int]:
        """Return the steps that may be deleted from a run whose newest durable step is `current`.

        `metas` has the metadata of the readable steps. Steps above `current` are kept, and do not
        count towards `keep_last`.
        """
        if self.keeps_all or not (recent := self._recent(metas, current)):
            return []
        kept = {*recent, *self.ranked(metas)[: self.keep_best], *self.unranked(metas)}
        return [s for s in steps if s < max(recent) and s not in kept and not self.is_milestone(s)]

    def archivable(self, metas: Mapping[int, Any], current: int) -> list[int]:
        """Return the whole steps that need only `archive_keys`, if they have not expired."""
        recent = self._recent(metas, current)
        if not (self.archive_keys and recent):
            return []
        older = (step for step in sorted(metas) if step < max(recent) and step not in recent)
        return [step for step in older if not is_archived(metas[step])]

    def kept_keys(self, root: Node) -> list[Path]:
        """Return the keys that a step with this tree keeps when it is archived."""
        return self.archive_keys or []

    def _recent(self, metas: Mapping[int, Any], current: int) -> set[int]:
        """Return the steps that the run must be able to resume from."""
        whole = {s: metas[s] for s in sorted(metas) if s <= current and not is_archived(metas[s])}
        return {*list(whole)[-(self.keep_last or 1) :], *before_divergence(whole)}

    def is_milestone(self, step: int) -> bool:
        return self.keep_every is not None and step % self.keep_every == 0

    def base_for(self, step: int, earlier: list[int]) -> tuple[int, list[Path] | None]:
        """Return the step to patch `step` against, and its lasting keys (None for all)."""
        base = earlier[-1]
        if self.is_milestone(step):  # it must not keep a pruned step's chunks on disk for good
            base = max(filter(self.is_milestone, earlier), default=base)
        return base, self.archive_keys if self.keeps_all or self.is_milestone(base) else []

    @property
    def patch_share(self) -> float:
        """The share of a chunk's size that its patches may have, if its base is pruned in turn.

        A patch keeps its base on disk. At worst, every second step is whole, the oldest step needs
        a pruned base, and so does each of the best.
        """
        last = self.keep_last or 1
        pairs = -(-last // 2)
        return max(pairs - 1, _OVERHEAD * (last + self.keep_best)) / (pairs + self.keep_best)


def before_divergence(metas: Mapping[int, Any]) -> set[int]:
    """Return the last step with finite metrics, if the metrics of a later step are not finite.

    The last such later step is returned too, because steps without metrics may follow it.
    """
    numbers = {step: list(_numbers_in(metrics_in(metas[step]))) for step in sorted(metas)}
    diverged = [step for step, found in numbers.items() if not all(map(math.isfinite, found))]
    sound = numbers.keys() - diverged
    measured = [step for step in sound if numbers[step]]
    if not diverged or diverged[-1] < max(measured, default=-1):
        return set()
    earlier = measured or [step for step in sound if step < diverged[0]]
    return {max(earlier), diverged[-1]} if earlier else set()


def metrics_in(meta: Any) -> dict[Any, Any]:
    metrics = meta.get("metrics") if isinstance(meta, dict) else None
    return metrics if isinstance(metrics, dict) else {}


def _numbers_in(value: Any) -> Iterator[float]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers_in(item)
    elif isinstance(value, Real):
        yield 0.0 if isinstance(value, Integral) else float(value)  # an int may exceed any float
