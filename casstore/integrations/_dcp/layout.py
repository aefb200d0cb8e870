"""Converts between DCP's flat items, which have dotted keys, and the tree of a stored value."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from casstore._core import (
    Branch,
    Flattened,
    Node,
    Path,
    Snapshot,
    Tensor,
    format_path,
    parsing,
    rebuild,
    tensors_in,
)
from casstore.checkpoints._shards import Sharded, is_sharded, is_tensor_object, split
from casstore.errors import UnsupportedValueError

_META_KEY = "torch.distributed.checkpoint"
_MAPPINGS = ("dict", "ordered_dict", "counter")


class Items(NamedTuple):
    by_key: dict[str, Sharded | Node]
    planner_data: Any


def to_trees(nodes: dict[str, Node], planner_data: Any) -> tuple[Node, Node]:
    """Return the trees of the value and its metadata. Restore the nesting if that is lossless."""
    if _are_paths(planner_data, nodes):
        nested = _nest([(path, nodes[key]) for key, path in planner_data.items()], 0)
        if {_dotted(path): path for path, _ in _walk(nested, (), _is_torch)} == planner_data:
            return nested, Flattened.of(None, {_META_KEY: {"nested": True}}).meta
    meta = {_META_KEY: {"nested": False, "planner_data": planner_data}}
    return Branch("dict", dict(nodes.items())), Flattened.of(None, meta).meta


def items_of(snapshot: Snapshot) -> Items:
    """Return the items of a checkpoint, or of a dict that `Store.save` wrote."""
    manifest = snapshot.manifest
    root, meta = manifest.value, rebuild(manifest.meta)
    if not _is_mapping(root):
        raise UnsupportedValueError(f"{manifest.name!r} is not a state dict: it is not a dict")
    assert isinstance(root, Branch)
    dcp_meta = meta.get(_META_KEY) if isinstance(meta, dict) else None
    # DCP does not treat NumPy arrays as tensors, but an imported model may contain only those.
    only_torch = dcp_meta is not None or any(_is_torch(tensor) for _, tensor in tensors_in(root))
    is_tensor = _is_torch if only_torch else _is_array
    with parsing(f"the meta of {manifest.name!r}"):
        nested = dcp_meta is None or dcp_meta["nested"]
        planner_data = {} if dcp_meta is None or nested else dcp_meta["planner_data"]
    top_level = (((key,), node) for key, node in root.children.items())
    by_key: dict[str, Sharded | Node] = {}
    for path, node in _walk(root, (), is_tensor) if nested else top_level:
        if (key := _dotted(path)) in by_key:
            raise UnsupportedValueError(
                f"{format_path(path)} in {manifest.name!r} has the same DCP key, {key!r}, as "
                "another item: rename one of them"
            )
        by_key[key] = split(key, node) if is_tensor(node) else node
        if nested:
            planner_data[key] = path
    return Items(by_key, planner_data)


def _dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _is_mapping(node: Node) -> bool:
    return isinstance(node, Branch) and node.kind in _MAPPINGS


def _is_torch(node: Node) -> bool:
    if isinstance(node, Tensor):
        return node.kind == "torch"
    return is_sharded(node) or is_tensor_object(node)


def _is_array(node: Node) -> bool:
    return (isinstance(node, Tensor) and node.is_array) or _is_torch(node)


def _walk(node: Node, path: Path, is_tensor: Callable[[Node], bool]) -> Iterator[tuple[Path, Node]]:
    """Yield the paths and items that DCP's default planner would find."""
    if isinstance(node, Branch) and _is_flattened(node, is_tensor):
        for segment, child in node.children.items():
            step = segment if node.kind == "list" else str(segment)
            yield from _walk(child, (*path, step), is_tensor)
    else:
        yield path, node


def _is_flattened(node: Node, is_tensor: Callable[[Node], bool]) -> bool:
    if isinstance(node, Branch) and node.kind == "list":
        return any(
            is_tensor(child) or _is_flattened(child, is_tensor) for child in node.children.values()
        )
    return _is_mapping(node)


def _are_paths(planner_data: Any, nodes: dict[str, Node]) -> bool:
    """Return whether `planner_data` maps each key to its path, as the default planner's does."""
    return (
        isinstance(planner_data, dict)
        and planner_data.keys() == nodes.keys()
        and all(
            isinstance(path, tuple) and path and all(type(step) in (str, int) for step in path)
            for path in planner_data.values()
        )
    )


def _nest(items: list[tuple[Path, Node]], depth: int) -> Node:
    groups: dict[str | int, list[tuple[Path, Node]]] = {}
    for path, node in items:
        if len(path) == depth:
            return node
        groups.setdefault(path[depth], []).append((path, node))
    indexes = [step for step in groups if isinstance(step, int)]
    if depth and len(indexes) == len(groups) > 0:
        # DCP drops empty dicts, so a gap among the indexes stands for an empty dict.
        steps = range(max(indexes) + 1)
        return Branch("list", {step: _nest(groups.get(step, []), depth + 1) for step in steps})
    return Branch("dict", {step: _nest(group, depth + 1) for step, group in groups.items()})
