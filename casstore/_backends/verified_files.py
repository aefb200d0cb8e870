"""The files that this process recently wrote or checked. Dedup need not read them again."""

import os
import time
from typing import NamedTuple

from casstore._engine.jobs import Status
from casstore._runtime.process import PerProcess, thin_out

TRUSTED_SECONDS = 3600
_MAX_FILES = 1 << 16


class FileVersion(NamedTuple):
    """A file's identity and status at one moment. A write to the file changes its `state`."""

    inode: tuple[int, int]
    state: tuple[str, int, int, int]
    seen_at: float

    @classmethod
    def of(cls, path: str, status: os.stat_result | Status) -> "FileVersion":
        state = path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return cls((status.st_dev, status.st_ino), state, time.time())


# By inode: the file's status, and whether it is durable. None means that it was found damaged.
_files = PerProcess(dict[tuple[int, int], tuple[FileVersion, bool | None]])


def remember(seen: FileVersion, *, durable: bool) -> None:
    """Record that a file is valid, unless it was found damaged and has not changed since."""
    thin_out(files := _files(), _MAX_FILES)
    before, was_durable = files.get(seen.inode, (None, None))
    if before is None or before.state != seen.state or was_durable is not None:
        files[seen.inode] = seen, durable


def distrust(seen: FileVersion) -> None:
    """Record that a file is damaged, so that every writer checks it until it is replaced."""
    _files()[seen.inode] = seen, None


def is_verified(now: FileVersion, *, durable: bool) -> bool:
    """Return whether a file was recently valid, is unchanged, and is durable if that is needed."""
    seen, is_durable = _files().get(now.inode, (now, None))
    is_recent = seen.state == now.state and 0 <= now.seen_at - seen.seen_at < TRUSTED_SECONDS
    return is_recent and is_durable is not None and (is_durable or not durable)
