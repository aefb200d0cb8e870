import asyncio
import gc
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from casstore import AsyncStore, CorruptError, DeviceError, MismatchError, Store
from casstore._repository.objects.reading import ChunkReader
from casstore._runtime.progress import begin_stage, showing_progress
from tests.gpu.conftest import only_on_stand_in
from tests.gpu.stand_in import setting
from tests.helpers import MIB, assert_same, drifted, files_in, flip, open_descriptors, weights

pytestmark = pytest.mark.gpu

GPU = "cuda:0"


def model():
    return {
        "embedding": weights(5 * MIB + 3),
        "half": weights(MIB + 1, 1, "float16"),
        "double": weights(70_001, 2, "float64"),
        "noise": np.random.default_rng(3).integers(0, 256, 200_001, np.uint8),
        "labels": np.arange(300_001, dtype=np.uint8) // 50,
        **{f"bias{i}": weights(i * 7 + 1, i) for i in range(20)},
        "scalar": np.array(True),
        "empty": np.zeros((0, 3), np.int16),
    }


def on_host(loaded, cupy):
    assert all(type(array) is cupy.ndarray for array in loaded.values())
    return {key: array.get() for key, array in loaded.items()}


def test_raw_chunks_go_through_kvikio_straight_into_their_arrays(store, cupy, kvikio_reads):
    store.save("m", model())
    loaded = store.load("m", device=GPU)
    assert_same(on_host(loaded, cupy), model())
    assert len(kvikio_reads.addresses) == len(files_in(store, "chunks"))
    start = loaded["embedding"].data.ptr
    assert kvikio_reads.addresses[:3] == [start, start + 8 * MIB, start + 16 * MIB]


def test_compressed_chunks(tmp_path, cupy):
    store = Store(tmp_path, compression="zstd")
    store.save("m", model())
    assert {path.suffix for path in files_in(store, "chunks")} == {"", ".zst", ".planes"}
    assert_same(on_host(store.load("m", device=GPU), cupy), model())


@pytest.mark.parametrize("kind", ["compressed", "patched", "incremental", "sliced"])
def test_the_engine_decodes_in_batches(tmp_path, cupy, small_batches, engine_calls, kind):
    store, value = Store(tmp_path, compression="zstd"), weights(24 * 8192).reshape(24, -1)
    store.save("0", value)
    store.save("1", newer := drifted(value), base="0")
    name, expected, options = ("0", value, {}) if kind == "compressed" else ("1", newer, {})
    if kind == "incremental":
        options = {"into": cupy.asarray(value), "incremental": True}
    elif kind == "sliced":
        expected, options = newer[:, 1:].copy(), {"slices": {(): np.s_[:, 1:]}}
    engine_calls.clear()
    assert_same(store.load(name, device=GPU, **options).get(), expected)
    assert engine_calls["read"] == [8, 8, 8]


def test_a_batch_is_decoded_while_another_is_uploaded(tmp_path, small_batches, monkeypatch):
    from casstore._gpu.batches import Staged

    uploading, decoded, numbers = threading.Event(), threading.Event(), itertools.count()

    def read_all(*arguments, real=ChunkReader.read_all, **options):
        is_later = arguments[1] and next(numbers)
        assert not is_later or uploading.wait(60)
        real(*arguments, **options)
        if is_later:
            decoded.set()

    def upload(staged, real=Staged.upload):
        uploading.set()
        assert decoded.wait(60)
        real(staged)

    (store := Store(tmp_path, compression="zstd")).save("m", value := weights(16 * 8192))
    monkeypatch.setattr(ChunkReader, "read_all", read_all)
    monkeypatch.setattr(Staged, "upload", upload)
    assert_same(store.load("m", device=GPU).get(), value)


def test_progress_counts_each_byte_once(any_store, cupy, small_batches):
    value, counts = [weights(20 * 8192), weights(5)], []
    size = sum(array.nbytes for array in value)
    with showing_progress(lambda stage, done, total: counts.append(done)):
        any_store.save("m", list(map(cupy.asarray, value)))
        assert counts[-1] == size
        begin_stage("loading", size)
        any_store.load("m", device=GPU)
        assert counts[-1] == size


def test_loads_work_without_kvikio(store, cupy, monkeypatch):
    monkeypatch.setattr("casstore._gpu.routes.usable_kvikio", lambda: None)
    store.save("m", model())
    assert_same(on_host(store.load("m", device=GPU), cupy), model())


