"""A `ModelParallelStrategy` whose ranks each save and load their own shards, in a store."""

from concurrent.futures import wait
from pathlib import Path
from typing import Any

from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import ModelParallelStrategy

from casstore import BackgroundSave, Store
from casstore._core import Repository
from casstore.checkpoints._distributed import RankState
from casstore.checkpoints._gloo import GlooRanks
from casstore.checkpoints._ranks import Ranks
from casstore.checkpoints._restoring import restore
from casstore.checkpoints._torch import module_state, optimizer_state
from casstore.integrations._lightning import encoding, hooks, plugin, pointers
from casstore.integrations._lightning.pointers import AnyPath

_SHARDED_KEYS = ("state_dict", "optimizer_states")


class _ShardedPlugin(hooks.TrainerPlugin):
    """Every rank saves through it. Only rank 0 writes pointers, and removes checkpoints."""

    ranks = Ranks()

    def _queue_save(self, file: Path, value: Any, meta: dict[str, Any]) -> None:
        with self.ranks.sharing_errors(self._wait_for_shares):
            if self.ranks.is_leader:
                super()._queue_save(file, value, meta)
            else:
                saving = self._start_save(pointers.name_of(file), value, meta, None)
                self._queue(file, saving.result, saving=saving)

    def _start_save(self, name: str, value: Any, meta: Any, base: str | None) -> BackgroundSave:
        return RankState(value, self.ranks).save_in_background(self._store, name, meta, base)

    def _wait_for_shares(self) -> None:
        wait([job.saving for job in self._jobs if job.saving])

    def _raise_failure(self) -> None:
        """Leave a failure to the strategy, which raises it on all ranks at the same save."""
        self._forget_finished()


class ShardedStrategy(ModelParallelStrategy):
    """The implementation of the public `ModelParallelStrategy`."""

    def __init__(self, store: Store, deltas: bool, options: dict[str, Any]) -> None:
        super().__init__(**options)
        self._store = store
        self._checkpoint_io = self._plugin = _ShardedPlugin(store, deltas)

    def setup_environment(self) -> None:
        super().setup_environment()
        self._plugin.ranks = GlooRanks()

    # Lightning's versions of the next two copy the state to the host, and a save copies it anyway.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = module_state(self.model)
        return state

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        if isinstance(optimizer, LightningOptimizer):
            optimizer = optimizer._optimizer
        state: dict[str, Any] = optimizer_state(optimizer, {(): self.model})
        return state

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: AnyPath, storage_options: Any = None
    ) -> None:
        if self.reduce_boolean_decision(self._plugin._has_failed, all=False):
            hooks.wait_on_all_ranks(self)
        self._plugin.save_checkpoint(checkpoint, self.broadcast(filepath), storage_options)

    def load_checkpoint(
        self, checkpoint_path: AnyPath, weights_only: bool | None = None
    ) -> dict[str, Any]:
        hooks.wait_on_all_ranks(self)
        path, ranks = self.broadcast(checkpoint_path), self._plugin.ranks
        if self.broadcast(pointers.is_real_checkpoint(pointers.local_path(path))):
            options = {} if weights_only is None else {"weights_only": weights_only}
            return super().load_checkpoint(path, **options)  # type: ignore[arg-type]
        state: dict[str, Any] = {"state_dict": self.model}
        if self.optimizers:
            state["optimizer_states"] = list(self.optimizers)
        name, version = ranks.lead(f"find {path}", lambda: pointers.locate(self._store, path))
        with plugin.explaining_errors(self._store, path, name), ranks.sharing_errors():
            checkpoint: dict[str, Any] = encoding.load(
                self._store,
                name,
                version,
                trusted=weights_only is False,
                ranks=ranks,
                without=_SHARDED_KEYS,
            )
            restore(Repository.of(self._store), name, state, ranks)
        self._plugin._base = pointers.local_path(path)
        return checkpoint

    def teardown(self) -> None:
        try:
            self._plugin.teardown()
        finally:
            super().teardown()
