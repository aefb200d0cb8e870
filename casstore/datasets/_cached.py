"""`CachedDataset`, which preprocesses each item once and loads the result afterwards."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from casstore import AsyncStore, Store
from casstore._core import Request, to_device
from casstore.cache._items import ItemCache, Versions
from casstore.datasets._indexing import TorchDataset, listed_indexes


class CachedDataset(TorchDataset):
    """`transform(source[i])`, computed once and kept in the store below `name`.

    An entry's key covers the item (or `key(item)`), the size and time of the files that it names,
    and all that the transform reads (or `fingerprint`). A damaged entry is computed again.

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
            self._items.set_transform(partial(_fingerprinted, transform, key))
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
            return self._batch(indexes)
        return self._batch([index])[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[Any]:
        """Return the items of a batch, whose hits check the transform once. Loaders call this."""
        is_overridden = type(self).__getitem__ is not CachedDataset.__getitem__
        if is_overridden or not all(isinstance(index, int) for index in indexes):
            return [self[index] for index in indexes]
        return self._batch(indexes)

    def _batch(self, indexes: Sequence[int]) -> list[Any]:
        items = [self._source[operator.index(index)] for index in indexes]
        values = list(map(partial(self._result_of, {}), items))
        return values if self._then is None else list(map(self._then, values))

    def _result_of(self, versions: Versions, item: Any) -> Any:
        load = None if self._device is None else self._load
        value, loaded = self._items.get(item, self._transform, load=load, versions=versions)
        if not loaded and (request := Request(self._device)).wants_gpu:
            return to_device(value, request)
        return value

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def prune(self, *, keep: Sequence["CachedDataset"] | None = None) -> int:
        """Remove the results of this dataset's files that have changed since. Return how many.

        Any other entry below the name may be another dataset's, so it stays. To remove those too,
        list in `keep` all other datasets that use the name, if any. This reads each whole source.
        """
        return self._items.prune(_usage(self)[1], keep, _usage)

    def _load(self, name: str) -> Any:
        return self._items.store.load(name, device=self._device)


def _fingerprinted(transform: Callable[[Any], Any], key: Any) -> tuple[Any, Any]:
    return transform, (None, key)


def _usage(dataset: object) -> tuple[ItemCache, Iterator[Any]]:
    if not isinstance(dataset, CachedDataset):
        raise TypeError(f"keep must list CachedDataset objects, not {type(dataset).__name__}")
    return dataset._items, (dataset._source[index] for index in range(len(dataset._source)))
