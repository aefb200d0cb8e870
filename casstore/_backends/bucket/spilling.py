"""A bucket's locks and temporary files, which move to memory when the local disk is full.

Other processes cannot see a lock in memory. They then treat this process like one on another host,
which is safe on a bucket.
"""

import errno
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from casstore._backends.local import LocalFolder
from casstore._backends.staging import NEW_FILE, StagedFile, Staging
from casstore._runtime import files
from casstore._runtime.buffers import BUFFER_BYTES
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.files import Descriptor, File, descriptor_path
from casstore._runtime.locks import Lock
from casstore._runtime.memory import Data
from casstore._runtime.process import PerProcess

MAX_MEMORY_BYTES = 1 << 30

_lock_files = PerProcess(weakref.WeakValueDictionary[str, Descriptor])
_registering = PerProcess(threading.RLock)


def _memory_file() -> Descriptor:
    fd = files.anonymous_file()
    try:
        return Descriptor(descriptor_path(fd), os.O_RDWR)
    finally:
        os.close(fd)


class _MemoryLock(Lock):
    def __init__(self, file: Descriptor) -> None:
        super().__init__(descriptor_path(file.fd))
        self._file: Descriptor | None = file  # keeps the file alive while this lock is open

    def close(self) -> None:
        super().close()
        self._file = None


class SpillingFolder(LocalFolder):
    def lock(self, name: str) -> Lock:
        if (file := _lock_files().get(key := self.locate(name))) is None:
            try:
                return super().lock(name)
            except OSError as error:
                if not files.is_full(error):
                    raise
            with _registering():
                file = _lock_files().setdefault(key, _memory_file())
        return _MemoryLock(file)

    def share(self, file: Descriptor) -> None:
        with suppress(FileNotFoundError):  # the disk had no room for the root folder
            super().share(file)

    @contextmanager
    def exclusively(self, name: str) -> Iterator[Lock]:
        with self.lock(name) as lock:
            lock.take()  # poll, so that the wait can be cancelled if the holder's request stalls
            check_cancelled()
            yield lock


class SpillingStaging(Staging):
    def __init__(self, local: LocalFolder) -> None:
        super().__init__(local, sweep=True)  # `gc()` may never run on this host
        self._in_memory: dict[str, Descriptor] = {}
        self._growing = threading.Lock()

    def _open(self, suffix: str) -> StagedFile:
        try:
            return _SpillingFile(self, self.reserve(suffix), NEW_FILE)
        except OSError as error:
            if not files.is_full(error):
                raise
        return _SpillingFile(self, self.reserve_memory(), os.O_WRONLY)

    def reserve_memory(self) -> str:
        """Create an empty file in memory, and return its location."""
        file = _memory_file()
        self._in_memory[location := descriptor_path(file.fd)] = file
        return location

    def grow_if_in_memory(self, location: str, size: int) -> bool:
        """Grow a file to `size` if it is in memory, and return whether it is in memory."""
        if (file := self._in_memory.get(location)) is None:
            return False
        with self._growing:
            others = [other for other in self._in_memory.copy().values() if other is not file]
            if size + sum(os.fstat(other.fd).st_size for other in others) > MAX_MEMORY_BYTES:
                problem = (
                    "The disk has no space for a temporary file, and memory takes only "
                    f"{MAX_MEMORY_BYTES:,} bytes: free disk space, or set CASSTORE_CACHE_DIR"
                )
                raise OSError(errno.ENOSPC, problem, self._local.root)
            os.ftruncate(file.fd, size)
        return True

    def discard(self, location: str) -> None:
        with self._growing:
            if self._in_memory.pop(location, None) is None:
                super().discard(location)

    def close(self) -> None:
        super().close()
        self._in_memory.clear()


class _SpillingFile(StagedFile):
    def __init__(self, staging: SpillingStaging, location: str, flags: int) -> None:
        super().__init__(location, flags)
        self._staging, self._size = staging, 0

    def write(self, pieces: Sequence[Data]) -> None:
        size = self._size + sum(memoryview(piece).nbytes for piece in pieces)
        is_in_memory = self._staging.grow_if_in_memory(self.location, size)
        try:
            super().write(pieces)
        except OSError as error:
            if is_in_memory or not files.is_full(error):
                raise
            self._move_to_memory(size)
            super().write(pieces)
        self._size = size

    def _move_to_memory(self, size: int) -> None:
        self._staging.grow_if_in_memory(location := self._staging.reserve_memory(), size)
        with File(self.location, self.location) as old, Descriptor(location, os.O_WRONLY) as new:
            for offset in range(0, self._size, BUFFER_BYTES):
                files.write_all(new.fd, [old.read(offset, min(BUFFER_BYTES, self._size - offset))])
            os.dup2(new.fd, self.fd, inheritable=False)
        self._staging.discard(self.location)
        self.location = location
