"""Extracts the state of objects and classes, for a fingerprint to describe."""

import copyreg
import dataclasses
import enum
import functools
import logging
import re
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from casstore._core import Source, source_of
from casstore.cache._fingerprint.libraries import (
    library_class_name,
    library_of_globals,
    library_of_module,
    library_that_exports,
    module_name,
    qualified_name,
)
from casstore.errors import LimitError, UnsupportedValueError

# Locks and loggers cannot change a result, so their state is ignored.
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_STATELESS = (*_LOCKS, logging.Logger, logging.LoggerAdapter)
_STATELESS_NAMES = re.compile(
    r"(threading|asyncio|anyio|trio|multiprocessing)\b.*\."
    r"(R?Lock|Event|Condition|(Bounded)?Semaphore|Barrier|CapacityLimiter)(Adapter)?"
)
_PURE_WRAPPERS = ("_lru_cache_wrapper", "PjitFunction")  # they do not change the result
_KNOWN_BY_REPR = ("torch.dtype", "torch.device", "torch.layout", "torch.memory_format")
_CLASS_BOOKKEEPING = re.compile(
    r"__(dict|weakref|doc|module|firstlineno|static_attr|annotat|orig_|dataclass_|param|slotnames).*"
    r"|_abc_impl"
)
_ENUM_BOOKKEEPING = re.compile(r"_[^_].*[^_]_|__objclass__")


class State(NamedTuple):
    parts: Sequence[Any]
    hidden: Sequence[Any] = ()
    """The state that the object hides from `pickle`."""
    problem: str | None = None
    """Why `parts` and `hidden` are incomplete, if they are."""


def attributes_of(value: Any) -> dict[str, Any]:
    """Return the attributes in an object's `__dict__` and slots."""
    attributes = dict(getattr(value, "__dict__", ()))
    for name, slot in _slots_of(type(value)):  # type: ignore[arg-type]
        try:
            attributes[name] = slot.__get__(value)
        except AttributeError:
            continue
    attributes.pop("__orig_class__", None)
    return attributes


@functools.lru_cache(maxsize=1024)
def _slots_of(cls: type) -> list[tuple[str, MemberDescriptorType]]:
    bases = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    members = [item for base in bases for item in vars(base).items()]
    return [(name, slot) for name, slot in members if isinstance(slot, MemberDescriptorType)]


def array_of(value: Any) -> Source | None:
    """Return the content of an array, or None for any other value."""
    torch = sys.modules.get("torch")
    try:
        if torch is not None and isinstance(value, torch.Tensor):
            return source_of(value.as_subclass(torch.Tensor).detach())
        return source_of(value)
    except (UnsupportedValueError, LimitError, RuntimeError):  # such as an array of text
        return None


