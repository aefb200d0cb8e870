"""Imitations of NFS, of SMB, and of a file system whose locks stay on one host."""

import errno
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import patch

import pytest

from casstore import ConflictError, NotFoundError, Store
from casstore._backends import commit_locks
from casstore._backends.directory_writer import DirectoryWriter
from casstore._backends.local import LocalFolder
from casstore._runtime.locks import Lock
from casstore._runtime.mounts import Mount
from tests.helpers import assert_same, weights
from tests.storage.test_leases import once_before


@pytest.fixture
def host(tmp_path, tmp_path_factory):
    def open_store(kind="gpfs", *options):
        local = (store := Store(tmp_path))._repository.local
        own = LocalFolder(str(tmp_path_factory.mktemp("host")))
        local._mount, local.lock = Mount(kind, frozenset(options)), own.lock
        return store

    return open_store


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def leftovers(root):
    return [*root.glob("tmp/*/*"), *root.glob("locks/commit-*"), *root.glob("locks/waiting-*")]


def test_a_busy_lock_on_smb_is_waited_for(tmp_path):
    answers, real = [errno.EACCES] * 3, fcntl.flock
    with Lock(str(tmp_path / "lock")) as lock:
        with patch("fcntl.flock", lambda *a: failing(answers.pop())() if answers else real(*a)):
            assert not lock.try_take()
            lock.take_blocking()
        with Lock(str(tmp_path / "lock")) as other:
            assert not other.try_take()
        with patch("fcntl.fcntl", failing(errno.EACCES)), pytest.raises(BlockingIOError):
            lock.set_byte(0, locked=True)


@pytest.mark.parametrize("name", ["v", "v" * 200])
def test_a_read_of_a_replaced_file_on_nfs_starts_again(host, name):
    store, rival, pread, rivals = host("nfs"), host("nfs"), os.pread, []

    def pread_as_on_nfs(fd, *rest):
        if rivals:
            rivals.pop()()
        return pread(fd, *rest) if os.fstat(fd).st_nlink else failing(errno.ESTALE)()

    store.save(name, 1)
    digest = store.put(b"blob")
    with patch("os.pread", pread_as_on_nfs):
        for read in (lambda: store.load(name) == 2, store.names, lambda: store.check().ok):
            rivals.append(lambda: rival.save(name, 2))
            assert read()
        rivals.append(lambda: rival.delete(name))
        pytest.raises(NotFoundError, store.load, name)
        rivals.append(lambda: (rival.delete_blob(digest), rival.put(b"blob")))
        assert store.get(digest) == b"blob"
    assert not rivals


@pytest.mark.parametrize("mount", [("gpfs",), ("nfs", "nolock"), ("fuse.sshfs",)])
def test_hosts_that_share_no_lock_count_exactly(host, tmp_path, mount):
    def count(store):
        for _ in range(15):
            while True:
                with suppress(ConflictError):
                    version = store.info("n").version
                    store.save("n", store.load("n", if_version=version) + 1, if_version=version)
                    break

    host(*mount).save("n", 0)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(count, [host(*mount) for _ in range(3)]))
    assert Store(tmp_path).load("n") == 45 and leftovers(tmp_path) == []


CHANGES = {
    "create": lambda store, _: store.save("v", weights(50_000), overwrite=False),
    "replace": lambda store, version: store.save("v", weights(50_000), if_version=version),
    "delete": lambda store, version: store.delete("v", if_version=version),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_writer_that_is_paused_after_its_check_loses_to_a_rival(host, tmp_path, change):
    store, rival = host(), host()
    version = None if change == "create" else store.save("v", "first").version
    with (
        patch.object(commit_locks, "PATIENCE_SECONDS", 0.01),
        once_before(DirectoryWriter, "_prepare_undo", lambda: rival.save("v", "rival")),
        pytest.raises(ConflictError),
    ):
        CHANGES[change](store, version)
    assert store.load("v") == "rival" and leftovers(tmp_path) == []


def test_a_paused_writer_without_a_condition_still_commits(host, tmp_path):
    store, rival = host(), host()
    with (
        patch.object(commit_locks, "PATIENCE_SECONDS", 0.01),
        once_before(DirectoryWriter, "_prepare_undo", lambda: rival.save("v", "rival")),
    ):
        store.save("v", weights(50_000))
    assert_same(rival.load("v"), weights(50_000))
    assert leftovers(tmp_path) == []


def test_a_name_that_a_cached_lookup_hides_is_not_overwritten(host):
    (store := host("nfs")).save("v", "first")
    with (
        patch("casstore._backends.directory.Directory.existing", lambda *_: []),
        patch("os.path.lexists", lambda _: False),
        pytest.raises(ConflictError),
    ):
        store.save("v", "second", overwrite=False)
    assert store.load("v") == "first"


def test_conditions_raise_where_folders_cannot_be_renamed(host, tmp_path):
    store, rename = host("fuse"), os.rename

    def rename_files(source, target):
        (failing(errno.ENOSYS) if os.path.isdir(source) else rename)(source, target)

    with patch("os.rename", rename_files):
        version = store.save("v", 1).version
        with pytest.raises(OSError, match="neither locks between hosts nor renames of folders"):
            store.save("v", 2, if_version=version)
        store.delete("v")
    assert leftovers(tmp_path) == []
