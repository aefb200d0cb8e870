import gc
import itertools

import numpy as np
import pytest

from casstore import DeviceError, Store
from tests.gpu.conftest import only_on_stand_in
from tests.gpu.stand_in import setting
from tests.helpers import MIB, assert_same, drifted, files_in, weights

pytestmark = pytest.mark.gpu


def test_gpu_arrays_make_the_same_chunks_as_host_arrays(any_store, cupy):
    value = {"w": weights(5 * MIB + 1), "b": weights(9), "none": weights(0), "one": np.array(3)}
    any_store.save("gpu", {key: cupy.asarray(array) for key, array in value.items()})
    chunks = files_in(any_store, "chunks")
    assert_same(any_store.load("gpu"), value)
    any_store.save("host", value)
    assert files_in(any_store, "chunks") == chunks


def test_patches_are_saved_from_the_device_and_loaded_onto_it(any_store, cupy):
    steps = [weights(3 * MIB)]
    steps += [drifted(steps[0]), drifted(drifted(steps[0]), 1)]
    any_store.save("0", cupy.asarray(steps[0]))
    any_store.save("1", cupy.asarray(steps[1]), base="0")
    any_store.save_in_background("2", cupy.asarray(steps[2]), base="1").result()
    assert any_store.stats().patch_saved_bytes > 23 * MIB
    assert_same(any_store.load("2", device="cuda:0").get(), steps[2])
    part = any_store.load_slice("2", (), np.s_[5::1000], device="cuda:0")
    assert_same(part.get(), steps[2][5::1000].copy())
    any_store.load("2", into=(held := cupy.asarray(steps[1])), incremental=True)
    assert_same(held.get(), steps[2])


def test_bytes_that_change_on_their_way_from_the_device_are_not_stored(store, cupy, monkeypatch):
    from casstore._gpu.streams import Stream

    def download(stream, out, source, real=Stream.download):
        real(stream, out, source)
        if out.nbytes == 4 * MIB:
            out[5] ^= 1

    monkeypatch.setattr(Stream, "download", download)
    with pytest.raises(DeviceError, match="corrupted while it was copied"):
        store.save("gpu", cupy.asarray(weights(MIB)))
    assert store.names() == files_in(store, "chunks") == []


@pytest.mark.parametrize("in_background", [False, True])
def test_the_engine_writes_in_batches(any_store, cupy, small_batches, engine_calls, in_background):
    value = [weights(20 * 8192), weights(4 * 8192, 1)]
    resident = list(map(cupy.asarray, value))
    if in_background:
        any_store.save_in_background("v", resident).result()
    else:
        any_store.save("v", resident)
    assert engine_calls == {"write": [8, 8, 8]}  # and the host hashes nothing twice
    assert_same(any_store.load("v"), value)


def test_chunks_that_repeat_across_batches(any_store, cupy, small_batches):
    any_store.save("0", cupy.asarray(value := np.tile(weights(3 * 8192), 10)))
    assert len(files_in(any_store, "chunks")) == 3
    any_store.save("1", cupy.asarray(newer := np.tile(drifted(value[: 3 * 8192]), 10)), base="0")
    assert_same(any_store.load_many(["0", "1"]), [value, newer])
    assert any_store.check().ok


def damage_copies(monkeypatch, which):
    """Flip a bit in the copies of chunks to the host whose numbers are in `which`."""
    from casstore._gpu.streams import Stream

    numbers = itertools.count()

    def copy(stream, target, source, size, real=Stream.copy):
        real(stream, target, source, size)
        if size >= 32 << 10 and target == stream.host(1).ctypes.data and next(numbers) in which:
            stream.wait()
            stream.host(size)[5] ^= 1

    monkeypatch.setattr(Stream, "copy", copy)


@pytest.mark.parametrize("has_kernels", [True, False])
def test_a_damaged_copy_in_a_batch_is_made_again(
    store, cupy, small_batches, monkeypatch, has_kernels
):
    if not has_kernels:
        monkeypatch.setattr("casstore._gpu.kernels._tested", {0: None})
    # Without kernels, the first copy is only for comparison. Then damage the one that is stored.
    damage_copies(monkeypatch, range(1) if has_kernels else range(1, 3))
    store.save("v", cupy.asarray(value := weights(8 * 8192)))
    assert_same(store.load("v"), value)


def test_a_batch_whose_copies_are_always_damaged_is_refused(
    store, cupy, small_batches, monkeypatch
):
    damage_copies(monkeypatch, range(99))
    with pytest.raises(DeviceError, match="corrupted while it was copied"):
        store.save("v", cupy.asarray(weights(8 * 8192)))
    assert store.names() == []


def test_a_save_may_be_the_first_use_of_the_kernels(store, cupy, monkeypatch):
    monkeypatch.setattr("casstore._gpu.kernels._tested", {})
    store.save("v", cupy.asarray(weights(MIB)))
    assert_same(store.load("v"), weights(MIB))


def test_strided_arrays(store, cupy, small_chunks):
    array = weights(7 * 50 * 33).reshape(7, 50, 33)
    resident = cupy.asarray(array)
    store.save("v", [resident.T, resident[:, ::-2, 1:], resident[0, :3, :3].T])
    assert_same(store.load("v"), [array.T, array[:, ::-2, 1:], array[0, :3, :3].T])


def test_an_array_changed_in_mid_save_still_gives_sound_chunks(store, cupy, monkeypatch):
    from casstore._gpu.streams import Stream

    array, download = cupy.asarray(weights(5 * MIB)), Stream.download

    def download_then_change(stream, out, source):
        download(stream, out, source)
        array[...] = float(np.random.default_rng().random())
        cupy.cuda.get_current_stream().synchronize()

    monkeypatch.setattr(Stream, "download", download_then_change)
    store.save("v", array)
    assert store.check().ok


@pytest.mark.parametrize("room", ["on the device", "only on the host"])
def test_a_background_save_keeps_the_values_of_its_call(tmp_path, cupy, monkeypatch, room):
    from casstore._repository import locks

    if room == "only on the host":
        monkeypatch.setattr(cupy.cuda.runtime, "memGetInfo", lambda: (MIB, MIB))
    store = Store(tmp_path)
    value = [weights(3 * MIB), weights(9), weights(90_000).reshape(300, 300)]
    resident = [cupy.asarray(value[0]), cupy.asarray(value[1]), cupy.asarray(value[2].T.copy()).T]
    with locks.collecting(store._repository.local, 1):  # keeps the save from getting far
        future = store.save_in_background("v", resident)
        for array in resident:
            array[...] = 0
        cupy.cuda.get_current_stream().synchronize()
    future.result()
    assert_same(store.load("v"), value)


@only_on_stand_in
def test_dropping_a_copy_on_the_second_gpu_opens_no_context_on_the_first(store, no_contexts):
    from casstore._core import Flattened
    from casstore._values.copies import private_copy

    store.save("v", weights(50_000))
    copy = private_copy(Flattened.of(store.load("v", device="cuda:1")))
    assert [source.device for source in copy.sources.values()] == [1]
    del copy
    gc.collect()
    assert setting("contexts").value == 0b10
