"""Collects the reads of one restore, to run them in batches once all are known to fit."""

from collections.abc import Callable
from copy import copy
from typing import Any

from casstore._core import (
    Branch,
    Node,
    Path,
    Request,
    Snapshot,
    Tensor,
    classes_in,
    format_path,
    load_tree,
    rebuild,
    tensors_in,
)
from casstore.checkpoints import _shards, _torch
from casstore.errors import MismatchError

Index = tuple[slice, ...] | None


class Filler:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._layouts = snapshot, _torch.Layouts()
        self.devices: dict[Tensor, Any] = {}
        """Where new torch tensors go, if not to the host."""
        self._arrays: dict[Tensor, Any] = {}
        self._new: list[Tensor] = []
        # By place in the state, so that the errors of a load show it.
        self._nodes: dict[Any, Node] = {}
        self._targets: dict[str, Any] = {}
        self._slices: dict[Any, Index] = {}
        self._indirect: list[tuple[Any, Node, Index, Path]] = []

    def mismatch(self, path: Path, problem: str) -> MismatchError:
        place = format_path(path, "state")
        return MismatchError(f"cannot restore {self._snapshot.name!r}: {place} {problem}")

    def fill(self, target: Any, node: Node, path: Path) -> Tensor:
        """Plan to read this rank's part of a torch tensor. Return a node that stands for it."""
        is_array = isinstance(node, Tensor) and node.is_array
        if not (is_array or _shards.is_sharded(node) or _shards.is_tensor_object(node)):
            raise self.mismatch(path, "is a tensor, but another kind of value is stored")
        stored = _shards.split(format_path(path, "state"), node)
        if stored.spec.shape != target.shape:
            raise self.mismatch(
                path, f"has the shape {[*target.shape]}, but {stored.spec} is stored"
            )
        local = _torch.local_tensor(target)
        if local.is_meta:
            raise self.mismatch(path, "is on the meta device: call to_empty() on the module first")
        offset, index = (0,) * local.ndim, None
        if local.shape != target.shape or _torch.is_dtensor(target):
            offset = self._layouts.offset(target, path)
        self._arrays[standing_for := Tensor("torch", stored.spec)] = target
        if not local.numel():
            return standing_for
        if local.shape != target.shape:
            index = _shards.slices_of(offset, local.shape)
        if isinstance(node, Tensor) and _torch.can_read_into(local, node.spec.dtype):
            self.load_into(node, path, local, index)
        elif _shards.is_sharded(node):  # its shards are objects, which cannot be cut anew
            by_box = {(each.offset, each.spec.shape): each.tensor for each in stored.shards}
            if (shard := by_box.get((offset, tuple(local.shape)))) is None:
                raise self.mismatch(path, "is not dense, so it must be sharded as it was saved")
            self._indirect.append((local, shard, None, path))
        else:
            self._indirect.append((local, node, index, path))
        return standing_for

    def load_into(
        self, node: Node, path: Path, target: Any, index: Index = None
    ) -> Callable[[], Any]:
        """Plan a load with `into=`. Return a function that gives its result after `read`."""
        place = format_path(path, "state")
        self._nodes[place], self._targets[place] = copy(node), target
        if index is not None:
            self._slices[place] = index
        return lambda: self._targets[place]

    def new_value(self, node: Node, path: Path, like: Any) -> Callable[[], Any]:
        """Plan to load a tree into new arrays, apart from those that `fill` has planned."""
        if (inner := _object_shards_in(node, path)) is not None:
            raise self.mismatch(inner, "is stored in shards that are not dense: create it first")
        self._new += [tensor for _, tensor in tensors_in(node) if tensor not in self._arrays]
        return lambda: rebuild(node, self._arrays.__getitem__, _classes_of(like))

    def read(self) -> None:
        if self._targets:
            request = Request(slices=self._slices, into=self._targets)
            self._targets = load_tree(self._snapshot, Branch("dict", self._nodes), request)
        for local, node, index, path in self._indirect:  # one at a time, to bound the memory
            self._copy_into(local, node, index, path)
        new = load_tree(self._snapshot, Branch("list", dict(enumerate(self._new))), Request())
        for tensor, array in zip(self._new, new, strict=True):
            is_moved = tensor in self.devices and tensor.kind == "torch"
            self._arrays[tensor] = array.to(self.devices[tensor]) if is_moved else array

    def _copy_into(self, local: Any, node: Node, index: Index, path: Path) -> None:
        is_dense = isinstance(node, Tensor)
        request = Request(framework="torch", slices={(): index} if index and is_dense else None)
        value = load_tree(self._snapshot, node, request)
        try:
            local.copy_((value[index] if index and not is_dense else value).detach())
        except (RuntimeError, AttributeError) as error:
            raise self.mismatch(path, f"cannot take the stored tensor: {error}") from None


def _classes_of(value: Any) -> Callable[[str], type | None]:
    """Find stored records' classes in the value that they replace, or in its attributes."""
    found: list[dict[str, type]] = []

    def find(name: str) -> type | None:
        if not found:
            found.append(classes_in([value, getattr(value, "__dict__", None)]))
        return found[0].get(name)

    return find


def _object_shards_in(node: Node, path: Path) -> Path | None:
    if _shards.is_sharded(node):
        return path
    children = node.children.items() if isinstance(node, Branch) else ()
    return next(filter(None, (_object_shards_in(c, (*path, k)) for k, c in children)), None)
