"""Blobs of 4 KiB: durable batches, and awaited gets."""

import asyncio
import itertools
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import aiofiles
import anyio
import diskcache
import lmdb
import numpy as np

from bench.harness import Contender, Session, fsync
from casstore import AsyncStore, Store

_BLOB_BYTES = 4096
_THREADS = 8
_TASKS, _CALLERS = 300, 32

Put = Callable[[list[bytes]], list[Any]]


def _require_equal(expected: list[bytes], found: list[bytes]) -> None:
    if found != expected:
        raise AssertionError("the blobs differ")


def _files(folder: Path, threads: int) -> tuple[Put, Callable[[Path], bytes]]:
    """Nothing is hashed, and the one folder is synced once for the batch."""
    folder.mkdir()
    numbers = itertools.count()

    def put(data: bytes) -> Path:
        path = folder / str(next(numbers))
        with open(f"{path}.tmp", "wb", buffering=0) as file:
            file.write(data)
            os.fsync(file.fileno())
        os.rename(f"{path}.tmp", path)
        return path

    def put_many(datas: list[bytes]) -> list[Path]:
        with ThreadPoolExecutor(threads) as pool:
            paths = list((pool.map if threads > 1 else map)(put, datas))
        fsync(folder)
        return paths

    return put_many, Path.read_bytes


def _lmdb(database: lmdb.Environment) -> tuple[Put, Callable[[bytes], bytes]]:
    numbers = itertools.count()

    def put_many(datas: list[bytes]) -> list[bytes]:
        keys = [b"%012d" % next(numbers) for _ in datas]
        with database.begin(write=True) as writing:
            writing.cursor().putmulti(zip(keys, datas, strict=True), append=True)
        return keys

    def get(key: bytes) -> bytes:
        with database.begin() as reading:
            return reading.get(key)

    return put_many, get


def _diskcache(cache: diskcache.Cache) -> tuple[Put, Callable[[int], bytes]]:
    numbers = itertools.count()

    def put_many(datas: list[bytes]) -> list[int]:
        keys = [next(numbers) for _ in datas]
        with cache.transact():
            for key, data in zip(keys, datas, strict=True):
                cache.set(key, data)
        return keys

    return put_many, cache.get


def _fresh_blobs(random: np.random.Generator, count: int) -> list[bytes]:
    return [random.bytes(_BLOB_BYTES) for _ in range(count)]


def _putter(name: str, put_many: Put, get: Callable[[Any], bytes], count: int) -> Contender:
    random, datas = np.random.default_rng(0), []

    def prepare() -> None:
        datas[:] = _fresh_blobs(random, count)
        os.sync()

    def verify(keys: list[Any]) -> None:
        _require_equal(datas, list(map(get, keys)))

    return Contender(name, partial(put_many, datas), prepare, verify)


async def _from_tasks(call: Callable[[Any], Awaitable[Any]], items: list[Any]) -> list[Any]:
    results, numbered = [None] * len(items), enumerate(items)

    async def work() -> None:
        for number, item in numbered:
            results[number] = await call(item)

    await asyncio.gather(*(work() for _ in range(_TASKS)))
    return results


def _from_threads(call: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    with ThreadPoolExecutor(_CALLERS) as pool:
        return list(pool.map(call, items))


def _race_callers(session: Session, folder: Path, count: int) -> None:
    stores = (AsyncStore(folder / f"callers{number}") for number in itertools.count())
    names = map(str, itertools.count())

    def ways(verb: str, batch: Callable, one: Callable, get: Callable) -> list[Contender]:
        whole, tasks, threads, loop = itertools.islice(stores, 4)
        found = {
            f"casstore, {verb}_many": (whole, partial(batch, whole.sync)),
            f"casstore, {_TASKS} tasks": (
                tasks,
                lambda datas: asyncio.run(_from_tasks(partial(one, tasks), datas)),
            ),
            f"casstore, {_CALLERS} threads": (
                threads,
                partial(_from_threads, partial(one, threads.sync)),
            ),
            "casstore, a loop": (loop, lambda datas: [one(loop.sync, data) for data in datas]),
        }
        return [_putter(k, way, partial(get, at.sync), count) for k, (at, way) in found.items()]

    puts = ways("put", Store.put_many, lambda store, data: store.put(data), Store.get)
    rates = session.race("Durable puts by many callers", puts, count, "blobs/s")
    ratio = rates.over(puts[0].name, puts[1].name)
    session.target(f"Puts from {_TASKS} tasks, over put_many", ratio, at_least=0.7)
    saves = ways(
        "save",
        lambda store, datas: store.save_many({next(names): data for data in datas}),
        lambda store, data: store.save(next(names), data),
        lambda store, info: store.load(info.name),
    )
    session.race("Durable saves of 4 KiB by many callers", saves, count, "values/s")


def _race_puts(session: Session, folder: Path, count: int) -> None:
    store, serial = Store(folder / "puts"), "fsync and rename"
    with (
        lmdb.open(str(folder / "lmdb"), map_size=1 << 34) as database,
        diskcache.Cache(str(folder / "diskcache"), sqlite_synchronous=2) as cache,
    ):
        ways = {
            "casstore": (store.put_many, store.get),
            serial: _files(folder / "serial", 1),
            f"{serial}, {_THREADS} threads": _files(folder / "parallel", _THREADS),
            "LMDB, one transaction": _lmdb(database),
            "diskcache, one transaction": _diskcache(cache),
        }
        contenders = [_putter(name, *way, count) for name, way in ways.items()]
        rates = session.race(f"Durable puts of {count:,} blobs", contenders, count, "blobs/s")
    for name, aim in ((serial, 8), (f"{serial}, {_THREADS} threads", 3)):
        session.target(f"put_many, over {name}", rates.over(name), at_least=aim)


async def _with_aiofiles(path: Path) -> bytes:
    async with aiofiles.open(path, "rb", buffering=0) as file:
        return await file.read()


def _race_gets(session: Session, folder: Path, count: int) -> None:
    datas, store = _fresh_blobs(np.random.default_rng(1), count), AsyncStore(folder / "gets")
    digests, paths = store.sync.put_many(datas), _files(folder / "files", _THREADS)[0](datas)

    def getter(name: str, get: Callable[[Any], Awaitable[bytes]], keys: list[Any]) -> Contender:
        async def get_all() -> None:
            found[:] = [await get(key) for key in keys]

        found: list[bytes] = []
        return Contender(
            name,
            lambda: asyncio.run(get_all()),
            found.clear,
            lambda _: _require_equal(datas, found),
        )

    contenders = [
        getter("casstore", store.get, digests),
        getter("aiofiles", _with_aiofiles, paths),
        getter("anyio.to_thread", partial(anyio.to_thread.run_sync, Path.read_bytes), paths),
    ]
    rates = session.race("Awaited gets, one after another", contenders, count, "blobs/s")
    session.target("await get, over aiofiles", rates.over("aiofiles"), at_least=20)


def callers(session: Session, folder: Path) -> None:
    _race_callers(session, folder, 70 if session.quick else 2_000)


def run(session: Session, folder: Path) -> None:
    session.note_versions("aiofiles", "lmdb", "diskcache")
    count = 70 if session.quick else 2_000
    _race_gets(session, folder, count)
    _race_puts(session, folder, count)
    callers(session, folder)
