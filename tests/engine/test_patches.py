"""`save(base=)` and `load(incremental=True)`."""

import os
import random
from contextlib import contextmanager
from os.path import isfile
from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest

from casstore import (
    AsyncStore,
    CasStoreError,
    CorruptError,
    NotFoundError,
    Store,
    UnsupportedValueError,
)
from casstore._engine import engine
from casstore._format.dtypes import ITEM_BYTES
from casstore._repository.objects.chunks import Chunks
from casstore._repository.objects.patching import MOST_PATCHES
from casstore.datasets import save_dataset
from casstore.interop import export_file
from tests.helpers import MIB, assert_same, drifted, files_in, flip, noise, series, weights
from tests.safety.test_damage import damaged_forms
from tests.safety.test_parsers import mutated, resealed_manifest
from tests.trials import syscalls


def recipes(store, name):
    """The number of patches in each chunk of a flat dict."""
    tensors = store._repository.snapshot(name).node().children.values()
    chunks = [chunk for tensor in tensors for chunk in getattr(tensor, "chunks", ())]
    return [len(chunk.patches) for chunk in chunks]


def chunk_bytes(store):
    return sum(path.stat().st_size for path in files_in(store, "chunks"))


@contextmanager
def counting_reads():
    """Gives a list that gets the size of each chunk's file that is opened."""
    with syscalls.recorded() as calls:
        yield (sizes := [])
    paths = [arguments[0] for name, arguments, _ in calls if name == "open"]
    sizes += [os.path.getsize(path) for path in paths if "/chunks/" in path and isfile(path)]


@pytest.mark.parametrize(
    "dtype", [each for each in ITEM_BYTES if hasattr(ml_dtypes, each) or hasattr(np, each)]
)
def test_every_dtype_and_bit_pattern(tmp_path, small_chunks, dtype):
    store, kind = Store(tmp_path, durable=False), np.dtype(getattr(ml_dtypes, dtype, dtype))
    if dtype.startswith(("int4", "uint4", "int2", "uint2", "float4", "float6", "complex32")):
        kind = np.dtype("u1")
    old = np.frombuffer(noise(3 * 4096), np.uint8) & (1 if dtype == "bool" else 255)
    new = old.copy()
    new[::997] ^= 1
    new[4096:8192:2] ^= 1
    store.save("old", {"w": old.view(kind)})
    store.save("new", value := {"w": new.view(kind)}, base="old")
    assert recipes(store, "new") == [1, 1, 1]
    assert_same(store.load("new"), value)


@pytest.mark.extras
@pytest.mark.parametrize("verify", [True, "digest", False])
def test_every_way_of_reading(any_store, tmp_path, verify):
    import safetensors.numpy

    *_, value = series(any_store, 3, count=5 * MIB, dtype="float16")
    store, w = Store(any_store.location, verify=verify), value["w"]
    assert recipes(store, "v/2") == [2, 2]
    assert_same(store.load("v/2"), value)
    assert_same(store.load("v/2", mmap=True), value)
    assert_same(store.load("v/2", into={"w": np.empty_like(w), "b": weights(4)}), value)
    for index in (np.s_[5:9], np.s_[4 * MIB - 3 : 4 * MIB + 3], np.s_[::-1001]):
        assert_same(store.load_slice("v/2", "w", index), w[index].copy())
    with store.reader("v/2") as reader:
        assert_same(reader["w"], w)
    export_file(store, "v/2", tmp_path / "out.safetensors")
    assert_same(safetensors.numpy.load_file(tmp_path / "out.safetensors")["w"], w)


def test_a_value_outlives_its_base_and_travels_alone(any_store, tmp_path, small_chunks):
    store, (*_, value) = any_store, series(any_store, 4)
    store.copy("v/3", "copied")
    with store.writer("edited", source="v/3") as writer:
        store.delete("v", recursive=True)
        store.gc()
        writer["step"] = 3
    other = Store(tmp_path / "other")
    assert store.push(other).copied_names == ["copied", "edited"]
    assert store.push(other).unchanged_names == ["copied", "edited"]
    for each in (store, other):
        assert_same(each.load("copied"), value)
        assert_same(each.load("edited"), value | {"step": 3})
        assert each.check().ok and each.gc().removed_chunks == 0


