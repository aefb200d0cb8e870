"""The safetensors format: the size of a JSON header, that header, and the tensors' bytes."""

import json
import os
from argparse import Namespace
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict, is_dataclass
from datetime import date, time
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePath
from typing import Any, BinaryIO, NamedTuple
from uuid import UUID

import numpy as np

from casstore import TensorSpec
from casstore._core import ITEM_BYTES, FileSource, Node, Tensor, check_spec
from casstore.errors import FormatError, LimitError, MismatchError, UnsupportedValueError
from casstore.interop._shared import FlatValue, Imported, check_size, parse_json

_METADATA = "__metadata__"
_MAX_HEADER_BYTES = 100_000_000
_PAIRS = "float4_e2m1fn_x2"  # the header counts the numbers, and torch their pairs
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": _PAIRS,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def looks_like(start: bytes) -> bool:
    return start[8:].lstrip().startswith(b"{") and not any(start[5:8])


class Parsed(NamedTuple):
    tensors: dict[str, FileSource]
    meta: Any
    header: FileSource
    """All that comes before the tensors."""


def read(path: Path) -> Imported:
    return Imported(*parse(path)[:2])


def parse(path: Path) -> Parsed:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise FormatError(f"{path} claims a header of {header_bytes:,} bytes: it is damaged")
        if (data_at := 8 + header_bytes) > status.st_size:
            raise FormatError(f"{path} is truncated inside its header")
        places, meta = _parse_header(file.read(header_bytes), str(path))
    check_size(path, status.st_size, data_at + sum(spec.nbytes for _, spec in places.values()))
    tensors = {k: FileSource(spec, path, data_at + at, status) for k, (at, spec) in places.items()}
    for tensor in tensors.values():
        if tensor.spec.dtype == _PAIRS:
            tensor.kind = "torch"  # NumPy has no such dtype
    return Parsed(tensors, meta, FileSource(data_at, path, 0, status))


def _parse_header(text: bytes, what: str) -> tuple[dict[str, tuple[int, TensorSpec]], Any]:
    """Where each tensor starts, with its spec; and the metadata."""
    if not isinstance(header := parse_json(text, f"the header of {what}"), dict):
        raise FormatError(f"the header of {what} is not a JSON object")
    meta = header.pop(_METADATA, None)
    places = {key: _parse_entry(what, key, entry) for key, entry in header.items()}
    end = 0
    for start, size, key in sorted((at, spec.nbytes, key) for key, (at, spec) in places.items()):
        if start != end:
            raise FormatError(f"in {what}, {key!r} overlaps another tensor or follows a gap")
        end += size
    return places, meta


def _parse_entry(what: str, key: str, entry: Any) -> tuple[int, TensorSpec]:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), int(stop)]}:
            if code not in _DTYPES:
                raise FormatError(f"in {what}, {key!r} has the unsupported dtype {code!r}")
            if all(type(n) is int and n >= 0 for n in shape):
                if _DTYPES[code] == _PAIRS:
                    if not shape or shape[-1] % 2:
                        raise FormatError(f"in {what}, the rows of {key!r} end within a byte")
                    shape = [*shape[:-1], shape[-1] // 2]
                try:
                    check_spec(spec := TensorSpec(_DTYPES[code], tuple(shape)))
                except LimitError as error:
                    raise LimitError(f"cannot import {key!r} of {what}: {error}") from None
                if stop - start == spec.nbytes:
                    return start, spec
    raise FormatError(f"in {what}, the dtype, shape and offsets of {key!r} do not fit together")


def in_order(header: bytes, stored: dict[Any, Node], what: str) -> list[Tensor]:
    """The tensors that follow a header, which must describe just them."""
    places, _ = _parse_header(header[8:], what)
    tensors = {key: node for key, node in stored.items() if isinstance(node, Tensor)}
    for key in places.keys() | stored.keys():
        if key not in places or key not in tensors or tensors[key].spec != places[key][1]:
            raise MismatchError(f"{what} no longer fits its header: {key!r} has changed")
    return [tensors[key] for key in sorted(places, key=lambda key: places[key][0])]


def write(file: BinaryIO, flat: FlatValue) -> None:
    arrays = {}
    for key, node in flat.arrays("tensor").items():
        if not isinstance(node, Tensor):
            raise UnsupportedValueError(
                f"safetensors has no {node.extra!s} of {node.spec}, which {key!r} is"
            )
        arrays[key] = node
    header: dict[str, Any] = {}
    if (metadata := _metadata(flat)) is not None:
        header[_METADATA] = metadata
    # Wide elements go first, so that every tensor is aligned.
    order = sorted(arrays, key=lambda key: -ITEM_BYTES[arrays[key].spec.dtype])
    offsets, end = {}, 0
    for key in order:
        offsets[key] = [end, end := end + arrays[key].spec.nbytes]
    for key, tensor in arrays.items():
        if key == _METADATA:
            raise UnsupportedValueError(f"safetensors reserves the name {_METADATA!r}")
        if (code := _CODES.get(tensor.spec.dtype)) is None:
            raise UnsupportedValueError(f"safetensors has no {tensor.spec.dtype}, which {key!r} is")
        shape = tensor.spec.shape
        if tensor.spec.dtype == _PAIRS:
            shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
        header[key] = {"dtype": code, "shape": shape, "data_offsets": offsets[key]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise LimitError(f"a safetensors header holds at most {_MAX_HEADER_BYTES:,} bytes")
    file.write(len(text).to_bytes(8, "little") + text)
    for key in order:
        flat.write_content(arrays[key], file)


def _metadata(flat: FlatValue) -> dict[str, str] | None:
    """The value's `meta` and its plain data. The header takes only text, so the rest is JSON."""
    meta, plain = flat.meta, flat.plain()
    if meta is None and not plain:
        return None
    items: Iterable[tuple[Any, Any]] = ()
    if meta is not None:
        items = meta.items() if isinstance(meta, dict) else [("meta", meta)]
    metadata: dict[str, str] = {}
    for key, value in (*items, *plain.items()):
        try:
            value = _as_json(value) if _is_text(value) else value
            text = value if isinstance(value, str) else json.dumps(value, default=_as_json)
        except (TypeError, ValueError) as error:
            raise UnsupportedValueError(f"safetensors cannot hold {key!r}: {error}") from None
        if metadata.setdefault(str(key), text) != text:
            raise UnsupportedValueError(f"{key!r} is in both the value and its meta, and differs")
    return metadata


def _is_text(value: Any) -> bool:
    is_of_torch = type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device")
    return is_of_torch or isinstance(value, PurePath | date | time | Decimal | UUID | np.dtype)


def _as_json(value: Any) -> Any:
    if _is_text(value):
        return value.isoformat() if isinstance(value, date | time) else str(value)
    if isinstance(value, set | frozenset | deque):
        return list(value)
    if isinstance(value, Enum):
        return value.value
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, Namespace):
        return vars(value)
    if getattr(value, "shape", None) != ():
        raise TypeError(f"its metadata is text, and this is {type(value).__name__}")
    return value.item()
