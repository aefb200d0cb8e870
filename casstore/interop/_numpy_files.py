"""Reads `.npy` and `.npz`, and writes `.npz`, without pickle."""

import io
import math
import os
import tokenize
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple, cast

import numpy as np
from numpy.lib import format as npy

from casstore import TensorSpec
from casstore._core import Branch, FileSource, Node, Tensor, check_spec, rebuild, source_of
from casstore.errors import FormatError, UnsupportedValueError
from casstore.interop import _safetensors
from casstore.interop._shared import FlatValue, Imported, check_size, write_pieces
from casstore.interop._streams import DeferredSource, Read, SequentialSource
from casstore.interop._zips import reporting_zip_errors

MAGIC = npy.MAGIC_PREFIX
_MAX_HEADER_BYTES = 16 << 10
_BUILTIN_DTYPES = {np.dtype(code).name for code in np.typecodes["All"]}


class _Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Any
    size: int
    """The header's length in bytes."""
    spec: TensorSpec | None
    """None for text, times and structs, which are stored as objects."""


def _read_header(file: IO[bytes], size: int, label: str) -> _Header:
    # Parse a bounded copy, because NumPy allocates whatever header length the file claims.
    start = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    try:
        major, _ = npy.read_magic(start)
        if major == 3:  # version 3 has UTF-8 field names, and NumPy has no public parser for it
            shape, fortran_order, dtype = _parse_utf8_header(start)
        else:
            parse = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
            shape, fortran_order, dtype = parse(start)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise FormatError(f"the header of {label} is truncated or damaged: {error}") from None
    if dtype.hasobject:
        raise UnsupportedValueError(f"{label} holds pickled objects, which casstore never loads")
    if min(shape, default=0) < 0:
        raise FormatError(f"the header of {label} has a negative size")
    if dtype.subdtype is not None or not dtype.itemsize:
        raise UnsupportedValueError(f"cannot import {label}: the dtype {dtype} is not supported")
    shape, spec = tuple(map(int, shape)), None
    if dtype.kind not in "SUMmV":
        try:
            empty = source_of(np.empty(0, dtype))
        except UnsupportedValueError as error:
            raise UnsupportedValueError(f"cannot import {label}: {error}") from None
        assert empty is not None
        spec = TensorSpec(empty.spec.dtype, shape)
    as_bytes = spec or TensorSpec("uint8", (*shape, dtype.itemsize))
    check_size(label, size, start.tell() + as_bytes.nbytes)
    check_spec(as_bytes)
    return _Header(shape, dtype, "F" if fortran_order else "C", start.tell(), spec)


def _parse_utf8_header(start: IO[bytes]) -> Any:
    text = start.read(int.from_bytes(start.read(4), "little")).decode()
    escaped = text.encode("ascii", "backslashreplace")
    return npy.read_array_header_2_0(io.BytesIO(len(escaped).to_bytes(4, "little") + escaped))


def read_npy(path: Path) -> Imported:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        shape, dtype, order, offset, spec = _read_header(file, status.st_size, str(path))
        if 0 in shape:
            return Imported(np.empty(shape, dtype))
        if spec is None or order == "F" or dtype.byteorder == ">":
            return Imported(np.memmap(file, dtype, "r", offset, shape, order))
        return Imported(FileSource(spec, path, offset, status))


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, skip: int, label: str) -> Read:
    """Return a function that reads a member from offset `skip`. The last read checks the CRC."""

    def read(size: int) -> bytes:
        with reporting_zip_errors(label):
            data = file.read(size)
        check_size(label, len(data), size)
        return data

    with reporting_zip_errors(label):
        file = archive.open(member)
    read(skip)
    return read


def read_npz(archive: zipfile.ZipFile, path: Path) -> Imported:
    """Read the headers. The archive stays open for as long as the arrays' sources live."""
    arrays: dict[str, Any] = {}
    for member in archive.infolist():
        label, key = f"{member.filename!r} in {path}", member.filename[: -len(".npy")]
        if key in arrays:
            raise FormatError(f"{label} appears twice in the archive")
        with archive.open(member) as file:
            header = _read_header(file, member.file_size, label)
        open_member = partial(_open_member, archive, member, header.size, label)
        if header.spec is None:
            arrays[key] = _read_whole(open_member, header)
        elif header.order == "F":
            load = partial(_read_whole, open_member, header)
            arrays[key] = DeferredSource("numpy", header.spec, path, load)
        else:
            arrays[key] = SequentialSource(header.spec, path, open_member, header.dtype)
    return Imported(arrays)


def _read_whole(open_member: Callable[[], Read], header: _Header) -> Any:
    read = open_member()
    data = read(math.prod(header.shape) * header.dtype.itemsize)
    return np.ndarray(header.shape, header.dtype, data, order=header.order)


def write_npz(file: BinaryIO, value: FlatValue) -> None:
    arrays = {key: _npy_header(key, node) for key, node in value.arrays("arr_0").items()}
    numbers = {key: _as_array(key, plain) for key, plain in value.plain().items()}
    with zipfile.ZipFile(file, "w") as archive:
        for key, (header, tensor) in arrays.items():
            with _new_member(archive, key) as member:
                write_pieces(value.snapshot, [header, tensor], member)
        for key, array in numbers.items():
            with _new_member(archive, key) as member:
                npy.write_array(member, array, allow_pickle=False)


def _npy_header(key: str, node: Tensor | Branch) -> tuple[bytes, Tensor]:
    """Return an array's `.npy` header, and the stored tensor that holds its elements."""
    assert node.spec is not None
    dtype: Any = None
    tensor: Node = node
    if isinstance(node, Branch) and str(node.extra).startswith("numpy."):
        if isinstance(tensor := node.children.get("data"), Tensor):
            dtype = rebuild(Branch("object", {"value": node.children["dtype"]}, "numpy.dtype"))
    elif isinstance(node, Tensor) and node.spec.dtype in _BUILTIN_DTYPES:
        dtype = np.dtype(node.spec.dtype)
    with suppress(ValueError):  # fields that overlap, or whose names are not Latin-1
        if dtype is not None and npy.descr_to_dtype(descr := npy.dtype_to_descr(dtype)) == dtype:
            description = {"descr": descr, "fortran_order": False, "shape": node.spec.shape}
            npy.write_array_header_1_0(header := io.BytesIO(), description)
            return header.getvalue(), cast(Tensor, tensor)
    if isinstance(node, Branch):
        raise UnsupportedValueError(
            f"cannot export {key!r}: .npz has no {node.extra!s} of {node.spec}"
        )
    advice = ", so try .safetensors" if _safetensors.has_dtype(node.spec.dtype) else ""
    raise UnsupportedValueError(f"cannot export {key!r}: .npz has no {node.spec.dtype}{advice}")


def _new_member(archive: zipfile.ZipFile, key: str) -> IO[bytes]:
    if "\0" in key:
        raise UnsupportedValueError(f".npz cannot hold the name {key!r}")
    return archive.open(f"{key}.npy", "w", force_zip64=True)


def _as_array(key: str, value: Any) -> Any:
    is_number = isinstance(value, int | float | complex | np.number | np.bool_ | np.datetime64)
    if not is_number or (array := np.asarray(value)).dtype.hasobject:
        is_text = isinstance(value, str | None)
        raise UnsupportedValueError(
            f".npz holds only arrays and numbers, and {key!r} is a {type(value).__name__}: "
            f"export one key of the value{', or export to .safetensors' if is_text else ''}"
        )
    return array
