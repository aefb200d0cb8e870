"""A run has one history: rollbacks, `rewind`, `fork`, `delete`, followers, and their commands."""

import json
import math
import pickle
import shutil
import threading
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from casstore import AsyncStore, ConflictError, CorruptError, NotFoundError, ReadOnlyError, Store
from casstore._core import Transaction
from casstore.checkpoints import AsyncCheckpoints, Checkpoints
from casstore.cli import main
from tests.checkpoints.test_run import chunk_of, full_disk, state, train
from tests.helpers import assert_same, files_in, flip

pytestmark = pytest.mark.filterwarnings("error::UserWarning:(casstore|tests).*")


@pytest.fixture
def mirror(tmp_path):
    return Store(tmp_path / "mirror", durable=False)


def abandoned(store):
    return sorted(int(name.rpartition("/")[2]) for name in store.names("run/abandoned"))


def steps_in(store, name="run"):
    return Checkpoints(store, name).steps()


def unreachable(mirror):
    return patch.object(mirror, "names", side_effect=ConnectionError("no route"))


@contextmanager
def commits_held(name):
    go, real = threading.Event(), Transaction.prepare

    def prepare(self, saved, *arguments, **options):
        assert saved != name or go.wait(60)
        return real(self, saved, *arguments, **options)

    with patch.object(Transaction, "prepare", prepare):
        try:
            yield
        finally:
            go.set()


@pytest.mark.parametrize("deltas", [False, True])
@pytest.mark.parametrize("restarted", [False, True])
def test_saving_an_earlier_step_abandons_the_later_ones_until_they_are_passed(
    store, restarted, deltas
):
    options = {"keep_last": 2, "keep_every": 100, "deltas": deltas}
    run = train(Checkpoints(store, "run", **options), [100, 200, 250, 260])
    if restarted:
        (run := Checkpoints(store, "run", **options)).load(100)
    train(run, [110, 120, 130])
    assert (steps_in(store), abandoned(store)) == ([100, 120, 130], [200, 250, 260])
    assert_same(store.load("run/abandoned/250"), state(250))
    pytest.raises(NotFoundError, run.load, 250)
    assert (train(run, [250]).steps(), abandoned(store)) == ([100, 130, 250], [250, 260])
    assert (train(run, [270]).steps(), abandoned(store)) == ([100, 250, 270], [])
    assert store.stats().garbage_bytes == 0


def test_a_fresh_start_is_refused_unless_it_is_a_restart(store):
    train(Checkpoints(store, "run"), [1, 2, 3])
    before = files_in(store, "")
    for step in (1, 3):
        with pytest.raises(ConflictError, match=r"resume\(\).*restart=True"):
            Checkpoints(store, "run").save(step, 0)
    run = Checkpoints(store, "run", restart=True)
    assert (files_in(store, ""), run.steps(), run.resume()) == (before, [1, 2, 3], None)
    with run:
        run.save(2, "new")
    assert (run.resume(), run.steps(), abandoned(store)) == ((2, "new"), [2], [2, 3])
    assert train(run, [3]).steps() == [2, 3]
    assert_same(store.load("run/abandoned/3"), state(3))


@pytest.mark.parametrize("restart", [False, True])
def test_a_rollback_whose_save_fails_abandons_nothing_and_the_next_save_does(store, restart):
    train(Checkpoints(store, "run"), [1, 2, 5])
    (run := Checkpoints(store, "run", restart=restart)).load(1)
    with pytest.warns(UserWarning, match="failed"), full_disk():
        assert run.save(2, state(7)).exception()
        run.close()
    assert run.steps() == [1, 2, 5]
    assert_same(run.load(2), state(2))
    assert train(run, [3]).steps() == ([3] if restart else [1, 2, 3])


def test_a_rollback_passes_over_a_damaged_step(store):
    train(Checkpoints(store, "run"), [1, 2, 3, 4])
    flip(chunk_of(store, "run/2"), 9)
    chunk_of(store, "run/3").unlink()
    flip(files_in(store, "names")[3], 60)
    with pytest.warns(UserWarning, match="skipping"):
        (run := Checkpoints(store, "run")).resume()
    with run:
        run.save(2, "new")
    assert (run.steps(), run.resume()) == ([1, 2], (2, "new"))


