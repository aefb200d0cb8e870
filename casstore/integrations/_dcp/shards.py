"""The shards of one tensor, as one node."""

import math
from typing import NamedTuple, TypeGuard, cast

import numpy as np

from casstore import TensorSpec
from casstore._core import ITEM_BYTES, Branch, Memory, Node, Tensor
from casstore.errors import CorruptError, MismatchError

Shape = tuple[int, ...]

_SHARDED = "casstore.Sharded"


class Shard(NamedTuple):
    offset: Shape
    tensor: Tensor | Branch
    """A branch is an object that stands for a tensor, such as a quantized one."""

    @property
    def spec(self) -> TensorSpec:
        assert self.tensor.spec is not None
        return self.tensor.spec


class Sharded(NamedTuple):
    spec: TensorSpec
    shards: list[Shard]

    def is_whole(self) -> bool:
        """Whether the shards cover the tensor. Planners rule out overlaps, but not always gaps."""
        return sum(math.prod(each.spec.shape) for each in self.shards) >= math.prod(self.spec.shape)

    def is_consistent(self) -> bool:
        dtype, shape = self.spec.dtype, self.spec.shape
        return all(
            shard.spec.dtype == dtype
            and len(shard.offset) == len(shard.spec.shape) == len(shape)
            and all(
                0 <= at <= dim - size
                for at, size, dim in zip(shard.offset, shard.spec.shape, shape, strict=True)
            )
            for shard in self.shards
        )


def join(key: str, sharded: Sharded, small: dict[Tensor, Memory]) -> Node:
    """Join shards into one ordinary tensor, unless that would take cutting their chunks anew.

    `small` has the content of the tensors without chunks, and gets that of a tensor made of them.
    """
    if not sharded.is_consistent():
        raise MismatchError(f"the shards of {key!r} do not fit a tensor of {sharded.spec}")
    if not sharded.is_whole():
        raise MismatchError(
            f"the shards of {key!r} do not cover it: all ranks that hold one must save together"
        )
    shards = sorted(sharded.shards, key=lambda shard: shard.offset)
    whole = Tensor("torch", sharded.spec)
    dense = [(at, tensor) for at, tensor in shards if isinstance(tensor, Tensor)]
    if len(dense) < len(shards):
        if len(shards) == 1:
            return shards[0].tensor
    elif not any(tensor.chunks for _, tensor in dense):
        small[whole] = _paste(sharded.spec, dense, small)
        return whole
    elif _lie_end_to_end(sharded.spec.shape, dense):
        whole.chunks = [chunk for _, tensor in dense for chunk in tensor.chunks]
        return whole
    fields: list[tuple[str, Node]] = [
        ("shape", _sequence("tuple", list(sharded.spec.shape))),
        ("offsets", _sequence("list", [_sequence("tuple", list(at)) for at, _ in shards])),
        ("shards", _sequence("list", [tensor for _, tensor in shards])),
    ]
    return Branch("record", dict(fields), _SHARDED)


def is_sharded(node: Node) -> bool:
    return isinstance(node, Branch) and node.kind == "record" and node.extra == _SHARDED


def is_tensor_object(node: Node) -> TypeGuard[Branch]:
    """Whether a node is an object that DCP takes for a tensor."""
    is_array = isinstance(node, Branch) and node.spec is not None
    return is_array and not str(cast(Branch, node).extra).startswith("numpy.")


def split(key: str, node: Node) -> Sharded:
    """Undo `join`. An ordinary tensor is one shard."""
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
        if (sharded := Sharded(spec, shards)).is_consistent() and sharded.is_whole():
            return sharded
    raise CorruptError(f"the stored shards of {key!r} do not make up a tensor")


def box_at(offset: Shape, sizes: Shape) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(offset, sizes, strict=True))


def _paste(
    spec: TensorSpec, shards: list[tuple[Shape, Tensor]], small: dict[Tensor, Memory]
) -> Memory:
    item = np.dtype(f"V{ITEM_BYTES[spec.dtype]}")
    whole = np.zeros(spec.shape or 1, item)
    for offset, tensor in shards:
        sizes = tensor.spec.shape
        whole[box_at(offset, sizes)] = small[tensor].view(item).reshape(sizes)
    return whole.reshape(-1).view(np.uint8)


def _lie_end_to_end(shape: Shape, shards: list[tuple[Shape, Tensor]]) -> bool:
    """Whether each shard is the next run of the tensor's elements in C order."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    end = 0
    for offset, tensor in shards:
        sizes = tensor.spec.shape
        first = sum(at * stride for at, stride in zip(offset, strides, strict=True))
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
