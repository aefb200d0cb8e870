"""Searches any object for the paths and the code that it contains."""

import gc
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from casstore._core import PLAIN_TYPES
from casstore.cache._fingerprint.libraries import (
    library_class_name,
    library_of_globals,
    library_of_module,
)

_CODE = (FunctionType, type, ModuleType, partial, np.ufunc)
# The search does not enter these types, because each references most of the program.
_OPAQUE = (FunctionType, type, ModuleType, CodeType, FrameType, logging.Logger, threading.Thread)
_PARTS_SEARCHED_FOR_CODE = 1000


def _parts_of(value: Any) -> list[Any]:
    if type(value) in (list, tuple):
        return list(value)
    if isinstance(value, _OPAQUE) or str(type(value).__module__).startswith("casstore."):
        return []
    if isinstance(value, np.ndarray):
        return list(value.ravel().tolist()) if value.dtype.kind in "OU" else []
    # Python creates `__dict__` lazily, which changes the referents. Create it so they are stable.
    getattr(value, "__dict__", None)
    parts = [part for part in gc.get_referents(value) if part is not type(value)]
    return sorted(parts, key=_name_of) if isinstance(value, set | frozenset) else parts


def _name_of(value: Any) -> str:
    if isinstance(value, str | PurePath):
        return str(value)
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def parts_in(item: Any) -> Iterator[tuple[Any, Any]]:
    """Yield an item and all that it holds, each after the key or name of its field, or None."""
    stack, seen = [(None, item)], {}
    while stack:
        yield (part := stack.pop())
        field, value = part
        if type(value) in PLAIN_TYPES or isinstance(value, str | os.PathLike) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Mapping):
            stack += reversed([*value.items(), *getattr(value, "__dict__", {}).items()])
            stack += [(None, value.default_factory)] if isinstance(value, defaultdict) else ()
        else:
            names = iter(getattr(type(value), "_fields", ()) if isinstance(value, tuple) else ())
            by_id = {id(value[at]): name for at, name in enumerate(names)}
            stack += [(by_id.get(id(each), field), each) for each in reversed(_parts_of(value))]


def is_code(value: Any) -> bool:
    """Return whether a value is a function, a class, a module, or a wrapper around a function."""
    if isinstance(value, _CODE):
        return True
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType | type | None)
    return callable(value) and "__wrapped__" in getattr(value, "__dict__", ())


def _is_user_code(code: Any) -> bool:
    if isinstance(code, ModuleType):
        return library_of_globals(vars(code)) is None
    if isinstance(code, type):
        return library_class_name(code) is None
    if isinstance(code, FunctionType) and library_of_globals(code.__globals__) is None:
        return True
    return library_of_module(getattr(code, "__module__", None) or "builtins") is None


def code_in(data: Any) -> list[Any]:
    """Return the user's code in data, such as a table of functions or the classes of objects."""
    parts = (part for _, part in islice(parts_in(data), _PARTS_SEARCHED_FOR_CODE))
    found = (part if is_code(part) else type(part) for part in parts)
    return list(filter(_is_user_code, {id(code): code for code in found}.values()))
