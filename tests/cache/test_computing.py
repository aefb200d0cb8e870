import asyncio
import os
import threading
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
import torch

from casstore import AsyncStore
from casstore.cache import AsyncCache, Cache
from tests.cache.helpers import entry_files, room_for, run_together, running
from tests.helpers import MIB, assert_same, files_in, flip, noise, open_descriptors

Pair = namedtuple("Pair", "left right")

STUCK = """
    import os, sys
    from casstore import Store
    from casstore.cache import Cache
    def compute():
        if not os.fork():  # it outlives its parent, as a loader's worker may
            os.read(0, 1)
            os._exit(0)
        print("computing", flush=True)
        os.read(0, 1)
    Cache(Store(sys.argv[1]), "things").get_or_compute("key", compute)
"""


def test_threads_compute_once(store, cache):
    calls, start, descriptors = [], threading.Barrier(8), open_descriptors()

    def compute():
        calls.append(1)
        time.sleep(0.05)

    def ask(number):
        start.wait()
        return (cache if number % 2 else Cache(store, "things")).get_or_compute("key", compute)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [None] * 8
    assert len(calls) == 1
    assert cache.hits + cache.misses == 4
    assert open_descriptors() == descriptors


def test_processes_compute_once(store):
    code = """
        def compute(key):
            print("computed", key)
            time.sleep(0.02)
            return rank
        cache = Cache(store, "things")
        print("got", [cache.get_or_compute(key, lambda: compute(key)) for key in range(10)])
    """
    lines = "".join(run_together(code, store, 3)).splitlines()
    assert sorted(line for line in lines if "computed" in line) == [
        f"computed {key}" for key in range(10)
    ]
    assert len({line for line in lines if "got" in line}) == 1


def test_a_waiter_takes_over_from_a_killed_process(store, cache):
    with running(STUCK, store.location) as process, ThreadPoolExecutor(1) as pool:
        try:
            assert process.stdout.readline() == "computing\n"
            waiter = pool.submit(cache.get_or_compute, "key", lambda: "mine")
            assert cache.get_or_compute("other", lambda: 1) == 1
            store.gc(timeout=1)  # no store lock is held meanwhile
            with pytest.raises(TimeoutError):
                waiter.result(0.2)
        finally:
            process.kill()
        assert waiter.result(30) == "mine"


def test_a_waiter_takes_over_from_a_compute_that_raises(cache):
    with ThreadPoolExecutor(1) as pool:
        waiters = []

        def fail():
            waiters.append(pool.submit(cache.get_or_compute, "key", lambda: 2))
            time.sleep(0.05)
            raise KeyError("mine")

        with pytest.raises(KeyError, match="mine"):
            cache.get_or_compute("key", fail)
        assert waiters[0].result() == 2


def test_compute_may_use_the_cache_even_for_its_own_key(store, cache):
    def chain(depth):
        return cache.get_or_compute(depth, lambda: depth and chain(depth - 1) + 1)

    assert chain(60) == 60
    assert cache.get_or_compute("key", lambda: cache.get_or_compute("key", lambda: 1) + 1) == 2
    assert len(files_in(store, "locks")) == 3  # none for a key


def test_a_miss_gives_what_a_hit_will(cache):
    def compute():
        return Pair(np.ones(2), 1)

    for key, options, expected in [
        (1, {}, compute()),
        (2, {"like": compute()}, compute()),
        (3, {"framework": "torch"}, Pair(torch.ones(2, dtype=torch.float64), 1)),
    ]:
        for _ in range(2):
            assert_same(cache.get_or_compute(key, compute, **options), expected)
    assert (cache.hits, cache.misses) == (3, 3)


def test_bad_computes(cache):
    with pytest.raises(TypeError, match="compute must be a function"):
        cache.get_or_compute("key", 5)
    with pytest.raises(TypeError, match="AsyncCache"):
        cache.get_or_compute("key", lambda: asyncio.sleep(0))


@pytest.fixture
def awaited(store):
    return AsyncCache(AsyncStore(store.location), "things")


