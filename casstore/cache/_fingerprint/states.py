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
from types import (
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from casstore._core import Source, source_of
from casstore.cache._fingerprint.libraries import (
    is_written_in_python,
    library_class_name,
    library_of_globals,
    library_of_module,
    library_that_exports,
    module_name,
    qualified_name,
)
from casstore.cache._fingerprint.watching import LITERALS, Attributes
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
_PICKLING_HOOKS = {
    "__reduce__",
    "__reduce_ex__",
    "__getstate__",
    "__getnewargs__",
    "__getnewargs_ex__",
}
_PICKLED_BY_DICT = {"object", "torch.nn.modules.module.Module"}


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


def array_state(value: Any) -> tuple[Any, list[Any]] | None:
    """Return all about an array but its content, or None for any other value."""
    if (array := array_of(value)) is None:
        return None
    spec = array.kind, array.spec.dtype, list(array.spec.shape), repr(array.traits)
    if array.kind != "torch":
        return spec, []
    gradient = value.grad if value.is_leaf else None
    own = {name: part for name, part in vars(value).items() if not name.startswith("_dynamo")}
    extras = [type(value), value.requires_grad, gradient, own or None]
    return spec, extras if value.is_cpu else [*extras, value.device.type]


@functools.lru_cache(maxsize=1024)
def is_namespace(cls: type) -> bool:
    """Return whether the `__dict__` of an instance holds all of its state."""
    if _is_stateless(cls) or _slots_of(cls) or cls in copyreg.dispatch_table or cls is object:
        return False
    others = [base for base in cls.__mro__ if qualified_name(base) not in _PICKLED_BY_DICT]
    return cls is SimpleNamespace or all(
        is_written_in_python(base) and _PICKLING_HOOKS.isdisjoint(vars(base)) for base in others
    )


@functools.lru_cache(maxsize=1024)
def _is_stateless(cls: type) -> bool:
    return issubclass(cls, _STATELESS) or bool(_STATELESS_NAMES.fullmatch(qualified_name(cls)))


def wraps_tokenizer(value: Any) -> bool:
    """Return whether a value is a fast tokenizer of `transformers`."""
    base = getattr(
        sys.modules.get("transformers.tokenization_utils_base"), "PreTrainedTokenizerBase", ()
    )
    return isinstance(value, base) and hasattr(vars(value).get("_tokenizer"), "no_padding")


def padding_of(tokenizer: Any) -> list[Any]:
    return [tokenizer._tokenizer.padding, tokenizer._tokenizer.truncation]


def _tokenizer_state(tokenizer: Any) -> State:
    """Leave out the padding and truncation of the back end, which each call sets anew."""
    attributes: dict[str, Any] = {**vars(tokenizer), "deprecation_warnings": None}
    text = attributes.pop("_tokenizer").to_str()
    return State([attributes, text[max(text.find('"added_tokens":'), 0) :]])


def state_of(value: Any, scratch: Mapping[type, str]) -> State:
    """Return the state that distinguishes an object from other instances of its class."""
    kind = type(value)
    name = qualified_name(kind)
    if _is_stateless(kind):  # type: ignore[arg-type]
        return State([])
    if wraps_tokenizer(value):
        return _tokenizer_state(value)
    if name == "torch._dynamo.eval_frame.OptimizedModule":
        return State([value._orig_mod])
    if name.startswith("triton.") and hasattr(value, "fn"):  # the rest is what it has compiled
        return State([value.fn, getattr(value, "configs", None), getattr(value, "values", None)])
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
        return State([], [dict(vars(value))])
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
    """Return an attribute of a library if it is a setting or the user's function, else None."""
    value: Any = module
    for name in attributes:
        if not isinstance(value, ModuleType):
            break
        value = vars(value).get(name)
    is_user_function = type(value) is FunctionType and not library_of_globals(value.__globals__)
    return value if is_user_function or type(value) in LITERALS or value is sys.argv else None


def members_of(cls: type) -> Attributes:
    """Return the methods and attributes that a class defines, without inherited ones."""
    is_enum = issubclass(cls, enum.Enum)
    return Attributes(
        (name, member)
        for name, member in list(vars(cls).items())
        if not _is_bookkeeping(name, is_enum) and type(member) is not MemberDescriptorType
    )


@functools.lru_cache(maxsize=4096)
def _is_bookkeeping(name: str, in_enum: bool) -> bool:
    is_of_enum = in_enum and name != "_missing_" and _ENUM_BOOKKEEPING.fullmatch(name)
    return bool(is_of_enum or _CLASS_BOOKKEEPING.fullmatch(name))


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
