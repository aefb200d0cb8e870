"""A save: each rank stores and pins its chunks, and the coordinator commits one manifest."""

import io
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from casstore import TensorSpec
from casstore._core import (
    ITEM_BYTES,
    Flattened,
    Memory,
    MemorySource,
    Node,
    Path,
    Repository,
    Tensor,
    Transaction,
    check_spec,
    save,
    tensors_in,
)
from casstore.errors import ConflictError, CorruptError, MismatchError, UnsupportedValueError
from casstore.integrations._dcp import layout, shards
from casstore.integrations._dcp.shards import Shard, Sharded

BATCH_BYTES = 1 << 30  # gc waits for a batch, and the disk idles between two
_TRANSFORMED_BATCH_BYTES = 256 << 20  # a planner may allocate what it resolves


@dataclass(slots=True)
class Written:
    """What the coordinator learns of one item."""

    name: str
    node: Node
    small: dict[Tensor, Memory]
    """The content of the tensors that have no chunks, for the manifest."""
    pins: object
    """Pins that keep the rank's chunks from `gc()` until nothing refers to the pins.

    DCP tells a rank neither that the save is committed nor that it failed. But it keeps the rank's
    results for exactly that long.
    """


def write_items(
    repository: Repository,
    name: str,
    base: str | None,
    items: list[WriteItem],
    planner: SavePlanner,
) -> list[WriteResult]:
    earlier = _items_in(repository, base)
    pins = repository.pending_chunks()
    limit = BATCH_BYTES if _resolves_as_is(planner) else _TRANSFORMED_BATCH_BYTES
    results = []
    batch, bases = {}, {}
    batch_bytes = 0
    try:
        for item in items:
            flattened = _resolve(item, planner)
            written = Written(name, flattened.value, {}, pins)
            for path, tensor in tensors_in(flattened.value):
                source, size = flattened.sources[tensor], tensor.spec.nbytes
                if item.tensor_data is not None and not path:
                    # The whole tensor's size decides, so that all of its shards go the same way.
                    size = TensorSpec(tensor.spec.dtype, item.tensor_data.size).nbytes
                if size <= Flattened.INLINE_BYTES:
                    written.small[tensor] = source.copy().memory
                else:
                    batch[tensor] = source
                    bases[tensor] = _chunks_before(earlier.get(item.index.fqn), item, path, tensor)
                    batch_bytes += tensor.spec.nbytes
            results.append(WriteResult(item.index, flattened.nbytes, written))
            if batch_bytes >= limit:
                _store(repository, pins, batch, bases)
                batch, bases, batch_bytes = {}, {}, 0
        if batch_bytes:
            _store(repository, pins, batch, bases)
    except BaseException:
        pins.close()
        raise
    return results


def _store(
    repository: Repository, pins: Any, batch: dict[Tensor, Any], bases: dict[Tensor, list[Any]]
) -> None:
    # No transaction lasts while another rank is awaited, which may itself be waiting for gc.
    repository.write(None, lambda writing: pins.pin(writing, writing.put(batch, bases=bases)))


def _items_in(repository: Repository, base: str | None) -> dict[str, Sharded | Node]:
    """The items of the base. Its chunks may go meanwhile: the transaction checks each."""
    if base is None:
        return {}
    with repository.ticket(base) as ticket:
        ticket.wait()
    try:
        snapshot = repository.snapshot(base, inline=False)
        return layout.items_of(snapshot).by_key if snapshot.manifest.may_be_base else {}
    except CorruptError:
        return {}


def _chunks_before(
    earlier: Sharded | Node, item: WriteItem, path: Path, tensor: Tensor
) -> list[Any]:
    """The chunks that hold a shard in the base, if it starts at one of them.

    `path` leads to the tensor if the shard is an object.
    """
    if not isinstance(earlier, Sharded) or (planned := item.tensor_data) is None:
        return []
    if earlier.spec.shape != tuple(planned.size):
        return []
    offset = tuple(planned.chunk.offsets)
    for at, shard in earlier.shards:
        stored = dict(tensors_in(shard)).get(path) if at == offset else None
        if stored is not None and stored.spec == tensor.spec:
            return stored.chunks
    whole = earlier.shards[0].tensor
    if path or len(earlier.shards) > 1 or not isinstance(whole, Tensor):
        return []
    if whole.spec.dtype != tensor.spec.dtype or not tensor.spec.nbytes:
        return []
    # Shards that lay end to end were joined, and kept their chunks.
    chunks = whole.chunks
    start = int(np.ravel_multi_index(offset, earlier.spec.shape)) * ITEM_BYTES[earlier.spec.dtype]
    starts = list(accumulate((chunk.size for chunk in chunks), initial=0))
    return chunks[starts.index(start) :] if start in starts else []


