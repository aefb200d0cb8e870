"""Dedup's comparison, shared syncs, huge pages, the CPU quota, and lazy imports."""

import os

import pytest

from casstore._runtime import process
from casstore._runtime.mounts import Mount
from casstore._runtime.process import quota_in_cores
from tests.helpers import MIB, assert_same, files_in, flip, run_python, weights
from tests.trials import syscalls


@pytest.mark.parametrize("offset", [0, 2 * MIB - 1, 2 * MIB, -1])
def test_the_comparison_finds_damage_anywhere(store, offset):
    store.save("a", weights(MIB + 25))
    flip(*files_in(store, "chunks"), offset)
    store.save("b", weights(MIB + 25))
    assert_same(store.load("a"), weights(MIB + 25))


def test_many_middling_chunks_share_their_syncs(store, monkeypatch):
    monkeypatch.setattr(Mount, "suits_syncfs", lambda _: True)
    value, calls = [weights(40_000, seed) for seed in range(64)], []
    with syscalls.intercepted(lambda name, real, given: calls.append(name) or real(*given)):
        store.save("v", value)
    assert calls.count("syncfs") == 2 and calls.count("fsync") < 16
    assert_same(store.load("v"), value)


def test_many_neighbouring_arrays_come_back_whole_and_own_their_memory(store):
    value = [weights(150_000 + seed, seed) for seed in range(24)]
    store.save_in_background("v", value).result()
    found = store.load("v")
    assert_same(found, value)
    assert all(array.flags.owndata for array in found)


@pytest.mark.parametrize(
    ("groups", "settings", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("0::/a", {"cpu.max": "garbage", "a/cpu.max": "1 0"}, None),
        ("2:cpu,cpuacct:/away", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 1),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
        ("3:cpuset:/", {"cpu.max": "100000 100000"}, None),
    ],
)
def test_a_control_groups_quota(tmp_path, groups, settings, cores):
    texts = {f"sys/fs/cgroup/{path}": text for path, text in settings.items()}
    for path, text in (texts | {"proc/self/cgroup": groups}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert quota_in_cores(f"{tmp_path}/") == cores


@pytest.mark.parametrize(("quota", "cores"), [(None, 64), (3, 3), (100, 64)])
def test_threads_follow_the_quota(monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(process, "_quota", lambda: quota)
    assert process.usable_cores() == cores


def test_a_program_imports_only_what_it_uses(tmp_path):
    code = """
        import sys, casstore
        assert "casstore._values" not in sys.modules and not hasattr(casstore, "Missing")
        assert set(casstore.__all__) <= set(dir(casstore))
        store = casstore.Store(sys.argv[1])
        store.save_in_background("v", store.get(store.put_stream([b"x"]))).result()
        assert store.load("v") == b"x" and "asyncio" not in sys.modules
        from casstore import *
    """
    run_python(code, tmp_path)
