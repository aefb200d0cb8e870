"""Caches in a store: a bounded one for any value, and one for the results of autotuning."""

from casstore.cache._cache import AsyncCache, Cache
from casstore.cache._devices import device_id
from casstore.cache._tuning import TuneCache

__all__ = ["AsyncCache", "Cache", "TuneCache", "device_id"]
