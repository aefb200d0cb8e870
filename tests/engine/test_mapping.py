"""`load(mmap=True)`."""

import errno
import gc
import os
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from bench.harness import evict
from casstore import AsyncStore, CorruptError, Store
from casstore._runtime import mappings
from casstore._runtime.memory import MADV_POPULATE_READ
from tests.helpers import MIB, assert_same, files_in, flip, weights
from tests.trials import syscalls

LARGE = weights(5 * MIB + 3)  # two whole chunks, and one that ends in mid-page


def mapped_files(store):
    return re.findall(
        rf"{re.escape(store.location)}/chunks/\S+", Path("/proc/self/maps").read_text()
    )


def private_bytes(store):
    """How much of the mapped chunks has been copied."""
    pattern = rf"{re.escape(store.location)}/chunks/.*?Anonymous: +(\d+) kB"
    return sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text(), re.DOTALL))) << 10


@pytest.mark.extras
def test_every_kind_of_value_comes_back_the_same(any_store):
    import jax
    import torch

    value = {
        "numpy": LARGE,
        "bfloat16": weights(99_999).astype(ml_dtypes.bfloat16).reshape(9, -1),
        "torch": torch.tensor(weights(100_000, 1)).bfloat16().reshape(100, 10, 100),
        "parameter": torch.nn.Parameter(torch.tensor(weights(100_000, 2))),
        "jax": jax.numpy.asarray(weights(100_000, 3)),
        "others": [weights(3), np.empty((0, 2)), weights(100_000, 4).tobytes(), "text"],
    }
    any_store.save("v", value)
    assert_same(found := any_store.load("v", mmap=True), value)
    assert found["parameter"].requires_grad and found["torch"].is_contiguous()
    assert len(mapped_files(any_store)) == (0 if any_store._repository.chunks.compress else 7)


def test_nothing_is_copied_until_it_is_written_and_no_write_reaches_the_store(store):
    store.save("v", [LARGE, LARGE])
    one, tied = store.load("v", mmap=True)
    assert len(mapped_files(store)) == 6 and private_bytes(store) == 0
    one[2 * MIB - 1 : 2 * MIB + 1] = 5
    assert 0 < private_bytes(store) <= 4 * MIB
    assert_same([tied, *store.load("v", mmap=True)], [LARGE] * 3)
    assert store.check().ok


@pytest.mark.extras
def test_arrays_outlive_their_name_and_each_frees_its_own_mappings(store):
    import torch

    store.save("v", {"a": LARGE, "b": torch.ones(MIB)})
    found = store.load("v", mmap=True)
    store.save("v", 0)
    store.delete("v")
    assert store.gc().removed_chunks == 4
    assert_same(found, {"a": LARGE, "b": torch.ones(MIB)})
    view = found["b"][5:]
    del found
    assert len(mapped_files(store)) == 1 and view.sum() == MIB - 5
    del view
    assert mapped_files(store) == []


@pytest.mark.extras
def test_keys_slices_templates_and_frameworks_apply(store):
    import torch

    store.save("v", {"a": LARGE, "b": weights(MIB, 1), "c": weights(MIB, 2)})
    found = store.load("v", keys=["a", "b"], slices={"a": np.s_[5:9]}, framework="torch", mmap=True)
    assert_same(found, {"a": torch.tensor(LARGE[5:9]), "b": torch.tensor(weights(MIB, 1))})
    assert len(mapped_files(store)) == 1
    found = store.load("v", keys=["c"], like={"c": torch.empty(MIB, device="meta")}, mmap=True)
    assert_same(found, {"c": torch.tensor(weights(MIB, 2))})


@pytest.mark.parametrize("options", [{"into": np.empty(3)}, {"mmap": "yes"}])
def test_what_cannot_be_meant_is_refused(store, options):
    store.save("v", np.ones(3))
    with pytest.raises((ValueError, TypeError), match="mmap"):
        store.load("v", **{"mmap": True} | options)


def test_chunks_that_start_in_mid_page_are_copied(store, monkeypatch):
    monkeypatch.setattr("casstore._core.Transaction.CHUNK_BYTES", 100_000)
    store.save("v", weights(99_000))
    assert_same(found := store.load("v", mmap=True), weights(99_000))
    assert found.flags.owndata


def test_past_the_count_of_mappings_it_copies(store, monkeypatch):
    gc.collect()
    value = [weights(20_000, seed) for seed in range(40)]
    store.save("v", value)
    monkeypatch.setattr(mappings, "mapping_budget", lambda: 30)
    for _ in range(2):  # dropping the arrays gives their share back
        assert_same(found := store.load("v", mmap=True), value)
        assert 20 < len(mapped_files(store)) <= 30
        del found


def is_mapping(name, arguments):
    return name == "mmap" and arguments[0] != 0


def is_populating(name, arguments):
    return name == "madvise" and arguments[2] == MADV_POPULATE_READ


def test_a_file_that_the_kernel_will_not_map_is_copied(store):
    store.save("v", LARGE)
    with syscalls.failing(is_mapping, errno.ENODEV, also=["mmap"]):
        assert_same(found := store.load("v", mmap=True), LARGE)
    assert mapped_files(store) == [] and found.flags.writeable


def test_without_populating_it_still_checks(store):
    store.save("v", LARGE)
    with syscalls.failing(is_populating, errno.EINVAL, also=["madvise"]):
        assert_same(found := store.load("v", mmap=True), LARGE)
        assert len(mapped_files(store)) == 3 and found.flags.writeable
        flip(files_in(store, "chunks")[0], 3)
        with pytest.raises(CorruptError, match="'v' is damaged"):
            store.load("v", mmap=True)


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("is_cold", [True, False])
def test_a_file_cut_short_raises_and_does_not_crash(store, mmap, is_cold):
    store.save("v", LARGE[:MIB])
    (chunk,) = files_in(store, "chunks")
    evict(chunk) if is_cold else chunk.read_bytes()

    def cut(name, real, arguments):
        is_reading = name == "read" and syscalls.path_of(arguments[0]) == str(chunk)
        if is_reading or is_populating(name, arguments):
            os.truncate(chunk, 5)
        return real(*arguments)

    for _ in ("after it is opened", "before"):
        with syscalls.intercepted(cut, also=["madvise"]), pytest.raises(CorruptError):
            store.load("v", mmap=mmap)


@pytest.mark.anyio
async def test_awaited(tmp_path):
    await (store := AsyncStore(tmp_path)).save("v", LARGE)
    assert_same(found := await store.load("v", mmap=True), LARGE)
    assert len(mapped_files(Store(tmp_path))) == 3 and found.flags.writeable
