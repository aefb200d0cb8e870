"""The space that a run takes: its collections, `archive_keys`, and the limits on its patches."""

import subprocess
import threading
from unittest.mock import patch

import numpy as np
import pytest

from casstore import CorruptError, NotFoundError, Store
from casstore._core import Transaction
from casstore._repository.gc import scoped
from casstore._repository.gc.garbage import Garbage
from casstore._runtime.mounts import Mount
from casstore.checkpoints import Checkpoints
from tests.checkpoints import nfs
from tests.checkpoints.test_mirror import slow_line
from tests.checkpoints.test_run import chunk_of, state, train
from tests.helpers import assert_same, drifted, files_in, flip, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning:(casstore|tests).*")


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store", durable=False)


@pytest.fixture(params=["under the lock", "in two steps"])
def protocol(request, monkeypatch):
    if request.param == "in two steps":
        monkeypatch.setattr(scoped, "_SMALL_STORE", 0)


def chunks_in(store):
    return len(files_in(store, "chunks"))


def test_it_frees_only_its_own_chunks_that_no_name_shares(store, tmp_path, protocol):
    (backup := Store(tmp_path / "backup")).save("old", state(100))
    subprocess.run(["cp", "-a", f"{backup.location}/chunks", store.location], check=True)
    store.save("twin", state(1))
    train(Checkpoints(store, "run", keep_last=1), [1, 2, 3])
    subprocess.run(["cp", "-a", f"{backup.location}/names", store.location], check=True)
    assert_same(store.load_many(["old", "twin"]), [state(100), state(1)])
    assert (chunks_in(store), files_in(store, "garbage")) == (3, [])


def test_the_next_run_frees_what_a_killed_one_had_deleted(store):
    with patch("casstore.checkpoints._space.Space.release"):
        train(Checkpoints(store, "run", keep_last=1), [1])
        with patch("casstore.checkpoints._space._Collector._read_lists"):
            train(Checkpoints(store, "run", keep_last=1), [2])
    assert chunks_in(store) == 2
    assert (Checkpoints(store, "run", keep_last=1).prune(), chunks_in(store)) == ([], 1)


def test_the_names_that_it_reads_for_each_step_do_not_grow_with_the_store(store, monkeypatch):
    monkeypatch.setattr("casstore.checkpoints._space._NAMES_PER_DELETION", 20)
    monkeypatch.setattr("casstore.checkpoints._space._OVERDRAFT_NAMES", 0)
    store.save_many({f"other/{number}": number for number in range(200)})
    run = Checkpoints(store, "run", keep_last=1)
    with patch.object(Garbage, "find", autospec=True, side_effect=Garbage.find) as find:
        for step in range(25):
            train(run, [step])
    assert find.call_count == 2 and chunks_in(store) <= 11


def test_a_long_write_defers_the_collection_and_other_writers_pass(store, protocol):
    begun, go, real = threading.Event(), threading.Event(), Transaction.prepare

    def prepare(self, name, *arguments, **options):
        assert name != "slow" or begun.set() or go.wait(60)
        return real(self, name, *arguments, **options)

    run = train(Checkpoints(store, "run", keep_last=1), [1])
    with patch.object(Transaction, "prepare", prepare), Store(store.location) as other:
        other.save_in_background("slow", state(1))  # it relies on the chunk of step 1
        assert begun.wait(60)
        train(run, [2, 3])
        store.save("quick", state(9))
        assert chunks_in(store) == 4
        go.set()
    run.close()
    assert chunks_in(store) == 3 and store.check().ok


def test_in_a_large_store_no_name_is_read_while_writers_wait(store, monkeypatch):
    monkeypatch.setattr(scoped, "_SMALL_STORE", 0)
    real = Garbage.mark

    def mark(self, pinned):
        with store._repository.lock("collection") as lock:
            is_free.append(lock.try_take(shared=True))
        return real(self, pinned)

    is_free = []
    with patch.object(Garbage, "mark", mark):
        train(Checkpoints(store, "run", keep_last=1), [1, 2])
    assert (is_free, chunks_in(store)) == ([True, True], 1)


