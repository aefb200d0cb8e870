"""MLFS files: `NAME` holds a tensor's raw bytes, and `NAME.meta` its dtype, rank and shape."""

import os
from itertools import product
from pathlib import Path
from typing import Any

from casstore import TensorSpec
from casstore._core import ITEM_BYTES, FileSource, SizeGuard, check_spec
from casstore.errors import FormatError, LimitError
from casstore.interop._shared import Imported, check_size

SUFFIX = ".meta"
_SUFFIX_CASES = ["." + "".join(letters) for letters in product("mM", "eE", "tT", "aA")]
_LIST_META_STEM = "dir"
_MAX_META_BYTES = 64 << 10
SHORT_DTYPES = {
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
}


def is_meta(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIX)


def meta_path(path: Path) -> Path:
    """Return the path of a tensor's `.meta` file. An existing suffix may be in any letter case."""
    spellings = (Path(f"{path}{suffix}") for suffix in _SUFFIX_CASES)
    return next(filter(os.path.exists, spellings), Path(f"{path}{SUFFIX}"))


def read(path: Path) -> Imported:
    """Read a tensor, given either of its files, or a folder of tensors."""
    if path.is_dir():
        hidden: list[Path] = []
        value = _read_folder(path, 0, hidden)
        return Imported(value, skipped=[str(file.relative_to(path)) for file in hidden])
    if is_meta(path):
        return Imported(_read_tensor(_data_path(path), path))
    return Imported(_read_tensor(path, meta_path(path)))


def _data_path(meta: Path) -> Path:
    return meta.with_name(meta.name[: -len(SUFFIX)])


def _read_meta(meta: Path) -> tuple[str, list[int]]:
    with meta.open("rb") as file:
        words = file.read(_MAX_META_BYTES).decode("utf-8-sig", "replace").split()
    if len(words) < 2:
        raise FormatError(f"{meta} is truncated: expected a dtype, a rank and the sizes")
    for word in words[1:]:
        if not (word.isascii() and word.isdigit() and len(word) < 20):
            raise FormatError(
                f"{meta} has {word[:40]!r} where a size should be: expected UTF-8 digits"
            )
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
    """Read a folder as a dict or a list, and append the hidden files it skips to `hidden`."""
    if depth >= SizeGuard.DEPTH:
        raise LimitError(f"{folder} is nested more than {SizeGuard.DEPTH} deep, or contains itself")
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    hidden += sorted(folder.glob(".*"))
    candidates = [meta_path(folder.absolute()), meta_path(folder / _LIST_META_STEM)]
    list_meta = next(
        (meta for meta in candidates if meta.is_file() and _read_meta(meta)[0] == "list"), None
    )
    children: dict[str, Any] = {}
    for path in paths:
        if path.is_dir():
            children[path.name] = _read_folder(path, depth + 1, hidden)
        elif not is_meta(path):
            if not meta_path(path).exists():
                children[path.name] = _read_plain_file(path)
        elif path != list_meta and not (data_path := _data_path(path)).is_dir():
            children[data_path.name] = _read_tensor(data_path, path)
    if list_meta is None:
        return children
    count = _read_meta(list_meta)[1][0]
    items = {name.partition(".")[0]: child for name, child in children.items()}
    if len(children) != count or any(str(index) not in items for index in range(count)):
        raise FormatError(
            f"{list_meta} describes a list of {count} items, but {folder} has other entries"
        )
    return [items[str(index)] for index in range(count)]


def _read_plain_file(path: Path) -> FileSource:
    """Read a file that has no `.meta` as `bytes`."""
    if not path.is_file():
        raise FormatError(f"{path} is not a regular file")
    status = path.stat()
    return FileSource(status.st_size, path, 0, status)
