"""A cache's entries as objects.

An object cannot be touched, so a bounded cache records a hit in an empty object beside the entry.
A listing then gives every size and time of use. Hosts that put at once can overshoot the bound,
until the next put.
"""

import re
import threading
import time
from contextlib import suppress

from casstore._engine import saving
from casstore._engine.flatten import Flattened
from casstore._engine.parts import Parts
from casstore._runtime.process import PerProcess
from casstore._runtime.threads import parallel_map
from casstore._storage.bucket.storage import Bucket
from casstore.cache._entries import SUFFIX, Entries
from casstore.cache._keys import DIGEST_BYTES
from casstore.errors import NotFoundError

_USED = ".used"
_OWN_FILE = re.compile(rf"([0-9a-f]{{{2 * DIGEST_BYTES}}})({re.escape(SUFFIX)}|{re.escape(_USED)})")
_SECONDS_BETWEEN_MARKS = 60
_ONE_PAGE_ENTRIES = 500
_SECONDS_BETWEEN_LONG_LISTINGS = 30


class BucketEntries(Entries):
    def __init__(self, parts: Parts, namespace: str, max_bytes: int | None) -> None:
        super().__init__(parts, namespace, max_bytes)
        assert isinstance(parts.storage, Bucket)
        self._client = parts.storage.client
        self._evicting = PerProcess(threading.Lock)
        self._line: dict[str, int] = {}  # the sizes, from the least recently used on
        self._listed_at = 0.0
        # This object's own uses. They order what the service's clock, in seconds, cannot.
        self._uses: dict[str, float] = {}
        self._marks: dict[str, float] = {}

    def _mark_used(self, digest: str) -> None:
        if self.max_bytes is None:
            return
        self._uses[digest] = now = time.monotonic()
        if digest not in self._marks or now - self._marks[digest] > _SECONDS_BETWEEN_MARKS:
            self._marks[digest] = now
            with suppress(OSError):
                self._client.put(self._mark_path(digest), b"")

    def _publish(self, digest: str, flattened: Flattened) -> None:
        with saving.self_contained(name := self._prefix + digest, flattened) as pieces:
            content = b"".join(pieces)
        self._require_room(len(content))
        if self.max_bytes is not None:
            self._make_room(digest, len(content), self.max_bytes)
        with self.parts.writer() as writer:
            self.parts.manifests.commit(writer, name, [content], True, None)

    def _make_room(self, digest: str, size: int, max_bytes: int) -> None:
        with self._evicting():
            is_old = time.monotonic() - self._listed_at > _SECONDS_BETWEEN_LONG_LISTINGS
            if is_old or len(self._line) <= _ONE_PAGE_ENTRIES:
                self._line_up()
            self._line.pop(digest, None)
            excess, evicted = sum(self._line.values()) + size - max_bytes, []
            for oldest, freed in self._line.items():
                if excess <= 0:
                    break
                evicted.append(oldest)
                excess -= freed
            self._discard([path for each in evicted for path in self._files_of(each)])
            for each in evicted:
                del self._line[each]
            self._line[digest], self._uses[digest] = size, time.monotonic()

    def _line_up(self) -> None:
        sizes: dict[str, int] = {}
        used_at: dict[str, float] = {}
        self._listed_at = time.monotonic()
        for entry in self._client.children(self._folder)[1]:
            if own := _OWN_FILE.fullmatch(entry.path.rpartition("/")[2]):
                used_at[own[1]] = max(used_at.get(own[1], 0), entry.written_at)
                if own[2] == SUFFIX:
                    sizes[own[1]] = entry.size
        self._discard([self._mark_path(each) for each in used_at.keys() - sizes.keys()])
        self._uses = {each: at for each, at in self._uses.copy().items() if each in sizes}
        self._marks = {each: at for each, at in self._marks.copy().items() if each in sizes}
        for each, marked_at in self._marks.copy().items():  # hits since the last mark count too
            used_at[each] += self._uses.get(each, marked_at) - marked_at
        order = sorted(sizes, key=lambda each: (used_at[each], self._uses.get(each, 0)))
        self._line = {each: sizes[each] for each in order}

    def remove(self, digest: str) -> bool:
        self._listed_at = 0.0
        with self.parts.writer() as writer:
            try:
                self.parts.manifests.remove(writer, self._prefix + digest, None)
            except NotFoundError:
                return False
        self._client.delete(self._mark_path(digest))
        return True

    def clear(self) -> None:
        self.parts.require_writable()
        self._listed_at = 0.0
        paths = self.parts.storage.children(self._folder)[1]
        self._discard([path for path in paths if _OWN_FILE.fullmatch(path.rpartition("/")[2])])

    def _mark_path(self, digest: str) -> str:
        return f"{self._folder}/{digest}{_USED}"

    def _files_of(self, digest: str) -> tuple[str, str]:
        return self._path(digest), self._mark_path(digest)

    def _discard(self, paths: list[str]) -> None:
        parallel_map(self._client.delete, paths, self.parts.io_width())