def test_a_push_tells_apart_values_that_differ_only_in_their_patches(store, tmp_path, small_chunks):
    [value] = series(store, 1)
    store.push(other := Store(tmp_path / "other"))
    for each, seed in ((store, 1), (other, 2)):
        each.save("next", value | {"w": drifted(value["w"], seed)}, base="v/0")
    assert store.push(other).conflicting_names == ["next"]


def test_stats_add_up(any_store, small_chunks):
    series(any_store, 5)
    found = any_store.stats()
    assert found.logical_bytes == 5 * any_store.info("v/0").nbytes
    assert found.patch_saved_bytes > 0.7 * found.logical_bytes
    saved = found.dedup_saved_bytes + found.patch_saved_bytes + found.compression_saved_bytes
    on_disk = chunk_bytes(any_store) + sum(p.stat().st_size for p in files_in(any_store, "names"))
    assert found.logical_bytes - saved + found.overhead_bytes == found.stored_bytes == on_disk


def test_each_chunk_gets_the_patch_that_suits_it_or_none(any_store):
    old = {
        key: weights(100_000, seed) for seed, key in enumerate(["sparse", "dense", "new", "same"])
    }
    new = old | {"sparse": drifted(old["sparse"]), "dense": old["dense"] * 1.0001}
    new["new"] = weights(100_000, 9)
    any_store.save("old", old)
    before = chunk_bytes(any_store)
    any_store.save("new", new, base="old")
    assert recipes(any_store, "new") == [1, 1, 0, 0]
    assert chunk_bytes(any_store) - before < 1.45 * 400_000
    assert_same(any_store.load("new"), new)


@pytest.mark.parametrize(
    "pattern", ["w" * 7 + "m" * 60 + "w" * 6, "wm" * 30, "mwm" * 20, "mmmw" * 15]
)
def test_chunks_that_gain_are_found_among_those_that_do_not(store, small_chunks, pattern):
    old = {at: weights(1024, at) for at in range(len(pattern))}
    new = {
        at: drifted(old[at], at, 0.01) if kind == "w" else weights(1024, 99 + at)
        for at, kind in enumerate(pattern)
    }
    store.save("old", old)
    with counting_reads() as sizes:
        store.save("new", new, base="old")
    assert recipes(store, "new") == [kind == "w" for kind in pattern]
    assert len(sizes) < len(pattern) or "m" * 9 not in pattern
    assert_same(store.load("new"), new)


def test_what_differs_in_key_shape_or_dtype_is_stored_whole(store):
    store.save("old", {key: weights(100_000, seed) for seed, key in enumerate("abcd")})
    a, b, c, d = (drifted(weights(100_000, seed)) for seed in range(4))
    new = {"other": a, "b": b.reshape(2, -1), "c": c.view("i4"), "d": d}
    store.save("new", new, base="old")
    assert recipes(store, "new") == [0, 0, 0, 1]
    assert_same(store.load("new"), new)


def test_tied_and_unchanged_tensors_add_nothing(store):
    store.save("0", dict.fromkeys("ab", old := weights(100_000)))
    store.save("1", value := dict.fromkeys("ab", drifted(old)), base="0")
    store.save("2", value, base="1")
    assert (recipes(store, "2"), len(files_in(store, "chunks"))) == ([1, 1], 2)
    assert_same(store.load("2"), value)
    store.save("3", value)  # content that is there only as a recipe has no file to rest on
    assert recipes(store, "3") == [0, 0]
    assert_same(store.load("3"), value)


def test_a_recipe_is_bounded_in_length_and_in_bytes(tmp_path):
    store = Store(tmp_path, durable=False)
    values = series(store, MOST_PATCHES + 3, count=50_000, share=0.0005)
    lengths = [recipes(store, f"v/{step}")[0] for step in range(len(values))]
    assert lengths == [*range(MOST_PATCHES + 1), 2, 3]
    # The patches were merged into one, which a reader that holds the step before does not need.
    with counting_reads() as sizes:
        held = {key: each.copy() for key, each in values[MOST_PATCHES].items()}
        store.load(f"v/{MOST_PATCHES + 1}", into=held, incremental=True)
    assert_same(held, values[MOST_PATCHES + 1])
    assert len(sizes) == 1 and sizes[0] < 200
    assert_same(store.load_many(f"v/{step}" for step in range(len(values))), values)
    for step in range(4):
        value = {"w": weights(50_000, 1) * (1 + step / 10_000)}
        store.save(f"d/{step}", value, base=f"d/{step - 1}" if step else None)
    assert [recipes(store, f"d/{step}")[0] for step in range(4)] == [0, 1, 0, 1]


