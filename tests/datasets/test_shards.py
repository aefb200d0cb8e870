"""Several writers, resuming, and reading while they write."""

import errno
import itertools
import random
import subprocess
import threading
import time

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from casstore import AsyncStore, ConflictError, Store
from casstore._format.datasets import Shard
from casstore.datasets import (
    AsyncDatasetWriter,
    Dataset,
    DatasetError,
    DatasetWriter,
    save_dataset,
    save_dataset_async,
)
from casstore.datasets._view import Interleaving
from tests.helpers import ROOT, files_in, python
from tests.trials import syscalls


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=5))
def test_the_order_takes_turns_up_to_the_first_gap(states):
    expected = []
    for position, (number, (count, sealed)) in itertools.product(range(6), enumerate(states)):
        if position < count:
            expected.append((number, position))
        elif not sealed:
            break
    order = Interleaving([Shard("", 0, count=count, sealed=sealed) for count, sealed in states])
    assert [order.locate(index) for index in range(order.length)] == expected


def test_a_reader_sees_flushed_elements_at_indexes_that_never_move(store):
    a, b = (DatasetWriter(store, "d", shard=i, shards=2) for i in range(2))
    data = Dataset(store, "d")
    assert (len(data), data.spec, data.complete) == (0, None, False)
    for element in ("a0", "a1", "a2"):
        a.append(element)
    a.flush()
    b.append("b0")
    assert len(data) == 0
    data.refresh()
    assert list(data) == ["a0"]
    with pytest.raises(ConflictError, match="until it is complete"):
        store.copy("d", "copy")
    store.gc()
    b.close()
    a.close()
    data.refresh()
    assert (list(data), data.complete) == (["a0", "b0", "a1", "a2"], True)
    assert [list(shard) for shard in data.shards] == [["a0", "a1", "a2"], ["b0"]]


def test_a_shard_has_one_live_writer(store):
    with DatasetWriter(store, "d") as writer:
        writer.append(1)
        for resume in (True, False):
            with pytest.raises(ConflictError, match="live writer"):
                DatasetWriter(Store(store.location), "d", resume=resume)
    with pytest.raises(DatasetError, match="is closed"):
        writer.append(2)
    with DatasetWriter(store, "d") as again, pytest.raises(DatasetError, match="resume=False"):
        again.append(again.count)
    with pytest.raises(DatasetError, match="has 1 shards, not 2"):
        DatasetWriter(store, "d", shards=2)
    assert list(Dataset(store, "d")) == [1]


def test_a_sharded_rewrite_appears_only_once_it_is_complete(store):
    for word in ("old", "new"):
        for shard in range(2):
            with DatasetWriter(store, "d", shard=shard, shards=2, resume=False) as writer:
                writer.append(word)
            if (word, shard) == ("new", 0):
                store.gc()
                assert list(Dataset(store, "d")) == ["old", "old"]
    assert list(Dataset(store, "d")) == ["new", "new"]


def test_writers_and_readers_learn_that_their_dataset_is_gone(store):
    writer = DatasetWriter(store, "d")
    writer.append(1)
    data = Dataset(store, "d")
    store.delete("d")
    for call in (writer.flush, data.refresh):
        with pytest.raises(DatasetError, match="replaced or deleted"):
            call()
    assert store.names() == []


def test_killed_writers_resume_with_nothing_lost_or_doubled(store):
    code = """
        import sys, numpy, casstore, casstore.datasets as datasets
        datasets._generations._CHUNKS_PER_SEGMENT = 4
        shard = int(sys.argv[2])
        with datasets.DatasetWriter(casstore.Store(sys.argv[1]), "d", shard=shard, shards=2) as w:
            print(w.count, flush=True)
            for i in range(w.count, 1500):
                w.append(numpy.full(300_000 if i % 200 == 7 else 3, 2 * i + shard))
                if i % 5 == 4:
                    w.flush()
                    print(i + 1, flush=True)
    """
    chance, flushed = random.Random(0), [0, 0]
    for round_ in range(7):
        commands = (python(code, store.location, shard) for shard in range(2))
        writers = [subprocess.Popen(each, stdout=subprocess.PIPE, cwd=ROOT) for each in commands]
        for shard, writer in enumerate(writers):
            with writer:
                resumed = int(writer.stdout.readline())
                assert resumed >= flushed[shard]
                store.gc()
                if round_ < 6:
                    time.sleep(chance.uniform(0, 0.04))
                    writer.kill()
                flushed[shard] = max([resumed, *map(int, writer.stdout)])
    assert [element[-1] for element in Dataset(store, "d")] == list(range(3000))
    assert store.check().ok


