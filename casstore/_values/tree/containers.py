"""Splits containers, records and objects into their children, and rebuilds them."""

import operator
import sys
import warnings
from collections import Counter, OrderedDict
from collections.abc import Collection
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum, Flag
from functools import reduce
from typing import Any, NamedTuple

from casstore._format.tree import SPEC, Branch, Segment
from casstore._values import registry
from casstore._values.adapters import adapter_named
from casstore._values.registry.base import Classes, Codec, name_of
from casstore._values.tree.fields import Children, Record, new_record, open_record
from casstore.errors import CasStoreError, CorruptError, MismatchError, UnsupportedValueError

VALUE, MEMBER = "value", "_name_"
_KEY_TYPES = frozenset({str, int})
_MAPPING_KINDS: dict[type, str] = {dict: "dict", OrderedDict: "ordered_dict", Counter: "counter"}
_MAPPING_TYPES = {kind: type_ for type_, kind in _MAPPING_KINDS.items()}

_fallback: ContextVar[Classes | None] = ContextVar("fallback_classes", default=None)


class fallback_classes:  # a class, because `contextmanager` would slow each hit of a cache
    """Within the block, loads ask `classes` for the enums and records that nothing else names.

    An object that no codec decodes then raises `MismatchError`, and is not loaded as plain data.
    """

    def __init__(self, classes: Classes | None) -> None:
        self._classes = classes

    def __enter__(self) -> None:
        self._token = _fallback.set(self._classes)

    def __exit__(self, *_: object) -> None:
        _fallback.reset(self._token)


class Opened(NamedTuple):
    """A value that has been split into its children. `kind` and `extra` are as in `Branch`."""

    kind: str
    children: Children
    extra: Any = None
    record: Record | None = None
    codec: Codec | None = None


def open_container(value: Any) -> Opened | None:
    """Split a value into its children, or return None if its type is not supported.

    Types must match exactly, because an instance of a subclass would be loaded as its base class.
    """
    type_ = type(value)
    if type_ in _MAPPING_KINDS:
        metadata = _metadata_of(value)
        if _KEY_TYPES.issuperset(map(type, value)):
            return Opened(_MAPPING_KINDS[type_], dict(value), metadata)
    elif type_ is list or type_ is tuple:
        return Opened(type_.__name__, dict(enumerate(value)))
    elif type_ is getattr(sys.modules.get("torch"), "Size", None):
        return Opened("size", dict(enumerate(value)))
    codec = registry.codec_of(value)
    if codec is not None and codec.encode is not None:
        return open_object(value, codec)
    name = name_of(type_) if codec is None else codec.name
    if isinstance(value, Enum):
        return Opened("object", {MEMBER: value._name_, VALUE: value._value_}, name, None, codec)
    if (record := open_record(value)) is None:
        return None
    return Opened("record", record.fields, name, record, codec)


def open_object(value: Any, codec: Codec) -> Opened:
    """Encode a value with its codec, and return the result as children.

    If the codec returns a dict, its items become the children, so that `keys=` can select them. Any
    other result, and a dict that could be confused with reserved keys, becomes the one child
    `VALUE`.
    """
    assert codec.encode is not None
    encoded = codec.encode(value)
    is_dict = type(encoded) is dict and _KEY_TYPES.issuperset(map(type, encoded))
    is_unambiguous = is_dict and not (_is_wrapped(encoded) or MEMBER in encoded or SPEC in encoded)
    children = dict(encoded) if is_unambiguous else {VALUE: encoded}
    if codec.spec_of is not None:
        spec = codec.spec_of(value)
        children[SPEC] = (spec.dtype, *spec.shape)
    return Opened("object", children, codec.name, None, codec)


def _is_wrapped(children: Collection[Segment]) -> bool:
    return len(children) == 1 and VALUE in children


def _metadata_of(mapping: Any) -> Any:
    attributes = getattr(mapping, "__dict__", {})
    if others := attributes.keys() - {"_metadata"}:
        raise UnsupportedValueError(
            f"the attribute {min(others)!r} would be lost: delete it, or store it as an item"
        )
    return attributes.get("_metadata")


def make_container(
    kind: str, children: Children, extra: Any, classes: Classes | None = None
) -> Any:
    """Build the value of a branch. A record or object of an unknown class becomes plain data."""
    if kind == "dict":
        return children
    if kind == "list":
        return list(children.values())
    if kind == "tuple":
        return tuple(children.values())
    if kind == "size":
        adapter_named("torch")  # imports torch, or raises a helpful error
        return sys.modules["torch"].Size(children.values())
    if kind == "record":
        return _make_record(str(extra), children, classes)
    if kind == "object":
        return _make_object(str(extra), children, classes)
    mapping = _MAPPING_TYPES[kind](children)
    if extra is not None:
        mapping._metadata = extra
    return mapping


