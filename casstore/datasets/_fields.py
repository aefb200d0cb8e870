"""Finds the top-level fields of dict elements in their records, to read only some of them."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from casstore._core import (
    Branch,
    Chunk,
    Key,
    Node,
    Span,
    Tensor,
    manifest,
    parse_digest,
    tensors_in,
    tree,
)
from casstore.datasets._errors import SpecError

Keys = tuple[Key, ...]


def checked_keys(keys: Iterable[Key] | None) -> Keys | None:
    if keys is None:
        return None
    if isinstance(keys, str | bytes | int):
        raise TypeError(f"keys= is a list of keys: use [{keys!r}]")
    listed = list(keys)
    for key in listed:
        if type(key) not in (str, int):
            raise TypeError(f"keys= has the top-level keys of elements, as str or int, not {key!r}")
    if not listed:
        raise ValueError("keys= is empty: name a key, or pass None to read whole elements")
    return tuple(dict.fromkeys(listed))


def require_keys(keys: Keys, present: Iterable[Key] | None) -> None:
    """Raise unless an element with the keys `present` has all `keys`. None means not a dict."""
    if present is None:
        raise SpecError("keys= needs elements that are dicts, but this dataset has others")
    if missing := [key for key in keys if key not in present]:
        raise SpecError(f"an element has no key {missing[0]!r}: its keys are {list(present)}")


class Field(NamedTuple):
    tensors: Span
    """The part of a record that holds the field's inline tensors."""
    slots: slice


def _parse(layout: bytes) -> tuple[Branch | None, int]:
    """Return a layout's root if that is a dict, and the size of its inline tensors."""
    with manifest.parsing("the layout of an element"):
        item, inline_bytes, table = manifest.parse_json(layout)
        chunks = [Chunk(parse_digest(digest), int(size)) for digest, size in table]
        root = tree.from_json(item, chunks, inline_bytes)
    if isinstance(root, Branch) and root.is_mapping and root.kind != "object":
        return root, inline_bytes
    return None, inline_bytes


def _count_slots(node: Node) -> int:
    if isinstance(node, Branch):
        return sum(map(_count_slots, node.children.values()))
    return int(not isinstance(node, Tensor))


def _fields(root: Branch) -> dict[Key, Field]:
    fields, slot = {}, 0
    for key, node in root.children.items():
        inline = [
            (t.inline_at, t.spec.nbytes) for _, t in tensors_in(node) if t.inline_at is not None
        ]
        start = min((at for at, _ in inline), default=0)
        stop = max((at + size for at, size in inline), default=0)
        fields[key] = Field((start, stop), slice(slot, slot := slot + _count_slots(node)))
    return fields


def _texts(record: bytes | bytearray, inline_bytes: int, fields: Iterable[Field]) -> list[bytes]:
    """Return the JSON of each field's slots, without brackets."""
    with manifest.parsing("the plain data of an element"):
        slots: list[Any] = manifest.parse_json(bytes(record[inline_bytes:]))
        return [manifest.encode_json(slots[field.slots])[1:-1] for field in fields]


def locate_fields(
    records: Sequence[tuple[bytes, bytearray]],
) -> dict[Key, list[tuple[Span, Span]]] | None:
    """Return where each field's tensors and JSON lie in each record, if all have the same keys."""
    found: dict[Key, list[tuple[Span, Span]]] | None = None
    layouts: dict[bytes, tuple[dict[Key, Field], int, list[Field]]] = {}
    for layout, record in records:
        if layout not in layouts:
            root, inline_bytes = _parse(layout)
            if root is None or (found is not None and found.keys() != root.children.keys()):
                return None
            fields = _fields(root)
            with_slots = [f for f in fields.values() if f.slots.stop > f.slots.start]
            layouts[layout] = fields, inline_bytes, with_slots
        fields, inline_bytes, with_slots = layouts[layout]
        found = {key: [] for key in fields} if found is None else found
        sizes = [len(record) - inline_bytes - 2]
        if len(with_slots) > 1:
            texts = _texts(record, inline_bytes, with_slots)
            if b",".join(texts) != record[inline_bytes + 1 : -1]:
                return None
            sizes = list(map(len, texts))
        start, remaining = inline_bytes + 1, iter(sizes)
        for key, field in fields.items():
            size = next(remaining) if field.slots.stop > field.slots.start else 0
            found[key].append((field.tensors, (start, start + size)))
            start += size + (size > 0)
    return found


class Projection:
    """Turns the records of one layout into those of dicts that have only `keys`."""

    def __init__(self, layout: bytes, keys: Keys) -> None:
        root, self._inline_bytes = _parse(layout)
        require_keys(keys, None if root is None else root.children)
        assert root is not None
        fields, end = _fields(root), 0
        self._fields = [fields[key] for key in keys]
        for key in keys:
            start, stop = fields[key].tensors
            for _, tensor in tensors_in(root.children[key]):
                if tensor.inline_at is not None:
                    tensor.inline_at += end - start
            end += stop - start
        chunks: list[Chunk] = []
        node = tree.to_json(Branch("dict", {key: root.children[key] for key in keys}), chunks)
        self.layout = manifest.encode_json([node, end, [(c.digest, c.size) for c in chunks]])

    def cut(self, record: bytes) -> bytes:
        """Return the new record, given the whole old one."""
        tensors = [record[slice(*field.tensors)] for field in self._fields]
        has_slots = any(field.slots.stop > field.slots.start for field in self._fields)
        texts = _texts(record, self._inline_bytes, self._fields) if has_slots else []
        return joined(tensors, texts)


projection_of = functools.lru_cache(maxsize=4096)(Projection)


def joined(tensors: Iterable[bytes], texts: Iterable[bytes]) -> bytes:
    """Return a record from the tensors and the JSON of each of its fields."""
    return b"".join((*tensors, b"[", b",".join(filter(None, texts)), b"]"))
