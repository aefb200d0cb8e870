"""One rank's part of a save: its chunks, durable and pinned until the coordinator has committed."""

import io
import os
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.planner import SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from casstore._arrays.base import Source
from casstore._arrays.sources import content_of
from casstore._engine import saving
from casstore._engine.flatten import flatten
from casstore._engine.parts import Parts
from casstore._format.tree import Node, Tensor
from casstore._storage.staging import Staging
from casstore.errors import MismatchError, UnsupportedValueError
from casstore.integrations._dcp import objects

BATCH_BYTES = 1 << 30  # gc waits for a batch, and the disk idles between two
_TRANSFORMED_BATCH_BYTES = 256 << 20  # a planner may allocate what it resolves


class _Pins:
    """Keeps a rank's chunks from `gc()` until nothing refers to this object.

    DCP tells a rank neither that the save is committed nor that it failed. But it keeps the rank's
    results for exactly that long, so they hold this.
    """

    def __init__(self, parts: Parts) -> None:
        staging = Staging(parts.storage.local)
        self.add = staging.pin
        self.release = weakref.finalize(self, _close_in_process, staging, os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # pins stay with their rank


def _close_in_process(staging: Staging, owner: int) -> None:
    if os.getpid() == owner:  # not in a loader worker that was forked during the save
        staging.close()


@dataclass(slots=True)
class Written:
    """What the coordinator learns of one item."""

    name: str
    node: Node
    small: dict[Tensor, bytes]
    """The content of the tensors that have no chunks, for the manifest."""
    pins: _Pins | None


def write_items(
    parts: Parts, name: str, items: list[WriteItem], planner: SavePlanner
) -> list[WriteResult]:
    pins = _Pins(parts)
    limit = BATCH_BYTES if _resolves_as_is(planner) else _TRANSFORMED_BATCH_BYTES
    results = []
    batch: dict[Tensor, Source] = {}
    batch_bytes = 0
    try:
        for item in items:
            node, sources = _resolve(item, planner)
            written = Written(name, node, {}, pins)
            for tensor, source in sources.items():
                # The whole tensor's size decides, so that all of its shards go the same way.
                if (item.tensor_storage_size() or tensor.spec.nbytes) <= saving.SMALL_BYTES:
                    written.small[tensor] = content_of(source).tobytes()
                else:
                    batch[tensor] = source
                    batch_bytes += tensor.spec.nbytes
            size = sum(tensor.spec.nbytes for tensor in sources)
            results.append(WriteResult(item.index, size, written))
            if batch_bytes >= limit:
                _store(parts, pins, batch)
                batch, batch_bytes = {}, 0
        if batch_bytes:
            _store(parts, pins, batch)
    except BaseException:
        pins.release()
        raise
    return results


def _store(parts: Parts, pins: _Pins, sources: dict[Tensor, Source]) -> None:
    # The lock is never held while another rank is awaited, which may itself be waiting for gc.
    with saving.writer_for(parts, sources) as writer, parts.holding_off_collection():
        saving.store_chunks(parts, writer, sources)
        writer.flush()
        pins.add(chunk.digest for tensor in sources for chunk in tensor.chunks)


def _resolves_as_is(planner: SavePlanner) -> bool:
    return all(
        getattr(getattr(planner, method, None), "__func__", None)
        is getattr(DefaultSavePlanner, method)
        for method in ("resolve_data", "lookup_object", "transform_object")
    )


def _resolve(item: WriteItem, planner: SavePlanner) -> tuple[Node, dict[Tensor, Source]]:
    key = item.index.fqn
    if item.tensor_data is None:
        sources: dict[Tensor, Source] = {}
        return objects.to_node(_object_of(item, planner), key, sources), sources
    if not isinstance(data := planner.resolve_data(item), torch.Tensor):
        raise UnsupportedValueError(f"the planner gave a {type(data).__name__} for tensor {key!r}")
    if data.shape != (planned := item.tensor_data.chunk.sizes):
        raise MismatchError(
            f"a shard of {key!r} has the shape {list(data.shape)}, but {list(planned)} was planned"
        )
    flattened = flatten(data.detach(), None, key)
    return flattened.value, flattened.sources


def _object_of(item: WriteItem, planner: Any) -> Any:
    """The state dict's own object, unless the planner changes it. No code in its bytes is run."""
    if _resolves_as_is(planner):
        return planner.lookup_object(item.index)
    data = planner.resolve_data(item)
    with suppress(AttributeError, ValueError):  # the planner has no such object to look up
        original = planner.lookup_object(item.index)
        if objects.serialized(original).getvalue() == data.getvalue():
            return original
    try:
        return torch.load(io.BytesIO(data.getvalue()), "cpu", weights_only=True)
    except Exception as error:  # torch raises whatever its parsers trip over
        raise UnsupportedValueError(
            f"cannot save {item.index.fqn}: the planner's bytes are not what torch.save makes of "
            "plain data and tensors, and casstore stores no pickle"
        ) from error
