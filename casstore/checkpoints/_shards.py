"""Stores the shards of tensors, joins them into nodes of the stored tree, and splits them again.

Distributed runs and the storage for DCP both use this.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple, TypeGuard

import numpy as np

from casstore import Info, TensorSpec
from casstore._core import (
    ITEM_BYTES,
    SHARDED,
    Branch,
    Chunk,
    Flattened,
    Memory,
    MemorySource,
    Node,
    Path,
    PendingChunks,
    Repository,
    Shape,
    Source,
    Tensor,
    Transaction,
    as_one_tensor,
    save,
    shard_record,
    shards_in,
    tensors_in,
    tiles,
)
from casstore.errors import ConflictError, CorruptError, MismatchError, NotFoundError

BATCH_BYTES = 1 << 30  # a larger batch blocks gc for longer, and a smaller one idles the disk more


class Shard(NamedTuple):
    offset: Shape
    tensor: Tensor | Branch
    """A `Branch` is a tensor that is stored as an object, such as a quantized tensor."""

    @property
    def spec(self) -> TensorSpec:
        assert self.tensor.spec is not None
        return self.tensor.spec


class Sharded(NamedTuple):
    spec: TensorSpec
    shards: list[Shard]

    def is_valid(self) -> bool:
        """Return whether the shards have the tensor's dtype, and cover each element once."""
        boxes = [(shard.offset, shard.spec.shape) for shard in self.shards]
        is_uniform = all(shard.spec.dtype == self.spec.dtype for shard in self.shards)
        return is_uniform and tiles(self.spec.shape, boxes)


def join(place: str, sharded: Sharded, inline: dict[Tensor, Memory]) -> Node:
    """Join shards into one tensor, or into a record if they are stored as objects.

    `inline` has the content of the shards that have no chunks. If such shards are joined, the
    content of the new tensor is added to `inline`.
    """
    if not sharded.is_valid():
        raise MismatchError(
            f"the shards of {place} do not cover it, or do not fit a tensor of {sharded.spec}: "
            "all ranks that hold one must save together"
        )
    shards = sorted(sharded.shards, key=lambda shard: shard.offset)
    whole = Tensor("torch", sharded.spec)
    dense = [(offset, tensor) for offset, tensor in shards if isinstance(tensor, Tensor)]
    if len(dense) < len(shards):
        if len(shards) == 1:
            return shards[0].tensor
    elif not any(tensor.chunks for _, tensor in dense):
        inline[whole] = _assemble(sharded.spec, dense, inline)
        return whole
    elif _are_consecutive(sharded.spec.shape, dense):
        whole.chunks = [chunk for _, tensor in dense for chunk in tensor.chunks]
        return whole
    return as_one_tensor(shard_record(sharded.spec.shape, shards))


def is_sharded(node: Node) -> bool:
    return isinstance(node, Branch) and node.kind == "record" and node.extra == SHARDED


def is_tensor_object(node: Node) -> TypeGuard[Branch]:
    """Return whether a node is a torch tensor that is stored as an object, such as a sparse one."""
    if not isinstance(node, Branch) or node.spec is None:
        return False
    return not str(node.extra).startswith("numpy.")


def split(key: str, node: Node) -> Sharded:
    """Return the shards of a node that `join` made. An ordinary tensor is a single shard."""
    if isinstance(node, Tensor) and node.shards:
        return Sharded(node.spec, [Shard(*each) for each in node.shards])
    if isinstance(node, Tensor | Branch) and node.spec is not None:
        return Sharded(node.spec, [Shard((0,) * len(node.spec.shape), node)])
    assert isinstance(node, Branch)
    shape, found = shards_in(node)
    shards = [
        Shard(offset, tensor)
        for offset, tensor in found
        if (isinstance(tensor, Tensor) and tensor.is_array) or is_tensor_object(tensor)
    ]
    if shards and (sharded := Sharded(TensorSpec(shards[0].spec.dtype, shape), shards)).is_valid():
        return sharded
    raise CorruptError(f"the stored shards of {key!r} do not make up a tensor")


def slices_of(offset: Shape, sizes: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offset, sizes, strict=True))


# Writing


