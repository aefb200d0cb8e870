"""`save_file`, `open` and `iter_names`."""

import io
import itertools
import os
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import anyio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from casstore import (
    AsyncStore,
    ConflictError,
    CorruptError,
    LimitError,
    NotFoundError,
    ReadOnlyError,
    Store,
    UnsupportedValueError,
)
from casstore._repository.objects.reading import ChunkReader
from casstore._values import uploading
from casstore.datasets import save_dataset
from casstore.interop import export_file, import_folder
from tests.helpers import MIB, drifted, files_in, flip, noise, open_descriptors, weights

BLOCK = MIB // 2


def in_pieces(data, size=1000):
    return (data[start : start + size] for start in range(0, len(data), size))


@pytest.fixture
def fetched(monkeypatch):
    """The sizes of the ranges that files have asked the engine for."""
    sizes, fill = [], ChunkReader.fill

    def counting(reader, reads, *more):
        sizes.append(sum(piece.size for piece, _ in reads))
        fill(reader, reads, *more)

    monkeypatch.setattr(ChunkReader, "fill", counting)
    return sizes


# Saving


@pytest.mark.parametrize("size", [0, 5, 257, 4096, 4097, 8192, 30_000])
def test_a_file_is_the_value_that_save_stores(any_store, small_chunks, size):
    data = bytes(byte & 15 for byte in noise(size))
    info = any_store.save_file("f", in_pieces(data), meta={"type": "text"})
    assert (info.nbytes, info.meta, info) == (size, {"type": "text"}, any_store.info("f"))
    chunks = files_in(any_store, "chunks")
    any_store.save("v", data)
    assert files_in(any_store, "chunks") == chunks and files_in(any_store, "tmp") == []
    assert any_store.load("f") == any_store.open("f").read() == any_store.open("v").read() == data
    assert any_store.check().ok and any_store.gc().removed_chunks == 0
    any_store.delete("f"), any_store.delete("v")
    assert any_store.gc().removed_chunks == len(chunks)


def test_the_kinds_of_source(store, tmp_path):
    (path := tmp_path / "in").write_bytes(data := noise(9 * MIB))

    def through_one_buffer():
        buffer = bytearray(MIB)
        for piece in in_pieces(data, MIB):
            buffer[:] = piece
            yield buffer

    for source in (path, str(path), io.BytesIO(data), data, through_one_buffer()):
        store.save_file("f", source)
        assert (store.load("f") == data) is True
    for source, problem in [(["text"], "a file is made of bytes"), (5, "a source is a path")]:
        with pytest.raises(TypeError, match=problem):
            store.save_file("bad", source)
    with pytest.raises(ReadOnlyError):
        Store(store.location, read_only=True).save_file("bad", data)
    assert store.names() == ["f"]


def test_a_failed_upload_leaves_nothing(store, small_chunks):
    def failing():
        yield noise(20_000)
        raise ConnectionError

    store.save_file("f", b"old")
    descriptors = open_descriptors()
    with pytest.raises(ConnectionError):
        store.save_file("f", failing())
    with pytest.raises(LimitError, match="the size of 'f' in bytes .* the limit is 20,000"):
        store.save_file("f", map(noise, itertools.repeat(3000)), max_bytes=20_000)
    assert store.load("f") == b"old" and open_descriptors() == descriptors
    assert files_in(store, "chunks") == files_in(store, "tmp") == []
    assert store.save_file("f", bytes(20_000), max_bytes=20_000).nbytes == 20_000


@pytest.mark.parametrize("size", [10, 20_000])
def test_conditions_are_checked_first_and_at_the_commit(store, small_chunks, size):
    def with_a_rival(name):
        yield noise(size)
        store.save(name, b"rival")

    version = store.save_file("f", b"old").version
    for condition in ({"overwrite": False}, {"if_version": "0" * len(version)}):
        with pytest.raises(ConflictError):
            store.save_file("f", map(pytest.fail, ["it was read"]), **condition)
    for name, condition in [("f", {"if_version": version}), ("new", {"overwrite": False})]:
        with pytest.raises(ConflictError):
            store.save_file(name, with_a_rival(name), **condition)
        assert store.load(name) == b"rival"
    store.save_file("f", noise(size), if_version=store.info("f").version)
    assert store.load("f") == noise(size)


