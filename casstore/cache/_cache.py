"""`Cache` and `AsyncCache`."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any, TypedDict, TypeVar, Unpack, overload

import anyio

from casstore import AsyncStore, Store
from casstore._core import AsyncRunner, Flattened, PerProcess, Request
from casstore.cache._computing import Counts, Lookup, call_awaiting
from casstore.cache._entries import MISS, Entries
from casstore.cache._fingerprint.fingerprint import WRAPPER_ATTRIBUTE
from casstore.cache._fingerprint.functions import CallKey, MemoizedFunction
from casstore.cache._fingerprint.keys import EncodedKey, UncacheableError, digest_of_key
from casstore.cache._results import ResultTypes
from casstore.store import Framework

F = TypeVar("F", bound=Callable[..., Any])
R = TypeVar("R")


class _MemoizeOptions(TypedDict, total=False):
    name: str | None
    key: Callable[..., Any] | None
    globals: bool
    device: Any
    framework: Framework | None
    like: Any


def _request_for(device: Any, framework: str | None, like: Any) -> Request | None:
    if device is None and framework is None and like is None:
        return None
    return Request(device, framework, like=like)


def _check_compute(compute: object, of: str = "no arguments") -> None:
    if not callable(compute):
        raise TypeError(f"compute must be a function of {of}, not {type(compute).__name__}")


def _listed(keys: Iterable[Any]) -> list[Any]:
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise TypeError(f"keys must be a list of keys, not {type(keys).__name__}")
    return list(keys)


def _digest_or_warn(digest_of: Callable[[R], str], key: R) -> str | None:
    try:
        return digest_of(key)
    except UncacheableError as error:
        warnings.warn(f"not cached, because {error}", RuntimeWarning, stacklevel=3)
        return None


class _BaseCache:
    def __init__(
        self, store: Store | AsyncStore, namespace: str, *, max_bytes: int | None = None
    ) -> None:
        self._entries = Entries(store, namespace, max_bytes)
        self._counts = Counts()
        self._result_classes: dict[str, type] = {}
        # Sharing the store's runner makes its `close()` wait for the cache's cancelled calls too.
        self._runner = store._runner if isinstance(store, AsyncStore) else PerProcess(AsyncRunner)

    @property
    def hits(self) -> int:
        """The number of lookups through this object that found an entry."""
        return self._counts.hits

    @property
    def misses(self) -> int:
        """The number of lookups that found no entry. `get_or_compute` counts if it computes."""
        return self._counts.misses

    def __len__(self) -> int:
        """Count the entries by listing them. No entry is read."""
        return len(self._entries.digests())

    def __bool__(self) -> bool:
        """Return True even when empty, so that `if cache:` tests whether there is a cache."""
        return True

    def __repr__(self) -> str:
        arguments = f"{self._entries.namespace!r}, max_bytes={self._entries.max_bytes}"
        return f"{type(self).__name__}({self._entries.store!r}, {arguments})"

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(type(self), max_bytes=self._entries.max_bytes)
        return make, (self._entries.store, self._entries.namespace)

    @overload
    def memoize(self, function: F, /, **options: Unpack[_MemoizeOptions]) -> F: ...

    @overload
    def memoize(self, /, **options: Unpack[_MemoizeOptions]) -> Callable[[F], F]: ...

    def memoize(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        key: Callable[..., Any] | None = None,
        globals: bool = True,
        device: Any = None,
        framework: Framework | None = None,
        like: Any = None,
    ) -> Any:
        """Decorate a plain or async function, so that each call is a `get_or_compute`.

        The key covers the arguments by value, and the files that they name. To choose what it
        covers, pass `key`, a function that is called with the same arguments.

        The key also covers the function's code and all that it reads: your helpers, variables,
        files and environment variables. `globals=False` leaves out the data in global variables,
        and `name` replaces all of this. The other options are those of `get`.
        """
        request = partial(_request_for, device, framework, like)

        def decorate(function: Callable[..., Any]) -> Any:
            memoized = MemoizedFunction(function, name, key, globals, self._entries.store_folder)
            result_classes: dict[str, type] = {}

            def lookup(call_key: CallKey) -> Lookup:
                types = ResultTypes(result_classes, call_key.classes)
                return Lookup(self._entries, self._counts, request(), types, call_key)

            def call(*args: Any, **kwargs: Any) -> Any:
                call_key = CallKey(memoized, args, kwargs)
                digest = _digest_or_warn(CallKey.digest, call_key)
                return lookup(call_key).complete_one(digest, partial(function, *args, **kwargs))

            async def call_async(*args: Any, **kwargs: Any) -> Any:
                call_key = CallKey(memoized, args, kwargs)
                digest = await self._digest(call_key)
                compute = partial(function, *args, **kwargs)
                return await self._complete_async(lookup(call_key), digest, compute)

            is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
            wrapper: Any = update_wrapper(call_async if is_async else call, function)
            identity = (name if name is not None else (function, key)), framework, like
            setattr(wrapper, WRAPPER_ATTRIBUTE, (wrapper.__code__, identity))
            return wrapper

        return decorate if function is None else decorate(function)

    def _count(self, value: Any) -> Any:
        """Count the result of a lookup as a hit or a miss, and return it."""
        if value is MISS:
            self._counts.misses += 1
        else:
            self._counts.hits += 1
        return value

    def _lookup(self, request: Request | None) -> Lookup:
        """Begin a lookup whose hits have the classes of the computed results."""
        return Lookup(self._entries, self._counts, request, ResultTypes(self._result_classes))

    async def _complete_async(
        self, lookup: Lookup, digest: str | None, compute: Callable[[], Any]
    ) -> Any:
        async def compute_all(_: object) -> list[Any]:
            return [await call_awaiting(compute)]

        return (await lookup.complete_async([None], [digest], compute_all, self._in_thread))[0]

    async def _in_thread(self, function: Callable[..., R], *args: Any, **options: Any) -> R:
        return await self._runner().run(partial(function, *args, **options))

    async def _digest(self, key: EncodedKey | CallKey) -> str | None:
        digest = partial(_digest_or_warn, lambda key: key.digest(), key)
        may_block = key.may_block if isinstance(key, CallKey) else key.arrays
        return await self._in_thread(digest) if may_block else digest()


class Cache(_BaseCache):
    """Values by key, in one namespace of a store, for any number of threads and processes.

    With `max_bytes`, a put first evicts the least recently used entries until the new one fits. A
    damaged entry is a miss, and a failed write is a `RuntimeWarning`. Other names in the store are
    never changed.
    """

    def get(
        self,
        key: Any,
        default: Any = None,
        *,
        device: Any = None,
        framework: Framework | None = None,
        like: Any = None,
    ) -> Any:
        """Return the verified value for `key`, or `default`. Options are as in `Store.load`."""
        entries, digest = self._entries, _digest_or_warn(digest_of_key, key)
        request = _request_for(device, framework, like)
        value = MISS if digest is None else entries.read(digest, request)
        return default if self._count(value) is MISS else value

    def get_many(
        self,
        keys: Iterable[Any],
        *,
        default: Any = None,
        device: Any = None,
        framework: Framework | None = None,
        like: Any = None,
    ) -> list[Any]:
        """Return a list with the verified value for each key, or `default` in its place."""
        lookup = Lookup(self._entries, self._counts, _request_for(device, framework, like))
        return lookup.get([_digest_or_warn(digest_of_key, key) for key in _listed(keys)], default)

    def put(self, key: Any, value: Any) -> bool:
        """Atomically store any value that `Store.save` accepts. Return whether it was stored."""
        digest, flattened = _digest_or_warn(digest_of_key, key), Flattened.of(value)
        return digest is not None and self._entries.write(digest, flattened)

    def get_or_compute(
        self,
        key: Any,
        compute: Callable[[], Any],
        *,
        device: Any = None,
        framework: Framework | None = None,
        like: Any = None,
    ) -> Any:
        """Return the value for `key`. If there is none, call `compute()` and store its result.

        Of all threads, tasks and processes that ask at once, one computes and the others wait. If
        that caller raises or dies, the next one computes. A hit has the classes and devices that
        the result had.
        """
        _check_compute(compute)
        lookup = self._lookup(_request_for(device, framework, like))
        return lookup.complete_one(_digest_or_warn(digest_of_key, key), compute)

    def get_or_compute_many(
        self,
        keys: Iterable[Any],
        compute: Callable[[list[Any]], Any],
        *,
        device: Any = None,
        framework: Framework | None = None,
        like: Any = None,
    ) -> list[Any]:
        """Return a list with the value for each key, and compute the missing ones together.

        `compute` gets a list of the missing keys, without repeats, and returns a value for each:
        a list, or an array with a row for each. Keys that another caller is computing are waited
        for afterwards. If that caller fails, `compute` is called again for them.
        """
        _check_compute(compute, "a list of keys")
        lookup, keys = self._lookup(_request_for(device, framework, like)), _listed(keys)
        return lookup.complete(keys, [_digest_or_warn(digest_of_key, key) for key in keys], compute)

    def __contains__(self, key: Any) -> bool:
        """Return whether `get` would hit. This verifies the entry, but does not mark it as used."""
        digest = _digest_or_warn(digest_of_key, key)
        return digest is not None and self._entries.read(digest, touch=False) is not MISS

    def delete(self, key: Any) -> bool:
        """Remove the entry for `key`. Return whether it existed."""
        digest = _digest_or_warn(digest_of_key, key)
        return digest is not None and self._entries.remove(digest)

    def clear(self) -> None:
        """Remove every entry of this namespace. Nested namespaces are not affected."""
        self._entries.clear()


class AsyncCache(_BaseCache):
    """The async form of `Cache`, for asyncio and trio. Both classes see the same entries."""

    async def get(
        self,
        key: Any,
        default: Any = None,
        *,
        device: Any = None,
        framework: Framework | None = None,
        like: Any = None,
    ) -> Any:
        entries, request = self._entries, _request_for(device, framework, like)
        if (digest := await self._digest(EncodedKey(key))) is None:
            value = MISS
        elif request or (value := entries.read_without_blocking(digest)) is MISS:
            value = await self._in_thread(entries.read, digest, request)
        else:
            await anyio.lowlevel.checkpoint()
        return default if self._count(value) is MISS else value

    async def get_many(
        self,
        keys: Iterable[Any],
        *,
        default: Any = None,
        device: Any = None,
        framework: Framework | None = None,
        like: Any = None,
    ) -> list[Any]:
        lookup = Lookup(self._entries, self._counts, _request_for(device, framework, like))
        return await lookup.get_async(await self._digests(_listed(keys)), default, self._in_thread)

    async def _digests(self, keys: list[Any]) -> list[str | None]:
        return [await self._digest(encoded) for encoded in list(map(EncodedKey, keys))]

    async def put(self, key: Any, value: Any) -> bool:
        flattened, digest = Flattened.of(value), await self._digest(EncodedKey(key))
        return digest is not None and await self._in_thread(self._entries.write, digest, flattened)

    async def get_or_compute(
        self,
        key: Any,
        compute: Callable[[], Any],
        *,
        device: Any = None,
        framework: Framework | None = None,
        like: Any = None,
    ) -> Any:
        """Like `Cache.get_or_compute`. `compute` runs in the calling task, and may be async."""
        _check_compute(compute)
        lookup = self._lookup(_request_for(device, framework, like))
        return await self._complete_async(lookup, await self._digest(EncodedKey(key)), compute)

    async def get_or_compute_many(
        self,
        keys: Iterable[Any],
        compute: Callable[[list[Any]], Any],
        *,
        device: Any = None,
        framework: Framework | None = None,
        like: Any = None,
    ) -> list[Any]:
        """Like `Cache.get_or_compute_many`. `compute` runs in this task, and may be async."""
        _check_compute(compute, "a list of keys")
        lookup, keys = self._lookup(_request_for(device, framework, like)), _listed(keys)
        digests = await self._digests(keys)
        return await lookup.complete_async(keys, digests, compute, self._in_thread)

    async def contains(self, key: Any) -> bool:
        """Return whether `get` would hit. Use this in place of `key in cache`."""
        if (digest := await self._digest(EncodedKey(key))) is None:
            return False
        return await self._in_thread(self._entries.read, digest, touch=False) is not MISS

    def __contains__(self, key: Any) -> bool:
        raise TypeError("`in` cannot be awaited: use `await cache.contains(key)`")

    async def delete(self, key: Any) -> bool:
        digest = await self._digest(EncodedKey(key))
        return digest is not None and await self._in_thread(self._entries.remove, digest)

    async def count(self) -> int:
        """Return `len(cache)` without blocking the event loop."""
        return await self._in_thread(len, self)

    async def clear(self) -> None:
        await self._in_thread(self._entries.clear)
