import functools
import os
import pickle
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch

from casstore import DeviceError, Store
from casstore.cache import TuneCache, device_id
from tests.cache.helpers import entry_files, run_together
from tests.helpers import flip, run_python

COSTS = {"slow": 3, "broken": "x", "fast": 1, "lost": float("nan")}


@pytest.fixture
def tuned(store):
    return TuneCache(store, "device")


def never(candidate):
    pytest.fail("measured again")


def test_a_choice_counts_for_its_device_key_and_checksum(store, tuned):
    tuned.put({"m": 1, "n": 2}, "v1", 0)
    for reader in (tuned, pickle.loads(pickle.dumps(tuned))):
        assert reader.get({"n": 2, "m": 1}, "v1") == 0
        assert reader.get({"m": 1, "n": 2}, "v2") is None
        assert reader.get({"m": 1.0, "n": 2}, "v1") is None
    assert TuneCache(store, "Device").get({"m": 1, "n": 2}, "v1") is None


def test_memory_answers_repeats_and_does_not_remember_misses(store, tuned):
    other = TuneCache(store, "device")
    assert other.get("key", "v1") is None
    tuned.put("key", "v1", "a")
    assert other.get("key", "v1") == "a"
    shutil.rmtree(store.location)
    assert (tuned.get("key", "v1"), other.get("key", "v1")) == ("a", "a")


def test_memory_is_not_shared_with_the_caller(tuned):
    tuned.put("key", 1, choice := {"tile": [8]})
    choice["tile"].append(1)
    tuned.get("key", 1)["tile"].append(2)
    assert tuned.get("key", 1) == {"tile": [8]}


def test_best_skips_failures_and_remembers_the_timings(store, tuned):
    measured = []
    assert tuned.best("key", COSTS, measure=lambda cost: measured.append(cost) or cost) == "fast"
    assert len(measured) == len(COSTS)
    for reader in (tuned, TuneCache(store, "device")):
        assert reader.best("key", dict(reversed(COSTS.items())), measure=never) == "fast"
        assert reader.get("key", TuneCache.checksum(COSTS)) == "fast"
        assert reader.timings("key", TuneCache.checksum(COSTS)) == {"slow": 3, "fast": 1}
    assert tuned.timings("key", "other") is None


def test_other_candidates_are_tuned_again(tuned):
    assert tuned.best("key", COSTS, measure=float) == "fast"
    assert tuned.best("key", COSTS | {"slow": 0}, measure=float) == "slow"
    assert tuned.best("key", COSTS, measure=float, checksum="v1") == "fast"
    assert tuned.best("key", {"new": 2}, measure=float, checksum="v1") == "new"


def test_the_checksum_follows_code_and_settings_but_not_data():
    def using(data):
        return {"a": lambda: data + 1, "b": functools.partial(np.add, data, 1)}

    assert TuneCache.checksum(using(np.ones(2))) == TuneCache.checksum(using(np.zeros(2)))
    assert TuneCache.checksum(using(np.ones(2))) != TuneCache.checksum(using(np.ones(3)))
    variants = [lambda: 1, lambda: 2, lambda n=1: n, lambda n=2: n, np.add, np.subtract, np.sum]
    variants += [functools.partial(np.sum, axis=axis) for axis in (0, 1)] + [{"tile": 8}]
    assert len({TuneCache.checksum({"a": each}) for each in variants}) == len(variants)


def test_nothing_is_remembered_if_every_candidate_fails(store, tuned):
    with pytest.raises(RuntimeError, match=r"a: ZeroDivisionError.*b: TypeError"):
        tuned.best("key", {"a": lambda: 1 / 0, "b": len})
    assert store.names() == []


def test_candidates_are_called_and_timed_by_default(tuned, monkeypatch):
    clock = [0.0]

    def taking(*seconds):
        remaining = iter(seconds)
        return lambda: clock.append(clock[-1] + next(remaining, seconds[-1]))

    monkeypatch.setattr("time.perf_counter", lambda: clock[-1])
    assert tuned.best("key", {"even": taking(2), "compiles": taking(9, 4, 1)}, checksum=1) == (
        "compiles"
    )
    assert tuned.timings("key", 1) == {"even": 2, "compiles": 1}


