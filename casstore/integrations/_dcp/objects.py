"""The items of a state dict that are not tensors, as nodes. DCP would store them as pickles."""

import dataclasses
import io
from argparse import Namespace
from collections.abc import Callable
from datetime import timedelta
from enum import Enum
from pathlib import PosixPath
from typing import Any, NamedTuple, cast

import torch

from casstore._arrays.base import Source
from casstore._engine.containers import Children, make_container, open_container
from casstore._engine.flatten import check_depth, flatten
from casstore._engine.rebuild import plain_value
from casstore._format.manifest import parsing
from casstore._format.tree import Branch, Node, Path, Tensor, show
from casstore.errors import MismatchError, UnsupportedValueError

TORCH_DTYPES = {
    str(each).removeprefix("torch."): each
    for each in vars(torch).values()
    if isinstance(each, torch.dtype)
}


class _Extra(NamedTuple):
    """A type that training state holds and values do not. It is a record with one field."""

    name: str
    type: type
    to_plain: Callable[[Any], Any]
    from_plain: Callable[[Any], Any]


# A store chooses among these and the classes that the program allows. It can name nothing else.
_EXTRAS = [
    _Extra("builtins.set", set, list, set),
    _Extra("builtins.frozenset", frozenset, list, frozenset),
    _Extra("builtins.bytearray", bytearray, bytes, lambda data: bytearray(memoryview(data))),
    _Extra("builtins.complex", complex, lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    _Extra("builtins.range", range, lambda r: [r.start, r.stop, r.step], lambda ends: range(*ends)),
    _Extra(
        "datetime.timedelta",
        timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: timedelta(*parts),
    ),
    _Extra("argparse.Namespace", Namespace, vars, lambda options: Namespace(**options)),
    _Extra("pathlib.PosixPath", PosixPath, str, PosixPath),
    _Extra("io.BytesIO", io.BytesIO, io.BytesIO.getvalue, io.BytesIO),
    _Extra("torch.device", torch.device, str, lambda text: torch.device(str(text))),
    _Extra(
        "torch.dtype",
        torch.dtype,
        lambda dtype: str(dtype).removeprefix("torch."),
        TORCH_DTYPES.__getitem__,
    ),
]
_BY_TYPE = {extra.type: extra for extra in _EXTRAS}
_BY_NAME = {extra.name: extra for extra in _EXTRAS}


def to_node(value: Any, key: str, sources: dict[Tensor, Source], path: Path = ()) -> Node:
    """The sources of the arrays in `value` are added to `sources`."""
    check_depth(path, key)
    if (extra := _BY_TYPE.get(type(value))) is not None:
        field = to_node(extra.to_plain(value), key, sources, (*path, "value"))
        return Branch("record", {"value": field}, extra.name)
    if isinstance(value, Enum):
        field = to_node(value.value, key, sources, (*path, "value"))
        return Branch("record", {"value": field}, _name_of(type(value)))
    try:
        opened = open_container(value)
    except UnsupportedValueError as error:
        raise UnsupportedValueError(f"cannot save {show(path, key)}: {error}") from None
    if opened is None:
        leaf = flatten(value, None, show(path, key))
        sources.update(leaf.sources)
        return leaf.value
    children = {at: to_node(v, key, sources, (*path, at)) for at, v in opened.children.items()}
    return Branch(opened.kind, children, flatten(None, opened.extra).meta)


def from_node(node: Node, key: str, arrays: dict[Tensor, Any]) -> Any:
    if isinstance(node, Tensor):
        return arrays[node]
    if not isinstance(node, Branch):
        return plain_value(node)
    children = {at: from_node(child, key, arrays) for at, child in node.children.items()}
    if node.kind != "record":
        return make_container(node.kind, children, plain_value(node.extra))
    if (extra := _BY_NAME.get(name := str(node.extra))) is not None:
        with parsing(f"the {name} in {key}"):
            return extra.from_plain(children["value"])
    for allowed in torch.serialization.get_safe_globals():
        if isinstance(allowed, type) and _name_of(allowed) == name:
            return _instance(allowed, key, children)
    raise UnsupportedValueError(
        f"cannot load {key}: it holds a {name}. "
        "Allow that class with torch.serialization.add_safe_globals"
    )


def _name_of(type_: type) -> str:
    return f"{type_.__module__}.{type_.__qualname__}"


def _instance(type_: Any, key: str, fields: Children) -> Any:
    if issubclass(type_, Enum) and fields.keys() == {"value"}:
        return type_(fields["value"])
    if issubclass(type_, tuple) and fields.keys() == set(getattr(type_, "_fields", ())):
        return tuple.__new__(type_, [fields[name] for name in type_._fields])
    if dataclasses.is_dataclass(type_) and fields.keys() <= type_.__dataclass_fields__.keys():
        # Not through `__init__`, which would run `__post_init__` on the fields a second time.
        record: Any = object.__new__(cast(type, type_))
        for name, value in fields.items():
            object.__setattr__(record, str(name), value)
        return record
    raise MismatchError(f"cannot load {key}: {_name_of(type_)} has not the fields {list(fields)}")


def serialized(value: Any) -> io.BytesIO:
    """The form in which planners give and take such an item."""
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    return stream
