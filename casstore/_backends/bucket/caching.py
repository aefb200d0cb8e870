"""A `Bucket` subclass that keeps copies of chunks in a bounded cache on the local disk.

A chunk is checked before it enters the cache, and its path is derived from its content, so a copy
never becomes stale. Copies are not synced. A damaged copy is removed when a read detects it.

A deleted file keeps its disk space while it is open or mapped. So each reader holds a shared lock
on its copy, and eviction skips locked copies. A chunk that does not fit is served from memory.
"""

import errno
import os
import stat
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from functools import cache

from casstore._backends import base
from casstore._backends.base import InMemory, LruFolder
from casstore._backends.bucket.backend import Bucket
from casstore._backends.ledger import LocalLruFolder
from casstore._backends.local import LocalFolder
from casstore._format.digests import SUFFIXES, digest_of, parse_path
from casstore._runtime import files
from casstore._runtime.files import Descriptor, File, Readable
from casstore._runtime.jobs import shielded
from casstore._runtime.locks import try_lock

_ID_DIGITS = 8
_PATIENCE_SECONDS = 30  # how long to wait for another process's download, in case it is suspended


class _CachedFile(File):
    def __init__(self, copies: LruFolder, key: str, label: str) -> None:
        super().__init__(copies.local.locate(copies.path_of(key)), label)
        if not (try_lock(self.fd, shared=True) and os.fstat(self.fd).st_nlink):
            self.release()
            raise FileNotFoundError(errno.ENOENT, "The cached chunk was evicted", self.local_path)
        self._copies, self._key = copies, key
        files.mark_used(self.fd)
        # Refer to the descriptor, because the cache's folder may be deleted at any time.
        self.local_path = files.descriptor_path(self.fd)

    def mark_damaged(self) -> None:
        with suppress(OSError):
            shielded(lambda: self._copies.remove(self._key))


class _ChunkCache(LocalLruFolder):
    """The cached chunks. The size limit includes copies that are open or being written."""

    def evict(self, location: str) -> bool:
        # NFS grants an exclusive lock only on a file that is open for writing.
        flags = os.O_RDWR if os.access(location, os.W_OK) else os.O_RDONLY
        with Descriptor(location, flags) as file:
            return try_lock(file.fd) and super().evict(location)

    def keep(self, key: str, data: bytes, label: str) -> _CachedFile | None:
        """Add a chunk to the cache and open it. Return None if there is no room."""
        # Write under a random key first. If this process is killed, that entry is later evicted.
        draft_key = os.urandom(base.KEY_BYTES).hex()
        draft, final = (self.local.locate(self.path_of(name)) for name in (draft_key, key))
        with ExitStack() as on_failure:
            with self._changing() as ledger:
                self.local.make_folder(self.folder)
                if not ledger.admit(draft_key, len(data), self.max_bytes):
                    ledger.withdraw(len(data))
                    return None
                file = on_failure.enter_context(Descriptor(draft, os.O_RDWR | os.O_CREAT))
                on_failure.callback(files.discard, draft)
                with suppress(OSError):  # in case the folder is another user's, and open to all
                    os.fchmod(file.fd, stat.S_IRUSR | stat.S_IWUSR)
                try_lock(file.fd, shared=True)  # shared, since a forked child may inherit the lock
                os.ftruncate(file.fd, len(data))
            self.local.share(file)
            files.write_all(file.fd, [data])
            with self._changing() as ledger:
                file.close()  # NFS reports write errors here
                if os.path.exists(final):  # a replaced file would keep its space but not be counted
                    ledger.remove(draft_key)
                else:
                    os.rename(draft, final)
                on_failure.pop_all()
                return _CachedFile(self, key, label)


class CachedBucket(Bucket):
    """A bucket whose chunks are read through the cache in `folder`. Other stores may share it."""

    cache_bytes: int

    def __init__(self, root: str, folder: str, max_bytes: int) -> None:
        super().__init__(root, folder)
        self.cache_bytes = max_bytes
        local = LocalFolder(folder, cache=folder)
        self._copies = _ChunkCache(local, "chunks", ".chunk", "chunks", max_bytes, False)
        with suppress(OSError):  # an earlier release may have left these open to all
            local.make_private("chunks")
            self.local.make_private("tmp")

    def drop_cached_except(self, digests: Collection[str]) -> None:
        wanted = cache(lambda: set(map(self._stem, digests)))  # most caches have nothing of ours

        def is_unwanted(key: str) -> bool:
            return key.startswith(self.id[:_ID_DIGITS]) and key[:-1] not in wanted()

        try:
            self._copies.remove_where(is_unwanted)
        except OSError as error:
            message = f"casstore cannot remove deleted chunks from {self._copies.local.root}"
            warnings.warn(f"{message}: {error}", RuntimeWarning, stacklevel=1)

    def open_cached(
        self, paths: Sequence[str], first_bytes: int, check: Callable[[Readable], None] | None
    ) -> Readable | None:
        if (copy := self._open_copy(paths)) is not None or check is None:
            return copy or self.open_first(paths, first_bytes)
        return shielded(lambda: self._download(paths, first_bytes, check))

    def _download(
        self, paths: Sequence[str], first_bytes: int, check: Callable[[Readable], None]
    ) -> Readable | None:
        with ExitStack() as stack:
            if first_bytes <= self.cache_bytes:
                with suppress(OSError):  # the threads and processes of a host share one download
                    name = f"download-{self._key(min(paths))[-4:-1]}"
                    lock = stack.enter_context(self._copies.local.lock(name))
                    lock.take(time.monotonic() + _PATIENCE_SECONDS)
            if (copy := self._open_copy(paths)) is not None:
                return copy
            if (file := self.open_first(paths, first_bytes)) is None:
                return None
            with file:
                check(file)
                data = file.read(0, file.size)
            return self._keep(data, file.label) or InMemory(data, file.label)

    def _keep(self, data: bytes, path: str) -> Readable | None:
        try:
            if len(data) <= self.cache_bytes:
                return self._copies.keep(self._key(path), data, path)
        except OSError as error:
            message = (
                f"casstore cannot cache chunks in {self._copies.local.root} ({error.strerror}), "
                "so every read downloads them. Set CASSTORE_CACHE_DIR to use another folder"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None

    def _open_copy(self, paths: Sequence[str]) -> Readable | None:
        for path in paths:
            with suppress(OSError):
                return _CachedFile(self._copies, self._key(path), path)
        return None

    def _key(self, path: str) -> str:
        """Return a copy's key. It shows the store, the chunk and the encoding, in this order."""
        digest, suffix = parse_path(path) or (path, "")
        return f"{self._stem(digest)}{SUFFIXES.index(suffix)}"

    def _stem(self, digest: str) -> str:
        stem = self.id[:_ID_DIGITS] + digest_of(f"{self.id}/{digest}".encode())
        return stem[: 2 * base.KEY_BYTES - 1]
