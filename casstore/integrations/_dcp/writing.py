"""Saves a checkpoint: each rank stores and pins its chunks, and the coordinator commits them."""

import io
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from casstore import TensorSpec
from casstore._core import (
    Branch,
    Chunk,
    Flattened,
    Memory,
    Node,
    Path,
    PendingChunks,
    Repository,
    Tensor,
    Transaction,
    check_spec,
    tensors_in,
)
from casstore.checkpoints import _shards as shards
from casstore.checkpoints._shards import Shard, Sharded
from casstore.errors import CorruptError, MismatchError, UnsupportedValueError
from casstore.integrations._dcp import layout

_TRANSFORMED_BATCH_BYTES = 256 << 20  # a custom planner may allocate a copy of each tensor


@dataclass(slots=True)
class WrittenItem:
    """What a rank reports to the coordinator about one item."""

    name: str
    node: Node
    inline: dict[Tensor, Memory]
    """The content of the inline tensors, which have no chunks."""
    pins: PendingChunks | None
    """Protects the rank's chunks from `gc()` while this object lives. Pickling makes it None.

    DCP does not tell a rank when the save commits or fails, but it keeps the rank's results
    until then.
    """


def write_items(
    repository: Repository,
    name: str,
    base: str | None,
    items: list[WriteItem],
    planner: SavePlanner,
) -> list[WriteResult]:
    """Store and pin the chunks of one rank's items, in batches."""
    in_base = _base_items(repository, base)
    pins = repository.pending_chunks()
    limit = shards.BATCH_BYTES if _uses_default_resolving(planner) else _TRANSFORMED_BATCH_BYTES
    results = []
    batches = shards.Batches(repository, pins, limit)
    try:
        for item in items:
            flattened = _resolve(item, planner)
            written = WrittenItem(name, flattened.value, {}, pins)
            for path, tensor in tensors_in(flattened.value):
                source, size = flattened.sources[tensor], tensor.spec.nbytes
                if item.tensor_data is not None and not path:
                    # Use the whole tensor's size, so that all of its shards are inline or none is.
                    size = TensorSpec(tensor.spec.dtype, item.tensor_data.size).nbytes
                if size <= Flattened.INLINE_BYTES:
                    written.inline[tensor] = source.copy().memory
                else:
                    earlier = _base_chunks(in_base.get(item.index.fqn), item, path, tensor)
                    batches.add(tensor, source, earlier)
            results.append(WriteResult(item.index, flattened.nbytes, written))
        batches.finish()
    except BaseException:
        pins.close()
        raise
    return results


def _base_items(repository: Repository, base: str | None) -> dict[str, Sharded | Node]:
    """Return the items of the base. gc may remove its chunks, so the transaction checks each."""
    if base is None:
        return {}
    with repository.ticket(base) as ticket:
        ticket.wait()
    try:
        snapshot = repository.snapshot(base, inline=False)
        return layout.items_of(snapshot).by_key if snapshot.manifest.may_be_base else {}
    except CorruptError:
        return {}


def _base_chunks(
    in_base: Sharded | Node, item: WriteItem, path: Path, tensor: Tensor
) -> list[Chunk]:
    if not isinstance(in_base, Sharded) or (planned := item.tensor_data) is None:
        return []
    shape, offset = tuple(planned.size), tuple(planned.chunk.offsets)
    return shards.base_chunks(in_base, shape, offset, path, tensor)


def _uses_default_resolving(planner: SavePlanner) -> bool:
    return all(
        getattr(getattr(planner, method, None), "__func__", None)
        is getattr(DefaultSavePlanner, method)
        for method in ("resolve_data", "lookup_object", "transform_object")
    )


def _resolve(item: WriteItem, planner: SavePlanner) -> Flattened:
    key = item.index.fqn
    if item.tensor_data is None:
        return Flattened.of(_object_of(item, planner), None, key)
    if not isinstance(data := planner.resolve_data(item), torch.Tensor):
        raise UnsupportedValueError(
            f"the planner resolved the tensor {key!r} to a {type(data).__name__}"
        )
    if data.shape != (planned := item.tensor_data.chunk.sizes):
        raise MismatchError(
            f"a shard of {key!r} has the shape {list(data.shape)}, but {list(planned)} was planned"
        )
    return Flattened.of(data.detach(), None, key, ties=False)


def _object_of(item: WriteItem, planner: Any) -> Any:
    """Return a non-tensor item. If a planner changed it, decode its bytes without running code."""
    if _uses_default_resolving(planner):
        return planner.lookup_object(item.index)
    data = planner.resolve_data(item)
    with suppress(AttributeError, ValueError):  # the planner has no such object to look up
        original = planner.lookup_object(item.index)
        torch.save(original, stream := io.BytesIO())
        if stream.getvalue() == data.getvalue():
            return original
    try:
        return torch.load(io.BytesIO(data.getvalue()), "cpu", weights_only=True)
    except Exception as error:  # torch's parsers raise many types of errors
        raise UnsupportedValueError(
            f"cannot save {item.index.fqn}: casstore stores no pickle, and torch.load with "
            "weights_only=True cannot read the planner's bytes"
        ) from error


def prepare_commit(
    name: str, metadata: Metadata, results: list[list[WriteResult]], overwrite: bool
) -> Callable[[Transaction], object]:
    """Join the ranks' results into one tree, and return the function that commits it."""
    if added := vars(metadata).keys() - {field.name for field in fields(Metadata)}:
        raise UnsupportedValueError(
            f"the metadata's attribute {min(added)!r} would be lost: put it in planner_data"
        )
    inline: dict[Tensor, Memory] = {}
    by_key: dict[str, list[WriteResult]] = defaultdict(list)
    for rank, rank_results in enumerate(results):
        for result in rank_results:
            written: WrittenItem = result.storage_data
            if written.name != name:
                raise MismatchError(
                    f"rank {rank} saves as {written.name!r}, but the coordinator as {name!r}: "
                    "pass the same name on every rank"
                )
            inline.update(written.inline)
            by_key[result.index.fqn].append(result)
    nodes = {
        key: _node_of(key, described, by_key[key], inline)
        for key, described in metadata.state_dict_metadata.items()
    }
    flattened = Flattened(*layout.to_trees(nodes, metadata.planner_data))
    return shards.committing(name, flattened, inline, overwrite=overwrite)


def _node_of(
    key: str, described: object, results: list[WriteResult], inline: dict[Tensor, Memory]
) -> Node:
    if not results:
        raise MismatchError(f"no rank wrote {key!r}")
    first: Node = results[0].storage_data.node
    if not isinstance(described, TensorStorageMetadata):
        return first
    assert isinstance(first, Tensor | Branch) and first.spec is not None
    spec = TensorSpec(first.spec.dtype, tuple(described.size))
    if isinstance(first, Tensor):
        check_spec(spec)
    elif not math.prod(spec.shape):
        return first
    origin = (0,) * len(spec.shape)
    # Keep one shard for each offset, because a planner may let several ranks write a replica.
    by_offset = {
        tuple(result.index.offset or origin): result.storage_data.node
        for result in results
        if math.prod(result.storage_data.node.spec.shape)
    }
    unique = [Shard(offset, node) for offset, node in by_offset.items()]
    return shards.join(repr(key), Sharded(spec, unique), inline)
