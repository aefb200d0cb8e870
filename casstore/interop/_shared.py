"""What the readers and writers of other formats share."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple, TypeGuard

from casstore import Store
from casstore._core import Branch, Node, Path, Snapshot, Tensor, rebuild, show, tensors_in
from casstore.errors import FormatError, UnsupportedValueError


class Imported(NamedTuple):
    value: Any
    meta: Any = None
    files: Sequence[os.PathLike[str]] = ()
    """What was read, other than the file that was given."""
    skipped: Sequence[str] = ()
    """What else a folder holds."""


def check_size(what: object, found: int, expected: int) -> None:
    if found < expected:
        raise FormatError(f"{what} is truncated: it has {found:,} of {expected:,} bytes")
    if found > expected:
        raise FormatError(f"{what} has {found:,} bytes, but its description covers {expected:,}")


def parse_json(text: bytes, what: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError("a key is repeated")
        return found

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{what} is not valid JSON: {error}") from None


def require_blocking(store: object) -> None:
    if not isinstance(store, Store):
        raise TypeError(
            f"expected a Store, not {type(store).__name__}; "
            "for an AsyncStore, pass its .sync and make the call in a thread"
        )


class FlatValue:
    """A stored tree as the flat entries that other formats hold. Keys are joined with dots."""

    def __init__(self, snapshot: Snapshot, root: Node) -> None:
        self._snapshot = snapshot
        self.meta = rebuild(snapshot.manifest.meta)
        self._root = root
        self._nodes: dict[str, Node] = {}
        for path, node in _leaves(root, ()):
            if (key := ".".join(map(str, path))) in self._nodes:
                raise UnsupportedValueError(f"two entries would both be named {key!r}")
            if isinstance(node, Tensor) and not node.is_array:
                raise UnsupportedValueError(f"{show(path)} is bytes, which cannot be exported")
            self._nodes[key] = node

    def arrays(self, bare_name: str) -> dict[str, Tensor | Branch]:
        """The arrays. A branch is one that is stored as an object, such as one of text."""
        if _is_array(self._root):
            return {bare_name: self._root}
        return {key: node for key, node in self._nodes.items() if _is_array(node)}

    def plain(self) -> dict[str, Any]:
        """The largest parts that hold no array."""
        nodes = self._nodes.items()
        return {key: rebuild(node) for key, node in nodes if not _is_array(node)}

    def write_content(self, tensor: Tensor, file: IO[bytes]) -> None:
        for read in self._snapshot.stream(tensor):
            file.write(read().data)


def _is_array(node: Node) -> TypeGuard[Tensor | Branch]:
    return isinstance(node, Tensor | Branch) and node.spec is not None


def _leaves(node: Node, path: Path) -> Iterator[tuple[Path, Node]]:
    is_opened = isinstance(node, Branch) and (
        any(tensors_in(node)) or (not path and node.kind != "object")
    )
    if isinstance(node, Branch) and is_opened and node.spec is None:
        for key, child in node.children.items():
            yield from _leaves(child, (*path, key))
    elif path or _is_array(node):
        yield path, node
    else:
        raise UnsupportedValueError("the value holds no array, so there is nothing to export")
