"""Detects the format of a file or folder, and imports its tensors."""

import os
import re
import stat
import warnings
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from casstore import Info, Store
from casstore._core import Source, parse_json, showing_progress, source_of
from casstore.errors import FormatError
from casstore.interop import (
    _dcp_folders,
    _foreign,
    _indexes,
    _mlfs,
    _numpy_files,
    _safetensors,
    _torch_files,
    _weights,
    _zips,
)
from casstore.interop._shared import Imported, require_sync_store
from casstore.store import Progress

_KNOWN_SUFFIXES = (".safetensors", ".npy", ".npz", ".pt", ".pth", ".json")
_PART_OF_MODEL = re.compile(r"model|weights|consolidated|layer|part|shard|rank|\d[-_]of[-_]\d")
_SAVE_LABEL = re.compile(r"(\w+_)?(steps?|epoch|iteration|version|revision|run_id)")
_MAX_INDEX_BYTES = 256 << 20


def import_file(
    store: Store,
    name: str,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = True,
    base: str | None = None,
    progress: Progress = False,
) -> Info:
    """Save the tensors of a file, or the weights in a folder, under `name`.

    The supported formats are safetensors, sharded indexes, `.npy`, `.npz`, `torch.save` files,
    torch's distributed checkpoints, and MLFS tensors and folders. The metadata in a safetensors
    header becomes `meta`. Other files in a folder are skipped with a warning: use `import_folder`
    to keep them. `progress` is as for `Store.check`.
    """
    require_sync_store(store)
    source = read_path(Path(path))
    if source.skipped:
        warnings.warn(
            f"only the weights in {path} are imported, and not {source.list_skipped()}: "
            "import_folder keeps every file",
            RuntimeWarning,
            stacklevel=2,
        )
    with showing_progress(progress):
        return store.save(name, source.value, meta=source.meta, overwrite=overwrite, base=base)


def read_path(path: Path) -> Imported:
    """Return the value that `import_file` would save. Most tensor data is read only on saving."""
    mode, suffix = path.stat().st_mode, path.suffix.lower()
    if stat.S_ISDIR(mode):
        return _read_model_folder(path)
    if not stat.S_ISREG(mode):
        raise FormatError(f"{path} is not a regular file: copy its content to a file first")
    if suffix == _mlfs.SUFFIX or (
        suffix not in _KNOWN_SUFFIXES and _mlfs.meta_path(path).is_file()
    ):
        if suffix == _mlfs.SUFFIX:
            _foreign.refuse_checkpoint_file(path)
        return _mlfs.read(path)
    if suffix == ".distcp":
        raise _partial_checkpoint_error(path)
    if path.name.lower() == _weights.DCP_METADATA:
        return _dcp_folders.read(path)
    if suffix == ".json":
        return read_index(path)
    source = _read_tensor_file(path)
    _refuse_part_of_model(path)
    return source


def _partial_checkpoint_error(path: Path) -> FormatError:
    folder = path.absolute().parent
    advice = f"import its folder, {folder}"
    if not (folder / _weights.DCP_METADATA).is_file():
        advice = f"copy the checkpoint's {_weights.DCP_METADATA} beside it, and {advice}"
    return FormatError(f"{path} is only a part of a distributed checkpoint: {advice}")


def _refuse_part_of_model(path: Path) -> None:
    """Raise if a file is one shard of a model, as its name or an index beside it shows."""
    names = list(_weights.STANDARD_NAMES)
    # Listing the folder for any file would make it quadratic to import a folder of samples.
    if _PART_OF_MODEL.search(path.name.lower()):
        with suppress(PermissionError):
            names = sorted(os.listdir(path.parent))
    for index in (path.parent / name for name in names if _indexes.is_index(name)):
        try:
            shards = set(map(Path, _indexes.weight_map(_parse_index(index), str(index)).values()))
        except (FormatError, OSError):
            continue
        if Path(path.name) in shards and len(shards) > 1:
            raise FormatError(f"{path} is only one of {len(shards)} shards: import {index}")
    if (count := _indexes.shard_count(path.name)) > 1:
        raise FormatError(
            f"{path} is only one of {count} shards: import the model's *.index.json, "
            "from a folder that has them all"
        )
    _weights.refuse_rank_file(str(path.absolute().parent), path.name, names)


def _read_tensor_file(path: Path) -> Imported:
    """Detect the format from the content, since suffixes like `.bin` and `.ckpt` are ambiguous."""
    with path.open("rb") as file:
        start = file.read(_foreign.START_BYTES)
    if _safetensors.has_signature(start):
        return _safetensors.read(path)
    if start.startswith(_numpy_files.MAGIC):
        return _numpy_files.read_npy(path)
    if start.startswith(_zips.MAGIC):
        return _read_zip(path)
    _foreign.refuse_by_content(path, start)
    _foreign.refuse_by_name(path)
    if len(start) < 10:
        raise FormatError(f"{path} is truncated to {len(start)} bytes")
    if start.startswith(b"\x80") and path.suffix.lower() != ".safetensors":
        return _torch_files.read(path, zipped=False)
    raise FormatError(
        f"{path} is not a safetensors, .npy, .npz or torch file, and has no MLFS .meta beside it"
    )


