"""Empty folders, what a store really takes, and full disks."""

import errno
import json
import os
import shutil
import subprocess
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest

from casstore import ConflictError, Store
from casstore._backends import local
from casstore._repository import locks
from casstore.cache import Cache
from casstore.datasets import save_dataset
from tests.helpers import assert_same, files_in, noise, weights
from tests.trials import disks, syscalls


def folders_in(store):
    found = (path.relative_to(store.location) for path in Path(store.location).glob("*/**/"))
    return sorted(str(path) for path in found if len(path.parts) > 1 and path.parts[0] != "tmp")


def litter(store):
    for number in range(5):
        store.save(f"job/{number}/w", weights(20_000, number))
    store.delete("job", recursive=True)
    store.delete_blob(store.put(b"blob"))
    save_dataset(store, "sets/a", [1])
    store.delete("sets/a")
    Cache(store, "cache").put(1, 2)
    Cache(store, "cache").clear()


def test_empty_folders_go_but_none_that_holds_anything(store):
    litter(store)
    Path(store.location, "names/job.d/3.d/notes.txt").touch()
    Path(store.location, "chunks/mine").mkdir()
    before = folders_in(store)
    assert store.gc(dry_run=True).removed_folders == 0 and folders_in(store) == before
    assert store.gc().removed_folders >= 10
    assert folders_in(store) == ["chunks/mine", "names/job.d", "names/job.d/3.d"]
    store.save("job/0/w", weights(20_000))
    assert store.check().ok


def test_a_store_of_format_1_is_upgraded_before_its_first_folder_is_removed(store):
    (marker := Path(store.location, "casstore.json")).write_text('{"format": 1}')
    litter(store)
    store.gc(dry_run=True)
    with syscalls.failing(lambda name, given: name == "rename", errno.ENOSPC):
        assert store.gc().removed_folders == 0 and "names/job.d/0.d" in folders_in(store)
    assert json.loads(marker.read_text()) == {"format": 1}
    store.gc()
    assert folders_in(store) == [] and json.loads(marker.read_text()) == {"format": 2}


def synced_folders(calls):
    return [path for name, (path, *_), _ in calls if name == "fsync" and "/tmp/w" not in path]


def test_none_is_synced_while_saves_are_shut_out(store):
    litter(store)
    with syscalls.recorded() as calls:
        assert Store(store.location).gc().removed_chunks
    synced = synced_folders(calls)
    assert [path for path in synced if "/names" in path] == [f"{store.location}/names"]


WRITES = {
    "save": lambda store: store.save("a/b/v", weights(20_000)),
    "put": lambda store: store.put(b"blob"),
    "entry": lambda store: Cache(store, "a/b").put(1, 2),
    "delete": lambda store: (store.save("c/d/v", 1), store.delete("c/d/v")),
}


@pytest.mark.parametrize("durable", [True, False])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_survives_the_removal_of_its_folder_before_any_call(tmp_path, write, durable):
    def hook(name, real, arguments):
        nonlocal left
        if name in syscalls.CHANGING and (left := left - 1) == 0:
            store._repository.local.remove_if_empty(folders_in(store))
        return None if name == "fsync" else real(*arguments)

    left = turn = 0
    while left <= 0:
        left = turn = turn + 1
        store = Store(tmp_path / str(turn), durable=durable)
        with syscalls.intercepted(hook):
            WRITES[write](store)
        assert len(store.names()) + len(store.digests()) == (write != "delete")
        assert store.check().ok


@pytest.mark.parametrize("can_tell", [True, False])
def test_a_delete_is_durable_if_its_folder_is_made_again_before_the_sync(
    store, monkeypatch, can_tell
):
    store.save("a/v", 1)
    folder, synced = f"{store.location}/names/a.d", []

    def hook(name, real, arguments):
        if name == "fsync":
            synced.append(syscalls.path_of(arguments[0]))
            if len(synced) == 1:
                os.rmdir(folder)
                os.mkdir(folder)
        return real(*arguments)

    if not can_tell:
        monkeypatch.setattr(local.LocalFolder, "_identities_of", lambda _, at: dict.fromkeys(at))
    with syscalls.intercepted(hook):
        store.delete("a/v")
    assert synced[0] == folder and f"{store.location}/names" in synced[1:]


def test_a_folder_that_stays_has_its_path_synced_once(store):
    store.save("a/b/v", 1)
    with syscalls.recorded() as calls:
        store.save("a/b/w", 1)
    assert synced_folders(calls) == [f"{store.location}/names/a.d/b.d"]


def test_stats_agree_with_du(store):
    litter(store)
    store.save("v", weights(20_000))
    os.link(files_in(store, "names")[0], Path(store.location, "a link"))
    stats = store.stats()
    counted = [
        int(subprocess.check_output(["du", "-s", option, store.location]).split()[0])
        for option in ("--block-size=1", "--inodes")
    ]
    assert [stats.disk_bytes, stats.inodes] == counted


@pytest.mark.parametrize("kind", disks.KINDS)
def test_space_can_be_freed_on_a_full_disk_that_has_lost_its_lock_files(tmp_path, kind):
    if reason := disks.why_impossible(kind):
        pytest.skip(reason)
    with disks.mounted(disks.make_image(tmp_path / "disk.img", kind), kind) as disk:
        store = Store(disk / "store")
        store.save_many({name: weights(100_000, n) for n, name in enumerate(["a", "b", "c/d"])})
        store.save("a", weights(100_000, 3))
        version, blob = store.info("b").version, store.put(noise(5000))
        for number, free_space in enumerate(
            [
                lambda: store.gc().removed_chunks == 1,
                lambda: store.delete("a") is None,
                lambda: store.delete("b", if_version=version) is None,
                lambda: store.delete("c", recursive=True) is None,
                lambda: store.delete_blob(blob) is None,
                lambda: store.gc().removed_chunks == 3,
            ]
        ):
            shutil.rmtree(disk / "store/locks", ignore_errors=True)
            shutil.rmtree(disk / "store/tmp", ignore_errors=True)
            disks.fill(disk, str(number))
            assert free_space()
        assert store.names() == store.digests() == files_in(store, "chunks") == []


def full_once(monkeypatch):
    real = local.LocalFolder.make_folder

    def make_folder(*_):
        monkeypatch.setattr(local.LocalFolder, "make_folder", real)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(local.LocalFolder, "make_folder", make_folder)


def test_a_collector_with_no_lock_files_still_shuts_out_saves(store, monkeypatch):
    store.save("v", weights(20_000))
    store.delete("v")
    shutil.rmtree(Path(store.location, "locks"))
    saving = threading.Thread(target=store.save, args=("v", weights(20_000)))
    real = locks.collecting

    def collecting(*arguments):
        if local._without_new_locks.get():
            saving.start()
            saving.join(0.2)
            assert saving.is_alive()
        return real(*arguments)

    monkeypatch.setattr(locks, "collecting", collecting)
    full_once(monkeypatch)
    assert store.gc().removed_chunks == 1
    saving.join()
    assert_same(store.load("v"), weights(20_000))


def test_a_collector_with_no_room_still_waits_for_the_locks_that_exist(store, monkeypatch):
    store.save("v", weights(20_000))
    store.delete("v")
    with locks.blocking_gc(store._repository.local):
        Path(store.location, "locks/gate").unlink()
        no_room = Mock(side_effect=local._NoRoomForLockError)
        monkeypatch.setattr(local.LocalFolder, "_make_lock", no_room)
        with pytest.raises(ConflictError, match="removed nothing"):
            store.gc(timeout=0)
