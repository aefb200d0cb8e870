"""Calls that share their syncs: `save_many`, and `put` and `save` from many tasks or threads."""

import errno
import logging
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial

import anyio
import numpy as np
import pytest
from blake3 import blake3

from casstore import AsyncStore, ConflictError, ReadOnlyError, Store, UnsupportedValueError
from casstore._repository import locks
from casstore._repository.ordering import Ticket
from casstore._runtime.mounts import Mount
from tests.helpers import assert_same, files_in, noise, run_python, weights
from tests.trials import syscalls
from tests.trials.syscalls import failing
from tests.trials.workload import in_one_batch


@pytest.fixture(params=[True, False], ids=["syncfs", "fsync"])
def syncfs(request, monkeypatch):
    monkeypatch.setattr(Mount, "suits_syncfs", lambda _: request.param)
    monkeypatch.setattr("casstore._backends.directory_writer._BULK_FILES", 3)
    return request.param


@contextmanager
def counting(monkeypatch):
    monkeypatch.setattr(Mount, "suits_syncfs", lambda _: True)
    calls = Counter()
    with syscalls.intercepted(lambda name, real, given: calls.update([name]) or real(*given)):
        yield calls


def at_once(group, calls):
    with in_one_batch(group, len(calls)), ThreadPoolExecutor(len(calls)) as threads:
        return wait_for([threads.submit(call) for call in calls])


def wait_for(futures):
    assert not wait(futures, 60).not_done
    return [future.exception() or future.result() for future in futures]


def is_sync_of(folder):
    return lambda name, given: (
        name == "fsync" and os.readlink(f"/proc/self/fd/{given[0]}").endswith(folder)
    )


@pytest.mark.anyio
async def test_tasks_share_their_syncs_unasked(tmp_path, monkeypatch):
    store, datas = AsyncStore(tmp_path), [noise(100, seed) for seed in range(400)]
    with counting(monkeypatch) as calls:
        async with anyio.create_task_group() as tasks:
            for number, data in enumerate(datas):
                tasks.start_soon(store.put, data)
                tasks.start_soon(store.save, f"v/{number}", data)
    assert calls["fsync"] + calls["syncfs"] < 400  # alone, they would take over 2,000
    assert store.sync.get_many([blake3(data).hexdigest() for data in datas]) == datas
    assert store.sync.load_many(f"v/{number}" for number in range(400)) == datas


def test_each_thread_gets_its_own_result(any_store, syncfs):
    datas = [b"same", bytearray(b"same"), noise(200_000), np.arange(9), b""]
    digests = at_once(any_store._puts(), [partial(any_store.put, data) for data in datas])
    assert any_store.get_many(digests) == [bytes(data) for data in datas]
    values = {str(n): [weights(30_000, n % 2), n] for n in range(5)}
    saves = [partial(any_store.save, name, value, meta=name) for name, value in values.items()]
    assert at_once(any_store._saves(), saves) == list(map(any_store.info, values))
    assert_same(any_store.load_many(values), list(values.values()))
    assert any_store.check().ok and files_in(any_store, "tmp") == []


def test_conditions_hold_within_a_batch(store, syncfs, monkeypatch):
    monkeypatch.setattr(Ticket, "must_wait", lambda _: False)  # as for calls at the same moment
    version = store.save("old", 0).version
    saves = [partial(store.save, "new", n, overwrite=False) for n in range(3)]
    saves += [partial(store.save, "old", n, if_version=version) for n in range(3)]
    found = at_once(store._saves(), saves)
    for name, outcomes in (("new", found[:3]), ("old", found[3:])):
        [winner] = [n for n, each in enumerate(outcomes) if not isinstance(each, ConflictError)]
        assert store.load(name) == winner


@pytest.mark.parametrize("call", ["write", "rename"])
def test_a_put_fails_alone(store, syncfs, call):
    datas = [b"one", b"damaged", b"two", b"three"]

    def is_bad(name, given):
        return name == call and (
            given[1] == len(b"damaged")
            if call == "write"
            else blake3(b"damaged").hexdigest() in given[1]
        )

    with failing(is_bad, errno.ENOSPC):
        found = at_once(store._puts(), [partial(store.put, data) for data in datas])
    assert found.pop(1).errno == errno.ENOSPC
    assert store.get_many(found) == [b"one", b"two", b"three"] and len(store.digests()) == 3


