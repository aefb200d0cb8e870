"""`info --stats`, `diff --stats` and `du --by`."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

from casstore import Store
from casstore.checkpoints import Checkpoints
from casstore.cli import _inspecting
from casstore.datasets import DatasetWriter
from tests.distributed.test_whole_tensors import WHOLE, save_tiles
from tests.helpers import MIB, drifted, files_in, flip, weights
from tests.test_cli import cli

__all__ = ["cli"]

STATS = "min", "max", "mean", "norm", "nan", "inf"


def by_key(found):
    return {str(each["key"]): each for each in found["tensors"]}


def stats_of(cli, store, array):
    store.save("v", array)
    [tensor] = cli("info store v --stats --json")["tensors"]
    return tuple(tensor[field] for field in STATS)


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "float64", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
)
def test_stats_equal_numpys_over_the_finite_elements(cli, store, small_chunks, dtype):
    array = weights(7 * 1111).astype(dtype).reshape(7, -1)
    array[0, 5], array[3, :2], array[6, -1] = np.nan, np.inf, -np.inf
    finite = (wide := array.astype(np.float64))[np.isfinite(wide)]
    expected = finite.min(), finite.max(), finite.mean(), np.linalg.norm(finite), 1, 3
    assert stats_of(cli, store, array) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.array([3e300, 4e300]), (3e300, 4e300, 3.5e300, 5e300, 0, 0)),
        (np.array([3e-300, 4e-300]), (3e-300, 4e-300, 3.5e-300, 5e-300, 0, 0)),
        (np.array([-128, 0], np.int8), (-128, 0, -64, 128, 0, 0)),
        (np.array([True, False]), (0, 1, 0.5, 1, 0, 0)),
        (np.array([3 + 4j, complex(0, np.nan)], np.complex64), (5, 5, 5, 5, 1, 0)),
        (np.array(2.0), (2, 2, 2, 2, 0, 0)),
        (np.zeros((0, 3)), (None, None, None, None, 0, 0)),
        (np.full(2, np.nan), (None, None, None, None, 2, 0)),
        (torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16)), (1, 1, 1, 2, 0, 0)),
        (torch.zeros(4, dtype=torch.uint8).view(torch.bits8), (None,) * 6),
    ],
)
def test_stats_of_unusual_arrays(cli, store, array, expected):
    close = tuple(each and pytest.approx(each, rel=1e-12, abs=0) for each in expected)
    assert stats_of(cli, store, array) == close
    assert "all 1 tensor" in cli("info store v --stats")


def test_stats_as_text_and_their_refusals(cli, store):
    store.save("v", {"a": np.array([3.0, np.nan]), "b": {"c": np.array([2**63 - 1])}})
    *_, heading, a, c, total = cli("info store v --stats").splitlines()
    assert heading.split()[4:] == [field.upper() for field in STATS]
    assert a.split()[-6:] == ["3", "3", "3", "3", "1", "0"]
    assert c.split()[-5] == "9,223,372,036,854,775,807" and total.split()[-2:] == ["1", "0"]
    with DatasetWriter(store, "rows") as writer:
        writer.append(weights(1))
    assert "'rows' is a dataset" in cli("info store rows --stats", 1)
    store.save("damaged", weights(100_000))
    flip(max(files_in(store, "chunks"), key=lambda path: path.stat().st_size), 9)
    assert "'damaged' is damaged" in cli("info store damaged --stats", 1)


def test_a_run_shows_its_first_step_with_nan_or_infinity(cli, store):
    with Checkpoints(store, "run", deltas=True) as run:
        for step, bad in ((9, 0), (10, np.inf), (11, 0), (100, np.nan), (101, np.nan)):
            (w := drifted(weights(100_000), step))[7] = bad
            run.save(step, {"model": {"w": w, "frozen": weights(100_000, 1)}})
        found = cli("info store run --stats --json")
        assert (found["first_nonfinite_step"], found["first_nan_step"]) == (10, 100)
        assert found["steps"][1]["nonfinite_keys"] == [["model", "w"]]
        assert found["steps"][2]["norm"] == cli("info store run/11 --stats --json")["stats"]["norm"]
        assert cli("info store run --stats").endswith(
            "first step with NaN or infinity: run/10\nfirst step with NaN: run/100\n"
        )
        assert "such as 'run/101', or pass --stats" in cli("info store run", 1)
        run.rewind(9)
    assert cli("info store run --stats").endswith("no NaN or infinity in 1 step\n")


def test_a_scan_goes_on_after_a_damaged_step_and_a_pruned_one(cli, store, monkeypatch):
    def prune_then_summarize(arrays, stage):
        if stage.endswith("run/2") and store.exists("run/2"):
            store.delete("run/2")
            store.gc()
        return summarize(arrays, stage)

    store.save("run/1", weights(100_000))
    flip(*files_in(store, "chunks"), 0)
    store.save_many({"run/2": weights(100_000, 2), "run/3": np.array(np.nan)})
    summarize = _inspecting.summarize
    monkeypatch.setattr(_inspecting, "summarize", prune_then_summarize)
    found = cli("info store run --stats --json", 1)
    assert [(each["step"], "error" in each) for each in found["steps"]] == [(1, True), (3, False)]
    assert found["first_nonfinite_step"] == 3


def test_diff_counts_and_measures_the_changes(cli, store, small_chunks):
    w = weights(5000, 0, ml_dtypes.bfloat16)
    old = {"w": w, "same": w, "cast": w, "grown": w[:2], "gone": 1, "step": 1}
    old |= {"count": np.array([2**62, -(2**63)]), "odd": np.array([np.nan, 0.0, 1, np.inf])}
    new = {"w": drifted(w, 0, 0.1), "same": w, "cast": w.astype("f4"), "grown": w[:3], "step": 2}
    new |= {"count": old["count"] + [1, 0], "odd": np.array([np.nan, -0.0, np.nan, np.inf])}
    store.save("a", old)
    store.save("b", new, base="a")

    found = cli("diff store a b --stats --json")
    assert found.items() >= cli("diff store a b --json").items()
    tensors, delta = by_key(found), np.abs(new["w"].astype("f8") - w.astype("f8"))
    assert tensors.pop("w") == pytest.approx(
        {
            "key": "w",
            "changed": np.count_nonzero(delta),
            "elements": 5000,
            "max": delta.max(),
            "mean": delta[delta > 0].mean(),
            "norm": np.linalg.norm(delta),
            "relative_norm": np.linalg.norm(delta) / np.linalg.norm(w.astype("f8")),
            "nonfinite": 0,
        }
    )
    assert {key: (at["changed"], at["max"], at["nonfinite"]) for key, at in tensors.items()} == {
        "cast": (0, None, 0),
        "count": (1, 1, 0),
        "odd": (2, 0, 1),
    }
    total = found["stats"]["changed"], found["stats"]["elements"]
    assert total == (np.count_nonzero(delta) + 3, 15_006)
    assert cli("diff store a b --stats").splitlines()[:4] == [
        "- gone",
        "~ cast: bfloat16[5000] -> float32[5000]",
        "~ grown: bfloat16[2] -> bfloat16[3]",
        "~ step: 1 -> 2",
    ]
    assert cli("diff store a a --stats") == "0 added, 0 removed, 0 changed\n"


def test_diff_looks_inside_a_tensor_that_is_stored_as_an_object(cli, store):
    store.save_many({name: torch.eye(3).mul(n).to_sparse() for n, name in enumerate("ab", 1)})
    assert cli("diff store a b --stats --json")["stats"]["changed"] == 3
    assert "values" in cli("diff store a b --stats")


def test_a_tensor_in_shards_counts_as_one(cli, store, small_chunks):
    save_tiles(store, "old")
    (new := WHOLE.copy())[3, 40, 5] += 1
    store.save("new", {"w": new})
    [change] = cli("diff store old new --stats --json")["tensors"]
    assert (change["changed"], change["elements"], change["max"]) == (1, WHOLE.size, 1)
    assert cli("info store old --stats --json")["stats"]["max"] == WHOLE.max()


def test_stats_hold_only_a_few_chunks(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("casstore._core.Transaction.CHUNK_BYTES", MIB // 8)
    store, w = Store(tmp_path / "store", durable=False), weights(6 * MIB)
    store.save_many({"a": w, "b": w + 1})
    tracemalloc.start()
    try:
        cli("info store a --stats")
        assert cli("diff store a b --stats --json")["stats"]["changed"] == w.size
        assert tracemalloc.get_traced_memory()[1] < w.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.fixture
def runs(store):
    """Two runs that share a frozen tensor, each of whose steps has its own moments."""
    for seed, name in ((10, "team/a"), (20, "team/b")):
        with Checkpoints(store, name) as run:
            for step in range(3):
                moments = weights(50_000, seed + step)
                run.save(step, {"model": [weights(100_000), weights(5)], "adam": moments})
            run.rewind(1)
    store.save_file("notes", bytes(300_000))


def test_du_by_run_says_what_deleting_a_run_would_free(cli, store, runs):
    found = {each.pop("run"): each for each in cli("du store --by run --json")["runs"]}
    assert list(found) == ["notes", "team/a", "team/b"]
    assert found["team/a"]["stored_bytes"] - found["team/a"]["freeable_bytes"] == 400_000
    assert cli("du store --by run").startswith("RUN ")
    before = store.stats().stored_bytes
    store.delete("team/a", recursive=True)
    store.gc()
    assert before - store.stats().stored_bytes == found["team/a"]["freeable_bytes"]


def test_du_by_key_counts_shared_chunks_once(cli, store, runs):
    def sizes(prefix):
        rows = cli(f"du store {prefix} --by key --json")["keys"]
        return {str(at["key"]): (at["stored_bytes"], at["freeable_bytes"]) for at in rows}

    assert sizes("team/a") == {"model": (400_060, 60), "adam": (600_000, 600_000)}
    assert sizes("team")["model"] == (400_120, 400_120)
    assert sizes("notes") == {"[]": (300_000, 300_000)}
    store.save("team/a/9", {"ema": weights(100_000)})
    assert sizes("team")["model"] == (400_120, 120)
    assert cli("du store team/a --by key").splitlines()[1].split()[0] == "adam"


def test_latest_and_best_name_steps(cli, store):
    with Checkpoints(store, "run", metric="loss") as run:
        for step, loss in ((1, 0.25), (2, 0.5)):
            run.save(step, {"step": step}, {"loss": loss})
    assert cli("info store run/latest --json")["name"] == "run/2"
    assert cli("diff store run/best run/latest --stats").startswith("~ step: 1 -> 2\n")
    assert cli("du store run/best --json")["names"][0]["name"] == "run/1"
    assert cli("cp store run/best keep") == "copied run/1 to keep\n"
    assert cli("ls store run").endswith("  step=2 loss=0.5\n")