@pytest.mark.anyio
@pytest.mark.parametrize("value", [noise(1000), noise(MIB), torch.ones(2)], ids=len)
async def test_the_async_cache_is_the_same_cache(store, cache, awaited, value):
    key = {"array": np.arange(3)}
    assert await awaited.get(key, 0) == 0
    assert await awaited.put(key, value)
    assert_same(await awaited.get(key), value)
    assert_same(cache.get(key), value)
    assert await awaited.contains(key)
    flip(entry_files(store)[0], -1)
    assert await awaited.get(key) is None
    assert not await awaited.contains(key)
    assert await awaited.delete(key)
    cache.put("other", 1)
    await awaited.clear()
    assert (store.names(), awaited.hits, awaited.misses) == ([], 1, 2)
    with pytest.raises(TypeError, match="contains"):
        assert key in awaited


@pytest.mark.anyio
async def test_an_awaited_hit_is_a_use(store):
    awaited = AsyncCache(store, "things", max_bytes=room_for(2, 5000))
    for key in "abc":
        await awaited.put(key, bytes(5000))
        await awaited.get("a")
    assert [await awaited.contains(key) for key in "abc"] == [True, False, True]


@pytest.mark.anyio
async def test_many_tasks_compute_each_key_once_with_few_descriptors(quick_store):
    awaited, calls, results = AsyncCache(quick_store, "things"), [], []
    all_computing, before = anyio.Event(), open_descriptors()

    async def compute(key):
        calls.append(key)
        if len(calls) == 100:
            assert open_descriptors() < before + 50
            all_computing.set()
        await all_computing.wait()
        return key

    async def ask(key):
        results.append(await awaited.get_or_compute(key, lambda: compute(key)) == key)

    async with anyio.create_task_group() as group:
        for number in range(300):
            group.start_soon(ask, number % 100)
    assert (sorted(calls), results) == (list(range(100)), [True] * 300)
    assert (awaited.hits, awaited.misses) == (200, 100)


@pytest.mark.anyio
async def test_a_thread_and_a_task_take_over_from_a_cancelled_task(cache, awaited):
    started, results = anyio.Event(), []

    async def hang():
        started.set()
        await anyio.sleep_forever()

    async def ask_in_task():
        results.append(await awaited.get_or_compute("key", lambda: "task"))

    async def ask_in_thread():
        results.append(
            await anyio.to_thread.run_sync(cache.get_or_compute, "key", lambda: "thread")
        )

    async with anyio.create_task_group() as waiters, anyio.create_task_group() as computer:
        computer.start_soon(awaited.get_or_compute, "key", hang)
        await started.wait()
        waiters.start_soon(ask_in_task)
        waiters.start_soon(ask_in_thread)
        await anyio.sleep(0.05)
        assert results == []
        computer.cancel_scope.cancel()
    assert results in (["task"] * 2, ["thread"] * 2)


@pytest.mark.anyio
async def test_waiting_for_another_process_can_be_cancelled(store, awaited):
    with running(STUCK, store.location) as process:
        process.stdout.readline()
        with anyio.move_on_after(0.1) as scope:
            await awaited.get_or_compute("key", os.getpid)
        assert scope.cancelled_caught
        process.kill()
        assert await awaited.get_or_compute("key", os.getpid) == os.getpid()


@pytest.mark.anyio
async def test_a_task_never_waits_for_itself(cache, awaited):
    started = anyio.Event()

    async def outer():
        inner = await awaited.get_or_compute("nested", lambda: 1)
        return inner + 1

    async def hang():
        started.set()
        await anyio.sleep_forever()

    assert await awaited.get_or_compute("nested", outer) == 2
    async with anyio.create_task_group() as group:
        group.start_soon(awaited.get_or_compute, "key", hang)
        await started.wait()
        assert cache.get_or_compute("key", lambda: 3) == 3  # blocks the loop that would release it
        group.cancel_scope.cancel()


@pytest.mark.asyncio
async def test_a_cancelled_put_does_not_overwrite_a_later_one(store, monkeypatch):
    staged, resume, fsync = threading.Event(), threading.Event(), os.fsync

    def slow_once(fd):
        if not staged.is_set():
            staged.set()
            resume.wait()
        fsync(fd)

    async with AsyncStore(store.location) as async_store:
        awaited = AsyncCache(async_store, "things")
        monkeypatch.setattr(os, "fsync", slow_once)
        early = asyncio.create_task(awaited.put("key", "early"))
        await asyncio.to_thread(staged.wait)
        early.cancel()
        await asyncio.wait([early])
        await awaited.put("key", "late")
        resume.set()
    assert await awaited.get("key") == "late"
    assert files_in(store, "tmp") == []
