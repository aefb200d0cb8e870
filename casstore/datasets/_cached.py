"""`CachedDataset`, which preprocesses each item once and loads the result afterwards."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from casstore import AsyncStore, Store
from casstore._core import Request, to_device
from casstore.cache._items import ItemCache
from casstore.datasets._indexing import TorchDataset, listed_indexes


class CachedDataset(TorchDataset):
    """`transform(source[i])`, computed once and kept in the store below `name`.

    An entry's key covers the item (or `key(item)`), the size and time of the files that it names,
    and the transform's code and parameters (or `fingerprint`). A damaged entry is computed again.

    With `max_bytes`, the least recently used entries make room for new ones. `then` is applied to
    each result after the cache, so it may be random. With `device`, items load onto that GPU.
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
        max_bytes: int | None = None,
        then: Callable[[Any], Any] | None = None,
    ) -> None:
        if not callable(transform):
            raise TypeError(f"transform must be callable, not {type(transform).__name__}")
        if not (then is None or callable(then)):
            raise TypeError(f"then must be callable, not {type(then).__name__}")
        for_gpu = device is not None and not str(device).startswith("cpu")
        self._items = ItemCache(store, name, max_bytes=max_bytes, key=key, for_gpu=for_gpu)
        if fingerprint is None:
            self._items.set_transform(transform)
        else:
            self._items.set_transform(None, given=("given", fingerprint))
        self._source = source
        self._transform = transform
        self._device = device
        self._then = then

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: Any) -> Any:
        """Return an item, or a list of items for a slice or a list of indexes."""
        if isinstance(index, slice):
            index = range(len(self))[index]
        if (indexes := listed_indexes(index)) is not None:
            return [self[position] for position in indexes]
        item = self._source[operator.index(index)]
        load = None if self._device is None else self._load
        value, loaded = self._items.get(item, self._transform, load=load)
        if not loaded and (request := Request(self._device)).wants_gpu:
            value = to_device(value, request)
        return value if self._then is None else self._then(value)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def prune(self) -> int:
        """Remove every entry below the name that this dataset would not read. Return how many.

        These are the entries of other transforms, of changed files, and of items that are not in
        the source. This reads the whole source.
        """
        return self._items.prune(self._source[index] for index in range(len(self)))

    def _load(self, name: str) -> Any:
        return self._items.store.load(name, device=self._device)
