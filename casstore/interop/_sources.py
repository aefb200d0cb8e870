"""Tensors that lie in someone else's file."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from casstore._arrays.base import Source
from casstore._format.dtypes import TensorSpec
from casstore._runtime.memory import Memory
from casstore._storage.files import File
from casstore.errors import ConflictError, FormatError


class Imported(NamedTuple):
    value: Any
    meta: Any = None


def identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class FileSource(Source):
    """Holds no descriptor, so any number can exist. `status` is from when the header was read."""

    def __init__(self, spec: TensorSpec, path: Path, offset: int, status: os.stat_result) -> None:
        super().__init__("numpy", spec)
        self._path = str(path)
        self._offset = offset
        self._identity = identity(status)

    def read_into(self, out: Memory, start: int) -> None:
        with File(self._path, self._path) as file:
            try:
                file.read_into(out, self._offset + start)
            finally:
                if identity(os.fstat(file.fd)) != self._identity:
                    raise ConflictError(f"{self._path} changed while it was being imported")


def check_size(what: object, found: int, expected: int) -> None:
    if found < expected:
        raise FormatError(f"{what} is truncated: it has {found:,} of {expected:,} bytes")
    if found > expected:
        raise FormatError(f"{what} has {found:,} bytes, but its description covers {expected:,}")


def parse_json(text: bytes, what: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError("a key is repeated")
        return found

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{what} is not valid JSON: {error}") from None
