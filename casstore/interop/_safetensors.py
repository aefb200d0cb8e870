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

from casstore._core import (
    DTYPES,
    ITEM_BYTES,
    METADATA,
    PACKED_FLOAT4,
    FileSource,
    TensorSpec,
    parse_header,
)
from casstore.errors import FormatError, LimitError, UnsupportedValueError
from casstore.interop._shared import FlatValue, Imported, check_size, require_dense, write_pieces

_MAX_HEADER_BYTES = 100_000_000
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def has_signature(start: bytes) -> bool:
    return start[8:].lstrip().startswith(b"{") and not any(start[5:8])


class Parsed(NamedTuple):
    tensors: dict[str, FileSource]
    meta: Any
    header: FileSource
    """The bytes before the tensor data, including the length field."""


def read(path: Path) -> Imported:
    return Imported(*parse(path)[:2])


def parse(path: Path) -> Parsed:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise FormatError(f"{path} claims a header of {header_bytes:,} bytes: it is damaged")
        if (data_start := 8 + header_bytes) > status.st_size:
            raise FormatError(f"{path} is truncated inside its header")
        layout, meta = parse_header(file.read(header_bytes), str(path))
    check_size(path, status.st_size, data_start + sum(spec.nbytes for _, spec in layout.values()))
    tensors = {
        key: FileSource(spec, path, data_start + offset, status)
        for key, (offset, spec) in layout.items()
    }
    for tensor in tensors.values():
        if tensor.spec.dtype == PACKED_FLOAT4:
            tensor.kind = "torch"  # NumPy has no such dtype
    return Parsed(tensors, meta, FileSource(data_start, path, 0, status))


def write(file: BinaryIO, flat: FlatValue) -> None:
    arrays = {key: require_dense(key, node) for key, node in flat.arrays("tensor").items()}
    metadata = _metadata(flat)
    # Float4 is loaded with torch only because NumPy lacks it.
    if any(each.kind == "torch" and each.spec.dtype != PACKED_FLOAT4 for each in arrays.values()):
        metadata = _marked_for_torch(metadata or {})
    order = write_header(file, {key: tensor.spec for key, tensor in arrays.items()}, metadata)
    write_pieces(flat.snapshot, (arrays[key] for key in order), file)


def _marked_for_torch(metadata: dict[str, str]) -> dict[str, str]:
    """Add `format: pt`, without which transformers 4 refuses a file."""
    if (own := metadata.get("format", "pt")) != "pt":
        metadata = {"meta.format": own} | metadata
    return metadata | {"format": "pt"}


def has_dtype(dtype: str) -> bool:
    return dtype in _CODES


def write_header(
    file: BinaryIO, specs: dict[str, TensorSpec], metadata: dict[str, str] | None
) -> list[str]:
    """Write the header, and return the keys in the order in which their content must follow."""
    header: dict[str, Any] = {} if metadata is None else {METADATA: metadata}
    # Wide elements go first, so that every tensor is aligned.
    order = sorted(specs, key=lambda key: -ITEM_BYTES[specs[key].dtype])
    offsets, end = {}, 0
    for key in order:
        start, end = end, end + specs[key].nbytes
        offsets[key] = [start, end]
    for key, spec in specs.items():
        if key == METADATA:
            raise UnsupportedValueError(f"safetensors reserves the name {METADATA!r}")
        if (code := _CODES.get(spec.dtype)) is None:
            raise UnsupportedValueError(f"cannot export {key!r}: safetensors has no {spec.dtype}")
        shape = spec.shape
        if spec.dtype == PACKED_FLOAT4:
            shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
        header[key] = {"dtype": code, "shape": shape, "data_offsets": offsets[key]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise LimitError(f"a safetensors header holds at most {_MAX_HEADER_BYTES:,} bytes")
    file.write(len(text).to_bytes(8, "little") + text)
    return order


def _metadata(flat: FlatValue) -> dict[str, str] | None:
    """Merge `meta` and the plain data into header metadata. Non-text values become JSON."""
    meta, plain = flat.meta, flat.plain()
    if meta is None and not plain:
        return None
    items: Iterable[tuple[Any, Any]] = ()
    if meta is not None:
        items = meta.items() if isinstance(meta, dict) else [("meta", meta)]
    metadata: dict[str, str] = {}
    for key, value in (*items, *plain.items()):
        try:
            value = _as_json(value) if _exports_as_text(value) else value
            text = value if isinstance(value, str) else json.dumps(value, default=_as_json)
        except (TypeError, ValueError) as error:
            raise UnsupportedValueError(f"safetensors cannot hold {key!r}: {error}") from None
        if metadata.setdefault(str(key), text) != text:
            raise UnsupportedValueError(
                f"{key!r} has different contents in the value and in its meta"
            )
    return metadata


def _exports_as_text(value: Any) -> bool:
    is_of_torch = type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device")
    return is_of_torch or isinstance(value, PurePath | date | time | Decimal | UUID | np.dtype)


def _as_json(value: Any) -> Any:
    if _exports_as_text(value):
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
        raise TypeError(f"{type(value).__name__} cannot be converted to text or JSON")
    return value.item()