def test_one_bounded_window_spans_all_names(store, cupy, kvikio_reads, monkeypatch):
    monkeypatch.setattr("casstore._gpu.window.MAX_FILES", 5)
    values = [weights(20_000, seed) for seed in range(12)]
    for seed, value in enumerate(values):
        store.save(str(seed), value)
    loaded = store.load_many(map(str, range(12)), device=GPU)
    assert_same([array.get() for array in loaded], values)
    assert kvikio_reads.most_open == 5
    assert all(file.closed for file in kvikio_reads.files)


def test_small_tensors_go_up_in_one_copy(store, cupy, monkeypatch):
    from casstore._gpu.streams import Stream

    value = {i: weights(i + 1, i) for i in range(500)}
    store.save("m", value)
    store.load("m", device=GPU)
    sizes, upload = [], Stream.upload
    monkeypatch.setattr(Stream, "upload", lambda *a: sizes.append(a[2].nbytes) or upload(*a))
    assert_same(on_host(store.load("m", device=GPU), cupy), value)
    assert sum(array.nbytes for array in value.values()) in sizes
    assert len(sizes) <= 4  # the rest are the kernels' tables


def test_a_batchs_large_arrays_go_up_with_no_kernel(cupy, monkeypatch):
    from casstore._core import Request, to_device
    from casstore._gpu.kernels import Kernels

    to_device(weights(9), Request(GPU))
    monkeypatch.setattr(Kernels, "join", None)
    batch = {"x": weights(200_001), "y": weights(3), "z": weights(100_000, 1)}
    assert_same(on_host(to_device(batch, Request(GPU)), cupy), batch)


@pytest.mark.parametrize(
    "index",
    [np.s_[:], np.s_[3:50], np.s_[:, 7:30], np.s_[::-3, ::2], np.s_[9], np.s_[5, 5], np.s_[4:4]],
    ids=str,
)
def test_slices(any_store, small_chunks, index):
    value = {"chunked": weights(6000).reshape(60, 100), "inline": weights(60).reshape(10, 6)}
    any_store.save("m", value)
    for key, array in value.items():
        found = any_store.load_slice("m", key, index, device=GPU)
        assert_same(found.get(), np.asarray(array[index]))


def test_a_slice_reads_only_its_chunks(store, small_chunks):
    from blake3 import blake3

    array = weights(10 * 1024).reshape(10, 1024)
    store.save("m", array)
    needed = {blake3(row.tobytes()).hexdigest() for row in array[2:4]}
    for path in files_in(store, "chunks"):
        if path.name not in needed:
            path.unlink()
    for index in (np.s_[2:4], np.s_[2:4, 5:9]):
        assert_same(store.load_slice("m", (), index, device=GPU).get(), array[index])


def test_into_fills_the_arrays_themselves(store, cupy, kvikio_reads, monkeypatch):
    store.save("m", model())
    into = {key: cupy.empty(array.shape, array.dtype) for key, array in model().items()}
    monkeypatch.setattr(cupy, "empty", None)
    loaded = store.load("m", into=into)
    assert all(loaded[key] is into[key] for key in into)
    assert kvikio_reads.addresses[0] == into["embedding"].data.ptr
    assert_same(on_host(into, cupy), model())


def test_into_strided_and_host_arrays_together(store, cupy):
    value = {"strided": weights(60_000).reshape(200, 300), "host": weights(30_000)}
    store.save("m", value)
    into = {"strided": cupy.empty((300, 200), "float32").T, "host": np.zeros(30_000, "float32")}
    store.load("m", into=into)
    assert_same({"strided": into["strided"].get(), "host": into["host"]}, value)
    with pytest.raises(MismatchError, match="not on the device"):
        store.load("m", into=into, device=GPU)


def test_like_takes_the_device_of_each_array(store, cupy):
    value = [weights(30_000), weights(5)]
    store.save("m", value)
    gpu, host = store.load("m", like=[cupy.empty((30_000,), "float32"), value[1]])
    assert_same([gpu.get(), host], value)


