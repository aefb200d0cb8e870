import asyncio
import gc
import warnings

import numpy as np
import pytest

from casstore import AsyncStore
from tests.gpu import stand_in
from tests.gpu.conftest import ON_STAND_IN, only_on_stand_in
from tests.helpers import MIB, assert_same, noise, raw_bytes

pytestmark = pytest.mark.gpu

GPU = "cuda:0"
LARGE = MIB // 4 if ON_STAND_IN else 5 * MIB


def keep_busy(torch):
    torch.cuda._sleep(300_000_000)


def seen_by_another_stream(torch, tensor):
    with torch.cuda.stream(torch.cuda.Stream()):
        return tensor.cpu()


def test_every_dtype_arrives_and_leaves_bit_for_bit(store, torch, small_chunks):
    from casstore._values.adapters.for_torch import _DTYPES

    def of(dtype, size):
        content = np.frombuffer(noise(size), np.uint8) & (1 if dtype == torch.bool else 255)
        return torch.tensor(content).view(dtype)

    def bits(tensors):
        return [(each.dtype, each.view(torch.uint8).cpu().numpy().tobytes()) for each in tensors]

    store.save("v", value := [of(each, size) for each in _DTYPES.values() for size in (4160, 64)])
    loaded = store.load("v", device=GPU)
    assert all(tensor.is_cuda for tensor in loaded)
    store.save("again", loaded)
    assert bits(loaded) == bits(store.load("again")) == bits(value)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_into_has_filled_strided_tensors_when_it_returns(store, torch, dtype):
    store.save("v", value := torch.randn(300, 400).to(getattr(torch, dtype)))
    into = torch.empty((400, 300), dtype=value.dtype, device=GPU).T
    store.load("v", into=into)
    assert raw_bytes(seen_by_another_stream(torch, into)) == raw_bytes(value)


@pytest.mark.parametrize("awaited", [False, True])
def test_into_has_filled_an_object_when_it_returns(store, torch, awaited):
    class Tagged(torch.Tensor):
        pass

    with torch.serialization.safe_globals([Tagged]), torch.cuda.stream(torch.cuda.Stream()):
        store.save("v", (value := torch.randn(50_000)).as_subclass(Tagged))
        memory = torch.zeros(50_000, device=GPU)
        if awaited:
            asyncio.run(AsyncStore(store.location).load("v", into=memory.as_subclass(Tagged)))
        else:
            store.load("v", into=memory.as_subclass(Tagged))
    assert_same(seen_by_another_stream(torch, memory), value)


def test_tied_tensors_share_memory_on_the_gpu(store, torch):
    base = torch.randn(300, 200, device=GPU)
    store.save("v", value := [base, base, base.T, base[100:, ::2]])
    loaded = store.load("v", device=GPU, tied=True)
    assert len({tensor.untyped_storage().data_ptr() for tensor in loaded}) == 1
    assert all(tensor.is_cuda for tensor in loaded)
    assert_same([seen_by_another_stream(torch, tensor) for tensor in loaded], value)


