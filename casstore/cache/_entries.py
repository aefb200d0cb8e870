"""The entries of one namespace, by digest. All of it blocks, and none of it calls user code."""

import logging
import operator
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from casstore._engine import loading, saving
from casstore._engine.flatten import Flattened
from casstore._engine.parts import Parts
from casstore._engine.requests import Request
from casstore._format import names
from casstore._format.digests import digest_of
from casstore._runtime.task import uncancellable
from casstore._storage.files import File
from casstore._storage.staging import clear_dead_writers
from casstore.cache import _ledger
from casstore.cache._keys import DIGEST_BYTES
from casstore.cache._ledger import SUFFIX, Ledger, mark_used
from casstore.cache._reading import FIRST_READ_BYTES, UnusualError, decode, read_large
from casstore.errors import CorruptError, FormatError, LimitError, NotFoundError

MISS: Any = object()

_UNREADABLE = (CorruptError, FormatError, LimitError)

_log = logging.getLogger("casstore.cache")


def check_max_bytes(max_bytes: Any) -> int | None:
    if max_bytes is None:
        return None
    if isinstance(max_bytes, bool) or not hasattr(max_bytes, "__index__"):
        raise TypeError(f"max_bytes is an int or None, not {max_bytes!r}")
    if max_bytes < 0:
        raise ValueError(f"max_bytes cannot be negative, as {max_bytes} is: None means no limit")
    return operator.index(max_bytes)


class Entries:
    def __init__(self, parts: Parts, namespace: str, max_bytes: int | None) -> None:
        self.parts = parts
        self.namespace = names.check_name(namespace)
        self.max_bytes = check_max_bytes(max_bytes)
        self.hits = self.misses = 0
        # Nobody arrives at this segment by chance, so all that is below it is the cache's own.
        segment = f"cache-{digest_of(names.encode_text(namespace))[:16]}"
        self.claims_lock = f"{segment}-claims"
        self._ledger_lock = segment
        self._prefix = f"{namespace}/{segment}/"
        self._encoded_prefix = names.encode_text(self._prefix)
        self._folder = names.folder_of(f"{namespace}/{segment}")
        self._location = parts.storage.local.locate(self._folder)
        self._durable = parts.durable
        self._swept = False
        if names.is_hashed(names.path_of(self._prefix + "00" * DIGEST_BYTES)):
            raise LimitError(f"the namespace {namespace[:40]!r}... is too long to be a path")

    def count(self, value: Any) -> Any:
        if value is MISS:
            self.misses += 1
        else:
            self.hits += 1
        return value

    def read(self, digest: str, request: Request | None = None, *, is_use: bool = True) -> Any:
        """The value, or `MISS`."""
        location = f"{self._location}/{digest}{SUFFIX}"
        is_use = is_use and not self.parts.read_only
        if request is None:
            fd, name = -1, self._encoded_prefix + digest.encode()
            try:
                # A `File` would cost a fifth of a small hit. Unpacked, so Ctrl-C leaks nothing.
                (fd,) = map(os.open, (location,), (os.O_RDONLY,))
                if len(data := os.read(fd, FIRST_READ_BYTES)) < FIRST_READ_BYTES:
                    value = decode(data, name, self.parts.verify)
                else:
                    with File(location, location) as file:
                        value = read_large(file, name, self.parts.verify)
                if is_use:
                    mark_used(fd)
                return value
            except FileNotFoundError:
                return MISS
            except (UnusualError, OSError, *_UNREADABLE):
                request = Request()
            finally:
                if fd >= 0:
                    os.close(fd)
        try:
            [value] = loading.load_many(self.parts, [self._prefix + digest], request)
        except NotFoundError:
            return MISS
        except (OSError, *_UNREADABLE) as error:
            _log.warning("an entry of the cache %r cannot be read: %s", self.namespace, error)
            return MISS
        if is_use:
            mark_used(location)
        return value

    def read_if_cached(self, digest: str) -> Any:
        """A small, sound entry, if it can be had without waiting for the disk. Or else `MISS`."""
        path = f"{self._folder}/{digest}{SUFFIX}"
        if (data := self.parts.storage.local.read_if_cached(path, FIRST_READ_BYTES)) is None:
            return MISS
        name = self._encoded_prefix + digest.encode()
        try:
            value = decode(data, name, self.parts.verify, may_block=False)
        except (UnusualError, *_UNREADABLE):
            return MISS
        if not self.parts.read_only:
            mark_used(self.parts.storage.local.locate(path))
        return value

    def write(self, digest: str, flattened: Flattened) -> bool:
        """Says whether it was stored. If not, the key's older value must not be served either."""
        try:
            self._publish(digest, flattened)
        except (OSError, LimitError) as error:
            with suppress(OSError):
                self.remove(digest)
            if self.max_bytes != 0:
                message = f"casstore's cache {self.namespace!r} did not store an entry: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            return False
        return True

    def _publish(self, digest: str, flattened: Flattened) -> None:
        directory = self.parts.storage.local
        self.parts.require_writable()
        self._require_room(flattened.nbytes)
        # The syncs are done here, outside the lock, so that writers overlap them.
        with directory.writer(durable=False) as writer:
            with saving.self_contained(self._prefix + digest, flattened) as pieces:
                self._require_room(size := sum(map(len, pieces)))
                file = writer.stage(pieces)
            with file:
                mark_used(file.fd)
                file.seal(sync=self._durable)
            with _ledger.changing(directory, self._folder, self._ledger_lock) as ledger:
                ledger.admit(digest, size, self.max_bytes)
                writer.replace(file, f"{self._folder}/{digest}{SUFFIX}")
        if self._durable:
            directory.sync([self._folder])
        if self.max_bytes is not None and (ledger.recounted or not self._swept):
            self._sweep()

    def _require_room(self, size: int) -> None:
        if self.max_bytes is not None and size > self.max_bytes:
            raise LimitError(f"it needs {size:,} bytes, and max_bytes is {self.max_bytes:,}")

    def _sweep(self) -> None:
        """A bounded cache cannot count on `gc()` to remove what killed writers left."""
        self._swept = True
        if not self.parts.storage.local.mount.lock_hazard:
            with suppress(OSError):
                list(clear_dead_writers(self.parts.storage.local, dry_run=False))

    def remove(self, digest: str) -> bool:
        return self._remove(lambda ledger: ledger.remove(digest))

    def clear(self) -> None:
        self._remove(Ledger.remove_all)

    def _remove(self, remove: Callable[[Ledger], bool]) -> bool:
        self.parts.require_writable()
        with _ledger.changing(self.parts.storage.local, self._folder, self._ledger_lock) as ledger:
            removed = remove(ledger)
        if removed and self._durable:
            with uncancellable():
                self.parts.storage.local.sync([self._folder])
        return removed
