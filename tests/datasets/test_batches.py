import itertools
import threading

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from casstore import CorruptError, Store
from casstore._engine import engine
from casstore.datasets import Dataset, DatasetError, DatasetWriter, save_dataset
from tests.datasets.test_reading_and_writing import samples
from tests.helpers import assert_same, files_in, flip, weights


def dataset(store, elements):
    save_dataset(store, "d", elements)
    return Dataset(store, "d")


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    return dataset(Store(tmp_path_factory.mktemp("numbers")), range(50))


def flat(batches):
    return [number for batch in batches for number in batch.tolist()]


def test_a_batch_has_its_elements_structure_with_the_leaves_stacked(any_store):
    elements = [
        {"pair": (weights(400_000, i), i / 2), "ok": i > 0, "text": "ab"[:i], "ids": [0] * i}
        for i in range(3)
    ]
    elements[1] = dict(reversed(elements[1].items()))
    (batch,) = dataset(any_store, elements).batches(3)
    stacked = np.stack([weights(400_000, i) for i in range(3)]), np.array([0, 0.5, 1])
    others = {
        "ok": np.array([False, True, True]),
        "text": ["", "a", "ab"],
        "ids": [[], [0], [0, 0]],
    }
    assert_same(batch, {"pair": stacked, **others})


def test_frameworks(store):
    data = dataset(store, [(torch.full((2,), i).bfloat16(), i) for i in range(2)])
    expected = torch.tensor([[0, 0], [1, 1]]).bfloat16(), torch.tensor([0, 1])
    assert_same(list(data.batches(2)), [expected])
    ((x, y),) = data.batches(2, framework="jax")
    assert isinstance(x, jax.Array) and (y.tolist(), x.dtype) == ([0, 1], "bfloat16")
    assert type(next(iter(data.batches(2, framework="numpy")))[0]) is np.ndarray


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_jax_rounding_a_float64_is_a_warning(store):
    for time in (np.float64(1700000001.5), 1700000001.5, 1e300):
        with pytest.warns(RuntimeWarning, match=r"rounds element\['t'\] from float64 to float32"):
            list(dataset(store, [{"t": time}]).batches(1, framework="jax"))
    (kept,) = dataset(store, [0.5, float("nan")]).batches(2, framework="jax")
    assert kept[0] == 0.5


def test_numbers_that_an_array_would_round_stay_a_list(store):
    for elements in ([2**70, 1], [2**63 + 1, -1], [2**60 + 1, 0.5], [None, 1]):
        assert list(dataset(store, elements).batches(2)) == [elements]


def test_ragged_data_needs_collate(store):
    data = dataset(store, [{"x": np.ones(n)} for n in (1, 2)])
    with pytest.raises(DatasetError, match=r"element\['x'\] varies.*collate="):
        list(data.batches(2))
    assert list(data.batches(2, collate=lambda some: [len(e["x"]) for e in some])) == [[1, 2]]


def test_the_shuffle_is_fixed_by_seed_and_epoch(numbers):
    def order(**options):
        return flat(numbers.batches(7, shuffle=True, **options))

    assert sorted(order()) == flat(numbers.batches(7)) == list(range(50))
    assert len({tuple(order(seed=s, epoch=e)) for s in (0, 1) for e in (0, 1)}) == 4
    assert sorted(order(limit=20)) == list(range(20))
    # A run resumed under a later release must see the same order.
    assert order(seed=1, epoch=2)[:6] == [12, 11, 41, 19, 26, 38]


sizes = st.integers(1, 9)