def test_damage_means_tuning_again(store, tuned):
    tuned.best("key", COSTS, measure=float)
    flip(entry_files(store)[0], 200)
    assert TuneCache(store, "device").best("key", COSTS, measure=lambda c: -c) == "slow"
    assert store.check().ok


def test_a_result_that_cannot_be_written_is_kept_in_memory(store):
    tuned = TuneCache(Store(store.location, read_only=True), "device")
    with pytest.warns(RuntimeWarning, match="read-only"):
        assert tuned.best("key", COSTS, measure=float) == "fast"
    assert tuned.best("key", COSTS, measure=never) == "fast"


def test_threads_tune_once(tuned):
    measured = []

    def tune(_):
        return tuned.best("key", COSTS, measure=lambda cost: measured.append(cost) or cost)

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(tune, range(6))) == {"fast"}
    assert len(measured) == len(COSTS)


def test_processes_tune_a_shared_key_once_and_lose_nothing(store, tuned):
    code = """
        tuned = TuneCache(store, "device")
        tuned.best("shared", {"a": 0.1}, measure=lambda c: print("measured") or time.sleep(c) or c)
        for key in range(30):
            tuned.best((rank, key), {f"{rank}-{key}": 1, "other": 2}, measure=float, checksum="v1")
    """
    assert "".join(run_together(code, store, 3)) == "measured\n"
    keys = [(rank, key) for rank in range(3) for key in range(30)]
    assert [tuned.get(key, "v1") for key in keys] == [f"{rank}-{key}" for rank, key in keys]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda tuned: tuned.best("key", {}), ValueError, "no candidates"),
        (lambda tuned: tuned.best("key", [len], checksum=1), TypeError, "must be a dict"),
        (lambda tuned: tuned.best("key", {1: len}), TypeError, "are str"),
        (lambda tuned: tuned.best("key", COSTS, measure=1), TypeError, "measure"),
        (lambda tuned: tuned.put("key", 1, None), ValueError, "None"),
        (lambda tuned: tuned.put("key", 1, len), TypeError, "not supported"),
        (lambda tuned: tuned.get(object(), 1), TypeError, "cannot be a key"),
        (lambda tuned: TuneCache(tuned._store, 0), TypeError, "device_id"),
        (lambda tuned: TuneCache(tuned._store, ""), ValueError, "device_id"),
        (lambda tuned: device_id("tpu"), ValueError, "cuda:N"),
        (lambda tuned: device_id("cuda:999"), DeviceError, "no usable"),
    ],
)
def test_bad_arguments(tuned, call, error, message):
    with pytest.raises(error, match=message):
        call(tuned)
    assert tuned.get("key", 1) is None


def test_the_cpu_has_one_id():
    assert device_id() == device_id(torch.device("cpu")) == device_id(jax.devices("cpu")[0])
    assert device_id().endswith(f" {len(os.sched_getaffinity(0))} cores")


DRIVER = """
    #include <stdio.h>
    int cuInit(int flags) { return 0; }
    int cuCtxGetDevice(int *gpu) { *gpu = 1; return 0; }
    int cuDeviceGet(int *gpu, int ordinal) { *gpu = ordinal; return ordinal < 2 ? 0 : 101; }
    int cuDeviceGetName(char *name, int size, int gpu) { return !snprintf(name, size, "G%d", gpu); }
    int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
    int cuDeviceGetAttribute(int *value, int which, int gpu) {
        *value = which == 16 ? 132 : which == 75 ? 9 : which == 76 ? 0 : -1;
        return 0;
    }
"""


def test_a_gpu_id_comes_from_the_driver(tmp_path):
    compile_ = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compile_, input=DRIVER, text=True, check=True)
    code = """
        from casstore import DeviceError
        from casstore.cache import device_id
        for device in ("cuda:0", "cuda", "cuda:2"):
            try:
                print(device_id(device))
            except DeviceError as error:
                print(error)
    """
    done = run_python(code, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert done.stdout.splitlines() == [
        "cuda G0 sm_90 132 SMs driver 13000",
        "cuda G1 sm_90 132 SMs driver 13000",
        "there is no usable cuda:2: cuDeviceGet returned error 101",
    ]
