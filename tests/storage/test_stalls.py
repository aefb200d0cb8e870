"""A service that stops answering. A stall here ends only with its test, so none needs a clock."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import numpy as np
import pytest

from casstore import AsyncStore, Store
from casstore._backends.bucket import client
from casstore.cache import Cache
from casstore.checkpoints import Checkpoints
from casstore.datasets import Dataset, save_dataset
from tests.helpers import MIB, assert_same, noise, weights
from tests.storage.proxy import error

pytestmark = pytest.mark.timeout(25)  # less than it takes a stalled request to time out


def model(seed=0):
    return [weights(50_000, seed + number) for number in range(4)]


class Stall:
    """Holds the requests that `fits`, up to `most` of them."""

    def __init__(self, proxy):
        self.fits, self.most, self.held = lambda _: False, 1000, []
        self.begun, self.over = threading.Event(), threading.Event()
        self.is_dropping = True
        proxy.meddle = self._meddle

    def on(self, method, part="", most=1000):
        self.fits, self.most = lambda each: each.method == method and part in each.path, most

    def _meddle(self, exchange):
        if not self.fits(exchange) or len(self.held) >= self.most:
            return None
        self.held.append(exchange)
        self.begun.set()
        self.over.wait()
        return error(400, "Dropped") if self.is_dropping else None

    def interrupt(self, call):
        """Press Ctrl-C once `call` has run into the stall."""

        def press():
            self.begun.wait()
            time.sleep(0.05)  # for its other threads to get there too
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        self.begun.clear()
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=press, daemon=True).start()
            call()


@pytest.fixture
def stall(proxy):
    yield (stall := Stall(proxy))
    stall.over.set()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(client, "STALL_SECONDS", 1.0)


@pytest.fixture
def no_handlers():
    """With pytest's own handler, every write would leave the main thread anyway."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("casstore._runtime.jobs._has_signal_handlers", lambda: False)
        yield


def test_ctrl_c_ends_every_kind_of_call(bucket, stall, tmp_path, no_handlers):
    remote, local = Store(bucket.location), Store(tmp_path / "local")
    remote.save_many({"v": model(), "old/a": 1, "old/b": 2, "old/c": 3})
    save_dataset(remote, "d", range(10))
    digest, cache = remote.put(b"blob"), Cache(remote, "cache")
    local.save("w", model(4))
    run = Checkpoints(local, "run", mirror=remote)
    for method, part, call in [
        ("GET", "casstore.json", lambda: Store(bucket.location)),
        ("GET", "list-type", remote.names),
        ("HEAD", "", lambda: remote.exists("v")),
        ("GET", "/chunks/", lambda: remote.load("v")),
        ("GET", "/chunks/", lambda: list(Dataset(remote, "d"))),
        ("GET", "/chunks/", lambda: local.pull(remote, "v")),
        ("GET", "/chunks/", remote.check),
        ("GET", "/blobs/", lambda: remote.get_many([digest] * 3)),
        ("GET", "list-type", lambda: remote.gc(offline=True)),
        ("PUT", "/chunks/", lambda: remote.save("v", model(8))),
        ("PUT", "/chunks/", lambda: local.push(remote)),
        ("PUT", ".manifest", lambda: remote.save_many({"a": 1, "b": 2, "c": 3})),
        ("PUT", ".manifest", lambda: cache.put("key", 1)),
        ("PUT", "/blobs/", lambda: remote.put_many([b"a", b"b", b"c"])),
        ("DELETE", ".manifest", lambda: remote.delete("old", recursive=True)),
        ("PUT", "run.d", lambda: (run.save(1, 1), run.close())),
    ]:
        stall.on(method, part)
        stall.interrupt(call)
    stall.on("none")
    assert_same(remote.load("v"), model())


def test_ctrl_c_ends_the_pause_between_retries(bucket, proxy, stall, monkeypatch, no_pauses):
    def throttle(exchange):
        if exchange.method != "PUT" or "/chunks/" not in exchange.path:
            return None
        stall.begun.set()
        return error(503, "SlowDown")

    monkeypatch.setattr("casstore._backends.bucket.failures._FIRST_PAUSE_SECONDS", 1000)
    store, proxy.meddle = Store(bucket.location), throttle
    stall.interrupt(lambda: store.save("v", model()))
    assert store.names() == []


def test_ctrl_c_behind_a_stalled_writer(bucket, proxy, stall):
    store = Store(bucket.location)
    stall.on("PUT", "v.manifest")
    with ThreadPoolExecutor(1) as elsewhere:
        other = elsewhere.submit(Store(bucket.location).save, "v", 1)
        stall.begun.wait()
        threading.Timer(0.3, stall.begun.set).start()
        stall.interrupt(lambda: store.save("v", 2))
        stall.is_dropping = False
        stall.over.set()
    assert store.info("v") == other.result()


