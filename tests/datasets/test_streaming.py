"""Datasets on a bucket: which requests an epoch makes, and what the local cache holds."""

import errno
import os
import shutil
import subprocess
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import anyio
import numpy as np
import pytest
from torch.utils.data import DataLoader, default_collate

from bench import s3
from casstore import CorruptError, Store
from casstore._runtime import files
from casstore.datasets import Dataset, DatasetError, DatasetWriter, save_dataset
from tests.helpers import MIB, assert_same, flip, python, weights
from tests.storage.places import InBucket, spoil
from tests.storage.proxy import error

PACKS, PER_PACK = 56, 20
PACK_BYTES = 21_500  # at most


def element(number):
    return {"x": weights(250, number), "n": number}


def write(store, packs, name="d"):
    with DatasetWriter(store, name) as writer:
        for number in range(packs * PER_PACK):
            writer.append(element(number))
            if (number + 1) % PER_PACK == 0:
                writer.flush()


@pytest.fixture(scope="module")
def large(s3_server, tmp_path_factory):
    """The location of a dataset with more packs than a window holds."""
    folder, location = tmp_path_factory.mktemp("large"), InBucket(None, "streamed").location
    write(local := Store(folder / "store", durable=False), PACKS)
    settings = s3.environment(s3_server[0]) | {"CASSTORE_CACHE_DIR": str(folder / "cache")}
    with patch.dict(os.environ, settings):
        local.push(location)
    return location


@pytest.fixture
def opened(proxy, monkeypatch):
    """Opens a dataset through the proxy, with room for that many packs in the cache."""

    def open_dataset(location, room):
        monkeypatch.setenv("CASSTORE_CACHE_BYTES", str(room * PACK_BYTES))
        data = Dataset(Store(location), "d")
        proxy.log.clear()
        return data

    return open_dataset


def numbers_in(batches):
    """Also checks each element's array."""
    numbers = []
    for batch in batches:
        numbers += (own := batch["n"].tolist())
        assert_same(np.asarray(batch["x"]), np.stack([element(n)["x"] for n in own]))
    return numbers


def requests(proxy):
    """For each pack."""
    return Counter(each.path for each in proxy.log if "/chunks/" in each.path)


def meeting(proxy, count, fits):
    """Hold back the requests that fit until `count` wait together. Gives an event that says so."""
    met, waiting = threading.Event(), []

    def hold(exchange):
        if "/chunks/" in exchange.path and fits(exchange):
            waiting.append(exchange)
            if len(waiting) >= count:
                met.set()
            if not met.wait(20):
                proxy.meddle = lambda _: None
            waiting.remove(exchange)

    proxy.meddle = hold
    return met


def is_record(exchange):
    first, _, last = exchange.headers.get("range", "bytes=0-0")[6:].partition("-")
    return 1000 < int(last) - int(first) < 1020


def held_bytes():
    """The space of the cache's files, with those that are deleted and still open."""
    root, sizes = os.environ["CASSTORE_CACHE_DIR"], {}
    links = list(Path("/proc/self/fd").iterdir())
    for path in (*Path(root).glob("chunks/*"), *links):
        with suppress(OSError):
            if os.path.realpath(path).startswith(f"{root}/chunks/"):
                status = path.stat()
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


# Requests that overlap


async def listed(batches):
    return [batch async for batch in batches]


@pytest.mark.parametrize("way", ["batches", "async", "jax", "collate", "loader"])
def test_the_ranged_reads_of_a_batch_overlap(large, opened, proxy, way):
    data, met = opened(large, 0), meeting(proxy, 6, is_record)
    options = {"jax": {"framework": "jax"}, "collate": {"collate": default_collate}}.get(way, {})
    batches = data.batches(12, shuffle=True, start=len(data) - 12, **options)
    if way == "loader":
        batches = DataLoader(data, batch_sampler=[range(1, 13 * PER_PACK, PER_PACK + 3)])
    found = anyio.run(listed, batches) if way == "async" else batches
    assert len(set(numbers_in(found))) == 12 and met.is_set()


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_reads_of_one_pack_overlap_and_each_is_one_request(bucket, opened, proxy, compression):
    arrays = [np.resize(weights(10_000, number), 40_000) for number in range(24)]
    save_dataset(Store(bucket.location, compression=compression), "d", arrays)
    data, indexes = opened(bucket.location, 0), [20, 14, -16, 2, 14]
    data[23]
    proxy.log.clear()
    met = meeting(proxy, 4, lambda _: True)
    assert_same(data[indexes], [arrays[index] for index in indexes])
    assert met.is_set() and len(proxy.log) == 4
    assert_same(data[5:8], arrays[5:8])
    assert len(proxy.log) <= 5
    with pytest.raises(IndexError, match="index 24 is out of range"):
        data[[1, 24]]


