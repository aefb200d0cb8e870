"""An `LruFolder` on a bucket.

An object's time cannot be updated, so a bounded folder records a hit by writing an empty `.used`
object, a mark, beside the entry. One listing then returns every entry's size and time of last use.
Hosts that put at the same time can exceed the size limit until the next put.
"""

import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from casstore._backends import tombstones
from casstore._backends.base import KEY_BYTES, LruFolder
from casstore._backends.bucket.changes import ManifestChange
from casstore._backends.bucket.client import CONCURRENCY, Client, Entry
from casstore._backends.bucket.conditions import Conditions
from casstore._runtime.memory import Data
from casstore._runtime.process import PerProcess
from casstore._runtime.threads import parallel_map

_USED = ".used"
_SECONDS_BETWEEN_MARKS = 60
_ONE_PAGE_ENTRIES = 500
_SECONDS_BETWEEN_LONG_LISTINGS = 30


@dataclass(eq=False)
class BucketLruFolder(LruFolder):
    client: Client
    conditions: Conditions

    def __post_init__(self) -> None:
        endings = f"{re.escape(self.suffix)}|{re.escape(_USED)}"
        self._file_pattern = re.compile(f".*/([0-9a-f]{{{2 * KEY_BYTES}}})({endings})")
        self._evicting = PerProcess(threading.Lock)
        self._queue: dict[str, int] = {}  # the size of each entry, least recently used first
        self._listed_at = 0.0
        # When this instance last used and last marked each entry. The uses break ties, because the
        # service's times are in whole seconds.
        self._uses: dict[str, float] = {}
        self._marks: dict[str, float] = {}

    def touch(self, key: str) -> None:
        if self.max_bytes is None:
            return
        self._uses[key] = now = time.monotonic()
        if key not in self._marks or now - self._marks[key] > _SECONDS_BETWEEN_MARKS:
            self._marks[key] = now
            with suppress(OSError):
                self.client.put_once(self._mark_path(key), b"")  # a hit must not wait for retries

    def put(self, key: str, pieces: Sequence[Data]) -> None:
        content = b"".join(pieces)
        if self.max_bytes is not None:
            self._make_room(key, len(content), self.max_bytes)
        with self.local.exclusively(f"name-{key[:2]}"):
            self._change(self.path_of(key)).replace(content, None, None)

    def _make_room(self, key: str, size: int, max_bytes: int) -> None:
        with self._evicting():
            is_old = time.monotonic() - self._listed_at > _SECONDS_BETWEEN_LONG_LISTINGS
            if is_old or len(self._queue) <= _ONE_PAGE_ENTRIES:
                self._rebuild_queue()
            self._queue.pop(key, None)
            excess, evicted = sum(self._queue.values()) + size - max_bytes, []
            for oldest, freed in self._queue.items():
                if excess <= 0:
                    break
                evicted.append(oldest)
                excess -= freed
            self._discard([path for old in evicted for path in self._files_of(old)])
            for old in evicted:
                del self._queue[old]
            self._queue[key], self._uses[key] = size, time.monotonic()

    def _rebuild_queue(self) -> None:
        sizes: dict[str, int] = {}
        used_at: dict[str, float] = {}
        self._listed_at = time.monotonic()
        for entry in self._listing():
            if match := self._file_pattern.fullmatch(entry.path):
                used_at[match[1]] = max(used_at.get(match[1], 0), entry.written_at)
                if match[2] == self.suffix:
                    sizes[match[1]] = entry.size
        self._discard([self._mark_path(key) for key in used_at.keys() - sizes.keys()])
        self._uses = {key: when for key, when in self._uses.copy().items() if key in sizes}
        self._marks = {key: when for key, when in self._marks.copy().items() if key in sizes}
        for key, marked_at in self._marks.copy().items():  # hits since the last mark count too
            used_at[key] += self._uses.get(key, marked_at) - marked_at
        order = sorted(sizes, key=lambda key: (used_at[key], self._uses.get(key, 0)))
        self._queue = {key: sizes[key] for key in order}

    def remove(self, key: str) -> bool:
        self._listed_at = 0.0
        with self.local.exclusively(f"name-{key[:2]}"):
            if exists := self._change(self.path_of(key)).delete(None):
                self._discard([self._mark_path(key)])
        return exists

    def clear(self) -> None:
        self._listed_at = 0.0
        paths = [at.path for at in self._listing() if self._file_pattern.fullmatch(at.path)]
        entries = [path for path in paths if path.endswith(self.suffix)]
        parallel_map(lambda path: self._change(path).delete(None), entries, CONCURRENCY)
        self._discard([path for path in paths if path.endswith(_USED)])

    def _listing(self) -> list[Entry]:
        entries = self.client.children(self.folder)
        return [at for at in entries if not tombstones.has_size_of_one(at.path, at.size)]

    def _change(self, path: str) -> ManifestChange:
        return ManifestChange(self.client, self.conditions, path, set())

    def _mark_path(self, key: str) -> str:
        return f"{self.folder}/{key}{_USED}"

    def _files_of(self, key: str) -> tuple[str, str]:
        return self.path_of(key), self._mark_path(key)

    def _discard(self, paths: list[str]) -> None:
        """Delete marks, or evict entries. If a request arrives late, that is one more eviction."""
        parallel_map(lambda path: self.client.delete(path, set()), paths, CONCURRENCY)
