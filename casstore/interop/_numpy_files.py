"""Reads `.npy` and `.npz`, and writes `.npz`, without pickle."""

import errno
import io
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple, cast

import numpy as np
from numpy.lib import format as npy

from casstore import TensorSpec
from casstore._core import Branch, FileSource, Node, Tensor, check_spec, rebuild, source_of
from casstore.errors import CasStoreError, FormatError, UnsupportedValueError
from casstore.interop._shared import FlatValue, Imported, check_size
from casstore.interop._streams import DeferredSource, SequentialSource

MAGIC = npy.MAGIC_PREFIX
_MAX_HEADER_BYTES = 16 << 10
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)
_NUMPYS_OWN = {np.dtype(code).name for code in np.typecodes["All"]}


class _Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Any
    size: int
    spec: TensorSpec | None
    """None for text, times and structs, which are stored as objects."""


def _read_header(file: IO[bytes], size: int, what: str) -> _Header:
    start = io.BytesIO(file.read(_MAX_HEADER_BYTES))  # NumPy would allocate any length it is told
    try:
        major, _ = npy.read_magic(start)
        if major == 3:  # has the names of fields in UTF-8, and no public reader
            shape, fortran_order, dtype = _parse_utf8_header(start)
        else:
            parse = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
            shape, fortran_order, dtype = parse(start)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise FormatError(f"the header of {what} is truncated or damaged: {error}") from None
    if dtype.hasobject:
        raise UnsupportedValueError(f"{what} holds pickled objects, which casstore never loads")
    if min(shape, default=0) < 0:
        raise FormatError(f"the header of {what} has a negative size")
    if dtype.subdtype is not None or not dtype.itemsize:
        raise UnsupportedValueError(f"cannot import {what}: the dtype {dtype} is not supported")
    shape, spec = tuple(map(int, shape)), None
    if dtype.kind not in "SUMmV":
        try:
            empty: Any = source_of(np.empty(0, dtype))
        except UnsupportedValueError as error:
            raise UnsupportedValueError(f"cannot import {what}: {error}") from None
        spec = TensorSpec(empty.spec.dtype, shape)
    as_bytes = spec or TensorSpec("uint8", (*shape, dtype.itemsize))
    check_size(what, size, start.tell() + as_bytes.nbytes)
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


class _Member:
    """The elements in a member of an archive. Its CRC is checked as the last of them is read."""

    def __init__(
        self, archive: zipfile.ZipFile, member: zipfile.ZipInfo, skip: int, what: str
    ) -> None:
        self._what = what
        with naming_damage(what):
            self._file = archive.open(member)
        self.read(skip)

    def read(self, size: int) -> bytes:
        with naming_damage(self._what):
            data = self._file.read(size)
        check_size(self._what, len(data), size)
        return data


@contextmanager
def naming_damage(what: object) -> Iterator[None]:
    try:
        yield
    except CasStoreError:
        raise
    except (*_ZIP_ERRORS, ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise FormatError(f"{what} is a truncated or damaged zip archive: {error}") from None


def read_npz(archive: zipfile.ZipFile, path: Path) -> Imported:
    """Read the headers. The archive stays open for as long as the arrays' sources live."""
    arrays: dict[str, Any] = {}
    for member in archive.infolist():
        what, key = f"{member.filename!r} in {path}", member.filename[: -len(".npy")]
        if key in arrays:
            raise FormatError(f"{what} is there twice")
        with archive.open(member) as file:
            header = _read_header(file, member.file_size, what)
        stream: Any = partial(_Member, archive, member, header.size, what)
        if header.spec is None:
            arrays[key] = _read_whole(stream, header)
        elif header.order == "F":
            load = partial(_read_whole, stream, header)
            arrays[key] = DeferredSource("numpy", header.spec, path, load)
        else:
            arrays[key] = SequentialSource(header.spec, path, stream, header.dtype)
    return Imported(arrays)


def _read_whole(stream: Callable[[], _Member], header: _Header) -> Any:
    data = stream().read(math.prod(header.shape) * header.dtype.itemsize)
    return np.ndarray(header.shape, header.dtype, data, order=header.order)


def write_npz(file: BinaryIO, value: FlatValue) -> None:
    arrays = {key: _described(key, node) for key, node in value.arrays("arr_0").items()}
    numbers = {key: _as_array(key, plain) for key, plain in value.plain().items()}
    with zipfile.ZipFile(file, "w") as archive:
        for key, (header, tensor) in arrays.items():
            with _new_member(archive, key) as member:
                member.write(header)
                value.write_content(tensor, member)
        for key, array in numbers.items():
            with _new_member(archive, key) as member:
                npy.write_array(member, array, allow_pickle=False)


def _described(key: str, node: Tensor | Branch) -> tuple[bytes, Tensor]:
    """An array's header, and the tensor that has its elements."""
    assert node.spec is not None
    dtype: Any = None
    tensor: Node = node
    if isinstance(node, Branch) and str(node.extra).startswith("numpy."):
        if isinstance(tensor := node.children.get("data"), Tensor):
            dtype = rebuild(Branch("object", {"value": node.children["dtype"]}, "numpy.dtype"))
    elif isinstance(node, Tensor) and node.spec.dtype in _NUMPYS_OWN:
        dtype = np.dtype(node.spec.dtype)
    with suppress(ValueError):  # fields that overlap, or whose names are not Latin-1
        if dtype is not None and npy.descr_to_dtype(descr := npy.dtype_to_descr(dtype)) == dtype:
            description = {"descr": descr, "fortran_order": False, "shape": node.spec.shape}
            npy.write_array_header_1_0(header := io.BytesIO(), description)
            return header.getvalue(), cast(Tensor, tensor)
    if isinstance(node, Branch):
        raise UnsupportedValueError(f".npz has no {node.extra!s} of {node.spec}, which {key!r} is")
    raise UnsupportedValueError(
        f".npz has no {node.spec.dtype}, which {key!r} is: export to .safetensors"
    )


def _new_member(archive: zipfile.ZipFile, key: str) -> IO[bytes]:
    if "\0" in key:
        raise UnsupportedValueError(f".npz cannot hold the name {key!r}")
    return archive.open(f"{key}.npy", "w", force_zip64=True)


def _as_array(key: str, value: Any) -> Any:
    is_number = isinstance(value, int | float | complex | np.number | np.bool_ | np.datetime64)
    if not is_number or (array := np.asarray(value)).dtype.hasobject:
        raise UnsupportedValueError(
            f".npz holds only arrays and numbers, and {key!r} is a {type(value).__name__}: "
            "export one key of the value, or export to .safetensors"
        )
    return array
