"""Computes each item's preprocessing once, and loads it from then on."""

import copy
import dataclasses
import operator
import os
import stat
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from casstore._engine.async_store import AsyncStore, blocking
from casstore._engine.requests import Request
from casstore._engine.store import Store
from casstore._format.names import check_name
from casstore.cache._keys import EncodedKey
from casstore.datasets._fingerprints import fingerprint_of
from casstore.datasets._stacking import to_device
from casstore.errors import CorruptError, NotFoundError, UnsupportedValueError

_PATH_CHARS = 4096


def _files_named_by(item: Any) -> Iterator[tuple[Any, ...]]:
    """The size and time of each file that the item names, and of the files in each folder."""
    if isinstance(item, Mapping | list | tuple):
        for child in item.values() if isinstance(item, Mapping) else item:
            yield from _files_named_by(child)
    elif dataclasses.is_dataclass(item) and not isinstance(item, type):
        yield from _files_named_by(
            [getattr(item, field.name) for field in dataclasses.fields(item)]
        )
    elif isinstance(item, str | os.PathLike) and len(path := os.fsdecode(item)) < _PATH_CHARS:
        try:
            status = os.stat(path := os.path.expanduser(path))
        except (OSError, ValueError):
            return
        if not stat.S_ISDIR(status.st_mode):
            yield os.path.abspath(path), status.st_size, status.st_mtime_ns
        elif os.path.basename(path.rstrip("/")) not in ("", ".", ".."):  # a DICOM series, say
            with os.scandir(path) as entries:
                yield from _files_named_by(sorted(each.path for each in entries if each.is_file()))


class Entries:
    """The values below one name, each under a digest of all that its content depends on."""

    def __init__(
        self, store: Store, name: str, fingerprint: Any, key: Callable[[Any], Any] | None
    ) -> None:
        self.store = store
        self._prefix = (
            f"{check_name(name)}/{EncodedKey(fingerprint, root='fingerprint').digest()[:16]}"
        )
        self._key = key

    def get(
        self, item: Any, compute: Callable[[Any], Any], load: Callable[[str], Any]
    ) -> tuple[Any, bool]:
        """What `load` gives for the entry, or else what was computed; and which of the two."""
        files = list(_files_named_by(item))
        try:
            identity = item if self._key is None else self._key(item)
            digest = EncodedKey({"item": identity, "files": files}, exact=True, root="").digest()
        except UnsupportedValueError as error:
            raise UnsupportedValueError(
                f"{error}: pass key= to say what identifies an item"
            ) from None
        name = f"{self._prefix}/{digest}"
        try:
            return load(name), True
        except NotFoundError:
            pass
        except CorruptError as error:
            warnings.warn(f"computing an item again: {error}", RuntimeWarning, stacklevel=3)
        value = compute(copy.deepcopy(item))
        if self.store._parts.read_only or files != list(_files_named_by(item)):
            return value, False
        try:
            self.store.save(name, value)
        except OSError as error:
            warnings.warn(f"an item was not cached: {error}", RuntimeWarning, stacklevel=3)
            return value, False
        return load(name), True  # so that a miss gives exactly what a hit will


class CachedDataset:
    """`transform(source[i])`, computed once and kept in the store below `name`.

    An entry's key covers the item (or `key(item)`), the size and time of the files that it names,
    and the transform's code and parameters as they are now (or `fingerprint`). A damaged entry is
    computed again. With `device`, items load straight onto that GPU.
    """

    def __init__(
        self,
        store: Store | AsyncStore,
        name: str,
        source: Any,
        transform: Callable[[Any], Any],
        *,
        fingerprint: Any = None,
        key: Callable[[Any], Any] | None = None,
        device: Any = None,
    ) -> None:
        if not callable(transform):
            raise TypeError(f"transform must be callable, not {type(transform).__name__}")
        described = fingerprint_of(transform) if fingerprint is None else ("given", fingerprint)
        self._entries = Entries(blocking(store), name, described, key)
        self._source = source
        self._transform = transform
        self._device = device

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Any:
        item = self._source[operator.index(index)]
        value, loaded = self._entries.get(item, self._transform, self._load)
        if loaded or not (request := Request(self._device)).wants_gpu:
            return value
        return to_device(value, request, self._entries.store._parts.chunks)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def _load(self, name: str) -> Any:
        return self._entries.store.load(name, device=self._device)