def test_gc_runs_during_an_upload_and_takes_nothing_from_it(place, small_chunks, monkeypatch):
    monkeypatch.setattr(uploading, "_BUCKET_ROUND_CHUNKS", 2)
    store, data = Store(place.location), noise(5 * 4096 + 7)
    store.save("garbage", data[:8192])  # the upload finds these chunks in the store
    store.delete("garbage")

    def slow():
        yield data[: 3 * 4096]
        assert not store.exists("f")
        store.gc(timeout=0)
        yield data[3 * 4096 :]

    store.save_file("f", slow())
    assert store.load("f") == data and store.check().ok


@pytest.mark.extras
def test_a_bucket_s_upload_needs_little_local_disk_and_notices_lost_chunks(bucket, small_chunks):
    store, spooled = Store(bucket.location), []

    def pieces():
        for number in range(18):
            spooled.append(len(list(Path(store._repository.local_root).rglob("*.tmp"))))
            yield noise(4096, number)
        bucket.remove(bucket.paths("chunks")[0])

    with pytest.raises(ConflictError, match="1 of its chunks have gone"):
        store.save_file("f", pieces())
    assert max(spooled[16:]) <= 3 and store.names() == []


def test_an_upload_uses_three_buffers(store, small_chunks, monkeypatch):
    made, allocate = [], uploading.huge_memory
    monkeypatch.setattr(uploading, "huge_memory", lambda size: made.append(size) or allocate(size))
    store.save_file("f", noise(40 * 4096))
    assert made == [4096] * 3


# Reading

STEPS = st.lists(
    st.tuples(st.sampled_from(["read", "readline", "readinto"]), st.integers(-1, 2 * MIB))
    | st.tuples(st.just("seek"), st.integers(0, 4 * MIB) | st.integers(0, 7).map(BLOCK.__mul__)),
    max_size=12,
)


@pytest.mark.parametrize("kind", ["raw", "zstd", "digest", "remote"])
def test_it_behaves_like_a_file(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("casstore._core.Transaction.CHUNK_BYTES", 3 * BLOCK)
    options = {"zstd": {"compression": "zstd"}, "digest": {"verify": "digest"}}.get(kind, {})
    store = Store(tmp_path, **options)
    store.save_file("f", data := noise(MIB) + bytes(MIB + 9) + b"\n" + noise(MIB + 77, 1))

    @settings(max_examples=40)
    @given(STEPS)
    def compare(steps):
        with store.open("f") as file, io.BytesIO(data) as model:
            file._buffered.is_remote = kind == "remote"
            for method, number in steps:
                given, wanted = (
                    [bytearray(abs(number))] if "into" in method else [number] for _ in "12"
                )
                same = getattr(file, method)(*given) == getattr(model, method)(*wanted)
                assert (same, given == wanted, file.tell()) == (True, True, model.tell())

    compare()


def test_other_libraries_read_it(store):
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "é\nb")
    store.save_file("zip", zipped.getvalue())
    store.save_file("text", "é\nb".encode())
    assert zipfile.ZipFile(store.open("zip")).read("a.txt") == "é\nb".encode()
    assert list(io.TextIOWrapper(store.open("text"), "utf-8")) == ["é\n", "b"]
    with store.open("text") as file:
        assert (list(file), file.size, file.info) == (["é\n".encode(), b"b"], 4, store.info("text"))
        assert (file.seek(-1, os.SEEK_END), file.seek(-1, os.SEEK_CUR)) == (3, 2)
        with pytest.raises(OSError, match="before the start"):
            file.seek(-1)
        with pytest.raises(io.UnsupportedOperation):
            file.write(b"x")
    with pytest.raises(ValueError, match="is closed"):
        file.read()


def test_only_the_needed_blocks_are_read_and_each_once(store, fetched):
    store.save_file("f", data := noise(10 * MIB))
    file = store.open("f")
    file.seek(9 * MIB + 5)
    assert file.read(10) + file.read(10) == data[9 * MIB + 5 :][:20] and fetched == [BLOCK]
    fetched.clear()
    file.seek(0)
    assert (b"".join(iter(lambda: file.read(700_001), b"")) == data) is True
    assert sum(fetched) == len(data)


