"""What a store does, on a directory and on a bucket alike."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
from blake3 import blake3

from casstore import (
    AsyncStore,
    ConflictError,
    CorruptError,
    FormatError,
    NotFoundError,
    ReadOnlyError,
    Store,
)
from casstore.cache import AsyncCache, Cache, TuneCache
from casstore.datasets import CachedDataset, Dataset, DatasetWriter, save_dataset
from casstore.interop import export_file, import_file
from tests.helpers import MIB, assert_same, noise, run_python, weights
from tests.server.running import Server
from tests.storage.places import InDirectory, spoil
from tests.test_compatibility import STORES, format_1_values

both_encodings = pytest.mark.parametrize("compression", [None, "zstd"])


@pytest.fixture
def store(place):
    return Store(place.location)


def state(seed=0):
    return {"w": weights(60_000, seed).reshape(200, 300), "b": weights(9, seed), "step": seed}


@both_encodings
def test_values(place, compression):
    value = state() | {"large": weights(2 * MIB + 9), "empty": np.zeros((0, 2)), "raw": noise(MIB)}
    info = Store(place.location, compression=compression).save("run/1", value, meta={"loss": 0.5})
    store = pickle.loads(pickle.dumps(Store(place.location, read_only=True)))
    assert store.location == place.location
    assert store.info("run/1") == info
    for _ in range(2):
        assert_same(store.load("run/1"), value)
    assert_same(store.load_slice("run/1", "w", np.s_[3:9, ::2]), value["w"][3:9, ::2].copy())
    assert store.check().ok
    with pytest.raises(ReadOnlyError):
        store.delete("run/1")
    with pytest.raises(NotFoundError, match="run/2"):
        store.load("run/2")


@both_encodings
def test_blobs(place, compression):
    store = Store(place.location, compression=compression)
    datas = [b"", b"x", noise(70_000), weights(3 * MIB, dtype="float64").tobytes()[: 9 * MIB]]
    digests = store.put_many(datas)
    assert digests == [blake3(data).hexdigest() for data in datas]
    assert store.put_stream(iter([datas[3][:5], datas[3][5:]])) == digests[3]
    same = store.get_many(digests) == datas and b"".join(store.stream(digests[3])) == datas[3]
    assert same
    assert store.digests() == sorted(digests)
    assert store.stats().logical_bytes == sum(map(len, datas))
    store.delete_blob(digests[2])
    assert not store.has_blob(digests[2])
    for method in (store.get, store.delete_blob):
        with pytest.raises(NotFoundError):
            method(digests[2])


def test_names(store):
    names = ["a", "A", "a/b", "a/", "/", "..", "a//b", "run1/x", "run10/x", "é ?#%+", "x" * 3000]
    for name in names:
        store.save(name, name)
    assert store.names() == sorted(names)
    assert store.load_many(names) == names
    assert (store.names("a"), store.names("run1")) == (["a", "a/", "a//b", "a/b"], ["run1/x"])
    store.delete("a")
    assert not store.exists("a") and store.exists("a/b")
    with pytest.raises(NotFoundError):
        store.delete("a")


def test_the_layout_is_the_same(place, tmp_path):
    """So any tool that copies files moves a store between the two."""
    original = InDirectory(STORES / "format-1")
    for path in original.paths():
        place.write(path, original.read(path))
    for name, value in format_1_values().items():
        assert_same(Store(place.location).load(name), value)
    Store(place.location).save("New/é", state())
    copy = InDirectory(tmp_path / "copy")
    for path in place.paths():
        copy.write(path, place.read(path))
    assert_same(Store(copy.location).load("New/é"), state())
    assert Store(copy.location).stats() == Store(place.location).stats()


def test_conditions(store):
    first = store.save("v", 1, overwrite=False)
    second = store.save("v", 2, if_version=first.version)
    for attempt in (
        lambda: store.save("v", 3, overwrite=False),
        lambda: store.save("v", 3, if_version=first.version),
        lambda: store.save("other", 3, if_version=first.version),
        lambda: store.load("v", if_version=first.version),
        lambda: store.delete("v", if_version=first.version),
    ):
        with pytest.raises(ConflictError):
            attempt()
    assert (store.names(), store.load("v")) == (["v"], 2)
    store.delete("v", if_version=second.version)
    assert store.names() == []


def test_no_increment_is_lost_between_hosts(store, another_host):
    def increment(store):
        done = 0
        while done < 4:
            info = store.info("count")
            try:
                store.save("count", None, meta=info.meta + 1, if_version=info.version)
            except ConflictError:
                continue
            done += 1

    store.save("count", None, meta=0)
    stores = [another_host() or Store(store.location) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment, stores))
    assert store.info("count").meta == 16


def test_dedup_copy_and_gc(store, place):
    store.save("a", state())
    Store(store.location, compression="zstd").save("b", state())
    store.copy("a", "c")
    store.save("d", state(1))
    blob = store.put(b"kept")
    for foreign in ("chunks/notes", "names/notes", "notes"):
        place.write(foreign, b"someone else's")
    assert store.stats().chunks == 2
    for name in "abd":
        store.delete(name)
    assert store.gc(dry_run=True).removed_chunks == store.gc(offline=True).removed_chunks == 1
    assert_same(store.load("c"), state())
    assert (store.get(blob), place.read("chunks/notes")) == (b"kept", b"someone else's")
    assert store.check().ok


@both_encodings
@pytest.mark.parametrize("fault", ["flipped", "cut", "emptied", "removed"])
def test_damage_is_found_and_saving_again_repairs(place, compression, fault, another_host):
    Store(place.location, compression=compression).save("v", state())
    [path] = place.paths("chunks")
    if fault == "flipped":
        spoil(place, path)
    elif fault == "removed":
        place.remove(path)
    else:
        place.write(path, place.read(path)[: -1 if fault == "cut" else 0])
    store = Store(place.location)
    for attempt in (lambda: store.load("v"), lambda: store.copy("v", "w")):
        with pytest.raises(CorruptError):
            attempt()
    assert store.check().damaged_names == ["v"]
    another_host()
    Store(place.location).save("w", state())
    assert_same(store.load("v"), state())
    assert store.check().ok


def test_a_damaged_manifest_stops_gc_and_can_be_replaced(store, place):
    store.save("v", state())
    spoil(place, "names/v.manifest")
    for attempt in (lambda: store.load("v"), lambda: store.gc(offline=True)):
        with pytest.raises(CorruptError):
            attempt()
    store.save("v", state(1))
    assert store.gc(offline=True).removed_chunks == 1


def test_opening(place):
    with pytest.raises(NotFoundError, match="no store"):
        Store(place.location, read_only=True)
    place.write("casstore.json", b'{"format": 999}')
    with pytest.raises(FormatError):
        Store(place.location)


@pytest.mark.anyio
async def test_awaited(place):
    async with AsyncStore(place.location) as store:
        await (await store.save_in_background("v", state()))
        assert_same(await store.load("v"), state())
        digest = await store.put_stream([b"a", b"b"])
        assert [piece async for piece in store.stream(digest)] == [await store.get(digest)]
        cache = AsyncCache(store, "c")
        assert [await cache.get_or_compute("k", lambda n=n: n) for n in (1, 2)] == [1, 1]


def test_import_and_export(store, tmp_path):
    np.savez(tmp_path / "in.npz", w=state()["w"])
    import_file(store, "v", tmp_path / "in.npz")
    export_file(store, "v", tmp_path / "out.npz")
    assert_same(np.load(tmp_path / "out.npz")["w"], state()["w"])


def element(number):
    return {"x": weights(300, number), "n": number}


@both_encodings
def test_datasets(place, compression, small_packs):
    store = Store(place.location, compression=compression)
    with DatasetWriter(store, "d", shard=1, shards=2) as odd:
        with pytest.raises(OSError), DatasetWriter(store, "d", shard=0, shards=2) as even:
            for number in range(20):
                (odd if number % 2 else even).append(element(number))
            raise OSError
        with DatasetWriter(store, "d", shard=0, shards=2) as even:
            assert even.count == 10
            odd.flush()
            data = Dataset(store, "d")
            assert len(data) == 20 and not data.complete
    assert_same(list(data.follow()), [element(number) for number in range(20)])
    assert sorted(n for batch in data.batches(8, shuffle=True) for n in batch["n"]) == [*range(20)]
    save_dataset(store, "d", [{"large": weights(3 * MIB)}])
    assert store.gc(offline=True).removed_chunks > 0
    assert len({path.split("/")[1] for path in place.paths("datasets")}) == 1
    assert_same(Dataset(store, "d")[0], {"large": weights(3 * MIB)})
    assert store.check().ok


def test_forked_workers_read_what_the_parent_opened(store, small_packs):
    code = """
        import os, signal, sys
        from casstore import Store
        from casstore.datasets import Dataset
        data = Dataset(Store(sys.argv[1]), "d")
        assert data[0]["n"] == 0
        for _ in range(2):
            if os.fork() == 0:
                signal.alarm(60)
                os._exit(sum(each["n"] for each in data))
        print(*(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(2)), data[11]["n"])
    """
    save_dataset(store, "d", map(element, range(12)))
    assert run_python(code, store.location).stdout.split() == ["66", "66", "11"]


def test_cached_preprocessing(store):
    calls = []
    for _ in range(2):
        data = CachedDataset(
            store, "p", range(3), lambda n: calls.append(n) or element(n), fingerprint="v1"
        )
        assert_same(list(data), [element(number) for number in range(3)])
    assert calls == [0, 1, 2]


def test_caches(store, place):
    cache = Cache(store, "c", max_bytes=35_000)
    for key in "abc":
        assert cache.put(key, noise(10_000))
    assert cache.get("a") == noise(10_000)
    assert cache.put("d", noise(10_000, 1))
    assert [key in cache for key in "abcd"] == [True, False, True, True]
    assert sum(len(place.read(path)) for path in place.paths("names")) <= 35_000
    assert len(store.names()) == 3 and store.check().ok
    assert (cache.delete("a"), cache.delete("a")) == (True, False)
    for path in place.paths("names"):
        spoil(place, path)
    assert cache.get_or_compute("d", lambda: 4) == cache.get("d") == 4
    cache.clear()
    assert place.paths("names") == []
    TuneCache(store, "cpu").put("k", "sum", "fast")
    assert TuneCache(Store(store.location), "cpu").get("k", "sum") == "fast"


def test_the_jax_cache_is_shared_between_hosts(bucket, another_host):
    from tests.cache.test_jax import PROGRAM

    assert run_python(PROGRAM, bucket.location).stdout.split() == ["0", "1"]
    another_host()
    assert run_python(PROGRAM, bucket.location).stdout.split() == ["1", "0"]


def test_the_server(store):
    tensor, headers = weights(3 * MIB).reshape(-1, 1024), {"Content-Type": "x-tensor"}
    with Server(store.location) as server:
        upload = f"{server.url}/upload?path=m/w&dtype=f32&dims=3072,1024"
        assert requests.post(upload, tensor.tobytes(), headers=headers).ok
        answer = requests.get(f"{server.url}/query?path=m/w&range=2040:2050,:8", headers=headers)
        assert answer.content == tensor[2040:2050, :8].tobytes()
        store.save("m/notes.txt", b"hello")
        assert requests.get(f"{server.url}/query?path=m/notes").content == b"hello"
        blob = f"{server.url}/blobs/{store.put(noise(MIB))}"
        assert requests.get(blob, headers={"Range": "bytes=5-9"}).content == noise(MIB)[5:10]
