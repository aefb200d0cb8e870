import json
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from casstore import (
    ConflictError,
    CorruptError,
    MismatchError,
    NotFoundError,
    Store,
    TensorSpec,
    UnsupportedValueError,
)
from casstore.cli import main
from casstore.datasets import Dataset, DatasetError, DatasetWriter, save_dataset
from tests.helpers import MIB, assert_same, files_in, flip, noise, open_descriptors, weights
from tests.strategies import values


def sample(i):
    return {"x": weights(50, i), "y": i, "name": f"item\n{i}"}


def samples(count):
    return [sample(i) for i in range(count)]


@given(st.lists(values, max_size=5))
def test_any_elements_come_back_as_they_were(tmp_path_factory, elements):
    store = Store(tmp_path_factory.getbasetemp() / "any", durable=False, compression="zstd")
    save_dataset(store, "d", elements, spec=object)
    assert_same(list(Dataset(store, "d")), elements)


def test_random_access_over_packs_and_segments(any_store, small_packs):
    info = save_dataset(any_store, "d", iter(samples(100)))
    assert (info.is_dataset, info.meta) == (True, {"elements": 100, "shards": 1, "complete": True})
    assert 10 < len(files_in(any_store, "chunks")) < 60
    data = pickle.loads(pickle.dumps(Dataset(any_store, "d")))
    assert (len(data), data.complete) == (100, True)
    assert_same([data[-1], data[np.int64(7)], *data[10:20:5]], [*map(sample, (99, 7, 10, 15))])
    assert_same(list(data), samples(100))
    assert data[0]["x"].flags.writeable and data[0]["x"].flags.owndata
    for index in (100, -101):
        with pytest.raises(IndexError):
            data[index]


def test_large_elements_use_ordinary_chunks(any_store):
    volume = weights(3 * MIB)
    elements = [OrderedDict(v=volume, t=torch.ones(2).bfloat16(), b=noise(n)) for n in (9, 2 * MIB)]
    any_store.save("value", volume)
    save_dataset(any_store, "d", elements)
    assert any_store.stats().dedup_saved_bytes == 2 * volume.nbytes
    any_store.delete("value")
    assert any_store.gc().removed_chunks == 0
    assert_same(list(Dataset(any_store, "d")), elements)


def test_compression_and_reused_buffers(tmp_path):
    store, buffer = Store(tmp_path, compression="zstd"), np.zeros(3001, "i4")
    with DatasetWriter(store, "d") as writer:
        for i in range(200):
            buffer[:] = i
            writer.append(buffer)
    assert store.stats().stored_bytes < 50_000
    assert_same(list(Dataset(store, "d")), [np.full(3001, i, "i4") for i in range(200)])


def test_a_commit_does_not_grow_with_the_dataset(store, small_packs):
    save_dataset(store, "d", samples(300))
    assert max(path.stat().st_size for path in files_in(store, "datasets")) < 1000


def test_the_spec_is_inferred_and_gives_way_on_sides(store):
    elements = [{"x": np.zeros((n, 3), "f4"), "ids": [1] * n, "pair": (n, "a")} for n in (1, 2)]
    save_dataset(store, "d", elements)
    spec = {"x": TensorSpec("float32", (None, 3)), "ids": list, "pair": (int, str)}
    assert Dataset(store, "d").spec == spec
    assert len(Dataset(store, "d", spec=spec | {"pair": object})) == 2
    with pytest.raises(MismatchError, match=r"element\['x'\] is float32\[None, 3\], but"):
        Dataset(store, "d", spec=spec | {"x": TensorSpec("float32", (1, 3))})
    with pytest.raises(TypeError, match=r"spec\['x'\]"):
        Dataset(store, "d", spec=spec | {"x": "float32"})


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (sample(0) | {"x": np.zeros(50)}, r"\['x'\] is float64"),
        (sample(0) | {"x": weights(50)[None]}, r"\['x'\] is float32\[1, 50\]"),
        (sample(0) | {"y": "one"}, r"\['y'\] is str, but the spec has int"),
        (sample(0) | {"z": 0}, r"\['z'\] is not in the spec"),
        ({"x": weights(50), "y": 0}, r"\['name'\] is in the spec, but is missing"),
    ],
)
def test_a_mismatch_names_the_field_and_loses_nothing(store, given, bad, message):
    spec = {"x": TensorSpec("float32", (50,)), "y": int, "name": str} if given else None
    with DatasetWriter(store, "d", spec=spec) as writer:
        writer.append(sample(0))
        with pytest.raises(DatasetError, match=message):
            writer.append(bad)
        with pytest.raises(UnsupportedValueError, match=r"element\['y'\]"):
            writer.append(sample(1) | {"y": print})
        writer.append(sample(1))
    assert_same(list(Dataset(store, "d")), samples(2))