def _codec_named(name: str, children: Collection[Segment]) -> Codec | None:
    try:
        return registry.codec_named(name, is_array=SPEC in children)
    except UnsupportedValueError:  # without torch, the rest of the value must still load
        return None


def _class_of(name: str, codec: Codec | None, classes: Classes | None) -> Any:
    if codec is not None:
        return codec.cls
    if classes is not None and (cls := classes(name)) is not None:
        return cls
    return None if (fallback := _fallback.get()) is None else fallback(name)


def _make_record(name: str, children: Children, classes: Classes | None) -> Any:
    cls = _class_of(name, codec := _codec_named(name, ()), classes)
    if _is_wrapped(children):  # a distributed checkpoint may store an object as such a record
        if codec is not None and codec.decode is not None and codec.role != "custom":
            return decode(codec, children)
        if cls is not None and issubclass(cls, Enum):
            return enum_member(cls, children)
    return new_record(cls, children) if cls and registry.is_record_class(cls) else children


def _make_object(name: str, children: Children, classes: Classes | None) -> Any:
    codec = _codec_named(name, children)
    if MEMBER in children:
        cls = _class_of(name, codec, classes)
        is_known = cls is not None and issubclass(cls, Enum)
        return enum_member(cls, children) if is_known else children.get(VALUE, children[MEMBER])
    if codec is not None and codec.decode is not None:
        return decode(codec, children)
    if classes is not None:
        classes(name)  # raises if the caller does not accept plain data
    if _fallback.get() is not None:
        raise MismatchError(f"a stored {name} cannot be rebuilt: call casstore.register")
    warnings.warn(
        f"a stored {name} comes back as plain data: import its package, or call casstore.register",
        RuntimeWarning,
        stacklevel=2,
    )
    return children[VALUE] if _is_wrapped(children) else children


def enum_member(cls: Any, children: Children) -> Any:
    """Return a stored enum member.

    Look it up by name, because `auto()` values change when members are added. A member without a
    name, such as some combinations of flags, is looked up by value.
    """
    name, members = children.get(MEMBER), cls.__members__
    if type(name) is str and name in members:
        return members[name]
    if type(name) is str and issubclass(cls, Flag) and members.keys() >= set(name.split("|")):
        return reduce(operator.or_, map(members.get, name.split("|")))
    with suppress(KeyError, TypeError, ValueError):
        if (member := cls(children[VALUE]))._name_ == name or name is None:
            return member
    raise MismatchError(
        f"{name_of(cls)} has no member {name or children.get(VALUE)!r}, which is stored: "
        "add that member to the enum, or an alias with its name"
    )


def decode(codec: Codec, children: Children) -> Any:
    assert codec.decode is not None
    try:
        return codec.decode(children[VALUE] if _is_wrapped(children) else children)
    except (CasStoreError, MemoryError, Warning):
        raise
    except Exception as error:
        if codec.role == "custom" or codec.inner_classes is not None:  # raised by user code
            error.add_note(f"raised while a stored {codec.name} was decoded")
            raise
        raise CorruptError(f"a stored {codec.name} is malformed: {error!r}") from None


def codec_for(node: Branch) -> Codec | None:
    """Return the codec that decodes a node, or None unless it is an object of a known type."""
    if node.kind != "object" or MEMBER in node.children:
        return None
    codec = _codec_named(str(node.extra), node.children)
    return codec if codec is not None and codec.decode is not None else None


def keeps_frameworks(codec: Codec | None) -> bool:
    """Return whether the arrays in an object keep their saved framework despite `framework=`."""
    return codec is not None and codec.role != "container"


def classes_within(codec: Codec | None, outer: Classes | None) -> Classes | None:
    """Return the class lookup for the children of an object with this codec."""
    if codec is None or (find := codec.inner_classes) is None:
        return outer

    def require(name: str) -> type:
        if (cls := find(name)) is None:
            raise UnsupportedValueError(
                f"a {codec.name} holds a {name}: pass that class to casstore.register"
            )
        return cls

    return require


def classes_in(value: Any) -> dict[str, type]:
    """Return the classes of the enums and records in a value, by name."""
    classes: dict[str, type] = {}
    seen, pending = {}, [value]
    while pending:
        part = pending.pop()
        if id(part) in seen or type(part) in (str, int, float):
            continue
        seen[id(part)] = part  # keep it alive, so that its id is not reused
        try:
            opened = None if hasattr(part, "__dlpack__") else open_container(part)
        except UnsupportedValueError:
            continue
        if opened is not None:
            if opened.record is not None or isinstance(part, Enum):
                classes[opened.extra] = type(part)
            pending += opened.children.values()
            pending += opened.record.attributes.values() if opened.record else ()
    return classes
