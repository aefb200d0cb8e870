"""The cache behind `CachedDataset` and the MONAI datasets, which preprocess each item once."""

import copy
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from casstore import AsyncStore, Store
from casstore._core import Flattened, Repository, check_name
from casstore.cache._entries import MISS, Entries
from casstore.cache._fingerprint.contents import CodeFinder
from casstore.cache._fingerprint.files import FileState, files_named_by
from casstore.cache._fingerprint.fingerprint import Fingerprint
from casstore.cache._fingerprint.keys import EncodedKey, UncacheableError, is_plain
from casstore.cache._fingerprint.transforms import Transform
from casstore.errors import (
    CasStoreError,
    CorruptError,
    LimitError,
    NotFoundError,
    UnsupportedValueError,
)
from casstore.store import blocking_of

_NAMESPACE = "preprocessed"
_VALUE_NAME = re.compile(r"[0-9a-f]{16}/[0-9a-f]{40}")


class _ItemKey(NamedTuple):
    """Identifies the cached result of one item."""

    digest: str
    value_name: str
    """The name under which the result is saved if it is an ordinary value."""
    files: list[FileState]
    identity: Any
    """The item, or `key(item)` if the user gave a key function."""


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def _copy_if_possible(item: Any) -> Any:
    """Return a copy for the transform to change, or the item itself if it cannot be copied."""
    try:
        return copy.deepcopy(item)
    except TypeError:
        return item


