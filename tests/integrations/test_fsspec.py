"""`casstore://`, under fsspec's own tests and under the tools that use it."""

import gzip
import os
import pickle
import posixpath

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from fsspec.tests import abstract

from casstore import ConflictError, CorruptError, Store, UnsupportedValueError
from casstore._repository.objects.reading import ChunkReader
from tests.helpers import MIB, files_in, flip, noise, run_python
from tests.server.running import eventually


@pytest.fixture
def fs(store):
    return fsspec.filesystem("casstore", store=store.location)


class TestAbstract(
    abstract.AbstractFixtures,
    abstract.AbstractCopyTests,
    abstract.AbstractGetTests,
    abstract.AbstractPutTests,
    abstract.AbstractOpenTests,
    abstract.AbstractPipeTests,
):
    @pytest.fixture
    def fs(self, tmp_path_factory):
        store = Store(tmp_path_factory.mktemp("store"), durable=False)
        return fsspec.filesystem("casstore", store=store)

    @pytest.fixture
    def fs_join(self):
        return posixpath.join

    @pytest.fixture
    def fs_path(self):
        return "root"

    @pytest.fixture
    def supports_empty_directories(self):
        return False


def test_listing(place):
    store = Store(place.location)
    store.save_many({"a": b"file", "a/b": b"12", "a/c/d": b"", "a/gone/e": b"", "a/b/": b"odd"})
    store.delete("a/gone/e")
    fs = pickle.loads(pickle.dumps(fsspec.filesystem("casstore", store=place.location)))
    assert fs.ls("casstore://a/", detail=False)[-1] == "a/c" and fs.ls("", detail=False) == ["a"]
    assert fs.find("") == ["a", "a/b", "a/c/d"] and fs.glob("/a/*") == ["a/b", "a/c"]
    assert (fs.size("a/b"), fs.info("a/c")["type"], fs.du("a/c")) == (2, "directory", 0)
    assert fs.modified("a") == store.info("a").saved_at and not fs.exists("a/gone")
    assert [fs.cat_file("a", *ends) for ends in [(1, 3), (-2,), (3, 1)]] == [b"il", b"le", b""]
    for call in (fs.ls, fs.info, fs.open, fs.rm):
        with pytest.raises(FileNotFoundError):
            call("a/gone")
    with pytest.raises(IsADirectoryError):
        fs.open("a/c")


def test_only_a_write_creates_the_store(tmp_path):
    fs = fsspec.filesystem("casstore", store=tmp_path / "new")
    with pytest.raises(FileNotFoundError, match="there is no store"):
        fs.cat("a")
    assert not fs.exists("a") and not (tmp_path / "new").exists()
    fs.pipe("a", b"1")
    assert fs.cat("a") == b"1"
    with pytest.raises(TypeError, match="storage_options"):
        fsspec.open("casstore://a")


OPENERS = {
    "binary": lambda fs: fs.open("f", "wb"),
    "text": lambda fs: fs.open("f", "w"),
    "gzip": lambda fs: fs.open("f", "wb", compression="gzip"),
    "gzip text": lambda fs: fs.open("f", "w", compression="gzip"),
    "url": lambda fs: fsspec.open("casstore://f", "wb", **fs.storage_options),
    "url gzip text": lambda fs: fsspec.open("casstore://f", "w", "gzip", **fs.storage_options),
}


@pytest.mark.parametrize("way", OPENERS)
def test_a_file_appears_whole_on_close_or_not_at_all(fs, store, small_chunks, way):
    text = noise(20_000).hex()
    data = text if "text" in way else text.encode()
    fs.pipe("f", b"old")
    with pytest.raises(ZeroDivisionError), OPENERS[way](fs) as file:
        file.write(data)
        file.flush()
        raise ZeroDivisionError
    assert store.load("f") == b"old" and files_in(store, "tmp") == []
    with OPENERS[way](fs) as file:
        file.write(data)
        assert store.load("f") == b"old"
    assert (gzip.decompress if "gzip" in way else bytes)(store.load("f")) == text.encode()


@pytest.mark.parametrize("mode", ["wb", "w"])
def test_a_file_that_is_dropped_is_not_saved(fs, store, small_chunks, mode):
    with pytest.warns(RuntimeWarning, match="never closed"):
        fs.open("f", mode).write(("part" if mode == "w" else b"part") * 9000)
    eventually(lambda: not files_in(store, "tmp"))
    assert not fs.exists("f")


def test_a_file_can_be_written_while_an_error_is_handled(fs):
    try:
        raise KeyError
    except KeyError:
        fs.write_text("log", "it failed")
    assert fs.read_text("log") == "it failed"


def test_a_failed_write_is_never_committed(fs, small_chunks, monkeypatch):
    file = fs.open("f", "wb")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("casstore._core.PendingChunks.spool", lambda *_: 1 / 0)
        file.write(noise(50_000))
    for call in (lambda: file.write(b"more"), file.close):
        with pytest.raises(OSError, match="an earlier write to it has failed"):
            call()
    assert not fs.exists("f")


