"""The way that raw chunks take, which only the stand-in's driver and cuFile can tell."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from casstore._gpu import diagnosis, routes
from casstore._runtime import page_cache
from casstore.datasets import CachedDataset, Dataset, save_dataset
from tests.gpu.conftest import only_on_stand_in
from tests.gpu.stand_in import setting
from tests.helpers import assert_same, files_in, weights

pytestmark = [pytest.mark.gpu, only_on_stand_in]

GPU = "cuda:0"
CHUNKS = 20
VALUE = weights(CHUNKS * 8192)


@pytest.fixture(autouse=True)
def kvikio(store, cupy, monkeypatch):
    """As it is when a program starts."""
    import kvikio.defaults

    monkeypatch.setattr("casstore._core.Transaction.CHUNK_BYTES", 32 << 10)
    monkeypatch.setattr(routes, "_NVIDIA_FS", os.path.join(store.location, "no such device"))
    store.save("v", VALUE)
    for name in ("copies_started", "files_registered", "cufile_reads", "stalls", "default_waits"):
        setting(name).value = 0
    with kvikio.defaults.set("compat_mode", kvikio.CompatMode.AUTO):
        yield kvikio
    setting("training").value = 0


def route_of(store):
    """Load, and say which way all chunks took."""
    counters = {"compat mode": setting("copies_started"), "cuFile": setting("cufile_reads")}
    for counter in counters.values():
        counter.value = 0
    assert_same(store.load("v", device=GPU).get(), VALUE)
    taken = {name: counter.value for name, counter in counters.items() if counter.value}
    assert list(taken.values()) in ([], [CHUNKS])
    return next(iter(taken), "casstore's own streams")


def reported(topic):
    return next(each.state for each in diagnosis.examine() if each.topic == topic)


@pytest.mark.parametrize(
    ("nvidia_fs", "variable", "mode", "route", "report"),
    [
        (False, None, "AUTO", "compat mode", "compat mode"),
        (True, None, "AUTO", "cuFile", "cuFile, with GPUDirect"),
        (False, "AUTO", "AUTO", "cuFile", "cuFile, with no nvidia-fs"),
        (False, None, "OFF", "cuFile", "cuFile, with no nvidia-fs"),
        (True, "ON", "ON", "compat mode", "compat mode"),
    ],
)
def test_the_mode_follows_the_user_and_then_nvidia_fs_and_doctor_reports_it(
    store, kvikio, monkeypatch, nvidia_fs, variable, mode, route, report
):
    if nvidia_fs:
        monkeypatch.setattr(routes, "_NVIDIA_FS", os.devnull)
    if variable:  # kvikio has read it when it was imported
        monkeypatch.setenv("KVIKIO_COMPAT_MODE", variable)
    kvikio.defaults.set("compat_mode", kvikio.CompatMode[mode])
    assert route_of(store) == route
    assert setting("files_registered").value == (CHUNKS if route == "cuFile" else 0)
    assert reported("reads").startswith(report)


def test_the_mode_is_chosen_again_after_a_programs_own_block(store, kvikio):
    with kvikio.defaults.set("compat_mode", kvikio.CompatMode.OFF):
        assert route_of(store) == "cuFile"
    assert route_of(store) == "compat mode"


def test_a_variable_chooses_the_route(store, monkeypatch):
    monkeypatch.setenv(routes.SETTING, "streams")
    assert route_of(store) == "casstore's own streams"
    assert reported("reads").startswith("casstore's own streams")
    monkeypatch.setenv(routes.SETTING, "kvikio")
    setting("training").value = 1
    assert route_of(store) == "compat mode"
    assert setting("stalls").value == CHUNKS  # kvikio's streams really are blocking ones
    monkeypatch.setenv(routes.SETTING, "fast")
    with pytest.raises(ValueError, match="CASSTORE_GPU_READS must be 'kvikio' or 'streams'"):
        store.load("v", device=GPU)
    assert reported("reads") == "refused"


def test_nothing_stalls_a_training_step(store):
    items = CachedDataset(store, "c", [50_000], weights, fingerprint=1, device=GPU)
    save_dataset(store, "d", VALUE.reshape(4, -1))
    setting("training").value = 1
    assert route_of(store) == "casstore's own streams"
    with ThreadPoolExecutor(1) as prefetcher:
        found = list(prefetcher.map(items.__getitem__, [0, 0]))
    found += Dataset(store, "d").batches(4, device=GPU)
    store.save_in_background("w", found).result()
    assert_same(store.load("w"), [weights(50_000), weights(50_000), VALUE.reshape(4, -1)])
    assert setting("stalls").value == 0


def test_a_prefetch_keeps_off_kvikio_though_the_step_ends_while_it_waits(store, cupy):
    cupy.zeros(9, "uint8")
    with ThreadPoolExecutor(1) as prefetcher:
        assert prefetcher.submit(route_of, store).result() == "casstore's own streams"
    cupy.zeros(9, "uint8")
    assert route_of(store) == "compat mode"  # the main thread's own work is no training step


def test_cufile_is_not_used_beside_a_training_step(store, monkeypatch):
    monkeypatch.setattr(routes, "_NVIDIA_FS", os.devnull)
    setting("training").value = 1
    store.load("v", device=GPU)
    assert setting("default_waits").value == 1  # for the caller's stream, before the first read
    assert route_of(store) == "casstore's own streams"
    assert setting("stalls").value == 0
    monkeypatch.setenv(routes.SETTING, "kvikio")
    assert route_of(store) == "cuFile"
    assert setting("default_waits").value > CHUNKS  # kvikio really does wait before each read


def test_a_prefetch_leaves_kvikio_when_training_begins(store, kvikio_reads, monkeypatch):
    from casstore._gpu.window import Window

    def read_then_train(*arguments, read=Window.read):
        read(*arguments)
        setting("training").value = 1

    monkeypatch.setattr(Window, "read", read_then_train)
    store.save("long", value := weights(100 * 8192))
    with ThreadPoolExecutor(1) as prefetcher:
        assert_same(prefetcher.submit(store.load, "long", device=GPU).result().get(), value)
    assert 0 < len(kvikio_reads.addresses) <= 64


@pytest.mark.parametrize("is_cold", [True, False])
@pytest.mark.parametrize("route", ["compat mode", "cuFile"])
def test_cold_chunks_are_prefetched_unless_the_reads_skip_the_page_cache(
    store, monkeypatch, route, is_cold
):
    if route == "cuFile":
        monkeypatch.setattr(routes, "_NVIDIA_FS", os.devnull)
    asked = []
    monkeypatch.setattr(page_cache, "cached_bytes", lambda fd, at, size: 0 if is_cold else size)
    monkeypatch.setattr(os, "posix_fadvise", lambda fd, *_: asked.append(os.fstat(fd).st_ino))
    assert route_of(store) == route
    chunks = [path.stat().st_ino for path in files_in(store, "chunks")]
    assert sorted(asked) == (sorted(chunks) if is_cold and route != "cuFile" else [])


def test_doctor_counts_all_pinned_memory(store, kvikio, cupy):
    setting("copy_delay_us").value = 20_000  # so that each of kvikio's threads needs a buffer
    try:
        assert route_of(store) == "compat mode"
    finally:
        setting("copy_delay_us").value = 0
    own, in_kvikio = (int(n) << 20 for n in re.findall(r"(\d+) MiB", reported("pinned memory")))
    assert 0 < setting("pinned_bytes").value <= in_kvikio
    assert sum(each.size for each in cupy._pinned if each.device_id == 0) <= own