def test_a_name_that_appears_after_the_first_mark_gets_its_chunk_back(store, protocol):
    real = Garbage.find

    def find(self):
        real(self)
        store.save("late", state(1))

    with patch.object(Garbage, "find", find):
        train(Checkpoints(store, "run", keep_last=1), [1, 2])
    assert chunks_in(store) == 2 and chunk_of(store, "late") and store.check().ok


# NFS


def wait(server, run, seconds):
    for _ in range(0, seconds, 10):
        server.now += 10
        run.close()


def test_on_nfs_the_space_is_freed_once_the_caches_have_expired(store):
    with nfs.served(store.location) as server:
        run = train(Checkpoints(server.client(), "run", keep_last=1), [1, 2, 3])
        wait(server, run, 170)
        assert chunks_in(store) == 3
        wait(server, run, 10)
        assert chunks_in(store) == 1 and store.check().ok


def reuse_on_another_host(store, saved_at, how):
    """Another host references the chunk of step 1, by a lookup cached before the pruning."""
    with nfs.served(store.location) as server:
        run, other = train(Checkpoints(server.client(), "run", keep_last=1), [1]), server.client()
        other.load("run/1")
        if how == "a writer":
            (writer := other.writer("other").__enter__()).set((), state(1))
        if saved_at >= 0:
            train(run, [2])
            wait(server, run, saved_at)
        run._store.names()  # the collector caches the listing without the new name
        if how == "a writer":
            writer.__exit__(None, None, None)
        else:
            other.save("other", state(1))
        if saved_at < 0:
            train(run, [2])
        for _ in range(30):
            wait(server, run, 10)
            assert_same(other.load("other"), state(1))
    assert_same(store.load("other"), state(1))


@pytest.mark.parametrize("how", ["a save", "a writer"])
@pytest.mark.parametrize("saved_at", [-1, 0, 50, 80, 170])
def test_on_nfs_another_host_may_reuse_a_chunk_at_any_time(store, saved_at, how):
    reuse_on_another_host(store, saved_at, how)
    assert chunks_in(store) == 2 and chunk_of(store, "other")


@pytest.mark.parametrize(("margin", "saved_at"), [(0.001, -1), (0.3, 30)])
def test_on_nfs_a_shorter_wait_would_lose_that_chunk(store, monkeypatch, margin, saved_at):
    monkeypatch.setattr(scoped, "_CACHE_MARGIN", margin)
    with pytest.raises(CorruptError):
        reuse_on_another_host(store, saved_at, "a save")


@pytest.mark.parametrize("option", ["nolock", "local_lock=all", "softreval"])
def test_a_mount_on_which_waiting_is_not_enough_is_a_warning(store, option):
    store._repository.local._mount = Mount("nfs4", frozenset({option}))
    with pytest.warns(UserWarning, match="is not freed"):
        train(Checkpoints(store, "run", keep_last=1), [1, 2])
    assert chunks_in(store) == 2


# Archived steps


def full(step):
    moments = {"m": weights(20_000, 100 + step), "count": step}
    return {"model": {"w": weights(20_000, step), "b": weights(4, step)}, "optimizer": moments}


def archiving(store, steps, **options):
    with Checkpoints(store, "run", **{"archive_keys": ["model"]} | options) as run:
        for step in steps:
            run.save(step, full(step), {"loss": abs(step - 1)})
    return run