def test_a_save_fails_alone(store, syncfs):
    shared, bad = weights(30_000), weights(30_001)
    values = {"0": [shared], "1": [shared, bad], "2": [shared]}
    saves = [partial(store.save, name, value) for name, value in values.items()]
    with failing(
        lambda name, given: name == "rename" and blake3(bad.data.cast("B")).hexdigest() in given[1]
    ):
        found = at_once(store._saves(), saves)
    assert [isinstance(each, OSError) for each in found] == [False, True, False]
    assert_same(store.load_many(store.names()), [[shared]] * 2)


def test_no_save_references_a_shared_chunk_whose_write_failed(store, syncfs):
    shared, failures = weights(30_000), iter([True])
    saves = [partial(store.save, str(n), shared) for n in range(4)]
    with failing(lambda name, _: name == "write" and next(failures, False)):
        at_once(store._saves(), saves)
    assert not next(failures, False)
    assert_same(store.load_many(list("0123")), [shared] * 4)


@pytest.mark.parametrize("kind", ["put", "save"])
def test_a_failed_sync_of_an_existing_file_is_not_tried_again(store, monkeypatch, kind):
    monkeypatch.setattr(Mount, "suits_syncfs", lambda _: False)
    data, failures = noise(200_000), iter([True])
    unsynced = Store(store.location, durable=False)
    unsynced.put(data), unsynced.save("unsynced", data)
    group = store._puts() if kind == "put" else store._saves()
    calls = [
        partial(store.put, data) if kind == "put" else partial(store.save, n, data) for n in "ab"
    ]
    is_its_sync = is_sync_of(blake3(data).hexdigest())
    with failing(lambda *call: is_its_sync(*call) and next(failures, False)):
        assert [each.errno for each in at_once(group, calls)] == [errno.EIO] * 2


def test_each_call_of_a_batch_logs_its_own_bytes_and_dedup_hits(store, caplog):
    old, new = noise(200_000, 1), noise(300_000, 2)
    store.save("before", old), store.put(old)
    caplog.set_level(logging.DEBUG, "casstore")
    at_once(store._saves(), [partial(store.save, "old", old), partial(store.save, "new", new)])
    at_once(store._puts(), [partial(store.put, old), partial(store.put, new)])
    logged = [(r.args["operation"], r.args["bytes"], r.args["dedup_hits"]) for r in caplog.records]
    counts = [(200_000, 1), (300_000, 0)]
    assert sorted(logged) == [(kind, *each) for kind in ("put", "save") for each in counts]


def test_a_failed_sync_fails_all_that_shared_it_and_is_not_tried_again(store, syncfs):
    failures = iter([True])
    is_shared = lambda name, given: name == "syncfs" or is_sync_of("/blobs")(name, given)  # noqa: E731
    with failing(lambda *call: is_shared(*call) and next(failures, False)):
        found = at_once(store._puts(), [partial(store.put, noise(9, n)) for n in range(4)])
    assert [each.errno for each in found] == [errno.EIO] * 4 and len(set(map(id, found))) == 4


def test_a_failed_sync_of_names_puts_every_old_value_back(store, syncfs):
    store.save_many({"a": "old", "b": "old"})
    with failing(is_sync_of("/names")):
        found = at_once(store._saves(), [partial(store.save, name, "new") for name in "abc"])
        with pytest.raises(OSError, match="Input/output") as raised:
            store.save_many(dict.fromkeys("abc", "new"))
    assert [each.errno for each in found] == [errno.EIO] * 3
    assert raised.value.__notes__ == ["save_many saved all but ['a', 'b', 'c']"]
    assert store.load_many(store.names()) == ["old", "old"]


def test_a_name_that_is_locked_holds_up_no_other(store):
    with in_one_batch(store._saves(), 2), ThreadPoolExecutor(3) as threads:
        with locks.changing_name(store._repository.local, "held"):
            held, free = (threads.submit(store.save, name, 1) for name in ("held", "free"))
            assert free.result(60).name == "free"
            assert threads.submit(store.save, "later", 1).result(60).name == "later"
            assert not held.done()
        assert held.result(60).name == "held"


