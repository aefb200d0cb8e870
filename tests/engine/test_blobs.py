import array
import io
import subprocess

import numpy as np
import pytest
import zstandard
from blake3 import blake3

from casstore import CorruptError, LimitError, MismatchError, NotFoundError, Store
from tests.helpers import MIB, files_in, flip, noise, open_descriptors

EMPTY = "af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262"


def text(size):
    return (np.arange(size) // 7 % 9973 % 64 + 32).astype(np.uint8).tobytes()


@pytest.mark.parametrize("make", [noise, text])
@pytest.mark.parametrize("size", [0, 1, 4096, 128 * 1024, 4 * MIB, 8 * MIB + 1, 33 * MIB + 5])
def test_a_blob_comes_back_under_its_blake3_digest(any_store, make, size):
    data = make(size)
    digest = any_store.put(data)
    assert digest == blake3(data).hexdigest()
    assert type(found := any_store.get(digest)) is bytes
    assert (found == data) is (b"".join(any_store.stream(digest)) == data) is True
    assert any_store.digests() == [digest]
    assert files_in(any_store, "tmp") == []


def test_a_raw_blob_is_the_bare_bytes_in_the_fan_out(store):
    assert store.put(b"") == EMPTY
    (path,) = files_in(store, "blobs")
    assert str(path) == f"{store.location}/blobs/af/13/{EMPTY}"
    assert path.read_bytes() == b""


@pytest.mark.parametrize("size", [5000, 9 * MIB])
def test_the_zstd_command_opens_a_compressed_blob(tmp_path, size):
    store, data = Store(tmp_path, compression="zstd"), text(size) + noise(size // 9)
    digest = store.put(data)
    (path,) = files_in(store, "blobs")
    assert path.name == f"{digest}.zst"
    assert path.stat().st_size < len(data) / 2
    unpacked = subprocess.run(["zstd", "-dc", path], capture_output=True, check=True).stdout
    assert blake3(unpacked).hexdigest() == digest
    reader = zstandard.ZstdDecompressor().stream_reader(path.read_bytes(), read_across_frames=True)
    assert blake3(reader.read()).hexdigest() == digest


@pytest.mark.parametrize("size", [10, 300_000, 9 * MIB])
def test_what_does_not_shrink_stays_raw(tmp_path, size):
    store = Store(tmp_path, compression="zstd")
    digest = store.put(noise(size))
    assert [path.name for path in files_in(store, "blobs")] == [digest]


@pytest.mark.parametrize("size", [9000, 9 * MIB])
@pytest.mark.parametrize("order", [(None, "zstd"), ("zstd", None)])
def test_compression_never_defeats_dedup(tmp_path, order, size):
    first, second = (Store(tmp_path, compression=each) for each in order)
    digest = first.put(text(size))
    (path,) = files_in(first, "blobs")
    inode = path.stat().st_ino
    assert second.put(text(size)) == digest
    assert [each.stat().st_ino for each in files_in(first, "blobs")] == [inode]
    assert len(second.get(digest)) == size


def test_any_buffer_is_a_blob(store):
    numbers = np.arange(12, dtype="<i4").reshape(3, 4)
    buffers = [bytearray(b"ab"), memoryview(b"abcd")[::2], array.array("d", [1]), numbers.T]
    assert store.get_many(store.put_many([*buffers, numbers[:0]])) == [*map(bytes, buffers), b""]


@pytest.mark.parametrize("bad", ["text", 5, None, np.array([None])], ids=repr)
def test_other_things_are_not(store, bad):
    with pytest.raises(TypeError, match="made of bytes"):
        store.put_many([b"fine", bad])
    assert store.digests() == []


@pytest.mark.parametrize("count", [0, 5, 300])
def test_batches_keep_their_order(any_store, count):
    datas = [text(i * 37 % 5000) for i in range(count)] * 2 + [noise(9 * MIB)]
    digests = any_store.put_many(iter(datas))
    assert digests == [blake3(data).hexdigest() for data in datas]
    assert (any_store.get_many(digests) == datas) is True
    assert any_store.digests() == sorted(set(digests))


@pytest.mark.parametrize("count", [3, 20])
def test_a_batch_writes_new_blobs_keeps_valid_ones_and_repairs_damaged_ones(store, count):
    datas = [noise(100, seed) for seed in range(count)]
    store.put_many(datas[:2])
    valid, damaged = files_in(store, "blobs")
    flip(damaged, 0)
    inode = valid.stat().st_ino
    digests = store.put_many([*datas, b"", *map(bytearray, datas)])
    assert store.get_many(digests) == [*datas, b"", *datas]
    assert valid.stat().st_ino == inode and not files_in(store, "tmp")


def reusing_one_buffer(data):
    buffer = bytearray(300_001)
    for start in range(0, len(data), len(buffer)):
        piece = data[start : start + len(buffer)]
        buffer[: len(piece)] = piece
        yield memoryview(buffer)[: len(piece)]


def test_put_stream_takes_paths_files_and_iterables(any_store, tmp_path):
    data = text(9 * MIB)
    (path := tmp_path / "file").write_bytes(data)
    file = io.BytesIO(data)
    for source in (path, str(path), file, [b"", data[:5], data[5:]], reusing_one_buffer(data)):
        digest = any_store.put_stream(source)
        assert (any_store.get(digest) == data) is True
        any_store.delete_blob(digest)
    assert not file.closed


def failing_source():
    yield noise(5 * MIB)
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("source", "options", "error"),
    [
        (lambda: iter(lambda: bytes(MIB), None), {"max_bytes": 9 * MIB}, LimitError),
        (lambda: [b"abc"], {"max_bytes": 2}, LimitError),
        (lambda: [b"a"], {"max_bytes": 0}, LimitError),
        (lambda: [noise(5 * MIB)], {"expected_digest": EMPTY}, MismatchError),
        (failing_source, {}, ZeroDivisionError),
        (lambda: io.StringIO(""), {}, TypeError),
        (lambda: ["text"], {}, TypeError),
        (lambda: 5, {}, TypeError),
        (lambda: "no/such/file", {}, FileNotFoundError),
    ],
)
def test_a_stream_that_fails_stores_nothing(store, source, options, error):
    descriptors = open_descriptors()
    with pytest.raises(error):
        store.put_stream(source(), **options)
    assert files_in(store, "blobs") == files_in(store, "tmp") == []
    assert open_descriptors() == descriptors


def test_a_stream_may_be_exactly_at_its_limit(store):
    digest = blake3(b"abc").hexdigest()
    assert store.put_stream([b"ab", b"c"], max_bytes=3, expected_digest=digest.upper()) == digest


@pytest.mark.parametrize("verify", [True, "digest"])
@pytest.mark.parametrize("when", ["before", "during"])
def test_a_damaged_stream_gives_no_wrong_byte(any_store, verify, when):
    data = bytes(byte & 15 for byte in noise(4096)) * 1280
    digest, received = any_store.put(data), []
    pieces = Store(any_store.location, verify=verify).stream(digest)
    if when == "during":
        received.append(next(pieces))
    [path] = files_in(any_store, "blobs")
    flip(path, path.stat().st_size // 2)
    with pytest.raises(CorruptError, match=digest):
        received.extend(pieces)
    assert data.startswith(b"".join(received))


def test_an_abandoned_stream_closes_its_file(store):
    digest, descriptors = store.put(noise(5 * MIB)), open_descriptors()
    next(store.stream(digest))
    assert open_descriptors() == descriptors


@pytest.mark.parametrize("method", ["get", "stream", "delete_blob"])
def test_a_missing_blob(store, method):
    store.delete_blob(store.put(b""))
    assert not store.has_blob(EMPTY)
    with pytest.raises(NotFoundError, match=f"^there is no blob {EMPTY}"):
        getattr(store, method)(EMPTY)


@pytest.mark.parametrize("method", ["get", "stream", "has_blob", "delete_blob"])
@pytest.mark.parametrize("bad", ["", "abc", "../" * 21 + "a", EMPTY + "\n"])
def test_a_malformed_digest(store, method, bad):
    with pytest.raises(ValueError, match="not a digest"):
        getattr(store, method)(bad)


def test_blobs_and_values_cannot_harm_each_other(store):
    data = noise(100_000)
    digest = store.put(data)
    store.save("v", np.frombuffer(data, np.uint8))
    store.delete_blob(digest)
    assert store.load("v").tobytes() == data
    store.put(data)
    store.delete("v")
    assert store.gc().removed_chunks == 1
    assert store.get(digest) == data
