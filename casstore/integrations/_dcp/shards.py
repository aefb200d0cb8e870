"""Joins the shards of a tensor into one node of the stored tree, and splits them again."""

import math
from typing import NamedTuple, TypeGuard

import numpy as np

from casstore import TensorSpec
from casstore._core import ITEM_BYTES, Branch, Memory, Node, Tensor
from casstore.errors import CorruptError, MismatchError

Shape = tuple[int, ...]

_SHARDED = "casstore.Sharded"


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

    def is_complete(self) -> bool:
        """Return whether the shards cover the tensor. Planners prevent overlaps, but not gaps."""
        covered = sum(math.prod(shard.spec.shape) for shard in self.shards)
        return covered >= math.prod(self.spec.shape)

    def is_consistent(self) -> bool:
        dtype, shape = self.spec.dtype, self.spec.shape
        return all(
            shard.spec.dtype == dtype
            and len(shard.offset) == len(shard.spec.shape) == len(shape)
            and all(
                0 <= start <= dim - size
                for start, size, dim in zip(shard.offset, shard.spec.shape, shape, strict=True)
            )
            for shard in self.shards
        )


def join(key: str, sharded: Sharded, inline: dict[Tensor, Memory]) -> Node:
    """Join shards into one ordinary tensor, or into a record if they would need new chunks.

    `inline` has the content of the shards that have no chunks. If such shards are joined, the
    content of the new tensor is added to `inline`.
    """
    if not sharded.is_consistent():
        raise MismatchError(f"the shards of {key!r} do not fit a tensor of {sharded.spec}")
    if not sharded.is_complete():
        raise MismatchError(
            f"the shards of {key!r} do not cover it: all ranks that hold one must save together"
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
    fields: dict[str | int, Node] = {
        "shape": _sequence("tuple", list(sharded.spec.shape)),
        "offsets": _sequence("list", [_sequence("tuple", list(offset)) for offset, _ in shards]),
        "shards": _sequence("list", [tensor for _, tensor in shards]),
    }
    return Branch("record", fields, _SHARDED)


def is_sharded(node: Node) -> bool:
    return isinstance(node, Branch) and node.kind == "record" and node.extra == _SHARDED


def is_tensor_object(node: Node) -> TypeGuard[Branch]:
    """Return whether a node is a torch tensor that is stored as an object, such as a sparse one."""
    if not isinstance(node, Branch) or node.spec is None:
        return False
    return not str(node.extra).startswith("numpy.")


def split(key: str, node: Node) -> Sharded:
    """Return the shards of a node that `join` made. An ordinary tensor is a single shard."""
    if isinstance(node, Tensor | Branch) and node.spec is not None:
        return Sharded(node.spec, [Shard((0,) * len(node.spec.shape), node)])
    assert isinstance(node, Branch)
    offsets, tensors = (_items(node.children.get(field)) for field in ("offsets", "shards"))
    shards = [
        Shard(_shape(offset), tensor)
        for offset, tensor in zip(offsets, tensors, strict=False)
        if (isinstance(tensor, Tensor) and tensor.is_array) or is_tensor_object(tensor)
    ]
    if shards:
        spec = TensorSpec(shards[0].spec.dtype, _shape(node.children.get("shape")))
        if (sharded := Sharded(spec, shards)).is_consistent() and sharded.is_complete():
            return sharded
    raise CorruptError(f"the stored shards of {key!r} do not make up a tensor")


def slices_of(offset: Shape, sizes: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offset, sizes, strict=True))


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


def _sequence(kind: str, items: list[Node]) -> Branch:
    return Branch(kind, dict(enumerate(items)))


def _items(node: Node) -> list[Node]:
    return list(node.children.values()) if isinstance(node, Branch) else []


def _shape(node: Node) -> Shape:
    return tuple(dim for dim in _items(node) if type(dim) is int)
