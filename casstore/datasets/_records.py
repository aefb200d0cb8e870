"""Converts an element to a layout and a record, and back. `_format/packs.py` describes both."""

import functools
import json
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np

from casstore._core import (
    BYTES,
    Branch,
    Chunk,
    ChunkReader,
    Flattened,
    Memory,
    Node,
    Objects,
    PackFile,
    Path,
    Tensor,
    allocate_on_host,
    as_memory,
    codec_for,
    engine,
    fill_inline,
    keeps_frameworks,
    limits,
    make_container,
    manifest,
    numpy_dtype,
    parse_digest,
    place_inline,
    plan,
    rebuild,
    tensors_in,
    tree,
)
from casstore.errors import CorruptError

INLINE_BYTES = 1 << 20
"""The limit for one element's inline tensors. Its other tensors become ordinary chunks."""

_SMALL_BYTES = 4096
_ALIGNMENT = 16
_NUMPY_ON_HOST = ("numpy", "cupy")
_CHECKSUMS = "checksums"
_DAMAGED = "the plain data of an element is damaged"
_scan_json = json.JSONDecoder().scan_once  # type: ignore[attr-defined]

Builder = Callable[[bytes, Objects], Any]
Reader = Callable[[PackFile, int], Any]

UNREAD: Any = object()
"""What a `Reader` returns if the engine could not read and verify the record."""


def _is_slot(node: Node) -> bool:
    if isinstance(node, Branch):
        return node.kind in ("list", "size", "object") and not any(tensors_in(node))
    return not isinstance(node, Tensor)


def _fits_record(size: int, end: int) -> bool:
    return size <= _SMALL_BYTES or end + size <= INLINE_BYTES


class Element:
    """A value encoded as a record. Inline tensors are copied, but those in `large` are not."""

    def __init__(self, value: Any) -> None:
        flattened = Flattened.of(value, None, "element", ties=False)
        self.root = flattened.value
        end = place_inline(flattened.sources, _fits_record, _ALIGNMENT)
        self.large = {t: source for t, source in flattened.sources.items() if t.inline_at is None}
        slots: list[Any] = []
        self._skeleton, self._inline_bytes = _without_slots(self.root, slots), end
        text = manifest.encode_json(slots)
        limits.enforce("the element's plain data and small tensors", end + len(text), 32 << 20)
        self.record = bytearray(end) + text
        fill_inline(as_memory(self.record), flattened.sources)

    def layout(self) -> bytes:
        """Encode the layout. The large tensors must have been stored first."""
        chunks: list[Chunk] = []
        for tensor in self.large:  # a layout's chunk table has no column for checksums
            checksums = [chunk.checksums.hex() for chunk in tensor.chunks]
            tensor.traits = {**tensor.traits, _CHECKSUMS: checksums}
        node = tree.to_json(self._skeleton, chunks)
        document = [node, self._inline_bytes, [(chunk.digest, chunk.size) for chunk in chunks]]
        text = manifest.encode_json(document)
        limits.enforce("the element's layout", len(text), 16 << 20)
        return text


def _without_slots(node: Node, slots: list[Any]) -> Node:
    """Return the tree with None in place of its plain data, which is appended to `slots`."""
    if _is_slot(node):
        slots.append(tree.to_json(node, []))
        return None
    if not isinstance(node, Branch):
        return node
    children = {key: _without_slots(child, slots) for key, child in node.children.items()}
    return Branch(node.kind, children, node.extra)


def _decode_slots(slots: list[Any]) -> list[Any]:
    """Decode the slots that are JSON lists. The others, such as numbers, are their own values."""
    try:
        nodes = [
            tree.require_plain(tree.from_json(slot, [], 0)) if type(slot) is list else slot
            for slot in slots
        ]
    except (ValueError, TypeError, RecursionError):
        raise CorruptError(_DAMAGED) from None
    return list(map(rebuild, nodes))  # an error in a user's decoder must not count as damage