def _read_zip(path: Path) -> Imported:
    with _zips.reporting_zip_errors(path), ExitStack() as closing:
        archive = closing.enter_context(zipfile.ZipFile(path))
        names = archive.namelist()
        is_torch = any(name.endswith("/data.pkl") for name in names)
        if _zips.follows_other_data(archive):
            if is_torch and (path.parent / _weights.DCP_METADATA).is_file():
                raise _partial_checkpoint_error(path)
            raise FormatError(
                f"{path} has several archives end to end, or other data before its archive, so "
                "it is only a part of what was saved that can be read"
            )
        _zips.refuse_trailing_data(archive, path)
        if all(name.lower().endswith(".npy") for name in names):
            source = _numpy_files.read_npz(archive, path)
            closing.pop_all()
            return source
    if is_torch:
        return _torch_files.read(path, zipped=True)
    if "model.weights.h5" in names:
        raise _foreign.unsupported_error(path, "a Keras model")
    raise FormatError(f"{path} is a zip archive, but neither an .npz nor a torch file")


def _read_model_folder(folder: Path) -> Imported:
    paths = list(folder.rglob("*"))
    foreign = _foreign.format_of(path.name for path in paths)
    # TensorFlow has .meta files too, but those do not describe a file of the same name.
    has_mlfs = any(
        _mlfs.is_meta(path) and (not foreign or path.with_suffix("").exists()) for path in paths
    )
    if any(path.suffix == ".safetensors" for path in paths):
        foreign = None  # such as a pipeline, whose models come in several formats
    if (weights := _weights.find_weights(folder, has_mlfs=has_mlfs)) is None:
        if has_mlfs:
            return _mlfs.read(folder)
        if foreign is not None:
            raise _foreign.unsupported_error(folder, foreign)
        raise FormatError(
            f"{folder} has no safetensors or torch file, sharded index or MLFS .meta file: "
            "import_folder, or the command's --folder, keeps any files as they are"
        )
    source = read_path(weights)
    return source._replace(skipped=_unread(folder, folder, {weights, *map(Path, source.files)}))


def _unread(top: Path, folder: Path, read: set[Path]) -> list[str]:
    """List the paths that were not read. A folder with no file in `read` is listed as one entry."""
    names = []
    for path in sorted(set(folder.iterdir()) - read):
        if any(path in file.parents for file in read):
            names += _unread(top, path, read)
        else:
            names.append(f"{path.relative_to(top)}{'/' if path.is_dir() else ''}")
    return names


def _parse_index(path: Path) -> Any:
    with path.open("rb") as file:
        text = file.read(_MAX_INDEX_BYTES)
    if (placeholder := _foreign.describe_placeholder(text[: _foreign.START_BYTES])) is not None:
        raise FormatError(f"{path} is {placeholder}")
    return parse_json(text, str(path))


def read_index(path: Path, read: Callable[[Path], Imported] = _read_tensor_file) -> Imported:
    """Join the shards that an index names. `read` reads one shard."""
    files = _indexes.weight_map(_parse_index(path), str(path))
    paths = {name: _weights.resolve_member(path, name, "shard") for name in files.values()}
    meta: dict[str, Any] = {}
    shards: dict[str, Any] = {}
    for name, shard_path in paths.items():
        shards[name], shard_meta, *_ = read(shard_path)
        if not isinstance(shards[name], dict):
            raise FormatError(f"{path} names {name!r}, which holds no named tensors")
        for key, value in shard_meta.items() if isinstance(shard_meta, dict) else ():
            # Other entries may describe the shard itself.
            if meta.setdefault(key, value) != value and _SAVE_LABEL.fullmatch(key):
                raise FormatError(
                    f"the shards of {path} disagree: {name!r} has the {key} {value}, and an "
                    f"earlier one has {meta[key]}, so they come from different saves"
                )
    tensors = _indexes.join(str(path), files, shards, _is_same)
    return Imported(tensors, meta or None, list(paths.values()))


def _is_same(first: Any, second: Any) -> bool:
    ours, theirs = (
        each if isinstance(each, Source) else source_of(each) for each in (first, second)
    )
    if ours is None or theirs is None:
        return ours is theirs and repr(first) == repr(second)
    pairs = zip(ours.pieces(), theirs.pieces(), strict=True)
    return ours.spec == theirs.spec and all(np.array_equal(*pair) for pair in pairs)