def test_old_steps_keep_only_their_archive_keys_on_both_sides(store, tmp_path):
    options = {"keep_last": 2, "keep_every": 3, "keep_best": 1, "metric": "loss"}
    archiving(store, [1, 2, 3], mirror=(mirror := Store(tmp_path / "mirror")), **options)
    steps = Checkpoints(store, "run").follow(timeout=0)
    assert [next(steps) for _ in range(3)] == [1, 2, 3]
    run = archiving(store, [4, 5, 6], mirror=mirror, **options)
    assert (list(steps), run.best) == ([5, 6], 1)
    for side in (store, mirror):
        expected = [{"model": full(1)["model"]}, {"model": full(3)["model"]}, full(5), full(6)]
        assert_same(side.load_many(side.names()), expected)
        assert chunks_in(side) == 6


def test_a_step_is_not_archived_during_its_upload(store, tmp_path):
    mirror = Store(tmp_path / "mirror", durable=False)
    run = Checkpoints(store, "run", keep_every=1, archive_keys=["model"], mirror=mirror)
    with slow_line() as (_, begun):
        run.save(1, full(1))
        begun.acquire()
        run.save(2, full(2)), store.close()
        assert_same(store.load("run/1"), full(1))
    run.close()
    assert list(store.load("run/1")) == list(mirror.load("run/1")) == ["model"]


def test_resume_passes_over_archived_steps(store):
    run = archiving(store, [1, 2], keep_every=1, archive_keys=[("model", "b")])
    assert_same(run.load(1), {"model": {"b": full(1)["model"]["b"]}})
    store.save("run/0", "whole")
    flip(max(files_in(store, "names")), 60)
    with pytest.warns(UserWarning, match="skipping the checkpoint 'run/2'"):
        assert run.resume() == (0, "whole")
    run.rewind(1), run.delete(0)
    with pytest.raises(NotFoundError, match=r"archived: load\(1\)"):
        run.resume()


def test_a_step_that_lacks_an_archive_key_stays_whole(store):
    with pytest.raises(ValueError, match="archive_keys has 'modle'"):
        archiving(store, [1], keep_every=1, archive_keys=["modle"])
    with pytest.warns(UserWarning, match="'run/1' is not archived.*no key"):
        run = archiving(store, [1, 2], keep_every=1, archive_keys=[("model", "x")])
    assert_same(run.load(1), full(1))


def test_the_last_step_with_finite_metrics_is_not_archived(store):
    with Checkpoints(store, "run", keep_every=1, archive_keys=["model"]) as run:
        for step, loss in enumerate([1.0, 1.0, np.nan, np.nan]):
            run.save(step, full(step), {"loss": loss})
    assert ["optimizer" in run.load(step) for step in range(4)] == [False, True, False, True]


# Patches


def sizes_at_rest(store, share, **options):
    w, sizes = weights(50_000), []
    for step in range(1, 13):
        w = w + 1e-4 * weights(50_000, step) if share == "dense" else drifted(w, step, share)
        with Checkpoints(store, "run", **options) as run:
            run.save(step, {"model": w})
        sizes.append(sum(path.stat().st_size for path in files_in(store, "chunks")))
    assert_same(run.load(step), {"model": w})
    return np.array(sizes)


@pytest.mark.parametrize("share", ["dense", 0.03])
@pytest.mark.parametrize(
    "rules",
    [{"keep_last": 1}, {"keep_last": 2}, {"keep_last": 3}, {"keep_last": 2, "keep_every": 4}],
    ids=str,
)
def test_patches_take_no_more_disk_than_whole_steps(tmp_path, rules, share):
    plain, patched = (
        sizes_at_rest(Store(tmp_path / str(deltas), durable=False), share, deltas=deltas, **rules)
        for deltas in (False, True)
    )
    assert (patched <= 1.02 * plain).all()
    if share != "dense" and rules["keep_last"] > 1:
        assert patched.mean() < 0.8 * plain.mean()


def test_archived_keys_stay_patches_for_longer(store):
    sizes = sizes_at_rest(store, "dense", deltas=True, keep_every=1, archive_keys=["model"])
    assert (np.diff(sizes[:8]) < 0.75 * sizes[0]).all()