@pytest.mark.extras
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_bucket_gives_only_the_needed_blocks(bucket, proxy, another_host, compression):
    data = (np.frombuffer(noise(6 * MIB), np.uint8) & 15).tobytes()
    Store(bucket.location, compression=compression).save_file("f", data)
    another_host()
    file = Store(bucket.location).open("f")
    proxy.log.clear()
    file.seek(5 * MIB + 1)
    assert file.read(100) == data[5 * MIB + 1 :][:100] and proxy.moved() < BLOCK + 10_000


def test_consecutive_small_reads_of_a_bucket_fetch_more_and_more(store, fetched):
    store.save_file("f", noise(9 * MIB))
    (file := store.open("f"))._buffered.is_remote = True
    while file.read(100_000):
        pass
    assert fetched == [BLOCK, BLOCK, MIB, 2 * MIB, 4 * MIB, MIB]


@pytest.mark.parametrize("is_remote", [False, True])
def test_damage_spoils_only_its_block_and_gives_no_wrong_byte(store, is_remote):
    store.save_file("f", data := noise(4 * MIB))
    flip(files_in(store, "chunks")[0], 3 * MIB + 5)
    (file := store.open("f"))._buffered.is_remote = is_remote
    assert (b"".join(file.read(1024) for _ in range(3 * 1024)) == data[: 3 * MIB]) is True
    for size in (1, MIB):
        with pytest.raises(CorruptError, match="'f' is damaged"):
            file.readinto(buffer := bytearray(size))
        assert (file.tell(), any(buffer)) == (3 * MIB, False)
    file.seek(-9, os.SEEK_END)
    assert file.read() == data[-9:]


def test_an_open_file_keeps_its_version_until_gc(store):
    store.save_file("f", old := noise(2 * MIB))
    file = store.open("f")
    store.save_file("f", b"new")
    assert file.read(9) == old[:9]
    store.gc()
    with pytest.raises(ConflictError, match="while it was open"):
        file.read()