class Layout:
    """A layout, parsed once for all the elements that share it."""

    def __init__(self, text: bytes) -> None:
        with manifest.parsing("the layout of an element"):
            item, self.inline_bytes, table = manifest.parse_json(text)
            chunks = [Chunk(parse_digest(digest), int(size)) for digest, size in table]
            self.root = tree.from_json(item, chunks, self.inline_bytes)
            for _, tensor in tensors_in(self.root):
                stored = tensor.traits.pop(_CHECKSUMS, ())
                for chunk, checksums in zip(tensor.chunks, stored, strict=False):
                    chunk.checksums = bytes.fromhex(checksums)
        self.has_chunks = bool(chunks)
        self.leaves: dict[Path, Tensor | int] = {}
        """The tensor or the slot's number at each path."""
        self.branches: dict[Path, Branch] = {}
        self.objects: dict[Path, Branch] = {}
        """The objects that contain tensors. Their parts are not in `leaves` or `branches`."""
        self._slots: dict[Path, int] = {}
        self._find_leaves(self.root, (), in_object=False)
        self._builders: dict[str | None, Builder] = {}
        tensors = {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, Tensor)}
        self.is_self_contained = not self.objects and all(
            tensor.inline_at is not None for tensor in tensors.values()
        )
        """Whether its records hold nothing but inline tensors and slots."""
        self.tensors = dict(sorted(tensors.items(), key=lambda pair: pair[1].inline_at or 0))
        """The tensors among the leaves, in the order in which they lie in a record."""
        self.starts = tuple(tensor.inline_at or 0 for tensor in self.tensors.values())
        places = [*self.tensors, *self.objects, *self._slots]
        self._assemble = _assembler(self.root, (), {path: n for n, path in enumerate(places)})
        self.readers: dict[str | None, Reader] = {}

    def _find_leaves(self, node: Node, path: Path, *, in_object: bool) -> None:
        if isinstance(node, Branch):
            if not in_object:
                (self.objects if node.kind == "object" else self.branches)[path] = node
            for key, child in node.children.items():
                self._find_leaves(child, (*path, key), in_object=in_object or path in self.objects)
            return
        if not isinstance(node, Tensor):
            self._slots[path] = len(self._slots)
        if not in_object:
            self.leaves[path] = node if isinstance(node, Tensor) else self._slots[path]

    def slots(self, text: bytes) -> list[Any]:
        """Return the value of each slot, given the JSON at the end of a record."""
        if not self._slots:
            return []
        try:
            slots: list[Any] = _scan_json(text.decode("utf-8", "surrogatepass"), 0)[0]
            if len(slots) != len(self._slots):
                raise ValueError
        except (ValueError, TypeError, RecursionError, StopIteration):
            raise CorruptError(_DAMAGED) from None
        return _decode_slots(slots) if list in map(type, slots) else slots

    def slots_of_many(self, texts: list[bytes]) -> list[list[Any]]:
        """Parse the JSON of several records at once, and return a list of values for each slot."""
        with manifest.parsing("the plain data of an element"):
            rows = manifest.parse_json(b"[%b]" % b",".join(texts))
            columns = [list(column) for column in zip(*rows, strict=True)]
            if (len(rows), len(columns)) != (len(texts), len(self._slots)):
                raise ValueError("a record does not match its layout")
        return [_decode_slots(c) if list in map(type, c) else c for c in columns]

    def reader(self, framework: str | None) -> Reader:
        """Return a function that has the engine read a record straight into an element's arrays."""
        if not self.is_self_contained:
            return self.readers.setdefault(framework, lambda pack, position: UNREAD)
        starts, end, read_record = self.starts, self.inline_bytes, engine.read_record
        tensors = [(_kind_of(tensor, framework), tensor) for tensor in self.tensors.values()]
        assemble, slots, empty = self._assemble, self.slots, np.empty

        def read(pack: PackFile, position: int) -> Any:
            targets = [allocate_on_host(kind, t.spec, t.traits) for kind, t in tensors]
            text = read_record(pack, position, starts, [out for out, _ in targets], end)
            if text is None:
                return UNREAD
            finishers = [finish for _, finish in targets]
            del targets  # with no view left, `finish` can return bytes without a copy
            return assemble([finish() for finish in finishers] + slots(text))

        if any(kind not in _NUMPY_ON_HOST for kind, _ in tensors):
            return self.readers.setdefault(framework, read)
        specs = [(tensor.spec.shape, numpy_dtype(tensor.spec.dtype)) for _, tensor in tensors]

        def read_numpy(pack: PackFile, position: int) -> Any:
            arrays = []
            for shape, dtype in specs:
                arrays.append(empty(shape, dtype))
            text = read_record(pack, position, starts, arrays, end)
            return UNREAD if text is None else assemble(arrays + slots(text))

        return self.readers.setdefault(framework, read_numpy)

    def builder(self, framework: str | None) -> Builder:
        """Return a function that builds an element from its record and the chunks."""
        if (build := self._builders.get(framework)) is not None:
            return build
        parts = [_tensor_builder(tensor, framework) for tensor in self.tensors.values()]
        parts += [functools.partial(self.object_at, path, framework) for path in self.objects]

        def build_element(record: bytes, chunks: Objects) -> Any:
            leaves = [part(record, chunks) for part in parts]
            return self._assemble(leaves + self.slots(record[self.inline_bytes :]))

        return self._builders.setdefault(framework, build_element)

    def object_at(self, path: Path, framework: str | None, record: bytes, chunks: Objects) -> Any:
        """Build the object at `path`. Look up its codec each time: it may be registered late."""
        # Decode the slots again, because the classes in a slot may depend on the enclosing object.
        items = manifest.parse_json(record[self.inline_bytes :])
        arrays = {}

        def fill_slots(node: Node, where: Path, framework: str | None) -> Node:
            if isinstance(node, Tensor):
                arrays[node] = _tensor_builder(node, framework)(record, chunks)
                return node
            if not isinstance(node, Branch):
                return tree.from_json(items[self._slots[where]], [], 0)
            framework = None if keeps_frameworks(codec_for(node)) else framework
            children = {k: fill_slots(v, (*where, k), framework) for k, v in node.children.items()}
            return Branch(node.kind, children, node.extra)

        return rebuild(fill_slots(self.objects[path], path, framework), arrays.__getitem__)


