"""Types and helpers shared by the importers and exporters."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple, TypeGuard

from casstore import Store
from casstore._core import (
    FORMAT,
    HEADER,
    SHARDED,
    Branch,
    FileContent,
    Node,
    Path,
    Repository,
    Snapshot,
    Tensor,
    are_same,
    begin_stage,
    check_name,
    format_path,
    is_bytes,
    rebuild,
    showing_progress,
    tensors_in,
)
from casstore.errors import FormatError, UnsupportedValueError
from casstore.store import Key, Progress

_MAX_LISTED_NAMES = 20


class Imported(NamedTuple):
    value: Any
    meta: Any = None
    files: Sequence[os.PathLike[str]] = ()
    """The files that were read in addition to the given file."""
    skipped: Sequence[str] = ()
    """The entries of a folder that were not imported."""

    def list_skipped(self) -> str:
        listed, more = self.skipped[:_MAX_LISTED_NAMES], self.skipped[_MAX_LISTED_NAMES:]
        return ", ".join(listed) + (f" and {len(more):,} more" if more else "")


def check_size(label: object, actual: int, expected: int) -> None:
    if actual < expected:
        raise FormatError(f"{label} is truncated: it has {actual:,} of {expected:,} bytes")
    if actual > expected:
        raise FormatError(
            f"{label} has {actual:,} bytes, but its header or .meta covers only {expected:,}"
        )


def require_sync_store(store: object) -> None:
    if not isinstance(store, Store):
        raise TypeError(
            f"expected a Store, not {type(store).__name__}; "
            "for an AsyncStore, pass its .sync and make the call in a thread"
        )


def export(
    store: Store, name: str, key: Key, progress: Progress, write: Callable[[Snapshot, Node], None]
) -> None:
    """Call `write` with one version of a value and its subtree at `key`, showing progress."""

    def attempt(snapshot: Snapshot) -> None:
        root = snapshot.node(key)
        begin_stage("exporting", sum(tensor.spec.nbytes for _, tensor in tensors_in(root)))
        write(snapshot, root)

    with showing_progress(progress):
        Repository.of(store).read(check_name(name), attempt)


def write_pieces(snapshot: Snapshot, pieces: Iterable[bytes | Tensor], file: IO[bytes]) -> None:
    """Write each piece to `file`. A tensor's content is streamed from the store and verified."""
    for piece in pieces:
        if isinstance(piece, bytes):
            file.write(piece)
        else:
            file.writelines(read().data for read in snapshot.stream(piece))


def read_bytes(snapshot: Snapshot, node: bytes | Tensor, limit: int | None = None) -> bytes:
    content = FileContent(snapshot, [node])
    return content.read(0, min(content.size, limit or content.size))


def have_same_content(snapshot: Snapshot, first: Tensor, second: Tensor) -> bool:
    return are_same([snapshot, snapshot], first, second)


def require_dense(key: str, node: Tensor | Branch) -> Tensor:
    if isinstance(node, Branch):
        raise UnsupportedValueError(
            f"cannot export {key!r}: safetensors has no {node.extra!s} of {node.spec}"
        )
    return node


def refuse_unjoined_shards(path: Path, node: Node) -> None:
    """Raise for shards that do not read as one tensor, such as sparse or quantized ones."""
    if isinstance(node, Branch) and node.kind == "record" and node.extra == SHARDED:
        raise UnsupportedValueError(
            f"cannot export {format_path(path)}: its shards do not join into one dense tensor"
        )


def is_plain(node: Node) -> bool:
    return not any(tensors_in(node))


def is_folder(node: Node) -> bool:
    """Return whether a value looks like one that `import_folder` or Trainer saves."""
    if not isinstance(node, Branch) or node.kind not in ("dict", "ordered_dict"):
        return False
    files = {
        key for key in node.children if {f"{key}{HEADER}", f"{key}{FORMAT}"} & node.children.keys()
    }
    return all(
        key in files or str(key).endswith((HEADER, FORMAT)) or is_bytes(child) or is_folder(child)
        for key, child in node.children.items()
    )


class FlatValue:
    """A stored tree, flattened for formats without nesting. Nested keys are joined with dots."""

    def __init__(self, snapshot: Snapshot, root: Node) -> None:
        self.snapshot = snapshot
        self.meta = rebuild(snapshot.manifest.meta)
        self._root = root
        self._nodes: dict[str, Node] = {}
        for path, node in _leaves(root, ()):
            if (key := ".".join(map(str, path))) in self._nodes:
                raise UnsupportedValueError(f"two entries would both be named {key!r}")
            if isinstance(node, Tensor) and not node.is_array:
                advice = "export another part of the value, with key= or the command's --key"
                if is_folder(root):
                    advice = "for a folder, use export_folder, or the command's --folder"
                raise UnsupportedValueError(
                    f"{format_path(path)} is bytes, which cannot be exported: {advice}"
                )
            self._nodes[key] = node

    def arrays(self, bare_name: str) -> dict[str, Tensor | Branch]:
        """Return the arrays by key. An array stored as an object, such as text, is a `Branch`."""
        if is_array(self._root):
            return {bare_name: self._root}
        return {key: node for key, node in self._nodes.items() if is_array(node)}

    def plain(self) -> dict[str, Any]:
        """Return the largest subtrees that hold no array, rebuilt as Python values."""
        nodes = self._nodes.items()
        return {key: rebuild(node) for key, node in nodes if not is_array(node)}


def is_array(node: Node) -> TypeGuard[Tensor | Branch]:
    return isinstance(node, Tensor | Branch) and node.spec is not None and not is_bytes(node)


def _leaves(node: Node, path: Path) -> Iterator[tuple[Path, Node]]:
    refuse_unjoined_shards(path, node)
    should_descend = isinstance(node, Branch) and (
        any(tensors_in(node)) or (not path and node.kind != "object")
    )
    if isinstance(node, Branch) and should_descend and node.spec is None:
        for key, child in node.children.items():
            yield from _leaves(child, (*path, key))
    elif path or is_array(node):
        yield path, node
    else:
        raise UnsupportedValueError("the value holds no array, so there is nothing to export")
