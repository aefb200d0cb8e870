"""`Cache` and `AsyncCache`."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, TypedDict, TypeVar, Unpack, overload

import anyio

from casstore import AsyncStore, Store
from casstore._core import AsyncRunner, Flattened, PerProcess, Request
from casstore.cache._claims import claiming, claiming_async
from casstore.cache._entries import MISS, Entries
from casstore.cache._fingerprint.fingerprint import WRAPPER_ATTRIBUTE
from casstore.cache._fingerprint.functions import CallKey, MemoizedFunction
from casstore.cache._fingerprint.keys import EncodedKey, UncacheableError, digest_of_key
from casstore.cache._quick_reads import has_branch
from casstore.errors import LimitError, UnsupportedValueError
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


def _check_compute(compute: object) -> None:
    if not callable(compute):
        raise TypeError(f"compute must be a function of no arguments, not {type(compute).__name__}")


def _digest_or_warn(digest_of: Callable[[R], str], key: R) -> str | None:
    try:
        return digest_of(key)
    except UncacheableError as error:
        warnings.warn(f"not cached, because {error}", RuntimeWarning, stacklevel=3)
        return None


def _flatten_or_warn(value: Any) -> Flattened | None:
    try:
        return Flattened.of(value)
    except (UnsupportedValueError, LimitError) as error:
        warnings.warn(f"a result was not cached: {error}", RuntimeWarning, stacklevel=4)
        return None


def _call_blocking(compute: Callable[[], Any]) -> Any:
    if inspect.iscoroutine(value := compute()):
        value.close()
        raise TypeError("compute returned a coroutine: use AsyncCache, which can await it")
    return value


async def _call_awaiting(compute: Callable[[], Any]) -> Any:
    return await value if inspect.isawaitable(value := compute()) else value


class _BaseCache:
    def __init__(
        self, store: Store | AsyncStore, namespace: str, *, max_bytes: int | None = None
    ) -> None:
        self._entries = Entries(store, namespace, max_bytes)
        self._hits = self._misses = 0
        # Sharing the store's runner makes its `close()` wait for the cache's cancelled calls too.
        self._runner = store._runner if isinstance(store, AsyncStore) else PerProcess(AsyncRunner)

    @property
    def hits(self) -> int:
        """The number of lookups through this object that found an entry."""
        return self._hits

    @property
    def misses(self) -> int:
        """The number of lookups that found no entry. `get_or_compute` counts if it computes."""
        return self._misses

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
        globals: bool = False,
        device: Any = None,
        framework: Framework | None = None,
        like: Any = None,
    ) -> Any:
        """Decorate a plain or async function, so that each call is a `get_or_compute`.

        The key covers the arguments by value, and arrays by content. To choose what it covers,
        pass `key`, a function that is called with the same arguments.

        The key also covers the function's code, its captured variables and the code of your
        helpers. `globals=True` adds the data in their global variables, and `name` replaces all of
        this. The other options are those of `get`.
        """
        request = partial(_request_for, device, framework, like)

        def decorate(function: Callable[..., Any]) -> Any:
            memoized = MemoizedFunction(function, name, key, globals)

            def call(*args: Any, **kwargs: Any) -> Any:
                call_key = CallKey(memoized, args, kwargs)
                compute = partial(function, *args, **kwargs)
                digest = _digest_or_warn(CallKey.digest, call_key)
                return self._get_or_compute(digest, compute, request(), call_key)

            async def call_async(*args: Any, **kwargs: Any) -> Any:
                call_key = CallKey(memoized, args, kwargs)
                compute = partial(function, *args, **kwargs)
                digest = await self._digest(call_key)
                return await self._get_or_compute_async(digest, compute, request(), call_key)

            is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
            wrapper: Any = update_wrapper(call_async if is_async else call, function)
            identity = (name if name is not None else (function, key)), framework, like
            setattr(wrapper, WRAPPER_ATTRIBUTE, (wrapper.__code__, identity, globals))
            return wrapper

        return decorate if function is None else decorate(function)

    def _count(self, value: Any) -> Any:
        """Count the result of a lookup as a hit or a miss, and return it."""
        if value is MISS:
            self._misses += 1
        else:
            self._hits += 1
        return value

    def _get_or_compute(
        self,
        digest: str | None,
        compute: Callable[[], Any],
        request: Request | None,
        call: CallKey | None = None,
    ) -> Any:
        entries = self._entries
        if digest is None:
            self._count(MISS)
            return _call_blocking(compute)
        if (value := entries.read(digest, request)) is not MISS:
            return self._count(value)
        with claiming(entries, digest):
            if (value := self._count(entries.read(digest, request))) is not MISS:
                return value
            value = _call_blocking(compute)
            return self._store_result(digest, value, _flatten_or_warn(value), request, call)

    async def _get_or_compute_async(
        self,
        digest: str | None,
        compute: Callable[[], Any],
        request: Request | None,
        call: CallKey | None = None,
    ) -> Any:
        entries = self._entries
        if digest is None:
            self._count(MISS)
            return await _call_awaiting(compute)
        if (value := await self._read_async(digest, request)) is not MISS:
            return self._count(value)
        async with claiming_async(entries, digest):
            if (value := self._count(await self._read_async(digest, request))) is not MISS:
                return value
            value = await _call_awaiting(compute)
            return await self._in_thread(
                self._store_result, digest, value, _flatten_or_warn(value), request, call
            )

    def _store_result(
        self,
        digest: str,
        value: Any,
        flattened: Flattened | None,
        request: Request | None,
        call: CallKey | None,
    ) -> Any:
        """Store a computed value, and return it in the form that later hits will have."""
        if flattened is None or (call is not None and not call.finish()):
            return value
        changes_form = (
            request is not None
            or has_branch(flattened.value, "record", "object")
            or any(source.on_device for source in flattened.sources.values())
        )
        if self._entries.write(digest, flattened) and changes_form:
            stored = self._entries.read(digest, request)
            return value if stored is MISS else stored
        return value

    async def _in_thread(self, function: Callable[..., R], *args: Any, **options: Any) -> R:
        return await self._runner().run(partial(function, *args, **options))

    async def _digest(self, key: EncodedKey | CallKey) -> str | None:
        digest = partial(_digest_or_warn, lambda key: key.digest(), key)
        return await self._in_thread(digest) if key.arrays else digest()

    async def _read_async(self, digest: str, request: Request | None) -> Any:
        value = MISS if request else self._entries.read_without_blocking(digest)
        if value is not MISS:
            await anyio.lowlevel.checkpoint()
            return value
        return await self._in_thread(self._entries.read, digest, request)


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
        that caller raises or dies, the next one computes.
        """
        _check_compute(compute)
        request = _request_for(device, framework, like)
        return self._get_or_compute(_digest_or_warn(digest_of_key, key), compute, request)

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
        request = _request_for(device, framework, like)
        digest = await self._digest(EncodedKey(key))
        value = MISS if digest is None else await self._read_async(digest, request)
        return default if self._count(value) is MISS else value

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
        request = _request_for(device, framework, like)
        digest = await self._digest(EncodedKey(key))
        return await self._get_or_compute_async(digest, compute, request)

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
