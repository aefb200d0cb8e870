"""Loads a checkpoint: the ranks agree on one version, and each reads into its own tensors."""

import io
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlanner, ReadItem

from casstore._core import (
    Branch,
    ManifestFile,
    Node,
    Repository,
    Request,
    Snapshot,
    Tensor,
    load_tree,
    rebuild,
    tensors_in,
)
from casstore.checkpoints._shards import Sharded, slices_of
from casstore.checkpoints._torch import can_read_into, is_on_supported_device
from casstore.errors import (
    CasStoreError,
    ConflictError,
    CorruptError,
    MismatchError,
    NotFoundError,
    UnsupportedValueError,
)
from casstore.integrations._dcp import layout
from casstore.store import Key

TEMPORARY_BYTES = 256 << 20
_TORCH_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


class CheckpointId(NamedTuple):
    """The name and version that a rank has opened."""

    name: str
    version: str


class Checkpoint:
    """One version of a name, presented as DCP's items."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.id = CheckpointId(snapshot.name, snapshot.version)

    @cached_property
    def items(self) -> layout.Items:
        return layout.items_of(self.snapshot)

    def metadata(self) -> Metadata:
        described = {key: _describe(key, item) for key, item in self.items.by_key.items()}
        return Metadata(described, self.items.planner_data)


def choose_versions(
    coordinator: Checkpoint, opened: list[object]
) -> list[CheckpointId | ManifestFile]:
    """Decide, on the coordinator, which version each rank reads.

    A rank that opened the agreed version gets its own id back. A rank that opened a different
    version of the coordinator's name gets the coordinator's manifest.
    """
    choices: list[CheckpointId | ManifestFile] = []
    versions = {coordinator.id.name: coordinator.id.version}
    for rank_id in opened:
        if not isinstance(rank_id, CheckpointId):
            raise _storage_data_error()
        if versions.setdefault(rank_id.name, rank_id.version) == rank_id.version:
            choices.append(rank_id)
        elif rank_id.name == coordinator.id.name:
            choices.append(coordinator.snapshot.stored)
        else:
            raise _replaced_error(rank_id.name)
    return choices


def open_chosen(repository: Repository, own: Checkpoint, choice: object) -> Checkpoint:
    """Return the checkpoint that `choose_versions` chose for this rank."""
    if isinstance(choice, ManifestFile):
        chosen = Checkpoint(repository.snapshot_of(choice))
        # This rank made its plan for its own version, so the items and shards must be the same.
        if chosen.metadata() != own.metadata():
            raise _replaced_error(own.id.name)
        return chosen
    if choice != own.id:
        raise _storage_data_error()
    return own


def _replaced_error(name: str) -> ConflictError:
    return ConflictError(f"{name!r} was replaced while the ranks opened it: load it again")


def _storage_data_error() -> CasStoreError:
    return CasStoreError(
        "the planner must keep each plan's storage_data, which the ranks use to agree on a version"
    )


def _describe(key: str, item: Sharded | Node) -> TensorStorageMetadata | BytesStorageMetadata:
    if not isinstance(item, Sharded):
        return BytesStorageMetadata()
    if (dtype := _TORCH_DTYPES.get(item.spec.dtype)) is None:
        raise UnsupportedValueError(f"cannot load {key}: torch has no {item.spec.dtype}")
    chunks = [
        ChunkStorageMetadata(torch.Size(shard.offset), torch.Size(shard.spec.shape))
        for shard in item.shards
    ]
    return TensorStorageMetadata(TensorProperties(dtype), torch.Size(item.spec.shape), chunks)


class _TensorRead(NamedTuple):
    item: ReadItem
    stored: Tensor
    target: torch.Tensor
    buffer: torch.Tensor
    """The target, or a temporary tensor if the stored bytes cannot be read directly into it."""


class Reader:
    def __init__(self, checkpoint: Checkpoint, planner: LoadPlanner) -> None:
        self._checkpoint = checkpoint
        self._planner = planner
        self._shards = {
            (key, offset): tensor
            for key, item in checkpoint.items.by_key.items()
            if isinstance(item, Sharded)
            for offset, tensor in item.shards
        }

    def read(self, items: list[ReadItem]) -> None:
        """Read one rank's items. Never retry on a newer version: the other ranks read this one."""
        self._read_tensors([item for item in items if item.type == LoadItemType.TENSOR])
        for item in items:
            if item.type == LoadItemType.BYTE_IO:
                self._read_object(item)

    def _read_tensors(self, items: list[ReadItem]) -> None:
        # A planner that overrides `commit_tensor` may return the same buffer for every item.
        commit = getattr(self._planner.commit_tensor, "__func__", None)
        one_by_one = commit is not DefaultLoadPlanner.commit_tensor
        batch: list[_TensorRead] = []
        temporary_bytes = 0
        for item in items:
            if isinstance(stored := self._stored(item), Branch):
                self._read_tensor_object(item, stored)
                continue
            read = self._prepare(item, stored)
            batch.append(read)
            if read.buffer is not read.target:
                temporary_bytes += read.buffer.nbytes
            if one_by_one or temporary_bytes >= TEMPORARY_BYTES:
                self._read_batch(batch)
                batch, temporary_bytes = [], 0
        if batch:
            self._read_batch(batch)

    def _read_object(self, item: ReadItem) -> None:
        key, by_key = item.storage_index.fqn, self._checkpoint.items.by_key
        if key not in by_key or isinstance(node := by_key[key], Sharded):
            raise NotFoundError(f"{self._checkpoint.id.name!r} has no non-tensor item {key!r}")
        value = self._value_of(key, node)
        # The planner unpickles these bytes, so they are made here and never come from the store.
        stream = io.BytesIO()
        # Protocol 2 drops the `fold` of a time, but is the only one that `weights_only` reads.
        torch.save(value, stream, pickle_protocol=4 if _contains_time(node) else 2)
        stream.seek(0)
        self._planner.load_bytes(item, stream)

    def _value_of(self, key: str, node: Node) -> Any:
        tensors = [tensor for _, tensor in tensors_in(node)]
        arrays = dict(zip(tensors, self._load(tensors, Request()), strict=True))
        try:
            return rebuild(node, arrays.__getitem__, _allowed_class)
        except (CorruptError, MismatchError, UnsupportedValueError) as error:
            raise type(error)(f"cannot load {key}: {error}") from None

    def _read_tensor_object(self, item: ReadItem, stored: Branch) -> None:
        """Load a sparse, quantized or subclassed shard whole, and let torch copy it."""
        key, target = item.storage_index.fqn, self._target(item)
        value = self._value_of(key, stored)
        try:
            # Do not detach the target: its indices or scales would then stay unchanged.
            with torch.no_grad():
                for axis, size in enumerate(item.lengths):
                    if size != value.shape[axis]:
                        value = value.narrow(axis, item.storage_offsets[axis], size)
                if target.layout == torch.strided != value.layout:
                    value = value.to_dense()
                elif target.layout not in (torch.strided, torch.sparse_coo):
                    target.resize_as_sparse_(value)
                target.copy_(value)
        except (RuntimeError, ValueError, AssertionError) as error:
            raise MismatchError(f"cannot load {key}, a stored {stored.extra!s}: {error}") from None
        self._planner.commit_tensor(item, target)

    def _stored(self, item: ReadItem) -> Tensor | Branch:
        key = item.storage_index.fqn
        offset = tuple(item.storage_index.offset or (0,) * len(item.lengths))
        if (stored := self._shards.get((key, offset))) is None:
            raise NotFoundError(
                f"{self._checkpoint.id.name!r} has no shard of {key!r} at {list(offset)}"
            )
        return stored

    def _target(self, item: ReadItem) -> torch.Tensor:
        key, lengths = item.storage_index.fqn, item.lengths
        target = self._planner.resolve_tensor(item)
        if target.shape != lengths:
            raise MismatchError(
                f"cannot load {key}: the plan reads the shape {list(lengths)}, but the target has "
                f"the shape {list(target.shape)}"
            )
        if target.is_meta:
            raise MismatchError(f"cannot load {key}: a tensor on the meta device has no memory")
        return target

    def _prepare(self, item: ReadItem, stored: Tensor) -> _TensorRead:
        target, lengths = self._target(item).detach(), item.lengths
        if can_read_into(target, stored.spec.dtype):
            return _TensorRead(item, stored, target, target)
        device = target.device if is_on_supported_device(target) else "cpu"
        buffer = torch.empty(lengths, dtype=_TORCH_DTYPES[stored.spec.dtype], device=device)
        return _TensorRead(item, stored, target, buffer)

    def _read_batch(self, batch: list[_TensorRead]) -> None:
        slices: dict[Key, Any] = {
            position: slices_of(item.storage_offsets, item.lengths)
            for position, (item, stored, _, _) in enumerate(batch)
            if item.lengths != stored.spec.shape
        }
        request = Request(slices=slices, into=[read.buffer for read in batch])
        # Copy the nodes: a load has one target for each node, but a shard may fill several.
        self._load([copy(read.stored) for read in batch], request)
        for item, _, target, buffer in batch:
            if buffer is not target:
                target.copy_(buffer)
            self._planner.commit_tensor(item, target)

    def _load(self, tensors: list[Tensor], request: Request) -> Any:
        root = Branch("list", dict(enumerate(tensors)))
        return load_tree(self._checkpoint.snapshot, root, request)


def _allowed_class(name: str) -> type:
    """Find a class among torch's safe globals, or raise: plain data must not replace an object."""
    for cls in torch.serialization.get_safe_globals():
        if isinstance(cls, type):
            # A spawned rank runs the main script as `__mp_main__`, which is saved as `__main__`.
            own_name = f"{cls.__module__}.{cls.__qualname__}"
            if name in (own_name, own_name.replace("__mp_main__", "__main__")):
                return cls
    raise UnsupportedValueError(
        f"it holds a {name}. Allow that class with casstore.register "
        "or torch.serialization.add_safe_globals"
    )


def _contains_time(node: Node) -> bool:
    if not isinstance(node, Branch):
        return False
    is_time = node.extra in ("datetime.datetime", "datetime.time")
    return is_time or any(map(_contains_time, node.children.values()))
