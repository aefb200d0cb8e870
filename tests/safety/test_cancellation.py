"""A call is cancelled while its thread stands at each of its system calls in turn."""

import asyncio
import gc
import itertools
import sys
import threading
import time
from functools import partial
from pathlib import Path

import anyio
import numpy as np
import pytest

from casstore import AsyncStore, Store
from casstore._runtime.threads import on_own_thread, parallel_map
from tests.helpers import open_descriptors
from tests.trials import syscalls, workload
from tests.trials.workload import as_value, content

OLD, NEW, LATER, STREAMED = content(1), content(2), content(3), content(4, 300_000)


async def source():
    for start in range(0, len(STREAMED), 100_000):
        await anyio.lowlevel.checkpoint()
        yield STREAMED[start : start + 100_000]


async def in_background(store):
    await (await store.save_in_background("v", as_value(NEW)))


async def read_stream(store):
    async for _ in store.stream(store.sync.digests()[0]):
        pass


CALLS = {
    "save": lambda store: store.save("v", as_value(NEW)),
    "save_in_background": in_background,
    "copy": lambda store: store.copy("new", "v"),
    "delete": lambda store: store.delete("v"),
    "put_stream": lambda store: store.put_stream(source()),
    "stream": read_stream,
    "load": lambda store: store.load("v"),
    "gc": lambda store: store.gc(),
}


class PauseAt:
    def __init__(self, number):
        self._left = number
        self.reached, self.resume = threading.Event(), threading.Event()

    def __call__(self, name, real, arguments):
        if threading.current_thread() is not threading.main_thread():
            self._left -= 1
            if self._left == 0:
                self.reached.set()
                self.resume.wait()
        return None if name == "fsync" else real(*arguments)


async def cancelled_by_anyio(call, when):
    async with anyio.create_task_group() as group:
        group.start_soon(when, group.cancel_scope.cancel)
        await call()
        group.cancel_scope.cancel()


async def cancelled_by_timeout(call, when):
    try:
        async with asyncio.timeout(None) as timeout:
            watcher = asyncio.create_task(when(partial(timeout.reschedule, 0)))
            await call()
    except TimeoutError:
        pass
    watcher.cancel()


async def cancel_at_every_call(folder, call, cancelled):
    store = AsyncStore(folder)
    setup = Store(folder, durable=False)
    setup.put(OLD)
    for number in itertools.count(1):
        for name, data in (("v", OLD), ("new", NEW if call == "copy" else OLD)):
            setup.save(name, as_value(data))
        for digest in setup.digests()[1:]:
            setup.delete_blob(digest)
        if call != "gc":
            setup.gc()
        pause, descriptors = PauseAt(number), open_descriptors()

        async def when_paused(cancel, pause=pause):
            while not pause.reached.is_set():
                await anyio.sleep(0.0002)
            cancel()
            threading.Timer(0.002, pause.resume.set).start()

        with syscalls.intercepted(pause):
            await cancelled(partial(CALLS[call], store), when_paused)
            await store.close()
        found = workload.read_state(setup)
        assert found.get("v") in (OLD, None if call == "delete" else NEW)
        assert {data for key, data in found.items() if "blob:" in key} <= {OLD, STREAMED}
        assert workload.temporary_files(Path(folder)) == []
        assert open_descriptors() <= descriptors
        setup.save("v", as_value(LATER))
        setup.gc(timeout=0, dry_run=call == "gc")
        if not pause.reached.is_set():
            assert number > 3
            return


@pytest.fixture(autouse=True)
def scaled_down():
    with workload.scaled_down():
        yield


@pytest.mark.anyio
@pytest.mark.parametrize("call", CALLS)
async def test_cancelled_by_anyio(tmp_path, call):
    await cancel_at_every_call(tmp_path, call, cancelled_by_anyio)


@pytest.mark.asyncio
@pytest.mark.parametrize("call", CALLS)
async def test_cancelled_by_asyncio_timeout(tmp_path, call):
    await cancel_at_every_call(tmp_path, call, cancelled_by_timeout)


@pytest.mark.anyio
async def test_a_cancelled_save_never_lands_on_top_of_a_later_one(tmp_path, monkeypatch):
    from casstore._backends.directory_writer import DirectoryWriter

    store, pause, seal = AsyncStore(tmp_path), PauseAt(1), DirectoryWriter.prepare
    monkeypatch.setattr(DirectoryWriter, "prepare", lambda *a: pause("seal", seal, a))
    async with anyio.create_task_group() as group:
        group.start_soon(store.save, "v", "cancelled")
        await anyio.to_thread.run_sync(pause.reached.wait)
        group.cancel_scope.cancel()
    await store.save("v", "later")
    pause.resume.set()
    await store.close()
    assert await store.load("v") == "later"


@pytest.mark.asyncio
async def test_nothing_writes_into_arrays_after_a_cancelled_load_has_returned(tmp_path):
    store, into = AsyncStore(tmp_path), np.zeros(200_000, "f4")
    await store.save("v", np.ones_like(into))
    with syscalls.intercepted(pause := PauseAt(80)):
        task = asyncio.create_task(store.load("v", into=into))
        await asyncio.to_thread(pause.reached.wait)
        for _ in range(3):
            task.cancel()
            await asyncio.sleep(0.1)
        assert not task.done()
        pause.resume.set()
        with pytest.raises(asyncio.CancelledError):
            await task
    filled = into.sum()
    await store.close()
    assert 0 < filled == into.sum() < into.size


def test_ctrl_c_at_any_line_of_a_wait_for_workers_stays_ctrl_c(request):
    def work(_):  # the caller ends first, and has to wait
        time.sleep(0.02 if on_own_thread() else 0.005)

    def trace(frame, event, _):
        if event == "line" and next(lines) == fatal:
            raise KeyboardInterrupt
        return trace

    gc.disable()  # a finalizer would swallow the interrupt
    request.addfinalizer(gc.enable)
    for fatal in itertools.count():
        lines, earlier = itertools.count(), sys.gettrace()
        try:
            sys.settrace(trace)
            parallel_map(work, [1, 2], 2)
        except KeyboardInterrupt:
            continue
        finally:
            sys.settrace(earlier)
        assert 20 < next(lines) <= fatal
        break
