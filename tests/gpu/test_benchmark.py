"""The GPU benchmark's own code. On the stand-in, its figures mean nothing."""

import json

import pytest

from bench.harness import Session
from tests.gpu.conftest import only_on_stand_in
from tests.gpu.stand_in import setting
from tests.helpers import MIB

pytestmark = [pytest.mark.gpu, only_on_stand_in]

GIB = 1 << 30


def test_every_race_gives_figures(tmp_path, torch, monkeypatch):
    from bench import gpu_peers, gpu_workload
    from bench.suites import gpu

    sizes = {"SMALL_BYTES": 2 * MIB, "FULL_BYTES": 2 * MIB, "PROBE_BYTES": MIB}
    for name, value in (sizes | {"MATRIX_SIDE": 128, "PRODUCTS": 1, "_LAYERS": 1}).items():
        monkeypatch.setattr(gpu_workload, name, value)
    monkeypatch.setattr(gpu, "ALONE_SECONDS", 0.05)
    monkeypatch.setattr(gpu, "BATCHES", 2)
    # The real ones have CUDA code of their own.
    monkeypatch.setattr(gpu_peers, "fast_loaders", lambda path, cold: gpu_peers.plain_loaders(path))
    # As on a machine that cannot drop its cache, for one file.
    monkeypatch.setattr(gpu, "may_be_cached", lambda path: path.suffix == ".pt")
    registered = setting("files_registered").value
    gpu.run(Session(tmp_path, 1, False, report := tmp_path / "gpu.json"), tmp_path)

    found = json.loads(report.read_text())
    assert (found["failures"], found["unfinished"]) == ([], {})
    races = {race["title"]: race for race in found["results"]}
    rows = [len(race["rows"]) for race in races.values()]
    assert rows == [4, 9, 9, 1, 3, 4, 3, 2, 1, 5, 3, 4, 5, 5, 3, 3]
    assert all(row[race["unit"]] > 0 for race in races.values() for row in race["rows"])
    cold = races["Load to the GPU, cold page cache"]["rows"]
    assert [row["name"] for row in cold if row["cache"] != "dropped"] == ["torch.load, mmap"]
    beside = races["Load beside a training step"]["rows"]
    assert all(row["training's speed, %"] > 0 for row in beside)
    assert [each["target"].split()[-1] for each in found["targets"]] == ["2", "0.9", "1"]
    assert setting("files_registered").value > registered


def test_the_python_engine_is_measured_only_on_request(tmp_path, torch, monkeypatch):
    from bench.suites import gpu

    monkeypatch.setattr(gpu, "ENGINE", "python")
    monkeypatch.delenv("CASSTORE_ENGINE", raising=False)
    with pytest.raises(RuntimeError, match="set CASSTORE_ENGINE=python"):
        gpu.run(None, tmp_path)


def test_the_checkpoint_fits_the_disks_rate_and_room(torch):
    from bench.gpu_workload import SMALL_BYTES, fitted_size

    assert fitted_size(3e9, 5e9, 60 * GIB) == 4 * GIB
    assert 0.25 * GIB < fitted_size(1e8, 2e8, 60 * GIB) < 0.35 * GIB
    assert GIB < fitted_size(3e9, 5e9, 10 * GIB) < 10 * GIB / 6
    assert fitted_size(1e6, 1e6, 60 * GIB) == SMALL_BYTES
