"""Turns a key into a digest that is the same in every process."""

import dataclasses
import enum
import functools
import marshal
import pathlib
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from blake3 import blake3

from casstore._core import KEY_BYTES, PLAIN_TYPES, SizeGuard, Source, source_of
from casstore.cache._fingerprint.fingerprint import Fingerprint, digest_with_arrays
from casstore.cache._fingerprint.libraries import qualified_name
from casstore.cache._fingerprint.states import attributes_of
from casstore.errors import LimitError, UnsupportedValueError

_NUMPY_PYTHON_EQUIVALENTS = (np.integer, np.bool_, np.float64, np.str_, np.bytes_)
_PLAIN_LEAVES = PLAIN_TYPES | {bytes, bytearray, complex, range, type(pathlib.Path())}
_NUMPY_LEAVES = (np.number, np.bool_, np.str_, np.bytes_, np.dtype)
_CONTAINERS = frozenset({tuple, list, set, frozenset, dict})
_MAX_REMEMBERED_KEY_BYTES = 512


def digest_of_key(key: Any) -> str:
    """Return `EncodedKey(key).digest()`, from memory if the key is short and was used recently."""
    if type(key) is str:
        return blake3(_text(key)).hexdigest(KEY_BYTES)
    # `marshal` tells 1 from 1.0, as the digest does. It accepts dicts and is ten times as fast.
    try:
        marshalled = marshal.dumps(key)
    except ValueError:
        return EncodedKey(key).digest()
    slot = _digest_slot(marshalled) if len(marshalled) <= _MAX_REMEMBERED_KEY_BYTES else None
    if slot:
        return slot[0]
    digest = EncodedKey(key).digest()
    if slot is not None and _marshals_faithfully(key):
        slot.append(digest)
    return digest


@functools.lru_cache(maxsize=1 << 14)
def _digest_slot(marshalled: bytes) -> list[str]:
    """Return the list that holds this key's digest. It is empty until the caller fills it."""
    return []


def _marshals_faithfully(part: Any) -> bool:
    """Return whether no other key marshals like this one. Every buffer marshals as `bytes`."""
    if (kind := type(part)) in PLAIN_TYPES:
        return True
    if kind in _CONTAINERS:
        return all(map(_marshals_faithfully, part.items() if kind is dict else part))
    return False


def is_plain(value: Any, *, records: bool, any_order: bool = False) -> bool:
    """Return whether an `EncodedKey` captures everything about a value.

    `records` also accepts dataclasses and named tuples, although their code is not captured.
    `any_order` also accepts dicts that are not sorted, although their order is not captured.
    """
    extent = SizeGuard(value, "the key", with_text=False)

    def check(part: Any, depth: int) -> bool:
        if (kind := type(part)) in _PLAIN_LEAVES or isinstance(part, _NUMPY_LEAVES):
            return True
        if depth >= SizeGuard.DEPTH // 2:
            return False
        if kind is dict:
            if len(part) > 1 and not any_order and not _is_in_key_order(part):
                return False
            part = [*part, *part.values()]
        elif records and _is_record(part):
            part = [*(part if isinstance(part, tuple) else ()), *attributes_of(part).values()]
        elif kind is not list and kind is not tuple:
            return _is_plain_array(part)
        extent.add(len(part))
        return all(check(child, depth + 1) for child in part)

    return check(value, 0)


def _is_in_key_order(mapping: dict[Any, Any]) -> bool:
    encoded = [_text(name) for name in mapping if type(name) is str]
    return len(encoded) == len(mapping) and encoded == sorted(encoded)


def _is_plain_array(value: Any) -> bool:
    try:
        return source_of(value) is not None and not getattr(value, "requires_grad", False)
    except (UnsupportedValueError, LimitError):
        return False


def _is_record(value: Any) -> bool:
    if isinstance(value, tuple):
        return hasattr(value, "_fields")
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _undeclared_state(part: Any) -> Any:
    """Return an object's attributes other than its fields or items, or None."""
    if not dataclasses.is_dataclass(part):
        state = dict(getattr(part, "__dict__", ()))
    elif isinstance(part, list | dict | set | tuple | str | int | float):
        return part
    else:
        declared = {field.name for field in dataclasses.fields(part)}
        state = {name: value for name, value in attributes_of(part).items() if name not in declared}
    derived = functools.cached_property
    kept = {n: v for n, v in state.items() if not isinstance(getattr(type(part), n, None), derived)}
    return kept or None


