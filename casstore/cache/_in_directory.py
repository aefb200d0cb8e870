"""A cache's entries as files. A ledger bounds them, and a hit takes the shortest way."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from casstore._engine import saving
from casstore._engine.flatten import Flattened
from casstore._engine.parts import Parts
from casstore._engine.requests import Request
from casstore._format import names
from casstore._runtime.task import uncancellable
from casstore._storage.files import File
from casstore._storage.ledger import Ledger, changing, mark_used
from casstore._storage.staging import clear_dead_writers
from casstore.cache._entries import MISS, SUFFIX, UNREADABLE, Entries
from casstore.cache._reading import FIRST_READ_BYTES, UnusualError, decode, read_large


class DirectoryEntries(Entries):
    def __init__(self, parts: Parts, namespace: str, max_bytes: int | None) -> None:
        super().__init__(parts, namespace, max_bytes)
        self._directory = parts.storage.local
        self._encoded_prefix = names.encode_text(self._prefix)
        self._location = self._directory.locate(self._folder)
        self._swept = False

    def read(self, digest: str, request: Request | None = None, *, is_use: bool = True) -> Any:
        if request is None:
            location = f"{self._location}/{digest}{SUFFIX}"
            fd, name = -1, self._encoded_prefix + digest.encode()
            try:
                # A `File` would cost a fifth of a small hit. Unpacked, so Ctrl-C leaks nothing.
                (fd,) = map(os.open, (location,), (os.O_RDONLY,))
                if len(data := os.read(fd, FIRST_READ_BYTES)) < FIRST_READ_BYTES:
                    value = decode(data, name, self.parts.verify)
                else:
                    with File(location, location) as file:
                        value = read_large(file, name, self.parts.verify)
                if is_use and not self.parts.read_only:
                    mark_used(fd)
                return value
            except FileNotFoundError:
                return MISS
            except (UnusualError, OSError, *UNREADABLE):
                pass
            finally:
                if fd >= 0:
                    os.close(fd)
        return super().read(digest, request, is_use=is_use)

    def read_if_cached(self, digest: str) -> Any:
        if (data := self._directory.read_if_cached(self._path(digest), FIRST_READ_BYTES)) is None:
            return MISS
        name = self._encoded_prefix + digest.encode()
        try:
            value = decode(data, name, self.parts.verify, may_block=False)
        except (UnusualError, *UNREADABLE):
            return MISS
        if not self.parts.read_only:
            self._mark_used(digest)
        return value

    def _mark_used(self, digest: str) -> None:
        mark_used(f"{self._location}/{digest}{SUFFIX}")

    def _publish(self, digest: str, flattened: Flattened) -> None:
        # The syncs are done here, outside the lock, so that writers overlap them.
        with self._directory.writer(durable=False) as writer:
            with saving.self_contained(self._prefix + digest, flattened) as pieces:
                self._require_room(size := sum(map(len, pieces)))
                file = writer.stage(pieces)
            with file:
                mark_used(file.fd)
                file.seal(sync=self.parts.durable)
            with self._changing() as ledger:
                ledger.admit(digest, size, self.max_bytes)
                writer.replace(file, self._path(digest))
        if self.parts.durable:
            self._directory.sync([self._folder])
        if self.max_bytes is not None and (ledger.recounted or not self._swept):
            self._sweep()

    def _sweep(self) -> None:
        """A bounded cache cannot count on `gc()` to remove what killed writers left."""
        self._swept = True
        if not self._directory.lock_hazard:
            with suppress(OSError):
                list(clear_dead_writers(self._directory, dry_run=False))

    def remove(self, digest: str) -> bool:
        return self._remove(lambda ledger: ledger.remove(digest))

    def clear(self) -> None:
        self._remove(Ledger.remove_all)

    def _remove(self, remove: Callable[[Ledger], bool]) -> bool:
        self.parts.require_writable()
        with self._changing() as ledger:
            removed = remove(ledger)
        if removed and self.parts.durable:
            with uncancellable():
                self._directory.sync([self._folder])
        return removed

    def _changing(self) -> AbstractContextManager[Ledger]:
        return changing(self._directory, self._folder, SUFFIX, self._segment)
