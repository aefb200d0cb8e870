"""`Cache` and `AsyncCache`."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, TypedDict, TypeVar, Unpack, overload

import anyio

from casstore import AsyncStore, Store
from casstore._core import Branch, Bridge, Flattened, Node, PerProcess, Request
from casstore.cache._claims import claiming, claiming_async
from casstore.cache._entries import MISS, Entries
from casstore.cache._fingerprint.fingerprint import STANDS_FOR
from casstore.cache._fingerprint.functions import Call, Memoized
from casstore.cache._fingerprint.keys import EncodedKey, UncacheableError, digest_of_key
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


def _holds_record(node: Node) -> bool:
    if not isinstance(node, Branch):
        return False
    return node.kind in ("record", "object") or any(map(_holds_record, node.children.values()))


def _check_compute(compute: object) -> None:
    if not callable(compute):
        raise TypeError(f"compute is a function of no arguments, not {type(compute).__name__}")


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
        raise TypeError("compute gave a coroutine, which only AsyncCache can await")
    return value


async def _call_awaiting(compute: Callable[[], Any]) -> Any:
    return await value if inspect.isawaitable(value := compute()) else value


class _BaseCache:
    def __init__(
        self, store: Store | AsyncStore, namespace: str, *, max_bytes: int | None = None
    ) -> None:
        self._store = store
        self._entries = Entries(store, namespace, max_bytes)
        # On the store's own bridge, its `close()` also waits for the cache's cancelled calls.
        self._bridge = store._bridge if isinstance(store, AsyncStore) else PerProcess(Bridge)

    @property
    def hits(self) -> int:
        """How many lookups through this object found their entry."""
        return self._entries.hits

    @property
    def misses(self) -> int:
        """How many lookups found no entry. A `get_or_compute` counts only if it computes."""
        return self._entries.misses

    def __len__(self) -> int:
        """How many entries there are. It lists them, and reads none."""
        return len(self._entries.stored.keys())

    def __bool__(self) -> bool:
        """True even when empty, so that `if cache:` asks whether there is a cache."""
        return True

    def __repr__(self) -> str:
        arguments = f"{self._entries.namespace!r}, max_bytes={self._entries.max_bytes}"
        return f"{type(self).__name__}({self._store!r}, {arguments})"

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(type(self), max_bytes=self._entries.max_bytes)
        return make, (self._store, self._entries.namespace)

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

        Arguments count by value, and arrays by content; or `key`, which is called with the same
        arguments, gives what counts. The function counts by its code, what it has captured, and the
        code of your helpers, and with `globals` by the data in their global variables too; or else
        by `name` alone. The other options are those of `get`.
        """
        request = partial(_request_for, device, framework, like)

        def decorate(function: Callable[..., Any]) -> Any:
            memoized = Memoized(function, name, key, globals)

            def call(*args: Any, **kwargs: Any) -> Any:
                this, compute = Call(memoized, args, kwargs), partial(function, *args, **kwargs)
                digest = _digest_or_warn(Call.digest, this)
                return self._get_or_compute(digest, compute, request(), this)

            async def call_async(*args: Any, **kwargs: Any) -> Any:
                this, compute = Call(memoized, args, kwargs), partial(function, *args, **kwargs)
                digest = await self._digest(this)
                return await self._get_or_compute_async(digest, compute, request(), this)

            is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
            wrapper: Any = update_wrapper(call_async if is_async else call, function)
            identity = name if name is not None else (function, key)
            setattr(wrapper, STANDS_FOR, (wrapper.__code__, (identity, framework, like), globals))
            return wrapper

        return decorate if function is None else decorate(function)

    def _get_or_compute(
        self,
        digest: str | None,
        compute: Callable[[], Any],
        request: Request | None,
        call: Call | None = None,
    ) -> Any:
        entries = self._entries
        if digest is None:
            entries.count(MISS)
            return _call_blocking(compute)
        if (value := entries.read(digest, request)) is not MISS:
            return entries.count(value)
        with claiming(entries, digest):
            if (value := entries.count(entries.read(digest, request))) is not MISS:
                return value
            value = _call_blocking(compute)
            return self._keep(digest, value, _flatten_or_warn(value), request, call)

    async def _get_or_compute_async(
        self,
        digest: str | None,
        compute: Callable[[], Any],
        request: Request | None,
        call: Call | None = None,
    ) -> Any:
        entries = self._entries
        if digest is None:
            entries.count(MISS)
            return await _call_awaiting(compute)
        if (value := await self._read_async(digest, request)) is not MISS:
            return entries.count(value)
        async with claiming_async(entries, digest):
            if (value := entries.count(await self._read_async(digest, request))) is not MISS:
                return value
            value = await _call_awaiting(compute)
            return await self._run(
                self._keep, digest, value, _flatten_or_warn(value), request, call
            )

    def _keep(
        self,
        digest: str,
        value: Any,
        flattened: Flattened | None,
        request: Request | None,
        call: Call | None,
    ) -> Any:
        """Store a computed value, and give it in the form that later hits will have."""
        if flattened is None or (call is not None and not call.finish()):
            return value
        changes_form = (
            request is not None
            or _holds_record(flattened.value)
            or any(source.on_device for source in flattened.sources.values())
        )
        if self._entries.write(digest, flattened) and changes_form:
            stored = self._entries.read(digest, request)
            return value if stored is MISS else stored
        return value

    async def _run(self, function: Callable[..., R], *args: Any, **options: Any) -> R:
        return await self._bridge().run(partial(function, *args, **options))

    async def _digest(self, key: EncodedKey | Call) -> str | None:
        digest = partial(_digest_or_warn, lambda key: key.digest(), key)
        return await self._run(digest) if key.arrays else digest()

    async def _read_async(self, digest: str, request: Request | None) -> Any:
        value = MISS if request else self._entries.stored.read_if_cached(digest, MISS)
        if value is not MISS:
            await anyio.lowlevel.checkpoint()
            return value
        return await self._run(self._entries.read, digest, request)