@given(size=sizes, world=sizes, new_size=sizes, new_world=sizes, steps=st.integers(0, 3))
def test_ranks_share_an_epoch_and_resume_with_another_world_size(
    numbers, size, world, new_size, new_world, steps
):
    def ranks(size, world, **options):
        options |= {"shuffle": True, "world_size": world}
        return [numbers.batches(size, rank=rank, **options) for rank in range(world)]

    steps = min(steps, 49 // (size * world))
    seen = [n for each in ranks(size, world) for n in flat(itertools.islice(each, steps))]
    resumed = ranks(new_size, new_world, start=steps * size * world)
    batches = [list(each) for each in resumed]
    assert {len(each) for each in batches} == {len(resumed[0])}
    assert all(0 < len(batch) <= new_size for each in batches for batch in each)
    rest = [n for each in batches for n in flat(each)]
    assert set(seen + rest) == set(range(50)) and set(seen).isdisjoint(rest)
    assert len(rest) - len(set(rest)) < new_world

    whole = [n for each in ranks(size, world, drop_last=True) for n in flat(each)]
    assert len(whole) == len(set(whole)) == 50 - 50 % (size * world)


def test_a_start_may_overshoot_by_a_step_but_not_by_epochs(numbers):
    assert list(numbers.batches(4, start=64)) == list(numbers.batches(128, start=128)) == []
    with pytest.raises(ValueError, match="start=100 is far past the end of an epoch of 50"):
        numbers.batches(4, start=100)


@pytest.mark.anyio
async def test_async_for_gives_the_same_batches(numbers):
    batches = numbers.batches(8, shuffle=True)
    assert flat([batch async for batch in batches]) == flat(batches)


def test_it_fetches_ahead_but_not_far(numbers):

    fetched, second = [], threading.Event()

    def collate(elements):
        fetched.append(elements)
        if elements == [1]:
            second.set()

    batches = iter(numbers.batches(1, collate=collate))
    next(batches)
    assert second.wait(30)
    batches.close()
    assert len(fetched) <= 3


@pytest.mark.parametrize(
    "options", [{"size": 0}, {"rank": 1}, {"start": -1}, {"size": 1.0}, {"device": "gpu"}]
)
def test_bad_arguments_raise_at_the_call(numbers, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        numbers.batches(**{"size": 1} | options)


def test_ranks_must_agree_on_the_length_of_an_unfinished_dataset(store):
    with DatasetWriter(store, "d"), pytest.raises(ValueError, match="limit="):
        Dataset(store, "d").batches(1, world_size=2)


def test_damage_is_raised_at_its_batch(store):
    data = dataset(store, samples(10))
    flip(files_in(store, "chunks")[0], 1500)
    batches = iter(data.batches(4))
    assert next(batches)["y"].tolist() == [0, 1, 2, 3]
    with pytest.raises(CorruptError, match="element 7"):
        next(batches)


@pytest.fixture
def stacked_rows(monkeypatch):
    """The number of rows that each call of the engine has read. Every job seems to start late."""
    counts, stack = [], engine.stack

    def counting(jobs):
        results = stack(jobs)
        counts.append(sum(text is not None for texts in results for text in texts))
        return results

    monkeypatch.setattr(engine, "stack", counting)
    monkeypatch.setattr("sys.getswitchinterval", lambda: 0)
    return counts


def test_beside_a_busy_thread_one_call_reads_as_many_batches_as_fit(
    quick_store, small_packs, stacked_rows, monkeypatch
):
    elements = [{"y": i, "x": weights(25, i), "z": np.full(3, i, "i2")} for i in range(400)]
    elements[77] = dict(reversed(elements[77].items()))  # another layout, which Python reads
    data = dataset(quick_store, elements)
    assert_same(list(data), elements)
    monkeypatch.setattr("casstore.datasets._batches._MAX_JOB_BYTES", 5000)
    for step, batch in enumerate(data.batches(4)):
        some = elements[4 * step : 4 * step + 4]
        assert_same(batch, {key: np.array([each[key] for each in some]) for key in "yxz"})
    assert step == 99 and sum(stacked_rows) == 399
    assert 24 <= max(stacked_rows) <= 5000 // 106


def test_damage_within_a_job_of_several_batches_is_raised_in_its_turn(store, stacked_rows):
    data = dataset(store, [np.full(997, i, np.uint8) for i in range(200)])
    data[0]
    flip(files_in(store, "chunks")[0], 99_000)
    found = []
    with pytest.raises(CorruptError):
        for batch in data.batches(5):
            found += batch[:, -1].tolist()
    assert found == list(range(95)) and max(stacked_rows) > 5
