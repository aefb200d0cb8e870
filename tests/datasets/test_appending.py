"""Datasets that grow, and their metadata."""

import errno
import itertools
import pickle
import random

import numpy as np
import pytest

from casstore import CorruptError, Store, TensorSpec, UnsupportedValueError
from casstore._repository.generations import Generations
from casstore.datasets import (
    AsyncDatasetWriter,
    Dataset,
    DatasetError,
    DatasetWriter,
    _roots,
    save_dataset,
    save_dataset_async,
)
from tests.helpers import files_in, weights
from tests.trials import syscalls


@pytest.fixture
def store(quick_store):
    return quick_store


def append(store, elements, name="d", **options):
    with DatasetWriter(store, name, append=True, **options) as writer:
        for element in elements:
            writer.append(element)
    return writer.count


def abandon(store, elements, **options):
    """Leave what a killed writer leaves."""
    writer = DatasetWriter(store, "d", **options)
    for element in elements:
        writer.append(element)
    writer.flush()
    writer._ownership.release()


def test_an_append_writes_only_the_new_elements(store):
    def stored():
        return {
            path: path.read_bytes()
            for tree in ("chunks", "datasets")
            for path in files_in(store, tree)
        }

    save_dataset(store, "d", [weights(1000, seed) for seed in range(100)])
    before = stored()
    assert append(store, [weights(1000, 100)]) == 101
    after = stored()
    assert before.items() < after.items()
    assert sum(len(after[path]) for path in after.keys() - before.keys()) < 6000
    store.gc()
    assert np.array_equal(Dataset(store, "d")[:], [weights(1000, seed) for seed in range(101)])
    assert store.info("d").meta == {"elements": 101, "shards": 1, "complete": True}


@pytest.mark.parametrize("seed", range(4))
def test_indexes_never_move_whatever_the_shards(store, small_packs, seed):
    chance, expected, numbers, follower = random.Random(seed), [], itertools.count(), None
    for _ in range(5):
        shards = chance.randint(1, 3)
        rows = [[next(numbers) for _ in range(chance.randint(0, 4))] for _ in range(shards)]
        for shard in chance.sample(range(shards), shards):
            if follower is not None:
                assert list(Dataset(store, "d")) == expected
            append(store, rows[shard], shard=shard, shards=shards)
            store.gc()
        old = list(expected)
        expected += [n for turn in itertools.zip_longest(*rows) for n in turn if n is not None]
        if follower is not None:
            assert list(follower) == old
        (follower := follower if follower is not None else Dataset(store, "d")).refresh()
        assert list(follower) == list(pickle.loads(pickle.dumps(follower))) == expected
    assert sorted(n for shard in follower.shards for n in shard) == sorted(expected)
    shuffled = np.concatenate(list(follower.batches(4, shuffle=True))).tolist()
    assert sorted(shuffled) == sorted(expected) != shuffled
    assert store.check().ok


@pytest.mark.parametrize("layouts", [(1, 1, 1), (2, 2, 2), (3, 1, 2)])
def test_count_says_where_to_go_on_in_a_source_that_has_grown(store, layouts):
    for length, shards in zip((7, 12, 12), layouts, strict=True):
        for shard in range(shards):
            with DatasetWriter(store, "d", shard=shard, shards=shards, append=True) as writer:
                for row in range(shard, length, shards)[writer.count :]:
                    writer.append(row)
        assert sorted(Dataset(store, "d")) == list(range(length))


