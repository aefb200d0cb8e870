"""Selections, mixtures, and the other ways to choose and order elements."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch

from casstore import CorruptError, LimitError, Store
from casstore.datasets import Dataset, DatasetError, DatasetWriter, mix, save_dataset
from tests.helpers import MIB, assert_same, files_in, flip, weights


def write(store, name, numbers):
    with DatasetWriter(store, name, job=name, meta="same") as writer:
        for number in numbers:
            writer.append(number)
            if number % 7 == 0:
                writer.flush()
    return Dataset(store, name)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    stores = (Store(tmp_path_factory.mktemp(name), durable=False) for name in "ab")
    return write(next(stores), "a", range(60)), write(next(stores), "b", range(100, 110))


def flat(batches):
    return [number for batch in batches for number in batch.tolist()]


def test_indexes_may_be_arrays_or_tensors(pair):
    data = pair[1]
    for make in (list, np.array, torch.tensor, lambda some: list(torch.tensor(some))):
        assert data[make([3, -1, 3])] == list(data.select(make([3, -1, 3]))) == [103, 109, 103]
        assert data[make([2])] == [102]
        for read in (data.__getitem__, data.select):
            pytest.raises(IndexError, read, make([0, 10]))
            pytest.raises(TypeError, read, make([True, False]))
            pytest.raises(TypeError, read, make([0.0]))
    assert data[torch.tensor(2)] == 102
    assert list(data.select(slice(None, None, -3)).select(range(1, 3))) == [106, 103]
    assert list(data.select([]).batches(2, shuffle="packs")) == []
    pytest.raises(TypeError, data.select, 3)
    pytest.raises(IndexError, data.select, range(10**15))


@pytest.mark.parametrize("shuffle", [False, True, "packs"])
@pytest.mark.parametrize("kind", ["select", "concatenation", "weights"])
def test_ranks_share_an_epoch_and_resume_in_it(pair, shuffle, kind):
    a, b = pair
    data = {
        "select": lambda: a.select(np.arange(59, 0, -2).repeat(2)),
        "concatenation": lambda: mix([a.select(range(50)), b]),
        "weights": lambda: mix([a, b], weights=[2, 1]).select(range(60)),
    }[kind]()
    data = pickle.loads(pickle.dumps(data))

    def ranks(size, world, **options):
        options |= {"shuffle": shuffle, "seed": 3, "world_size": world}
        return [list(data.batches(size, rank=rank, **options)) for rank in range(world)]

    seen = [number for batches in ranks(4, 3) for number in flat(batches[:2])]
    rest = [number for batches in ranks(3, 2, start=24) for number in flat(batches)]
    assert sorted(seen + rest) == sorted(data) and len(data) == 60
    order = flat(*ranks(7, 1))
    assert (order == list(data)) == (order == flat(*ranks(7, 1, epoch=1))) == (not shuffle)


def test_a_full_shuffle_is_that_of_a_stored_dataset(pair):
    a = pair[0]
    whole = mix([a.select(range(9)), a.select(range(9, 60))])
    for shuffle in (True, "packs"):
        assert flat(whole.batches(8, shuffle=shuffle)) == flat(a.batches(8, shuffle=shuffle))


def test_weights_are_shares_and_no_element_is_left_out(pair):
    a, b = pair
    assert list(mix([b, a, b])) == [*b, *a, *b]
    assert list(mix([mix([b, a]).select([0, 10]), a.select([5]), b])) == [100, 0, 5, *b]
    mixed = list(mix([a, b], weights=np.array([0.8, 0.2])))
    assert all(sum(n >= 100 for n in mixed[at : at + 5]) == 1 for at in range(0, 75, 5))
    assert Counter(mixed) == Counter([*a, *b, *b[::2]])
    assert list(mix([a, b], weights=[0, 5])) == list(b)
    assert (mix([a, b]).spec, mix([a, b]).meta) == (int, "same")


@pytest.mark.parametrize(
    ("weights", "error"),
    [
        ([1], ValueError),
        ([1, -1], ValueError),
        ([0, 0], ValueError),
        ([1, float("nan")], ValueError),
        (["1", 1], TypeError),
        ([1e-30, 1], LimitError),
    ],
)
def test_bad_weights(pair, weights, error):
    with pytest.raises(error, match="weights"):
        mix(pair, weights=weights)


def test_bad_parts(pair, quick_store):
    with DatasetWriter(quick_store, "d"), pytest.raises(ValueError, match="unfinished"):
        mix([Dataset(quick_store, "d")])
    with pytest.raises(ValueError, match="empty dataset"):
        mix([pair[0], Dataset(quick_store, "d")], weights=[1, 1])
    for parts in (pair[0], [[1]], []):
        pytest.raises((TypeError, ValueError), mix, parts)


@pytest.mark.parametrize("shuffle", [False, "packs"])
def test_a_batch_takes_large_tensors_and_fields_from_each_store(bucket, quick_store, shuffle):
    elements = [{"x": weights(MIB // 4 + 1, n), "n": n} for n in range(2)]
    places = Store(bucket.location), quick_store
    for store, element in zip(places, elements, strict=True):
        save_dataset(store, "d", [element])
    (batch,) = mix(Dataset(store, "d") for store in places).batches(2, shuffle=shuffle)
    assert_same(batch["x"], np.stack([elements[n]["x"] for n in batch["n"]]))
    views = mix(Dataset(places[0], "d", keys=[key]) for key in "xn")
    (batch,) = views.batches(2, shuffle=shuffle, collate=list)
    assert sorted(key for element in batch for key in element) == ["n", "x"]


def test_damage_and_replacement_are_told_apart(quick_store):
    a, b = write(quick_store, "a", [1]), write(quick_store, "b", [2])
    mixed = mix([a, b])
    save_dataset(quick_store, "b", [1])
    quick_store.gc()
    with pytest.raises(DatasetError, match="'b' has been replaced"):
        mixed[1]
    flip(*files_in(quick_store, "chunks"), 1)
    with pytest.raises(CorruptError, match="'a' is damaged"):
        a.select([0])[0]


def test_shards_one_after_another(quick_store):
    options = {"shards": 3, "job": "j"}
    writers = [DatasetWriter(quick_store, "d", shard=shard, **options) for shard in range(3)]
    data, selected = Dataset(quick_store, "d", interleave=False), None
    for shard, numbers, length in ((2, [3, 4], 0), (0, [0, 1, 2], 3), (1, [], 5)):
        with writers[shard] as writer:
            for number in numbers:
                writer.append(number)
        data.refresh()
        assert list(data) == list(range(length))
    selected = data.select(slice(None))
    for shard in range(2):
        with DatasetWriter(quick_store, "d", shard=shard, shards=2, job="k", append=True) as writer:
            writer.append(5 + 2 * shard), writer.append(6 + 2 * shard)
    data.refresh()
    assert list(data) == sorted(flat(data.batches(2, shuffle="packs"))) == list(range(9))
    assert list(selected) == list(range(5))
