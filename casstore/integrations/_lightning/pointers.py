"""Pointers: small files that name a stored checkpoint, at the path where Lightning expects it."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from casstore import Info, Store
from casstore._core import replacing
from casstore.errors import CorruptError, NotFoundError

_HEADER = b"This checkpoint is in a casstore. Load it with casstore.integrations.lightning.\n"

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
        if file.read(len(_HEADER)) == _HEADER:
            return Pointer(**json.load(file))
    return None


def is_real_checkpoint(path: Path) -> bool:
    return path.exists() and read(path) is None


def write(path: Path, store: Store, info: Info | None) -> None:
    """Write a pointer to a durable version. Its mtime is the save's, for `ckpt_path="last"`."""
    pointer = Pointer(store.location, name_of(path), info.version if info else None)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():  # left by `save_last="link"`; its target must not be overwritten
        path.unlink()
    with replacing(path) as file:
        file.write(_HEADER + json.dumps(pointer._asdict()).encode() + b"\n")
        file.flush()
        if info is not None:
            os.utime(file.fileno(), (info.saved_at.timestamp(),) * 2)


def restore(store: Store, folder: AnyPath, prefix: str = "") -> None:
    """Rewrite missing or stale pointers in `folder`, for file names that start with `prefix`.

    Pointers are missing on a new machine. They are also missing or stale if the process was killed
    after a commit but before it wrote the pointer.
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
        pointer = read(path)
        if pointer is None or (info and pointer.name == name and pointer.version != info.version):
            write(path, store, info)
