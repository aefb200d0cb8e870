"""A bucket's locks and temporary files, which go to memory when the local disk is full.

Other processes cannot see those. To them this one is then like another host, which a bucket allows.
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
_choosing = PerProcess(threading.RLock)


def _memory_file() -> Descriptor:
    fd = files.anonymous_file()
    try:
        return Descriptor(descriptor_path(fd), os.O_RDWR)
    finally:
        os.close(fd)


class _MemoryLock(Lock):
    def __init__(self, file: Descriptor) -> None:
        super().__init__(descriptor_path(file.fd))
        self._file: Descriptor | None = file  # it lasts as long as one of its locks is open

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
            with _choosing():
                file = _lock_files().setdefault(key, _memory_file())
        return _MemoryLock(file)

    def share(self, file: Descriptor) -> None:
        with suppress(FileNotFoundError):  # there was no room for the root
            super().share(file)

    @contextmanager
    def exclusively(self, name: str) -> Iterator[Lock]:
        with self.lock(name) as lock:
            lock.take()  # not in the kernel's queue, because its holder's request may stall
            check_cancelled()
            yield lock


class SpillingStaging(Staging):
    def __init__(self, local: LocalFolder) -> None:
        super().__init__(local, sweep=True)  # gc() may run on another host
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
        """The location of a new, empty file in memory."""
        file = _memory_file()
        self._in_memory[location := descriptor_path(file.fd)] = file
        return location

    def make_room(self, location: str, size: int) -> bool:
        """Grow a file to `size` if it is in memory, and say whether it is."""
        if (file := self._in_memory.get(location)) is None:
            return False
        with self._growing:
            others = [each for each in self._in_memory.copy().values() if each is not file]
            if size + sum(os.fstat(each.fd).st_size for each in others) > MAX_MEMORY_BYTES:
                problem = (
                    f"No space left for a temporary file, and memory takes only "
                    f"{MAX_MEMORY_BYTES:,} bytes: free some, or set CASSTORE_CACHE_DIR"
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
        is_in_memory = self._staging.make_room(self.location, size)
        try:
            super().write(pieces)
        except OSError as error:
            if is_in_memory or not files.is_full(error):
                raise
            self._move_to_memory(size)
            super().write(pieces)
        self._size = size

    def _move_to_memory(self, size: int) -> None:
        self._staging.make_room(location := self._staging.reserve_memory(), size)
        with File(self.location, self.location) as old, Descriptor(location, os.O_WRONLY) as new:
            for at in range(0, self._size, BUFFER_BYTES):
                files.write_all(new.fd, [old.read(at, min(BUFFER_BYTES, self._size - at))])
            os.dup2(new.fd, self.fd, inheritable=False)
        self._staging.discard(self.location)
        self.location = location
