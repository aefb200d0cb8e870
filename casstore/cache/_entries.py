"""Reads and writes the entries of one cache namespace.

An entry is a manifest that holds all of its tensors inline. It references no chunk, so writing it
needs no transaction and removing it frees its space at once.
"""

import errno
import logging
import operator
import os
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

from casstore import AsyncStore, Store
from casstore._core import (
    KEY_BYTES,
    Branch,
    Flattened,
    InlineValue,
    ManifestFile,
    Repository,
    Request,
    check_name,
    fallback_classes,
    fill_inline,
    limits,
    load_many,
    manifest,
    names,
    place_inline,
    scratch,
    shielded,
)
from casstore.cache._results import DEVICES, ResultTypes, load_on_own_devices
from casstore.errors import (
    CorruptError,
    DeviceError,
    FormatError,
    LimitError,
    MismatchError,
    NotFoundError,
)

R = TypeVar("R")

MISS: Any = object()

_READ_ERRORS = (OSError, CorruptError, FormatError, LimitError)
_DIGEST = re.compile(f"[0-9a-f]{{{2 * KEY_BYTES}}}")

_log = logging.getLogger("casstore.cache")


def _check_max_bytes(max_bytes: Any) -> int | None:
    if max_bytes is None:
        return None
    if isinstance(max_bytes, bool) or not hasattr(max_bytes, "__index__"):
        raise TypeError(f"max_bytes must be an int or None, not {max_bytes!r}")
    if max_bytes < 0:
        raise ValueError(f"max_bytes cannot be negative, but is {max_bytes}: use None for no limit")
    return operator.index(max_bytes)


def _inline_on_host(stored: ManifestFile) -> InlineValue | None:
    """Return an entry's tree, unless it was computed on a GPU or needs the general load."""
    if (parsed := InlineValue.of(stored.manifest)) is None:
        return None
    return None if type(parsed.meta) is Branch and DEVICES in parsed.meta.children else parsed


