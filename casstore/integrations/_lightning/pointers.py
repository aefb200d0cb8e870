"""Pointers: small files that name a stored checkpoint, at the path where Lightning expects it."""

import json
import os
import posixpath
import shutil
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from casstore import Info, Store
from casstore._core import replacing
from casstore.checkpoints._stored import copy_manifests
from casstore.errors import CorruptError, NotFoundError

_NOTICE = b"This checkpoint is in a casstore. Load it with casstore.integrations.lightning"
# "c" is pickle's opcode for a name, so that an unpickling error quotes the notice.
_HEADER = b"c %b\nload_from_checkpoint\n" % _NOTICE
_OLD_HEADER = _NOTICE + b".\n"

AnyPath = str | os.PathLike[str]


class Pointer(NamedTuple):
    store: str
    name: str
    version: str | None


def local_path(path: AnyPath) -> Path:
    """Return the absolute path, with symlinks in its folder resolved, as `ModelCheckpoint` does."""
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        raise ValueError(
            f"{text} is not a local path: pass the bucket to Store, and a local folder to Lightning"
        )
    absolute = Path(os.path.abspath(os.path.expanduser(text)))
    return absolute.parent.resolve() / absolute.name


def name_of(path: Path) -> str:
    return path.as_posix().removeprefix("/")


def read(path: Path) -> Pointer | None:
    """Return the pointer at `path`, or None if the file is missing or is not a pointer."""
    if not os.path.isfile(path):
        return None
    with suppress(FileNotFoundError), path.open("rb") as file:
        start = file.read(len(_HEADER))
        for header in filter(start.startswith, (_HEADER, _OLD_HEADER)):
            file.seek(len(header))
            return Pointer(**json.load(file))
    return None


def is_real_checkpoint(path: Path) -> bool:
    return path.exists() and read(path) is None


def write(path: Path, store: Store, info: Info | None) -> None:
    """Write a pointer to a durable version. Its mtime is the save's, for `ckpt_path="last"`."""
    pointer = Pointer(store.location, name_of(path), info.version if info else None)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink() or _is_sharded_folder(path):  # left by Lightning, before casstore
        remove(path)
    with replacing(path) as file:
        file.write(_HEADER + json.dumps(pointer._asdict()).encode() + b"\n")
        file.flush()
        if info is not None:
            os.utime(file.fileno(), (info.saved_at.timestamp(),) * 2)


def remove(path: Path) -> None:
    """Remove a pointer, or a checkpoint that Lightning wrote itself."""
    if _is_sharded_folder(path) and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _is_sharded_folder(path: Path) -> bool:
    return (path / "meta.pt").is_file()


def locate(store: Store, path: AnyPath) -> tuple[str, str | None]:
    """Return the name that a path or a name stands for, and the version that it must have."""
    file = local_path(path)
    name, pointer = name_of(file), read(file)
    if pointer is None:
        return str(path) if not store.exists(name) and store.exists(str(path)) else name, None
    if store.exists(kept := _kept_name(pointer.name, pointer.version)):
        return kept, None
    # A pointer that was moved or copied refers to one version.
    return pointer.name, None if pointer.name == name else pointer.version


def _kept_name(name: str, version: str | None) -> str:
    return posixpath.join(_kept_prefix(name), str(version), posixpath.basename(name))


def _kept_prefix(name: str) -> str:
    return posixpath.join(posixpath.dirname(name), ".moved")


def keep_if_moved(store: Store, path: Path) -> None:
    """Give a checkpoint a second name if its pointer has left `path`, so that it stays loadable.

    A pointer that was moved cannot be told from one that was deleted.
    """
    try:
        info = store.info(name := name_of(path))
    except (NotFoundError, CorruptError):
        return
    pointer = read(path)
    if pointer is not None and (pointer.name, pointer.version) == (name, info.version):
        return
    if not store.exists(kept := _kept_name(name, info.version)):
        copy_manifests(store, {name: kept})
        warnings.warn(
            f"the store has checkpoints of {path.parent} whose files are no longer there. In case "
            f"the files were moved, those checkpoints are kept below {_kept_prefix(name)!r}: "
            "delete that with `casstore rm` if you do not need them",
            stacklevel=1,
        )


def restore(store: Store, folder: AnyPath, prefix: str = "") -> None:
    """Rewrite missing or stale pointers in `folder`, for file names that start with `prefix`.

    Pointers are missing on a new machine, and after their folder was renamed. They are also missing
    or stale if the process was killed after a commit but before it wrote the pointer.
    """
    folder = local_path(os.path.join(folder, "file")).parent
    for name in store.names(name_of(folder)):
        path = folder / name.rpartition("/")[2]
        if name != name_of(path) or not path.name.startswith(prefix) or is_real_checkpoint(path):
            continue
        try:
            info = store.info(name)
        except NotFoundError:
            continue
        except CorruptError:  # write a pointer, so that resuming raises instead of restarting
            info = None
        if (pointer := read(path)) is None:
            keep_if_moved(store, path)
            write(path, store, info)
        elif info and pointer.version != info.version and locate(store, path) == (name, None):
            write(path, store, info)
