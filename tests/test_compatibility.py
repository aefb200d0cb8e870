"""Stores written by earlier releases. Never regenerate anything under `tests/stores`."""

import shutil
from collections import Counter, OrderedDict

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from casstore import Store
from casstore.cache import Cache, TuneCache
from casstore.datasets import Dataset, DatasetWriter
from casstore.integrations.torch import StorageReader
from tests.helpers import ROOT, assert_same, files_in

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
    with DatasetWriter(layers, "unfinished") as writer:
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
