"""Imports a whole folder as one value, and exports it again byte for byte.

A folder is a dict keyed by file name, and a file is `bytes`. There are two special cases, marked
by keys that contain a slash and so cannot be file names:

- A safetensors file is a dict of arrays, and `NAME/header` holds the file's header as `bytes`.
  In a Trainer checkpoint, `NAME/header` is a dict that holds only the header's metadata.
- If `NAME/format` is "torch", `NAME` is a value that is exported with `torch.save`.
"""

import errno
import os
import stat
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

from casstore import Info, Store
from casstore._core import (
    FORMAT,
    HEADER,
    Branch,
    FileSource,
    Node,
    Request,
    Snapshot,
    format_path,
    is_bytes,
    load_tree,
    parts_of_file,
    rebuild,
    replacing,
    showing_progress,
)
from casstore.errors import FormatError, UnsupportedValueError
from casstore.interop import _safetensors, _torch_files
from casstore.interop._shared import FlatValue, Imported, export, require_sync_store, write_pieces
from casstore.store import Progress

Write = Callable[[BinaryIO], None]


def import_folder(
    store: Store,
    name: str,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = True,
    base: str | None = None,
    progress: Progress = False,
) -> Info:
    """Save every file below `path` under `name`, following symlinks.

    Safetensors files are stored by tensor, so they share chunks with other values. `base` is as for
    `Store.save`.
    """
    require_sync_store(store)
    value = read_folder(Path(path), store.location).value
    with showing_progress(progress):
        return store.save(name, value, overwrite=overwrite, base=base)


def read_folder(folder: Path, store_location: str) -> Imported:
    if not stat.S_ISDIR(folder.stat().st_mode):
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(folder))
    return Imported(_read_entries(folder, (), Path(store_location).resolve()))


def _read_entries(folder: Path, parents: tuple[Path, ...], store: Path) -> dict[str, Any]:
    if (real := folder.resolve()) in parents:
        raise FormatError(f"{folder} is a link to a folder that contains it")
    if real == store:
        raise FormatError(f"{folder} is the store itself: keep the store outside this folder")
    entries: dict[str, Any] = {}
    for path in sorted(folder.iterdir()):
        if path.is_symlink() and not path.exists():
            raise FormatError(f"{path} is a link to {path.readlink()}, which is missing")
        if stat.S_ISDIR((status := path.stat()).st_mode):
            entries[path.name] = _read_entries(path, (*parents, real), store)
        elif not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{path} is neither a regular file nor a folder")
        elif (parsed := _try_safetensors(path)) is not None:
            entries[path.name], entries[path.name + HEADER] = parsed.tensors, parsed.header
        else:
            entries[path.name] = FileSource(status.st_size, path, 0, status)
    return entries


def _try_safetensors(path: Path) -> _safetensors.Parsed | None:
    """Parse `path` if its content is safetensors. Files in a Hugging Face cache have no suffix."""
    has_suffix = path.suffix.lower() == ".safetensors"
    with path.open("rb") as file:
        has_signature = _safetensors.has_signature(file.read(64))
    try:
        if has_signature:
            return _safetensors.parse(path)
        problem = f"{path} is not a safetensors file, but perhaps a Git LFS pointer"
    except FormatError as error:
        problem = str(error)
    if has_suffix:
        warnings.warn(f"{problem}: it is kept as plain bytes", RuntimeWarning, stacklevel=2)
    return None


def export_folder(
    store: Store, name: str, path: str | os.PathLike[str], *, progress: Progress = False
) -> None:
    """Write an imported folder or a Trainer's checkpoint as `path`, which must be absent or empty.

    The data is verified, and the folder is created atomically.
    """
    require_sync_store(store)

    def write_folder(snapshot: Snapshot, root: Node) -> None:
        if not _is_dict(root):
            raise _not_a_folder_error(snapshot, ())
        entries = list(_entries(snapshot, root, ()))
        with replacing(Path(path), folder=True) as folder:
            for names, write in entries:
                if write is None:
                    folder.joinpath(*names).mkdir()
                    continue
                with folder.joinpath(*names).open("xb") as file:
                    write(file)

    export(store, name, (), progress, write_folder)


def _is_dict(node: Node) -> TypeGuard[Branch]:
    return isinstance(node, Branch) and node.kind in ("dict", "ordered_dict")


def _write_safetensors(snapshot: Snapshot, node: Node, metadata: Node, file: BinaryIO) -> None:
    value = FlatValue(snapshot, node)
    value.meta = rebuild(metadata) or None
    _safetensors.write(file, value)


def _write_torch(snapshot: Snapshot, node: Node, key: str, file: BinaryIO) -> None:
    torch = _torch_files.import_torch(Path(key), "exporting")
    torch.save(load_tree(snapshot, node, Request(mmap=True)), file)


def _is_annotation(key: Any, children: dict[Any, Node]) -> bool:
    """Return whether `key` is the `NAME/header` or `NAME/format` entry of another child."""
    owner, slash, rest = key.rpartition("/") if type(key) is str else ("", "", "")
    if slash + rest == HEADER:
        node = children[key]
        return _is_dict(children.get(owner)) and (is_bytes(node) or _is_dict(node))
    return slash + rest == FORMAT and owner in children and children[key] == "torch"


def _entries(
    snapshot: Snapshot, folder: Branch, parents: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Write | None]]:
    """Yield each path and the function that writes it, or None for a folder. Parents come first."""
    for key, node in folder.children.items():
        if _is_annotation(key, folder.children):
            continue
        if type(key) is not str or key in ("", ".", "..") or "/" in key or "\0" in key:
            raise UnsupportedValueError(
                f"{format_path((*parents, key))} in {snapshot.name!r} cannot be the name of a file"
            )
        names = (*parents, key)
        if key + FORMAT in folder.children:
            yield names, partial(_write_torch, snapshot, node, key)
        elif is_bytes(node):
            yield names, partial(write_pieces, snapshot, [node])
        elif not _is_dict(node):
            raise _not_a_folder_error(snapshot, names)
        elif is_bytes(header := folder.children.get(key + HEADER)):
            yield names, partial(write_pieces, snapshot, parts_of_file(snapshot, names))
        elif _is_dict(header):
            yield names, partial(_write_safetensors, snapshot, node, header)
        else:
            yield names, None
            yield from _entries(snapshot, node, names)


def _not_a_folder_error(snapshot: Snapshot, names: tuple[str, ...]) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"{format_path(names)} in {snapshot.name!r} is neither a file nor a folder: "
        "to export arrays, use export_file, or the command without --folder"
    )
