"""The storage interface, on a directory and on a bucket."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from casstore import CorruptError
from casstore._storage.opening import open_storage
from tests.helpers import MIB, noise


@pytest.fixture
def storage(place):
    return open_storage(place.location, create=True)


def add(storage, files):
    with storage.writer(durable=True) as writer:
        for path, data in files.items():
            with writer.stage([data[:1], data[1:]]) as staged:
                writer.add(staged, path)
        writer.flush()


def test_a_missing_file(storage):
    assert storage.open("a/b") is storage.open_content("a/b", 9) is storage.size("a/b") is None
    assert storage.existing(["a/b", "a/c"]) == []
    assert storage.children("a") == ([], [])
    assert list(storage.sizes("a", bool)) == []
    storage.discard("a/b")


@pytest.mark.parametrize("first_bytes", [None, 0, 10, MIB])
@pytest.mark.parametrize("size", [0, 1, 300_000])
def test_any_range_reads_back(storage, place, size, first_bytes):
    add(storage, {(path := "a/%41~.b"): (data := noise(size))})
    assert (place.read(path), storage.size(path)) == (data, size)
    file = storage.open(path) if first_bytes is None else storage.open_content(path, first_bytes)
    with file:
        assert (file.label, file.size) == (path, size)
        for start, stop in np.sort(np.random.default_rng(0).integers(0, size + 1, (6, 2))).tolist():
            assert file.read(start, stop - start) == data[start:stop]
        file.read_into(out := np.empty(size, np.uint8), 0)
        assert out.tobytes() == data
        with pytest.raises(CorruptError, match="cut short"):
            file.read(size, 1)


def test_threads_share_a_large_file_that_was_written_bit_by_bit(storage):
    data = noise(41 * MIB + 5)
    with storage.writer(durable=True) as writer, writer.create() as file:
        file.write([data[:7]])
        file.write([data[7:]])
        writer.add(file, "a/large")
        writer.flush()
    with storage.open_content("a/large", MIB) as file, ThreadPoolExecutor(4) as pool:
        pieces = pool.map(
            lambda at: file.read(at, min(MIB, len(data) - at)), range(0, len(data), MIB)
        )
        same = b"".join(pieces) == data
    assert same


def test_an_open_file_stays_one_version(storage):
    with storage.writer(durable=True) as writer:
        writer.commit("n", "a/n", [noise(MIB)], None)
        with storage.open("a/n") as file:
            assert file.read(0, 10) == noise(MIB)[:10]
            writer.commit("n", "a/n", [noise(MIB, 1)], None)
            assert file.read(MIB - 10, 10) == noise(MIB)[-10:]


def test_listings_keep_to_their_folder(storage):
    inside = {"a/1": b"1", "a/b/2": b"22", "a/b/c/3": b"333", "a/z": b""}
    add(storage, inside | {"a/skip/4": b"4", "a/skip/b/5": b"5", "ab/6": b"6", "a.b": b"7"})

    def enter(folder):
        return folder != "skip"

    walked = [(folder, path) for folder, paths in storage.walk("a", enter) for path in paths]
    assert sorted(walked) == sorted((path.rpartition("/")[0], path) for path in inside)
    assert dict(storage.sizes("a", enter)) == {path: len(data) for path, data in inside.items()}
    assert list(map(sorted, storage.children("a"))) == [["a/b", "a/skip"], ["a/1", "a/z"]]
    assert storage.existing(["a/z", "a/b2", "a/1"]) == ["a/z", "a/1"]


def test_a_failed_condition_changes_nothing(storage, place):
    def refuse():
        raise LookupError

    with storage.writer(durable=True) as writer:
        writer.commit("n", "a/n", [b"old"], lambda: None)
        with pytest.raises(LookupError):
            writer.commit("n", "a/n", [b"new"], refuse)
        for any_version in (False, True):
            with pytest.raises(LookupError):
                writer.delete("n", "a/n", refuse, any_version=any_version)
        assert place.read("a/n") == b"old"
        writer.delete("n", "a/n", lambda: None, any_version=False)
    assert place.paths() == ["casstore.json"]


def test_what_is_not_published_leaves_no_trace(storage, place):
    with storage.writer(durable=True) as writer, writer.stage([b"a"]), writer.create() as file:
        file.write([b"b"])
    assert place.paths() == ["casstore.json"]
    assert not any(paths for _, paths in storage.local.walk("tmp", bool))