def test_a_full_recipe_that_has_come_back_to_its_start(store, monkeypatch):
    monkeypatch.setattr("casstore._repository.objects.patching.MOST_PATCHES", 2)
    first, _ = series(store, 2, count=50_000)
    # As on a bucket, which is not asked.
    with patch.object(Chunks, "find_files", lambda _, chunks: {chunk: {} for chunk in chunks}):
        store.save("v/2", first, base="v/1")
    store.save("v/3", last := first | {"w": drifted(first["w"], 5)}, base="v/2")
    assert (recipes(store, "v/2"), recipes(store, "v/3")) == ([2], [1])
    assert_same(store.load_many(["v/2", "v/3"]), [first, last])


def test_more_chunks_and_packs_than_are_held_at_once(store, small_chunks, monkeypatch):
    monkeypatch.setattr("casstore._repository.objects.storing._ROUND_CHUNKS", 7)
    monkeypatch.setattr("casstore._repository.objects.patching._PACK_BYTES", 200)
    monkeypatch.setattr("casstore._repository.objects.patching._HELD_BYTES", 100)
    monkeypatch.setattr("casstore._repository.objects.reading._KEPT_PACKS", 2)
    *_, value = series(store, 3, count=20 * 1024, share=0.01)
    assert recipes(store, "v/2") == [2] * 20
    snapshot = store._repository.snapshot("v/2")
    assert b"".join(read() for read in snapshot.stream(snapshot.node("w"))) == value["w"].tobytes()
    assert_same(store.load("v/2"), value)


def test_a_bad_base(store):
    save_dataset(store, "data", [1])
    for base, error in (("none", NotFoundError), ("data", UnsupportedValueError), (5, TypeError)):
        with pytest.raises(error):
            store.save("v", 0, base=base)
    assert isinstance(store.save_in_background("v", 0, base="no").exception(), NotFoundError)
    assert store.names() == ["data"]


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("harm", ["rot", "loss"])
@pytest.mark.parametrize("victim", ["whole", "pack", "manifest"])
def test_a_save_rests_on_nothing_damaged(tmp_path, verify, harm, victim):
    store = Store(tmp_path, verify=verify)
    _, value = series(store, 2, count=100_000)
    pack, whole = sorted(files_in(store, "chunks"), key=lambda path: path.stat().st_size)
    path = {"whole": whole, "pack": pack, "manifest": tmp_path / "names/v.d/1.manifest"}[victim]
    if harm == "loss" and victim != "manifest":
        path.unlink()
    else:
        flip(path, 100)
    store.save("next", value := value | {"w": drifted(value["w"], 7)}, base="v/1")
    assert recipes(store, "next") == [0]
    assert_same(Store(tmp_path).load("next"), value)


def test_any_damage_to_a_pack_is_found_and_saving_again_repairs(tmp_path, small_chunks):
    store = Store(tmp_path, durable=False)
    first, second = series(store, 2, count=2048)
    pack = min(files_in(store, "chunks"), key=lambda path: path.stat().st_size)
    reads = [
        lambda: store.load("v/1"),
        lambda: store.load_slice("v/1", "w", np.s_[:3]),
        lambda: store.load("v/1", into=first | {"w": first["w"].copy()}, incremental=True),
    ]
    for number, damaged in enumerate(damaged_forms(pack.read_bytes())):
        pack.write_bytes(damaged)
        with pytest.raises(CorruptError, match="'v/1' is damaged") as raised:
            reads[number % len(reads)]()
        assert raised.value.digest == pack.name
    assert [(each.path[13:], each.names) for each in store.check().damage] == [(pack.name, ["v/1"])]
    store.save("v/1", second, base="v/0")
    assert store.check().ok


def test_damage_under_a_patch_names_the_file_and_every_value(any_store):
    series(any_store, 3, count=100_000)
    flip(whole := max(files_in(any_store, "chunks"), key=lambda path: path.stat().st_size), 999)
    with pytest.raises(CorruptError, match=whole.name):
        any_store.load("v/2")
    assert any_store.check().damaged_names == ["v/0", "v/1", "v/2"]


