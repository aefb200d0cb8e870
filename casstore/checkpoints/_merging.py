"""Merges the trees that the ranks have stored into the tree of one step, with no I/O."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

from casstore import TensorSpec
from casstore._core import (
    Branch,
    Chunk,
    Memory,
    Node,
    Path,
    Tensor,
    format_path,
    name_of,
    rebuild,
    tensors_in,
)
from casstore.checkpoints import _per_rank
from casstore.checkpoints._shards import Shard, Sharded, join
from casstore.checkpoints._torch import LocalShard
from casstore.errors import MismatchError

_LOCAL_SHARD = name_of(LocalShard)


class Report(NamedTuple):
    """What one rank has stored."""

    tree: Node
    ids: dict[Tensor, bytes]
    """Identifies the content of each tensor. Equal ids on two ranks mean equal content."""
    contents: dict[bytes, list[Chunk] | Memory]
    """The chunks, or the inline bytes, of the contents that this rank was to write."""
    objects: set[Path]
    """The state dicts that only their objects understand, and that are not merged by key."""


def is_local_shard(node: Node) -> TypeGuard[Branch]:
    return isinstance(node, Branch) and node.extra == _LOCAL_SHARD


def local_shards_in(node: Node, path: Path = ()) -> Iterator[tuple[Path, Branch]]:
    if is_local_shard(node):
        yield path, node
    elif isinstance(node, Branch):
        for key, child in node.children.items():
            yield from local_shards_in(child, (*path, key))


class Merger:
    """Makes `tree`, whose tensors have either chunks or an entry in `inline`."""

    def __init__(self, reports: list[Report]) -> None:
        self.inline: dict[Tensor, Memory] = {}
        self._ids = {tensor: id_ for each in reports for tensor, id_ in each.ids.items()}
        self._objects = {path for each in reports for path in each.objects}
        self._differences: _per_rank.Differences = {}
        contents = {id_: content for each in reports for id_, content in each.contents.items()}
        for tensor, id_ in self._ids.items():
            if isinstance(content := contents[id_], list):
                tensor.chunks = content
            else:
                self.inline[tensor] = content
        self.tree = self._merge({rank: each.tree for rank, each in enumerate(reports)}, ())
        if self._differences:
            assert isinstance(self.tree, Branch)
            self.tree.children[_per_rank.RANKS] = _per_rank.encode(len(reports), self._differences)

    def _merge(self, nodes: dict[int, Node], path: Path) -> Node:
        first = next(iter(nodes.values()))
        branches = {rank: node for rank, node in nodes.items() if isinstance(node, Branch)}
        kinds = {
            ("dict" if node.kind == "ordered_dict" else node.kind, is_local_shard(node))
            for node in branches.values()
        }
        is_uniform = len(branches) == len(nodes) and len(kinds) == 1
        has_shards = any(any(local_shards_in(node)) for node in branches.values())
        if has_shards and not is_uniform:
            raise MismatchError(f"{format_path(path, 'state')} is sharded on some ranks only")
        if is_local_shard(first):
            return self._join(list(branches.values()), format_path(path, "state"))
        # Ranks may hold different tensors of one dict, as the stages of a pipeline do.
        is_open = is_uniform and kinds == {("dict", False)} and path not in self._objects
        if has_shards or not path or (is_open and any(any(tensors_in(n)) for n in nodes.values())):
            assert isinstance(first, Branch)
            by_key: dict[str | int, dict[int, Node]] = defaultdict(dict)
            for rank, branch in branches.items():
                for key, child in branch.children.items():
                    by_key[key][rank] = child
            children = {key: self._merge(each, (*path, key)) for key, each in by_key.items()}
            return Branch(first.kind, children, first.extra)
        if others := {rank: node for rank, node in nodes.items() if not self._same(first, node)}:
            self._differences[path] = others
        return first

    def _join(self, records: list[Branch], place: str) -> Node:
        if len(shapes := {rebuild(each.children["shape"]) for each in records}) > 1:
            raise MismatchError(f"{place} has different shapes on the ranks: {sorted(shapes)}")
        shards: dict[object, Shard] = {}
        dtype = ""
        for record in records:
            if isinstance(node := record.children["tensor"], Tensor | Branch):
                shard = Shard(rebuild(record.children["offset"]), node)
                dtype = shard.spec.dtype
                if math.prod(shard.spec.shape) and not self._same(
                    shards.setdefault(shard.offset, shard).tensor, node
                ):
                    raise MismatchError(
                        f"two meshes hold different values as {place}: give each its own key"
                    )
        if not dtype:
            raise MismatchError(f"{place} is missing on some ranks of its mesh")
        return join(place, Sharded(TensorSpec(dtype, *shapes), [*shards.values()]), self.inline)

    def _same(self, one: Node, other: Node) -> bool:
        if one is other:
            return True
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            return (one.kind, one.spec, self._ids[one]) == (
                other.kind,
                other.spec,
                self._ids[other],
            )
        if isinstance(one, Branch) and isinstance(other, Branch):
            return (
                (one.kind, list(one.children)) == (other.kind, list(other.children))
                and self._same(one.extra, other.extra)
                and all(map(self._same, one.children.values(), other.children.values()))
            )
        if type(one) is float and type(other) is float:
            return one.hex() == other.hex()  # a NaN equals itself here
        return type(one) is type(other) and one == other
