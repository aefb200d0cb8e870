"""An `LruFolder` on a bucket.

An object cannot be touched, so a bounded folder records a hit in an empty object beside the entry.
A listing then gives every size and time of use. Hosts that put at once can overshoot the bound,
until the next put.
"""

import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from casstore._backends.base import KEY_BYTES, LruFolder
from casstore._backends.bucket.client import CONCURRENCY, Client
from casstore._runtime.memory import Data
from casstore._runtime.process import PerProcess
from casstore._runtime.threads import parallel_map

_USED = ".used"
_SECONDS_BETWEEN_MARKS = 60
_ONE_PAGE_ENTRIES = 500
_SECONDS_BETWEEN_LONG_LISTINGS = 30


class BucketLruFolder(LruFolder):
    def __init__(self, client: Client, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._client = client
        endings = f"{re.escape(self.suffix)}|{re.escape(_USED)}"
        self._own_file = re.compile(f".*/([0-9a-f]{{{2 * KEY_BYTES}}})({endings})")
        self._evicting = PerProcess(threading.Lock)
        self._line: dict[str, int] = {}  # the sizes, from the least recently used on
        self._listed_at = 0.0
        # This object's own uses. They order what the service's clock, in seconds, cannot.
        self._uses: dict[str, float] = {}
        self._marks: dict[str, float] = {}

    def touch(self, key: str) -> None:
        if self.max_bytes is None:
            return
        self._uses[key] = now = time.monotonic()
        if key not in self._marks or now - self._marks[key] > _SECONDS_BETWEEN_MARKS:
            self._marks[key] = now
            with suppress(OSError):
                self._client.put(self._mark_path(key), b"")

    def put(self, key: str, pieces: Sequence[Data]) -> None:
        content = b"".join(pieces)
        if self.max_bytes is not None:
            self._make_room(key, len(content), self.max_bytes)
        with self.local.exclusively(f"name-{key[:2]}"):
            self._client.put(self.path_of(key), content)

    def _make_room(self, key: str, size: int, max_bytes: int) -> None:
        with self._evicting():
            is_old = time.monotonic() - self._listed_at > _SECONDS_BETWEEN_LONG_LISTINGS
            if is_old or len(self._line) <= _ONE_PAGE_ENTRIES:
                self._line_up()
            self._line.pop(key, None)
            excess, evicted = sum(self._line.values()) + size - max_bytes, []
            for oldest, freed in self._line.items():
                if excess <= 0:
                    break
                evicted.append(oldest)
                excess -= freed
            self._discard([path for each in evicted for path in self._files_of(each)])
            for each in evicted:
                del self._line[each]
            self._line[key], self._uses[key] = size, time.monotonic()

    def _line_up(self) -> None:
        sizes: dict[str, int] = {}
        used_at: dict[str, float] = {}
        self._listed_at = time.monotonic()
        for entry in self._client.children(self.folder):
            if own := self._own_file.fullmatch(entry.path):
                used_at[own[1]] = max(used_at.get(own[1], 0), entry.written_at)
                if own[2] == self.suffix:
                    sizes[own[1]] = entry.size
        self._discard([self._mark_path(each) for each in used_at.keys() - sizes.keys()])
        self._uses = {each: at for each, at in self._uses.copy().items() if each in sizes}
        self._marks = {each: at for each, at in self._marks.copy().items() if each in sizes}
        for each, marked_at in self._marks.copy().items():  # hits since the last mark count too
            used_at[each] += self._uses.get(each, marked_at) - marked_at
        order = sorted(sizes, key=lambda each: (used_at[each], self._uses.get(each, 0)))
        self._line = {each: sizes[each] for each in order}

    def remove(self, key: str) -> bool:
        self._listed_at = 0.0
        with self.local.exclusively(f"name-{key[:2]}"):
            if found := self._client.head(self.path_of(key)) is not None:
                self._discard(list(self._files_of(key)))
        return found

    def clear(self) -> None:
        self._listed_at = 0.0
        paths = (entry.path for entry in self._client.children(self.folder))
        self._discard(list(filter(self._own_file.fullmatch, paths)))

    def _mark_path(self, key: str) -> str:
        return f"{self.folder}/{key}{_USED}"

    def _files_of(self, key: str) -> tuple[str, str]:
        return self.path_of(key), self._mark_path(key)

    def _discard(self, paths: list[str]) -> None:
        parallel_map(self._client.delete, paths, CONCURRENCY)
