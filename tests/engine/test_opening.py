import os
import pickle
import shutil
import stat
from pathlib import Path

import pytest

import casstore
from casstore import AsyncStore, CorruptError, FormatError, NotFoundError, ReadOnlyError, Store
from casstore._runtime.mounts import find_mount
from tests.helpers import assert_same, files_in, flip, run_python, weights


def tree_of(location):
    return {path: path.stat().st_mtime_ns for path in Path(location).rglob("*")}


def test_importing_pulls_in_no_framework(tmp_path):
    run_python(
        """
        import sys, numpy, casstore, casstore.interop, casstore.cli
        store = casstore.Store(sys.argv[1], compression="zstd")
        store.save("v", {"w": numpy.zeros(99_999)})
        store.load("v")
        assert not {"torch", "jax", "cupy", "kvikio", "ml_dtypes", "trio"} & set(sys.modules)
        """,
        tmp_path,
    )


def test_errors_are_also_builtins():
    for name in casstore.errors.__all__[1:]:
        assert len(getattr(casstore, name).__bases__) == 2
    assert issubclass(casstore.NotFoundError, KeyError)
    assert issubclass(casstore.UnsupportedValueError, TypeError)
    assert not issubclass(casstore.CorruptError, OSError)


@pytest.mark.parametrize("kind", [Store, AsyncStore])
def test_a_store_pickles_as_its_absolute_location_and_options(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    store = kind("a/b", compression="zstd", durable=False)
    monkeypatch.chdir("/")
    again = pickle.loads(pickle.dumps(store))
    assert (type(again), again.location, repr(again)) == (kind, f"{tmp_path}/a/b", repr(store))
    assert "compression='zstd', durable=False" in repr(again)


def test_bad_locations_and_options_create_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    for location, options, error in [
        ("ftp://host/path", {}, ValueError),
        ("", {}, ValueError),
        ("file", {}, NotADirectoryError),
        ("new", {"compression": "gzip"}, ValueError),
        ("new", {"durable": None}, TypeError),
        ("new", {"read_only": True}, NotFoundError),
    ]:
        with pytest.raises(error):
            Store(location, **options)
    assert os.listdir() == ["file"]


@pytest.mark.parametrize(
    ("content", "error"),
    [(b'{"format": 3}', FormatError), (b"", CorruptError), (b'{"format": "1"}', CorruptError)],
)
def test_a_newer_or_damaged_marker(store, content, error):
    store.save("v", 1)
    (marker := Path(store.location, "casstore.json")).write_bytes(content)
    with pytest.raises(error, match="upgrade casstore" if error is FormatError else "delete it"):
        Store(store.location)
    marker.unlink()
    assert Store(store.location).load("v") == 1


def test_a_read_only_store_changes_nothing(store):
    digest = store.put(b"data")
    store.save("v", weights(100_000))
    store.save("damaged", weights(100_000, 1))
    store.delete("v")
    store.save("v", weights(9))
    for chunk in files_in(store, "chunks"):
        flip(chunk, 0)
    reader, before = Store(store.location, read_only=True), tree_of(store.location)
    for write in (
        lambda: reader.put(b"x"),
        lambda: reader.put_stream([b"x"]),
        lambda: reader.delete_blob(digest),
        lambda: reader.save("w", 1),
        lambda: reader.save_in_background("w", 1),
        lambda: reader.copy("v", "w"),
        lambda: reader.delete("v"),
        reader.gc,
    ):
        with pytest.raises(ReadOnlyError):
            write()
    assert_same(reader.load("v"), weights(9))
    assert (reader.get(digest), reader.check().damaged_names) == (b"data", ["damaged"])
    assert (reader.stats().names, reader.gc(dry_run=True).removed_chunks) == (2, 1)
    assert tree_of(store.location) == before


def test_a_copied_directory_is_a_store(any_store, tmp_path):
    any_store.save("a/b", weights(100_000))
    shutil.copytree(any_store.location, tmp_path / "copy")
    assert_same(Store(tmp_path / "copy").load("a/b"), weights(100_000))


def test_foreign_files_are_left_alone(store):
    digest = store.put(b"data")
    store.save("a/b", weights(100_000))
    store.save("garbage", weights(100_000, 1))
    store.delete("garbage")
    chunk = files_in(store, "chunks")[0].relative_to(store.location)
    foreign = [
        *("xla_cache/kernel", "names/.DS_Store", "names/a.d/._b.manifest", "names/notes.d"),
        *("names/README.manifest", "names/backup/a.manifest", "names/a.d/b.manifest~"),
        *("chunks/notes", "chunks/00", f"{chunk}.bak", f"chunks/ff/ff/{'0' * 64}", "blobs/x/y"),
        *("tmp/mine.tmp", "tmp/w0/mine", f"tmp/work/{'0' * 32}.tmp", "locks/other"),
    ]
    for path in (Path(store.location, each) for each in foreign):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("foreign")
    assert (store.names(), store.names("notes"), store.digests()) == (["a/b"], [], [digest])
    assert store.check().ok
    assert store.gc().removed_chunks == store.stats().chunks == 1
    assert all(Path(store.location, each).exists() for each in foreign)


def modes_under(root, umask):
    previous = os.umask(umask)
    try:
        store = Store(root)
        store.put(b"data")
        store.save("a/b", weights(100_000))
    finally:
        os.umask(previous)
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in root.rglob("*")}


def test_files_honour_the_umask(tmp_path):
    assert modes_under(tmp_path, 0o027) == {(True, 0o750), (False, 0o640)}


def test_a_group_shared_root_overrides_it(tmp_path):
    tmp_path.chmod(0o2770)
    assert modes_under(tmp_path, 0o077) == {(True, 0o2770), (False, 0o660)}


@pytest.mark.parametrize(
    ("mount", "hazard"),
    [
        ("ext4 rw", None),
        ("nfs4 rw,local_lock=none", None),
        ("nfs rw,nolock", "nolock"),
        ("nfs4 rw,local_lock=flock", "local_lock=flock"),
        ("lustre rw,flock", None),
        ("lustre rw,localflock", "no flock"),
        ("fuse.sshfs rw", "one host"),
        ("wekafs rw", "one host"),
        ("ceph rw", None),
        ("ocfs2 rw,localflocks", "localflocks"),
        ("cifs rw,nobrl", "cifs"),
    ],
)
def test_mounts_whose_locks_may_not_span_hosts(mount, hazard):
    table = f"a / ext4 rw 0 0\nb /my\\040data {mount} 0 0\nc /my\\040data/sto nfs nolock 0 0\n"
    found = find_mount("/my data/store", table).lock_hazard
    assert found is None if hazard is None else hazard in found


@pytest.mark.parametrize(
    ("mount", "hazard"),
    [
        ("ext4 rw", None),
        ("nfs4 rw,local_lock=none", "without lookupcache=none"),
        ("nfs rw,lookupcache=pos,local_lock=none", "without lookupcache=none"),
        ("nfs4 rw,lookupcache=none,local_lock=none", None),
        ("nfs4 rw,lookupcache=none,nocto", "nocto"),
        ("nfs4 rw,lookupcache=none,softreval", "softreval"),
        ("smb3 rw,actimeo=0", "its cache"),
        ("lustre rw,flock", None),
    ],
)
def test_mounts_that_may_show_an_old_state(mount, hazard):
    found = find_mount("/data/store", f"a /data {mount} 0 0\n").cache_hazard
    assert found is None if hazard is None else hazard in found
