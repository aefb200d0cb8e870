"""Values that lie whole in their manifests, by key, in a folder that evicts.

They hold no chunk, so they need no transaction, and removing one frees its space at once.
"""

import os
import re
from collections.abc import Iterable
from functools import partial
from itertools import accumulate
from typing import Any

from casstore._core import (
    KEY_BYTES,
    File,
    Flattened,
    Repository,
    Request,
    fill_inline,
    limits,
    load_many,
    manifest,
    mark_used,
    names,
    place_inline,
    scratch,
    shielded,
)
from casstore.cache._quick_reads import FIRST_READ_BYTES, UnusualError, decode, read_large
from casstore.errors import CorruptError, FormatError, LimitError, NotFoundError

_NOT_QUICK = (UnusualError, OSError, CorruptError, FormatError, LimitError)
_KEY = re.compile(f"[0-9a-f]{{{2 * KEY_BYTES}}}")


class EntryStore:
    """One namespace. A key is `KEY_BYTES` bytes in hex."""

    KEY_BYTES = KEY_BYTES

    def __init__(self, repository: Repository, namespace: str, max_bytes: int | None) -> None:
        self._repository = repository
        self._max_bytes = max_bytes
        self.group = names.self_contained_group(namespace)
        self._prefix = f"{namespace}/{self.group}/"
        if names.is_hashed(names.path_of(self._prefix + "00" * KEY_BYTES)):
            raise LimitError(f"the namespace {namespace[:40]!r}... is too long to be a path")
        backend, folder = repository.backend, names.folder_of(self._prefix[:-1])
        self._folder = backend.lru_folder(folder, self.group, max_bytes, repository.durable)
        self._location = backend.directory and f"{backend.directory}/{folder}"

    def name_of(self, key: str) -> str:
        return self._prefix + key

    def keys(self) -> list[str]:
        listing = self._repository.backend.walk(self._folder.folder, None)
        files = (path.rpartition("/")[2] for _, paths in listing for path in paths)
        stems = (file.removesuffix(names.SUFFIX) for file in files if file.endswith(names.SUFFIX))
        return list(filter(_KEY.fullmatch, stems))

    def touch(self, key: str) -> None:
        """Count a use, which delays the entry's eviction."""
        if not self._repository.read_only:
            self._folder.touch(key)

    def read(self, key: str, request: Request | None, is_use: bool, default: Any) -> Any:
        """The checked value, or `default` if there is none. `is_use` delays its eviction."""
        repository = self._repository
        if request is None and self._location is not None:
            location = f"{self._location}/{key}{names.SUFFIX}"
            fd, name = -1, self._prefix + key
            try:
                # A `File` would cost a fifth of a small hit. Unpacked, so Ctrl-C leaks nothing.
                (fd,) = map(os.open, (location,), (os.O_RDONLY,))
                if len(data := os.read(fd, FIRST_READ_BYTES)) < FIRST_READ_BYTES:
                    value = decode(data, name, repository.chunks)
                else:
                    with File(location, location) as file:
                        value = read_large(file, name, repository.chunks)
                if is_use and not repository.read_only:
                    mark_used(fd)
                return value
            except FileNotFoundError:
                return default
            except _NOT_QUICK:
                pass
            finally:
                if fd >= 0:
                    os.close(fd)
        try:
            [value] = load_many(repository, [self._prefix + key], request or Request())
        except NotFoundError:
            return default
        if is_use:
            self.touch(key)
        return value

    def read_if_cached(self, key: str, default: Any) -> Any:
        """A small, valid entry, if it can be had without any waiting."""
        repository, name = self._repository, self._prefix + key
        data = repository.backend.read_if_cached(self._folder.path_of(key), FIRST_READ_BYTES)
        if data is None:
            return default
        try:
            value = decode(data, name, repository.chunks, may_block=False)
        except _NOT_QUICK:
            return default
        self.touch(key)
        return value

    def write(self, key: str, flattened: Flattened) -> None:
        self._repository.require_writable()
        self._require_room(size := flattened.nbytes)
        limits.enforce("the size of the value in bytes", size, limits.MANIFEST_INLINE_BYTES)
        with scratch(place_inline(flattened.sources, lambda size, end: True)) as inline:
            fill_inline(inline, flattened.sources)
            body = manifest.encode_body(flattened.value, flattened.meta, inline.data)
            head = manifest.encode_head(self._prefix + key, body, inline.data)
            self._require_room(len(head) + inline.size)
            shielded(lambda: self._folder.put(key, [head, inline.data]))

    def _require_room(self, size: int) -> None:
        if self._max_bytes is not None and size > self._max_bytes:
            raise LimitError(f"it needs {size:,} bytes, and max_bytes is {self._max_bytes:,}")

    def remove(self, key: str) -> bool:
        self._repository.require_writable()
        return shielded(lambda: self._folder.remove(key))

    def remove_many(self, keys: Iterable[str]) -> int:
        """Remove entries that do no harm if a power cut brings them back, so with no sync."""
        repository, folder = self._repository, self._folder
        repository.require_writable()
        unsynced = repository.backend.lru_folder(folder.folder, self.group, self._max_bytes, False)
        return sum(shielded(partial(unsynced.remove, key)) for key in keys)

    def trim(self) -> int:
        """Remove entries, the largest first, until the rest fit `max_bytes`. Says how many."""
        if self._max_bytes is None:
            return 0
        repository, keys = self._repository, self.keys()
        found = repository.parallel_map(repository.backend.size, [*map(self._folder.path_of, keys)])
        sizes = sorted((size or 0, key) for size, key in zip(found, keys, strict=True))
        totals = accumulate(size for size, _ in sizes)
        excess = zip(sizes, totals, strict=True)
        return self.remove_many(key for (_, key), total in excess if total > self._max_bytes)

    def clear(self) -> None:
        self._repository.require_writable()
        shielded(self._folder.clear)