layout_of = functools.lru_cache(maxsize=4096)(Layout)


def _assembler(node: Node, path: Path, numbers: dict[Path, int]) -> Callable[[list[Any]], Any]:
    """Return a function that builds a tree from a list of its leaves, which `numbers` indexes."""
    if not isinstance(node, Branch) or node.kind == "object":
        return itemgetter(numbers[path])
    parts = [(key, _assembler(v, (*path, key), numbers)) for key, v in node.children.items()]

    def assemble(leaves: list[Any]) -> Any:
        children = {}
        for key, part in parts:
            children[key] = part(leaves)
        if node.kind == "dict":
            return children
        return make_container(node.kind, children, rebuild(node.extra))

    return assemble


def _kind_of(tensor: Tensor, framework: str | None) -> str:
    return BYTES if tensor.kind == BYTES else framework or tensor.kind


def fill(tensor: Tensor, record: bytes, chunks: Objects, out: Memory) -> None:
    """Copy a tensor's bytes into `out`, from the record or from its chunks."""
    if tensor.inline_at is None:
        pieces = plan(tensor, out[:0])
        ChunkReader(chunks).fill([(piece, out[piece.offset :][: piece.size]) for piece in pieces])
    else:
        out[:] = np.frombuffer(record, np.uint8, out.size, tensor.inline_at)


def _tensor_builder(tensor: Tensor, framework: str | None) -> Builder:
    spec, start = tensor.spec, tensor.inline_at
    kind = _kind_of(tensor, framework)
    if start is not None and kind in _NUMPY_ON_HOST:
        shape, dtype = spec.shape, numpy_dtype(spec.dtype)
        return lambda record, chunks: np.ndarray(shape, dtype, record, start).copy()

    def build(record: bytes, chunks: Objects) -> Any:
        memory, finish = allocate_on_host(kind, spec, tensor.traits)
        fill(tensor, record, chunks, memory)
        del memory  # with no view left, `finish` can return bytes without a copy
        return finish()

    return build
