"""These tests run on a real GPU. Without one, `tests/test_gpu_stand_in.py` runs most of them."""

import gc
import os
from collections import defaultdict
from functools import cache, partial

import pytest

from casstore import DeviceError
from casstore._engine import engine
from casstore._gpu.devices import require_gpu
from tests.gpu import stand_in

ON_STAND_IN = stand_in.SWITCH in os.environ
if ON_STAND_IN:
    stand_in.install()
only_on_stand_in = pytest.mark.skipif(not ON_STAND_IN, reason="needs the stand-in")


@cache
def why_no_gpu():
    try:
        require_gpu(0)
    except DeviceError as error:
        return str(error)
    return None


@pytest.fixture(autouse=True)
def cupy():
    if why_no_gpu():
        if ON_STAND_IN or "CASSTORE_TEST_REQUIRE_GPU" in os.environ:
            pytest.fail(why_no_gpu())
        pytest.skip("needs a GPU")
    import cupy

    return cupy


def pytest_collection_finish(session):
    """Imitate `torch.cuda` before any thread starts, and only for tests that pay for the import."""
    if ON_STAND_IN and any("torch" in item.fixturenames for item in session.items):
        from tests.gpu.stand_in import torch_cuda

        torch_cuda.install()


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def kvikio_reads(monkeypatch):
    """The address of every read, and the most files that were open at once."""
    import kvikio

    class Spy(kvikio.CuFile):
        addresses, files, most_open = [], [], 0

        def pread(self, buffer, *arguments):
            Spy.addresses.append(buffer.__cuda_array_interface__["data"][0])
            Spy.files.append(self)
            Spy.most_open = max(Spy.most_open, sum(not file.closed for file in Spy.files))
            return super().pread(buffer, *arguments)

    monkeypatch.setattr(kvikio, "CuFile", Spy)
    return Spy


@pytest.fixture
def small_batches(monkeypatch):
    """Chunks of 32 KiB, of which a batch has eight."""
    monkeypatch.setattr("casstore._core.Transaction.CHUNK_BYTES", 32 << 10)
    monkeypatch.setattr("casstore._gpu.batches.STAGING_BYTES", 256 << 10)


@pytest.fixture
def engine_calls(monkeypatch):
    """The number of jobs in each of the engine's batches, by the kind of batch."""
    calls = defaultdict(list)

    def spy(name, real, jobs, *arguments, **options):
        calls[name].append(len(jobs))
        return real(jobs, *arguments, **options)

    for name in ("read", "write", "hash"):
        monkeypatch.setattr(engine, name, partial(spy, name, getattr(engine, name)))
    return calls


@pytest.fixture
def no_contexts(cupy, monkeypatch):
    """The stand-in as a new process finds it."""
    from casstore._gpu.contexts import _primary_context

    gc.collect()
    monkeypatch.setattr("casstore._gpu.devices._cupy_runs", {})
    _primary_context.cache_clear()
    cupy.close_contexts()