def tensor_extras(array: Any) -> list[Any]:
    """Return the state of a torch tensor other than its content. Other arrays have none."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return []
    gradient = array.grad if array.is_leaf else None
    return [type(array), array.requires_grad, gradient, vars(array) or None]


def state_of(value: Any, scratch: Mapping[type, str]) -> State:
    """Return the state that distinguishes an object from other instances of its class."""
    kind = type(value)
    name = qualified_name(kind)
    if isinstance(value, _STATELESS) or _STATELESS_NAMES.fullmatch(name):
        return State([])
    if isinstance(value, np.dtype) or name in _KNOWN_BY_REPR:
        return State([repr(value)])
    if isinstance(value, enum.Enum):
        own = {key: vars(value)[key] for key in vars(value) if not _ENUM_BOOKKEEPING.fullmatch(key)}
        return State([value._name_, value._value_], [own])
    if isinstance(value, staticmethod | classmethod):
        return State([value.__func__])
    if isinstance(value, property):
        return State([value.fget, value.fset], [value.fdel, attributes_of(value)])
    if isinstance(value, functools.cached_property):
        return State([value.func])
    if kind.__name__ in _PURE_WRAPPERS and hasattr(value, "__wrapped__"):
        return State([value.__wrapped__])
    if isinstance(value, GetSetDescriptorType | MemberDescriptorType):
        return State([value.__objclass__, value.__name__])
    if isinstance(value, threading.local):
        return State([], [vars(value)])
    if kind is weakref.ref:
        return State([value()])
    if kind is memoryview:
        return State([value.format, value.shape, value.tobytes()])
    if isinstance(value, np.random.BitGenerator) or name == "torch._C.Generator":
        return State([], problem="it holds a random generator")
    return _state_by_reduce(value, {np.vectorize: "_ufunc", **scratch})


def _state_by_reduce(value: Any, scratch: Mapping[type, str]) -> State:
    """Extract the state as `copy` does, which covers slots and extension types."""
    kind = type(value)
    try:
        reduced = copyreg.dispatch_table.get(kind, lambda v: v.__reduce_ex__(4))(value)
    except Exception:
        raise UnsupportedValueError(f"it holds a {qualified_name(kind)}") from None
    ignored = {"__orig_class__", *(n for cls, n in scratch.items() if isinstance(value, cls))}
    # The user's class may hide attributes from `pickle`, but its methods can still read them.
    is_user_class = library_class_name(kind) is None
    own = attributes_of(value) if is_user_class else {}
    if isinstance(reduced, str):
        return State([reduced], [own]) if is_user_class else _state_by_name(value, reduced)
    constructor, arguments, *rest = reduced
    state, *iterators = rest or [None]
    if type(state) is dict:
        state = {name: part for name, part in state.items() if name not in ignored}
        own = {name: part for name, part in own.items() if state.get(name, own) is not part}
    hidden = [{name: part for name, part in own.items() if name not in ignored} or None]
    items = [None if part is None else list(part) for part in iterators[:2]]
    return State([constructor, arguments, state, *items], hidden)


def _state_by_name(value: Any, name: str) -> State:
    """Describe an object that `pickle` stores only by name, such as a compiled function."""
    module = getattr(value, "__module__", None)
    if isinstance(value, np.ufunc):  # may wrap any function, as from `np.frompyfunc`
        library = library_that_exports(value, name)
    elif (library := library_of_module(module or type(value).__module__)) is None:
        raise UnsupportedValueError(f"the code of {name} cannot be read")
    problem = None if library else f"the code of {name} cannot be read"
    return State([module, name, library], [getattr(value, "__wrapped__", None)], problem)


def is_singledispatch(function: Any) -> bool:
    """Return whether a function is a `singledispatch`, whose registry may hold the user's code."""
    return type(function) is FunctionType and {"registry", "dispatch"} <= vars(function).keys()


def monkeypatch_in(module: ModuleType, attributes: Sequence[str]) -> Any:
    """Return the user's function if one has replaced this attribute of a library, else None."""
    value: Any = module
    for name in attributes:
        if not isinstance(value, ModuleType):
            break
        value = vars(value).get(name)
    is_user_function = type(value) is FunctionType and not library_of_globals(value.__globals__)
    return value if is_user_function else None


def members_of(cls: type) -> dict[str, Any]:
    """Return the methods and attributes that a class defines, without inherited ones."""
    is_enum = issubclass(cls, enum.Enum)
    return {
        name: member
        for name, member in list(vars(cls).items())
        if not _CLASS_BOOKKEEPING.fullmatch(name)
        and not isinstance(member, MemberDescriptorType)
        and not (is_enum and _ENUM_BOOKKEEPING.fullmatch(name) and name != "_missing_")
    }


def class_extras(cls: type) -> list[Any]:
    """Return the docstring and annotations of a class, and its fields or enum members."""
    doc = vars(cls).get("__doc__")
    extras: list[Any] = []
    if dataclasses.is_dataclass(cls):
        extras = [(field.name, field.metadata or None) for field in dataclasses.fields(cls)]
        if str(doc).startswith(f"{cls.__name__}("):  # generated, and may contain addresses
            doc = None
    elif issubclass(cls, enum.Enum):
        extras = list(cls.__members__.items())
    annotations = module_name(repr(vars(cls).get("__annotations__")))
    return [doc if isinstance(doc, str) else None, annotations, tuple(extras)]
