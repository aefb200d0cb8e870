"""Reads `torch.save` files with `weights_only=True`, so that no code in a file can run."""

import os
import pickle
import pickletools
import re
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import cache
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath
from types import ModuleType
from typing import IO, Any

import numpy as np

from casstore.errors import FormatError, UnsupportedValueError
from casstore.interop._shared import Imported
from casstore.interop._zips import check_crcs, trailing_data_error

_DATA = (Namespace, Decimal, frozenset, range, slice)
_TIMES = (date, datetime, time, timedelta, timezone)
_allowlist_lock = threading.Lock()


def import_torch(path: Path, action: str = "importing") -> ModuleType:
    try:
        import torch
    except ImportError:
        raise UnsupportedValueError(f"{action} {path} needs torch: install it") from None
    return torch


def _dtype(code: str, *options: Any) -> Any:
    if (dtype := np.dtype(str(code), *options)).hasobject:
        raise pickle.UnpicklingError("GLOBAL numpy.object_")
    return dtype


def _blank_array(*_: Any) -> Any:
    return np.empty(0)


@cache
def _data_globals(torch: ModuleType) -> dict[str, Any]:
    """Return the classes and functions that are safe to unpickle, keyed by pickled name."""
    dtypes = [np.dtype(code) for code in np.typecodes["All"] if code != "O"]
    classes = [*_DATA, *_TIMES, torch.torch_version.TorchVersion, bytes]
    classes += [*map(type, dtypes), *(dtype.type for dtype in dtypes)]
    safe = {_name_of(cls): cls for cls in classes}
    for core in ("numpy.core.multiarray", "numpy._core.multiarray"):
        safe[f"{core}.scalar"] = np.float64().__reduce__()[0]
        safe[f"{core}._reconstruct"] = _blank_array
    for cls in (PosixPath, PurePosixPath, PureWindowsPath):
        safe |= {f"{module}.{cls.__name__}": cls for module in ("pathlib", "pathlib._local")}
    # A pickle must not call `ndarray`, which could treat the file's bytes as object pointers. But
    # torch only fills arrays of an allowed class, so allow it under a name that no pickle can use.
    return safe | {"numpy.ndarray": _blank_array, "\n": np.ndarray, "numpy.dtype": _dtype}


def _name_of(allowed: Any) -> str:
    if type(allowed) is tuple:
        return str(allowed[1])
    return f"{allowed.__module__}.{allowed.__qualname__}"


@contextmanager
def _allowing_data_types(torch: ModuleType) -> Iterator[None]:
    # torch's allowlist is global, and `safe_globals` would remove the program's entries on exit.
    with _allowlist_lock:
        taken = set(map(_name_of, torch.serialization.get_safe_globals()))
        added = [(item, name) for name, item in _data_globals(torch).items() if name not in taken]
        with torch.serialization.safe_globals(added):
            yield


def read(path: Path, *, zipped: bool) -> Imported:
    with path.open("rb") as file:
        # torch can only map a path, but it treats a path ending in .safetensors as that format.
        mapped = zipped and path.suffix != ".safetensors"
        if zipped:
            check_crcs(path, str(path))
        value = load(path if mapped else file, path, str(path))
        if not zipped and (end := file.tell()) < (size := os.fstat(file.fileno()).st_size):
            raise trailing_data_error(path, size - end)
        return Imported(value)


def load(source: Path | IO[bytes], path: Path, label: str) -> Any:
    torch = import_torch(path)
    try:
        with _allowing_data_types(torch):
            return torch.load(source, "cpu", weights_only=True, mmap=isinstance(source, Path))
    except pickle.UnpicklingError as error:
        raise _explain_unpickling_error(label, error) from None
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # torch's parsers raise many exception types for a damaged file
        cause = str(error).partition("\n")[0] or type(error).__name__
        if "TorchScript" in cause:
            raise UnsupportedValueError(
                f"{label} is a TorchScript program, and loading that could run code: "
                "save its state_dict() instead"
            ) from None
        raise FormatError(f"{label} is truncated, or not a file of torch.save: {cause}") from None


def _explain_unpickling_error(label: str, error: pickle.UnpicklingError) -> Exception:
    # Keep only the cause: torch's own message is a page of advice on disabling the check.
    cause = str(error.__context__ or error).partition("\n")[0]
    if refused := re.search(r"GLOBAL (\S+)", cause) or re.search(r"but got <class '(\S+)'", cause):
        return UnsupportedValueError(
            f"{label} holds a pickled {refused[1]}, and loading that could run code: if you trust "
            "the file, load it with torch.load(..., weights_only=False), and save its state_dict() "
            "or its tensors"
        )
    if operand := re.search(r"Unsupported operand (\d+)", cause):
        opcode = next((op for op in pickletools.opcodes if ord(op.code) == int(operand[1])), None)
        if opcode is not None and opcode.proto > 2:
            return FormatError(
                f"{label} is pickled with protocol {opcode.proto} or later, and torch reads only "
                "protocol 2 safely: save it again with torch.save's default pickle_protocol"
            )
    return FormatError(f"{label} is a pickle that torch cannot read safely: {cause}")
