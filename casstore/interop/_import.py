"""Detects the format of a file or folder, and imports its tensors."""

import os
import stat
import warnings
import zipfile
from pathlib import Path
from typing import Any

from casstore import Info, Store
from casstore._core import parse_json, showing_progress
from casstore.errors import FormatError
from casstore.interop import _dcp_folders, _mlfs, _numpy_files, _safetensors, _torch_files, _weights
from casstore.interop._shared import Imported, require_sync_store
from casstore.store import Progress

_KNOWN_SUFFIXES = (".safetensors", ".npy", ".npz", ".pt", ".pth", ".json")
_MAX_INDEX_BYTES = 256 << 20
_UNSUPPORTED_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer: fetch the real file with `git lfs pull`",
    b"GGUF": "a GGUF file, which is not supported",
    b"\x89HDF": "an HDF5 file, which is not supported",
    b"\x1f\x8b": "compressed with gzip: unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it first",
    b"<!DOCTYPE": "a web page, perhaps from a download that failed",
    b"<!doctype": "a web page, perhaps from a download that failed",
    b"<html": "a web page, perhaps from a download that failed",
}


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
        return _mlfs.read(path)
    if suffix == ".distcp":
        raise _partial_checkpoint_error(path)
    if path.name.lower() == _weights.DCP_METADATA:
        return _dcp_folders.read(path)
    return _read_index(path) if suffix == ".json" else _read_tensor_file(path)


def _partial_checkpoint_error(path: Path) -> FormatError:
    return FormatError(
        f"{path} is only a part of a distributed checkpoint: "
        f"import its folder, {path.absolute().parent}"
    )


def _read_tensor_file(path: Path) -> Imported:
    """Detect the format from the content, since suffixes like `.bin` and `.ckpt` are ambiguous."""
    with path.open("rb") as file:
        start = file.read(64)
    if _safetensors.has_signature(start):
        return _safetensors.read(path)
    if start.startswith(_numpy_files.MAGIC):
        return _numpy_files.read_npy(path)
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        return _read_zip(path)
    for magic, kind in _UNSUPPORTED_SIGNATURES.items():
        if start.lstrip().startswith(magic):
            raise FormatError(f"{path} is {kind}")
    if len(start) < 10:
        raise FormatError(
            f"{path} is truncated to {len(start)} bytes" if start else f"{path} is empty"
        )
    if start.startswith(b"\x80") and path.suffix.lower() != ".safetensors":
        return _torch_files.read(path, zipped=False)
    raise FormatError(
        f"{path} is not a safetensors, .npy, .npz or torch file, and has no MLFS .meta beside it"
    )


def _read_zip(path: Path) -> Imported:
    with _numpy_files.reporting_zip_errors(path):
        members = (archive := zipfile.ZipFile(path)).infolist()
        if all(member.filename.lower().endswith(".npy") for member in members):
            return _numpy_files.read_npz(archive, path)
        archive.close()
    if not any(member.filename.endswith("/data.pkl") for member in members):
        raise FormatError(f"{path} is a zip archive, but neither an .npz nor a torch file")
    if min(member.header_offset for member in members) > 0:  # several archives, concatenated
        raise _partial_checkpoint_error(path)
    return _torch_files.read(path, zipped=True)


def _read_model_folder(folder: Path) -> Imported:
    has_mlfs = any(map(_mlfs.is_meta, folder.rglob("*")))
    if (weights := _weights.find_weights(folder, has_mlfs=has_mlfs)) is None:
        if not has_mlfs:
            raise FormatError(
                f"{folder} has no safetensors or torch file, sharded index or MLFS .meta file: "
                "import_folder, or the command's --folder, keeps any files as they are"
            )
        return _mlfs.read(folder)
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


def _read_index(path: Path) -> Imported:
    with path.open("rb") as file:
        index = parse_json(file.read(_MAX_INDEX_BYTES), str(path))
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise FormatError(f"{path} is not a sharded index: it has no weight_map of file names")
    tensors: dict[str, Any] = {}
    meta: dict[str, Any] = {}
    shards: dict[str, Any] = {}
    for name in dict.fromkeys(files.values()):
        shards[name], shard_meta, *_ = _read_tensor_file(
            _weights.resolve_member(path, name, "shard")
        )
        if not isinstance(shards[name], dict):
            raise FormatError(f"{path} names {name!r}, which holds no named tensors")
        meta = (shard_meta if isinstance(shard_meta, dict) else {}) | meta
    for key, name in files.items():
        if key not in shards[name]:
            raise FormatError(f"{path} puts {key!r} in {name!r}, which does not have it")
        tensors[key] = shards[name][key]
    for shard in shards.values():  # also keep tensors that the index does not list
        tensors |= {key: tensor for key, tensor in shard.items() if key not in tensors}
    return Imported(tensors, meta or None, [path.parent / name for name in shards])
