"""The order of `shuffle="packs"`, and which packs it gives to which rank."""

import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from blake3 import blake3
from hypothesis import given, settings
from hypothesis import strategies as st

from casstore import Store
from casstore.datasets import Dataset, DatasetWriter
from casstore.datasets._orders import EpochPlan
from tests.datasets.test_batches import flat


def write(store, numbers, per_pack, shards=1, **options):
    """Each element is its own index, and the packs do not depend on how records are encoded."""
    for shard in range(shards):
        with DatasetWriter(store, "d", shard=shard, shards=shards, **options) as writer:
            for count, number in enumerate(numbers[shard::shards], 1):
                writer.append(number)
                if count % per_pack == 0:
                    writer.flush()
    return Dataset(store, "d")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Uneven shards, and an append with other shards."""
    store = Store(tmp_path_factory.mktemp("mixed"), durable=False)
    write(store, range(101), 7, shards=3)
    return write(store, range(101, 150), 5, shards=2, append=True)


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return write(Store(tmp_path_factory.mktemp("long"), durable=False), range(7500), 50)


def order_of(data, size=8, shuffle="packs", start=0, rank=0, world=1, limit=None, drop=False):
    plan = EpochPlan(size, shuffle, 0, 0, start, limit, rank, world, drop)
    return plan.order(data._view, min(len(data), limit or len(data)))


def shares(order):
    return [order.indexes(step) for step in range(order.steps)]


def test_the_order_never_changes(mixed, long):
    """A run that is resumed under a later release must see the same."""

    def digest(data, **options):
        numbers = flat(data.batches(10, shuffle="packs", seed=1, epoch=2, **options))
        return blake3(np.array(numbers, "<i8").tobytes()).hexdigest(8)

    assert flat(mixed.batches(10, shuffle="packs", seed=1, epoch=2))[:8] == [
        101,
        72,
        29,
        21,
        71,
        96,
        42,
        92,
    ]
    assert digest(mixed) == "e2bb72c1179791ff"
    assert digest(long) == "a29f27238c37ec57"
    assert digest(long, rank=1, world_size=4) == "2f0d5393b534418f"
    assert digest(long, rank=2, world_size=3, start=17, limit=7000) == "285a0325b15f5d05"


def test_seed_and_epoch_fix_the_order_and_the_size_does_not(mixed):
    def order(size=7, **options):
        return flat(mixed.batches(size, shuffle="packs", **options))

    assert order() == order(size=40) and sorted(order()) == list(range(150))
    assert len({tuple(order(seed=s, epoch=e)) for s in (0, 1) for e in (0, 1)}) == 4
    assert order(start=33) == order()[33:] and order(start=150) == order(limit=0) == []


def test_a_limit_gives_one_order_however_much_has_been_written(quick_store):
    with (
        DatasetWriter(quick_store, "d", shard=0, shards=2) as even,
        DatasetWriter(quick_store, "d", shard=1, shards=2) as odd,
    ):
        orders = []
        for first in range(0, 90, 6):
            for number in range(first, first + 6):
                (odd if number % 2 else even).append(number)
            even.flush(), odd.flush()
            if first >= 42:
                orders.append(flat(Dataset(quick_store, "d").batches(9, shuffle="packs", limit=45)))
    assert sorted(orders[0]) == list(range(45)) and all(each == orders[0] for each in orders)


sizes, worlds = st.integers(1, 9), st.sampled_from([1, 2, 3, 4, 5, 8, 33, 64])


@settings(max_examples=60)
@given(size=sizes, world=worlds, new_size=sizes, new_world=worlds, steps=st.integers(0, 3))
def test_ranks_share_an_epoch_and_resume_with_another_world_size(
    mixed, size, world, new_size, new_world, steps
):
    def ranks(size, world, **options):
        return [shares(order_of(mixed, size, rank=n, world=world, **options)) for n in range(world)]

    seen = [n for each in ranks(size, world) for share in each[:steps] for n in share]
    resumed = ranks(new_size, new_world, start=steps * size * world)
    assert len({len(each) for each in resumed}) == 1
    assert all(len(share) == new_size for each in resumed for share in each[:-1])
    assert all(0 < len(share) <= new_size for each in resumed for share in each[-1:])
    rest = [n for each in resumed for share in each for n in share]
    assert set(seen + rest) == set(range(150)) and set(seen).isdisjoint(rest)
    assert len(rest) - len(set(rest)) < new_world


@settings(max_examples=60)
@given(
    shuffle=st.sampled_from([False, "packs"]),
    size=sizes,
    world=st.integers(1, 6),
    start=st.integers(0, 160),
    limit=st.integers(1, 160),
    drop=st.booleans(),
)
def test_the_packs_that_are_fetched_ahead_are_those_that_are_read(
    mixed, shuffle, size, world, start, limit, drop
):
    order = order_of(mixed, size, shuffle, start, 0, world, limit, drop)
    steps = {}
    for step, share in enumerate(shares(order)):
        for index in share:
            steps.setdefault(mixed._view.locate(index)[0].chunk.digest, []).append(step)
    visits = {each.pack.chunk.digest: each[:3] for each in order.visits()}
    assert visits == {digest: (at[0], at[-1], len(at)) for digest, at in steps.items()}


@pytest.mark.parametrize("start", [0, 1001])
@pytest.mark.parametrize(("world", "shared"), [(2, 1), (8, 7), (32, 31), (3, 15), (6, 33)])
def test_few_packs_are_read_by_more_than_one_rank(long, world, shared, start):
    readers = Counter()
    for rank in range(world):
        own = shares(order_of(long, 32, start=start, rank=rank, world=world))
        readers.update({index // 50 for share in own for index in share})
    assert readers.total() - len(readers) <= shared


def test_a_batch_mixes_many_packs_and_each_is_soon_done_with(long):
    order = order_of(long, 32)
    mixes = [len({index // 50 for index in share}) for share in shares(order)[:-1]]
    assert min(mixes) >= 16 and np.mean(mixes) > 28
    assert max(visit.last - visit.first for visit in order.visits()) <= 50
    row = list(itertools.chain(*shares(order)))
    assert abs(np.corrcoef(np.array(row[:-32]) % 50, np.array(row[32:]) % 50)[0, 1]) < 0.1


@pytest.mark.parametrize("shuffle", [False, True, "packs"])
def test_batches_can_be_indexed_in_any_order_and_pickled(mixed, shuffle):
    batches = mixed.batches(16, shuffle=shuffle, start=3)
    expected, steps = [batch.tolist() for batch in batches], [0, 4, 4, 2, -1, 9]
    assert [batches[step].tolist() for step in steps] == [expected[step] for step in steps]
    assert pickle.loads(pickle.dumps(batches))[5].tolist() == expected[5]
    with pytest.raises(IndexError, match="step 10 is out of range for 10 batches"):
        batches[10]
    assert flat(torch.utils.data.DataLoader(batches, batch_size=None)) == flat(batches)


def test_a_misspelt_shuffle_is_refused(mixed):
    with pytest.raises(ValueError, match="True, False or 'packs', not 'pack'"):
        mixed.batches(1, shuffle="pack")
