import itertools
import os
import shutil
import signal
import time
from collections import OrderedDict
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from casstore import Store
from casstore.cache import Cache
from tests.cache.helpers import bytes_on_disk, entry_files, kept, room_for, run_together
from tests.helpers import files_in, flip, noise, run_python, weights

SIZE = 10_000
VALUE = noise(SIZE)


def filled(store, entries, namespace="things"):
    cache = Cache(store, namespace, max_bytes=room_for(entries, SIZE))
    for key in range(entries):
        cache.put(key, VALUE)
    return cache


def test_the_least_recently_used_goes_first(store):
    cache = filled(store, 4)
    cache.get(0)
    Cache(Store(store.location), "things").get(1, framework="numpy")
    assert 2 in cache  # which is not a use
    cache.put(4, VALUE)
    assert kept(cache) == [0, 1, 3, 4]
    cache.get(3)
    cache.put(5, VALUE + VALUE)
    assert kept(cache) == [3, 4, 5]


steps = st.tuples(
    st.sampled_from(["put", "put", "put", "get", "get", "delete", "delete outside"]),
    st.integers(0, 7),
    st.sampled_from([1024, 2048, 5120]),
)


@settings(max_examples=40)
@given(st.lists(steps, min_size=20, max_size=60))
def test_it_is_an_exact_lru(tmp_path_factory, script):
    store, limit = Store(tmp_path_factory.mktemp("lru"), durable=False), 10_000
    caches = itertools.cycle([Cache(store, "things", max_bytes=limit) for _ in range(2)])
    Cache(store, "things").put(0, bytes(1024))
    overhead, model = bytes_on_disk(store) - 1024, OrderedDict({0: 1024})
    for (step, key, size), cache in zip(script, caches, strict=False):
        if step == "put":
            cache.put(key, bytes(size))
            model.pop(key, None)
            model[key] = size
            while sum(model.values()) + overhead * len(model) > limit:
                model.popitem(last=False)
        elif step == "get":
            assert cache.get(key) == (bytes(model[key]) if key in model else None)
            if key in model:
                model.move_to_end(key)
        elif step == "delete":
            assert cache.delete(key) == (model.pop(key, None) is not None)
        elif model:
            time.sleep(0.011)  # older kernels stamp a folder's change by the tick
            store.delete(store.names()[0])
            [gone] = [each for each in model if each not in cache]
            del model[gone]
        assert kept(cache) == sorted(model)


def test_a_value_that_cannot_fit_evicts_nothing_else(store):
    cache = filled(store, 3)
    for size in (4 * SIZE, room_for(3, SIZE) - 1):
        with pytest.warns(RuntimeWarning, match="max_bytes is"):
            assert cache.put(1, bytes(size)) is False
    assert kept(cache) == [0, 2]


@pytest.mark.filterwarnings("error")
def test_zero_bytes_stores_nothing(store):
    assert Cache(store, "things", max_bytes=0).get_or_compute("key", lambda: 1) == 1
    assert store.names() == []


def test_a_limit_applies_to_what_unbounded_writers_left(quick_store):
    bounded, unbounded = filled(quick_store, 3), Cache(quick_store, "things")
    for key in range(3, 10):
        unbounded.put(key, VALUE)
    assert len(kept(unbounded)) == 10
    bounded.put(10, VALUE)
    assert kept(bounded) == [8, 9, 10]


def test_other_names_are_never_touched(quick_store):
    store, cache = quick_store, filled(quick_store, 2)
    entry = store.names()[0]
    folder, _, digest = entry.rpartition("/")
    names = ["things", f"things/{digest}", f"things2/{digest}", folder, f"{folder}/mine"]
    names += [f"{entry}/below", f"{entry}0", f"{folder}/{'x' * 300}"]
    for name in names:
        store.save(name, weights(30_000))
    store.copy(entry, "things/backup")
    others = [filled(store, 2, namespace) for namespace in ("things/inner", "things/", folder)]
    for key in range(2, 20):
        cache.put(key, VALUE)
    assert kept(cache) == [18, 19]
    cache.clear()
    assert kept(cache) == []
    assert [kept(other) for other in others] == [[0, 1]] * 3
    assert set(store.names()) >= {*names, "things/backup"}
    assert store.check().ok


def test_a_put_does_not_list_the_entries(quick_store, monkeypatch):
    filled(quick_store, 200).put("the first to evict", VALUE)
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    for key in range(1000, 1400):
        Cache(quick_store, "things", max_bytes=room_for(200, SIZE)).put(key, VALUE)
    assert sum("/names/" in path for path in listed) == 2  # once for every 200 evictions


