"""A stored value as the flat list of named entries that other formats hold."""

from collections.abc import Iterator
from typing import IO, Any

from casstore._engine.rebuild import plain_value
from casstore._engine.store import Store
from casstore._format.manifest import Manifest
from casstore._format.tree import BYTES, Branch, Node, Path, Tensor, show, tensors_in
from casstore._runtime import task
from casstore._runtime.memory import Data
from casstore._storage.objects import Objects
from casstore.errors import UnsupportedValueError


def require_blocking(store: object) -> None:
    if not isinstance(store, Store):
        raise TypeError(
            f"expected a Store, not {type(store).__name__}; "
            "for an AsyncStore, pass its .sync and make the call in a thread"
        )


class Entries:
    """Nested keys are joined with dots."""

    def __init__(self, chunks: Objects, manifest: Manifest, inline: Data, root: Node) -> None:
        self._chunks = chunks
        self._inline = memoryview(inline)
        self.meta = plain_value(manifest.meta)
        self._root = root
        self._nodes: dict[str, Node] = {}
        for path, node in _leaves(root, ()):
            if (key := ".".join(map(str, path))) in self._nodes:
                raise UnsupportedValueError(f"two entries would both be named {key!r}")
            if isinstance(node, Tensor) and node.kind == BYTES:
                raise UnsupportedValueError(f"{show(path)} is bytes, which cannot be exported")
            self._nodes[key] = node

    def arrays(self, bare_name: str) -> dict[str, Tensor]:
        if isinstance(self._root, Tensor):
            return {bare_name: self._root}
        return {key: node for key, node in self._nodes.items() if isinstance(node, Tensor)}

    def plain(self) -> dict[str, Any]:
        """The largest parts that hold no array."""
        nodes = self._nodes.items()
        return {key: plain_value(node) for key, node in nodes if not isinstance(node, Tensor)}

    def write_content(self, tensor: Tensor, file: IO[bytes]) -> None:
        if tensor.inline_at is not None:
            task.advance(file.write(self._inline[tensor.inline_at :][: tensor.spec.nbytes]))
        for chunk in tensor.chunks:
            with self._chunks.open(*chunk) as content:
                for piece in content.pieces(verify=self._chunks.verify):
                    task.advance(file.write(piece.data))


def _leaves(node: Node, path: Path) -> Iterator[tuple[Path, Node]]:
    if isinstance(node, Branch) and (not path or any(tensors_in(node))):
        for key, child in node.children.items():
            yield from _leaves(child, (*path, key))
    elif path or isinstance(node, Tensor):
        yield path, node
    else:
        raise UnsupportedValueError("the value holds no array, so there is nothing to export")
