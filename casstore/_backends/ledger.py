"""An `LruFolder` on a file system.

The entries' files are authoritative, and each file's modification time is its time of last use. The
ledger holds their total size and an eviction queue, so that a put need not list them. It is stored
in the folder's lock file and is never synced. Whenever it may be wrong, it is rebuilt.
"""

import os
import re
import struct
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from casstore._backends.base import KEY_BYTES, LruFolder
from casstore._backends.staging import Staging, clear_dead_writers
from casstore._runtime import files
from casstore._runtime.cancellation import uncancellable
from casstore._runtime.files import Descriptor, mark_used
from casstore._runtime.memory import Data

_STATE = struct.Struct("<qQq")  # total bytes, offset of the queue's head, the folder's ctime
_QUEUE_RECORD = struct.Struct(f"<q{KEY_BYTES}s")  # time of last use, key
_HEADER_BYTES = _STATE.size + 4


class LocalLruFolder(LruFolder):
    _has_cleared_dead_writers = False

    def touch(self, key: str) -> None:
        mark_used(self.local.locate(self.path_of(key)))

    def put(self, key: str, pieces: Sequence[Data]) -> None:
        staging = Staging(self.local)
        try:
            # Sync outside the lock, so that concurrent writers can sync at the same time.
            with staging.create(pieces) as file:
                mark_used(file.fd)
                file.seal(sync=self.durable)
            with self._changing() as ledger:
                ledger.admit(key, sum(map(len, pieces)), self.max_bytes)
                staging.move(file, self.path_of(key))
        finally:
            staging.close()
        if self.durable:
            self.local.sync([self.folder])
        # A bounded folder must not rely on `gc()` to remove killed writers' temporary files.
        if self.max_bytes is not None and (
            ledger.was_rebuilt or not self._has_cleared_dead_writers
        ):
            self._has_cleared_dead_writers = True
            if not self.local.mount.lock_hazard:
                with suppress(OSError):
                    clear_dead_writers(self.local)

    def remove(self, key: str) -> bool:
        return self._remove(lambda ledger: ledger.remove(key))

    def remove_where(self, is_unwanted: Callable[[str], bool]) -> None:
        names = (entry.name for entry in self.local.entries(self.folder))
        keys = (name.removesuffix(self.suffix) for name in names if name.endswith(self.suffix))
        if unwanted := list(filter(is_unwanted, keys)):
            self._remove(lambda ledger: sum(map(ledger.remove, unwanted)) > 0)

    def clear(self) -> None:
        self._remove(_Ledger.remove_all)

    def evict(self, location: str) -> bool:
        """Remove an entry to make room. Return False if it has to stay."""
        os.unlink(location)
        return True

    @contextmanager
    def _changing(self) -> "Iterator[_Ledger]":
        with self.local.exclusively(self.lock_name) as lock:
            yield (ledger := _Ledger(self, lock.fd))
            ledger.commit()

    def _remove(self, remove: "Callable[[_Ledger], bool]") -> bool:
        with self._changing() as ledger:
            removed = remove(ledger)
        if removed and self.durable:
            with uncancellable():
                self.local.sync([self.folder])
        return removed


