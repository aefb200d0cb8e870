"""Finds the file in a stored value, and reads verified ranges of it."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import TypeGuard

from casstore._engine.jobs import Check, Destination
from casstore._format.checksums import BLOCK_BYTES
from casstore._format.chunks import Chunk
from casstore._format.slices import Piece
from casstore._format.tree import Branch, Node, Path, Tensor, key_of, path_of
from casstore._repository.objects.reading import ChunkReader
from casstore._repository.snapshot import ReplacedError, Snapshot
from casstore._runtime.memory import Memory, as_memory, blank_bytes
from casstore._values.safetensors import tensors_in_file_order
from casstore.errors import ConflictError, CorruptError, UnsupportedValueError

HEADER, FORMAT = "/header", "/format"
"""The suffixes of the keys that describe a special file in an imported folder."""


def is_bytes(node: Node) -> TypeGuard[bytes | Tensor]:
    return isinstance(node, bytes) or (isinstance(node, Tensor) and not node.is_array)


def size_of(node: bytes | Tensor) -> int:
    return len(node) if isinstance(node, bytes) else node.spec.nbytes


def path_in_folder(root: Node, key: object) -> Path:
    """Convert a key to a path. `"a/b"` means `("a", "b")`, unless the root has the key itself."""
    if isinstance(key, str) and isinstance(root, Branch) and key not in root.children:
        return tuple(key.split("/")) if key.partition("/")[0] in root.children else (key,)
    return path_of(key)


def parts_of_file(snapshot: Snapshot, path: Path) -> list[bytes | Tensor]:
    """Return the nodes whose bytes make up the file at `path`, or raise if that is not a file."""
    place = f"{key_of(path)!r} in {snapshot.name!r}" if path else repr(snapshot.name)
    if snapshot.manifest.is_dataset:
        raise UnsupportedValueError(f"{snapshot.name!r} is not a file: open it with Dataset")
    node, folder = snapshot.node(path), snapshot.node(path[:-1])
    siblings = folder.children if path and isinstance(folder, Branch) else {}
    header, encoding = (
        siblings.get(f"{path[-1]}{end}") if path else None for end in (HEADER, FORMAT)
    )
    if encoding == "torch" or isinstance(header, Branch):
        raise UnsupportedValueError(
            f"{place} is not a file until it is exported: use export_folder, or load its key"
        )
    if is_bytes(node):
        return [node]
    if isinstance(node, Branch) and is_bytes(header):
        text = header
        if isinstance(text, Tensor):
            text = b"".join(read().data for read in snapshot.stream(text))
        return [text, *tensors_in_file_order(text, node.children, place)]
    children = node.children.items() if isinstance(node, Branch) else ()
    files = (key_of((*path, key)) for key, child in children if is_bytes(child))
    hint = next((f", or give the key of a file in it, such as {key!r}" for key in files), "")
    raise UnsupportedValueError(f"{place} is not a file: read it with load(){hint}")


class FileContent:
    """The bytes of some nodes of one version, end to end. Any thread may read any range."""

    def __init__(self, snapshot: Snapshot, parts: list[bytes | Tensor]) -> None:
        self.snapshot = snapshot
        self._reader = ChunkReader(snapshot.chunks)
        self._contents: list[Chunk | Memory] = []
        for part in filter(size_of, parts):
            if isinstance(part, bytes):
                self._contents.append(as_memory(part))
            elif part.inline_at is not None:
                self._contents.append(snapshot.read_inline()[part.inline_at :][: size_of(part)])
            else:
                self._contents += part.chunks
        self._starts = list(accumulate((content.size for content in self._contents), initial=0))
        self.size = self._starts[-1]

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        """Yield the part of a range that is in each chunk."""
        number, position = bisect_right(self._starts, start) - 1, start
        while position < stop:
            base, end = self._starts[number], min(stop, self._starts[number + 1])
            content = self._contents[number]
            yield Piece(content, position - base, end - base, position - start, end - position)
            number, position = number + 1, end

    def block_around(self, position: int) -> tuple[int, int]:
        """Return the smallest range around a byte that can be verified by itself."""
        number = bisect_right(self._starts, position) - 1
        content, start, stop = self._contents[number], *self._starts[number : number + 2]
        check = self.snapshot.chunks.check
        if isinstance(content, Chunk) and (
            content.recipe is not None
            or check is Check.DIGEST
            or (check is Check.CHECKSUMS and not content.checksums)
        ):
            return start, stop
        first = position - (position - start) % BLOCK_BYTES
        return first, min(first + BLOCK_BYTES, stop)

    def read(self, start: int, stop: int) -> bytes:
        memory, as_bytes = blank_bytes(stop - start)
        self.read_into(memory, start)
        del memory
        return as_bytes()

    def read_into(self, out: Memory, start: int) -> None:
        reads = [
            (p, out[p.offset : p.offset + p.size]) for p in self.pieces(start, start + out.size)
        ]
        try:
            self._reader.fill(reads, Destination.EXISTING)
        except CorruptError as error:
            out[:] = 0  # the engine verifies in place, so it may hold wrong bytes
            if isinstance(explained := self.snapshot.explain(error), ReplacedError):
                raise ConflictError(
                    f"{self.snapshot.name!r} was replaced or deleted, and then collected, while "
                    "it was open: open it again"
                ) from None
            raise explained or error from None