def test_an_unfinished_append_is_unseen_and_is_resumed_or_dropped(store):
    save_dataset(store, "d", [0, 1])
    abandon(store, [2], append=True)
    with pytest.raises(KeyError), DatasetWriter(store, "d", append=True, resume=True) as writer:
        writer.append(writer.count)
        raise KeyError
    store.gc()
    store.copy("d", "copy")
    for name in ("d", "copy"):
        assert (list(data := Dataset(store, name)), data.complete) == ([0, 1], True)
    with pytest.raises(DatasetError, match="unfinished append.*1 shards, not 2"):
        append(store, [], shards=2, resume=True)
    with pytest.raises(DatasetError, match="unfinished append.*other code.*job=.*resume=True"):
        append(store, [4])
    append(store, [4], resume=True)
    abandon(store, [-1], append=True)
    append(store, [5], resume=False)
    assert list(Dataset(store, "d")) == [0, 1, 2, 3, 4, 5]


def test_an_append_that_fails_at_any_call_leaves_the_old_or_the_new_dataset(tmp_path):
    def write(store):
        with DatasetWriter(store, "d", append=True) as writer:
            for element in range(writer.count, 4):
                writer.append(element)

    for number in itertools.count(1):
        store, calls = Store(tmp_path / str(number), durable=False), itertools.count(1)
        save_dataset(store, "d", [0, 1])

        def hook(name, real, arguments, calls=calls, number=number):
            if name in syscalls.CHANGING and next(calls) >= number:  # nothing more lands: a kill
                raise OSError(errno.EIO, "killed")
            return real(*arguments)

        try:
            with syscalls.intercepted(hook):
                write(store)
        except OSError:
            store.gc()
            assert list(Dataset(store, "d")) in ([0, 1], [0, 1, 2, 3])
            write(store)
        assert list(Dataset(store, "d")) == [0, 1, 2, 3]
        if next(calls) <= number:
            break
    assert number > 10


@pytest.mark.parametrize("resume", [True, False])
def test_an_append_follows_one_that_died_just_after_its_seal(store, monkeypatch, resume):
    save_dataset(store, "d", [0])
    with monkeypatch.context() as patch:
        patch.setattr(_roots.Root, "complete_if_sealed", lambda *_: None)
        append(store, [1])
    assert list(Dataset(store, "d")) == [0, 1]
    append(store, [2], resume=resume)
    assert list(Dataset(store, "d")) == [0, 1, 2]


def test_an_append_never_finishes_another_kind_of_write(store):
    abandon(store, ["partial"])
    for resume in (True, False):
        with pytest.raises(DatasetError, match="is unfinished: resume it"):
            append(store, ["x"], resume=resume)
    save_dataset(store, "d", ["a"])
    abandon(store, ["rewritten"], resume=False)
    with pytest.raises(DatasetError, match="a rewrite.*is unfinished"):
        append(store, ["x"])
    append(store, ["b"], resume=False)
    assert list(Dataset(store, "d")) == ["a", "b"]


def test_a_rewrite_replaces_all_appends_once_it_is_complete(store):
    append(store, ["a"])
    append(store, ["b"])
    append(store, ["c"], shard=1, shards=2)
    old = Dataset(store, "d")
    for shard in range(2):
        store.gc()
        assert list(Dataset(store, "d")) == ["a", "b"]
        with DatasetWriter(store, "d", shard=shard, shards=2, resume=False) as writer:
            writer.append("new")
    append(store, ["last"])
    old.refresh()
    assert list(old) == ["a", "b"]
    store.gc()
    assert (list(Dataset(store, "d")), store.check().ok) == (["new", "new", "last"], True)
    assert len(files_in(store, "chunks")) == 2


def test_copies_and_pushes_carry_the_appends_and_grow_apart(store, tmp_path):
    save_dataset(store, "d", [0], meta="first")
    append(store, [1])
    store.copy("d", "copy")
    append(store, [2])
    append(store, [-2], "copy")
    other = Store(tmp_path / "other")
    assert store.push(other).copied_names == store.push(other).unchanged_names == ["copy", "d"]
    append(store, [], meta="second")
    assert store.push(other).conflicting_names == ["d"]
    store.delete("d")
    store.gc()
    assert list(Dataset(store, "copy")) == list(Dataset(other, "copy")) == [0, 1, -2]
    assert (list(pushed := Dataset(other, "d")), pushed.meta) == ([0, 1, 2], "first")


