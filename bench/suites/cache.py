"""The caches, beside diskcache and JAX's own file cache."""

import asyncio
import itertools
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diskcache
import numpy as np
from jax._src.lru_cache import LRUCache

from bench.harness import Contender, Session, fsync
from casstore import Store
from casstore.cache import AsyncCache, Cache, TuneCache

_KIB, _MIB = 1 << 10, 1 << 20
_NO_LIMIT = 1 << 40
_LRU = {"eviction_policy": "least-recently-used"}


class _DiskCache:
    """diskcache. Its default eviction policy does not track reads, so it has the fastest gets."""

    def __init__(self, folder: Path, *, durable: bool = False, **settings: Any) -> None:
        disk = _SyncedDisk if durable else diskcache.Disk
        settings = {"size_limit": _NO_LIMIT, "sqlite_synchronous": 2 if durable else 0, **settings}
        cache = diskcache.Cache(str(folder), disk=disk, **settings)
        self.get, self.put = cache.get, cache.set


class _SyncedDisk(diskcache.Disk):
    """diskcache keeps large values in files, which it does not sync."""

    def store(self, *arguments: Any, **options: Any) -> Any:
        size, mode, file, value = super().store(*arguments, **options)
        if file is not None:
            fsync(Path(self._directory, file))
        return size, mode, file, value


class _SyncedJaxCache(LRUCache):
    def put(self, key: str, value: bytes) -> None:
        super().put(key, value)
        fsync(Path(self.path, f"{key}-cache"))


def _ours(folder: Path, max_bytes: int = _NO_LIMIT, **options: Any) -> Cache:
    return Cache(Store(folder, **options), "bench", max_bytes=max_bytes)


def _getter(name: str, cache: Any, keys: list[str], value: Any, passes: int) -> Contender:
    for key in keys:
        cache.put(key, value)

    def get_all() -> Any:
        get = cache.get
        for key in keys * passes:
            found = get(key)
        return found

    return Contender(name, get_all, verify=partial(_require_equal, value))


def _require_equal(expected: Any, found: Any) -> None:
    if found is None or bytes(found) != bytes(expected):
        raise AssertionError("the cache did not return what was put")


def _gets(session: Session, folder: Path, label: str, value: Any, count: int) -> None:
    caches = {
        "casstore (LRU, checked)": _ours(folder / "ours"),
        "casstore, durable=False": _ours(folder / "quick", durable=False),
        "diskcache": _DiskCache(folder / "diskcache"),
        "diskcache, LRU": _DiskCache(folder / "diskcache-lru", **_LRU),
    }
    if isinstance(value, bytes):
        caches["JAX, unbounded"] = LRUCache(str(folder / "jax"), max_size=-1)
        caches["JAX, LRU"] = LRUCache(str(folder / "jax-lru"), max_size=_NO_LIMIT)
    keys = [f"key-{number}" for number in np.random.default_rng(0).permutation(count)]
    contenders = [_getter(name, cache, keys, value, 3) for name, cache in caches.items()]
    awaited = AsyncCache(Store(folder / "ours"), "bench")

    async def get_all() -> Any:
        for key in keys * 3:
            found = await awaited.get(key)
        return found

    check = partial(_require_equal, value)
    contenders.append(Contender("casstore, awaited", lambda: asyncio.run(get_all()), verify=check))
    os.sync()
    session.race(f"Gets of {label}, over {count} keys", contenders, 3 * count, "gets/s")


def _first_gets(session: Session, folder: Path, value: bytes, count: int) -> None:
    """Time gets over more entries than the CPU's caches hold."""
    caches = {
        "casstore (LRU, checked)": _ours(folder / "ours", durable=False),
        "diskcache": _DiskCache(folder / "diskcache"),
    }
    keys = [f"key-{number}" for number in np.random.default_rng(0).permutation(count)]
    contenders = [_getter(name, cache, keys, value, 1) for name, cache in caches.items()]
    os.sync()
    title = f"Gets of 4 KiB of bytes, over {count:,} keys"
    rates = session.race(title, contenders, count, "gets/s")
    session.target(
        f"{title}, over diskcache", rates.over("diskcache", contenders[0].name), at_least=1
    )


def _putter(name: str, cache: Any, value: bytes, count: int) -> Contender:
    fresh = itertools.count()

    def put_all() -> str:
        for number in itertools.islice(fresh, count):
            cache.put(key := f"key-{number}", value)
        return key

    return Contender(name, put_all, os.sync, lambda key: _require_equal(value, cache.get(key)))


