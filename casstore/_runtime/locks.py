"""Locks on files. Lock files are never unlinked, and a dead process holds nothing."""

import fcntl
import os
import struct
import sys
import time
import weakref
from contextlib import suppress
from functools import partial

from casstore._runtime.cancellation import Backoff
from casstore._runtime.files import Descriptor

_F_OFD_SETLK = 37  # Linux's, which a Python built with old headers lacks
_BYTE_RANGE = struct.Struct("hhqqi4x")  # type, whence, start, length, pid

_open_locks: "set[weakref.ref[Lock]]" = set()
_forks = {"begun": 0, "ended": 0}


def _count(event: str) -> None:
    _forks[event] += 1


def _close_inherited() -> None:
    # Closed, not unlocked: the lock is the parent's, and must end when the parent dies.
    while _open_locks:
        if (lock := _open_locks.pop()()) is not None:
            Descriptor.close(lock)
    _forks["ended"] = _forks["begun"]


os.register_at_fork(
    before=partial(_count, "begun"),
    after_in_parent=partial(_count, "ended"),
    after_in_child=_close_inherited,
)


def try_lock(fd: int, *, shared: bool = False) -> bool:
    """Lock an open file. That lasts while any process has this descriptor, or a mapping from it."""
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Lock(Descriptor):
    """An open lock file. Each is its own holder, also among the threads of one process."""

    def __init__(self, path: str, flags: int = os.O_RDWR | os.O_CREAT) -> None:
        # A child forked between opening and registering would keep a copy, so then it is opened
        # again. A mutex would do too, but a signal handler could find that held.
        for _ in range(100):
            self.release()
            ended = _forks["ended"]
            try:
                super().__init__(path, flags)
            except PermissionError:
                if not os.path.exists(path):
                    raise
                super().__init__(path, os.O_RDONLY)  # another user's: enough on a local disk
            _open_locks.add(weakref.ref(self))
            if _forks["begun"] <= ended:
                return
            time.sleep(0.001)

    def close(self) -> None:
        if self.fd >= 0:
            with suppress(OSError):
                fcntl.flock(self.fd, fcntl.LOCK_UN)  # a child forked from C may hold a copy
            _open_locks.discard(weakref.ref(self))
            super().close()

    def try_take(self, *, shared: bool = False) -> bool:
        return try_lock(self.fd, shared=shared)

    def take(self, deadline: float = float("inf"), *, shared: bool = False) -> bool:
        """Poll for the lock until `deadline`. A blocking `flock` could not be cancelled."""
        backoff = Backoff()
        while not self.try_take(shared=shared):
            if time.monotonic() >= deadline:
                return False
            backoff.sleep()
        return True

    def take_in_turn(self) -> None:
        """Wait in the kernel's fair queue, for a lock that is only ever held briefly."""
        fcntl.flock(self.fd, fcntl.LOCK_EX)

    def set_byte(self, offset: int, *, locked: bool) -> None:
        """Lock or unlock one byte, on Linux. Raises `BlockingIOError` if another holds it."""
        if sys.platform == "linux":
            kind = fcntl.F_WRLCK if locked else fcntl.F_UNLCK
            fcntl.fcntl(self.fd, _F_OFD_SETLK, _BYTE_RANGE.pack(kind, 0, offset, 1, 0))
