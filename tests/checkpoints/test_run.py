"""`Checkpoints` and `AsyncCheckpoints`."""

import errno
import math
import threading
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from casstore import (
    AsyncStore,
    ConflictError,
    CorruptError,
    MismatchError,
    NotFoundError,
    Store,
)
from casstore._backends.directory_writer import DirectoryWriter
from casstore._repository.gc.garbage import Garbage
from casstore.checkpoints import AsyncCheckpoints, Checkpoints
from tests.helpers import assert_same, drifted, files_in, flip, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning:(casstore|tests).*")


def state(step):
    return {"w": weights(20_000, step), "step": step}


def train(run, steps, losses=None):
    with run:
        for step in steps:
            run.save(step, state(step), losses and {"loss": losses[step]})
    return run


def chunk_of(store, name):
    [chunk] = store._repository.snapshot(name).manifest.chunks
    path = Path(store.location, "chunks", chunk.digest[:2], chunk.digest[2:4], chunk.digest)
    assert path.exists()
    return path


def full_disk():
    return patch.object(
        DirectoryWriter, "add_written", side_effect=OSError(errno.ENOSPC, "No space")
    )


def test_steps_are_in_numeric_order_and_other_names_are_left_alone(store):
    others = ["run", "run/007", "run/5/part", "run/config", "run/٣", "run2/1"]
    store.save_many(dict.fromkeys(others, 0))
    run = Checkpoints(store, "run", keep_last=3)
    assert (run.steps(), run.latest, run.best, run.resume()) == ([], None, None, None)
    train(run, [0, 9, 10, 100])
    assert (run.steps(), run.latest, run.name(np.int64(9))) == ([9, 10, 100], 100, "run/9")
    assert set(others) < set(store.names())
    assert_same(run.resume(), (100, state(100)))
    assert run.load(9, keys=["step"]) == {"step": 9}


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([0.0, 1.0, 2.0, -math.inf, math.nan]), min_size=1, max_size=8),
    st.none() | st.integers(1, 3),
    st.integers(0, 2),
    st.none() | st.integers(1, 4),
    st.sampled_from(["min", "max"]),
)
def test_what_is_kept(tmp_path_factory, losses, last, best, every, mode):
    store, steps = Store(tmp_path_factory.mktemp("kept"), durable=False), range(len(losses))
    options = {"keep_last": last, "keep_best": best, "keep_every": every, "mode": mode}
    run = train(Checkpoints(store, "run", metric="loss", **options), steps, losses)
    scored = (step for step in steps if not math.isnan(losses[step]))
    ranked = sorted(scored, key=lambda step: losses[step] * {"min": 1, "max": -1}[mode])
    kept = {*steps[-(last or 1) :], *ranked[:best], *(steps[::every] if every else ())}
    kept.update([step for step in steps if math.isfinite(losses[step])][-1:])
    kept = sorted(kept if last or best or every else steps)
    assert run.steps() == kept
    assert run.best == next((step for step in ranked if step in kept), None)
    assert len(files_in(store, "chunks")) == len(kept)


def test_metrics_may_be_tensors_and_a_missing_one_is_a_warning(store):
    import torch

    with Checkpoints(store, "run", keep_best=1, metric="loss") as run:
        loss = torch.ones(1, requires_grad=True) / 4
        run.save(1, 0, {"loss": loss, "lr": np.float32(0.5), "phase": "warm"})
        with pytest.warns(UserWarning, match="'run/2' cannot be best.*'loss'"):
            run.save(2, 0, {"los": 0.0})
        run.save(torch.tensor(3), 0)
    metrics = {"loss": 0.25, "lr": 0.5, "phase": "warm"}
    meta = {"step": 1, "metrics": metrics, "best_by": {"metric": "loss", "mode": "min"}}
    assert (run.steps(), store.info("run/1").meta) == ([1, 3], meta)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"keep_last": 0}, ValueError),
        ({"keep_last": True}, TypeError),
        ({"keep_every": 2.5}, TypeError),
        ({"keep_best": 1}, ValueError),
        ({"mode": "high"}, ValueError),
        ({"metric": len}, TypeError),
        ({"deltas": "no"}, TypeError),
        ({"restart": "no"}, TypeError),
        ({"archive_keys": "model", "keep_every": 1}, TypeError),
        ({"archive_keys": [], "keep_every": 1}, ValueError),
        ({"archive_keys": ["model"], "keep_last": 1}, ValueError),
    ],
)
def test_bad_options(store, options, error):
    with pytest.raises(error, match=next(iter(options))):
        Checkpoints(store, "run", **options)


def test_bad_steps(store):
    run = Checkpoints(store, "run")
    for step, error in ((-1, ValueError), ("5", TypeError), (1.0, TypeError)):
        with pytest.raises(error, match="a step must"):
            run.save(step, 0)
    with pytest.raises(TypeError, match="metrics is a dict"):
        run.save(1, 0, 0.5)


@pytest.mark.parametrize("deltas", [False, True])
def test_a_failed_save_deletes_nothing_and_does_not_fail_the_next(store, deltas):
    run = train(Checkpoints(store, "run", keep_last=1, deltas=deltas), [1])
    with full_disk(), pytest.warns(UserWarning, match="'run/2' failed: .*No space"):
        run.save(2, state(2))
        store._background().wait()
    assert_same(run.resume(), (1, state(1)))
    run.save(3, state(3))
    with pytest.raises(OSError, match="No space"):
        run.close()
    assert run.steps() == [3]


