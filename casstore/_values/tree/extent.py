"""Rejects a tree that is too deep or too large, without walking all of it."""

import dataclasses
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection
from itertools import islice
from types import SimpleNamespace
from typing import Any, ClassVar

from casstore._format import limits
from casstore._format.tree import Path, format_path
from casstore._values import registry
from casstore.errors import LimitError

_MAPPINGS = frozenset({dict, OrderedDict, defaultdict, Counter})
_COLLECTIONS = frozenset({list, tuple, set, frozenset, deque})
_ATOMS = frozenset({type(None), bool, int, float})
_PART_BYTES = 2  # the minimum size of a part in a manifest: a digit and a comma
_FLOAT_BYTES = 25  # the maximum size of a float, with its comma
_SLICE_PARTS = 1 << 16
_MEASURED_FROM_BYTES = 16 << 10


class SizeGuard:
    """Tracks a lower bound for the size of a tree's manifest while the tree is walked.

    A few dozen lists that each contain the next list twice expand to more parts than a walk could
    ever visit. So once the count passes a threshold, the whole tree is measured in a separate pass
    that opens each container only once.
    """

    DEPTH: ClassVar[int] = limits.NESTING

    def __init__(self, tree: Any, root: str, *, with_text: bool = True) -> None:
        self._tree, self._root, self._with_text = tree, root, with_text
        self._bytes, self._next_check = 0, _MEASURED_FROM_BYTES
        self.is_exceeded = False

    def enter(self, path: Path, parts: int) -> None:
        """Count a container before its parts are visited. Raise `LimitError` past a limit."""
        if len(path) >= self.DEPTH:
            raise LimitError(
                f"{format_path(path[:4], self._root)}... is nested more than {self.DEPTH} deep, "
                "or contains itself: flatten it, or remove the cycle"
            )
        self.add(_PART_BYTES * parts)

    def add(self, size: int) -> None:
        self._bytes += size
        if self._bytes > self._next_check:
            self._check_size(self._bytes)
            self.measure()

    def measure(self) -> None:
        """Measure the whole tree, unless that has been done. Raise `LimitError` if too large."""
        if self._next_check < limits.MANIFEST_HEAD_BYTES:
            self._next_check = limits.MANIFEST_HEAD_BYTES
            size = self._measure(self._tree, 0, {}, digits=False)
            # Counting digits is slow, so do it only if they could reach the limit.
            if self._with_text and size * _FLOAT_BYTES > _PART_BYTES * limits.MANIFEST_HEAD_BYTES:
                self._measure(self._tree, 0, {}, digits=True)

    def _check_size(self, size: int) -> None:
        if size > limits.MANIFEST_HEAD_BYTES:
            self.is_exceeded = True
            raise LimitError(
                f"{self._root} has too many parts: describing them would exceed the limit of "
                f"{limits.MANIFEST_HEAD_BYTES:,} bytes. A shared part counts each time it occurs. "
                "Convert long lists to arrays, and long text to bytes"
            )

    def _measure(self, part: Any, depth: int, known: dict[int, int], *, digits: bool) -> int:
        if type(part) is str:
            return len(part) if self._with_text else 0
        if (size := known.get(id(part))) is not None:
            return size
        if depth >= self.DEPTH or not (parts := _parts_of(part)):
            return 0
        known[id(part)] = 0  # the walk itself reports a cycle
        self._check_size(size := _PART_BYTES * len(parts))
        if digits:
            remaining = iter(parts)
            while some := list(islice(remaining, _SLICE_PARTS)):
                self._check_size(size := size + _extra_digits(some))
        if not _ATOMS.issuperset(map(type, parts)):  # much faster than the loop, for long lists
            for child in parts:
                if type(child) not in _ATOMS:
                    size += self._measure(child, depth + 1, known, digits=digits)
                    self._check_size(size)
        known[id(part)] = size
        return size


def _extra_digits(parts: list[Any]) -> int:
    """Return a lower bound for the characters of the numbers, beyond the first of each."""
    floats = [part for part in parts if type(part) is float]
    of_floats = sum(map(len, map(repr, floats))) - len(floats)
    return of_floats + sum(
        (part.bit_length() - 1) // 4 for part in parts if type(part) is int and part
    )


def _parts_of(value: Any) -> Collection[Any]:
    """Return the children that any walk must visit, without running the value's own code."""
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
    attributes = getattr(value, "__dict__", {})
    return [attributes.get(field.name) for field in dataclasses.fields(kind)]
