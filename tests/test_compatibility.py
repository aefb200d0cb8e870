"""Stores written by earlier releases. Never regenerate anything under `tests/stores`."""

import json
import shutil
from collections import Counter, OrderedDict
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from casstore import ReadOnlyError, Store
from casstore._engine import engine
from casstore._engine.jobs import Read
from casstore._format.manifest import inline_checksum_in
from casstore._repository.objects.reading import ChunkReader
from casstore.cache import Cache, TuneCache
from casstore.cli import main
from casstore.datasets import Dataset, DatasetError, DatasetWriter
from casstore.integrations.torch import StorageReader
from tests.helpers import ROOT, assert_same, files_in, weights

STORES = ROOT / "tests" / "stores"


def format_1_values():
    scrambled = (np.arange(1500, dtype=np.uint64) ** 7 * 0x9E3779B97F4A7C15 >> 56).astype("u1")
    state = OrderedDict(weight=torch.arange(6).reshape(2, 3).bfloat16(), size=torch.Size([2, 3]))
    state._metadata = {"": {"version": 1}}
    return {
        "plain": [
            None,
            True,
            -(2**80),
            float("inf"),
            0.1,
            "é\udc80",
            b"\0",
            (np.float32(2), {1: 2}),
        ],
        "Run 1/state": {"model": state, "counts": Counter(a=2), "empty": np.zeros((0, 2), "c8")},
        "Run 1/chunks": {
            "raw": scrambled,
            "zstd": np.arange(5000, dtype=np.uint8) // 16,
            "planes": (scrambled.astype("u2") + 0x3F00).view(ml_dtypes.bfloat16),
            "several": np.arange(1100, dtype=np.float64),
            "bytes": b"casstore " * 99,
        },
        "long/" + "x" * 200: np.array(3),
    }


FORMAT_1_BLOBS = [b"", b"hello", b"compressible " * 99]


@pytest.fixture
def format_1(tmp_path):
    return Store(shutil.copytree(STORES / "format-1", tmp_path / "store"))


def test_format_1_opens_whole(format_1):
    expected = format_1_values()
    assert {path.suffix for path in files_in(format_1, "chunks")} == {"", ".zst", ".planes"}
    assert format_1.check().ok
    assert format_1.gc().removed_chunks == 0
    assert set(format_1.names()) >= set(expected)
    assert_same(format_1.load_many(expected), list(expected.values()))
    assert format_1.load("Run 1/state")["model"]._metadata == {"": {"version": 1}}
    assert format_1.info("plain").meta == {"name": "plain"}
    assert sorted(format_1.get_many(format_1.digests()), key=len) == FORMAT_1_BLOBS


def test_a_writer_keeps_chunks_that_have_no_checksums_beside_new_ones(format_1):
    with format_1.writer("v", source="Run 1/chunks") as writer:
        writer["new"] = weights(400_000)
    chunks = format_1._repository.snapshot("v").manifest.chunks
    assert {len(chunk.checksums) for chunk in chunks} == {0, 64}
    assert_same(format_1.load("v"), format_1_values()["Run 1/chunks"] | {"new": weights(400_000)})


def test_a_chunk_that_has_no_checksums_can_be_the_base_of_a_patch(format_1, small_chunks):
    old, new = format_1_values()["Run 1/chunks"], format_1_values()["Run 1/chunks"]
    new["raw"][7] ^= 1
    format_1.save("v", new, base="Run 1/chunks")
    assert format_1._repository.snapshot("v").node("raw").chunks[0].patches
    format_1.delete("Run 1/chunks"), format_1.gc()
    assert_same(format_1.load("v"), new)
    held = {"raw": old["raw"]}
    format_1.load("v", keys=["raw"], into=held, incremental=True)
    assert_same(held["raw"], new["raw"])


def test_a_value_without_checksums_equals_the_same_value_with_them(format_1, tmp_path):
    other = Store(tmp_path / "other")
    other.save("plain", format_1.load("plain"), meta={"name": "plain"})
    assert format_1.push(other, "plain").unchanged_names == ["plain"]


def test_format_1_takes_new_writes(format_1):
    format_1.copy("Run 1/chunks", "kept")
    format_1.save("Run 1/chunks", 0)
    format_1.gc()
    assert_same(format_1.load("kept"), format_1_values()["Run 1/chunks"])


def format_1_element(number):
    return {"x": np.full((number % 3 + 1, 40), number, np.int16), "label": f"n{number}"}


FORMAT_1_KEYS = ["text", b"bytes", 7, 0.5, None, ("a", 1), {"k": [1, 2]}, np.arange(3, dtype="i4")]


