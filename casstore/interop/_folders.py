"""A whole folder as one value, and back, byte for byte.

A folder is a dict by name, and a file is `bytes`. A safetensors file is a dict of its arrays, and
its header lies beside it, under a key that no file can have. A trainer's checkpoint has only the
metadata in place of that header, and keeps what `torch.save` would write as a value, with a mark
beside it.
"""

import errno
import os
import stat
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from casstore import Info, Store
from casstore._core import (
    Branch,
    FileSource,
    Node,
    Repository,
    Request,
    Snapshot,
    Tensor,
    begin_stage,
    check_name,
    load_tree,
    rebuild,
    replacing,
    show,
    showing_progress,
    tensors_in,
)
from casstore.errors import FormatError, UnsupportedValueError
from casstore.interop import _safetensors, _torch_files
from casstore.interop._shared import FlatValue, Imported, require_blocking
from casstore.store import Progress

_HEADER, _FORMAT = "/header", "/format"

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
    require_blocking(store)
    value = read_folder(Path(path), store.location).value
    with showing_progress(progress):
        return store.save(name, value, overwrite=overwrite, base=base)


def read_folder(folder: Path, store_location: str) -> Imported:
    if not stat.S_ISDIR(folder.stat().st_mode):
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(folder))
    return Imported(_read_entries(folder, (), Path(store_location).resolve()))


def _read_entries(folder: Path, above: tuple[Path, ...], store: Path) -> dict[str, Any]:
    if (real := folder.resolve()) in above:
        raise FormatError(f"{folder} is a link to a folder that contains it")
    if real == store:
        raise FormatError(f"{folder} is the store itself: keep the store outside what it imports")
    entries: dict[str, Any] = {}
    for path in sorted(folder.iterdir()):
        if path.is_symlink() and not path.exists():
            raise FormatError(f"{path} is a link to {path.readlink()}, which is missing")
        if stat.S_ISDIR((status := path.stat()).st_mode):
            entries[path.name] = _read_entries(path, (*above, real), store)
        elif not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{path} is neither a regular file nor a folder")
        elif (found := _by_tensor(path)) is not None:
            entries[path.name], entries[path.name + _HEADER] = found.tensors, found.header
        else:
            entries[path.name] = FileSource(status.st_size, path, 0, status)
    return entries


def _by_tensor(path: Path) -> _safetensors.Parsed | None:
    """Parse a safetensors file. It is told by its content, since a cache's blobs have no suffix."""
    is_named_so = path.suffix.lower() == ".safetensors"
    with path.open("rb") as file:
        looks_so = _safetensors.looks_like(file.read(64))
    try:
        if looks_so:
            return _safetensors.parse(path)
        problem = f"{path} is not a safetensors file, but perhaps a Git LFS pointer"
    except FormatError as error:
        problem = str(error)
    if is_named_so:
        warnings.warn(f"{problem}: it is kept as plain bytes", RuntimeWarning, stacklevel=2)
    return None


def export_folder(
    store: Store, name: str, path: str | os.PathLike[str], *, progress: Progress = False
) -> None:
    """Write an imported folder or a Trainer's checkpoint as `path`, which must be absent or empty.

    The folder appears whole and checked, or not at all.
    """
    require_blocking(store)

    def export(snapshot: Snapshot) -> None:
        root = snapshot.node()
        if not _is_dict(root):
            raise _no_folder(snapshot, ())
        begin_stage("exporting", sum(tensor.spec.nbytes for _, tensor in tensors_in(root)))
        entries = list(_entries(snapshot, root, ()))
        with replacing(Path(path), folder=True) as folder:
            for names, write in entries:
                if write is None:
                    folder.joinpath(*names).mkdir()
                    continue
                with folder.joinpath(*names).open("xb") as file:
                    write(file)

    with showing_progress(progress):
        Repository.of(store).read(check_name(name), export)


def _is_dict(node: Node) -> bool:
    return isinstance(node, Branch) and node.kind in ("dict", "ordered_dict")


def _is_bytes(node: Node) -> bool:
    return isinstance(node, bytes) or (isinstance(node, Tensor) and not node.is_array)


def _content(snapshot: Snapshot, piece: bytes | Tensor) -> Iterator[Any]:
    if isinstance(piece, bytes):
        return iter([piece])
    return (read().data for read in snapshot.stream(piece))


def _write_pieces(snapshot: Snapshot, pieces: list[Any], file: BinaryIO) -> None:
    for piece in pieces:
        file.writelines(_content(snapshot, piece))


def _write_safetensors(snapshot: Snapshot, node: Node, metadata: Node, file: BinaryIO) -> None:
    value = FlatValue(snapshot, node)
    value.meta = rebuild(metadata) or None
    _safetensors.write(file, value)


def _write_torch(snapshot: Snapshot, node: Node, key: str, file: BinaryIO) -> None:
    torch = _torch_files.import_torch(Path(key), "exporting")
    torch.save(load_tree(snapshot, node, Request(mmap=True)), file)


def _describes_a_file(key: Any, children: dict[Any, Node]) -> bool:
    owner, slash, rest = key.rpartition("/") if type(key) is str else ("", "", "")
    if slash + rest == _HEADER:
        node = children[key]
        return _is_dict(children.get(owner)) and (_is_bytes(node) or _is_dict(node))
    return slash + rest == _FORMAT and owner in children and children[key] == "torch"


def _entries(
    snapshot: Snapshot, folder: Any, above: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Write | None]]:
    """Each file with what writes it, and each folder before what it holds."""
    for key, node in folder.children.items():
        if _describes_a_file(key, folder.children):
            continue
        names = (*above, key)
        if type(key) is not str or key in ("", ".", "..") or "/" in key or "\0" in key:
            raise UnsupportedValueError(
                f"{show(names)} in {snapshot.name!r} cannot be the name of a file in a folder"
            )
        if key + _FORMAT in folder.children:
            yield names, partial(_write_torch, snapshot, node, key)
        elif _is_bytes(node):
            yield names, partial(_write_pieces, snapshot, [node])
        elif not _is_dict(node):
            raise _no_folder(snapshot, names)
        elif _is_bytes(header := folder.children.get(key + _HEADER)):
            text = b"".join(_content(snapshot, header))
            what = f"{show(names)} in {snapshot.name!r}"
            pieces = [text, *_safetensors.in_order(text, node.children, what)]
            yield names, partial(_write_pieces, snapshot, pieces)
        elif _is_dict(header):
            yield names, partial(_write_safetensors, snapshot, node, header)
        else:
            yield names, None
            yield from _entries(snapshot, node, names)


def _no_folder(snapshot: Snapshot, names: tuple[str, ...]) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"{show(names)} in {snapshot.name!r} is neither a file nor a folder: "
        "export a value of arrays as one file"
    )
