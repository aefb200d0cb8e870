"""Writes a user's file or folder, outside the store, atomically and durably."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, overload

from casstore._runtime import files


@overload
def replacing(path: Path) -> AbstractContextManager[BinaryIO]: ...
@overload
def replacing(
    path: Path, *, folder: Literal[True], replace: bool = False
) -> AbstractContextManager[Path]: ...
def replacing(
    path: Path, *, folder: bool = False, replace: bool = False
) -> AbstractContextManager[Any]:
    """Yield a temporary file or folder, which replaces `path` once it is complete and synced.

    A folder can only replace an empty folder, unless `replace` is set.
    """
    return _new_folder(path, replace) if folder else _new_file(path)


def _temporary_beside(target: Path) -> Path:
    return target.with_name(f".casstore-{os.urandom(8).hex()}.tmp")


@contextmanager
def _new_folder(path: Path, replace: bool) -> Iterator[Path]:
    target = path.resolve()
    if target.exists() and not (target.is_dir() and (replace or not any(target.iterdir()))):
        raise FileExistsError(
            errno.EEXIST, "The target exists and is not an empty folder", str(path)
        )
    temporary = _temporary_beside(target)
    try:
        temporary.mkdir()
        yield temporary
        for folder, _, names in os.walk(temporary, topdown=False, onerror=_raise):
            for name in names:
                with files.Descriptor(os.path.join(folder, name), os.O_RDONLY) as file:
                    file.sync()
            files.sync_path(folder)
        if target.exists():
            shutil.copymode(target, temporary)
        if replace and target.exists():
            _exchange(temporary, target)
        else:
            os.rename(temporary, target)  # fails if the target is no longer empty
    except BaseException as error:
        shutil.rmtree(temporary, ignore_errors=True)
        if isinstance(error, OSError) and isinstance(error.filename, str):
            error.filename = error.filename.replace(str(temporary), str(path))
        raise
    with suppress(PermissionError):
        files.sync_path(str(target.parent))
    shutil.rmtree(temporary, ignore_errors=True)  # the folder that was replaced


def _exchange(new: Path, target: Path) -> None:
    """Swap two folders. Where that cannot be atomic, as on NFS, `target` is briefly absent."""
    if files.exchange(str(new), str(target)):
        return
    old = new.with_suffix(".old")
    try:
        os.rename(target, old)
        os.rename(new, target)
    except BaseException:
        with suppress(OSError):
            os.rename(old, target)
        raise
    os.rename(old, new)


def _raise(error: OSError) -> None:
    raise error


@contextmanager
def _new_file(path: Path) -> Iterator[BinaryIO]:
    mode = path.stat().st_mode if path.exists() else None
    if mode is not None and not stat.S_ISREG(mode):  # such as /dev/null, or a pipe
        with path.open("wb") as file:
            yield file
        return
    target = path.resolve()
    temporary = _temporary_beside(target)
    try:
        with temporary.open("xb") as file:
            if mode is not None:
                os.fchmod(file.fileno(), stat.S_IMODE(mode))
            yield file
            file.flush()
            files.sync_descriptor(file.fileno())
        os.rename(temporary, target)
    except BaseException as error:
        files.discard(str(temporary))
        if isinstance(error, OSError) and error.filename == str(temporary):
            error.filename = str(path)
        raise
    with suppress(PermissionError):
        files.sync_path(str(target.parent))
