import errno
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from casstore import CorruptError, Store
from tests.helpers import MIB, assert_same, files_in, flip, noise, weights
from tests.trials import syscalls

SKEWED = np.frombuffer(noise(600), np.uint8) & 0x11
NUMBERS = np.frombuffer(noise(1200), np.uint16) & 0xFF


def value_kind(value, tree, suffix, compression=None):
    def read(store, _):
        assert_same(store.load("v"), value)

    return compression, lambda store: store.save("v", value, meta="m"), read, tree, suffix


def blob_kind(data, suffix, compression=None):
    def read(store, digest):
        assert store.get(digest) == data

    return compression, lambda store: store.put(data), read, "blobs", suffix


KINDS = {
    "raw blob": blob_kind(noise(300), ""),
    "zstd blob": blob_kind(SKEWED.tobytes(), ".zst", "zstd"),
    "manifest": value_kind({"a": weights(5), "b": weights(3), "n": 1}, "names", ".manifest"),
    "raw chunk": value_kind(weights(100), "chunks", ""),
    "zstd chunk": value_kind(SKEWED, "chunks", ".zst", "zstd"),
    "chunk of planes": value_kind(NUMBERS, "chunks", ".planes", "zstd"),
}


def damaged_forms(sound):
    for at in range(len(sound)):
        yield sound[:at]
        for bits in (0x01, 0x80):
            yield sound[:at] + bytes([sound[at] ^ bits]) + sound[at + 1 :]
    yield sound + b"\0"
    yield bytes(len(sound))


@pytest.mark.parametrize("kind", KINDS)
def test_any_flip_or_truncation_is_found_and_saving_again_repairs(tmp_path, small_chunks, kind):
    compression, write, read, tree, suffix = KINDS[kind]
    store = Store(tmp_path, compression=compression, durable=False)
    handle = write(store)
    (path,) = files_in(store, tree)
    assert path.suffix == suffix
    for number, damaged in enumerate(damaged_forms(path.read_bytes())):
        path.write_bytes(damaged)
        try:
            read(store, handle)
        except CorruptError:
            harmless = False
        else:
            # A frame's header has bits that do not change what it decodes to.
            harmless = True
            assert compression
        if harmless or number % 7 == 0:
            report = store.check()
            assert [damage.path for damage in report.damage] == [str(path.relative_to(tmp_path))]
            affected = ([], [handle]) if tree == "blobs" else (["v"], [])
            assert (report.damaged_names, report.damaged_blobs) == affected
            write(store)
            read(store, handle)
    write(store)
    assert store.check().ok


@pytest.mark.parametrize("order", [(None, "zstd"), ("zstd", None)])
def test_a_repair_may_change_the_encoding(tmp_path, order):
    first, second = (Store(tmp_path, compression=each) for each in order)
    array, data = weights(100_000), bytes(9 * MIB)
    first.save("a", array)
    digest = first.put(data)
    for path in (*files_in(first, "chunks"), *files_in(first, "blobs")):
        flip(path, 20)
    second.save("b", array)
    second.put_stream([data])
    assert first.check().ok
    assert_same(first.load("a"), array)
    assert len(first.get(digest)) == len(data)


def test_a_file_under_another_files_name(any_store):
    any_store.save("a", weights(100_000))
    any_store.save("b", weights(100_000, 1))
    for tree in ("chunks", "names"):
        first, second = files_in(any_store, tree)
        sound = first.read_bytes()
        first.write_bytes(second.read_bytes())
        with pytest.raises(CorruptError):
            any_store.load_many(["a", "b"])
        first.write_bytes(sound)


def test_check_names_everything_that_a_chunk_affects(store):
    shared, other = weights(100_000), weights(50_000, 1)
    for name, value in {"a": shared, "b": [shared], "c": other, "d": weights(5)}.items():
        store.save(name, value)
    assert (store.check().ok, store.check().checked_files) == (True, 6)
    small, large = sorted(files_in(store, "chunks"), key=os.path.getsize)
    flip(large, -1)
    small.unlink()
    report = Store(store.location, verify=False).check()
    assert {Path(damage.path).name: damage.names for damage in report.damage} == {
        large.name: ["a", "b"],
        small.name: ["c"],
    }
    with pytest.raises(CorruptError, match=f"'c' is damaged: chunks/.*{small.name} is missing"):
        store.load_many(["d", "c"])


def test_a_damaged_name_is_still_listed_and_can_be_deleted(store):
    for name in ("short", "long" * 100):
        store.save(name, 1)
    for path in files_in(store, "names"):
        flip(path, 10)
    assert store.names() == store.check().damaged_names == ["long" * 100, "short"]
    for name in store.names():
        store.delete(name)
    assert store.check().ok


def test_a_bad_sector_is_reported_and_repaired(store):
    store.save("v", weights(100_000))
    bad = os.open(files_in(store, "chunks")[0], os.O_RDONLY)  # so that its inode is not reused
    with syscalls.failing(
        lambda name, given: name == "read" and os.path.sameopenfile(bad, given[0])
    ):
        with pytest.raises(OSError, match="Input/output"):
            store.load("v")
        assert store.check().damaged_names == ["v"]
        store.save("v", weights(100_000))
        assert store.check().ok
    os.close(bad)


def test_verify_false_still_notices_a_wrong_size(tmp_path):
    store = Store(tmp_path, verify=False)
    store.save("v", weights(100_000))
    os.truncate(files_in(store, "chunks")[0], 0)
    with pytest.raises(CorruptError):
        store.load("v")
    store.save("v", weights(100_000))
    assert store.check().ok


def test_an_unsynced_file_never_replaces_a_durable_one(store):
    store.save("durable", weights(100_000))
    inode = files_in(store, "chunks")[0].stat().st_ino

    def looks_too_early(name, given):
        return name in ("stat", "opendir") and "/chunks/" in str(given[0])

    with syscalls.failing(looks_too_early, errno.ENOENT):
        Store(store.location, durable=False).save("hasty", weights(100_000))
    assert files_in(store, "chunks")[0].stat().st_ino == inode


def test_an_error_says_what_is_damaged_in_fields_that_pickle(any_store):
    any_store.save("v", weights(100_000))
    flip(chunk := files_in(any_store, "chunks")[0], 100)
    with pytest.raises(CorruptError) as raised:
        any_store.load("v")
    error = pickle.loads(pickle.dumps(raised.value))
    path = str(chunk.relative_to(any_store.location))
    assert (error.name, error.path, error.digest) == ("v", path, chunk.stem)
