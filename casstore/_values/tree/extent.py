"""Refuses a tree that is too deep or too large, long before a walk of it would end."""

import dataclasses
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any, ClassVar

from casstore._format import limits
from casstore._format.tree import Path, show
from casstore._values import registry
from casstore.errors import LimitError

_MAPPINGS = frozenset({dict, OrderedDict, defaultdict, Counter})
_COLLECTIONS = frozenset({list, tuple, set, frozenset, deque})
_ATOMS = frozenset({type(None), bool, int, float})
_PART_BYTES = 2  # the least that a part takes in a manifest: a digit and a comma
_MEASURED_FROM_BYTES = 16 << 10


class Extent:
    """Counts what a walk of one tree has met, in bytes that a manifest would need at the least.

    A few lists that each hold the next one twice stand for more parts than any walk can visit. So
    once a walk has grown long, the tree is measured, with each container opened only once.
    """

    DEPTH: ClassVar[int] = limits.NESTING

    def __init__(self, tree: Any, root: str, *, with_text: bool = True) -> None:
        self._tree, self._root, self._with_text = tree, root, with_text
        self._bytes, self._next_check = 0, _MEASURED_FROM_BYTES
        self.is_exceeded = False

    def enter(self, path: Path, parts: int) -> None:
        """Count a container, before its parts are visited."""
        if len(path) >= self.DEPTH:
            raise LimitError(
                f"{show(path[:4], self._root)}... is nested more than {self.DEPTH} deep, "
                "or contains itself"
            )
        self.add(_PART_BYTES * parts)

    def add(self, size: int) -> None:
        self._bytes += size
        if self._bytes > self._next_check:
            self._require(self._bytes)
            self.measure()

    def measure(self) -> None:
        if self._next_check < limits.MANIFEST_HEAD_BYTES:
            self._next_check = limits.MANIFEST_HEAD_BYTES
            self._measure(self._tree, 0, {})

    def _require(self, size: int) -> None:
        if size > limits.MANIFEST_HEAD_BYTES:
            self.is_exceeded = True
            raise LimitError(
                f"{self._root} has too many parts: their description would pass the limit of "
                f"{limits.MANIFEST_HEAD_BYTES:,} bytes. A shared part counts wherever it stands"
            )

    def _measure(self, part: Any, depth: int, known: dict[int, int]) -> int:
        if type(part) is str:
            return len(part) * self._with_text
        if (size := known.get(id(part))) is not None:
            return size
        if depth >= self.DEPTH or not (parts := _parts_of(part)):
            return 0
        known[id(part)] = 0  # the walk itself reports a cycle
        self._require(size := _PART_BYTES * len(parts))
        for each in () if _ATOMS.issuperset(map(type, parts)) else parts:
            if type(each) not in _ATOMS:
                self._require(size := size + self._measure(each, depth + 1, known))
        known[id(part)] = size
        return size


def _parts_of(value: Any) -> Collection[Any]:
    """The parts that every walk visits. No code of the value's own runs."""
    if (kind := type(value)) in _COLLECTIONS:
        return value  # type: ignore[no-any-return]
    if kind in _MAPPINGS:
        return value.values()  # type: ignore[no-any-return]
    if kind in (Namespace, SimpleNamespace):
        return list(vars(value).values())
    is_named_tuple = isinstance(value, tuple) and hasattr(kind, "_fields")
    if not (is_named_tuple or dataclasses.is_dataclass(kind)):
        return ()
    if (codec := registry.codec_of(value)) is not None and codec.encode is not None:
        return ()
    if is_named_tuple:
        return value  # type: ignore[no-any-return]
    found = getattr(value, "__dict__", {})
    return [found.get(field.name) for field in dataclasses.fields(kind)]
