"""Implements the limits of Trainer and Accelerator as retention rules of `Checkpoints`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from casstore import Store
from casstore._core import Branch, Node, Path
from casstore.checkpoints import Checkpoints
from casstore.checkpoints._per_rank import RANKS
from casstore.checkpoints._retention import Retention, before_divergence, check_count, metrics_in
from casstore.checkpoints._stored import Infos, is_archived, metas_of

BEST_STEP, FOLDER = "best_step", "folder"
"""Keys of a step's metrics."""


def is_for_resuming(file: str) -> bool:
    """Return whether a checkpoint's file is one that `save_only_model` would leave out."""
    return file.startswith(("optimizer", "scheduler", "scaler.", "rng_state", "random_states"))


@dataclass(frozen=True)
class _KeepResumable(Retention):
    count: int

    def archivable(self, metas: Mapping[int, Any], current: int) -> list[int]:
        whole = {s: metas[s] for s in sorted(metas) if s <= current and not is_archived(metas[s])}
        return sorted(set(list(whole)[: -self.count]) - before_divergence(whole))

    def kept_keys(self, root: Node) -> list[Path]:
        keys = root.children if isinstance(root, Branch) else {}
        return [(key,) for key in keys if key != RANKS and not is_for_resuming(str(key))]

    @property
    def keeps_all(self) -> bool:
        return False


class FolderCheckpoints(Checkpoints):
    """Keeps the last steps, up to the limit. The newest and the best always stay."""

    def __init__(
        self,
        store: Store,
        name: str,
        *,
        limit: int | None,
        keep_resumable: int | None,
        is_sharded: bool,
        replaces_folders: bool = False,
        **options: Any,
    ) -> None:
        self._limit = max(limit or 0, 0)
        if keep_resumable is not None:
            keep_resumable = check_count("keep_resumable", keep_resumable, 1)
        self.is_sharded = is_sharded
        self.final_best_step: int | None = None
        """The best step, once training has ended. With a limit of 1, only this step is kept."""
        # Any `keep_last` makes the run call `_expired`.
        keep_last = self._limit or (1 if replaces_folders else None)
        self._keep_resumable = keep_resumable
        super().__init__(store, name, keep_last=keep_last, distributed=is_sharded, **options)
        if self._mirror is not None and self._mirror.is_unknown and self.latest is None:
            self._mirror.refresh()  # raise, or the training would start over

    def _new_retention(self, *rules: Any) -> Retention:
        if self._keep_resumable is None:
            return Retention(*rules)
        return _KeepResumable(*rules, self._keep_resumable)  # type: ignore[call-arg]

    def _options(self) -> dict[str, Any]:
        options = super()._options() | {"keep_last": None}  # that alone would delete the best step
        options.pop("count", None)
        return options

    def _check_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        """Accept a step that has not been evaluated."""

    def _expired(self, infos: Infos, current: int) -> list[int]:
        metas = metas_of(infos)
        if current not in metas:
            return []
        # A step replaces the earlier ones that were saved as the same folder.
        folders = {s: metrics_in(metas[s]).get(FOLDER) for s in sorted(metas) if s <= current}
        newest = {folder: step for step, folder in folders.items()}
        replaced = [s for s, folder in folders.items() if folder and s != newest[folder]]
        if not self._limit:
            return replaced
        if self._limit == 1 and self.final_best_step in metas:
            return [step for step in infos if step != self.final_best_step]
        kept = {step for step in metas if step >= current} | before_divergence(metas)
        best = [metrics_in(metas[step]).get(BEST_STEP) for step in kept]
        kept |= {step for step in infos if step in best}
        others = sorted(infos.keys() - kept, key=lambda step: (step in metas, step))
        return others[: max(len(infos) - self._limit, 0)]