def test_nothing_goes_while_the_newer_save_is_under_way(store):
    run, go = train(Checkpoints(store, "run", keep_last=1), [1]), threading.Event()
    real = DirectoryWriter.flush
    with patch.object(DirectoryWriter, "flush", lambda writer: go.wait() and real(writer)):
        run.save(2, state(2))
        assert (run.prune(), store.names(), run.steps()) == ([], ["run/1"], [1, 2])
        go.set()
        run.close()
    assert run.steps() == [2]


def test_a_collection_that_cannot_run_is_a_warning_and_is_made_up_for(store):
    run = Checkpoints(store, "run", keep_last=2)
    refusal = patch.object(Garbage, "find", side_effect=ConflictError("no locks"))
    with refusal, pytest.warns(UserWarning, match="not freed: no locks"):
        train(run, [1, 2, 3])
    assert (run.steps(), len(files_in(store, "chunks"))) == ([2, 3], 3)
    assert (run.prune(), len(files_in(store, "chunks"))) == ([], 2)


def test_on_a_bucket_old_steps_go_and_leave_the_base_of_their_patches(bucket):
    run = train(Checkpoints(Store(bucket.location), "run", keep_last=1, deltas=True), [1, 2])
    assert_same((run.steps(), run.resume()), ([2], (2, state(2))))


def test_saving_a_step_again_frees_what_it_held(store):
    run = train(Checkpoints(store, "run", keep_last=2), [1])
    with run:
        run.save(1, state(5))
    assert len(files_in(store, "chunks")) == 1


def test_resume_passes_over_damage_with_a_warning_for_each(store):
    run = train(Checkpoints(store, "run"), [1, 2, 3, 4])
    flip(chunk_of(store, "run/4"), 9)
    chunk_of(store, "run/2").unlink()
    flip(files_in(store, "names")[2], 60)
    with pytest.warns(UserWarning) as caught:
        assert_same(run.resume(into=state(0)), (1, state(1)))
    assert [str(each.message).split("'")[1] for each in caught] == ["run/4", "run/3", "run/2"]
    flip(chunk_of(store, "run/1"), 9)
    with pytest.warns(UserWarning), pytest.raises(CorruptError, match="none of the 4 checkpoints"):
        run.resume()


def test_resume_raises_the_callers_own_mistakes(store):
    run = train(Checkpoints(store, "run"), [1, 2])
    pytest.raises(MismatchError, run.resume, into={"w": weights(5)})
    pytest.raises(NotFoundError, run.resume, keys=["nope"])


def test_resume_beside_a_run_that_prunes_the_step_it_chose(store):
    run, real = train(Checkpoints(store, "run", keep_last=1), [1]), Store.load

    def overtaken(self, name, **options):
        if name == "run/1":
            train(run, [2])
        return real(self, name, **options)

    with patch.object(Store, "load", overtaken):
        assert run.resume()[0] == 2


def test_a_damaged_manifest_is_not_among_the_last_and_goes_in_its_turn(store):
    train(Checkpoints(store, "run"), [1, 2, 3])
    flip(files_in(store, "names")[2], 60)
    assert train(Checkpoints(store, "run", keep_last=2), [4]).steps() == [2, 4]
    assert store.gc().removed_chunks == 1  # the run could not tell that this chunk was its own


def test_deltas_go_on_after_pruning_and_after_a_restart(store):
    w = weights(100_000)
    for steps in ([1, 2, 3], [4, 5]):
        with Checkpoints(store, "run", keep_last=1, deltas=True) as run:
            for step in steps:
                run.save(step, w := drifted(w, step))
    assert_same(run.resume(), (5, w))
    assert len(files_in(store, "chunks")) == 5 and store.stats().stored_bytes < 1.03 * w.nbytes


def test_prune_serves_what_dcp_wrote(store):
    import torch
    import torch.distributed.checkpoint as dcp

    from casstore.integrations.torch import StorageWriter

    run = Checkpoints(store, "run", keep_last=2)
    for step in (8, 9, 10):
        saved = {"w": torch.from_numpy(weights(20_000, step))}
        dcp.save(saved, storage_writer=StorageWriter(store, run.name(step)))
    assert (run.prune(), run.steps(), len(files_in(store, "chunks"))) == ([8], [9, 10], 2)


def test_follow_gives_each_new_step_once(store):
    run = train(Checkpoints(store, "run"), [5, 10])
    assert list(run.follow(timeout=0)) == [5, 10]
    steps = Checkpoints(Store(store.location, read_only=True), "run").follow(after=5)
    assert next(steps) == 10
    threading.Timer(0.05, train, (run, [20])).start()
    assert next(steps) == 20
    train(run, [3, 10, 30])
    assert [next(steps), next(steps)] == [10, 30]
    assert list(run.follow(after=30, timeout=0.05)) == []
    pytest.raises(ValueError, run.follow, timeout=math.nan)


@pytest.mark.anyio
async def test_awaited(tmp_path):
    store, w = AsyncStore(tmp_path), weights(100_000)
    options = {"keep_last": 1, "keep_best": 1, "metric": "accuracy", "mode": "max"}
    async with AsyncCheckpoints(store, "run", deltas=True, **options) as run:
        first = await run.save(1, w, {"accuracy": 0.9})
        for step in (2, 3):
            await run.save(step, drifted(w, step), {"accuracy": 0.5})
        assert (await first).name == run.name(1)
    assert (await run.steps(), await run.latest, await run.best) == ([1, 3], 3, 1)
    assert ([step async for step in run.follow(timeout=0.02)], await run.prune()) == ([1, 3], [])
    assert_same(await run.resume(), (3, drifted(w, 3)))
    flip(min(files_in(store, "chunks"), key=lambda path: path.stat().st_size), 9)
    with pytest.warns(UserWarning, match="skipping the checkpoint 'run/3'"):
        assert_same(await run.resume(), (1, w))
    pytest.raises(TypeError, AsyncCheckpoints, store.sync, "run")