@pytest.mark.parametrize("broken", ["runtime.getDeviceCount", "Stream.synchronize"])
def test_saves_go_on_with_one_warning_if_cupy_cannot_run(store, torch, cupy, monkeypatch, broken):
    def fail(*_, **__):
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr("casstore._gpu.devices._cupy_runs", {})
    monkeypatch.setattr("casstore._gpu.devices._warned", {})
    owner, name = broken.split(".")
    monkeypatch.setattr(getattr(cupy.cuda, owner), name, fail)
    value = [torch.randn(300, 300, device=GPU).T for _ in range(8)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        store.save("v", value)
        store.save_in_background("w", value).result()
    (warning,) = [str(each.message) for each in caught if each.category is RuntimeWarning]
    assert "CuPy cannot use cuda:0" in warning and "InsufficientDriver" in warning
    assert_same(store.load_many(["v", "w"]), [value, value])


@pytest.mark.filterwarnings("ignore:CuPy cannot use", "ignore:torch.distributed is")
@pytest.mark.parametrize("cupy_runs", [True, False])
def test_dcp_saves_and_loads_whether_or_not_cupy_runs(store, torch, cupy, monkeypatch, cupy_runs):
    import torch.distributed.checkpoint as dcp

    from casstore.integrations.torch import StorageReader, StorageWriter

    def fail():
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr("casstore._gpu.devices._cupy_runs", {})
    if not cupy_runs:
        monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", fail)
    value, state = torch.rand(50_000), {"w": torch.empty(50_000, device=GPU)}
    dcp.save({"w": value.to(GPU)}, storage_writer=StorageWriter(store, "c"), no_dist=True)
    dcp.load(state, storage_reader=StorageReader(store, "c"), no_dist=True)
    assert_same(state["w"].cpu(), value)


@only_on_stand_in
def test_tensors_on_the_second_gpu_open_no_context_on_the_first(store, torch, no_contexts):
    store.save("v", value := [torch.randn(300, 200), torch.randn(5)])
    loaded = asyncio.run(AsyncStore(store.location).load("v", device="cuda:1"))
    store.load("v", into=[loaded[0].view(200, 300).T, loaded[1]])
    store.save_in_background("w", [loaded[0].view(200, 300).T, loaded[1]]).result()
    gc.collect()
    assert stand_in.setting("contexts").value == 0b10
    assert_same(store.load("w"), value)


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("size", [100, LARGE])
def test_work_queued_on_the_callers_stream_comes_first(store, torch, awaited, size):
    def call(method, *arguments, **options):
        if not awaited:
            return getattr(store, method)(*arguments, **options)
        return asyncio.run(getattr(AsyncStore(store.location), method)(*arguments, **options))

    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(size, device=GPU)
        keep_busy(torch)
        tensor.fill_(1)
        call("save", "v", tensor)
        assert store.load("v").eq(1).all()

        keep_busy(torch)
        tensor.fill_(2)
        call("load", "v", into=tensor)
        assert tensor.eq(1).all()

        keep_busy(torch)
        tensor.fill_(3)
        del tensor  # the allocator hands this block out again while the fill is still queued
        assert call("load", "v", device=GPU).eq(1).all()

        tensor = torch.zeros(size, device=GPU)
        keep_busy(torch)
        tensor.fill_(4)
        future = store.save_in_background("v", tensor)
        tensor.fill_(5)
    future.result()
    assert store.load("v").eq(4).all()


def test_torch_views(store, torch):
    base = torch.randn(1100, 1000, dtype=torch.complex64, device=GPU)
    value = [
        base.T,
        base.conj(),
        base.conj().imag,
        base[3:, ::2],
        base[0, 0],
        base.real.bfloat16().T,
    ]
    store.save("v", value)
    assert_same(store.load("v", device=GPU), value)


def test_torch_saves_need_no_cupy(store, torch, monkeypatch):
    monkeypatch.setattr("casstore._gpu.devices.optional_module", lambda name: None)
    monkeypatch.setattr("casstore._gpu.save.copy_stream", None)
    store.save("v", value := torch.randn(300, 1000, device=GPU).bfloat16().T)
    store.save_in_background("w", value).result()
    assert_same(store.load_many(["v", "w"]), [value, value])


def test_torch_batches_on_the_consumers_stream(store, torch):
    from casstore.datasets import Dataset, save_dataset

    images = torch.randn(40, 3000)
    save_dataset(store, "d", zip(images, range(40), strict=True))
    with torch.cuda.stream(torch.cuda.Stream()):
        batches = [(x * 1, y * 1) for x, y in Dataset(store, "d").batches(8, device=GPU)]
        assert all(x.is_cuda and y.is_cuda for x, y in batches)
        assert_same(torch.cat([x for x, _ in batches]), images)
