"""Takes objects and classes apart into what a fingerprint must describe."""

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

from casstore._core import source_of
from casstore.cache._fingerprint.libraries import (
    library_class,
    library_named,
    library_of,
    library_that_exports,
    module_name,
    qualified_name,
)
from casstore.errors import LimitError, UnsupportedValueError

# They order or report the work, and cannot change its result.
_INERT = (type(threading.Lock()), type(threading.RLock()), logging.Logger, logging.LoggerAdapter)
_INERT_NAMES = re.compile(
    r"(threading|asyncio|anyio|trio|multiprocessing)\b.*\."
    r"(R?Lock|Event|Condition|(Bounded)?Semaphore|Barrier|CapacityLimiter)(Adapter)?"
)
_TRANSPARENT = ("_lru_cache_wrapper", "PjitFunction")  # they give what the function gives
_KNOWN_BY_REPR = ("torch.dtype", "torch.device", "torch.layout", "torch.memory_format")
_CLASS_BOOKKEEPING = re.compile(
    r"__(dict|weakref|doc|module|firstlineno|static_attr|annotat|orig_|dataclass_|param|slotnames).*"
    r"|_abc_impl"
)
_ENUM_BOOKKEEPING = re.compile(r"_[^_].*[^_]_|__objclass__")


class State(NamedTuple):
    parts: Sequence[Any]
    hidden: Sequence[Any] = ()
    """What the object does not show to `pickle`."""
    problem: str | None = None
    """Why even both are not all."""


def attributes_of(value: Any) -> dict[str, Any]:
    """What an object has in its `__dict__` and its slots."""
    found = dict(getattr(value, "__dict__", ()))
    for name, slot in _slots_of(type(value)):  # type: ignore[arg-type]
        try:
            found[name] = slot.__get__(value)
        except AttributeError:
            continue
    found.pop("__orig_class__", None)
    return found


@functools.lru_cache(maxsize=1024)
def _slots_of(cls: type) -> list[tuple[str, MemberDescriptorType]]:
    members = (
        each for base in cls.__mro__ if "__slots__" in vars(base) for each in vars(base).items()
    )
    return [(name, each) for name, each in members if isinstance(each, MemberDescriptorType)]


def array_of(value: Any) -> Any:
    """The content of an array, or None for anything else. `beside_array` has the rest of it."""
    torch = sys.modules.get("torch")
    try:
        if torch is not None and isinstance(value, torch.Tensor):
            return source_of(value.as_subclass(torch.Tensor).detach())
        return source_of(value)
    except (UnsupportedValueError, LimitError, RuntimeError):  # such as an array of text
        return None


def beside_array(array: Any) -> list[Any]:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return []
    gradient = array.grad if array.is_leaf else None
    return [type(array), array.requires_grad, gradient, vars(array) or None]


def state_of(value: Any, scratch: Mapping[type, str]) -> State:
    """All that tells an object from others of its class."""
    kind = type(value)
    name = qualified_name(kind)
    if isinstance(value, _INERT) or _INERT_NAMES.fullmatch(name):
        return State([])
    if isinstance(value, np.dtype) or name in _KNOWN_BY_REPR:
        return State([repr(value)])
    if isinstance(value, enum.Enum):
        own = {n: each for n, each in vars(value).items() if not _ENUM_BOOKKEEPING.fullmatch(n)}
        return State([value._name_, value._value_], [own])
    if isinstance(value, staticmethod | classmethod):
        return State([value.__func__])
    if isinstance(value, property):
        return State([value.fget, value.fset], [value.fdel, attributes_of(value)])
    if isinstance(value, functools.cached_property):
        return State([value.func])
    if kind.__name__ in _TRANSPARENT and hasattr(value, "__wrapped__"):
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
    return _by_recipe(value, {np.vectorize: "_ufunc", **scratch})


def _by_recipe(value: Any, scratch: Mapping[type, str]) -> State:
    """Take an object apart as `copy` does, which covers slots and extension types."""
    kind = type(value)
    try:
        recipe = copyreg.dispatch_table.get(kind, lambda v: v.__reduce_ex__(4))(value)
    except Exception:
        raise UnsupportedValueError(f"it holds a {qualified_name(kind)}") from None
    unwanted = {"__orig_class__", *(n for cls, n in scratch.items() if isinstance(value, cls))}
    # The user's class may keep attributes from `pickle`, but its methods still see them.
    is_users = library_class(kind) is None
    own = attributes_of(value) if is_users else {}
    if isinstance(recipe, str):
        return State([recipe], [own]) if is_users else _by_name(value, recipe)
    maker, arguments, *rest = recipe
    state, *iterators = rest or [None]
    if type(state) is dict:
        state = {name: each for name, each in state.items() if name not in unwanted}
        own = {name: each for name, each in own.items() if state.get(name, own) is not each}
    hidden = [{name: each for name, each in own.items() if name not in unwanted} or None]
    items = [None if each is None else list(each) for each in iterators[:2]]
    return State([maker, arguments, state, *items], hidden)


def _by_name(value: Any, name: str) -> State:
    """Describe a compiled function, or another object that `pickle` knows only by its name."""
    module = getattr(value, "__module__", None)
    if isinstance(value, np.ufunc):  # it may have been made at run time, around any function
        library = library_that_exports(value, name)
    elif (library := library_named(module or type(value).__module__)) is None:
        raise UnsupportedValueError(f"the code of {name} cannot be read")
    problem = None if library else f"the code of {name} cannot be read"
    return State([module, name, library], [getattr(value, "__wrapped__", None)], problem)


def is_open(function: Any) -> bool:
    """Whether it is a `singledispatch` function, to which anyone may have added code."""
    return type(function) is FunctionType and {"registry", "dispatch"} <= vars(function).keys()


def replacement_in(module: ModuleType, attributes: Sequence[str]) -> Any:
    """The user's function, if the program has put one in a library's place."""
    value: Any = module
    for name in attributes:
        if not isinstance(value, ModuleType):
            break
        value = vars(value).get(name)
    return value if type(value) is FunctionType and not library_of(value.__globals__) else None


def members_of(cls: type) -> dict[str, Any]:
    """The methods and attributes that a class itself defines."""
    is_enum = issubclass(cls, enum.Enum)
    return {
        name: member
        for name, member in list(vars(cls).items())
        if not _CLASS_BOOKKEEPING.fullmatch(name)
        and not isinstance(member, MemberDescriptorType)
        and not (is_enum and _ENUM_BOOKKEEPING.fullmatch(name) and name != "_missing_")
    }


def beside_members(cls: type) -> list[Any]:
    """What else code can read from a class: its docstring, annotations, fields and members."""
    doc = vars(cls).get("__doc__")
    found: list[Any] = []
    if dataclasses.is_dataclass(cls):
        found = [(field.name, field.metadata or None) for field in dataclasses.fields(cls)]
        if str(doc).startswith(f"{cls.__name__}("):  # made from the signature, with addresses
            doc = None
    elif issubclass(cls, enum.Enum):
        found = list(cls.__members__.items())
    annotations = module_name(repr(vars(cls).get("__annotations__")))
    return [doc if isinstance(doc, str) else None, annotations, tuple(found)]
