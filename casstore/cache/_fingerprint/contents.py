"""Finds the text and the code that lie inside any object."""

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

import numpy as np

from casstore._core import PLAIN_TYPES
from casstore.cache._fingerprint.libraries import library_class, library_named, library_of

_CODE = (FunctionType, type, ModuleType, partial, np.ufunc)
# Each leads to most of the program.
_CLOSED = (FunctionType, type, ModuleType, CodeType, FrameType, logging.Logger, threading.Thread)
_CONTAINERS = (list, tuple, deque, set, frozenset, dict)
_LARGE, _MOST_REMEMBERED = 1000, 16


def _parts_of(value: Any) -> list[Any]:
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        return [*value.values(), *(key for key in value if type(key) not in PLAIN_TYPES)]
    if isinstance(value, _CLOSED) or str(type(value).__module__).startswith("casstore."):
        return []
    if isinstance(value, np.ndarray):
        return list(value.ravel().tolist()) if value.dtype.kind in "OU" else []
    getattr(value, "__dict__", None)  # once made, it stands for the attributes: so always make it
    parts = [each for each in gc.get_referents(value) if each is not type(value)]
    return sorted(parts, key=_name_of) if isinstance(value, set | frozenset) else parts


def _name_of(value: Any) -> str:
    if isinstance(value, str | PurePath):
        return str(value)
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def paths_in(item: Any) -> Iterator[str]:
    """Every string and path in an item, but the keys of its mappings."""
    waiting, seen = [item], {}
    while waiting:
        if isinstance(value := waiting.pop(), str | os.PathLike):
            yield os.fsdecode(value)
        elif type(value) not in PLAIN_TYPES and id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, Mapping):
                waiting += reversed([*value.values(), *getattr(value, "__dict__", {}).values()])
            else:
                waiting += reversed(_parts_of(value))


def is_code(value: Any) -> bool:
    """Whether it is a function, a class or a module, or only a wrapper around one."""
    if isinstance(value, _CODE):
        return True
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType | type | None)
    return callable(value) and "__wrapped__" in getattr(value, "__dict__", ())


def _is_users(code: Any) -> bool:
    if isinstance(code, ModuleType):
        return library_of(vars(code)) is None
    if isinstance(code, type):
        return library_class(code) is None
    if isinstance(code, FunctionType) and library_of(code.__globals__) is None:
        return True
    return library_named(getattr(code, "__module__", None) or "builtins") is None


class CodeFinder:
    """Finds the code in data, such as a table of functions or the classes of objects.

    Large data is searched only once.
    """

    def __init__(self) -> None:
        self._large: dict[int, tuple[Any, list[Any]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def find(self, data: Any) -> list[Any]:
        if id(data) in self._large:
            return self._large[id(data)][1]
        found: list[Any] = []
        classes: dict[type, None] = {}
        waiting, seen, size = [(data, False)], {}, 0
        while waiting:
            value, in_library = waiting.pop()
            if is_code(value) and (not in_library or _is_users(value)):
                found.append(value)
            elif id(value) not in seen:
                seen[id(value)], kind = value, type(value)
                if kind is dict and not in_library:
                    found += [key for key in value if type(key) is str and is_code(value[key])]
                elif kind not in _CONTAINERS:
                    if (is_users := _is_users(kind)) or (callable(value) and not in_library):
                        classes[kind] = None
                    in_library = not is_users and not callable(value)
                size += len(parts := _parts_of(value))
                waiting += [(p, in_library) for p in reversed(parts) if type(p) not in PLAIN_TYPES]
        found += classes
        if size > _LARGE:
            if len(self._large) >= _MOST_REMEMBERED:
                self._large.clear()
            self._large[id(data)] = data, found
        return found
