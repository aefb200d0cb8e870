"""These tests run on a real GPU. Without one, `tests/test_gpu_stand_in.py` runs most of them."""

import os
from functools import cache

import pytest

from casstore import DeviceError
from casstore._gpu.devices import require_gpu
from tests.gpu import stand_in

ON_STAND_IN = stand_in.SWITCH in os.environ
if ON_STAND_IN:
    stand_in.install()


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


@pytest.fixture(params=["host", "device"])
def decoder(request, monkeypatch):
    """Where compressed chunks are decoded. On the device, in several batches."""
    from casstore._gpu.decoding import DeviceDecoding
    from casstore._gpu.nvcomp import usable_decoder

    batches = []
    if request.param == "host":
        monkeypatch.setattr("casstore._gpu.load.usable_decoder", lambda: None)
    elif usable_decoder() is None:
        pytest.skip("needs nvCOMP")
    monkeypatch.setattr("casstore._gpu.decoding.WORTHWHILE_BYTES", 1)
    monkeypatch.setattr("casstore._gpu.decoding.BATCH_BYTES", 9 << 20)
    decode = DeviceDecoding._decode
    monkeypatch.setattr(DeviceDecoding, "_decode", lambda *a: batches.append(1) or decode(*a))
    yield
    assert bool(batches) == (request.param == "device")
