"""MONAI's `PersistentDataset` and `GDSDataset`, on a store. Only the import changes."""

import copy
import dis
import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from monai import data as monai_data
from monai.data.image_reader import ImageReader
from monai.data.meta_tensor import MetaTensor
from monai.data.utils import pickle_hashing
from monai.transforms import RandomizableTrait, Transform  # type: ignore[attr-defined]

from casstore import Store
from casstore._core import Repository, Request, to_device
from casstore.cache._items import ItemCache
from casstore.errors import UnsupportedValueError
from casstore.integrations import _monai_items
from casstore.integrations._monai_items import HOST_KEYS, IMAGES

__all__ = ["GDSDataset", "PersistentDataset"]

_NAME = "monai"
_COMPOSE_OPTIONS = ("map_items", "unpack_items", "lazy", "overrides")


class _UnstorableError(Exception):
    """A result cannot be stored. The arguments are the cause and the result itself."""


def _is_cached(transform: Any) -> bool:
    return isinstance(transform, Transform) and not isinstance(transform, RandomizableTrait)


def _used_by_subclass(dataset: "PersistentDataset") -> dict[str, Any]:
    """Return the methods and attributes that a subclass's own `_pre_transform` uses."""
    names = _names_used_by(type(dataset))  # type: ignore[arg-type]
    return {name: inspect.getattr_static(dataset, name, None) for name in names}


@functools.lru_cache(maxsize=64)
def _names_used_by(cls: type) -> list[str]:
    names, assigned = ["_pre_transform"], {"transform", "data", "cache_dir"}
    subclasses = [base for base in cls.__mro__ if base not in GDSDataset.__mro__]
    for name in names:  # the loop appends to `names` and `codes`, and visits what it appends
        members = (vars(base).get(name) for base in subclasses)
        functions = (getattr(member, "fget", None) or inspect.unwrap(member) for member in members)  # type: ignore[arg-type]
        codes = [function.__code__ for function in functions if inspect.isfunction(function)]
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
            names += [used for used in code.co_names if used not in names]
            assigned |= {s.argval for s in dis.get_instructions(code) if s.opname == "STORE_ATTR"}
    return [name for name in names[1:] if name not in assigned]


class PersistentDataset(monai_data.PersistentDataset):  # type: ignore[name-defined,misc]
    """Caches the transforms before the first random one, in the store at `cache_dir`.

    `cache_dir` may also be a `Store`. The key always covers those transforms and the item's files,
    and a hit has the same metadata as a miss. If given, `hash_func` identifies the item and
    `hash_transform` identifies the transforms. The arguments about pickling have no effect.

    With `max_bytes`, the least recently used entries in that store make room for new ones.
    """

    _load: Callable[[str], Any] | None = None

    def __init__(
        self,
        data: Sequence[Any],
        transform: Sequence[Callable[..., Any]] | Callable[..., Any],
        cache_dir: Store | Path | str | None,
        hash_func: Callable[..., bytes] = pickle_hashing,
        pickle_module: str = "pickle",
        pickle_protocol: int = torch.serialization.DEFAULT_PROTOCOL,
        hash_transform: Callable[..., bytes] | None = None,
        reset_ops_id: bool = True,
        track_meta: bool = False,
        weights_only: bool = True,
        *,
        max_bytes: int | None = None,
    ) -> None:
        super().__init__(
            data, transform, None, hash_func, pickle_module, pickle_protocol, None, reset_ops_id
        )
        self.track_meta, self.weights_only = track_meta, weights_only
        self._store = cache_dir if isinstance(cache_dir, Store | None) else Store(cache_dir)
        self.cache_dir: Path | None = None
        self._items: ItemCache | None = None
        if self._store is not None:
            self.cache_dir = Path(Repository.of(self._store).local_root)
            key = None if hash_func is pickle_hashing else hash_func
            self._items = ItemCache(
                self._store, _NAME, max_bytes=max_bytes, key=key, for_gpu=self._load is not None
            )
        if hash_transform is None:
            self._set_key(None)
        else:
            self.set_transform_hash(hash_transform)

    def set_transform_hash(self, hash_xform_func: Callable[..., bytes]) -> None:
        super().set_transform_hash(hash_xform_func)
        self._set_key((None, self.transform_hash, self.reset_ops_id))

    def _set_key(self, given: Any) -> None:
        if self._items is not None:
            options: Any = {"option": "hash_transform=", "scratch": {ImageReader: "filenames"}}
            self._items.set_transform(self._fingerprinted, given=given, **options)

    def _fingerprinted(self) -> tuple[Any, Any]:
        # The Compose itself is left out, because it also holds the random transforms.
        cached = list(itertools.takewhile(_is_cached, self.transform.transforms))
        settings = [getattr(self.transform, option, None) for option in _COMPOSE_OPTIONS]
        key = None if self.hash_func is pickle_hashing else self.hash_func
        code = [cached, settings, self.reset_ops_id, type(self)._pre_transform]
        return code, (_used_by_subclass(self), key)

    def prune(self, *, keep: Sequence["PersistentDataset"] | None = None) -> int:
        """Remove the results of this dataset's files that have changed since. Return how many.

        Any other MONAI entry in the store may be another dataset's, so it stays. To remove those
        too, list in `keep` all other datasets that use the store, if any.
        """
        return 0 if self._items is None else self._items.prune(self.data, keep, _usage)

    def set_data(self, data: Sequence[Any]) -> None:
        """Replace the items. No entry is removed, because other datasets may share the store."""
        self.data = data

    def _cachecheck(self, item_transformed: Any) -> Any:
        if self._items is None:
            return self._pre_transform(copy.deepcopy(item_transformed))
        try:
            item, loaded = self._items.get(
                item_transformed, self._compute, self._decode, self._load
            )
        except _UnstorableError as unstorable:
            error, result = unstorable.args
            if self._load is not None:  # an unencoded result cannot be moved to the GPU
                raise error from None
            warnings.warn(f"an item was not cached: {error}", RuntimeWarning, stacklevel=2)
            return result
        return item if loaded else self._decode_unstored(item)

    def _compute(self, item: Any) -> Any:
        result = self._pre_transform(item)
        try:
            return _monai_items.encode(result)
        except UnsupportedValueError as error:
            raise _UnstorableError(error, result) from None

    def _decode(self, value: Any) -> Any:
        return _monai_items.decode(value)

    def _decode_unstored(self, value: Any) -> Any:
        return _monai_items.decode(value)


