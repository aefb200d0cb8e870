"""A bucket's chunks, read through a bounded cache on this machine's disk.

A chunk is checked before it enters the cache, and its address says what it holds, so a copy never
goes stale. Copies are not synced: one that is found damaged is fetched again.
"""

import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress

from casstore._format import digests
from casstore._format.tree import Chunk
from casstore._runtime.budget import BUFFER_BYTES
from casstore._runtime.process import PerProcess, descriptor_share
from casstore._runtime.threads import parallel_map
from casstore._storage import ledger
from casstore._storage.base import Storage
from casstore._storage.bucket.storage import Bucket
from casstore._storage.content import Content
from casstore._storage.directory import Directory
from casstore._storage.files import File, InMemory
from casstore._storage.objects import MissingChunkError, ObjectFile, Objects
from casstore._storage.staging import clear_dead_writers
from casstore.errors import CorruptError

_FOLDER = "chunks"
_SUFFIX = ".chunk"
_LEAST_OPEN = 16

_downloading = PerProcess(weakref.WeakValueDictionary[str, threading.Lock])
_joining = PerProcess(threading.Lock)


class _DamagedObjectError(CorruptError):
    """The damage is in the bucket, and not in a copy."""


class CachedChunks(Objects):
    def __init__(self, bucket: Storage, tree: str, *, compress: bool, verify: bool) -> None:
        assert isinstance(bucket, Bucket)
        super().__init__(bucket, tree, compress=compress, verify=verify)
        self._bucket = bucket
        self._cache = Directory(bucket.cache_folder)
        self._likely_suffix = digests.RAW
        self._swept = False
        self.room = bucket.cache_bytes // 2
        # An open copy keeps its space after it is evicted.
        self.most_open = max(_LEAST_OPEN, min(self.most_open, self.room // BUFFER_BYTES // 2))

    def open(self, digest: str, size: int) -> Content:
        return self.require(digest, self._fetch(self._in_likely_order(digest), size))

    def find(
        self, digest: str, size: int | None = None, *, first_bytes: int | None = None
    ) -> Content | None:
        """In the bucket itself."""
        return self._first_of(self._in_likely_order(digest), size, first_bytes)

    def _in_likely_order(self, digest: str) -> list[ObjectFile]:
        """Chunks come in runs of one encoding, and each wrong guess costs a request."""
        return sorted(self.candidates(digest), key=lambda at: at.suffix != self._likely_suffix)

    def _first_of(
        self, candidates: list[ObjectFile], size: int | None, first_bytes: int | None
    ) -> Content | None:
        if (content := super()._first_of(candidates, size, first_bytes)) is not None:
            self._likely_suffix = content.suffix
        return content

    def open_for_parts(self, digest: str, size: int) -> Content:
        copy = self._open_copy(self.candidates(digest), size)
        return copy or self.require(digest, self.find(digest, size, first_bytes=0))

    def raw_files(self, chunks: Sequence[Chunk]) -> Iterator[str | None]:
        def fetch(chunk: Chunk) -> Content | None:
            if chunk.size > self._bucket.cache_bytes:
                return None
            return self._fetch(self.candidates(chunk.digest)[:1], chunk.size)

        step = descriptor_share(one_in=16, at_most=self.storage.min_width)
        for start in range(0, len(chunks), step):
            for content in parallel_map(fetch, chunks[start : start + step], step):
                # By its descriptor, since another process may evict it before it is opened again.
                file = content and content.file
                yield f"/proc/self/fd/{file.fd}" if isinstance(file, File) else None
                if file:
                    file.release()

    def drop_damaged_copies(self, error: CorruptError, among: Iterable[Chunk]) -> bool:
        wanted = {chunk.digest for chunk in among}
        in_bucket = isinstance(error, MissingChunkError | _DamagedObjectError)
        if in_bucket or not any(digest in str(error) for digest in wanted):
            return False
        # All of them: a power cut damages many at once, and the caller tries only once more.
        with suppress(OSError), self._changing() as copies:
            for at in (at for digest in wanted for at in self.candidates(digest)):
                copies.remove(self._key(at))
        return True

    def _key(self, at: ObjectFile) -> str:
        return digests.digest_of(f"{self._bucket.id}/{at.path}".encode())[: 2 * ledger.KEY_BYTES]

    def _open_copy(self, candidates: list[ObjectFile], size: int) -> Content | None:
        for at in candidates:
            with suppress(OSError, CorruptError):  # the next download takes its place
                file = File(self._cache.locate(_path(self._key(at))), at.path)
                ledger.mark_used(file.fd)
                return Content(file, at.digest, at.suffix, size)
        return None

    def _fetch(self, candidates: list[ObjectFile], size: int) -> Content | None:
        if (copy := self._open_copy(candidates, size)) is not None:
            return copy
        with _joining():
            turn = _downloading().setdefault(candidates[0].digest, threading.Lock())
        with turn:
            return self._open_copy(candidates, size) or self._download(candidates, size)

    def _download(self, candidates: list[ObjectFile], size: int) -> Content | None:
        try:
            return self._download_once(candidates, size)
        except CorruptError:
            pass  # it may have been spoiled on the way
        try:
            return self._download_once(candidates, size)
        except CorruptError as error:
            raise _DamagedObjectError(str(error)) from None

    def _download_once(self, candidates: list[ObjectFile], size: int) -> Content | None:
        if (content := self._first_of(candidates, size, size)) is None:
            return None
        at = ObjectFile(content.file.label, content.digest, content.suffix)
        with content:
            content.check()
            data = content.file.read(0, content.file.size)
        if len(data) <= self._bucket.cache_bytes:
            self._keep(at, data)
        return self._open_copy([at], size) or Content(InMemory(data, at.path), at.digest, at.suffix)

    def _keep(self, at: ObjectFile, data: bytes) -> None:
        key = self._key(at)
        try:
            os.makedirs(self._cache.root, 0o700, exist_ok=True)
            if not self._swept:
                self._swept = True
                list(clear_dead_writers(self._cache, dry_run=False))
            with self._cache.writer(durable=False) as writer:
                with writer.stage([data]) as file:
                    ledger.mark_used(file.fd)
                    writer.seal(file)
                with self._changing() as copies:
                    copies.admit(key, len(data), self._bucket.cache_bytes)
                    writer.replace(file, _path(key))
        except OSError as error:
            message = f"casstore cannot cache chunks in {self._cache.root}: {error.strerror}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _changing(self) -> AbstractContextManager[ledger.Ledger]:
        return ledger.changing(self._cache, _FOLDER, _SUFFIX, _FOLDER)


def _path(key: str) -> str:
    return f"{_FOLDER}/{key}{_SUFFIX}"
