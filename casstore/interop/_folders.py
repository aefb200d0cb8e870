"""Imports a whole folder as one value, and exports it again byte for byte.

A folder is a dict keyed by file name, and a file is `bytes`. There are two special cases, marked
by keys that contain a slash and so cannot be file names:

- A safetensors file is a dict of arrays, and `NAME/header` holds the file's header as `bytes`.
  In a Trainer checkpoint, `NAME/header` is a dict that holds only the header's metadata.
- If `NAME/format` is "torch", `NAME` is a value that is exported with `torch.save`.
"""

import errno
import json
import os
import stat
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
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
from casstore._core import Path as KeyPath
from casstore.errors import FormatError, UnsupportedValueError
from casstore.interop import _foreign, _indexes, _safetensors, _torch_files, _weights, _zips
from casstore.interop._import import read_index
from casstore.interop._shared import (
    FlatValue,
    Imported,
    export,
    read_bytes,
    require_sync_store,
    write_pieces,
)
from casstore.interop._step_names import resolve_name
from casstore.store import Progress

Write = Callable[[BinaryIO], None]

ADAPTER_CONFIG = "adapter_config.json"
_STORED = "casstore:"  # how the integration's `from_pretrained` marks a stored name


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
            _warn_if_not_weights(path)
    _warn_if_shards_are_missing(folder, entries)
    return entries


def _try_safetensors(path: Path) -> _safetensors.Parsed | None:
    """Parse `path` if its content is safetensors. Files in a Hugging Face cache have no suffix."""
    with path.open("rb") as file, suppress(FormatError):
        if _safetensors.has_signature(file.read(64)):
            return _safetensors.parse(path)
    return None


def _warn_if_not_weights(path: Path) -> None:
    """Warn about a pointer, and about a weights file that is damaged or was not downloaded."""
    with path.open("rb") as file:
        start = file.read(_foreign.START_BYTES)
    name = path.name.lower()
    is_safetensors, is_pickle = name.endswith(".safetensors"), _weights.PICKLE.search(name)
    is_weights = is_safetensors or is_pickle or _foreign.format_of([name])
    describe = _foreign.describe_placeholder if is_weights else _foreign.describe_pointer
    try:
        if (placeholder := describe(start)) is not None:
            raise FormatError(f"{path} is {placeholder}")
        if is_safetensors and not _safetensors.has_signature(start):
            raise FormatError(f"{path} is not a safetensors file")
        if is_safetensors:
            _safetensors.parse(path)
        elif is_pickle and start.startswith(_zips.MAGIC):
            _zips.check_crcs(path, str(path))
    except FormatError as error:
        _warn(f"{error}. It is kept as plain bytes")


def _warn_if_shards_are_missing(folder: Path, entries: dict[str, Any]) -> None:
    def read_shard(path: Path) -> Imported:
        if (parsed := _try_safetensors(path)) is not None:
            return Imported(parsed.tensors, parsed.meta)
        raise _UnparsedShardError

    files = [name for name in entries if "/" not in name and not name.startswith(".")]
    problems = []
    for name in filter(_indexes.is_model_index, files):
        try:
            read_index(folder / name, read_shard)
        except _UnparsedShardError:  # a pickle stays unread, and a bad shard has had its warning
            continue
        except FormatError as error:
            problems.append(str(error))
    weights = [
        name
        for name in files
        if name.lower().endswith(".safetensors") or _weights.PICKLE.search(name.lower())
    ]
    if not problems and (missing := _indexes.describe_missing_shards(weights)) is not None:
        problems.append(f"{folder} has {missing}")
    for problem in problems:
        _warn(f"{problem}. The folder is kept as it is, but its model is not whole")


class _UnparsedShardError(Exception):
    pass


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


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
        for names, _ in entries:
            if names[-1] == ADAPTER_CONFIG:
                _warn_if_base_is_stored(snapshot, names)
        with replacing(Path(path), folder=True) as folder:
            for names, write in entries:
                if write is None:
                    folder.joinpath(*names).mkdir()
                    continue
                with folder.joinpath(*names).open("xb") as file:
                    write(file)

    export(store, resolve_name(store, name), (), progress, write_folder)


def stored_base(adapter_config: Any) -> str | None:
    """Return the name of an adapter's base model, if that was loaded from the store."""
    match adapter_config:
        case {"base_model_name_or_path": str(base)} if base.startswith(_STORED):
            return base.removeprefix(_STORED)
    return None


def _warn_if_base_is_stored(snapshot: Snapshot, names: tuple[str, ...]) -> None:
    with suppress(ValueError):
        node = snapshot.node(names)
        if is_bytes(node) and (base := stored_base(json.loads(read_bytes(snapshot, node)))):
            _warn(
                f"the base model of this adapter is {base!r} in the store, where transformers "
                "cannot find it: export_model, or the command's --model, exports both"
            )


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
    node = children[key]
    if slash + rest == HEADER:
        is_header = is_bytes(node) or _is_dict(node)
        # The file itself may have been deleted from the value.
        is_orphan = owner not in children and owner.lower().endswith(".safetensors")
        return is_header and (is_orphan or _is_dict(children.get(owner)))
    return slash + rest == FORMAT and node == "torch"


def file_writer(snapshot: Snapshot, names: KeyPath) -> Write | None:
    """Return the function that writes the file at a path in a folder, or None if it is no file."""
    folder, node = snapshot.node(names[:-1]), snapshot.node(names)
    assert isinstance(folder, Branch)
    if f"{names[-1]}{FORMAT}" in folder.children:
        return partial(_write_torch, snapshot, node, str(names[-1]))
    if is_bytes(node):
        return partial(write_pieces, snapshot, [node])
    header = folder.children.get(f"{names[-1]}{HEADER}")
    if _is_dict(node) and is_bytes(header):
        return partial(write_pieces, snapshot, parts_of_file(snapshot, names))
    if _is_dict(node) and _is_dict(header):
        return partial(_write_safetensors, snapshot, node, header)
    return None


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
        yield names, (write := file_writer(snapshot, names))
        if write is None:
            if not _is_dict(node):
                raise _not_a_folder_error(snapshot, names)
            yield from _entries(snapshot, node, names)


def _not_a_folder_error(snapshot: Snapshot, names: tuple[str, ...]) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"{format_path(names)} in {snapshot.name!r} is neither a file nor a folder: "
        "to export arrays, use export_file with a path that ends in .safetensors, or export_model. "
        "The command does that without --folder, or with --model"
    )