def _usage(dataset: object) -> tuple[ItemCache, Sequence[Any]]:
    if not isinstance(dataset, PersistentDataset) or dataset._items is None:
        raise TypeError(f"keep must list casstore's MONAI datasets with a cache, not {dataset!r}")
    return dataset._items, dataset.data


class GDSDataset(PersistentDataset):
    """Returns CUDA tensors on GPU `device`, on a miss as on a hit. They are verified on the GPU.

    A dict also gets `{key}_meta_dict` for each image, and a bare image with metadata is returned as
    `(image, meta)`.
    """

    def __init__(
        self,
        data: Sequence[Any],
        transform: Sequence[Callable[..., Any]] | Callable[..., Any],
        cache_dir: Store | Path | str | None,
        device: int,
        hash_func: Callable[..., bytes] = pickle_hashing,
        hash_transform: Callable[..., bytes] | None = None,
        reset_ops_id: bool = True,
        **kwargs: Any,
    ) -> None:
        options = {"hash_transform": hash_transform, "reset_ops_id": reset_ops_id, **kwargs}
        super().__init__(data, transform, cache_dir, hash_func, **options)
        self.device = device

    def _load(self, name: str) -> Any:
        assert self._store is not None
        load, device = self._store.load, f"cuda:{self.device}"
        on_host = load(name, keys=HOST_KEYS)
        return on_host | load(name, keys=[IMAGES], device=device, framework="torch")

    def _decode(self, value: Any) -> Any:
        return _with_meta_dicts(_monai_items.decode(value))

    def _decode_unstored(self, value: Any) -> Any:
        request = Request(f"cuda:{self.device}", "torch")
        images = to_device(value[IMAGES], request)
        return self._decode(value | {IMAGES: images})


def _meta_of(image: torch.Tensor) -> dict[Any, Any]:
    own = image.meta if isinstance(image, MetaTensor) else {}
    return {**own, "shape": tuple(image.shape), "dtype": str(image.dtype).removeprefix("torch.")}


def _with_meta_dicts(item: Any) -> Any:
    if isinstance(item, MetaTensor):
        return item, _meta_of(item)
    if isinstance(item, list):
        return [_with_meta_dicts(part) if isinstance(part, dict) else part for part in item]
    if isinstance(item, dict):
        for key, image in list(item.items()):
            if isinstance(image, torch.Tensor):
                item[f"{key}_meta_dict"] = {**item.get(f"{key}_meta_dict", {}), **_meta_of(image)}
    return item
