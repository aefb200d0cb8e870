"""What values can do on the host, on CuPy's arrays."""

import asyncio

import ml_dtypes
import numpy as np
import pytest

from casstore import AsyncStore, CorruptError, UnsupportedValueError
from casstore._format.dtypes import ITEM_BYTES
from tests.helpers import assert_same, drifted, files_in, flip, noise, series, weights

pytestmark = pytest.mark.gpu

GPU = "cuda:0"
OF_TORCH = ("bits", "complex32", "float4_e2m1fn_x2")
NUMPY_DTYPES = [name for name in ITEM_BYTES if not name.startswith(OF_TORCH)]


def of_dtype(name):
    """One array of two chunks, a small one and an empty one."""
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    mask = 1 if name == "bool" else 3 if name[-1] in "24" and dtype.itemsize == 1 else 255
    mask = 15 if name.startswith(("float4", "float6")) else mask
    contents = (np.frombuffer(noise(size), np.uint8) & mask for size in (4160, 64, 0))
    return [content.view(dtype).reshape(-1, 2) for content in contents]


def seen_by_another_stream(cupy, arrays):
    with cupy.cuda.Stream(non_blocking=True):
        return [array.get() for array in arrays]


def test_every_dtype_arrives_and_leaves_bit_for_bit_or_is_refused(store, small_chunks):
    refused = []
    for name in NUMPY_DTYPES:
        store.save("v", value := of_dtype(name))
        try:
            loaded = store.load("v", device=GPU)
        except UnsupportedValueError as error:
            assert f"CuPy has no {name}: use framework=" in str(error)
            refused.append(name)
            continue
        store.save("again", [*loaded, loaded[0].T])
        assert_same(store.load("again"), [*value, value[0].T])
    assert "float8_e4m3b11fnuz" in refused
    assert all(hasattr(ml_dtypes, name) for name in refused)


def test_into_has_filled_strided_arrays_when_it_returns(store, cupy):
    store.save("v", value := [weights(60_000).reshape(200, 300), weights(6).reshape(2, 3)])
    into = [cupy.empty(array.shape[::-1], "float32").T for array in value]
    store.load("v", into=into)
    assert_same(seen_by_another_stream(cupy, into), value)


def test_tied_arrays_share_memory_again_and_again(store, cupy):
    host = weights(60_000).reshape(200, 300)
    base = cupy.asarray(host)
    loaded = [base, base.T, base[50:, ::-2]]
    for _ in range(2):
        store.save("v", loaded)
        loaded = store.load("v", device=GPU, tied=True)
        assert [array.data.ptr - loaded[0].data.ptr for array in loaded] == [0, 0, 61_196]
        assert_same(seen_by_another_stream(cupy, loaded), [host, host.T, host[50:, ::-2]])
    assert len({array.data.ptr for array in store.load("v", device=GPU)}) == 3


@pytest.mark.parametrize("held_step", [0, 1, 2])
def test_an_incremental_load_needs_only_the_patches_that_the_arrays_lack(
    any_store, cupy, small_chunks, held_step
):
    values = series(any_store, 3)
    for chunk in any_store._repository.snapshot("v/0").manifest.chunks:
        next(path for path in files_in(any_store, "chunks") if chunk.digest in path.name).unlink()
    held = {key: cupy.asarray(array) for key, array in values[held_step].items()}
    any_store.load("v/2", into=held, incremental=True)
    assert_same(seen_by_another_stream(cupy, held.values()), list(values[2].values()))


def test_an_incremental_load_reads_the_chunks_that_differ(store, cupy, small_chunks, kvikio_reads):
    store.save("v", value := weights(8 * 1024))
    held = cupy.asarray(value)
    held[5000:5001] = 7  # still queued when the load starts
    store.load("v", into=held, incremental=True)
    assert kvikio_reads.addresses == [held.data.ptr + 4 * 4096]
    assert_same(held.get(), value)


def test_an_incremental_load_mends_arrays_that_hold_no_step(store, cupy, small_chunks):
    *_, value = series(store, 3)
    held = {key: cupy.asarray(drifted(array, 9, 0.5)) for key, array in value.items()}
    store.load("v/2", into=held, incremental=True)
    assert_same([array.get() for array in held.values()], list(value.values()))


def test_an_incremental_load_notices_damage(store, cupy, small_chunks, monkeypatch):
    from casstore._gpu.streams import Stream

    def upload(stream, target, data, real=Stream.upload):
        if data.nbytes % 4096 == 0:  # whole chunks, and not a kernel's table
            data[0] ^= 1
        real(stream, target, data)

    def follow():
        held = {key: cupy.asarray(array) for key, array in first.items()}
        store.load("v/1", into=held, incremental=True)

    first, _ = series(store, 2)
    with monkeypatch.context() as patch, pytest.raises(CorruptError, match="patched.*on cuda:0"):
        patch.setattr(Stream, "upload", upload)
        follow()
    for path in files_in(store, "chunks"):
        flip(path, 9)
    with pytest.raises(CorruptError):
        follow()


def test_a_writer_takes_pieces_from_the_gpu_and_a_reader_puts_them_there(any_store, cupy):
    value = {"large": weights(60_000).reshape(200, 300), "small": weights(6)}
    with any_store.writer("v") as writer:
        for key, array in value.items():
            writer[key] = resident = cupy.asarray(array.T.copy()).T
            resident[...] = 0  # a piece is the writer's own once it is set
            cupy.cuda.get_current_stream().synchronize()
    with any_store.reader("v") as reader:
        found = [reader.load(key, device=GPU) for key in reader]
        found.append(reader.load_slice("large", np.s_[3:9, ::2], device=GPU))
    assert_same(seen_by_another_stream(cupy, found), [*value.values(), value["large"][3:9, ::2]])


def test_an_awaited_writer_waits_for_the_callers_stream(store, cupy):
    async def write_and_read():
        awaited = AsyncStore(store.location)
        async with awaited.writer("v") as writer:
            for key, array in value.items():
                await writer.set(key, cupy.asarray(array))
        async with awaited.reader("v") as reader:
            return [await reader.load(key, device=GPU) for key in value]

    value = {"large": weights(60_000), "small": weights(6)}
    with cupy.cuda.Stream(non_blocking=True):
        found = asyncio.run(write_and_read())
    assert_same(seen_by_another_stream(cupy, found), list(value.values()))
