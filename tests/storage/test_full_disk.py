"""A bucket, from a machine whose own disk is really full."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from starlette.testclient import TestClient

from casstore import ConflictError, Store
from casstore.cache import Cache
from casstore.datasets import Dataset, DatasetWriter
from casstore.server import create_app
from tests.helpers import MIB, assert_same, noise, weights
from tests.safety.test_trials import needs_a_disk_image
from tests.server.running import TENSOR
from tests.trials import disks

pytestmark = [needs_a_disk_image, pytest.mark.filterwarnings("ignore:casstore cannot cache")]


@pytest.fixture
def disk(tmp_path, bucket, monkeypatch):
    with disks.mounted(disks.make_image(tmp_path / "disk.img")) as disk:
        monkeypatch.setenv("CASSTORE_CACHE_DIR", str(disk / "cache"))
        yield disk


def fill(disk, *, inodes, spare=0):
    (disk / "spare").write_bytes(bytes(spare))
    with suppress(OSError):
        for number in range(10_000 * inodes):
            (disk / str(number)).touch()
    with (disk / "0").open("wb", buffering=0) as filler:
        for size in (1 << 16, 1024, 1024):
            with suppress(OSError):
                while filler.write(bytes(size)):
                    pass
            os.fsync(filler.fileno())
    os.truncate(disk / "spare", 0)


def memory_files():
    targets = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return sum("memfd:casstore" in target for target in targets)


@pytest.mark.parametrize("state", ["no folder", "used", "used, no inodes"])
def test_everything_works(bucket, disk, tmp_path, state):
    before, value = memory_files(), {"w": weights(50_000)}
    if state != "no folder":
        Store(bucket.location).save("earlier", 1)
        Store(bucket.location).put_stream([bytes(4 * MIB)])
    fill(disk, inodes=state == "used, no inodes")
    store = Store(bucket.location)
    store.save("v", value, overwrite=False)
    assert_same(Store(bucket.location, read_only=True).load("v"), value)
    with store.writer("pieces") as writer:
        writer["w"] = weights(50_000, 1)
    with DatasetWriter(store, "d") as shard:
        shard.append(1)
        pytest.raises(ConflictError, DatasetWriter, store, "d")
    assert list(Dataset(store, "d")) == [1]
    assert Cache(store, "cache").memoize(lambda number: number + 1)(1) == 2
    with TestClient(create_app(store)) as http:
        query = {"path": "sent", "dtype": "uint8", "dims": MIB}
        http.post("/upload", params=query, headers=TENSOR, content=noise(MIB)).raise_for_status()
    assert store.load("sent").tobytes() == noise(MIB)
    assert store.push(tmp_path / "copy").ok
    store.delete("pieces")
    assert store.gc(offline=True).removed_chunks == 1 and store.check().ok
    assert memory_files() == before


def test_a_stream_moves_to_memory_when_the_disk_fills(bucket, disk, monkeypatch):
    store, data = Store(bucket.location), noise(9 * MIB)
    fill(disk, inodes=False, spare=17 * MIB // 4)
    on_disk = []

    def pieces():
        for at in range(0, len(data), 4 * MIB):
            yield data[at : at + 4 * MIB]
            on_disk.append(sum(each.stat().st_size for each in disk.glob("cache/*/*/tmp/*/*")))

    assert store.get(store.put_stream(pieces())) == data and on_disk == [4 * MIB, 0, 0]
    monkeypatch.setattr("casstore._backends.bucket.spilling.MAX_MEMORY_BYTES", 8 * MIB)
    with pytest.raises(OSError, match="memory takes only.*CASSTORE_CACHE_DIR") as raised:
        store.put(noise(9 * MIB, 1))
    assert raised.value.errno == errno.ENOSPC and len(store.digests()) == 1


def test_a_push_holds_only_the_blobs_that_are_on_their_way(store, bucket, disk, monkeypatch):
    digests = sorted(store.put(noise(9 * MIB, seed)) for seed in range(2))
    fill(disk, inodes=False)
    monkeypatch.setattr("casstore._backends.bucket.spilling.MAX_MEMORY_BYTES", 10 * MIB)
    monkeypatch.setattr("casstore._backends.bucket.backend.Bucket.concurrency", 1)
    monkeypatch.setattr("casstore._runtime.threads.io_concurrency", lambda: 1)
    store.push(bucket.location)
    assert Store(bucket.location).digests() == digests


def test_locks_in_memory_hold_between_threads(bucket, disk):
    fill(disk, inodes=True)
    local = Store(bucket.location)._repository.local
    with local.lock("a") as held, ThreadPoolExecutor(1) as elsewhere:
        assert held.try_take()
        assert not elsewhere.submit(lambda: local.lock("a").try_take()).result()
        assert local.lock("b").try_take()
    assert local.lock("a").try_take()
