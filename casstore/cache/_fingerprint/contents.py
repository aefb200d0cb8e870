"""Searches any object for the paths and the code that it contains."""

import gc
import logging
import os
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import cachetools
import numpy as np

from casstore._core import PLAIN_TYPES, PerProcess
from casstore.cache._fingerprint.libraries import (
    library_class_name,
    library_of_globals,
    library_of_module,
)

_CODE = (FunctionType, type, ModuleType, partial, np.ufunc)
# The search does not enter these types, because each references most of the program.
_OPAQUE = (FunctionType, type, ModuleType, CodeType, FrameType, logging.Logger, threading.Thread)
_CONTAINERS = (list, tuple, deque, set, frozenset, dict)
_LARGE_DATA_PARTS = 1000

memo_lock = PerProcess(threading.RLock)
"""Guards every `cachetools.Cache` in this package, because that class is not thread-safe."""


def _parts_of(value: Any) -> list[Any]:
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        return [*value.values(), *(key for key in value if type(key) not in PLAIN_TYPES)]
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


def paths_in(item: Any) -> Iterator[str]:
    """Yield every string and path in an item, except the keys of its mappings."""
    stack, seen = [item], {}
    while stack:
        if isinstance(value := stack.pop(), str | os.PathLike):
            yield os.fsdecode(value)
        elif type(value) not in PLAIN_TYPES and id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, Mapping):
                stack += reversed([*value.values(), *getattr(value, "__dict__", {}).values()])
            else:
                stack += reversed(_parts_of(value))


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


class CodeFinder:
    """Finds the code in data, such as a table of functions or the classes of objects."""

    def __init__(self) -> None:
        # By `id`. Each entry keeps its data alive, so that the `id` is not reused.
        self._large_results = cachetools.Cache[int, tuple[Any, list[Any]]](maxsize=16)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def find(self, data: Any) -> list[Any]:
        """Return the code in `data`. The result for large data is remembered."""
        with memo_lock():
            if id(data) in self._large_results:
                return self._large_results[id(data)][1]
        code: list[Any] = []
        classes: dict[type, None] = {}
        stack, seen, size = [(data, False)], {}, 0
        while stack:
            value, in_library = stack.pop()
            if is_code(value) and (not in_library or _is_user_code(value)):
                code.append(value)
            elif id(value) not in seen:
                seen[id(value)], kind = value, type(value)
                if kind is dict and not in_library:
                    code += [key for key in value if type(key) is str and is_code(value[key])]
                elif kind not in _CONTAINERS:
                    is_user_class = _is_user_code(kind)
                    if is_user_class or (callable(value) and not in_library):
                        classes[kind] = None
                    in_library = not is_user_class and not callable(value)
                parts = _parts_of(value)
                size += len(parts)
                stack += [(p, in_library) for p in reversed(parts) if type(p) not in PLAIN_TYPES]
        code += classes
        if size > _LARGE_DATA_PARTS:
            with memo_lock():
                self._large_results[id(data)] = data, code
        return code