def _text(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return b"s%d:%b" % (len(data), data)


class UncacheableError(Exception):
    """No reliable key can be made. The caller warns, and continues without the cache."""


class _UnsupportedPartError(Exception):
    """Collects the path to the part as it propagates, so valid keys need no path."""

    path = ""


class EncodedKey:
    """A key as bytes. Every part is tagged and delimited, so no two keys share an encoding.

    Arrays are collected on the caller's thread, to capture its CUDA stream. `digest` reads them.
    Unless `exact`, a `torch.Size` or a NumPy scalar is encoded as the Python value that it equals.
    """

    def __init__(self, key: Any, *, exact: bool = False, root: str = "key") -> None:
        self._exact = exact
        self._extent = SizeGuard(key, root, with_text=False)
        self._problem: str | None = None
        self.arrays: list[Source] = []
        try:
            self._data = self._encode(key, 0)
        except _UnsupportedPartError as error:
            raise UnsupportedValueError(f"{root}{error.path} cannot be a key: {error}") from None

    def digest(self) -> str:
        if self._problem is not None:
            raise UncacheableError(self._problem)
        return digest_with_arrays(self._data, self.arrays)

    def _encode(self, part: Any, depth: int) -> bytes:
        kind = type(part)
        if kind is str:
            return _text(part)
        if kind is int:
            return b"i%x;" % part
        if kind is float:
            return b"f%b;" % part.hex().encode()
        if kind is bytes:
            return b"b%d:%b" % (len(part), part)
        if part is None or kind is bool:
            return b"N" if part is None else b"T" if part else b"F"
        if depth >= SizeGuard.DEPTH:
            raise LimitError(f"a key is nested more than {depth} deep, or contains itself")
        self._extent.add(len(part) if kind in _CONTAINERS else 1)
        if kind is tuple or kind is list:
            return (b"(%b)" if kind is tuple else b"[%b]") % self._values(enumerate(part), depth)
        if kind is set or kind is frozenset:
            return b"<%b>" % b"".join(sorted(self._member(member, depth) for member in part))
        if kind is dict:
            names = {self._member(name, depth): name for name in part}
            if len(names) < len(part):
                raise _UnsupportedPartError("two keys of the dict cannot be told apart")
            order = sorted(names)
            items = ((names[encoded], part[names[encoded]]) for encoded in order)
            return b"{%b|%b}" % (b"".join(order), self._values(items, depth))
        try:
            return self._other(part, depth + 1)
        except UnsupportedValueError as error:
            raise _UnsupportedPartError(error) from None

    def _values(self, items: Iterable[tuple[Any, Any]], depth: int) -> bytes:
        encoded = []
        for name, value in items:
            try:
                encoded.append(self._encode(value, depth + 1))
            except _UnsupportedPartError as error:
                error.path = f"[{name!r}]{error.path}"
                raise
        return b"".join(encoded)

    def _member(self, part: Any, depth: int) -> bytes:
        """Encode a set's member or a dict's key. These sort by encoding, which omits arrays."""
        arrays = len(self.arrays)
        encoded = self._encode(part, depth + 1)
        if len(self.arrays) > arrays:
            raise _UnsupportedPartError("an array is in a set, or is the key of a dict")
        return encoded

    def _other(self, part: Any, depth: int) -> bytes:
        if not self._exact:
            if isinstance(part, _NUMPY_PYTHON_EQUIVALENTS) and not isinstance(part, np.timedelta64):
                return self._encode(part.item(), depth)
            if type(part) is getattr(sys.modules.get("torch"), "Size", None):
                return self._encode(tuple(part), depth)
        kind, content = self._describe(part)
        encoded = b"o%b%b" % (_text(kind), self._encode(content, depth))
        if not (_is_record(part) or isinstance(part, dict | pathlib.PurePath)):
            return encoded
        if (state := _undeclared_state(part)) is None:
            return encoded
        described = Fingerprint(state)
        if (problem := described.problem_as_data) is not None:
            self._problem = f"a {kind} cannot be a key ({problem}): use a simpler key"
        return b"u%b%b" % (described.digest().encode(), encoded)

    def _describe(self, part: Any) -> tuple[str, Any]:
        """Return the name of a part's type, and simpler data that identifies the part."""
        kind = qualified_name(type(part))
        if isinstance(part, enum.Enum):
            return kind, part.value if isinstance(part, enum.Flag) else part.name
        if isinstance(part, pathlib.PurePath):
            return "path", str(part)
        if isinstance(part, type) and "<locals>" not in part.__qualname__:
            return "type", qualified_name(part)
        if isinstance(part, np.generic) and not part.dtype.hasobject:
            return "scalar", (repr(part.dtype), part.tobytes())
        if isinstance(part, np.dtype) or kind in ("torch.dtype", "torch.device", "ellipsis"):
            return "named", repr(part)
        if type(part) is complex:
            return kind, (part.real, part.imag)
        if type(part) is bytearray:
            return kind, bytes(part)
        if type(part) in (range, slice):
            return kind, (part.start, part.stop, part.step)
        if type(part) is OrderedDict:  # its order is part of its equality
            return kind, list(part.items())
        if (array := source_of(part)) is not None:
            self.arrays.append(array)
            return "array", (array.kind, array.spec.dtype, array.spec.shape, array.traits)
        # Read the fields directly, because JAX's view of a pytree leaves out its static fields.
        if dataclasses.is_dataclass(part) and not isinstance(part, type):
            fields = dataclasses.fields(part)
            return kind, {field.name: getattr(part, field.name) for field in fields}
        if isinstance(part, tuple) and (hasattr(part, "_fields") or kind == "torch.Size"):
            return kind, tuple(part)
        if type(part) in (Counter, defaultdict):
            return kind, dict(part)
        raise _UnsupportedPartError(f"{kind} is not supported")
