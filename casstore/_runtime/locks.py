"""File locks. Lock files are never removed, and a process's locks end when it dies."""

import errno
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
from casstore._runtime.finalisers import may_wait_for_itself

_F_OFD_SETLK = 37  # Linux's value, which is missing in a Python built with old headers
_BYTE_RANGE = struct.Struct("hhqqi4x")  # type, whence, start, length, pid

_open_locks: "set[weakref.ref[Lock]]" = set()
_forks = {"begun": 0, "ended": 0}


def _count(event: str) -> None:
    _forks[event] += 1


def _close_inherited() -> None:
    # Close without unlocking: the lock belongs to the parent, and must end when the parent dies.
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
    """Try to lock an open file, and return whether that succeeded.

    The lock lasts as long as any process has this descriptor, or a mapping made from it.
    """
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):  # SMB reports a busy lock as EACCES
        return False
    return True


class Lock(Descriptor):
    """An open lock file. Two instances exclude each other, even within one process."""

    def __init__(self, path: str, flags: int = os.O_RDWR | os.O_CREAT) -> None:
        # A child forked between opening and registering would keep a copy of the descriptor, so
        # open the file again after such a fork. A mutex could deadlock with a signal handler.
        for _ in range(100):
            self.release()
            ended = _forks["ended"]
            try:
                super().__init__(path, flags)
            except PermissionError:
                if not os.path.exists(path):
                    raise
                # Another user's file: on a local disk, read access is enough to lock it.
                super().__init__(path, os.O_RDONLY)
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

    def take_blocking(self) -> None:
        """Block in the kernel's fair queue. Use this only for locks that are held briefly."""
        if may_wait_for_itself():
            self.take()
            return
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX)
        except PermissionError:  # SMB may refuse a busy lock instead of waiting
            self.take()

    def set_byte(self, offset: int, *, locked: bool) -> None:
        """Lock or unlock one byte, on Linux. Raise `BlockingIOError` if it has another holder."""
        if sys.platform == "linux":
            kind = fcntl.F_WRLCK if locked else fcntl.F_UNLCK
            try:
                fcntl.fcntl(self.fd, _F_OFD_SETLK, _BYTE_RANGE.pack(kind, 0, offset, 1, 0))
            except PermissionError:  # SMB's answer to a busy lock
                raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None
