"""The registry of types that are encoded as simpler values when they are saved.

A stored type name only selects a built-in codec or a class that the program has registered. It
never imports the class's module.
"""

import dataclasses
import importlib
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable
from enum import Enum
from functools import cache
from types import ModuleType, NoneType
from typing import Any, TypeVar

import numpy as np

from casstore._values.adapters import adapter_named
from casstore._values.registry.base import Codec, name_of
from casstore.errors import UnsupportedValueError

T = TypeVar("T")

_NATIVE = (NoneType, bool, int, float, str, bytes, list, tuple, dict, OrderedDict, Counter)
_NATIVE_NAMES = {"torch.Size", "torch.nn.parameter.Parameter", "numpy.ndarray", "numpy.memmap"}
_TORCH_NAMES = {
    *("torch.Tensor", "torch.sparse", "torch.quantized", "torch.nested", "torch.Storage"),
    *("torch.dtype", "torch.device", "torch.layout", "torch.qscheme", "torch.return_types"),
}

# The package of each library's types, and their codecs' module, which is imported when one is met.
_LIBRARIES = {
    "pandas": "for_pandas",
    "pyarrow": "for_arrow",
    "PIL": "for_pil",
    "tokenizers": "for_tokenizers",
    "transformers": "for_tokenizers",
}

_by_type: dict[type, Codec] = {}
_by_name: dict[str, Codec] = {}


def register(
    cls: type[T],
    *,
    name: str | None = None,
    encode: Callable[[T], Any] | None = None,
    decode: Callable[[Any], T] | None = None,
) -> type[T]:
    """Register `cls`, so that its instances can be saved and are loaded as `cls`. Return `cls`.

    The registration does not cover subclasses. `encode` converts an instance into any value that
    `Store.save` accepts, and `decode` converts that value back. Enums, dataclasses, named tuples
    and subclasses of `torch.Tensor` need neither function.

    The store records only `name`, which defaults to the class's module and qualified name. A
    program that loads the value must therefore register the class too.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class, not an instance of {type(cls).__name__}")
    if name is not None and not (type(name) is str and name):
        raise TypeError(f"name must be a str that is not empty, not {name!r}")
    own_name = name_of(cls)
    name = name or own_name
    is_native = cls in _NATIVE or own_name in _NATIVE_NAMES or cls in np.sctypeDict.values()
    if is_native or cls in _built_in()[0] or _is_reserved(own_name):
        raise ValueError(f"{own_name} is built in, and cannot be registered")
    if _is_reserved(name):
        raise ValueError(f"the name {name!r} belongs to a built-in type: pass another name=")
    # Compare names rather than classes, because rerunning a notebook cell redefines its classes.
    if name in _by_name and (owner := name_of(_by_name[name].cls)) != own_name:
        raise ValueError(f"the name {name!r} is registered for {owner}: pass another name=")
    if encode is not None or decode is not None:
        if not (callable(encode) and callable(decode)):
            raise TypeError("give both encode= and decode= as functions, or neither")
        codec = Codec(name, cls, encode, decode, "custom")
    elif issubclass(cls, getattr(sys.modules.get("torch"), "Tensor", ())):
        codec = _torch().subclass_codec(cls, name)
    elif issubclass(cls, Enum) or (is_record_class(cls) and not issubclass(cls, dict | list)):
        codec = Codec(name, cls)
    else:
        raise TypeError(
            f"{own_name} is not an enum, a named tuple or a plain dataclass: "
            "give encode= and decode= for it"
        )
    _by_type[cls] = _by_name[name] = codec
    return cls


def is_record_class(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


def codec_of(value: object) -> Codec | None:
    """Return the codec for a value that is not plain data or an ordinary array or container."""
    if (codec := _by_type.get(type(value)) or _built_in()[0].get(type(value))) is not None:
        return codec
    for find in _finders(sys.modules.get("torch") is not None):
        if (codec := find(value)) is not None:
            return codec
    module = _LIBRARIES.get(str(type(value).__module__).partition(".")[0])
    return None if module is None else _library(module).codec_of(value)


def codec_named(name: str, *, is_array: bool = False) -> Codec | None:
    """Return the codec for a stored type name. With `is_array`, also try tensor subclasses."""
    if (codec := _by_name.get(name) or _built_in()[1].get(name)) is not None:
        return codec
    if name.startswith("casstore.") and (module := _LIBRARIES.get(name.split(".")[1])):
        return _library(module).CODECS.get(name)  # type: ignore[no-any-return]
    if name in _TORCH_NAMES or (is_array and sys.modules.get("torch") is not None):
        return _torch().codec_named(name)  # type: ignore[no-any-return]
    return None


def _is_reserved(name: str) -> bool:
    return name in _built_in()[1] or name in _TORCH_NAMES or name.startswith("casstore.")


@cache
def _built_in() -> tuple[dict[type, Codec], dict[str, Codec]]:
    """Return the Python and NumPy codecs by class and by name. A late import speeds up startup."""
    from casstore._values.registry import for_numpy, for_python

    codecs = [*for_python.CODECS, *for_numpy.CODECS]
    return {codec.cls: codec for codec in codecs if codec.cls}, {
        codec.name: codec for codec in codecs
    }


@cache
def _finders(with_torch: bool) -> list[Callable[[Any], Codec | None]]:
    """Return the functions that select a codec by more than the value's exact class."""
    from casstore._values.registry import for_numpy, for_python

    modules = [for_python, for_numpy, _torch()] if with_torch else [for_python, for_numpy]
    return [module.codec_of for module in modules]


def _library(module: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{module}")
    except ModuleNotFoundError as error:
        raise UnsupportedValueError(f"{error.name} is not installed: install it") from None


def _torch() -> ModuleType:
    adapter_named("torch")  # raises a helpful error if torch is not installed
    from casstore._values.registry import for_torch

    return for_torch
