"""The files that this process has lately written or checked, which dedup need not read again."""

import os
import time
from typing import NamedTuple

from casstore._engine.jobs import Status
from casstore._runtime.process import PerProcess, thin_out

TRUSTED_SECONDS = 3600
_MOST_FILES = 1 << 16


class Sighting(NamedTuple):
    """A file as it was when its content was known to be valid."""

    inode: tuple[int, int]
    state: tuple[str, int, int, int]
    at: float

    @classmethod
    def of(cls, path: str, status: os.stat_result | Status) -> "Sighting":
        state = path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return cls((status.st_dev, status.st_ino), state, time.time())


# Each with whether it is durable, or None if a read has found it bad.
_files = PerProcess(dict[tuple[int, int], tuple[Sighting, bool | None]])


def remember(seen: Sighting, *, durable: bool) -> None:
    thin_out(files := _files(), _MOST_FILES)
    before, was_durable = files.get(seen.inode, (None, None))
    if before is None or before.state != seen.state or was_durable is not None:
        files[seen.inode] = seen, durable


def distrust(seen: Sighting) -> None:
    """Have a file read by every writer that finds it, until it is replaced."""
    _files()[seen.inode] = seen, None


def is_known(now: Sighting, *, durable: bool) -> bool:
    seen, is_durable = _files().get(now.inode, (now, None))
    is_recent = seen.state == now.state and 0 <= now.at - seen.at < TRUSTED_SECONDS
    return is_recent and is_durable is not None and is_durable >= durable