def test_the_chunks_of_large_elements_overlap(bucket, opened, proxy):
    arrays = [weights(MIB // 4 + 1, number) for number in range(4)]
    save_dataset(Store(bucket.location), "d", arrays)
    data = opened(bucket.location, 0)
    for read in (lambda: next(iter(data.batches(4))), lambda: np.stack(data[:])):
        met = meeting(proxy, 4, lambda each: each.headers.get("range") == f"bytes=0-{MIB + 3}")
        assert_same(read(), np.stack(arrays))
        assert met.is_set()


def test_a_pack_is_opened_once_however_many_there_are(large, opened, proxy):
    data, indexes = opened(large, 0), list(range(5, 24 * PER_PACK, PER_PACK))
    data[[index + 9 for index in indexes]]
    proxy.log.clear()
    assert [each["n"] for each in data[indexes]] == indexes and len(proxy.log) == 24


def test_a_dataset_that_fits_is_cached_and_outlasts_eviction(large, opened, proxy):
    data = opened(large, 2 * PACKS + 2)
    for fetched in (PACKS, 0, PACKS):
        assert sorted(numbers_in(data.batches(64, shuffle=True))) == list(range(len(data)))
        assert PACKS - 16 <= len(proxy.seen("GET")) <= PACKS if fetched else not proxy.log
        proxy.log.clear()
        if not fetched:
            for path in Path(os.environ["CASSTORE_CACHE_DIR"]).glob("chunks/*"):
                path.unlink()


# Each pack once


@pytest.mark.parametrize(
    ("shuffle", "size", "room"), [("packs", 32, 0), ("packs", 500, 3), (False, 32, 3)]
)
def test_each_pack_is_fetched_once_whatever_the_cache(large, opened, proxy, shuffle, size, room):
    data = opened(large, room)
    assert sorted(numbers_in(data.batches(size, shuffle=shuffle))) == list(range(len(data)))
    assert list(requests(proxy).values()) == [1] * PACKS


def test_ranks_on_their_own_hosts_fetch_their_own_packs(large, opened, proxy, another_host):
    numbers, fetched = [], []
    for rank in range(4):
        another_host()
        numbers += numbers_in(opened(large, 3).batches(8, shuffle="packs", rank=rank, world_size=4))
        fetched += requests(proxy).elements()
    assert sorted(numbers) == list(range(PACKS * PER_PACK))
    assert len(fetched) == len(set(fetched)) == PACKS


def test_a_resumed_epoch_fetches_nothing_that_is_behind_it(large, opened, proxy):
    data = opened(large, 0)
    assert len(numbers_in(data.batches(32, shuffle="packs", start=len(data) - 320))) == 320
    assert proxy.moved() < 0.5 * PACKS * PACK_BYTES


@pytest.mark.filterwarnings("ignore:.*fork")
def test_loader_workers_share_each_fetch(large, opened, proxy):
    batches = opened(large, PACKS).batches(32, shuffle="packs")
    loader = DataLoader(batches, batch_size=None, num_workers=2, multiprocessing_context="fork")
    numbers = numbers_in(loader)
    assert list(requests(proxy).values()) == [1] * PACKS
    assert numbers == numbers_in(batches)


def test_an_epoch_that_is_left_has_fetched_only_a_window(large, opened, proxy):
    batches = iter(opened(large, 0).batches(4, shuffle="packs", world_size=8))
    next(batches)
    batches.close()
    assert len(requests(proxy)) <= 12


# Damage


@pytest.mark.parametrize("shuffle", [False, True, "packs"])
def test_damage_in_the_bucket_is_raised_and_a_repair_is_seen(bucket, opened, shuffle):
    write(store := Store(bucket.location), 2)
    data = opened(bucket.location, 0)
    data[[3, 23]]
    spoil(bucket, bucket.paths("chunks")[0])
    with pytest.raises(CorruptError, match="does not match"):
        list(data.batches(4, shuffle=shuffle))
    write(store, 2, "again")
    assert sorted(numbers_in(data.batches(4, shuffle=shuffle))) == list(range(2 * PER_PACK))


def test_damaged_copies_heal_and_a_collected_dataset_says_so(bucket, opened):
    write(store := Store(bucket.location), 2)
    cached, ranged = opened(bucket.location, 10), opened(bucket.location, 0)
    ranged[[15, 35]]
    for shuffle in ("packs", "packs", True, True):
        assert len(numbers_in(cached.batches(8, shuffle=shuffle))) == 2 * PER_PACK
        for path in Path(os.environ["CASSTORE_CACHE_DIR"]).glob("chunks/*"):
            flip(path, 5000)
    shutil.rmtree(os.environ["CASSTORE_CACHE_DIR"])
    save_dataset(store, "d", [1])
    store.gc(offline=True)
    with pytest.raises(DatasetError, match="open it again"):
        ranged[[9, 29]]


def test_a_step_whose_pack_failed_can_be_tried_again(large, opened, proxy):
    batches = opened(large, 0).batches(4, limit=PER_PACK)
    proxy.meddle = lambda _: error(403, "AccessDenied")
    with pytest.raises(PermissionError):
        batches[0]
    proxy.meddle = lambda _: None
    assert numbers_in([batches[0]]) == [0, 1, 2, 3]


# The bound of the cache


def test_the_bound_counts_the_packs_that_are_open(large, opened):
    data = opened(large, 3)
    for index in range(0, 8 * PER_PACK, PER_PACK):
        assert_same(data[index], element(index))
        assert 0 < held_bytes() <= 3 * PACK_BYTES
    del data
    before = set(Path(os.environ["CASSTORE_CACHE_DIR"]).glob("chunks/*"))
    opened(large, 3)[9 * PER_PACK]
    assert len(before - set(Path(os.environ["CASSTORE_CACHE_DIR"]).glob("chunks/*"))) == 1


def test_the_bound_counts_what_another_process_has_mapped_until_it_dies(bucket, monkeypatch):
    monkeypatch.setenv("CASSTORE_CACHE_BYTES", str(3 * MIB))
    store, chunks = Store(bucket.location), Path(os.environ["CASSTORE_CACHE_DIR"], "chunks")
    store.save("a", weights(MIB // 2, 1)), store.save("b", weights(MIB // 2, 2))
    code = """
        import sys, casstore
        mapped = casstore.Store(sys.argv[1]).load("a", mmap=True)
        print(flush=True), input()
    """
    pipe = subprocess.PIPE
    with subprocess.Popen(python(code, bucket.location), stdin=pipe, stdout=pipe) as other:
        other.stdout.readline()
        (mapped,) = chunks.iterdir()
        assert_same(store.load("b"), weights(MIB // 2, 2))
        assert list(chunks.iterdir()) == [mapped]
        other.kill()
    store.load("b")
    assert [path == mapped for path in chunks.iterdir()] == [False]


def test_a_copy_counts_while_it_is_written_and_a_failed_one_goes(large, opened):
    data, real, during = opened(large, 1), files.write_all, []

    def write_all(fd, pieces):
        if len(pieces[0]) > PACK_BYTES // 2:
            assert_same(data[PER_PACK], element(PER_PACK))  # it finds no room, and writes nothing
            during.append(held_bytes())
            raise OSError(errno.ENOSPC, "No space left on device")
        real(fd, pieces)

    with patch.object(files, "write_all", write_all), pytest.warns(RuntimeWarning, match="space"):
        assert_same(data[0], element(0))
    assert during == [pytest.approx(PACK_BYTES, rel=0.05)] and held_bytes() == 0
    data[2 * PER_PACK]
    assert held_bytes() > 0
