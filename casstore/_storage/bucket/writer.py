"""Publishing in a bucket. A PUT is atomic, and durable once it is answered."""

import errno
import random
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from casstore._format.manifest import PREAMBLE_BYTES
from casstore._runtime.memory import Data
from casstore._storage import locks
from casstore._storage.base import Condition, Readable, Staged, Writer
from casstore._storage.bucket.client import RefusedError
from casstore._storage.staging import StagedFile, Staging, clear_dead_writers

if TYPE_CHECKING:
    from casstore._storage.bucket.storage import Bucket

_CONDITIONAL_TRIES = 10
_FIRST_PAUSE = 0.005


def _joined(pieces: Sequence[Data]) -> Data:
    return pieces[0] if len(pieces) == 1 else b"".join(pieces)


class _Held:
    """Goes from memory to the service, without touching the disk."""

    def __init__(self, pieces: Sequence[Data]) -> None:
        self.pieces = pieces

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.pieces = ()


class BucketWriter(Writer):
    def __init__(self, bucket: "Bucket") -> None:
        self._bucket = bucket
        self._client = bucket.client
        self._staging: Staging | None = None
        self._starting = threading.Lock()

    def close(self) -> None:
        if self._staging is not None:
            self._staging.close()

    @property
    def waits_for_each_file(self) -> bool:
        return True

    def create(self) -> StagedFile:
        with self._starting:
            if self._staging is None:
                with suppress(OSError):  # gc() is rare on a bucket, and runs on one host
                    list(clear_dead_writers(self._bucket.local, dry_run=False))
                self._staging = Staging(self._bucket.local)
        return self._staging.create()

    def seal(self, file: StagedFile) -> None:
        file.seal(sync=False)

    def stage(self, pieces: Sequence[Data]) -> _Held:
        return _Held(pieces)

    def add(self, file: Staged, path: str) -> None:
        if isinstance(file, _Held):
            self._client.put(path, _joined(file.pieces))
        else:
            assert isinstance(file, StagedFile)
            self.seal(file)
            self._client.put(path, Path(file.location))

    def adopt(self, file: Readable) -> None:
        """An object that can be seen is durable."""

    def flush(self) -> None:
        """Nothing is deferred."""

    def overwrite_durably(self, file: Staged, path: str) -> None:
        self.add(file, path)
        self._bucket.clear_suspicion(path)

    def remove(self, path: str) -> None:
        self._bucket.discard(path)

    def commit(
        self, name: str, path: str, pieces: Sequence[Data], condition: Condition | None
    ) -> None:
        content = _joined(pieces)
        if condition is not None:
            self._bucket.conditions.require_on_puts()
        # The lock only keeps this machine's cancelled writes from landing on later ones.
        with locks.changing_name(self._bucket.local, name):
            if condition is None:
                self._client.put(path, content)
                return
            for _ in self._tries(path):
                current = self._client.head(path)
                condition()
                with suppress(RefusedError):
                    self._client.put_if(path, content, current)
                    return
                if self._holds(path, content):  # the answer was lost, and the retry refused
                    return

    def _holds(self, path: str, manifest: Data) -> bool:
        """A manifest starts with a checksum that no other has."""
        if (file := self._bucket.open(path)) is None:
            return False
        with file:
            return file.read(0, min(file.size, PREAMBLE_BYTES)) == manifest[:PREAMBLE_BYTES]

    def delete(self, name: str, path: str, condition: Condition, *, any_version: bool) -> None:
        if not any_version:
            self._bucket.conditions.require_on_deletes()
        with locks.changing_name(self._bucket.local, name):
            if any_version:
                condition()
                self._client.delete(path)
                return
            for _ in self._tries(path):
                current = self._client.head(path)
                condition()
                if current is not None:
                    with suppress(RefusedError):
                        self._client.delete_if(current)
                        return

    def _tries(self, path: str) -> Iterator[None]:
        """S3 may refuse a request whose condition holds, if a rival one is in flight."""
        for attempt in range(_CONDITIONAL_TRIES):
            yield
            time.sleep(random.SystemRandom().uniform(0, _FIRST_PAUSE * 2**attempt))
        problem = "The service keeps refusing a request whose condition holds"
        raise OSError(errno.EBUSY, problem, f"{self._bucket.root}/{path}")