def _puts(session: Session, folder: Path, label: str, value: bytes, count: int) -> None:
    """The bounded caches are full, so each put also evicts."""
    limit = count * (len(value) + _KIB) + 256 * _KIB
    # diskcache evicts ten entries at a time, which must not include the newest.
    bounded = {"size_limit": limit, "cull_limit": max(1, min(10, count // 4)), **_LRU}
    for durable in (False, True):
        path, jax_cache = folder / str(durable), _SyncedJaxCache if durable else LRUCache
        caches = {
            "casstore (LRU)": _ours(path / "ours", limit, durable=durable),
            "diskcache, LRU": _DiskCache(path / "disk", durable=durable, **bounded),
            "JAX, unbounded": jax_cache(str(path / "jax"), max_size=-1),
            "JAX, LRU": jax_cache(str(path / "jax-lru"), max_size=limit),
        }
        contenders = [_putter(name, cache, value, count) for name, cache in caches.items()]
        kind = "Durable puts (peers plus fsync)" if durable else "Puts without syncs"
        rates = session.race(f"{kind} of {label}", contenders, count, "puts/s")
        ratio = rates.over("diskcache, LRU", contenders[0].name)
        session.target(f"{kind} of {label}, over diskcache with LRU", ratio, at_least=0.7)


def _microseconds(work: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return 1e6 * (time.perf_counter() - start) / calls


def _tuning(session: Session, folder: Path) -> None:
    tuned, candidates = TuneCache(Store(folder), "bench"), {"sum": np.sum, "max": np.max}
    key, settings = ("reduce", (1024, 1024), "float32"), {"op": "reduce", "rows": 1024}
    for tuned_key in (key, settings):
        tuned.best(tuned_key, candidates, measure=id, checksum="v1")
    tuned.best(key, candidates, measure=id)
    lookups = {
        "get, tuple key": partial(tuned.get, key, "v1"),
        "get, dict key": partial(tuned.get, settings, "v1"),
        "best, given a checksum": partial(tuned.best, key, candidates, checksum="v1"),
        "best, computing the checksum": partial(tuned.best, key, candidates),
    }
    rows = []
    for name, lookup in lookups.items():
        if lookup() not in candidates:
            raise AssertionError(f"{name} missed")
        calls = 10 if session.quick else 5_000
        taken = statistics.median(_microseconds(lookup, calls) for _ in range(session.rounds))
        rows.append({"name": name, "microseconds": taken})
    session.report("TuneCache memory hits", rows)


def _memoizing(session: Session, folder: Path) -> None:
    """Time a function that reads an encoder of MiniLM's size, with 22 million random weights."""
    import torch

    width, layers, words = (24, 1, 100) if session.quick else (384, 6, 30_522)
    layer = torch.nn.TransformerEncoderLayer(width, 12, 4 * width, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, layers)
    model = torch.nn.Sequential(torch.nn.Embedding(words, width), encoder).eval()

    def embed(tokens: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            return model(tokens).mean(1)

    cache, tokens = Cache(Store(folder), "c"), torch.arange(16 * 16).reshape(16, 16) % words
    functions = {
        "computing": embed,
        "a hit": cache.memoize(embed),
        "a hit, given a name": cache.memoize(embed, name="v1"),
    }
    rows = []
    for name, function in functions.items():
        (call := partial(function, tokens))()
        taken = statistics.median(_microseconds(call, 3) for _ in range(session.rounds))
        rows.append({"name": name, "microseconds": taken})
    if cache.misses != 2:
        raise AssertionError(f"{cache.misses} calls missed")
    session.report("memoize, of a function that reads a model", rows)


def gets(session: Session, folder: Path) -> None:
    small, (label, large) = _value(4 * _KIB), _large_value(session)
    many, few = (8, 2) if session.quick else (500, 8)
    _gets(session, folder / "get-small", "4 KiB of bytes", small, many)
    _first_gets(session, folder / "get-first", small, 40 * many)
    _gets(session, folder / "get-array", "a 4 KiB array", np.frombuffer(small, np.float32), many)
    _gets(session, folder / "get-large", f"{label} of bytes", large, few)


def puts(session: Session, folder: Path) -> None:
    some, few = (4, 2) if session.quick else (50, 8)
    _puts(session, folder / "put-small", "4 KiB", _value(4 * _KIB), some)
    _puts(session, folder / "put-large", *_large_value(session), few)


def _value(size: int) -> bytes:
    return np.random.default_rng(0).bytes(size)


def _large_value(session: Session) -> tuple[str, bytes]:
    return ("128 KiB", _value(128 * _KIB)) if session.quick else ("4 MiB", _value(4 * _MIB))


def run(session: Session, folder: Path) -> None:
    session.note_versions("diskcache", "jax")
    _tuning(session, folder / "tuning")  # first, while the kernel has nothing to write back
    _memoizing(session, folder / "memoizing")
    gets(session, folder)
    puts(session, folder)
