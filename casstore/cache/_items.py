"""The cache behind `CachedDataset` and the MONAI datasets, which preprocess each item once."""

import copy
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from casstore import AsyncStore, Store
from casstore._core import Flattened, Repository, check_name, fallback_classes, rebuild
from casstore.cache._entries import MISS, Entries
from casstore.cache._fingerprint.contents import code_in
from casstore.cache._fingerprint.files import FileState, files_named_by, paths_in
from casstore.cache._fingerprint.fingerprint import Fingerprint, Options
from casstore.cache._fingerprint.keys import EncodedKey, UncacheableError, digest_of_key, is_plain
from casstore.cache._fingerprint.transforms import Transform, Version
from casstore.cache._results import ResultTypes
from casstore.errors import (
    CasStoreError,
    CorruptError,
    LimitError,
    MismatchError,
    NotFoundError,
    UnsupportedValueError,
)
from casstore.store import blocking_of

_NAMESPACE = "preprocessed"
_VALUE_NAME = re.compile(r"[0-9a-f]{16}/[0-9a-f]{40}")
_AS_ITEM = Options(list_classes=True)


class _ItemKey(NamedTuple):
    """Identifies the cached result of one item."""

    digest: str
    value_name: str
    """The name under which the result is saved if it is an ordinary value."""
    version: Version
    paths: list[str]
    files: list[FileState]
    identity: Any
    """The item, or `key(item)` if the user gave a key function."""
    identity_digest: str


