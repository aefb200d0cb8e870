"""Saves and loads beside dying ranks, collection and other saves."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from casstore import ConflictError, CorruptError
from casstore._core import Transaction
from casstore._runtime.locks import Lock
from casstore.checkpoints import _shards
from casstore.integrations.torch import StorageReader, StorageWriter
from tests.distributed.ranks import (
    PATIENCE,
    Job,
    blank,
    fails_with,
    load,
    pause,
    random,
    run,
    save,
    sharded,
)
from tests.helpers import assert_same, files_in, flip, open_descriptors


def version(number, rows=400):
    return {key: random(rows, 200, seed=10 * number + i) for i, key in enumerate("ab")}


def pause_after(owner, attribute, times=1):
    original, left = getattr(owner, attribute), iter(range(times))

    def pausing(*arguments, **options):
        result = original(*arguments, **options)
        if next(left, None) is not None:
            pause()
        return result

    setattr(owner, attribute, pausing)


def save_with_pauses(store, points):
    """`points` has, for each rank, the step after which it pauses."""
    writer = StorageWriter(store, "c")
    _shards.BATCH_BYTES = 1
    match points[dist.get_rank()]:
        case "first chunk":  # inside the collection lock
            pause_after(Transaction, "put")
        case "first batch":
            pause_after(_shards.Batches, "finish")
        case "planning":
            write_data = writer.write_data
            writer.write_data = lambda *arguments: (pause(), write_data(*arguments))[1]
        case "gathering":
            finish = writer.finish
            writer.finish = lambda **options: (pause(), finish(**options))[1]
        case str(method):
            pause_after(writer, method)
    dcp.save(sharded(version(1)), storage_writer=writer)


@pytest.mark.parametrize(
    ("victim", "point"),
    [(1, "first chunk"), (1, "write_data"), (0, "first batch"), (0, "gathering")],
)
@pytest.mark.parametrize("exists", [False, True], ids=["new name", "overwrite"])
def test_a_killed_rank_leaves_the_old_value_and_garbage(store, victim, point, exists):
    if exists:
        store.save("c", version(0))
    before = files_in(store, "chunks")
    with Job(2, save_with_pauses, store, {victim: point, 1 - victim: None}) as job:
        job.expect("paused", victim)
        job.kill(victim)
        job.expect("raised", 1 - victim)
        store.gc(timeout=PATIENCE)  # the survivor keeps no lock
    assert store.names() == ["c"] * exists
    store.gc()
    assert (files_in(store, "chunks"), files_in(store, "tmp")) == (before, [])
    if exists:
        assert_same(load(blank(version(0)), store), version(0))


@pytest.mark.parametrize(
    "points",
    [("write_data", "planning"), ("first batch", "write_data"), ("gathering", None)],
    ids=str,
)
def test_gc_in_the_middle_neither_waits_nor_takes_anything(store, points):
    # Rank 0 finds one of its chunks in place, and no name holds it.
    store.save("old", {"shared": version(1)["a"][:200], "garbage": random(200, 200, seed=99)})
    paused = [rank for rank, point in enumerate(points) if point]
    with Job(2, save_with_pauses, store, points) as job:
        job.expect("paused", *paused)
        store.delete("old")
        assert store.names() == []
        assert store.gc(dry_run=True).removed_chunks == 1
        assert store.gc(timeout=0).removed_chunks == 1
        job.resume(*paused)
        job.expect("returned")
        assert_same(store.load("c"), version(1))
        # The ranks are alive, and their pins have ended with the save.
        store.delete("c")
        assert store.gc(timeout=0).removed_chunks == 4
        assert files_in(store, "tmp") == []


def test_a_gc_that_waits_for_one_rank_does_not_block_the_other_for_good(store, monkeypatch):
    store.save("old", random(200, 200, seed=99))
    store.delete("old")
    gate_is_closed, take = threading.Event(), Lock.take

    def noting(lock, *arguments, **options):
        taken = take(lock, *arguments, **options)
        gate_is_closed.set()
        return taken

    monkeypatch.setattr(Lock, "take", noting)
    points = ("first chunk", "planning")
    with Job(2, save_with_pauses, store, points) as job, ThreadPoolExecutor(1) as pool:
        job.expect("paused")
        collection = pool.submit(store.gc, timeout=PATIENCE)
        assert gate_is_closed.wait(PATIENCE)
        job.resume(1, 0)
        assert collection.result().removed_chunks == 1
        job.expect("returned")
    assert_same(store.load("c"), version(1))


def test_a_rank_that_dies_after_reporting_and_is_collected_stops_the_commit(store):
    store.save("c", version(0))
    with Job(2, save_with_pauses, store, ("gathering", None)) as job:
        job.expect("paused", 0)
        job.kill(1)
        assert store.gc().removed_chunks == 2
        job.resume(0)
        job.expect("raised", 0)
    assert_same(store.load("c"), version(0))


def fail_on_one_rank(store):
    state = {**sharded(version(1)), **({"odd": object()} if dist.get_rank() else {})}
    with fails_with(TypeError, "cannot save odd: object is not supported"):
        save(state, store)
    gc.collect()  # DCP's error is in a cycle with its frames


def test_a_failed_save_holds_nothing_though_its_ranks_live(store):
    with Job(2, fail_on_one_rank, store) as job:
        job.expect("returned")
        assert store.gc(timeout=0).removed_chunks == 2
    assert store.names() == []


def save_repeatedly(store):
    for number in range(12):
        save(sharded(version(number % 3)), store)
        found = load(sharded(blank(version(0))), store)
        assert_same({key: each.full_tensor() for key, each in found.items()}, version(number % 3))


def test_saves_beside_a_gc_that_never_rests(store):
    stop = threading.Event()

    def collect():
        removed = 0
        while not stop.is_set():
            removed += store.gc(timeout=PATIENCE).removed_chunks
        return removed + store.gc().removed_chunks

    with ThreadPoolExecutor(1) as pool:
        collecting = pool.submit(collect)
        try:
            run(2, save_repeatedly, store)
        finally:
            stop.set()
        assert collecting.result() > 0
    assert store.check().ok


def fork_while_pinned(store):
    class Forking(StorageWriter):
        def write_data(self, plan, planner):
            written = super().write_data(plan, planner)
            if (child := os.fork()) == 0:
                del written
                gc.collect()
                os._exit(0)
            os.waitpid(child, 0)
            assert store.gc().removed_chunks == 0
            return written

    dcp.save(version(1), storage_writer=Forking(store, "c"))


def test_a_forked_child_does_not_end_the_pins(store):
    run(1, fork_while_pinned, store)
    assert_same(store.load("c"), version(1))


def test_a_save_leaves_no_descriptor_open(store):
    save(version(0), store)
    before = open_descriptors()
    save(version(1), store)
    assert open_descriptors() <= before
    assert files_in(store, "tmp") == []


def load_with_pauses(store, late_rank):
    reader, read_metadata = StorageReader(store, "c"), StorageReader.read_metadata
    if dist.get_rank() == late_rank:
        reader.read_metadata = lambda: (pause(), read_metadata(reader))[1]
    else:
        pause_after(reader, "read_metadata")
    state = sharded(blank(version(0)))
    dcp.load(state, storage_reader=reader)
    whole = {key: each.full_tensor() for key, each in state.items()}
    return [n for n in range(2) if all(map(torch.equal, whole.values(), version(n).values()))]


@pytest.mark.parametrize(("late_rank", "expected"), [(None, 0), (1, 0), (0, 1)])
def test_all_ranks_read_the_version_that_the_coordinator_saw(store, late_rank, expected):
    store.save("c", version(0))
    with Job(2, load_with_pauses, store, late_rank) as job:
        job.expect("paused")
        store.save("c", version(1))
        job.resume()
        assert job.expect("returned") == [[expected]] * 2


@pytest.mark.parametrize("change", ["collected", "other items"])
def test_a_load_fails_on_all_ranks_if_that_version_is_out_of_reach(store, change):
    store.save("c", version(0))
    with Job(2, load_with_pauses, store, 1) as job:
        job.expect("paused")
        if change == "collected":
            store.save("c", version(1))
            store.gc()
        else:
            store.save("c", {**version(1), "step": 1})
        job.resume()
        for error in job.expect("raised"):
            assert "ConflictError: 'c' was replaced" in error


@pytest.mark.parametrize("damage", [lambda path: flip(path, 100), os.unlink], ids=["flip", "gone"])
def test_damage_is_reported_and_saving_again_repairs_it(any_store, damage):
    save(version(0), any_store)
    damage(files_in(any_store, "chunks")[0])
    with fails_with(CorruptError, "'c' is damaged"):
        load(blank(version(0)), any_store)
    save(version(0), any_store)
    assert_same(load(blank(version(0)), any_store), version(0))


def test_overwrite_false_holds_at_the_commit_too(store):
    class Overtaken(StorageWriter):
        def finish(self, metadata, results):
            store.save("c", "first")
            super().finish(metadata, results)

    for writer in (Overtaken, StorageWriter):
        with fails_with(ConflictError, "'c' exists already"):
            dcp.save(version(0), storage_writer=writer(store, "c", overwrite=False))
    assert store.load("c") == "first"
