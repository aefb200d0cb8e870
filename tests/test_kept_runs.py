"""A kept store with the histories of runs, and a step of two ranks. Never regenerate it."""

import shutil

import numpy as np
import pytest

from casstore import Store
from casstore.checkpoints import Checkpoints
from tests.helpers import ROOT, assert_same


def state(number):
    return {"model": np.full(20_000, number, np.int32), "optimizer": np.full(3, -number)}


@pytest.fixture
def kept(tmp_path):
    store = Store(shutil.copytree(ROOT / "tests/stores/format-2-runs", tmp_path / "store"))
    assert store.check().ok
    return store


def test_a_run_that_archived_deleted_and_rewound(kept, tmp_path):
    """Of steps 1 to 5, step 1 was archived, step 2 deleted, and step 5 abandoned."""
    with Checkpoints(kept, "run", metric="loss", mirror=tmp_path / "mirror") as run:
        assert (run.steps(), run.best) == ([1, 3, 4], 3)
        assert_same(run.load(1), {"model": state(1)["model"]})
        assert_same(run.resume(), (4, state(4)))
        assert_same(kept.load("run/abandoned/5"), state(5))
        run.save(6, state(6))
    assert not kept.exists("run/abandoned/5")
    assert Checkpoints(tmp_path / "mirror", "run").steps() == [1, 3, 4, 6]


def test_a_fork(kept):
    assert_same(Checkpoints(kept, "fork").resume(), (3, state(3)))
    assert kept.info("fork/3").meta["parent"] == {"run": "run", "step": 3}


@pytest.mark.parametrize(("name", "step", "saved"), [("killed", 2, 20), ("withdrawn", 3, 3)])
def test_a_rollback_that_was_cut_short(kept, name, step, saved):
    """Both went back from step 3 to save step 2 again. Only that of "killed" committed."""
    assert kept.exists(f"{name}/3")
    run = Checkpoints(kept, name)
    assert run.steps() == list(range(1, step + 1))
    assert_same(run.resume(), (step, state(saved)))


def test_a_step_of_two_ranks(kept):
    step = kept.load("ranks/1", framework="numpy")
    assert_same(step["columns"], (np.arange(20_000, dtype=np.int32) % 7).reshape(200, 100))
    entry = {"key": ("seed",), "values": {1: 11}}
    assert (step["seed"], step[".ranks"]) == (10, {"world_size": 2, "entries": {0: entry}})
