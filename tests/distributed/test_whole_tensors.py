"""A tensor that ranks saved as columns or tiles is one tensor to every reader."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from casstore import CorruptError, Store, TensorSpec
from casstore._core import Branch, Flattened, Repository, save
from casstore._format.tiling import tiles
from casstore._format.tree import shard_record
from casstore._repository import snapshot
from casstore.checkpoints import Checkpoints
from casstore.interop import export_file
from tests.distributed.ranks import blank, load
from tests.helpers import ROOT, assert_same

WHOLE = np.arange(6 * 50 * 70, dtype=np.float32).reshape(6, 50, 70)
EDGES = (0, 6), (0, 20, 50), (0, 1, 40, 70)


def save_tiles(store, name, whole=WHOLE, edges=EDGES):
    """Write the record that 0.2.0 wrote."""
    boxes = list(itertools.product(*map(itertools.pairwise, edges)))
    parts = Flattened.of([whole[tuple(slice(*ends) for ends in box)].copy() for box in boxes])
    offsets = [tuple(start for start, _ in box) for box in boxes]
    record = shard_record(whole.shape, list(zip(offsets, parts.sources, strict=True)))

    def write(transaction):
        transaction.put(parts.sources)
        save(name, Flattened(Branch("dict", {"w": record})), True, None, transaction)

    Repository.of(store).write(None, write)


@pytest.fixture
def tiled(store):
    save_tiles(store, "c")
    return store


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"framework": "torch"}])
def test_it_loads_whole(tiled, options):
    assert tiled.info("c").tensors == {"w": TensorSpec("float32", WHOLE.shape)}
    assert np.array_equal(tiled.load("c", **options)["w"], WHOLE)


@pytest.mark.parametrize("incremental", [False, True])
def test_it_loads_in_place(tiled, incremental):
    tiled.load("c", into={"w": (target := np.zeros_like(WHOLE))}, incremental=incremental)
    assert np.array_equal(target, WHOLE)


@pytest.mark.parametrize("band_bytes", [1 << 20, 4004])
def test_any_slice_is_what_numpy_gives(tiled, monkeypatch, band_bytes):
    monkeypatch.setattr(snapshot, "_GATHER_BYTES", band_bytes)
    rng = random.Random(0)

    def index_of(dim):
        ends = [rng.choice([None, rng.randrange(-dim, dim)]) for _ in range(2)]
        return rng.choice(
            [rng.randrange(-dim, dim), *[slice(*ends, rng.choice([1, 3, -1, -7]))] * 3]
        )

    for _ in range(150):
        index = (*[None] * rng.randrange(2), *map(index_of, WHOLE.shape[: rng.randint(1, 3)]))
        assert np.array_equal(tiled.load_slice("c", "w", index), WHOLE[index]), index


def test_it_is_exported_whole(tiled, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "BUFFER_BYTES", 10_000)
    export_file(tiled, "c", path := tmp_path / "model.safetensors")
    assert np.array_equal(safetensors.numpy.load_file(path)["w"], WHOLE)


def test_it_survives_an_edit_a_collection_and_a_push(tiled, tmp_path):
    with tiled.writer("edited", source="c") as writer:
        writer["step"] = 1
    tiled.delete("c")
    assert tiled.gc().removed_chunks == 0
    tiled.push(other := Store(tmp_path / "other"), "edited")
    assert np.array_equal(other.load("edited")["w"], WHOLE)


def test_diff_compares_elements_and_not_chunks(store):
    square = np.arange(16.0).reshape(4, 4)
    save_tiles(store, "columns", square, [(0, 4), (0, 2, 4)])
    save_tiles(store, "rows", square, [(0, 2, 4), (0, 4)])
    same_chunks = np.vstack([half.reshape(2, 4) for half in np.hsplit(square, 2)])
    save_tiles(store, "other", same_chunks, [(0, 2, 4), (0, 4)])
    assert not store.diff("columns", "rows")
    assert store.diff("columns", "other").changed == ["w"]


def test_a_slice_reads_only_its_shards_and_damage_is_found(tiled):
    digest = Repository.of(tiled).snapshot("c").node("w").chunks[-1].digest
    [file] = Path(tiled.location).rglob(f"*{digest[-20:]}*")
    file.unlink()
    assert np.array_equal(tiled.load_slice("c", "w", np.s_[:, :20]), WHOLE[:, :20])
    with pytest.raises(CorruptError, match="'c' is damaged"):
        tiled.load("c")


def test_what_the_writer_of_0_2_stored_loads_whole():
    store = Store(ROOT / "tests/stores/format-1-shards", read_only=True)
    whole = (torch.arange(130 * 130) // 100).float().view(130, 130)
    expected = {"model": dict.fromkeys(["rows", "columns", "tiles"], whole), "step": 1}
    assert_same(store.load("run/1"), expected)
    assert_same(load({"model": blank(expected["model"]), "step": 0}, store, "run/1"), expected)
    Checkpoints(store, "run").restore(state := {"model": blank(expected["model"]), "step": 0})
    assert_same(state, expected)


def test_an_overlap_does_not_make_up_for_a_gap():
    assert tiles((4, 4), [((0, 0), (4, 2)), ((0, 2), (1, 2)), ((1, 2), (3, 2))])
    assert not tiles((4, 4), [((0, 0), (4, 2)), ((0, 1), (4, 2))])
    assert not tiles((4, 4), [((0, 0), (4, 2)), ((0, 3), (4, 2))])
    assert not tiles((4,), [((0,), (4,))] * 2)