def _resolves_as_is(planner: SavePlanner) -> bool:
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
        raise UnsupportedValueError(f"the planner gave a {type(data).__name__} for tensor {key!r}")
    if data.shape != (planned := item.tensor_data.chunk.sizes):
        raise MismatchError(
            f"a shard of {key!r} has the shape {list(data.shape)}, but {list(planned)} was planned"
        )
    return Flattened.of(data.detach(), None, key, ties=False)


def _object_of(item: WriteItem, planner: Any) -> Any:
    """The state dict's own object, unless the planner changes it. No code in its bytes is run."""
    if _resolves_as_is(planner):
        return planner.lookup_object(item.index)
    data = planner.resolve_data(item)
    with suppress(AttributeError, ValueError):  # the planner has no such object to look up
        original = planner.lookup_object(item.index)
        torch.save(original, stream := io.BytesIO())
        if stream.getvalue() == data.getvalue():
            return original
    try:
        return torch.load(io.BytesIO(data.getvalue()), "cpu", weights_only=True)
    except Exception as error:  # torch raises whatever its parsers trip over
        raise UnsupportedValueError(
            f"cannot save {item.index.fqn}: the planner's bytes are not what torch.save makes of "
            "plain data and tensors, and casstore stores no pickle"
        ) from error


def prepare_commit(
    name: str, metadata: Metadata, results: list[list[WriteResult]], overwrite: bool
) -> Callable[[Transaction], None]:
    """Join the ranks' results into one tree, and give the function that commits it."""
    if added := vars(metadata).keys() - {field.name for field in fields(Metadata)}:
        raise UnsupportedValueError(
            f"the metadata's attribute {min(added)!r} would be lost: put it in planner_data"
        )
    small: dict[Tensor, Memory] = {}
    by_key: dict[str, list[WriteResult]] = defaultdict(list)
    for rank, of_rank in enumerate(results):
        for result in of_rank:
            written = result.storage_data
            if written.name != name:
                raise MismatchError(
                    f"rank {rank} saves as {written.name!r}, but the coordinator as {name!r}"
                )
            small.update(written.small)
            by_key[result.index.fqn].append(result)
    nodes = {
        key: _node_of(key, described, by_key[key], small)
        for key, described in metadata.state_dict_metadata.items()
    }
    flattened = Flattened(*layout.to_trees(nodes, metadata.planner_data))
    tensors = [tensor for _, tensor in tensors_in(flattened.value)]
    for each in filter(small.__contains__, tensors):
        flattened.sources[each] = MemorySource(each.kind, each.spec, each.traits, small[each])

    def commit(transaction: Transaction) -> None:
        # A rank's pins end if it dies, and ranks may take different disks for one store.
        if missing := transaction.count_missing(c for tensor in tensors for c in tensor.chunks):
            raise ConflictError(
                f"{name!r} is not saved, because the coordinator cannot find {missing} of its "
                "chunks: the ranks do not share one store, or gc ran offline or after a rank died"
            )
        save(name, flattened, overwrite, None, transaction)

    return commit


def _node_of(
    key: str, described: object, results: list[WriteResult], small: dict[Tensor, Memory]
) -> Node:
    if not results:
        raise MismatchError(f"no rank wrote {key!r}")
    first = results[0].storage_data.node
    if not isinstance(described, TensorStorageMetadata):
        return first  # type: ignore[no-any-return]
    spec = TensorSpec(first.spec.dtype, tuple(described.size))
    if isinstance(first, Tensor):
        check_spec(spec)
    elif not math.prod(spec.shape):
        return first  # type: ignore[no-any-return]
    origin = (0,) * len(spec.shape)
    # By offset, because a planner may let several ranks write one replica.
    found = {
        tuple(each.index.offset or origin): each.storage_data.node
        for each in results
        if math.prod(each.storage_data.node.spec.shape)
    }
    return shards.join(key, Sharded(spec, [Shard(*each) for each in found.items()]), small)