class Batches:
    """Stores and pins one rank's tensors, in a short transaction for each batch.

    A transaction that stayed open while waiting for another rank could deadlock, because that rank
    may be waiting for gc.
    """

    def __init__(
        self, repository: Repository, pins: PendingChunks, limit: int, base: str | None = None
    ) -> None:
        self._repository, self._pins, self._limit, self._base = repository, pins, limit, base
        self._sources: dict[Tensor, Source] = {}
        self._bases: dict[Tensor, list[Chunk]] = {}
        self._bytes = 0

    def add(self, tensor: Tensor, source: Source, base: list[Chunk]) -> None:
        self._sources[tensor], self._bases[tensor] = source, base
        self._bytes += tensor.spec.nbytes
        if self._bytes >= self._limit:
            self.finish()

    def finish(self) -> None:
        if self._bytes:
            self._repository.write(None, self._store)
        self._sources, self._bases, self._bytes = {}, {}, 0

    def _store(self, transaction: Transaction) -> None:
        if self._base is not None:
            with suppress(NotFoundError):
                transaction.base(self._base)  # applies the run's limits on patches
        self._pins.pin(transaction, transaction.put(self._sources, bases=self._bases))


def base_chunks(
    base: Sharded, shape: Shape, offset: Shape, path: Path, tensor: Tensor
) -> list[Chunk]:
    """Return the base's chunks from the start of a shard, or none if no chunk starts there.

    `shape` is that of the whole. If the shard is stored as an object, `path` leads to `tensor`
    within that object.
    """
    if base.spec.shape != shape:
        return []
    for shard_offset, shard in base.shards:
        stored = dict(tensors_in(shard)).get(path) if shard_offset == offset else None
        if stored is not None and stored.spec == tensor.spec:
            return stored.chunks
    whole = base.shards[0].tensor
    if path or len(base.shards) > 1 or not isinstance(whole, Tensor):
        return []
    if whole.spec.dtype != tensor.spec.dtype or not tensor.spec.nbytes:
        return []
    # Consecutive shards were joined into one tensor, which kept their chunks.
    start = int(np.ravel_multi_index(offset, shape)) * ITEM_BYTES[base.spec.dtype]
    starts = list(accumulate((chunk.size for chunk in whole.chunks), initial=0))
    return whole.chunks[starts.index(start) :] if start in starts else []


def committing(
    name: str, flattened: Flattened, inline: dict[Tensor, Memory], *, overwrite: bool
) -> Callable[[Transaction], Info]:
    """Return the function that commits a tree whose other tensors the ranks have stored."""
    tensors = [tensor for _, tensor in tensors_in(flattened.value)]
    for tensor in tensors:
        if (memory := inline.get(tensor)) is not None:
            flattened.sources[tensor] = MemorySource(
                tensor.kind, tensor.spec, tensor.traits, memory
            )

    def commit(transaction: Transaction) -> Info:
        # A rank's pins end when it dies, and one path may lead to different disks on two hosts.
        if missing := transaction.count_missing(c for tensor in tensors for c in tensor.chunks):
            raise ConflictError(
                f"{name!r} is not saved, because the coordinator cannot find {missing} of its "
                "chunks: the ranks do not share one store, or gc ran offline or after a rank died"
            )
        return save(name, flattened, overwrite, None, transaction)

    return commit


# Layouts


def _assemble(
    spec: TensorSpec, shards: list[tuple[Shape, Tensor]], inline: dict[Tensor, Memory]
) -> Memory:
    item = np.dtype(f"V{ITEM_BYTES[spec.dtype]}")
    whole = np.zeros(spec.shape or 1, item)
    for offset, tensor in shards:
        sizes = tensor.spec.shape
        whole[slices_of(offset, sizes)] = inline[tensor].view(item).reshape(sizes)
    return whole.reshape(-1).view(np.uint8)


def _are_consecutive(shape: Shape, shards: list[tuple[Shape, Tensor]]) -> bool:
    """Return whether the shards, in order, are consecutive ranges of the tensor in C order."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    end = 0
    for offset, tensor in shards:
        sizes = tensor.spec.shape
        first = sum(start * stride for start, stride in zip(offset, strides, strict=True))
        span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        if first != end or span != math.prod(sizes):
            return False
        end += span
    return end == math.prod(shape)
