"""A storage writer and reader for `torch.distributed.checkpoint` (DCP)."""

import os
import uuid
from dataclasses import replace
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.futures import Future

from casstore import AsyncStore, Store
from casstore._core import Repository, Ticket, check_name, require_version
from casstore.errors import CasStoreError, NotFoundError
from casstore.integrations._dcp import reading, writing
from casstore.integrations._dcp.reading import Checkpoint

__all__ = ["StorageReader", "StorageWriter"]

T = TypeVar("T")
_Id = str | os.PathLike[str]


class _Storage:
    def __init__(self, store: Store | AsyncStore, name: str) -> None:
        require_version("torch")
        Repository.of(store)  # raises TypeError for anything but a store
        self._store = store
        self._name = check_name(name)

    @property
    def _repository(self) -> Repository:
        return Repository.of(self._store)

    @property
    def checkpoint_id(self) -> str:
        """The checkpoint's name in the store."""
        return self._name

    def reset(self, checkpoint_id: _Id | None = None) -> None:
        """Use `checkpoint_id`, if given, as the name for this DCP call and for later calls."""
        if checkpoint_id is not None:
            self._name = _name_of(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: _Id) -> bool:
        try:
            _name_of(checkpoint_id)
        except (TypeError, ValueError):
            return False
        return True


class StorageWriter(_Storage, storage.StorageWriter):
    """The storage writer for `dcp.save` and `dcp.async_save`.

    Every rank passes the same store and name. Each rank writes its own shards, and the coordinator
    then replaces the name atomically. With `overwrite=False`, the save raises `ConflictError` if
    the name exists. `base` names a checkpoint to store patches against, as in `Store.save`.
    """

    def __init__(
        self,
        store: Store | AsyncStore,
        name: str,
        *,
        overwrite: bool = True,
        base: str | None = None,
    ) -> None:
        super().__init__(store, name)
        self._overwrite = overwrite
        self._base = None if base is None else check_name(base)
        self._ticket: Ticket | None = None
        self._repository.require_writable()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ticket": None}

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self._name, save_id=str(uuid.uuid4()))

    # DCP passes `use_collectives` only to a parameter that is called `kwargs`.
    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        has_peers = dist.is_initialized() and dist.get_world_size() > 1
        if has_peers and not kwargs.get("use_collectives", True):
            raise ValueError(
                "use_collectives=False is not supported with several ranks: "
                "no rank would know when the checkpoint is complete"
            )
        if self._ticket is not None:  # left by a save that failed
            self._ticket.close()
        # This is DCP's first call for a save. Take the ticket now, so that later writes win.
        self._ticket = self._repository.ticket(self._name, lengthy=True) if is_coordinator else None

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        # Fail before any shard is written. The commit checks the condition again.
        self._repository.check_condition(self._name, self._overwrite)
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[storage.WriteResult]]:
        results = writing.write_items(self._repository, self._name, self._base, plan.items, planner)
        return _done(results)

    def finish(self, metadata: Metadata, results: list[list[storage.WriteResult]]) -> None:
        ticket, self._ticket = self._ticket, None
        with ticket or self._repository.ticket(self._name) as ticket:
            commit = writing.prepare_commit(self._name, metadata, results, self._overwrite)
            self._repository.write(ticket, commit)


class StorageReader(_Storage, storage.StorageReader):
    """The storage reader for `dcp.load`. It also reads a state dict that `Store.save` wrote.

    All ranks read the same version of the name, even if the name is replaced during the load.
    """

    _checkpoint: Checkpoint | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_checkpoint": None}

    def reset(self, checkpoint_id: _Id | None = None) -> None:
        super().reset(checkpoint_id)
        self._checkpoint = None

    # Do not accept `kwargs`: DCP would then retry on a failed rank alone, while the others wait.
    def read_metadata(self) -> Metadata:
        try:
            self._checkpoint = Checkpoint(self._repository.snapshot(self._name))
        except NotFoundError as error:
            if not (step := self._name.rpartition("/")[2]).isdecimal():
                raise
            raise NotFoundError(
                f"{error}. If only the run's mirror has this step, download it first with "
                f"run.load({step}, keys=[]), or use run.restore"
            ) from None
        metadata = self._checkpoint.metadata()
        metadata.storage_meta = StorageMeta(
            self._name, save_id=self._checkpoint.id.version, load_id=str(uuid.uuid4())
        )
        return metadata

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return replace(plan, storage_data=self._opened().id)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        choices = reading.choose_versions(self._opened(), [plan.storage_data for plan in plans])
        return [
            replace(plan, storage_data=choice) for plan, choice in zip(plans, choices, strict=True)
        ]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        checkpoint = reading.open_chosen(self._repository, self._opened(), plan.storage_data)
        reading.Reader(checkpoint, planner).read(plan.items)
        return _done(None)

    def _opened(self) -> Checkpoint:
        if self._checkpoint is None:
            raise CasStoreError("read_metadata() must be called first")
        return self._checkpoint


def _name_of(checkpoint_id: _Id) -> str:
    is_path = isinstance(checkpoint_id, os.PathLike)
    return check_name(os.fspath(checkpoint_id) if is_path else checkpoint_id)


def _done(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future