def test_a_lost_head_of_an_earlier_part_is_damage(store):
    save_dataset(store, "d", [0])
    [head] = files_in(store, "datasets")
    append(store, [1])
    head.unlink()
    for call in (lambda: Dataset(store, "d"), store.gc):
        with pytest.raises(CorruptError, match="missing"):
            call()


def test_appended_elements_are_held_to_the_spec(store):
    save_dataset(store, "given", [np.ones(2)], spec=TensorSpec("float64", (2,)))
    save_dataset(store, "inferred", [np.ones(2)])
    for name, misfit in (("given", np.ones(3)), ("inferred", "text")):
        append(store, [], name)
        with pytest.raises(DatasetError, match="but the spec has"):
            append(store, [misfit], name)
    append(store, [np.ones(3)], "inferred")
    append(store, [np.ones(3)], "inferred")
    assert Dataset(store, "inferred").spec == TensorSpec("float64", (None,))


def test_meta(store):
    meta = {"classes": ("cat", "dog"), 1: float("inf")}
    assert save_dataset(store, "d", [0], meta=meta).meta["meta"] == meta
    append(store, [1])
    (data := Dataset(store, "d")).meta.clear()
    assert data.meta == data.shards[0].meta == meta
    append(store, [2], shard=0, shards=2, meta={"a": 1, "b": 2})
    with pytest.raises(DatasetError, match="another meta="):
        append(store, [3], shard=1, shards=2, meta="other")
    assert Dataset(store, "d").meta == meta
    append(store, [3], shard=1, shards=2, meta={"b": 2, "a": 1})
    data.refresh()
    assert data.meta == {"a": 1, "b": 2}
    with pytest.raises(UnsupportedValueError, match="metadata cannot hold arrays"):
        save_dataset(store, "d", [], meta=np.ones(2))
    assert len(Dataset(store, "d")) == 4
    save_dataset(store, "d", [])
    assert Dataset(store, "d").meta is None


@pytest.mark.anyio
async def test_awaited(store):
    await save_dataset_async(store, "d", [0], meta="first")
    assert Dataset(store, "d").meta == "first"
    async with AsyncDatasetWriter(store, "d", append=True, meta="second") as writer:
        await writer.append(writer.count)
    assert (list(data := Dataset(store, "d")), data.meta) == ([0, 1], "second")


@pytest.mark.parametrize("order", ["up", "down", "shuffled", "again but for one"])
def test_closing_reads_a_few_heads_for_each_shard(store, monkeypatch, order):
    count, reads, head = 60, itertools.count(), Generations.head
    shards = list(range(count))
    numbers = {
        "up": shards,
        "down": shards[::-1],
        "shuffled": random.Random(0).sample(shards, count),
        "again but for one": shards[1:] + shards[::-1],
    }[order]
    monkeypatch.setattr(Generations, "head", lambda *args: (next(reads), head(*args))[1])
    for shard in numbers:
        DatasetWriter(store, "d", shard=shard, shards=count).close()
    assert next(reads) <= 6 * len(numbers)
    [generation] = Generations.listing_of(store._repository.find("d")).generations
    assert generation.complete


def test_a_list_of_indexes(store):
    save_dataset(store, "d", "abcd")
    data = Dataset(store, "d")
    for indexes in ([3, 0, -1], np.array([3, 0, 3]), [np.int8(3), 0, 3]):
        assert data[indexes] == ["d", "a", "d"]
    assert (data[[]], data[range(2)], data[np.array(1)]) == ([], ["a", "b"], "b")
    with pytest.raises(IndexError, match="index 4"):
        data[[0, 4]]
    for bad in ([True, False], np.ones(4, bool), [0.0], [[0]]):
        with pytest.raises(TypeError, match="holds ints"):
            data[bad]