@pytest.mark.anyio
async def test_a_save_is_cancelled_alone_and_never_lands_later(tmp_path, syncfs):
    store, scope = AsyncStore(tmp_path), anyio.CancelScope()
    staged, go_on = threading.Event(), threading.Event()
    real = locks.changing_names

    def pausing(*arguments, **options):
        staged.set()
        go_on.wait(60)
        return real(*arguments, **options)

    async def cancelled():
        with scope:
            await store.save("cancelled", "never")

    with pytest.MonkeyPatch.context() as patched, in_one_batch(store.sync._saves(), 3):
        patched.setattr(locks, "changing_names", pausing)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(store.save, "before", 1)
            tasks.start_soon(cancelled)
            tasks.start_soon(store.save, "after", 2)
            await anyio.to_thread.run_sync(staged.wait)
            scope.cancel()
            await anyio.wait_all_tasks_blocked()
            Store(tmp_path).save("cancelled", "later")
            go_on.set()
    await store.close()
    assert await store.load_many(["before", "cancelled", "after"]) == [1, "later", 2]
    assert files_in(store, "tmp") == []


@pytest.mark.anyio
async def test_saves_of_one_name_keep_their_order_among_others(tmp_path):
    store, called = AsyncStore(tmp_path), {}

    async def save(number):
        called[name := str(number % 20)] = number
        await store.save(name, number)

    async with anyio.create_task_group() as tasks:
        for number in range(200):
            tasks.start_soon(save, number)
    assert await store.load_many(called) == list(called.values())


def test_a_batch_whose_callers_have_all_gone_stops_waiting_for_gc(tmp_path):
    async def main():
        async with AsyncStore(tmp_path) as store:
            with anyio.move_on_after(0.2):
                async with anyio.create_task_group() as tasks:
                    for number in range(5):
                        tasks.start_soon(store.save, str(number), number)

    with locks.collecting(Store(tmp_path)._repository.local, 1):
        anyio.run(main)
    assert Store(tmp_path).names() == []


class TestSaveMany:
    def test_it_is_a_save_of_each(self, any_store, syncfs):
        values = {f"a/{n % 3}/{n}": {"w": weights(20_000, n % 4), "n": n} for n in range(12)}
        any_store.save("a/0/0", "old")
        assert any_store.save_many(values) == list(map(any_store.info, values))
        assert_same(any_store.load_many(values), list(values.values()))
        assert len(files_in(any_store, "chunks")) == 4 and any_store.save_many({}) == []

    def test_it_shares_its_syncs(self, store, monkeypatch):
        with counting(monkeypatch) as calls:
            store.save_many({f"v/{n}": weights(20_000, n) for n in range(300)})
        assert calls["syncfs"] == 2 and calls["fsync"] < 16

    def test_bad_input_stores_nothing(self, store):
        store.save("taken", 0)
        with pytest.raises(UnsupportedValueError, match=r"values\['b'\]\[0\]"):
            store.save_many({"a": weights(99_999), "b": [object()]})
        with pytest.raises(ValueError, match="name"):
            store.save_many({"a": 1, "": 2})
        with pytest.raises(TypeError, match="dict of names"):
            store.save_many([("a", 1)])
        with pytest.raises(ConflictError, match="'taken' exists"):
            store.save_many({"a": weights(99_999), "taken": 1}, overwrite=False)
        with pytest.raises(ReadOnlyError):
            Store(store.location, read_only=True).save_many({"a": 1})
        assert store.names() == ["taken"] and files_in(store, "chunks") == []

    def test_it_lands_after_an_earlier_background_save(self, store):
        store.save_in_background("b", weights(4_000_000))
        store.save_many({"a": 1, "b": 2})
        store.close()
        assert store.load("b") == 2

    def test_batches_of_the_same_names_in_any_order_need_few_descriptors(self, tmp_path):
        code = """
            import resource, sys, casstore
            from concurrent.futures import ThreadPoolExecutor
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            def save(step):
                casstore.Store(sys.argv[1]).save_many({str(n): n for n in range(300)[::step]})
            list(ThreadPoolExecutor().map(save, [1, -1]))
        """
        run_python(code, tmp_path, timeout=120)
        assert Store(tmp_path).load_many(map(str, range(300))) == list(range(300))

    @pytest.mark.anyio
    async def test_awaited(self, tmp_path):
        infos = await (store := AsyncStore(tmp_path)).save_many({"a": 1, "b": weights(99_999)})
        assert_same(await store.load_many(info.name for info in infos), [1, weights(99_999)])