class ItemCache:
    """Preprocessed items below one name, each under a digest of everything that it depends on.

    A result is normally a cache entry. If there is no size limit, and the store compresses or a GPU
    will read the result, it needs chunks and is saved as an ordinary value instead.
    """

    def __init__(
        self,
        store: Store | AsyncStore,
        name: str,
        *,
        max_bytes: int | None,
        key: Callable[[Any], Any] | None,
        for_gpu: bool,
    ) -> None:
        if not (key is None or callable(key)):
            raise TypeError(f"key must be a function of an item, not {key!r}")
        repository = Repository.of(store)
        self.store = blocking_of(store)
        self._name, self._key_function, self._max_bytes = check_name(name), key, max_bytes
        self._read_only = repository.read_only
        self._store_folder = os.path.realpath(repository.local_root)
        self._needs_chunks = max_bytes is None and (for_gpu or repository.compress)
        self._code_finder = CodeFinder()
        self._entries: Entries | None = None
        try:
            self._entries = Entries(self.store, f"{name}/{_NAMESPACE}", max_bytes)
        except LimitError:  # the name is too long for a folder, so use ordinary values
            if max_bytes is not None:
                raise

    def set_transform(
        self,
        code: Any,
        *,
        also: Any = None,
        given: Any = None,
        option: str = "fingerprint=",
        scratch: Mapping[type, str] | None = None,
    ) -> None:
        """Key the results by the fingerprint of `code`, by the user's `given` value, or by both."""
        self._transform = Transform(code, (also, self._key_function), given, option, scratch)

    def get(
        self,
        item: Any,
        compute: Callable[[Any], Any],
        decode: Callable[[Any], Any] = lambda value: value,
        load: Callable[[str], Any] | None = None,
    ) -> tuple[Any, bool]:
        """Return `(decode(stored), True)`, or `(compute(item), False)` if nothing was stored.

        On a miss, the result is computed and stored first. `load`, if given, reads a result by its
        name in place of the fast read to the host.
        """
        try:
            item_key = self._key_of(item)
        except UncacheableError as error:
            _warn(f"items are not cached: {error}")
            return compute(_copy_if_possible(item)), False
        try:
            if (value := self._read(item_key, load)) is not MISS:
                return decode(value), True
        except NotFoundError:
            pass  # the result references a type that no longer exists
        except CorruptError as error:
            _warn(f"computing an item again, because its cached result is damaged: {error}")
        value, may_cache = self._transform.run(compute, _copy_if_possible(item))
        has_same_files = item_key.files == files_named_by(item, self._store_folder)
        # Read the result back, so that a miss returns exactly what a hit will.
        if may_cache and has_same_files and self._write(item_key, value):
            with suppress(NotFoundError, CorruptError):
                if (stored := self._read(item_key, load)) is not MISS:
                    return decode(stored), True
        return value, False

    def _key_of(self, item: Any) -> _ItemKey:
        transform, files = self._transform.digest(), files_named_by(item, self._store_folder)
        description: EncodedKey | Fingerprint
        if self._key_function is None:
            identity, description = item, Fingerprint(item, list_classes=True)
            code: list[Any] = description.classes
            if (problem := description.problem_as_data) is not None:
                _explicit_key(item, [])  # raises if a part is not supported in keys
                raise UncacheableError(f"{problem}: pass key= to identify items")
        else:
            identity = self._key_function(item)
            description = _explicit_key(identity, [])
            code = [part for part in self._code_finder.find(item) if isinstance(part, type)]
        parts = transform, self._transform.digest_of_classes(code), description.digest(), files
        digest = EncodedKey(parts).digest()
        return _ItemKey(digest, f"{self._name}/{transform[:16]}/{digest}", files, identity)

    def _legacy_name(self, item_key: _ItemKey) -> str | None:
        """Return the name under which casstore 0.1.0 stored this result. It is only read.

        Return None unless that name is reliable: the user gave the transform's fingerprint, and the
        item is plain data or has a key function.
        """
        if (given := self._transform.given_digest) is None:
            return None
        has_key = self._key_function is not None
        if not (has_key or is_plain(item_key.identity, records=True, any_order=True)):
            return None
        with suppress(UnsupportedValueError, LimitError):
            digest = _explicit_key(item_key.identity, item_key.files).digest()
            return f"{self._name}/{given[:16]}/{digest}"
        return None

    def _read(self, item_key: _ItemKey, load: Callable[[str], Any] | None) -> Any:
        readers = [self._read_entry, self._read_value]
        for read in reversed(readers) if self._needs_chunks else readers:
            if (value := read(item_key, load)) is not MISS:
                return value
        return MISS

    def _read_entry(self, item_key: _ItemKey, load: Callable[[str], Any] | None) -> Any:
        if self._entries is None:
            return MISS
        is_bounded = self._max_bytes is not None
        if load is None:
            return self._entries.read_or_raise(item_key.digest, None, touch=is_bounded)
        try:
            value = load(self._entries.name_of(item_key.digest))
        except NotFoundError:
            return MISS
        if is_bounded:
            self._entries.touch(item_key.digest)
        return value

    def _read_value(self, item_key: _ItemKey, load: Callable[[str], Any] | None) -> Any:
        load = load or self.store.load
        with suppress(NotFoundError):
            return load(item_key.value_name)
        with suppress(NotFoundError):
            return MISS if (name := self._legacy_name(item_key)) is None else load(name)
        return MISS

    def _write(self, item_key: _ItemKey, value: Any) -> bool:
        if self._read_only:
            return False
        try:
            if self._entries is not None and not self._needs_chunks:
                return self._entries.write(item_key.digest, Flattened.of(value))
            self.store.save(item_key.value_name, value)
        except (OSError, UnsupportedValueError, LimitError) as error:
            _warn(f"an item was not cached: {error}")
            return False
        return True

    def prune(self, items: Iterable[Any]) -> int:
        """Remove all results except those of these items. Return how many were removed."""
        Repository.of(self.store).require_writable()
        # List first, so that results which other processes add meanwhile are kept.
        entries = set() if self._entries is None else set(self._entries.digests())
        names = self.store.names(self._name)
        values = {name for name in names if _VALUE_NAME.fullmatch(name[len(self._name) + 1 :])}
        for item in items:
            with suppress(UncacheableError):
                item_key = self._key_of(item)
                entries.discard(item_key.digest)
                if values:
                    values -= {item_key.value_name, self._legacy_name(item_key)}
        removed = 0 if self._entries is None else self._entries.prune(entries)
        for name in values:
            with suppress(NotFoundError):
                self.store.delete(name)
        if values:
            try:
                self.store.gc()
            except (OSError, CasStoreError) as error:
                _warn(f"pruned items use space until gc() succeeds, and it failed: {error}")
        return removed + len(values)


def _explicit_key(identity: Any, files: list[FileState]) -> EncodedKey:
    try:
        return EncodedKey({"item": identity, "files": files}, exact=True, root="")
    except UnsupportedValueError as error:
        raise UnsupportedValueError(f"{error}: pass key= to identify items") from None