class _Ledger:
    """The ledger during one change, under the folder's lock.

    Opening it erases the stored header, so a crash or an error before `commit` forces a rebuild.
    """

    def __init__(self, owner: LocalLruFolder, fd: int) -> None:
        self._local, self._evict = owner.local, owner.evict
        self._folder, self._suffix, self._path = owner.folder, owner.suffix, owner.path_of
        self._fd = fd
        self._total, self._queue_offset = 0, _HEADER_BYTES
        self._is_valid = False
        self.was_rebuilt = False
        header = os.pread(fd, _HEADER_BYTES, 0)
        if len(header) == _HEADER_BYTES and header == _with_checksum(header[: _STATE.size]):
            self._total, self._queue_offset, changed_at = _STATE.unpack_from(header)
            # The ctime differs after a power cut, a copy of the store, or a change from outside.
            self._is_valid = changed_at == self._folder_changed_at()
            os.pwrite(fd, bytes(_HEADER_BYTES), 0)

    def commit(self) -> None:
        if self._is_valid:
            state = _STATE.pack(self._total, self._queue_offset, self._folder_changed_at())
            os.pwrite(self._fd, _with_checksum(state), 0)

    def admit(self, key: str, size: int, max_bytes: int | None) -> bool:
        """Count an entry that is about to be added, and evict for it. Return whether it fits."""
        if not self._is_valid and max_bytes is not None:
            self._rebuild()
        if not self._is_valid:
            return True
        growth = size - (self._local.size(self._path(key)) or 0)
        while max_bytes is not None and self._total + growth > max_bytes:
            if len(record := self._next_record()) == _QUEUE_RECORD.size:
                self._queue_offset += _QUEUE_RECORD.size
                used_at, oldest = _QUEUE_RECORD.unpack(record)
                if oldest.hex() != key:
                    # Skip an entry that was used since it was queued, unless the queue is new.
                    if_used_at = None if self.was_rebuilt else used_at
                    self.remove(oldest.hex(), if_used_at, evicting=True)
            elif self.was_rebuilt:
                break
            else:
                self._rebuild()
        self._total += growth
        return max_bytes is None or self._total <= max_bytes

    def _next_record(self) -> bytes:
        record, size = b"", _QUEUE_RECORD.size  # a short read does not mean that the queue is empty
        while len(record) < size:
            more = os.pread(self._fd, size - len(record), self._queue_offset + len(record))
            if not more:
                break
            record += more
        return record

    def withdraw(self, size: int) -> None:
        """Undo `admit` for an entry that will not be added."""
        self._total -= size

    def remove(self, key: str, if_used_at: int | None = None, *, evicting: bool = False) -> bool:
        location = self._local.locate(self._path(key))
        try:
            status = os.stat(location)
            if if_used_at not in (None, status.st_mtime_ns):
                return False
            if not evicting:
                os.unlink(location)
            elif not self._evict(location):
                return False
        except FileNotFoundError:
            return False
        self._total -= status.st_size
        return True

    def remove_all(self) -> bool:
        entries = self._entries()
        for entry in entries:
            files.remove_if_present(entry.path)
        self._is_valid = False
        os.ftruncate(self._fd, 0)
        return bool(entries)

    def _rebuild(self) -> None:
        """List all entries, and queue them by last use. This recurs when the queue runs empty."""
        self._total, queue, latest_plausible = 0, [], time.time() + 60
        for entry in self._entries():
            try:
                status = os.stat(entry.path)  # `entry.stat()` would keep every result alive
            except FileNotFoundError:
                continue
            if status.st_mtime > latest_plausible:
                mark_used(entry.path)  # a time in the future would prevent its eviction
            self._total += status.st_size
            queue.append((status.st_mtime_ns, bytes.fromhex(entry.name.removesuffix(self._suffix))))
        queue.sort()
        os.lseek(self._fd, 0, os.SEEK_SET)
        content = bytes(_HEADER_BYTES) + b"".join(_QUEUE_RECORD.pack(*record) for record in queue)
        files.write_all(self._fd, [content])
        os.ftruncate(self._fd, len(content))
        self._queue_offset = _HEADER_BYTES
        self._is_valid = self.was_rebuilt = True

    def _entries(self) -> list[os.DirEntry[str]]:
        entries = self._local.entries(self._folder)
        pattern = re.compile(f"[0-9a-f]{{{2 * KEY_BYTES}}}{re.escape(self._suffix)}")
        return [entry for entry in entries if pattern.fullmatch(entry.name) and entry.is_file()]

    def _folder_changed_at(self) -> int:
        try:
            if self._local.mount.is_local:
                return os.stat(self._local.locate(self._folder)).st_ctime_ns
            # `open` makes NFS ask the server, while `stat` may answer from the client's cache.
            with Descriptor(self._local.locate(self._folder), os.O_RDONLY) as folder:
                return os.fstat(folder.fd).st_ctime_ns
        except FileNotFoundError:
            return 0


def _with_checksum(state: bytes) -> bytes:
    return state + zlib.crc32(state).to_bytes(4, "little")