def test_a_patched_file_is_rebuilt_once(store, fetched):
    store.save("old", (old := weights(MIB // 2)).tobytes())
    store.save("new", new := drifted(old).tobytes(), base="old")
    file = store.open("new")
    assert b"".join(iter(lambda: file.read(50_000), b"")) == new and fetched == [len(new)]


def test_the_files_of_an_imported_folder(store, tmp_path):
    (folder := tmp_path / "folder" / "sub").mkdir(parents=True)
    store.save("model", {"b": weights(3), "w": weights(300_000), "h": weights(9, 0, "float64")})
    export_file(store, "model", folder / "model.safetensors")
    (folder / "large").write_bytes(noise(100_000))
    (folder.parent / "config.json").write_text("{}")
    import_folder(store, "release", folder.parent)
    for key in ("config.json", "sub/large", "sub/model.safetensors"):
        expected = (folder.parent / key).read_bytes()
        assert store.open("release", key=key).read() == expected
        (file := store.open("release", key=tuple(key.split("/")))).seek(1)
        assert file.read(300) == expected[1:301]
    with pytest.raises(NotFoundError, match="has no key"):
        store.open("release", key="sub/typo")
    with pytest.raises(UnsupportedValueError, match="key of a file in it, such as 'config.json'"):
        store.open("release")


def test_what_is_not_a_file(store):
    store.save("v", {"w": weights(3), "text": "a", "a.pt": b"x", "a.pt/format": "torch"})
    save_dataset(store, "d", [1])
    for name, key in [("v", None), ("v", "w"), ("v", "text"), ("v", "a.pt"), ("d", None), ("d", 0)]:
        with pytest.raises(UnsupportedValueError, match="is not a file"):
            store.open(name, key=key)
    with pytest.raises(NotFoundError):
        store.open("missing")


# Async


@pytest.mark.anyio
async def test_files_awaited(tmp_path, monkeypatch):
    monkeypatch.setattr("casstore._values.files._PIECE_BYTES", BLOCK)
    store, data = AsyncStore(tmp_path), b"line\n" + noise(3 * MIB)

    async def source():
        for piece in in_pieces(data, 100_000):
            yield piece

    assert (await store.save_file("f", source(), overwrite=False)).nbytes == len(data)
    await store.save_file("small", [b"a", b"b"], meta=1)
    async with store.open("f") as file:
        assert (await file.readline(), await file.read(3), file.size) == (
            data[:5],
            data[5:8],
            len(data),
        )
        assert await anext(file) == data[8:BLOCK]
        assert await file.seek(-2 * MIB, os.SEEK_END) == await file.tell()
        assert (b"".join([piece async for piece in file]) == data[-2 * MIB :]) is True
        assert await file.read() == b""
    with pytest.raises(ValueError, match="is closed"):
        await file.read()
    file = await store.open("small")
    assert (await file.read(), file.info.meta) == (b"ab", 1)
    with pytest.raises(ValueError, match="not open yet"):
        await store.open("f").read()
    assert [name async for name in store.iter_names(after="f")] == ["small"]
    flip(files_in(store, "chunks")[0], 2 * MIB)
    async with store.open("f") as file:
        for _ in range(2):
            with pytest.raises(CorruptError):
                async for piece in file:
                    assert piece in data
            assert await file.tell() == 2 * MIB


@pytest.mark.anyio
async def test_awaited_reads_that_run_ahead_give_what_was_asked_for(store):
    store.save_file("f", data := noise(5 * MIB + 3))
    steps = [BLOCK] * 3 + [MIB, MIB, "rewind", BLOCK, BLOCK, 7, BLOCK - 7, MIB, MIB, MIB, MIB]
    async with AsyncStore(store.location).open("f") as file:
        for size in steps:
            if size == "rewind":
                await file.seek(BLOCK)
            else:
                start = await file.tell()
                assert (await file.read(size) == data[start : start + size]) is True
        assert await file.tell() == len(data)


@pytest.mark.anyio
async def test_cancelling_loses_nothing(tmp_path, small_chunks):
    store, data = AsyncStore(tmp_path), noise(30_000)
    await store.save_file("f", data)

    async def stalling():
        yield noise(20_000, 1)
        scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await store.save_file("f", stalling())
    assert files_in(store, "tmp") == [] and (await store.gc()).removed_chunks == 0
    async with store.open("f") as file:
        for read in (file.read, file.__anext__):
            with anyio.move_on_after(0):
                await read()
            assert await file.tell() == 0
        assert await file.read() == data


# Listing

SEGMENTS = st.sampled_from(["a", "a-", "a.b", "a0", "A", "é", " ", "", ".", "x" * 128, "x" * 129])
NAMES = st.lists(SEGMENTS, min_size=1, max_size=7).map("/".join).filter(bool)


@settings(max_examples=40)
@given(st.sets(NAMES, max_size=15), st.data())
def test_iter_names_agrees_with_names(names, data):
    with tempfile.TemporaryDirectory() as folder:
        (store := Store(folder, durable=False)).save_many(dict.fromkeys(names, 0))
        assert list(store.iter_names()) == sorted(names)
        starts = st.sampled_from(sorted({"", *(n[:k] for n in names for k in (1, 2, 130, 999))}))
        for prefix, after in data.draw(st.lists(st.tuples(starts, starts), min_size=5, max_size=5)):
            expected = [name for name in store.names(prefix) if name > after]
            assert list(store.iter_names(prefix, after=after)) == expected


def test_paging(place):
    names = sorted(["a", "a/B", "a/b", "a/b/c", "a-b", "ab", "a/" + "x" * 200, "é"])
    (store := Store(place.location)).save_many(dict.fromkeys(names, 0))
    pages, after = [], None
    while page := list(itertools.islice(store.iter_names(after=after), 3)):
        pages, after = [*pages, page], page[-1]
    assert pages == [names[:3], names[3:6], names[6:]]
    assert list(store.iter_names("a", after="a/a")) == ["a/b", "a/b/c", "a/" + "x" * 200]
    with pytest.raises(TypeError, match="after must be a name"):
        store.iter_names(after=3)


def test_a_page_opens_only_its_folders_and_a_listing_holds_only_names(store, monkeypatch):
    store.save_many({f"{group}/0": 0 for group in "abcd"})
    for number in range(1, 3000):
        Path(store.location, f"names/b.d/{number}.manifest").touch()
    opened, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: opened.append(Path(path).name) or scandir(path))
    assert next(store.iter_names(after="c")) == "c/0" and opened == ["names", "c.d"]
    tracemalloc.start()
    try:
        assert sum(1 for _ in store.iter_names()) == 3003
        assert tracemalloc.get_traced_memory()[1] < 3000 * 100
    finally:
        tracemalloc.stop()


def test_a_folder_that_cannot_be_reached_is_not_passed_over(store):
    Path(store.location, "names/a.d").symlink_to("missing")
    with pytest.raises(CorruptError, match="link to something that is missing"):
        list(store.iter_names())
