"""Implements `diff()`. It compares digests, so it seldom has to read a tensor."""

from collections.abc import Iterator
from dataclasses import dataclass

from blake3 import blake3

from casstore._format.manifest import encode_json
from casstore._format.tree import Branch, Key, Node, Path, Tensor, key_of, to_json
from casstore._repository.snapshot import Snapshot


@dataclass(frozen=True)
class Diff:
    """The keys at which two values differ. A `Diff` is false if the values are the same.

    The keys have the same form as in `Info.tensors`.
    """

    added: list[Key]
    removed: list[Key]
    changed: list[Key]
    """Leaves that differ in dtype, shape or any bit. An array's framework is ignored."""

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)


def compare(snapshots: list[Snapshot]) -> Diff:
    old, new = (dict(_leaves_in(snapshot.node())) for snapshot in snapshots)
    return Diff(
        [key_of(path) for path in new if path not in old],
        [key_of(path) for path in old if path not in new],
        [
            key_of(path)
            for path in new
            if path in old and not are_same(snapshots, old[path], new[path])
        ],
    )


def _leaves_in(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Yield each tensor, plain value, encoded object and empty container other than the root."""
    if isinstance(node, Branch) and node.kind != "object" and (node.children or not path):
        for segment, child in node.children.items():
            yield from _leaves_in(child, (*path, segment))
    else:
        yield path, node


def are_same(snapshots: list[Snapshot], old: Node, new: Node) -> bool:
    if isinstance(old, Branch) and isinstance(new, Branch):
        return (
            (old.kind, list(old.children)) == (new.kind, list(new.children))
            and are_same(snapshots, old.extra, new.extra)
            and all(are_same(snapshots, old.children[k], new.children[k]) for k in old.children)
        )
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return encode_json(to_json(old, [])) == encode_json(to_json(new, []))
    if (old.spec, old.is_array) != (new.spec, new.is_array):
        return False
    if old.chunks and _layout_of(old) == _layout_of(new):
        return old.chunks == new.chunks
    return _digest_of(snapshots[0], old) == _digest_of(snapshots[1], new)


def _layout_of(tensor: Tensor) -> object:
    return [chunk.size for chunk in tensor.chunks], [(at, part.spec) for at, part in tensor.shards]


def _digest_of(snapshot: Snapshot, tensor: Tensor) -> bytes:
    hasher = blake3()
    for read in snapshot.stream(tensor):
        hasher.update(read().data)
    return hasher.digest()