def test_saves_in_flight_count(store):
    run = Checkpoints(store, "run", metric="loss")
    train(run, [1, 5, 6], {1: 0.5, 5: 0.1, 6: 0.9})
    with commits_held("run/2"):
        run.save(2, state(2), {"loss": 0.3})
        assert (run.steps(), run.latest, run.best, steps_in(store)) == ([1, 2], 2, 2, [1, 5, 6])
    assert_same(run.load(2), state(2))
    pytest.raises(NotFoundError, run.load, 6)
    run.close()


def test_rewind(store):
    run = train(Checkpoints(store, "run"), [10, 20, 30, 40])
    with pytest.raises(NotFoundError, match="no step to go back to: its steps are from 10 to 40"):
        run.rewind(9)
    pytest.raises(
        ReadOnlyError, Checkpoints(Store(store.location, read_only=True), "run").rewind, 10
    )
    run.rewind(30)
    run.rewind(99)
    assert (run.steps(), abandoned(store)) == ([10, 20, 30], [40])
    run.rewind(15)
    assert (run.steps(), abandoned(store), len(files_in(store, "chunks"))) == ([10], [20, 30], 3)


def test_a_damaged_history_is_an_error_that_says_what_to_do(store):
    (run := train(Checkpoints(store, "run"), [1, 2])).rewind(1)
    flip(next(path for path in files_in(store, "names") if "history" in path.name), 60)
    with pytest.raises(CorruptError, match=r"Restore 'run/\.history', or delete it"):
        run.resume()
    assert_same(run.load(1), state(1))
    store.delete("run/.history")
    assert run.resume()[0] == 1


def test_a_fork_shares_chunks_and_its_steps_name_their_parent(store, mirror):
    run = train(Checkpoints(store, "run", keep_last=2, mirror=mirror), [1, 2])
    with run.fork(1, "other") as fork:
        assert_same(fork.resume(), (1, state(1)))
    assert (len(files_in(store, "chunks")), steps_in(mirror, "other")) == (2, [1])
    pytest.raises(ConflictError, run.fork, 2, "other")
    pytest.raises(NotFoundError, run.fork, 3, "third")
    train(run, [3, 4])
    assert_same(fork.load(1), state(1))
    train(Checkpoints(store, "other", keep_last=1), [2, 3])
    assert store.info("other/3").meta["parent"] == {"run": "run", "step": 1}


def test_retention_keeps_the_last_step_before_the_metrics_diverged(store):
    losses = {1: 1.0, 2: 0.9, 3: math.nan, 4: math.inf, 8: 0.8}
    run = Checkpoints(store, "run", keep_last=1)
    assert train(run, [1, 2, 3, 4], losses).steps() == [2, 4]
    assert train(run, [5, 6, 7]).steps() == [2, 4, 7]
    assert train(run, [8], losses).steps() == [8]


def test_clocks_do_not_decide_what_is_pruned(store):
    with patch("time.time_ns", return_value=1 << 62):
        store.save_many({"run/1": 1, "run/2": 2})
    store.save_many({"run/3": 3, "run/4": 4})
    assert Checkpoints(store, "run", keep_last=2).prune() == [1, 2]


def test_pruning_spares_another_program_that_went_back_without_a_rewind(store):
    store.save_many({"run/8": 8, "run/9": 9})
    run = Checkpoints(store, "run", keep_last=1)
    for step in (1, 2):
        store.save(run.name(step), step)
        with pytest.warns(UserWarning, match=r"call rewind\(\)"):
            run.prune()
    assert run.steps() == [2, 8, 9]


