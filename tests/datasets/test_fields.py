"""`Dataset(keys=...)` reads, and verifies, only some fields of each element."""

import pickle
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from casstore import CorruptError, Store, TensorSpec
from casstore.datasets import Dataset, DatasetError, save_dataset
from tests.helpers import MIB, assert_same, files_in, flip, noise, weights
from tests.strategies import values


def sample(number, size=20_000):
    return {
        "image": weights(size // 4, number),
        "label": number,
        "mask": np.full(size // 10, number, np.uint8),
        "note": {"text": "é" * 300 + str(number), "box": np.full(2, number)},
    }


def only(keys, elements):
    return [{key: element[key] for key in keys} for element in elements]


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@settings(max_examples=25)
@given(st.lists(st.tuples(values, values), min_size=1, max_size=3), st.sampled_from([0, 30_000]))
def test_any_fields_come_back_as_they_were(tmp_path_factory, pairs, padding):
    store = Store(tmp_path_factory.getbasetemp() / "fields", durable=False)
    elements = [{"a": a, "padding": noise(padding), 7: b} for a, b in pairs]
    elements[0] = dict(reversed(elements[0].items()))
    save_dataset(store, "d", elements, spec=object)
    for keys in (["a"], [7, "a"], ["padding", 7]):
        assert_same(list(Dataset(store, "d", keys=keys)), only(keys, elements))


@pytest.mark.parametrize(
    ("compression", "size"), [(None, 3000), (None, 150_000), ("zstd", 150_000)]
)
def test_labels_cost_a_twentieth_at_most(tmp_path, compression, size):
    store, count = Store(tmp_path, compression=compression, durable=False), 55
    save_dataset(store, "d", ({"image": weights(size // 4, n), "label": n} for n in range(count)))
    stored = store.stats().stored_bytes
    list(Dataset(store, "d", keys=["label"]).batches(8))  # imports and thread pools read files too
    before = bytes_read()
    labels = [batch["label"] for batch in Dataset(store, "d", keys=["label"]).batches(8)]
    assert bytes_read() - before < 0.05 * stored
    assert np.concatenate(labels).tolist() == list(range(count))


def test_every_way_of_reading_gives_the_fields(any_store):
    elements = [sample(n) | {"path": PurePosixPath(str(n))} for n in range(6)]
    save_dataset(any_store, "d", elements)
    keys = ["note", "mask", "path"]
    data = pickle.loads(pickle.dumps(Dataset(any_store, "d", keys=keys)))
    for found in (
        data[:],
        list(data.follow()),
        list(data.shards[0]),
        *data.batches(6, collate=list),
    ):
        assert_same(found, only(keys, elements))
    (batch,) = data.select([4, 1]).batches(2)
    assert (list(batch), batch["note"]["box"].tolist()) == (keys, [[4, 4], [1, 1]])
    spec = {"mask": TensorSpec("uint8", (2000,))}
    assert Dataset(any_store, "d", keys=["mask"], spec=spec).spec == spec


def test_the_chunks_of_other_fields_are_not_read(store):
    elements = [{"small": weights(3), "large": weights(MIB // 2), "label": 1}]
    save_dataset(store, "d", elements)
    assert_same(Dataset(store, "d", keys=["large"])[:], only(["large"], elements))
    max(files_in(store, "chunks"), key=lambda path: path.stat().st_size).unlink()
    assert_same(Dataset(store, "d", keys=["label", "small"])[:], only(["label", "small"], elements))


def test_damage_is_raised_or_lies_in_what_is_not_read(quick_store):
    elements, keys = [sample(n, 4000) for n in range(2)], ["label", "mask", "note"]
    save_dataset(quick_store, "d", elements)
    [pack], raised = files_in(quick_store, "chunks"), 0
    sound = pack.read_bytes()
    for offset in (offsets := [*range(0, len(sound) - 900, 101), *range(-900, 0, 7)]):
        flip(pack, offset % len(sound))
        try:
            assert_same(list(Dataset(quick_store, "d", keys=keys)), only(keys, elements))
        except CorruptError:
            raised += 1
        pack.write_bytes(sound)
    assert 100 < raised < len(offsets) - 50


@pytest.mark.parametrize("shuffle", [False, True, "packs"])
def test_a_bucket_sends_only_the_fields(bucket, proxy, another_host, shuffle):
    elements = [sample(n, 100_000) for n in range(12)]
    save_dataset(Store(bucket.location), "d", elements)
    for keys, share in ((["label"], 0.05), (["mask", "label"], 0.2), (["image", "label"], 1.1)):
        another_host()
        data = Dataset(Store(bucket.location), "d", keys=keys)
        proxy.log.clear()
        found = [each for batch in data.batches(5, shuffle=shuffle, collate=list) for each in batch]
        assert_same(sorted(found, key=lambda each: each["label"]), only(keys, elements))
        assert proxy.moved() < share * 12 * 111_000


def test_bad_keys(quick_store):
    save_dataset(quick_store, "d", [{"x": 1}])
    for keys in ("x", [("x", 0)], []):
        with pytest.raises((TypeError, ValueError), match="keys="):
            Dataset(quick_store, "d", keys=keys)
    with pytest.raises(DatasetError, match=r"no key 'y': its keys are \['x'\]"):
        Dataset(quick_store, "d", keys=["y"])
    save_dataset(quick_store, "d", [{"x": 1}, {"y": 1}, (1,)], spec=object)
    data = Dataset(quick_store, "d", keys=["x"])
    assert data[0] == {"x": 1}
    for read, message in ((lambda: data[1], "no key 'x'"), (lambda: data[2], "are dicts")):
        with pytest.raises(DatasetError, match=message):
            read()
