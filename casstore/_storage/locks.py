"""The `flock` protocols. Lock files are never unlinked, and a dead process holds nothing."""

import fcntl
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from casstore._format.digests import digest_of
from casstore._format.names import encode_text
from casstore._runtime.task import checkpoint
from casstore._storage.files import Descriptor
from casstore.errors import ConflictError

if TYPE_CHECKING:
    from casstore._storage.directory import Directory

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.01

_open_locks: "set[weakref.ref[Lock]]" = set()
_registry = threading.RLock()


def _close_inherited() -> None:
    # Closed, not unlocked: the lock is the parent's, and must end when the parent dies.
    while _open_locks:
        if (lock := _open_locks.pop()()) is not None:
            Descriptor.close(lock)
    _registry.release()


os.register_at_fork(
    before=_registry.acquire, after_in_parent=_registry.release, after_in_child=_close_inherited
)


class Lock(Descriptor):
    """An open lock file. Each is its own holder, also among the threads of one process."""

    def __init__(self, directory: "Directory", name: str) -> None:
        path = directory.locate(f"locks/{name}")
        with _registry:
            try:
                super().__init__(path, os.O_RDWR | os.O_CREAT)
            except FileNotFoundError:
                directory.make_folder("locks")
                super().__init__(path, os.O_RDWR | os.O_CREAT)
            except PermissionError:
                if not os.path.exists(path):
                    raise
                super().__init__(path, os.O_RDONLY)  # another user's: enough on a local disk
            _open_locks.add(weakref.ref(self))
        try:
            directory.share(self)
        except BaseException:
            self.release()
            raise

    def close(self) -> None:
        with _registry:
            if self.fd >= 0:
                with suppress(OSError):
                    fcntl.flock(self.fd, fcntl.LOCK_UN)  # a child forked from C may hold a copy
            _open_locks.discard(weakref.ref(self))
            super().close()

    def try_take(self, mode: int) -> bool:
        try:
            fcntl.flock(self.fd, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def take(self, mode: int, deadline: float = float("inf")) -> bool:
        """Polls, because a blocking `flock` can neither be cancelled nor time out."""
        pause = _FIRST_PAUSE
        while not self.try_take(mode):
            checkpoint()
            if time.monotonic() >= deadline:
                return False
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        return True


@contextmanager
def _exclusively(directory: "Directory", name: str) -> Iterator[None]:
    with Lock(directory, name) as lock:
        fcntl.flock(lock.fd, fcntl.LOCK_EX)  # held briefly, and the kernel's queue is fair
        yield


@contextmanager
def changing_name(directory: "Directory", name: str) -> Iterator[None]:
    with _exclusively(directory, f"name-{digest_of(encode_text(name))[:2]}"):
        # A cancelled write must not land on top of a later one, which needs this lock too.
        checkpoint()
        yield


@contextmanager
def repairing(directory: "Directory") -> Iterator[None]:
    with _exclusively(directory, "repair"):
        yield


@contextmanager
def holding_off_collection(directory: "Directory") -> Iterator[None]:
    with Lock(directory, "gate") as gate:
        gate.take(fcntl.LOCK_SH)
    with Lock(directory, "collection") as collection:
        collection.take(fcntl.LOCK_SH)
        yield


@contextmanager
def collecting(directory: "Directory", timeout: float) -> Iterator[None]:
    """The closed gate stops new writers, so that a stream of them cannot starve the collector."""
    deadline = time.monotonic() + timeout
    with Lock(directory, "gate") as gate, Lock(directory, "collection") as collection:
        if not (gate.take(fcntl.LOCK_EX, deadline) and collection.take(fcntl.LOCK_EX, deadline)):
            raise ConflictError(
                f"gc waited {timeout:g} s for running writes and removed nothing: "
                "try again, or give it a longer timeout"
            )
        yield


def try_staging_slot(directory: "Directory", slot: str) -> Lock | None:
    """Become the owner of `tmp/<slot>/`, unless a live writer is."""
    lock = Lock(directory, f"writer-{slot}")
    try:
        if lock.try_take(fcntl.LOCK_EX):
            return lock
    except BaseException:
        lock.release()
        raise
    lock.release()
    return None
