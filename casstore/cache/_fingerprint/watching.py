"""Tells whether anything that a fingerprint has read is different now.

The fingerprint reads all mutable state through a `Watch`, which keeps each function that it called
and the result. Calling them again is much cheaper than describing everything again, because an
object that is still in its place is compared by identity, and has probes of its own.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from types import CellType
from typing import Any, NamedTuple, TypeVar

from casstore._core import PLAIN_TYPES
from casstore.cache._fingerprint.bytecode import serialise

R = TypeVar("R")

ABSENT: Any = object()
LITERALS = PLAIN_TYPES | {bytes, complex, type(...)}


class _Probe:
    __slots__ = ("arguments", "by_value", "read", "seen")

    def __init__(
        self, read: Callable[..., Any], arguments: tuple[Any, ...], by_value: bool
    ) -> None:
        self.read, self.arguments, self.by_value = read, arguments, by_value
        self.seen = read(*arguments)


class Attributes(dict[str, Any]):
    """The attributes of an object, whose changes a `Watch` reports one by one."""


class Change(NamedTuple):
    holder: Any
    name: str | None
    """The variable or attribute that changed, or None for any other state of the holder."""
    old: Any
    accept: Callable[[], object]
    """Makes the watch expect the new value. What lies inside that value is not watched."""


class Watch:
    """Everything that was read, and how. `are_alike` compares two different objects by value."""

    def __init__(self, are_alike: Callable[[Any, Any], bool]) -> None:
        self._are_alike = are_alike
        self._probes: list[_Probe] = []

    def read(self, function: Callable[..., R], *arguments: Any, by_value: bool = False) -> R:
        """Return `function(*arguments)`, which must be a copy if it is mutable.

        Pass `by_value` if the result may hold objects that each call makes anew.
        """
        self._probes.append(probe := _Probe(function, arguments, by_value))
        return probe.seen  # type: ignore[no-any-return]

    def changes(self, by_value: bool) -> Iterator[Change]:
        """Yield each difference. With `by_value`, an object that replaces an equal one is none."""
        for probe in self._probes:
            try:
                if (now := probe.read(*probe.arguments)) is probe.seen:
                    continue
                if type(now) is Attributes:
                    found = self._changed_attributes(probe, now, by_value)
                elif self._is_same(probe.seen, now, by_value or probe.by_value):
                    continue
                else:
                    found = [_change_of(probe, now)]
            except Exception:  # an object's own hooks may raise anything
                found = [_change_of(probe, probe.seen)]
            yield from found

    def ids_of_attributes(self, names: set[str]) -> set[int]:
        """Return the `id` of the value of each watched attribute that has one of these names."""
        found = (probe.seen for probe in self._probes if type(probe.seen) is Attributes)
        return {id(attributes[name]) for attributes in found for name in attributes.keys() & names}

    def _changed_attributes(self, probe: _Probe, now: Attributes, by_value: bool) -> list[Change]:
        seen, holder = probe.seen, probe.arguments[0]
        if list(seen) == list(now) and all(map(operator.is_, seen.values(), now.values())):
            return []
        pairs = {name: (seen.get(name, ABSENT), now.get(name, ABSENT)) for name in {*seen, *now}}
        return [
            Change(holder, name, old, partial(seen.__setitem__, name, new))
            for name, (old, new) in pairs.items()
            if not self._is_same(old, new, by_value)
        ]

    def _is_same(self, old: Any, new: Any, by_value: bool) -> bool:
        if old is new:
            return True
        if (kind := type(old)) is not type(new) or old is ABSENT or new is ABSENT:
            return False
        if kind is list or kind is tuple:
            return len(old) == len(new) and (
                all(map(operator.is_, old, new))
                or all(map(self._is_same, old, new, repeat(by_value)))
            )
        if kind is dict:
            return self._is_same(contents_of(old), contents_of(new), by_value)
        if kind in LITERALS:  # `==` would confuse 0.0 with -0.0
            return old == new if kind in (str, bytes) else serialise(old) == serialise(new)
        return by_value and self._are_alike(old, new)


def _change_of(probe: _Probe, now: Any) -> Change:
    holder, name = probe.arguments if probe.read is lookup else (probe.arguments[0], None)
    return Change(holder, name, probe.seen, lambda: setattr(probe, "seen", now))


def lookup(holder: Any, name: str) -> Any:
    """Return a variable of a namespace, or the value in a closure's cell, or `ABSENT`."""
    if type(holder) is not CellType:
        return holder.get(name, ABSENT)
    try:
        return holder.cell_contents
    except ValueError:  # not assigned yet
        return ABSENT


def contents_of(mapping: Any) -> list[Any]:
    return [*mapping, *mapping.values()]


def namespace_of(value: Any) -> Attributes:
    return Attributes(vars(value), __class__=type(value))