Versions = dict[tuple[type, ...], Version]
"""The transform's version for each kind of item. It holds until the user's code next runs."""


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
        self._result_classes: dict[str, type] = {}
        self._entries: Entries | None = None
        try:
            self._entries = Entries(self.store, f"{name}/{_NAMESPACE}", max_bytes)
        except LimitError:  # the name is too long for a folder, so use ordinary values
            if max_bytes is not None:
                raise

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_result_classes": {}}  # local classes cannot be pickled

    def set_transform(
        self,
        parts: Callable[[], tuple[Any, Any]] | None,
        *,
        given: Any = None,
        option: str = "fingerprint=",
        scratch: Mapping[type, str] | None = None,
    ) -> None:
        """Key the results by the fingerprint of `parts()`, by the user's `given` value, or both."""
        options = {"given": given, "option": option, "scratch": scratch}
        self._transform = Transform(parts, self._store_folder, **options)
        self._transform.check()

    def get(
        self,
        item: Any,
        compute: Callable[[Any], Any],
        decode: Callable[[Any], Any] = lambda value: value,
        load: Callable[[str], Any] | None = None,
        versions: Versions | None = None,
    ) -> tuple[Any, bool]:
        """Return `(decode(stored), True)`, or `(compute(item), False)` if nothing was stored.

        On a miss, the result is computed and stored first. `load`, if given, reads a result by its
        name in place of the fast read to the host. The items of a batch share `versions`, so that
        their hits check the transform once.
        """
        versions = {} if versions is None else versions
        try:
            item_key = self._key_of(item, versions)
        except UncacheableError as error:
            _warn(f"items are not cached: {error}")
            versions.clear()
            return compute(_copy_if_possible(item)), False
        try:
            if (value := self._read(item_key, load)) is not MISS:
                return decode(value), True
        except (NotFoundError, MismatchError):
            pass  # the result references a type that does not exist, or has changed
        except CorruptError as error:
            _warn(f"computing an item again, because its cached result is damaged: {error}")
        versions.clear()
        value, may_cache = self._transform.run(item_key.version, compute, _copy_if_possible(item))
        has_same_files = item_key.files == self._files_of(item_key.paths, item_key.version)
        # Read the result back, so that a miss returns exactly what a hit will.
        if may_cache and has_same_files and self._write(item_key, value):
            with suppress(NotFoundError, MismatchError, CorruptError):
                if (stored := self._read(item_key, load)) is not MISS:
                    return decode(stored), True
        return value, False

    def _key_of(self, item: Any, versions: Versions) -> _ItemKey:
        description: EncodedKey | Fingerprint
        if self._key_function is None:
            identity, description = item, Fingerprint(item, _AS_ITEM)
            classes = tuple(description.classes)
            if (problem := description.problem_as_data) is not None:
                _explicit_key(item, [])  # raises if a part is not supported in keys
                raise UncacheableError(f"{problem}: pass key= to identify items")
        else:
            identity = self._key_function(item)
            description = _explicit_key(identity, [])
            classes = tuple(part for part in code_in(item) if isinstance(part, type))
        if (version := versions.get(classes)) is None:
            version = versions[classes] = self._transform.version(classes)
        files = self._files_of(paths := list(paths_in(item)), version)
        # The empty string is part of every stored key.
        digest = EncodedKey((version.digest, "", own := description.digest(), files)).digest()
        name = f"{self._name}/{version.digest[:16]}/{digest}"
        return _ItemKey(digest, name, version, paths, files, identity, own)

    def _files_of(self, paths: list[str], version: Version) -> list[FileState]:
        bases = () if version.reading is None else version.reading.folders
        return files_named_by(paths, self._store_folder, bases)

    def _types_of(self, item_key: _ItemKey) -> ResultTypes:
        reading = item_key.version.reading
        return ResultTypes(self._result_classes, reading.fingerprint.classes if reading else ())

    def _origin_of(self, item_key: _ItemKey) -> dict[str, str] | None:
        """Return the `meta` by which `prune` knows the results of an item's earlier files."""
        if not item_key.files:
            return None
        # Another transform may look for the item's files in other folders.
        reading = item_key.version.reading
        places = [*map(os.path.abspath, item_key.paths), *(reading.folders if reading else ())]
        item = digest_of_key((item_key.identity_digest, places))
        return {"item": item, "files": EncodedKey(item_key.files).digest()}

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
        with fallback_classes(self._types_of(item_key).require):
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
            flattened, meta = self._types_of(item_key).flatten(value), self._origin_of(item_key)
            if self._entries is not None and not self._needs_chunks:
                flattened.meta = Flattened.of(None, meta).meta
                return self._entries.write(item_key.digest, flattened)
            self.store.save(item_key.value_name, value, meta=meta)
        except (OSError, UnsupportedValueError, LimitError) as error:
            _warn(f"an item was not cached: {error}")
            return False
        return True

    def prune(self, items: Iterable[Any], keep: Iterable[Any] | None, usage: "UsageOf") -> int:
        """Remove the results of these items' earlier files. Return how many results were removed.

        With `keep`, remove all results except those of these items and of those datasets.
        """
        Repository.of(self.store).require_writable()
        if keep is not None and not isinstance(keep, list | tuple):
            raise TypeError(f"keep must be a list of datasets, not {type(keep).__name__}")
        users = [(self, items), *map(usage, keep or ())]
        # List first, so that results which other processes add meanwhile are kept.
        entries = set() if self._entries is None else set(self._entries.digests())
        names = self.store.names(self._name)
        values = {name for name in names if _VALUE_NAME.fullmatch(name[len(self._name) + 1 :])}
        current_files: dict[str, str] = {}
        for cache, used in users:
            for item_key in cache._keys_of(used):
                entries.discard(item_key.digest)
                if values:
                    values -= {item_key.value_name, cache._legacy_name(item_key)}
                if keep is None and (origin := self._origin_of(item_key)):
                    current_files[origin["item"]] = origin["files"]
        if keep is None:
            is_outdated = partial(self._is_outdated, current_files)
            values = set(filter(is_outdated, values))
            if (cached := self._entries) is not None:
                entries = {digest for digest in entries if is_outdated(cached.name_of(digest))}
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

    def _keys_of(self, items: Iterable[Any]) -> Iterator[_ItemKey]:
        versions: Versions = {}
        for item in items:
            with suppress(UncacheableError):
                yield self._key_of(item, versions)

    def _is_outdated(self, current_files: dict[str, str], name: str) -> bool:
        """Return whether a result is of files that have changed, so that no dataset can read it."""
        try:
            found = Repository.of(self.store).find(name) if current_files else None
            origin = found and rebuild(found.meta)
        except CorruptError:
            return True
        if not isinstance(origin, dict) or origin.get("item") not in current_files:
            return False
        return bool(origin.get("files") != current_files[origin["item"]])


UsageOf = Callable[[Any], tuple[ItemCache, Iterable[Any]]]
"""Returns a dataset's cache and its items, or raises `TypeError` for anything else."""


def _explicit_key(identity: Any, files: list[FileState]) -> EncodedKey:
    try:
        return EncodedKey({"item": identity, "files": files}, exact=True, root="")
    except UnsupportedValueError as error:
        raise UnsupportedValueError(f"{error}: pass key= to identify items") from None