def test_a_recipe_that_gives_other_content_is_damage(store):
    [value] = series(store, 1, count=100_000)
    real = engine.diff

    def with_wrong_patches(jobs, *options):
        others = [job._replace(new=drifted(job.new, 9, 0.001), is_live=False) for job in jobs]
        pairs = zip(real(jobs, *options), real(others, *options), strict=True)
        return [right._replace(patch=wrong.patch) for right, wrong in pairs]

    with patch.object(engine, "diff", with_wrong_patches):
        store.save("wrong", value | {"w": drifted(value["w"])}, base="v/0")
    with pytest.raises(CorruptError, match="'wrong' is damaged: its patches"):
        store.load("wrong")
    assert store.check().damaged_names == ["wrong"]


def test_fuzzed_recipes_never_give_wrong_data(tmp_path, small_chunks):
    store, chance = Store(tmp_path, durable=False), random.Random(0)
    *_, value = series(store, 3, count=2048)
    path, outcomes = tmp_path / "names/v.d/2.manifest", set()
    sound, manifest = path.read_bytes(), store._repository.snapshot("v/2").manifest
    head, inline = sound[: manifest.head_bytes], sound[manifest.head_bytes :]
    for _ in range(600):
        forged = mutated(head, chance, len(head) - len(manifest.recipes))
        path.write_bytes(resealed_manifest(forged) + inline)
        try:
            found = store.load("v/2")
        except CasStoreError as error:
            outcomes.add(type(error))
        else:  # a recipe that has gone leaves the chunk that it started from, which is valid too
            outcomes.add(
                found["w"].tobytes() == value["w"].tobytes() or count_of(forged, manifest) < 2
            )
    assert outcomes == {True, CorruptError}


def count_of(head, manifest):
    return int.from_bytes(head[-len(manifest.recipes) :][:4], "little")


class TestIncremental:
    @pytest.mark.parametrize("verify", [True, "digest", False])
    @pytest.mark.parametrize("held", range(4))
    def test_it_reads_only_the_patches_that_are_lacking(self, store, small_chunks, held, verify):
        values = series(store, 4)
        arrays = {key: each.copy() for key, each in values[held].items()}
        with counting_reads() as sizes:
            found = Store(store.location, verify=verify).load("v/3", into=arrays, incremental=True)
        assert_same(arrays, values[3])
        assert found["w"] is arrays["w"]
        assert len(sizes) == 3 - held and sum(sizes) < 2000

    def test_it_is_right_whatever_the_arrays_hold(self, store, small_chunks):
        values = series(store, 4)
        w = np.concatenate([values[step]["w"][1024 * step :][:1024] for step in range(4)])
        w[1030] += 1
        with counting_reads() as sizes:
            found = store.load("v/2", into={"w": w, "b": weights(4, 5)}, incremental=True)
        assert_same(found, values[2])
        assert sizes.count(4096) == 2  # the chunk that was edited, and the one from the future

    @pytest.mark.extras
    def test_strided_arrays_slices_and_torch(self, store, small_chunks):
        import torch

        old, new = (value["w"] for value in series(store, 2))
        for held, index in (
            (np.repeat(old, 2)[::2], np.s_[:]),
            (old[1000:3500].copy(), np.s_[1000:3500]),
            (torch.from_numpy(old.copy()), np.s_[:]),
        ):
            options = {"keys": ["w"], "slices": {"w": index}, "incremental": True}
            store.load("v/1", into={"w": held}, **options)
            assert_same(np.asarray(held), new[index])

    def test_it_needs_into(self, store):
        with pytest.raises(ValueError, match="needs into="):
            store.load("v", incremental=True)


def test_background_saves_wait_for_their_bases(store, small_chunks):
    values = [{"w": weights(4096)}]
    store.save_in_background("0", values[0])
    for step in range(1, 6):
        values.append({"w": drifted(values[-1]["w"], step, 0.01)})
        save = store.save if step % 2 else store.save_in_background
        save(str(step), values[-1], base=str(step - 1))
    assert recipes(store, "5") == [5] * 4
    assert_same(store.load_many(list("012345")), values)


@pytest.mark.anyio
async def test_awaited(tmp_path, small_chunks):
    async with AsyncStore(tmp_path) as store:
        await store.save("0", {"w": (w := weights(4096))})
        await store.save_in_background("1", {"w": drifted(w, 1, 0.01)}, base="0")
        await store.save("2", value := {"w": drifted(w, 2, 0.01)}, base="1")
        assert recipes(store, "2") == [2] * 4
        assert_same(await store.load("2", into={"w": w}, incremental=True), value)
