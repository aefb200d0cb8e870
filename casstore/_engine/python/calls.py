"""The operations on files and folders that `jobs.FileCall` lists."""

import os
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress

from casstore._engine.jobs import Answer, FileCall, FileOptions, Status
from casstore._runtime import files, page_cache
from casstore._runtime.files import Descriptor
from casstore._runtime.memory import Data


def status(path: str) -> Status | None:
    try:
        found = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Status._make(getattr(found, field) for field in Status._fields)


def create(path: str, pieces: Sequence[Data], options: FileOptions) -> None:
    with Descriptor(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
        if options.shared:
            os.fchmod(file.fd, os.fstat(file.fd).st_mode | stat.S_IRGRP | stat.S_IWGRP)
        files.write_all(file.fd, pieces)
        if options.stamp:
            files.mark_used(file.fd)
        if options.sync:
            file.sync()
        file.close()  # NFS reports write errors here


def make_folder(path: str, shared: bool) -> None:
    with suppress(FileExistsError):
        os.mkdir(path)
        if shared:
            os.chmod(path, os.stat(path).st_mode | stat.S_IRWXG | stat.S_ISGID)


def link(source: str, target: str) -> None:
    with suppress(FileExistsError):
        os.link(source, target)


_FUNCTIONS: dict[str, Callable[..., Answer]] = {
    "status": status,
    "identify": files.identity_of,
    "create": create,
    "make_folder": make_folder,
    "rename": os.rename,
    "link": link,
    "unlink": files.remove_if_present,
    "sync": files.sync_path,
    "sync_file_system": files.sync_file_system,
    "fetch": page_cache.read_ahead,
}


def answer(call: FileCall) -> Answer:
    try:
        return _FUNCTIONS[call[0]](*call[1:])
    except OSError as error:
        return error.with_traceback(None)  # the traceback would keep the caller's buffers alive