def ledger_of(store):
    [ledger] = Path(store.location, "locks").glob("cache-*")
    return ledger


@pytest.mark.parametrize("fault", ["gone", "flipped", "cut", "garbage line", "stale", "copied"])
def test_the_ledger_can_be_lost(quick_store, tmp_path, fault):
    store = quick_store
    filled(store, 2)
    ledger = ledger_of(store)
    stale = ledger.read_bytes()
    time.sleep(0.011)
    filled(store, 5).put(5, VALUE)
    if fault == "gone":
        ledger.unlink()
    elif fault == "flipped":
        flip(ledger, 2)
    elif fault == "cut":
        ledger.write_bytes(ledger.read_bytes()[:60])
    elif fault == "garbage line":
        ledger.write_bytes(ledger.read_bytes()[:28] + noise(500))
    elif fault == "stale":  # as after a power cut
        ledger.write_bytes(stale)
    else:
        store = Store(shutil.copytree(store.location, tmp_path / "copy"))
    cache = Cache(store, "things", max_bytes=room_for(5, SIZE))
    cache.put(6, VALUE)
    assert kept(cache) == [2, 3, 4, 5, 6]


def test_damaged_and_future_entries_are_evicted_too(quick_store):
    cache = filled(quick_store, 3)
    damaged, future, _ = entry_files(quick_store)
    flip(damaged, 0)
    os.utime(future, (0, time.time() + 1e6))
    for key in range(3, 12):
        cache.put(key, VALUE)
    assert kept(cache) == [9, 10, 11]
    assert len(entry_files(quick_store)) == 3


def test_the_limit_holds_under_several_writers(quick_store):
    limit = room_for(20, SIZE)
    code = f"""
        import fcntl, glob, random
        cache, random, peak = Cache(store, "things", max_bytes={limit}), random.Random(rank), 0
        for step in range(300):
            key = random.randrange(100)
            value = bytes([key]) * (1000 + 200 * key)
            assert cache.get(key, value) == value
            assert cache.put(key, value)
            if step % 10 == 0:  # under the lock, to see one moment
                with open(glob.glob(store.location + "/locks/cache-*")[0]) as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    files = glob.glob(store.location + "/names/*/*/*")
                    peak = max(peak, sum(map(os.path.getsize, files)))
            if step % 100 == 50:
                store.gc()
        print(peak)
    """
    peaks = list(map(int, run_together(code, quick_store, 4)))
    assert 0.8 * limit < max(peaks) <= limit
    assert 0.8 * limit < bytes_on_disk(quick_store) <= limit
    assert quick_store.check().ok


def test_a_writer_may_be_killed_at_any_system_call(tmp_path):
    """Each child is killed one call later than the last, in a put that replaces and evicts."""
    code = f"""
        import itertools, os, signal, sys
        from casstore import Store
        from casstore.cache import Cache
        for survived in itertools.count():
            store = Store(f"{{sys.argv[1]}}/{{survived}}")
            cache = Cache(store, "things", max_bytes={room_for(4, SIZE)})
            for key in range(4):
                cache.put(key, bytes({SIZE}))
            if not (child := os.fork()):
                calls = itertools.count()
                def watch(frame, event, function):
                    if event == "c_call" and function.__module__ in ("posix", "fcntl"):
                        if next(calls) == survived:
                            sys.setprofile(None)
                            os.kill(os.getpid(), signal.SIGKILL)
                sys.setprofile(watch)
                cache.put(3, bytes({3 * SIZE}))
                sys.setprofile(None)
                os._exit(0)
            print(status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            if status >= 0:
                break
    """
    *killed, last = map(int, run_python(code, tmp_path).stdout.split())
    assert (set(killed), last) == ({-signal.SIGKILL}, 0)
    sizes, littered = set(), 0
    for number in range(len(killed)):
        store = Store(tmp_path / str(number), durable=False)
        cache = Cache(store, "things", max_bytes=room_for(4, SIZE))
        assert store.check().ok
        assert bytes_on_disk(store) <= room_for(4, SIZE)
        sizes.add(len(cache.get(3)))
        littered += bool(files_in(store, "tmp"))
        for key in range(10, 15):
            cache.put(key, VALUE)
        assert kept(cache) == [11, 12, 13, 14]
        assert files_in(store, "tmp") == []
    assert sizes == {SIZE, 3 * SIZE}
    assert littered
