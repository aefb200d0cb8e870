"""Faults in mid-read, which only the stand-in driver can be told to have."""

import asyncio
import os
import signal
import threading
import time

import anyio
import pytest

from casstore import AsyncStore, CorruptError, DeviceError
from tests.gpu.conftest import only_on_stand_in
from tests.gpu.stand_in import setting
from tests.helpers import assert_same, open_descriptors, weights

pytestmark = [pytest.mark.gpu, only_on_stand_in]

CHUNKS = 200


@pytest.fixture(autouse=True)
def value(store, cupy, monkeypatch):
    monkeypatch.setattr("casstore._core.Transaction.CHUNK_BYTES", 32 << 10)
    monkeypatch.setattr("casstore._gpu.window.MAX_FILES", 8)
    store.save("m", value := weights(CHUNKS * 8192))
    store.load("m", device="cuda:0")
    descriptors = open_descriptors()
    setting("copies_started").value = 0
    yield value
    for name in ("copy_delay_us", "copy_to_fail", "copy_to_damage"):
        setting(name).value = 0
    assert_same(store.load("m", device="cuda:0").get(), value)
    assert open_descriptors() <= descriptors + 3  # an event loop may be open


def assert_stopped_early():
    started = setting("copies_started").value
    assert setting("copies_running").value == 0
    time.sleep(0.1)
    assert 0 < setting("copies_started").value == started < CHUNKS


def test_what_is_checked_is_what_landed(store):
    setting("copy_to_damage").value = 77
    with pytest.raises(CorruptError, match="on cuda:0"):
        store.load("m", device="cuda:0")
    assert store.check().ok


def test_a_failed_copy_is_a_device_error_once_all_reads_have_ended(store):
    setting("copy_delay_us").value, setting("copy_to_fail").value = 5000, 10
    with pytest.raises(DeviceError, match="the file is intact"):
        store.load("m", device="cuda:0")
    assert_stopped_early()


async def reads_have_started():
    while not setting("copies_started").value:
        await anyio.sleep(0.001)


@pytest.mark.anyio
async def test_cancelling_a_load_into_arrays_waits_for_the_reads_in_flight(store, cupy, value):
    setting("copy_delay_us").value = 30_000
    into = cupy.empty(value.shape, value.dtype)
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: AsyncStore(store.location).load("m", into=into))
        await reads_have_started()
        group.cancel_scope.cancel()
    assert_stopped_early()


@pytest.mark.asyncio
async def test_a_timed_out_load_is_drained_by_its_thread(store):
    setting("copy_delay_us").value = 30_000
    async with AsyncStore(store.location) as awaited:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.2):
                await awaited.load("m", device="cuda:0")
    assert_stopped_early()


def test_ctrl_c_waits_for_the_reads_in_flight(store):
    setting("copy_delay_us").value = 30_000
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        store.load("m", device="cuda:0")
    assert_stopped_early()
