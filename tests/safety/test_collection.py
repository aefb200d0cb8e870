import errno
import os
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

from casstore import ConflictError, CorruptError, GcReport, NotFoundError, Store
from casstore._repository import locks
from casstore._repository.objects.chunks import Chunks
from casstore._runtime.mounts import Mount
from casstore._values import loading
from casstore.cache import Cache, TuneCache
from casstore.datasets import Dataset, DatasetWriter
from tests.helpers import MIB, assert_same, files_in, flip, noise, python, weights


@pytest.fixture
def littered(store):
    """One live chunk and one of garbage, of 400,000 bytes each."""
    store.save("run/v", weights(100_000, 1))
    store.save("run/v", weights(100_000))
    return store


def test_it_removes_exactly_the_garbage(littered):
    assert littered.gc(dry_run=True) == GcReport(1, 0, 400_000, dry_run=True)
    assert len(files_in(littered, "chunks")) == 2
    assert littered.gc() == GcReport(1, 0, 400_000, dry_run=False)
    assert littered.gc() == GcReport(0, 0, 0, dry_run=False)
    assert_same(littered.load("run/v"), weights(100_000))


def test_stats_add_up(tmp_path):
    store, array = Store(tmp_path, compression="zstd"), weights(100_000)
    store.save("a", weights(50_000, 1))
    store.save("a", [array, array, weights(10)])
    store.copy("a", "b")
    store.put_many([bytes(5000), noise(7)])
    stats = store.stats()
    sizes = {t: sum(map(os.path.getsize, files_in(store, t))) for t in ("names", "chunks", "blobs")}
    assert (stats.names, stats.blobs, stats.chunks) == (2, 2, 2)
    assert (stats.logical_bytes, stats.dedup_saved_bytes) == (2 * 800_040 + 5007, 3 * 400_000)
    assert (stats.stored_bytes, stats.overhead_bytes) == (sum(sizes.values()), sizes["names"] - 80)
    saved = stats.dedup_saved_bytes + stats.compression_saved_bytes
    extra = stats.overhead_bytes + stats.garbage_bytes
    assert stats.stored_bytes == stats.logical_bytes - saved + extra
    assert stats.garbage_bytes == store.gc().freed_bytes > 0


def test_a_name_saved_after_the_first_marking_keeps_its_chunks(littered, monkeypatch):
    real = locks.collecting

    def save_first(*arguments):
        (path,) = files_in(littered, "names")
        stamp = path.stat()
        littered.save("run/v", weights(100_000, 1))
        os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
        return real(*arguments)

    monkeypatch.setattr(locks, "collecting", save_first)
    assert littered.gc().removed_chunks == 0
    assert_same(littered.load("run/v"), weights(100_000, 1))


def test_it_waits_for_a_running_save_and_times_out(littered, monkeypatch):
    reached, resume, real = threading.Event(), threading.Event(), Chunks.adopt_valid

    def adopt_then_pause(*arguments):
        found = real(*arguments)
        reached.set()
        resume.wait()
        return found

    monkeypatch.setattr(Chunks, "adopt_valid", adopt_then_pause)
    future = littered.save_in_background("revived", weights(100_000, 1))
    reached.wait()
    try:
        with pytest.raises(ConflictError, match="removed nothing"):
            littered.gc(timeout=0.05)
        littered.save("the gate is open again", 1)
    finally:
        resume.set()
    future.result()
    assert littered.gc().removed_chunks == 0


def test_a_relay_of_writers_cannot_starve_it(littered):
    stop = threading.Event()

    def hold_in_turn():
        while not stop.is_set():
            with locks.blocking_gc(littered._repository.local):
                stop.wait(0.02)

    threads = [threading.Thread(target=hold_in_turn) for _ in range(8)]
    for thread in threads:
        thread.start()
    try:
        assert littered.gc(timeout=20).removed_chunks == 1
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def test_a_stream_neither_blocks_it_nor_loses_its_file(littered):
    def source():
        yield noise(5 * MIB)
        assert len(files_in(littered, "tmp")) == 1
        assert littered.gc(timeout=0) == GcReport(1, 0, 400_000, dry_run=False)
        yield b"end"

    assert littered.get(littered.put_stream(source())).endswith(b"end")


