"""An `LruFolder` on a file system.

The entries' files are the truth, and their modification times say when each was last used. The
ledger spares a put from listing them. It lives in the folder's lock file and is never synced:
whenever it may be wrong, it is made again.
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

_STATE = struct.Struct("<qQq")  # total bytes, offset of the next in line, the folder's change time
_IN_LINE = struct.Struct(f"<q{KEY_BYTES}s")  # time of last use, key
_HEADER_BYTES = _STATE.size + 4


class LocalLruFolder(LruFolder):
    _swept = False

    def touch(self, key: str) -> None:
        mark_used(self.local.locate(self.path_of(key)))

    def put(self, key: str, pieces: Sequence[Data]) -> None:
        staging = Staging(self.local)
        try:
            # The syncs are outside the lock, so that writers overlap them.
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
        # A bounded folder cannot count on `gc()` to remove what killed writers left.
        if self.max_bytes is not None and (ledger.recounted or not self._swept):
            self._swept = True
            if not self.local.mount.lock_hazard:
                with suppress(OSError):
                    clear_dead_writers(self.local)

    def remove(self, key: str) -> bool:
        return self._remove(lambda ledger: ledger.remove(key))

    def clear(self) -> None:
        self._remove(_Ledger.remove_all)

    def evict(self, location: str) -> bool:
        """Unlink an entry to make room, unless it has to stay."""
        os.unlink(location)
        return True

    @contextmanager
    def _changing(self) -> "Iterator[_Ledger]":
        with self.local.exclusively(self.lock_name) as lock:
            yield (ledger := _Ledger(self, lock.fd))
            ledger.settle()

    def _remove(self, remove: "Callable[[_Ledger], bool]") -> bool:
        with self._changing() as ledger:
            removed = remove(ledger)
        if removed and self.durable:
            with uncancellable():
                self.local.sync([self.folder])
        return removed


class _Ledger:
    """One change, under the folder's lock. A crash or an error before `settle` leaves it void."""

    def __init__(self, owner: LocalLruFolder, fd: int) -> None:
        self._local, self._evict = owner.local, owner.evict
        self._folder, self._suffix, self._path = owner.folder, owner.suffix, owner.path_of
        self._fd = fd
        self._total, self._next = 0, _HEADER_BYTES
        self._known = False
        self.recounted = False
        header = os.pread(fd, _HEADER_BYTES, 0)
        if len(header) == _HEADER_BYTES and header == _with_checksum(header[: _STATE.size]):
            self._total, self._next, changed_at = _STATE.unpack_from(header)
            # It differs after a power cut, a copy of the store, or a change from outside the cache.
            self._known = changed_at == self._folder_changed_at()
            os.pwrite(fd, bytes(_HEADER_BYTES), 0)

    def settle(self) -> None:
        if self._known:
            state = _STATE.pack(self._total, self._next, self._folder_changed_at())
            os.pwrite(self._fd, _with_checksum(state), 0)

    def admit(self, key: str, size: int, max_bytes: int | None) -> bool:
        """Count an entry that is about to be put in place, evict for it, and say if it fits."""
        if not self._known and max_bytes is not None:
            self._recount()
        if not self._known:
            return True
        growth = size - (self._local.size(self._path(key)) or 0)
        while max_bytes is not None and self._total + growth > max_bytes:
            if len(record := self._next_record()) == _IN_LINE.size:
                self._next += _IN_LINE.size
                used_at, oldest = _IN_LINE.unpack(record)
                if oldest.hex() != key:
                    # After a rescan, evict even entries that were just read.
                    self.remove(oldest.hex(), None if self.recounted else used_at, evicting=True)
            elif self.recounted:
                break
            else:
                self._recount()
        self._total += growth
        return max_bytes is None or self._total <= max_bytes

    def _next_record(self) -> bytes:
        record = b""  # a short read must not pass for the end of the line
        while more := os.pread(self._fd, _IN_LINE.size - len(record), self._next + len(record)):
            if len(record := record + more) == _IN_LINE.size:
                break
        return record

    def withdraw(self, size: int) -> None:
        """Take back an admission."""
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
        self._known = False
        os.ftruncate(self._fd, 0)
        return bool(entries)

    def _recount(self) -> None:
        """List and sort every entry. The next recount is as many evictions or hits away."""
        self._total, line, soon = 0, [], time.time() + 60
        for entry in self._entries():
            try:
                status = os.stat(entry.path)  # `entry.stat()` would keep every result alive
            except FileNotFoundError:
                continue
            if status.st_mtime > soon:
                mark_used(entry.path)  # or a wrong clock would keep it for good
            self._total += status.st_size
            line.append((status.st_mtime_ns, bytes.fromhex(entry.name.removesuffix(self._suffix))))
        line.sort()
        os.lseek(self._fd, 0, os.SEEK_SET)
        content = bytes(_HEADER_BYTES) + b"".join(_IN_LINE.pack(*each) for each in line)
        files.write_all(self._fd, [content])
        os.ftruncate(self._fd, len(content))
        self._next = _HEADER_BYTES
        self._known = self.recounted = True

    def _entries(self) -> list[os.DirEntry[str]]:
        found = self._local.entries(self._folder)
        own = re.compile(f"[0-9a-f]{{{2 * KEY_BYTES}}}{re.escape(self._suffix)}")
        return [entry for entry in found if own.fullmatch(entry.name) and entry.is_file()]

    def _folder_changed_at(self) -> int:
        try:
            # Opening it makes NFS ask the server, where `stat` would answer from a cache.
            with Descriptor(self._local.locate(self._folder), os.O_RDONLY) as folder:
                return os.fstat(folder.fd).st_ctime_ns
        except FileNotFoundError:
            return 0


def _with_checksum(state: bytes) -> bytes:
    return state + zlib.crc32(state).to_bytes(4, "little")