def test_each_run_reports_its_own_failures(store):
    good, bad = Checkpoints(store, "good"), Checkpoints(store, "bad")
    with pytest.warns(UserWarning, match="'bad/1' failed"), full_disk():
        good.save(1, 1), bad.save(1, state(1))
        good.close()
    with pytest.raises(OSError, match="background save of 'bad/1'"):
        bad.close()
    bad.close(), store.close()


# Followers


def test_a_follower_gets_the_steps_that_were_saved_anew(store):
    run = train(Checkpoints(store, "run"), [1, 2, 3])
    steps = Checkpoints(Store(store.location, read_only=True), "run").follow(timeout=1)
    assert [next(steps) for _ in range(3)] == [1, 2, 3]
    train(run, [2, 3])
    assert [next(steps), next(steps)] == [2, 3]
    store.save("run/1", "by another program")
    assert next(steps) == 1


def test_a_run_can_be_sent_to_another_process(store):
    run = train(Checkpoints(store, "run", keep_last=2, restart=True), [1, 2])
    assert train(pickle.loads(pickle.dumps(run)), [3]).steps() == [2, 3]


def test_a_follower_of_the_newest_may_start_before_the_store(tmp_path):
    follower = Checkpoints(location := tmp_path / "later", "run")
    assert (list(follower.follow(timeout=0)), follower.resume(), follower.steps()) == ([], None, [])
    pytest.raises(NotFoundError, follower.load, 1)
    follower.close()
    assert not location.exists()
    steps = follower.follow(newest=True, timeout=1)
    run = train(Checkpoints(location, "run"), [1, 2, 3])
    assert (next(steps), train(run, [4, 5]).latest, next(steps)) == (3, 5, 5)
    run.rewind(3)
    assert next(steps) == 3
    assert_same(follower.load(3), state(3))


# Mirrors


def test_the_mirror_goes_back_only_with_the_step_that_replaces_its_own(store, mirror):
    run, seen = train(Checkpoints(store, "run", keep_last=2, mirror=mirror), [8, 9]), []
    real = Store.push

    def push(*arguments, **options):
        seen.append(steps_in(mirror))
        report = real(*arguments, **options)
        seen.append(steps_in(mirror))
        return report

    with patch.object(Store, "push", push):
        train(run, [2])
    assert (seen, abandoned(mirror)) == ([[8, 9], [2]], [8, 9])
    assert mirror.names("run/8") == [] and train(run, [10]) and abandoned(mirror) == []


def test_changes_without_the_mirror_reach_it_later(store, mirror, tmp_path):
    train(Checkpoints(store, "run", mirror=mirror), [1, 2, 3, 4])
    alone = Checkpoints(store, "run")
    alone.delete(1), alone.rewind(2)
    pytest.raises(NotFoundError, alone.delete, 1)
    with Checkpoints(store, "run", mirror=mirror) as run:
        assert (run.steps(), run.resume()[0]) == ([2], 2)
        pytest.raises(NotFoundError, run.load, 4)
    assert steps_in(mirror) == [2]
    with Checkpoints(Store(tmp_path / "new"), "run", mirror=mirror) as run:
        run.delete(2)
    assert steps_in(mirror) == Checkpoints(store, "run", mirror=mirror).steps() == []


def test_a_stale_machine_follows_the_mirrors_rollback(store, mirror, tmp_path):
    train(Checkpoints(store, "run", mirror=mirror), [1, 2, 3])
    with Checkpoints(Store(tmp_path / "new"), "run", mirror=mirror) as run:
        pytest.raises(ConflictError, run.save, 2, "new")
        run.load(1)
        run.save(2, "new")
    with Checkpoints(store, "run", mirror=mirror) as run:
        assert (run.steps(), run.resume()) == ([1, 2], (2, "new"))
    assert steps_in(mirror) == [1, 2]


def test_two_histories_are_a_conflict_that_changes_neither(store, mirror):
    train(Checkpoints(store, "run", mirror=mirror), [1, 2, 3])
    Checkpoints(store, "run").rewind(2), Checkpoints(mirror, "run").rewind(1)
    with pytest.raises(ConflictError, match="gone back .* on another machine"):
        Checkpoints(store, "run", mirror=mirror)
    assert (steps_in(store), steps_in(mirror)) == ([1, 2], [1])


