"""MLFS files: `NAME` holds a tensor's raw bytes, and `NAME.meta` its dtype, rank and shape."""

import codecs
import os
from itertools import product
from pathlib import Path
from typing import Any

from casstore import TensorSpec
from casstore._core import ITEM_BYTES, Extent, FileSource, check_spec
from casstore.errors import FormatError, LimitError
from casstore.interop._shared import Imported, check_size

SUFFIX = ".meta"
_SPELLINGS = ["." + "".join(letters) for letters in product("mM", "eE", "tT", "aA")]
_LIST_MARK = "dir"
_MAX_META_BYTES = 64 << 10
SHORT_DTYPES = {
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
}


def is_meta(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIX)


def meta_of(path: Path) -> Path:
    """The file that describes a tensor, with its suffix in any case, whether or not it exists."""
    spellings = (Path(f"{path}{suffix}") for suffix in _SPELLINGS)
    return next(filter(os.path.exists, spellings), Path(f"{path}{SUFFIX}"))


def read(path: Path) -> Imported:
    """Read a tensor, given either of its files, or a folder of tensors."""
    if path.is_dir():
        hidden: list[Path] = []
        value = _read_folder(path, 0, hidden)
        return Imported(value, skipped=[str(each.relative_to(path)) for each in hidden])
    if is_meta(path):
        return Imported(_read_tensor(_described_by(path), path))
    return Imported(_read_tensor(path, meta_of(path)))


def _described_by(meta: Path) -> Path:
    return meta.with_name(meta.name[: -len(SUFFIX)])


def _read_meta(meta: Path) -> tuple[str, list[int]]:
    with meta.open("rb") as file:
        data = file.read(_MAX_META_BYTES)
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    words = data.decode("utf-16" if wide else "utf-8-sig", "replace").split()
    if len(words) < 2:
        raise FormatError(f"{meta} is truncated: expected a dtype, a rank, and one size a line")
    for word in words[1:]:
        if not (word.isascii() and word.isdigit() and len(word) < 20):
            raise FormatError(f"{meta} has {word[:40]!r} where a size should be")
    return words[0].lower(), [int(word) for word in words[1:]]


def _read_tensor(path: Path, meta: Path) -> FileSource:
    code, (rank, *shape) = _read_meta(meta)
    if (dtype := SHORT_DTYPES.get(code, code)) not in ITEM_BYTES:
        raise FormatError(f"{meta} has the unknown dtype {code[:40]!r}")
    if rank != len(shape):
        raise FormatError(f"{meta} gives rank {rank}, but {len(shape)} sizes")
    if not path.is_file():
        raise FormatError(f"{meta} describes {path}, which is missing")
    spec, status = TensorSpec(dtype, tuple(shape)), path.stat()
    check_spec(spec)
    check_size(f"{path}, a {spec},", status.st_size, spec.nbytes)
    return FileSource(spec, path, 0, status)


def _read_folder(folder: Path, depth: int, hidden: list[Path]) -> Any:
    if depth >= Extent.DEPTH:
        raise LimitError(f"{folder} is nested more than {Extent.DEPTH} deep, or contains itself")
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    hidden += sorted(folder.glob(".*"))
    marks = [meta_of(folder.absolute()), meta_of(folder / _LIST_MARK)]
    mark = next((at for at in marks if at.is_file() and _read_meta(at)[0] == "list"), None)
    children: dict[str, Any] = {}
    for path in paths:
        if path.is_dir():
            children[path.name] = _read_folder(path, depth + 1, hidden)
        elif not is_meta(path):
            if not meta_of(path).exists():
                children[path.name] = _read_plain_file(path)
        elif path != mark and not (described := _described_by(path)).is_dir():
            children[described.name] = _read_tensor(described, path)
    if mark is None:
        return children
    count = _read_meta(mark)[1][0]
    items = {name.partition(".")[0]: child for name, child in children.items()}
    if len(children) != count or any(str(index) not in items for index in range(count)):
        raise FormatError(f"{mark} marks a list of {count}, but {folder} has other entries")
    return [items[str(index)] for index in range(count)]


def _read_plain_file(path: Path) -> FileSource:
    """Read a file that has no `.meta` as `bytes`."""
    if not path.is_file():
        raise FormatError(f"{path} is not a regular file")
    status = path.stat()
    return FileSource(status.st_size, path, 0, status)