class Cache(_BaseCache):
    """Values by key, in one namespace of a store, for any number of threads and processes.

    With `max_bytes`, a put first evicts the least recently used entries until its own fits. A
    damaged entry is a miss, and a failed write is a `RuntimeWarning`. No other name is touched.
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
        """The value under `key`, checked, or `default`. The options are those of `Store.load`."""
        entries, digest = self._entries, _digest_or_warn(digest_of_key, key)
        request = _request_for(device, framework, like)
        value = MISS if digest is None else entries.read(digest, request)
        return default if entries.count(value) is MISS else value

    def put(self, key: Any, value: Any) -> bool:
        """Store anything that `Store.save` takes, atomically. Says whether that succeeded."""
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
        """The value under `key`, which is `compute()` if there was none.

        Of all threads, tasks and processes that ask at once, one computes and the others wait. If
        it raises or dies, the next one computes.
        """
        _check_compute(compute)
        request = _request_for(device, framework, like)
        return self._get_or_compute(_digest_or_warn(digest_of_key, key), compute, request)

    def __contains__(self, key: Any) -> bool:
        """Whether `get` would hit. It reads and checks the entry, but is not a use of it."""
        digest = _digest_or_warn(digest_of_key, key)
        return digest is not None and self._entries.read(digest, is_use=False) is not MISS

    def delete(self, key: Any) -> bool:
        """Remove an entry. Says whether there was one."""
        digest = _digest_or_warn(digest_of_key, key)
        return digest is not None and self._entries.stored.remove(digest)

    def clear(self) -> None:
        """Remove every entry of this namespace, and none of a namespace nested in it."""
        self._entries.stored.clear()


class AsyncCache(_BaseCache):
    """The methods of `Cache`, awaited, on asyncio or trio. Both see the same entries."""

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
        return default if self._entries.count(value) is MISS else value

    async def put(self, key: Any, value: Any) -> bool:
        flattened, digest = Flattened.of(value), await self._digest(EncodedKey(key))
        return digest is not None and await self._run(self._entries.write, digest, flattened)

    async def get_or_compute(
        self,
        key: Any,
        compute: Callable[[], Any],
        *,
        device: Any = None,
        framework: Framework | None = None,
        like: Any = None,
    ) -> Any:
        """`Cache.get_or_compute`, awaited. `compute` runs in this task, and may be async."""
        _check_compute(compute)
        request = _request_for(device, framework, like)
        digest = await self._digest(EncodedKey(key))
        return await self._get_or_compute_async(digest, compute, request)

    async def contains(self, key: Any) -> bool:
        """Whether `get` would hit. It stands in for `key in cache`, which cannot be awaited."""
        if (digest := await self._digest(EncodedKey(key))) is None:
            return False
        return await self._run(self._entries.read, digest, is_use=False) is not MISS

    def __contains__(self, key: Any) -> bool:
        raise TypeError("`in` cannot be awaited: use `await cache.contains(key)`")

    async def delete(self, key: Any) -> bool:
        digest = await self._digest(EncodedKey(key))
        return digest is not None and await self._run(self._entries.stored.remove, digest)

    async def count(self) -> int:
        """`len(cache)`, with the listing off the event loop."""
        return await self._run(len, self)

    async def clear(self) -> None:
        await self._run(self._entries.stored.clear)