@pytest.mark.parametrize("goes_back", [False, True])
def test_saves_during_an_outage_abandon_the_mirrors_steps_only_after_a_load(
    store, mirror, goes_back
):
    train(Checkpoints(store, "run", mirror=mirror), [1])
    train(Checkpoints(mirror, "run"), [2, 3])
    with unreachable(mirror), pytest.warns(UserWarning, match="cannot be reached"):
        run = Checkpoints(store, "run", mirror=mirror)
        goes_back and run.load(1)
        run.save(2, "new").result()
    warnings.filterwarnings("ignore", "the upload to the mirror")
    if goes_back:
        run.close()
        assert Checkpoints(mirror, "run").resume() == (2, "new")
    else:
        pytest.raises(ConflictError, run.close)
        assert_same(mirror.load("run/2"), state(2))


@pytest.mark.parametrize("saves", [[], [4]])
def test_a_mirror_that_comes_back_empty_is_refilled(store, mirror, saves):
    run = train(Checkpoints(store, "run", mirror=mirror.location), [1, 2, 3])
    shutil.rmtree(mirror.location)
    assert train(run, saves).steps() == steps_in(mirror) == [1, 2, 3, *saves]
    assert Store(mirror.location, read_only=True).check().ok


def test_only_the_steps_move(store, mirror):
    store.save_many({"run/5/eval": "here", "run/config": 0})
    train(Checkpoints(store, "run", mirror=mirror), [5])
    assert mirror.names() == ["run/5"]
    mirror.save("run/5/eval", "there")
    flip(chunk_of(store, "run/5"), 9)
    with (
        pytest.warns(UserWarning, match="from the mirror"),
        Checkpoints(store, "run", mirror=mirror) as run,
    ):
        assert run.resume()[0] == 5
    assert (store.load("run/5/eval"), mirror.load("run/5/eval")) == ("here", "there")


def test_a_rollback_on_a_bucket(bucket):
    store = Store(bucket.location)
    run = train(Checkpoints(store, "run", keep_last=2), [1, 2, 3, 2])
    assert (run.steps(), abandoned(store)) == ([2], [2, 3])


def test_the_commands(store, mirror, capsys):
    def command(*arguments):
        status = main(["--json", arguments[0], store.location, "run", *arguments[1:]])
        return json.loads(capsys.readouterr().out) if status == 0 else status

    train(Checkpoints(store, "run", mirror=mirror), [1, 2, 3, 4])
    assert command("rewind", "3", "--mirror", mirror.location) == {"abandoned": [4], "latest": 3}
    assert command("fork", "2", "other") == {"parent": "run/2", "name": "other/2"}
    assert command("delete", "2") == {"deleted": "run/2"}
    assert (steps_in(store), steps_in(mirror)) == ([1, 3], [1, 2, 3])
    assert command("delete", "2") == command("rewind", "0") == command("fork", "1", "other") == 1
    assert command("restart") == {"abandoned": [1, 3], "latest": None}
    assert (abandoned(store), steps_in(store, "other")) == ([1, 3], [2])


@pytest.mark.anyio
@pytest.mark.parametrize("opened", [AsyncStore, str])
async def test_awaited(tmp_path, opened):
    async with AsyncCheckpoints(opened(tmp_path / "store"), "run") as run:
        for step in (1, 2, 3, 4):
            await run.save(step, step)
        await run.rewind(3)
        await run.delete(1)
        async with await run.fork(2, "other") as fork:
            await fork.save(3, "fork")
        assert [step async for step in run.follow(newest=True, timeout=0)] == [3]
    assert (await run.steps(), await fork.resume()) == ([2, 3], (3, "fork"))
    async with AsyncCheckpoints(opened(tmp_path / "store"), "run") as run:
        with pytest.raises(ConflictError):
            await run.save(2, "new")
        await run.load(2)
        await run.save(2, "new")
    assert await run.resume() == (2, "new")