def test_a_second_gpu(store, cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    store.save("m", model())
    loaded = store.load("m", device="cuda:1")
    assert {array.device.id for array in loaded.values()} == {1}
    assert cupy.cuda.runtime.getDevice() == 0
    store.save("again", loaded)
    assert_same(store.load("again"), model())


@only_on_stand_in
def test_the_second_gpu_opens_no_context_on_the_first(any_store, no_contexts):
    any_store.save("m", value := [weights(60_000).reshape(200, 300), weights(5)])
    loaded = any_store.load("m", device="cuda:1")
    asyncio.run(AsyncStore(any_store.location).load("m", into=loaded, incremental=True))
    any_store.save("strided", loaded[0].T)
    any_store.save_in_background("copied", loaded).result()
    any_store.close()
    gc.collect()
    assert setting("contexts").value == 0b10
    assert_same(any_store.load_many(["strided", "copied"]), [value[0].T, value])


def test_a_gpu_that_is_not_there(store):
    store.save("m", weights(5))
    with pytest.raises(DeviceError, match="no cuda:99"):
        store.load("m", device="cuda:99")


DAMAGE = {
    "flipped": lambda path: flip(path, path.stat().st_size // 2),
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "missing": lambda path: path.unlink(),
}


def assert_each_chunk_is_checked(store, damage):
    store.save("m", [weights(2 * MIB + 9), weights(50_000, 1), weights(MIB, 2)])
    store.load("m", device=GPU)
    descriptors = open_descriptors()
    for path in files_in(store, "chunks"):
        sound = path.read_bytes()
        DAMAGE[damage](path)
        with pytest.raises(CorruptError, match=f"'m' is damaged.*{path.stem}"):
            store.load("m", device=GPU)
        path.write_bytes(sound)
    assert open_descriptors() == descriptors


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_raw_chunks(store, damage):
    assert_each_chunk_is_checked(store, damage)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_compressed_chunks(tmp_path, damage):
    assert_each_chunk_is_checked(Store(tmp_path, compression="zstd"), damage)


@pytest.mark.parametrize("damage", ["cut short", "missing"])
def test_a_file_that_changes_just_before_kvikio_opens_it(store, monkeypatch, damage):
    import kvikio

    store.save("m", weights(5 * MIB))
    victim, real = files_in(store, "chunks")[1], kvikio.CuFile

    def open_late(path, flags):
        if path == str(victim):
            DAMAGE[damage](victim)
        return real(path, flags)

    monkeypatch.setattr(kvikio, "CuFile", open_late)
    with pytest.raises(CorruptError, match=victim.name):
        store.load("m", device=GPU)


def test_verify_false_hashes_nothing(store):
    store.save("m", np.zeros(MIB, np.uint8))
    flip(files_in(store, "chunks")[0], 5)
    assert Store(store.location, verify=False).load("m", device=GPU).get().nonzero()[0] == [5]


def test_running_out_of_memory_is_a_device_error_and_starts_no_read(
    store, cupy, kvikio_reads, monkeypatch
):
    store.save("m", model())
    empty = cupy.empty
    with monkeypatch.context() as patch:
        patch.setattr(cupy, "empty", lambda s, d: empty((1 << 42,) if d == "float64" else s, d))
        with pytest.raises(DeviceError, match="out of memory"):
            store.load("m", device=GPU)
    assert kvikio_reads.addresses == []
    assert_same(on_host(store.load("m", device=GPU), cupy), model())


def test_a_failure_in_mid_read_leaves_nothing_in_flight(store, cupy, kvikio_reads, monkeypatch):
    from casstore._gpu.streams import Stream

    def fail(*_, **__):
        raise RuntimeError("cudaErrorLaunchFailure: unspecified launch failure")

    store.save("m", model())
    store.load("m", device=GPU)
    with monkeypatch.context() as patch:
        patch.setattr(Stream, "scratch", fail)
        with pytest.raises(DeviceError, match="cuda:0 failed"):
            store.load("m", device=GPU)
    assert all(file.closed for file in kvikio_reads.files)
    assert_same(on_host(store.load("m", device=GPU), cupy), model())


def test_many_threads_and_tasks_at_once(any_store, cupy):
    values = [{"w": weights(MIB, seed), "b": weights(9, seed)} for seed in range(8)]
    for seed, value in enumerate(values):
        any_store.save(str(seed), value)

    async def gather():
        store = AsyncStore(any_store.location)
        return await asyncio.gather(*(store.load(str(i), device=GPU) for i in range(8)))

    with ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(lambda i: any_store.load(str(i), device=GPU), range(8)))
    for loaded in (threaded, asyncio.run(gather())):
        assert_same([on_host(value, cupy) for value in loaded], values)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_use_spawn(store):
    store.save("m", weights(MIB))
    store.load("m", device=GPU)
    if (child := os.fork()) == 0:
        try:
            store.load("m", device=GPU)
        except DeviceError as error:
            os._exit(0 if "spawn" in str(error) and store.load("m").size == MIB else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