@pytest.mark.anyio
async def test_cancellation_frees_the_threads(bucket, stall):
    async with AsyncStore(bucket.location) as store:  # leaving it waits for them
        await store.save("v", model())
        for method, call in [
            ("GET", partial(store.load, "v", into=[np.empty_like(each) for each in model()])),
            ("PUT", partial(store.save, "w", model(4))),
        ]:
            stall.on(method, "/chunks/")
            stall.begun.clear()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(call)
                await anyio.to_thread.run_sync(stall.begun.wait)
                tasks.cancel_scope.cancel()
        assert await store.names() == ["v"]


def test_a_write_that_was_left_does_not_land_on_a_later_one(bucket, proxy, stall):
    store, stall.is_dropping = Store(bucket.location), False
    stall.on("PUT", "v.manifest", most=1)
    stall.interrupt(lambda: store.save("v", "left"))
    (ending := threading.Timer(0.5, stall.over.set)).start()
    store.save("v", "later")
    assert stall.over.is_set() and store.load("v") == "later"
    ending.join()


def test_an_upload_that_was_left_keeps_its_own_bytes(bucket, proxy, stall):
    """obstore sends it again after the error, when its buffer holds another chunk."""
    store, again = Store(bucket.location), threading.Event()

    def meddle(exchange):
        if exchange.method == "PUT" and "/chunks/" in exchange.path and not stall.begun.is_set():
            stall.held.append(exchange)
            stall.begun.set()
            stall.over.wait()
            return error(503, "SlowDown")
        if stall.held and (exchange.method, exchange.path) == ("PUT", stall.held[0].path):
            again.set()
        return None

    proxy.meddle = meddle
    stall.interrupt(lambda: store.save("v", model()[0]))
    store.save("w", model(1)[0])
    stall.over.set()
    again.wait()
    first, second = proxy.seen("PUT", stall.held[0].path)
    assert first.sent == second.sent


def test_an_upload_in_parts_that_was_left_is_aborted(bucket, proxy, stall, monkeypatch):
    monkeypatch.setattr(client, "_PART_BYTES", MIB // 2)
    monkeypatch.setattr(client, "_PARTS_IN_FLIGHT_BYTES", 0)
    store, stall.is_dropping = Store(bucket.location), False
    stall.on("PUT", "partNumber")
    stall.interrupt(lambda: store.put(noise(9 * MIB)))
    stall.over.set()
    while not proxy.seen("DELETE", "uploadId"):
        time.sleep(0.01)
    assert len(proxy.seen("PUT", "partNumber")) < 5 and store.digests() == []


@pytest.mark.parametrize(
    ("method", "part", "options"),
    [
        ("PUT", "/chunks/", {}),
        ("PUT", "v.manifest", {"overwrite": False}),
        ("GET", "/chunks/", {}),
    ],
)
def test_a_stalled_request_is_retried(bucket, stall, impatient, method, part, options):
    stall.on(method, part, most=1)
    (store := Store(bucket.location)).save("v", model(), **options)
    assert_same(store.load("v"), model())
    assert stall.held


def test_a_stalled_part_is_retried(bucket, stall, monkeypatch):
    monkeypatch.setattr(client, "STALL_SECONDS", 2.0)
    stall.on("PUT", "partNumber=2", most=1)
    store = Store(bucket.location)
    assert store.get(store.put(noise(9 * MIB))) == noise(9 * MIB) and stall.held


def test_an_upload_that_the_service_times_out_is_retried(bucket, proxy):
    store, answers = Store(bucket.location), [error(400, "RequestTimeout")]
    proxy.meddle = lambda each: answers.pop() if answers and each.method == "PUT" else None
    assert store.get(store.put(b"blob")) == b"blob" and not answers


def test_a_slow_line_gets_more_time_and_keeps_it(bucket, proxy, impatient):
    store = Store(bucket.location)
    proxy.meddle = lambda each: time.sleep(1.1) if each.method == "PUT" else None
    store.put(noise(200_000))
    assert len(proxy.seen("PUT", "/blobs/")) >= 2
    proxy.log.clear()
    store.put(noise(200_000, 1))
    assert len(proxy.seen("PUT", "/blobs/")) == 1


def test_a_stall_that_lasts_raises(bucket, stall, monkeypatch):
    (store := Store(bucket.location)).put(b"old")
    monkeypatch.setattr(client, "STALL_SECONDS", 0.25)
    monkeypatch.setattr(client, "_RETRY_SECONDS", 0.5)
    stall.on("PUT")
    with pytest.raises(TimeoutError, match="does not answer"):
        store.put(b"new")
    stall.on("DELETE")
    with pytest.raises(TimeoutError, match="does not answer"):
        store.delete_blob(*store.digests())
    assert len([each for each in stall.held if each.method == "DELETE"]) == 1
