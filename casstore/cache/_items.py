"""Preprocessed items of a dataset, each computed once and kept in a store."""

import copy
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from casstore import AsyncStore, Store
from casstore._core import Flattened, Repository, check_name
from casstore.cache._entries import MISS, Entries, check_max_bytes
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

_ENTRIES = "preprocessed"
_VALUE_NAME = re.compile(r"[0-9a-f]{16}/[0-9a-f]{40}")


class _Place(NamedTuple):
    """Where an item's result is kept."""

    digest: str
    value_name: str
    """Its name if it is an ordinary value."""
    files: list[FileState]
    identity: Any
    """The item, or what `key` makes of it."""


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def _private(item: Any) -> Any:
    """A copy that the transform may change, or the item itself if it holds a handle."""
    try:
        return copy.deepcopy(item)
    except TypeError:
        return item


class ItemCache:
    """The results below one name, each under a digest of all that it depends on.

    A result is a cache's entry, which frees its space when it goes. Only if there is no limit, and
    it needs chunks to be compressed or read by a GPU, is it an ordinary value.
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
        self._name, self._key, self._max_bytes = check_name(name), key, check_max_bytes(max_bytes)
        self._read_only = repository.read_only
        self._own_folder = os.path.realpath(repository.local.root)
        self._in_chunks = max_bytes is None and (for_gpu or repository.chunks.compress)
        self._code_finder = CodeFinder()
        self._open_entries()

    def _open_entries(self) -> None:
        self._entries: Entries | None = None
        try:
            self._entries = Entries(self.store, f"{self._name}/{_ENTRIES}", self._max_bytes)
        except LimitError:  # the name is too long for a folder
            if self._max_bytes is not None:
                raise

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_entries": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open_entries()

    def set_transform(
        self,
        code: Any,
        *,
        also: Any = None,
        given: Any = None,
        option: str = "fingerprint=",
        scratch: Mapping[type, str] | None = None,
    ) -> None:
        """Key the results by `code`, or by what the user has `given` for it, or by both."""
        self._transform = Transform(code, (also, self._key), given, option, scratch)

    def get(
        self,
        item: Any,
        compute: Callable[[Any], Any],
        finish: Callable[[Any], Any] = lambda value: value,
        load: Callable[[str], Any] | None = None,
    ) -> tuple[Any, bool]:
        """What `finish` makes of the stored result, or else what was computed; and which it is.

        `load` reads a result by its name, in place of the quick way to the host.
        """
        try:
            place = self._place_of(item)
        except UncacheableError as error:
            _warn(f"items are not cached: {error}")
            return compute(_private(item)), False
        try:
            if (value := self._read(place, load)) is not MISS:
                return finish(value), True
        except NotFoundError:
            pass  # it names a type that is gone
        except CorruptError as error:
            _warn(f"computing an item again: {error}")
        value, is_repeatable = self._transform.run(compute, _private(item))
        is_fresh = place.files == files_named_by(item, self._own_folder)
        # It is read back, so that a miss gives exactly what a hit will.
        if is_repeatable and is_fresh and self._write(place, value):
            with suppress(NotFoundError, CorruptError):
                if (stored := self._read(place, load)) is not MISS:
                    return finish(stored), True
        return value, False

    def _place_of(self, item: Any) -> _Place:
        transform, files = self._transform.digest(), files_named_by(item, self._own_folder)
        described: EncodedKey | Fingerprint
        if self._key is None:
            identity, described = item, Fingerprint(item, classes_apart=True)
            code: list[Any] = described.classes
            if (problem := described.problem_as_data) is not None:
                _explicit_key(item, [])  # raises for a part that can be no key at all
                raise UncacheableError(f"{problem}: pass key= to say what identifies an item")
        else:
            described = _explicit_key(identity := self._key(item), [])
            code = [each for each in self._code_finder.find(item) if isinstance(each, type)]
        parts = transform, self._transform.digest_of_classes(code), described.digest(), files
        digest = EncodedKey(parts).digest()
        return _Place(digest, f"{self._name}/{transform[:16]}/{digest}", files, identity)

    def _name_in_first_release(self, place: _Place) -> str | None:
        """Where 0.1.0 kept it, if its key there was sound: given by the user, or plain."""
        if (given := self._transform.given_digest) is None:
            return None
        if self._key is None and not is_plain(place.identity, records=True, any_order=True):
            return None
        with suppress(UnsupportedValueError, LimitError):
            return (
                f"{self._name}/{given[:16]}/{_explicit_key(place.identity, place.files).digest()}"
            )
        return None

    def _read(self, place: _Place, load: Callable[[str], Any] | None) -> Any:
        ways = [self._read_entry, self._read_value]
        for way in reversed(ways) if self._in_chunks else ways:
            if (value := way(place, load)) is not MISS:
                return value
        return MISS

    def _read_entry(self, place: _Place, load: Callable[[str], Any] | None) -> Any:
        if self._entries is None:
            return MISS
        stored, is_use = self._entries.stored, self._max_bytes is not None
        if load is None:
            return stored.read(place.digest, None, is_use, MISS)
        try:
            value = load(stored.name_of(place.digest))
        except NotFoundError:
            return MISS
        if is_use:
            stored.touch(place.digest)
        return value

    def _read_value(self, place: _Place, load: Callable[[str], Any] | None) -> Any:
        load = load or self.store.load
        with suppress(NotFoundError):
            return load(place.value_name)
        with suppress(NotFoundError):
            return MISS if (name := self._name_in_first_release(place)) is None else load(name)
        return MISS

    def _write(self, place: _Place, value: Any) -> bool:
        if self._read_only:
            return False
        try:
            if self._entries is not None and not self._in_chunks:
                return self._entries.write(place.digest, Flattened.of(value))
            self.store.save(place.value_name, value)
        except (OSError, UnsupportedValueError, LimitError) as error:
            _warn(f"an item was not cached: {error}")
            return False
        return True

    def prune(self, items: Iterable[Any]) -> int:
        """Remove every result but those of these items, and say how many went."""
        Repository.of(self.store).require_writable()
        # Listed first, so that what others add meanwhile stays.
        entries = set() if self._entries is None else set(self._entries.stored.keys())
        names = self.store.names(self._name)
        values = {each for each in names if _VALUE_NAME.fullmatch(each[len(self._name) + 1 :])}
        for item in items:
            with suppress(UncacheableError):
                entries.discard((place := self._place_of(item)).digest)
                if values:
                    values -= {place.value_name, self._name_in_first_release(place)}
        removed = 0
        if self._entries is not None:
            removed = self._entries.stored.remove_many(entries) + self._entries.stored.trim()
        for name in values:
            with suppress(NotFoundError):
                self.store.delete(name)
        if values:
            try:
                self.store.gc()
            except (OSError, CasStoreError) as error:
                _warn(f"some of the pruned items' space stays in use until gc(): {error}")
        return removed + len(values)


def _explicit_key(identity: Any, files: list[FileState]) -> EncodedKey:
    try:
        return EncodedKey({"item": identity, "files": files}, exact=True, root="")
    except UnsupportedValueError as error:
        raise UnsupportedValueError(f"{error}: pass key= to say what identifies an item") from None