def test_a_write_that_fails_at_any_call_can_be_resumed(tmp_path, small_packs):
    elements = [bytes([i]) * 250 for i in range(10)]

    def write(store):
        with DatasetWriter(store, "d") as writer:
            for element in elements[writer.count :]:
                writer.append(element)

    for number in itertools.count(1):
        store, calls = Store(tmp_path / str(number)), itertools.count(1)

        def hook(name, real, arguments, calls=calls, number=number):
            if name in syscalls.CHANGING and next(calls) == number:
                raise OSError(errno.ENOSPC, "full")
            return None if name == "fsync" else real(*arguments)

        with syscalls.intercepted(hook):
            try:
                write(store)
            except OSError:
                store.gc()
                write(store)
        assert (list(Dataset(store, "d")), files_in(store, "tmp")) == (elements, [])
        if next(calls) < number:
            break


def test_a_failure_reaches_readers_until_a_writer_resumes(store):
    with pytest.raises(ValueError, match="bad row"), DatasetWriter(store, "d") as writer:
        data = Dataset(store, "d")
        writer.append("kept")
        raise ValueError("bad row")
    following = data.follow()
    assert next(following) == "kept"
    for call in (lambda: next(following), data.refresh, lambda: Dataset(store, "d")):
        with pytest.raises(DatasetError, match="shard 0 of 'd' failed: ValueError: bad row"):
            call()
    with DatasetWriter(store, "d") as writer:
        writer.append(f"after {writer.count}")
    assert list(following) == ["after 1"]


def write_slowly(store, shard):
    time.sleep(0.05)
    with DatasetWriter(store, "d", shard=shard, shards=2) as writer:
        for i in range(shard, 20, 2):
            writer.append(i)
            writer.flush()
            time.sleep(0.01)


@pytest.fixture
def slow_writers(store):
    threads = [threading.Thread(target=write_slowly, args=(store, shard)) for shard in range(2)]
    for thread in threads:
        thread.start()
    yield
    for thread in threads:
        thread.join()


def test_wait_and_follow(store, slow_writers):
    data = Dataset(store, "d", wait=True, timeout=30)
    assert [batch.tolist() for batch in data.batches(2, limit=3)] == [[0, 1], [2]]
    assert list(data.follow(start=1)) == list(range(1, 20))


@pytest.mark.anyio
async def test_wait_and_follow_awaited(store, slow_writers):
    data = await Dataset.open_async(AsyncStore(store.location), "d", wait=True, timeout=30)
    assert [batch.tolist() async for batch in data.batches(2, limit=3)] == [[0, 1], [2]]
    assert [element async for element in data.follow()] == list(range(20))


def test_timeouts(store):
    with pytest.raises(TimeoutError, match="waiting for the dataset 'd'"):
        Dataset(store, "d", wait=True, timeout=0.02)
    with DatasetWriter(store, "d"), pytest.raises(DatasetError, match="timed out"):
        list(Dataset(store, "d", timeout=0.02).follow())


@pytest.mark.anyio
async def test_awaited_writing(store, small_packs):
    async def numbers():
        for number in range(200):
            yield number

    awaited = AsyncStore(store.location)
    for source in (numbers(), range(200)):
        assert (await save_dataset_async(awaited, "d", source)).meta["elements"] == 200
        assert list(Dataset(store, "d")) == list(range(200))
    async with AsyncDatasetWriter(awaited, "e") as writer, anyio.create_task_group() as group:
        for number in range(200):
            group.start_soon(writer.append, number)
    assert sorted(Dataset(store, "e")) == list(range(writer.count)) == list(range(200))


@pytest.mark.anyio
async def test_a_cancelled_writer_keeps_the_old_dataset_and_frees_its_shard(store):
    save_dataset(store, "d", ["old"])
    with anyio.move_on_after(0.1):
        await save_dataset_async(store, "d", itertools.count())
    assert list(Dataset(store, "d")) == ["old"]
    with DatasetWriter(store, "d", resume=True) as writer:
        count = writer.count
    assert list(Dataset(store, "d")) == list(range(count))