class Entries:
    """The entries of one namespace, by the digests of their keys. The methods block on I/O."""

    def __init__(self, store: Store | AsyncStore, namespace: str, max_bytes: int | None) -> None:
        self.store = store
        self.repository = repository = Repository.of(store)
        self.store_folder = os.path.realpath(repository.local_root)
        self.namespace = check_name(namespace)
        self.max_bytes = _check_max_bytes(max_bytes)
        self.group = names.self_contained_group(namespace)
        self._prefix = f"{namespace}/{self.group}/"
        if names.is_hashed(names.path_of(self._prefix + "00" * KEY_BYTES)):
            raise LimitError(f"the namespace {namespace[:40]!r}... is too long to be a path")
        folder = names.folder_of(self._prefix[:-1])
        self._backend, self._manifests = repository.backend, repository.manifests
        self._check = repository.check
        self._lru = self._backend.lru_folder(folder, self.group, self.max_bytes, repository.durable)
        self._is_local, self._may_touch = repository.directory is not None, not repository.read_only

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.store, self.namespace, self.max_bytes)

    def name_of(self, digest: str) -> str:
        return self._prefix + digest

    def digests(self) -> list[str]:
        listing = self._backend.walk(self._lru.folder, None)
        files = (path.rpartition("/")[2] for _, paths in listing for path in paths)
        stems = (file.removesuffix(names.SUFFIX) for file in files if file.endswith(names.SUFFIX))
        return list(filter(_DIGEST.fullmatch, stems))

    def touch(self, digest: str) -> None:
        """Mark an entry as recently used, which delays its eviction."""
        if self._may_touch:
            self._lru.touch(digest)

    def map(self, function: Callable[[str], R], digests: Sequence[str]) -> list[R]:
        """Apply a function to each digest. Only a bucket's requests gain from threads."""
        if not self._is_local and len(digests) > 1:
            return self.repository.parallel_map(function, digests)
        return [function(digest) for digest in digests]

    def read(
        self,
        digest: str,
        request: Request | None = None,
        types: ResultTypes | None = None,
        *,
        touch: bool = True,
    ) -> Any:
        """Return an entry's value, or `MISS`. An unreadable entry is logged, and is a miss.

        With `types`, the value has the classes and devices that it was computed with, or is a miss.
        """
        try:
            if types is None:
                return self.read_or_raise(digest, request, touch)
            with fallback_classes(types.require), suppress(MismatchError, DeviceError):
                return self.read_or_raise(digest, request, touch, own_devices=request is None)
        except _READ_ERRORS as error:
            _log.warning("an entry of the cache %r cannot be read: %s", self.namespace, error)
        return MISS

    def read_or_raise(
        self, digest: str, request: Request | None, touch: bool, own_devices: bool = False
    ) -> Any:
        """Return an entry's verified value, or `MISS` if there is none. Raise if it is damaged."""
        repository, name = self.repository, self._prefix + digest
        if request is None and self._is_local:
            path, marks = self._lru.path_of(digest), touch and self._may_touch
            stored = self._manifests.read_if_cached(path, name, touch=marks)
            if (stored := stored or self._manifests.open_at(path, name, marks)) is None:
                return MISS
            try:
                if (parsed := _inline_on_host(stored)) is not None:
                    return parsed.load(stored, self._check)
            except OSError as error:
                if error.errno != errno.ESTALE:  # another host has replaced it
                    raise
            finally:
                if stored.file is not None:
                    stored.file.release()
        try:
            if own_devices:
                value = repository.read(name, load_on_own_devices)
            else:
                [value] = load_many(repository, [name], request or Request())
        except NotFoundError:
            return MISS
        if touch:
            self.touch(digest)
        return value

    def read_without_blocking(self, digest: str, types: ResultTypes | None = None) -> Any:
        """Return the value of a small, valid entry that is already in memory, or else `MISS`."""
        path, name = self._lru.path_of(digest), self._prefix + digest
        if stored := self._manifests.read_if_cached(path, name, touch=self._may_touch):
            try:
                if (parsed := _inline_on_host(stored)) is not None and not parsed.may_block:
                    with fallback_classes(None if types is None else types.require):
                        return parsed.load(stored, self._check)
            except (MismatchError, *_READ_ERRORS):
                pass  # `read` reports it
        return MISS

    def write(self, digest: str, flattened: Flattened) -> bool:
        """Store an entry and return True. On failure, warn and remove the key's older value."""
        try:
            self._write(digest, flattened)
        except (OSError, LimitError) as error:
            with suppress(OSError):
                self.remove(digest)
            if self.max_bytes != 0:
                message = f"casstore's cache {self.namespace!r} did not store an entry: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            return False
        return True

    def _write(self, digest: str, flattened: Flattened) -> None:
        self.repository.require_writable()
        self._require_room(size := flattened.nbytes)
        limits.enforce("the size of the value in bytes", size, limits.MANIFEST_INLINE_BYTES)
        with scratch(place_inline(flattened.sources, lambda size, end: True)) as inline:
            fill_inline(inline, flattened.sources)
            body = manifest.encode_body(flattened.value, flattened.meta, inline.data)
            head = manifest.encode_head(self._prefix + digest, body, inline.data)
            self._require_room(len(head) + inline.size)
            shielded(lambda: self._lru.put(digest, [head, inline.data]))

    def _require_room(self, size: int) -> None:
        if self.max_bytes is not None and size > self.max_bytes:
            raise LimitError(f"the entry needs {size:,} bytes, but max_bytes is {self.max_bytes:,}")

    def remove(self, digest: str) -> bool:
        self.repository.require_writable()
        return shielded(lambda: self._lru.remove(digest))

    def prune(self, digests: Iterable[str]) -> int:
        """Remove these entries, then the largest until the rest fit. Return how many were removed.

        The removals are not synced, because it does no harm if a power cut undoes them.
        """
        self.repository.require_writable()
        unsynced = self._backend.lru_folder(self._lru.folder, self.group, self.max_bytes, False)
        removed = sum(shielded(partial(unsynced.remove, digest)) for digest in digests)
        removed += sum(shielded(partial(unsynced.remove, digest)) for digest in self._over_limit())
        return removed

    def _over_limit(self) -> list[str]:
        """Return the digests of the largest entries, without which the rest fit `max_bytes`."""
        if self.max_bytes is None:
            return []
        digests = self.digests()
        sizes = self.repository.parallel_map(self._backend.size, [*map(self._lru.path_of, digests)])
        by_size = sorted((size or 0, digest) for size, digest in zip(sizes, digests, strict=True))
        totals = accumulate(size for size, _ in by_size)
        with_totals = zip(by_size, totals, strict=True)
        return [digest for (_, digest), total in with_totals if total > self.max_bytes]

    def clear(self) -> None:
        self.repository.require_writable()
        shielded(self._lru.clear)
