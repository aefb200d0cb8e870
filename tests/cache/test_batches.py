import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
import torch

from casstore import ConflictError, Store
from casstore.cache import AsyncCache, Cache, _claims
from tests.cache.helpers import run_together
from tests.helpers import open_descriptors


@pytest.fixture
def cache(quick_store):
    return Cache(quick_store, "things")


def test_only_the_missing_keys_are_computed_and_in_one_call(cache):
    batches, descriptors = [], open_descriptors()

    def embed(texts):
        batches.append(texts)
        return np.array([[len(text), 0] for text in texts])

    cache.put("bb", np.array([9, 9]))
    found = cache.get_or_compute_many(iter(["a", "bb", "ccc", "a"]), embed)
    assert (np.stack(found)[:, 0].tolist(), batches) == ([1, 9, 3, 1], [["a", "ccc"]])
    assert (cache.hits, cache.misses, open_descriptors()) == (2, 2, descriptors)
    assert cache.get_or_compute_many([], embed) == cache.get_many([]) == []
    assert cache.get_or_compute_many(["ccc"], pytest.fail)[0].tolist() == [3, 0]
    absent, tensor = cache.get_many(["absent", "a"], default=0, framework="torch")
    assert (absent, type(tensor), cache.hits, cache.misses) == (0, torch.Tensor, 4, 3)


@pytest.mark.parametrize(
    ("keys", "compute", "error", "message"),
    [
        ("ab", list, TypeError, "list of keys"),
        ([1, 2], None, TypeError, "function of a list"),
        ([1, 2], lambda keys: [0], ValueError, "1 values for 2 keys"),
        ([1, 2], dict.fromkeys, TypeError, "not dict"),
        ([1, 2], len, TypeError, "not int"),
        ([1, object()], list, TypeError, "cannot be a key"),
    ],
)
def test_a_bad_batch_stores_nothing_and_keeps_no_claim(cache, keys, compute, error, message):
    with pytest.raises(error, match=message):
        cache.get_or_compute_many(keys, compute)
    assert (len(cache), _claims._table().holders) == (0, {})


def test_a_batch_larger_than_the_locks_and_the_cache(quick_store, monkeypatch):
    monkeypatch.setattr(_claims, "_MAX_LOCKS", 3)
    cache = Cache(quick_store, "things", max_bytes=1000)
    assert cache.get_or_compute_many(range(20), list) == list(range(20))


@pytest.mark.parametrize("fails", [False, True])
def test_a_batch_computes_its_free_keys_before_it_waits(cache, fails):
    started, computed, batches = threading.Event(), threading.Event(), []

    def slow():
        started.set()
        assert computed.wait(30)
        return 1 / 0 if fails else "theirs"

    def compute(keys):
        batches.append(keys)
        computed.set()
        return keys

    with ThreadPoolExecutor(1) as pool:
        pool.submit(cache.get_or_compute, 2, slow)
        started.wait()
        assert cache.get_or_compute_many([1, 2, 3], compute) == [1, 2 if fails else "theirs", 3]
    assert batches == [[1, 3], [2]][: 1 + fails]


def test_processes_with_overlapping_batches_compute_each_key_once(quick_store):
    code = """
        def compute(keys):
            print(*keys)
            time.sleep(0.05)
            return keys
        keys = list(range(30))[:: 1 if rank else -1]
        assert Cache(store, "things").get_or_compute_many(keys, compute) == keys
    """
    assert sorted(map(int, "".join(run_together(code, quick_store, 2)).split())) == [*range(30)]


@pytest.mark.anyio
async def test_tasks_with_overlapping_batches(quick_store):
    cache, computed = AsyncCache(quick_store, "things"), []

    async def compute(keys):
        computed.extend(keys)
        await anyio.sleep(0.01)
        return [-key for key in keys]

    async def ask(keys):
        assert await cache.get_or_compute_many(keys, compute) == [-key for key in keys]

    async with anyio.create_task_group() as group:
        for start in range(5):
            group.start_soon(ask, range(start, start + 4))
    assert sorted(computed) == list(range(8))
    assert await cache.get_many([7, 8]) == [-7, None]


def test_batches_on_a_bucket(bucket):
    cache = Cache(Store(bucket.location), "things")
    assert cache.get_or_compute_many([1, 2], list) == [1, 2]
    assert cache.get_many([2, 3, 1]) == [2, None, 1]


@pytest.mark.parametrize("count", [2, 3])
def test_threads_that_wait_for_each_other_raise_once(quick_store, count):
    caches, all_started = (
        [Cache(quick_store, f"c{n}") for n in range(count)],
        threading.Barrier(count),
    )

    def work(number):
        def compute():
            all_started.wait(30)
            return caches[number - 1].get_or_compute("key", int)

        return caches[number].get_or_compute("key", compute)

    with ThreadPoolExecutor(count) as pool:
        errors = [each.exception(30) for each in [pool.submit(work, n) for n in range(count)]]
    assert [type(error) for error in errors if error] == [ConflictError]


@pytest.mark.anyio
async def test_tasks_that_wait_for_each_other_raise_but_not_those_that_share(quick_store):
    cache, outcomes = AsyncCache(quick_store, "things"), []

    async def work(mine, other, started):
        async def compute():
            started[mine].set()
            await started[other].wait()
            await anyio.sleep(0.01)
            return 0 if mine == other else await cache.get_or_compute(other, int)

        try:
            outcomes.append(await cache.get_or_compute(mine, compute))
        except ConflictError:
            outcomes.append("raised")

    for edges in (["ab", "ba"], ["ce", "de", "ee"]):
        started = {mine: anyio.Event() for mine, _ in edges}
        async with anyio.create_task_group() as group:
            for mine, other in edges:
                group.start_soon(work, mine, other, started)
    assert outcomes == ["raised", 0, 0, 0, 0]


@pytest.mark.parametrize("is_cycle", [True, False])
def test_processes_that_wait_for_each_other_raise(quick_store, is_cycle):
    code = f"""
        cache = Cache(store, "things")
        def compute():
            cache.put(("started", rank), 1)
            while ("started", 1 - rank) not in cache:
                time.sleep(0.01)
            if rank or {is_cycle}:
                return cache.get_or_compute(1 - rank, int)
            time.sleep(0.5)
        try:
            cache.get_or_compute(rank, compute)
        except RuntimeError as error:
            print(error)
    """
    assert ("neither could end" in "".join(run_together(code, quick_store, 2))) == is_cycle
    assert quick_store.check().ok
