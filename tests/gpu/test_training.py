"""What a training job does to a GPU: it reserves nearly all memory, and it captures graphs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from casstore import CorruptError, Store
from casstore._repository import locks
from casstore.datasets import Dataset, save_dataset
from tests.gpu.conftest import ON_STAND_IN, only_on_stand_in
from tests.gpu.stand_in import setting
from tests.helpers import MIB, assert_same, files_in, flip

pytestmark = pytest.mark.gpu

GPU = "cuda:0"


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    """casstore has no streams, scratch memory or kernels yet."""
    for name in ("streams._pools", "kernels._tested", "devices._cupy_runs"):
        monkeypatch.setattr(f"casstore._gpu.{name}", {})


@contextmanager
def all_memory_reserved(torch, cupy, kinds):
    if ON_STAND_IN:
        cupy.exhausted.update(kinds)
    else:
        held = []
        for size in (1024 * MIB, 32 * MIB, MIB):
            try:
                while True:
                    held.append(torch.empty(size, dtype=torch.uint8, device=GPU))
            except torch.cuda.OutOfMemoryError:
                pass
        del held  # torch keeps the memory for itself
    try:
        yield
    finally:
        cupy.exhausted.clear() if ON_STAND_IN else torch.cuda.empty_cache()


LACKS = [["memory"], ["modules"], ["memory", "modules", "streams", "pinned"]]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kinds", LACKS if ON_STAND_IN else LACKS[:1], ids="+".join)
def test_all_works_while_torch_has_reserved_the_memory(any_store, torch, cupy, kinds):
    from casstore._gpu.diagnosis import examine

    store, changed = any_store, torch.randn(100_000)
    value = [changed, torch.randn(200, 300).T, torch.randn(30_000), torch.randn(5), torch.randn(7)]
    resident = [tensor.to(GPU) for tensor in value]
    save_dataset(store, "d", images := torch.randn(4, 300))
    with all_memory_reserved(torch, cupy, kinds):
        store.save("0", resident)
        assert_same(store.load("0"), value)
        held = store.load("0", device=GPU)
        assert_same(held, value)
        changed[::1000] = 1
        store.save_in_background("1", [changed.to(GPU), *resident[1:]], base="0").result()
        store.load("1", into=held, incremental=True)
        assert_same(held, value)
        assert_same(next(iter(Dataset(store, "d").batches(4, device=GPU))), images)
    assert {each.topic: each.state for each in examine()}[GPU].endswith("hashing on the device")


@only_on_stand_in
def test_a_load_with_no_free_memory_still_checks_what_landed(store, torch, cupy):
    store.save("v", torch.randn(100_000))
    flip(files_in(store, "chunks")[0], 5)
    with all_memory_reserved(torch, cupy, ["memory"]), pytest.raises(CorruptError, match=GPU):
        store.load("v", device=GPU)


@contextmanager
def capturing(torch):
    """Capture a graph in torch's default mode, and fail if the block has invalidated it."""
    if ON_STAND_IN:
        setting("capturing").value, setting("captures_broken").value = 1, 0
        try:
            yield
        finally:
            setting("capturing").value = 0
        assert setting("captures_broken").value == 0
        return
    counter, graph = torch.zeros(1, device=GPU).add_(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter.add_(1)
        yield
    graph.replay()
    assert counter.item() == 2


@pytest.mark.parametrize("sizes", [[50_000], [50_000, 60_000, 5]], ids=["alone", "batch"])
def test_a_background_save_runs_during_a_capture(tmp_path, torch, sizes):
    store, value = Store(tmp_path), [torch.randn(size) for size in sizes]
    with ExitStack() as collection:
        collection.enter_context(locks.collecting(store._repository.local, 1))  # the save waits
        future = store.save_in_background("v", [tensor.to(GPU) for tensor in value])
        with capturing(torch):
            collection.close()
            future.result()
            store.close()
    assert_same(Store(tmp_path).load("v"), value)


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_batches_are_prefetched_during_a_capture(store, torch, framework):
    save_dataset(store, "d", images := torch.randn(8, 300))
    epoch = Dataset(store, "d").batches(2, device=GPU, framework=framework)
    with ThreadPoolExecutor(1) as consumer, capturing(torch):
        batches = consumer.submit(list, epoch).result()
    found = [torch.tensor(b.get()) if framework == "cupy" else b.cpu() for b in batches]
    assert_same(torch.cat(found), images)


@only_on_stand_in
def test_the_callers_capture_mode_is_restored(store, torch):
    store.save("v", torch.randn(50_000, device=GPU))
    with pytest.raises(RuntimeError, match="StreamCaptureUnsupported"), capturing(torch):
        torch.cuda.synchronize()
