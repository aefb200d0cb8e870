"""A load: the ranks agree on one version, and each reads its chunks straight into its tensors."""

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
    Node,
    Repository,
    Request,
    Snapshot,
    Tensor,
    load_tree,
    optional_module,
    rebuild,
    tensors_in,
)
from casstore.errors import (
    CasStoreError,
    ConflictError,
    CorruptError,
    MismatchError,
    NotFoundError,
    UnsupportedValueError,
)
from casstore.integrations._dcp import layout
from casstore.integrations._dcp.shards import Sharded, box_at
from casstore.store import Key

SPARE_BYTES = 256 << 20
_TORCH_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


class Seen(NamedTuple):
    name: str
    version: str


class Replacement(NamedTuple):
    """The coordinator's version, for a rank that has seen another."""

    stored: Any


class Checkpoint:
    """One version of a name, as DCP's items."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.seen = Seen(snapshot.name, snapshot.version)

    @cached_property
    def items(self) -> layout.Items:
        return layout.items_of(self.snapshot)

    def metadata(self) -> Metadata:
        described = {key: _describe(key, item) for key, item in self.items.by_key.items()}
        return Metadata(described, self.items.planner_data)


def agree(coordinators: Checkpoint, seen: list[object]) -> list[Seen | Replacement]:
    """For each rank, what it has seen if it may go on with that, or else what to read instead."""
    verdicts: list[Seen | Replacement] = []
    versions = dict([coordinators.seen])
    for each in seen:
        if not isinstance(each, Seen):
            raise _dropped()
        if versions.setdefault(each.name, each.version) == each.version:
            verdicts.append(each)
        elif each.name == coordinators.seen.name:
            verdicts.append(Replacement(coordinators.snapshot.stored))
        else:
            raise _replaced(each.name)
    return verdicts


def follow(repository: Repository, own: Checkpoint, verdict: object) -> Checkpoint:
    if isinstance(verdict, Replacement):
        agreed = Checkpoint(repository.snapshot_of(verdict.stored))
        # This rank's plan is for its own version, and fits only one with the same shards.
        if agreed.metadata() != own.metadata():
            raise _replaced(own.seen.name)
        return agreed
    if verdict != own.seen:
        raise _dropped()
    return own


def _replaced(name: str) -> ConflictError:
    return ConflictError(f"{name!r} was replaced while the ranks opened it: load it again")


def _dropped() -> CasStoreError:
    return CasStoreError(
        "the planner must keep each plan's storage_data, by which the ranks agree on a version"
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


class _Fill(NamedTuple):
    item: ReadItem
    stored: Tensor
    target: torch.Tensor
    buffer: torch.Tensor
    """The target, or a spare if the stored bytes cannot go into it as they are."""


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
        """Read a rank's items. It cannot start again alone: the others have read this version."""
        self._read_tensors([item for item in items if item.type == LoadItemType.TENSOR])
        for item in items:
            if item.type == LoadItemType.BYTE_IO:
                self._read_object(item)

    def _read_tensors(self, items: list[ReadItem]) -> None:
        # A planner that acts on a commit may lend the same buffer for every item.
        commit = getattr(self._planner.commit_tensor, "__func__", None)
        one_by_one = commit is not DefaultLoadPlanner.commit_tensor
        batch: list[_Fill] = []
        spare_bytes = 0
        for item in items:
            if isinstance(stored := self._stored(item), Branch):
                self._read_tensor_object(item, stored)
                continue
            batch.append(fill := self._resolve(item, stored))
            if fill.buffer is not fill.target:
                spare_bytes += fill.buffer.nbytes
            if one_by_one or spare_bytes >= SPARE_BYTES:
                self._fill(batch)
                batch, spare_bytes = [], 0
        if batch:
            self._fill(batch)

    def _read_object(self, item: ReadItem) -> None:
        key, by_key = item.storage_index.fqn, self._checkpoint.items.by_key
        if key not in by_key or isinstance(node := by_key[key], Sharded):
            raise NotFoundError(f"{self._checkpoint.seen.name!r} has no plain item {key!r}")
        value = self._value_of(key, node)
        # The planner unpickles this, so it is made here, of plain data, and never from the store.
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
            # Not into a detached target, which would keep its own indices or scales.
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
                f"{self._checkpoint.seen.name!r} has no shard of {key!r} at {list(offset)}"
            )
        return stored

    def _target(self, item: ReadItem) -> torch.Tensor:
        key, lengths = item.storage_index.fqn, item.lengths
        target = self._planner.resolve_tensor(item)
        if target.shape != lengths:
            raise MismatchError(
                f"{list(lengths)} of {key!r} is to be read, into the shape {list(target.shape)}"
            )
        if target.is_meta:
            raise MismatchError(f"cannot load {key}: a tensor on the meta device has no memory")
        return target

    def _resolve(self, item: ReadItem, stored: Tensor) -> _Fill:
        target, lengths = self._target(item).detach(), item.lengths
        dtype = _TORCH_DTYPES[stored.spec.dtype]
        reachable = target.is_cpu or (target.is_cuda and optional_module("cupy") is not None)
        is_plain = type(target) is torch.Tensor and target.layout == torch.strided
        if reachable and is_plain and target.dtype == dtype and target.is_contiguous():
            return _Fill(item, stored, target, target)
        spare = torch.empty(lengths, dtype=dtype, device=target.device if reachable else "cpu")
        return _Fill(item, stored, target, spare)

    def _fill(self, batch: list[_Fill]) -> None:
        slices: dict[Key, Any] = {
            position: box_at(item.storage_offsets, item.lengths)
            for position, (item, stored, _, _) in enumerate(batch)
            if item.lengths != stored.spec.shape
        }
        request = Request(slices=slices, into=[fill.buffer for fill in batch])
        # Copies, because a load gives each node one target, and a shard may have several.
        self._load([copy(fill.stored) for fill in batch], request)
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
        if isinstance(cls, type) and f"{cls.__module__}.{cls.__qualname__}" == name:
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