def format_1_checkpoint():
    grid = torch.arange(512, dtype=torch.float32).reshape(16, 32)
    return {"model": {"rows": grid, "columns": -grid}, "step": 3, "seen": {4}, "dtype": torch.half}


@pytest.fixture
def layers(tmp_path):
    """Datasets, caches, and a checkpoint that two ranks saved."""
    store = Store(shutil.copytree(STORES / "format-1-layers", tmp_path / "store"))
    assert store.check().ok
    assert store.gc().removed_chunks == 0
    return store


def test_format_1_datasets(layers):
    assert_same(list(Dataset(layers, "sealed")), [format_1_element(n) for n in range(9)])
    assert Dataset(layers, "sealed").complete and not Dataset(layers, "unfinished").complete
    with pytest.raises(DatasetError, match="earlier release.*resume=True"):
        DatasetWriter(layers, "unfinished")
    with DatasetWriter(layers, "unfinished", resume=True) as writer:
        writer.append(format_1_element(writer.count))
    assert_same(list(Dataset(layers, "unfinished")), [format_1_element(n) for n in range(3)])


def test_format_1_caches_still_hit(layers):
    cache = Cache(layers, "results")
    assert [cache.get(key) for key in FORMAT_1_KEYS] == list(range(len(FORMAT_1_KEYS)))
    assert TuneCache(layers, "some device").get(("matmul", 64), "checksum") == "tiled"


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_format_1_distributed_checkpoint(layers):
    grids = {key: torch.zeros(16, 32) for key in ("rows", "columns")}
    state = {"model": grids, "step": 0, "seen": set(), "dtype": None}
    dcp.load(state, storage_reader=StorageReader(layers, "checkpoint"))
    assert_same(state["model"], format_1_checkpoint()["model"])
    assert (state["step"], state["seen"], state["dtype"]) == (3, {4}, torch.half)


def format_of(store):
    return json.loads(Path(store.location, "casstore.json").read_text())["format"]


def test_only_an_upgrade_changes_the_format_and_it_rewrites_nothing(format_1, capsys):
    format_1.save("new", np.arange(100_000))
    with pytest.raises(ReadOnlyError):
        Store(format_1.location, read_only=True).upgrade()
    assert format_of(format_1) == 1
    kept = [path for tree in ("names", "chunks", "blobs") for path in files_in(format_1, tree)]
    before = [(path.stat().st_ino, path.read_bytes()) for path in kept]
    for upgraded in (True, False):
        assert main(["upgrade", format_1.location, "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == {"upgraded": upgraded}
    assert format_of(format_1) == 2 and not format_1.upgrade()
    assert [(path.stat().st_ino, path.read_bytes()) for path in kept] == before
    assert_same(
        Store(format_1.location).load_many(format_1_values()), list(format_1_values().values())
    )


def format_2_value():
    blocks = np.arange(300_000, dtype=np.uint32) // 70_000  # three, and small once compressed
    return {"blocks": blocks, "raw": np.arange(100, dtype=np.float64), "inline": np.arange(3)}


def format_2_elements():
    return [{"x": format_2_value()["blocks"][:size], "label": size} for size in (3, 300_000, 0)]


@pytest.mark.parametrize("verify", [True, "digest"])
def test_format_2_opens_whole(tmp_path, verify):
    store = Store(shutil.copytree(STORES / "format-2", tmp_path / "store"), verify=verify)
    assert format_of(store) == 2 and store.check().ok and store.gc().removed_chunks == 0
    for mmap in (False, True):
        assert_same(store.load("value", mmap=mmap), format_2_value())
    assert store.load_slice("value", "blocks", np.s_[-2:]).tolist() == [4, 4]
    assert_same(list(Dataset(store, "dataset")), format_2_elements())
    assert_same(Cache(store, "cache").get("key"), format_2_value()["raw"])
    assert store.get_many(store.digests()) == [b"hello"]


def test_the_checksums_of_format_2_still_hold(monkeypatch):
    """The digest would cover up for checksums that are no longer computed as they were."""
    snapshot = Store(STORES / "format-2", read_only=True)._repository.snapshot("value")
    assert snapshot.manifest.chunks
    for chunk in snapshot.manifest.chunks:
        ChunkReader(snapshot.chunks).read(Read.whole(chunk, content := np.empty(chunk.size, "u1")))
        assert engine.checksums([content.data]) == [chunk.checksums]
    checksum = inline_checksum_in(snapshot.manifest.rest)
    assert engine.matches(snapshot.read_inline().data, checksum, bytes(32))
    real = engine.matches
    monkeypatch.setattr(
        engine, "matches", lambda data, checksum, _: real(data, checksum, bytes(32))
    )
    store = Store(STORES / "format-2", read_only=True)
    assert_same(list(Dataset(store, "dataset")), format_2_elements())