def test_it_clears_a_writers_files_once_that_is_dead_even_if_its_child_lives(store):
    code = """
        import os, sys, casstore
        def source():
            yield bytes(4 << 20)
            if os.fork() == 0:
                print(flush=True)
            sys.stdin.read()
            os._exit(0)
        casstore.Store(sys.argv[1]).put_stream(source())
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python(code, store.location), **pipes) as writer:
        writer.stdout.readline()
        assert store.gc().removed_temporary_files == 0
        writer.kill()
        writer.wait()
        assert store.gc(dry_run=True) == GcReport(0, 1, 4 * MIB, dry_run=True)
        assert store.gc() == GcReport(0, 1, 4 * MIB, dry_run=False)
    assert files_in(store, "tmp") == []


def unreadable_folder(store, monkeypatch):
    real = os.scandir

    def scandir(path):
        if str(path).endswith("run.d"):
            raise OSError(errno.EIO, "Input/output error")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)


def folder_on_a_lost_disk(store, _):
    shutil.rmtree(folder := Path(store.location, "names/run.d"))
    folder.symlink_to("/no/such/disk")


@pytest.mark.parametrize(
    ("harm", "error"),
    [
        (lambda store, _: flip(files_in(store, "names")[0], 150), CorruptError),
        (lambda store, _: shutil.rmtree(Path(store.location, "names")), CorruptError),
        (unreadable_folder, OSError),
        (folder_on_a_lost_disk, OSError),
    ],
)
def test_any_doubt_about_the_names_stops_the_sweep(littered, monkeypatch, harm, error):
    harm(littered, monkeypatch)
    with pytest.raises(error):
        littered.gc()
    assert len(files_in(littered, "chunks")) == 2


def test_where_locks_may_not_span_hosts_it_needs_offline(littered):
    littered._repository.local._mount = Mount("nfs", frozenset({"nolock"}))
    with pytest.raises(ConflictError, match="nolock.*offline=True"):
        littered.gc()
    assert littered.gc(dry_run=True).removed_chunks == littered.gc(offline=True).removed_chunks == 1


@pytest.mark.parametrize("mount", [Mount(), Mount("newfs"), Mount("nfs4")], ids=str)
def test_it_trusts_no_file_system_that_it_does_not_know_to_be_safe(littered, mount):
    littered._repository.local._mount = mount
    with pytest.raises(ConflictError, match=f"{mount.kind}.*offline=True"):
        littered.gc()
    assert len(files_in(littered, "chunks")) == 2


def write_shards(store, shards, sealed):
    for shard in range(shards):
        writer = DatasetWriter(store, "d", shard=shard, shards=shards)
        for number in range(4):
            writer.append(np.full(9, 10 * shard + number))
            writer.flush()
        if sealed:
            writer.close()


@pytest.mark.parametrize("dangling", [False, True], ids=["absent", "dangling"])
@pytest.mark.parametrize("sealed", [False, True], ids=["unfinished", "complete"])
@pytest.mark.parametrize("shards", [1, 2])
def test_no_part_of_a_dataset_can_be_away_unnoticed(
    littered, tmp_path, monkeypatch, shards, sealed, dangling
):
    monkeypatch.setattr("casstore.datasets._generations._CHUNKS_PER_SEGMENT", 3)
    write_shards(littered, shards, sealed)
    top, chunks = Path(littered.location, "datasets"), files_in(littered, "chunks")
    elements = list(Dataset(littered, "d"))
    for path in [top, *top.rglob("*")]:
        path.rename(tmp_path / "away")
        if dangling:
            path.symlink_to(tmp_path / "unmounted")
        for options in ({}, {"dry_run": True}, {"offline": True}):
            with pytest.raises(CorruptError, match="'d' is damaged.*removes nothing") as raised:
                littered.gc(**options)
        assert raised.value.name == "d" and raised.value.path.startswith("datasets/")
        assert littered.check().damaged_names == ["d"]
        with pytest.raises(CorruptError):
            Dataset(littered, "d")
        assert files_in(littered, "chunks") == chunks
        path.unlink(missing_ok=True)
        (tmp_path / "away").rename(path)
    assert littered.gc().removed_chunks == 1
    assert_same(list(Dataset(littered, "d")), elements)


def test_a_dataset_with_a_given_spec_and_shards_still_to_come_is_no_damage(littered):
    with DatasetWriter(littered, "d", shard=1, shards=3, spec=int) as writer:
        assert littered.gc().removed_chunks == 1
        writer.append(1)
    assert littered.check().ok and littered.gc().removed_chunks == 0


@pytest.mark.parametrize("path", ["names", "names/run.d", "names/run.d/v.manifest", "long"])
def test_a_dangling_link_among_the_names_stops_it_and_is_reported(littered, tmp_path, path):
    if path == "long":
        littered.copy("run/v", "x" * 500)
        (path,) = (f"names/{each.name}" for each in Path(littered.location).glob("names/~*"))
    (link := Path(littered.location, path)).rename(tmp_path / "away")
    link.symlink_to(tmp_path / "unmounted")
    with pytest.raises(CorruptError, match="is a link"):
        littered.gc()
    assert [damage.path for damage in littered.check().damage] == [path]
    (tmp_path / "away").rename(tmp_path / "unmounted")
    assert littered.gc().removed_chunks == 1
    assert_same(littered.load("run/v"), weights(100_000))


def test_a_name_whose_manifest_is_a_dangling_link_is_damaged_until_it_is_deleted(littered):
    (path,) = files_in(littered, "names")
    path.unlink()
    path.symlink_to("/no/such/disk")
    assert littered.names() == ["run/v"] and littered.exists("run/v")
    with pytest.raises(CorruptError):
        littered.load("run/v")
    with pytest.raises(ConflictError):
        littered.save("run/v", 1, overwrite=False)
    littered.delete("run/v")
    assert littered.gc().removed_chunks == 2


@pytest.mark.parametrize("durable", [False, True])
def test_a_chunk_that_is_a_dangling_link_is_written_again(tmp_path, durable):
    (store := Store(tmp_path, durable=durable)).save("v", weights(100_000))
    (path,) = files_in(store, "chunks")
    path.unlink()
    path.symlink_to("/no/such/disk")
    assert store.check().damaged_names == ["v"]
    store.save("v", weights(100_000))
    assert store.check().ok


@pytest.mark.parametrize("in_its_place", [None, b"a file"])
def test_lost_names_stop_it_and_are_reported(littered, in_its_place):
    shutil.rmtree(folder := Path(littered.location, "names"))
    if in_its_place:
        folder.write_bytes(in_its_place)
    with pytest.raises(CorruptError, match="names is missing"):
        littered.gc()
    assert [damage.path for damage in littered.check().damage] == ["names"]


@pytest.mark.parametrize("harm", [lambda path: flip(path, 60), lambda path: os.truncate(path, 0)])
def test_a_damaged_cache_entry_does_not_stop_it_but_a_look_alike_does(littered, harm):
    Cache(littered, "a/b").put("key", weights(100_000))
    TuneCache(littered, "a device").put("key", "checksum", "choice")
    for path in files_in(littered, "names"):
        if "/cache-" in str(path):
            harm(path)
    assert littered.gc().removed_chunks == littered.stats().names == 1
    assert len(littered.check().damage) == 2
    littered.save(f"z/cache-{'0' * 16}/{'0' * 40}", weights(100_000, 2))
    harm(files_in(littered, "names")[-1])
    with pytest.raises(CorruptError):
        littered.gc()


@pytest.mark.parametrize("meanwhile", ["replaced", "deleted", "replaced for ever"])
def test_a_reader_whose_value_is_collected_starts_again(store, monkeypatch, meanwhile):
    store.save("v", [np.zeros(5), np.zeros(100_000)])
    real, rounds = loading._fill, iter(range(1, 99 if meanwhile.endswith("ever") else 2))

    def interfere(*arguments):
        if fill := next(rounds, None):
            store.save("v", [np.full(5, float(fill)), np.full(100_000, float(fill))])
            if meanwhile == "deleted":
                store.delete("v")
            store.gc()
        real(*arguments)

    monkeypatch.setattr(loading, "_fill", interfere)
    if meanwhile == "replaced":
        assert_same(store.load("v"), [np.ones(5), np.ones(100_000)])
    else:
        with pytest.raises(NotFoundError if meanwhile == "deleted" else ConflictError):
            store.load("v")