def test_racing_creators_and_appenders_lose_nothing(fs):
    for mode, error, expected in [("xb", FileExistsError, b"1"), ("ab", ConflictError, b"11")]:
        first, second = fs.open("f", mode), fs.open("f", mode)
        first.write(b"1"), second.write(b"2"), first.close()
        with pytest.raises(error):
            second.close()
        assert fs.cat("f") == expected


def test_transactions(fs):
    with fs.transaction:
        fs.pipe("a", b"1")
        assert not fs.exists("a")
    with pytest.raises(ZeroDivisionError), fs.transaction:
        fs.pipe("b", b"1")
        raise ZeroDivisionError
    assert fs.find("") == ["a"]


def test_moving_and_removing_lose_nothing_by_accident(fs):
    fs.pipe({"d/a": b"1", "d/c": b"", "d/sub/b": b"2"})
    fs.mv("d/a", "casstore:///d/a")
    for call in [
        lambda: fs.mv("d/a", "d"),
        lambda: fs.mv("d", "d/sub", recursive=True),
        lambda: fs.mv("d", "e"),
        lambda: fs.rm("d"),
        lambda: fs.rm("casstore://", recursive=True),
        lambda: fs.rmdir("d"),
    ]:
        with pytest.raises((OSError, ValueError)):
            call()
    fs.mv("d/", "e/", recursive=True, maxdepth=1)
    assert fs.cat(fs.find("")) == {"d/sub/b": b"2", "e/a": b"1", "e/c": b""}


def test_a_value_that_is_not_a_file_and_a_damaged_file(fs, store):
    store.save("model", {"w": np.zeros(3)})
    for read in (fs.cat, lambda name: pq.read_table(name, filesystem=fs)):
        with pytest.raises(UnsupportedValueError, match="'model' is not a file: read it with load"):
            read("model")
    flip(files_in(store, "names")[0], 0)
    with pytest.raises(CorruptError):
        fs.cat("model")
    fs.rm(fs.ls("")[0]["name"])
    assert store.names() == []


def test_pandas(store):
    frame, options = pd.DataFrame({"n": range(100), "s": "é"}), {"store": store.location}
    frame.to_parquet("casstore://t/a.parquet", storage_options=options)
    frame.to_csv("casstore://t/a.csv.gz", index=False, storage_options=options)
    assert pd.read_parquet("casstore://t/a.parquet", storage_options=options).equals(frame)
    assert pd.read_csv("casstore://t/a.csv.gz", storage_options=options).equals(frame)

    class Unprintable:
        def __str__(self):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        pd.Series([1, 2, Unprintable()]).to_csv("casstore://t/b.csv", storage_options=options)
    assert store.names() == ["t/a.csv.gz", "t/a.parquet"]


def test_arrow_reads_one_column_by_ranges(fs, monkeypatch):
    table = pa.table({f"c{n}": np.frombuffer(noise(MIB, n), np.int64) for n in range(10)})
    pq.write_table(table, "t.parquet", filesystem=fs, use_dictionary=False)
    sizes, fill = [], ChunkReader.fill

    def counting(reader, reads, *more):
        sizes.extend(piece.size for piece, _ in reads)
        fill(reader, reads, *more)

    monkeypatch.setattr(ChunkReader, "fill", counting)
    assert pq.read_table("t.parquet", columns=["c3"], filesystem=fs) == table.select(["c3"])
    assert MIB <= sum(sizes) <= 3 * MIB
    parts = pa.table({"k": [1, 1, 2], "v": [7, 8, 9]})
    pq.write_to_dataset(parts, "parts", partition_cols=["k"], filesystem=fs)
    found = pyarrow.dataset.dataset("parts", filesystem=fs, partitioning="hive").to_table()
    assert found.to_pydict() == parts.to_pydict()


def test_hugging_face_datasets(store, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}
    no_frameworks = {"USE_TORCH": "0", "USE_JAX": "0", "USE_TF": "0"}
    code = """
        import sys
        from datasets import Dataset, load_dataset, load_from_disk

        options = {"storage_options": {"store": sys.argv[1]}}
        Dataset.from_dict({"n": [1, 2]}).save_to_disk("casstore://saved", **options)
        assert load_from_disk("casstore://saved", **options).to_dict() == {"n": [1, 2]}
        Dataset.from_dict({"n": [3, 4]}).to_parquet("casstore://d/0.parquet", **options)
        files = {"data_files": "casstore://d/*.parquet", "split": "train"}
        # Offline, datasets refuses to copy any URL into its cache, so only streaming can run.
        assert list(load_dataset("parquet", streaming=True, **files, **options))[1] == {"n": 4}
    """
    run_python(code, store.location, env=os.environ | offline | no_frameworks)
    assert "saved/state.json" in store.names()