def test_a_given_spec_holds_for_every_shard(store):
    first = DatasetWriter(store, "d", shards=2, spec=TensorSpec("float32", (2,)))
    with pytest.raises(MismatchError):
        DatasetWriter(store, "d", shard=1, shards=2, spec=TensorSpec("float32", (None,)))
    with first, DatasetWriter(store, "d", shard=1, shards=2) as second:
        pytest.raises(MismatchError, second.append, weights(3))
    assert (len(data := Dataset(store, "d")), data.spec) == (0, TensorSpec("float32", (2,)))


def test_rewriting_a_dataset_from_itself(store, small_packs):
    save_dataset(store, "d", samples(40))
    before = Dataset(store, "d")

    def doubled():
        for element in Dataset(store, "d"):
            assert store.gc().removed_chunks == 0
            assert Dataset(store, "d")[1]["y"] == 1
            yield element | {"y": 2 * element["y"]}

    save_dataset(store, "d", doubled())
    assert [element["y"] for element in Dataset(store, "d")] == list(range(0, 80, 2))
    assert before[39]["y"] == 39
    assert store.gc().removed_chunks > 0
    with pytest.raises(DatasetError, match="replaced or deleted"):
        before[10]


def test_a_failed_rewrite_leaves_the_old_dataset(store):
    save_dataset(store, "d", samples(3))
    with pytest.raises(ZeroDivisionError):
        save_dataset(store, "d", (1 // i for i in (1, 0)))
    store.gc()
    assert_same(list(Dataset(store, "d")), samples(3))
    save_dataset(store, "d", "ab")
    assert list(Dataset(store, "d")) == ["a", "b"]


def test_datasets_and_values_are_not_taken_for_each_other(store):
    store.save("value", 1)
    save_dataset(store, "d", [1])
    with pytest.raises(UnsupportedValueError, match="is a dataset"):
        store.load("d")
    with pytest.raises(DatasetError, match="is a value"):
        Dataset(store, "value")
    with pytest.raises(ConflictError, match="holds a value"):
        save_dataset(store, "value", [1])
    with pytest.raises(NotFoundError, match="no dataset 'nope'"):
        Dataset(store, "nope")


def test_upkeep_and_the_commands(store, small_packs, capsys):
    def cli(verb, *arguments):
        assert main([verb, store.location, *arguments]) == 0
        return capsys.readouterr().out

    nbytes = save_dataset(store, "d", samples(40)).nbytes
    assert cli("ls").splitlines()[1].split()[:3] == ["d", "40", "elements"]
    assert json.loads(cli("info", "d", "--json"))["meta"]["elements"] == 40
    assert "40 elements" in cli("info", "d")
    store.copy("d", "copy")
    files = [path for tree in ("names", "datasets", "chunks") for path in files_in(store, tree)]
    stats = store.stats()
    assert (stats.logical_bytes, stats.dedup_saved_bytes) == (2 * nbytes, nbytes)
    assert stats.stored_bytes == sum(path.stat().st_size for path in files)
    cli("rm", "d")
    assert store.gc().freed_bytes == 0
    assert cli("check").startswith("ok")
    assert_same(list(Dataset(store, "copy")), samples(40))
    cli("rm", "copy")
    store.gc()
    assert files_in(store, "chunks") == files_in(store, "datasets") == []


@pytest.mark.parametrize("tree", ["names", "datasets", "chunks"])
def test_damage_to_any_file_is_found_and_writing_again_repairs(tmp_path, small_packs, tree):
    store = Store(tmp_path, durable=False)
    save_dataset(store, "d", samples(15))
    for path in files_in(store, tree):
        sound = path.read_bytes()
        for offset in [*range(0, len(sound), 13), *[None] * (tree != "names")]:
            path.unlink() if offset is None else flip(path, offset)
            with pytest.raises(CorruptError):
                list(Dataset(store, "d"))
            (damage,) = store.check().damage
            assert (tmp_path / damage.path, damage.names) == (path, ["d"])
            path.write_bytes(sound)
    flip(files_in(store, tree)[0], 50)
    save_dataset(store, "d", samples(15))
    store.gc()
    assert store.check().ok


def test_open_packs_are_bounded_and_close_with_their_dataset(store, small_packs, monkeypatch):
    monkeypatch.setattr("casstore.datasets._packs.descriptor_share", lambda **_: 4)
    save_dataset(store, "d", samples(60))
    descriptors, data = open_descriptors(), Dataset(store, "d")
    assert_same(list(data), samples(60))
    assert open_descriptors() <= descriptors + 4
    del data
    assert open_descriptors() <= descriptors


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_torch_loader_with_workers(store, small_packs, method):
    save_dataset(store, "d", samples(50))
    data = Dataset(store, "d")
    data[0]
    options = {"shuffle": True, "num_workers": 2, "multiprocessing_context": method}
    batches = list(torch.utils.data.DataLoader(data, 8, **options))
    labels, images = (torch.cat([batch[key] for batch in batches]) for key in "yx")
    assert sorted(labels.tolist()) == list(range(50))
    assert_same(images.numpy(), np.stack([sample(i)["x"] for i in labels.tolist()]))
