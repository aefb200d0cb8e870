"""Looks entries up, and computes those that are missing once among all callers."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import anyio

from casstore._core import Flattened, Request
from casstore.cache._claims import claiming, claiming_async
from casstore.cache._entries import MISS, Entries
from casstore.cache._fingerprint.functions import CallKey
from casstore.cache._results import ResultTypes, flatten_or_warn

InThread = Callable[[Callable[[], Any]], Awaitable[Any]]
Compute = Callable[[list[Any]], Any]

_Slot = str | int
"""A key's digest or, if it has none, its position."""


class Counts:
    hits = misses = 0


class Lookup:
    """One request for some keys. `compute` gets a list of the missing keys, and returns values.

    `call` is the call of a memoized function, whose result is stored only if its key still holds.
    """

    def __init__(
        self,
        entries: Entries,
        counts: Counts,
        request: Request | None,
        types: ResultTypes | None = None,
        call: CallKey | None = None,
    ) -> None:
        self._entries, self._counts, self._request, self._call = entries, counts, request, call
        self._types = None if request is not None and request.template is not None else types
        self._keys: dict[_Slot, Any] = {}
        self._values: dict[_Slot, Any] = {}
        self._computed = 0

    def get(self, digests: Sequence[str | None], default: Any) -> list[Any]:
        self._read(_distinct(digests))
        return self._found(digests, default)

    async def get_async(
        self, digests: Sequence[str | None], default: Any, in_thread: InThread
    ) -> list[Any]:
        await self._read_async(_distinct(digests), in_thread)
        return self._found(digests, default)

    def _found(self, digests: Sequence[str | None], default: Any) -> list[Any]:
        hits = sum(digest in self._values for digest in digests)
        self._counts.hits += hits
        self._counts.misses += len(digests) - hits
        return [self._values.get(digest or "", default) for digest in digests]

    def complete_one(self, digest: str | None, compute: Callable[[], Any]) -> Any:
        """Like `complete` for one key. A hit is quicker, and recursion needs less stack."""
        entries = self._entries
        if digest and (value := entries.read(digest, self._request, self._types)) is not MISS:
            self._counts.hits += 1
            return value
        slots = self._begin([None], [digest])
        with claiming(entries, _distinct([digest])) as claimed:
            if missing := self._to_compute(self._read(claimed)):
                with nullcontext() if self._call is None else self._call.computing():
                    self._accept(missing, [_call_blocking(compute)])()
        return self._end(slots)[0]

    def complete(
        self, keys: Sequence[Any], digests: Sequence[str | None], compute: Compute
    ) -> list[Any]:
        slots, pending = self._begin(keys, digests), self._read(_distinct(digests))
        while len(self._values) < len(self._keys):
            with claiming(self._entries, pending) as claimed:
                if missing := self._to_compute(self._read(claimed)):
                    values = _call_blocking(partial(compute, [*map(self._keys.get, missing)]))
                    self._accept(missing, values)()
            pending = [digest for digest in pending if digest not in self._values]
        return self._end(slots)

    async def complete_async(
        self,
        keys: Sequence[Any],
        digests: Sequence[str | None],
        compute: Compute,
        in_thread: InThread,
    ) -> list[Any]:
        slots = self._begin(keys, digests)
        pending = await self._read_async(_distinct(digests), in_thread)
        while len(self._values) < len(self._keys):
            async with claiming_async(self._entries, pending) as claimed:
                if missing := self._to_compute(await self._read_async(claimed, in_thread)):
                    with nullcontext() if self._call is None else self._call.computing():
                        keys = [*map(self._keys.get, missing)]
                        values = await call_awaiting(partial(compute, keys))
                        await in_thread(self._accept(missing, values))
            pending = [digest for digest in pending if digest not in self._values]
        return self._end(slots)

    def _begin(self, keys: Sequence[Any], digests: Sequence[str | None]) -> list[_Slot]:
        slots: list[_Slot] = [digest or position for position, digest in enumerate(digests)]
        self._keys = dict(zip(slots, keys, strict=True))
        return slots

    def _end(self, slots: list[_Slot]) -> list[Any]:
        self._counts.hits += len(slots) - self._computed
        return [self._values[slot] for slot in slots]

    def _read(self, digests: list[str]) -> list[str]:
        """Read these entries, and return the digests of those that are missing."""
        read = partial(self._entries.read, request=self._request, types=self._types)
        for digest, value in zip(digests, self._entries.map(read, digests), strict=True):
            if value is not MISS:
                self._values[digest] = value
        return [digest for digest in digests if digest not in self._values]

    async def _read_async(self, digests: list[str], in_thread: InThread) -> list[str]:
        is_quick = len(digests) == 1 and self._request is None
        value = self._entries.read_without_blocking(digests[0], self._types) if is_quick else MISS
        if value is not MISS:
            self._values[digests[0]], digests = value, []
        if digests:
            return await in_thread(partial(self._read, digests))  # type: ignore[no-any-return]
        await anyio.lowlevel.checkpoint()
        return []

    def _to_compute(self, absent: list[str]) -> list[_Slot]:
        wanted, unknown = set(absent), (s for s in self._keys if s not in self._values)
        missing = [slot for slot in unknown if slot in wanted or type(slot) is int]
        self._counts.misses += len(missing)
        self._computed += len(missing)
        return missing

    def _accept(self, slots: list[_Slot], values: Any) -> Callable[[], None]:
        """Note the computed values, on the caller's thread. Return a function that stores them."""
        if isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Iterable):
            raise TypeError(
                f"compute must return a list with a value for each key, not {type(values).__name__}"
            )
        if len(values := list(values)) != len(slots):
            raise ValueError(
                f"compute returned {len(values):,} values for {len(slots):,} keys: return one for "
                "each key that it is given, in the same order"
            )
        self._values.update(zip(slots, values, strict=True))
        digests = [slot for slot in slots if type(slot) is str]
        flattened = {each: flatten_or_warn(self._values[each], self._types) for each in digests}
        storable = {digest: each for digest, each in flattened.items() if each is not None}
        return partial(
            self._store, storable, self._call.finish() if self._call and storable else None
        )

    def _store(self, flattened: dict[str, Flattened], may_store: Callable[[], bool] | None) -> None:
        def write(digest: str) -> bool:
            return self._entries.write(digest, flattened[digest])

        if may_store is None or may_store():
            written = zip(flattened, self._entries.map(write, list(flattened)), strict=True)
            stored = [digest for digest, is_stored in written if is_stored]
            if self._request is not None:  # return what later hits will
                self._read(stored)


def _distinct(digests: Sequence[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, digests)))


def _call_blocking(compute: Callable[[], Any]) -> Any:
    if inspect.iscoroutine(value := compute()):
        value.close()
        raise TypeError("compute returned a coroutine: use AsyncCache, which can await it")
    return value


async def call_awaiting(compute: Callable[[], Any]) -> Any:
    return await value if inspect.isawaitable(value := compute()) else value
