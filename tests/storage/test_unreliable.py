"""A service that cuts, throttles or delays requests, or that lacks some conditions."""

from unittest.mock import patch

import pytest

from casstore import ConflictError, NotFoundError, Store
from casstore._backends import tombstones
from casstore._backends.bucket import client, failures
from casstore._repository.gc import leasing
from casstore.cache import Cache
from casstore.checkpoints import Checkpoints
from tests.helpers import assert_same, weights
from tests.storage.proxy import error

pytestmark = pytest.mark.usefixtures("no_pauses")

OLD, NEW = weights(50_000, 1), weights(50_000, 2)


class Service:
    """Fails requests, and keeps them for `deliver`."""

    def __init__(self, proxy):
        self.ignored, self.held, self._failures = {}, [], []
        proxy.meddle = self._meddle

    def fail(self, method, part, answer="close", times=1):
        self._failures += [(method, part, answer)] * times

    def deliver(self):
        assert self.held and not self._failures
        for exchange in self.held:
            exchange.forward()

    def _meddle(self, exchange):
        for header in self.ignored.get(exchange.method, ()):
            exchange.headers.pop(header, None)
        for method, part, answer in self._failures:
            if exchange.method == method and part in exchange.path:
                self._failures.remove((method, part, answer))
                self.held.append(exchange)
                return answer(exchange) if callable(answer) else answer
        return None


@pytest.fixture
def service(proxy):
    return Service(proxy)


@pytest.fixture
def minio(service):
    service.ignored["DELETE"] = ["if-match"]
    return service


@pytest.fixture
def remote(bucket, service):
    return Store(bucket.location)


def a_day_later():
    return patch.multiple(leasing, LEASE_SECONDS=-1, UNFENCED_SECONDS=-1)


def lose_the_answer(exchange):
    exchange.forward()
    return "reset"


CUTS = pytest.mark.parametrize(
    "cut", [error(504, "GatewayTimeout"), lose_the_answer], ids=["late", "twice"]
)

# Late requests


@CUTS
def test_a_late_delete_of_a_chunk(bucket, service, remote, cut):
    remote.save("old", NEW)
    remote.delete("old")
    service.fail("DELETE", "/chunks/", cut)
    assert remote.gc().removed_chunks == 1
    remote.save("new", NEW)
    service.deliver()
    assert_same(remote.load("new"), NEW)
    remote.gc()
    assert len(bucket.paths("leases")) == 1
    with a_day_later():
        remote.gc()
    assert bucket.paths("leases") == []


@CUTS
@pytest.mark.parametrize("is_new", [False, True])
def test_a_late_save(bucket, service, remote, cut, is_new):
    is_new or remote.save("v", 0)
    service.fail("PUT", "v.manifest", cut)
    assert remote.save("v", 1) == remote.info("v")
    remote.save("v", 2)
    service.deliver()
    assert remote.load("v") == 2
    remote.delete("v")
    service.deliver()
    assert remote.names() == [] and not remote.exists("v")
    remote.gc(offline=True)
    assert len(bucket.paths("names")) == 1
    with a_day_later():
        remote.gc()
    assert bucket.paths("names") == []


@CUTS
def test_a_late_delete_of_a_name_that_is_pushed_again(service, remote, store, cut):
    store.save("v", NEW)
    store.push(remote)
    service.fail("DELETE", "v.manifest", cut)
    remote.delete("v")
    assert store.push(remote).copied_names == ["v"]
    service.deliver()
    assert_same(remote.load("v"), NEW)
    assert store.push(remote).unchanged_names == ["v"]


def test_a_save_that_raised_does_not_bring_back_a_deleted_name(service, remote, no_retries):
    service.fail("PUT", "v.manifest")
    pytest.raises(ConnectionError, remote.save, "v", 1)
    remote.save("v", 2)
    remote.delete("v")
    service.deliver()
    assert remote.names() == []


@pytest.mark.parametrize("by_push", [False, True])
def test_a_late_delete_of_a_blob(bucket, service, remote, store, another_host, by_push):
    service.fail("DELETE", "/blobs/")
    remote.delete_blob(digest := remote.put(b"blob"))
    assert remote.digests() == []
    another_host()
    other = Store(bucket.location)
    (store.put(b"blob"), store.push(other)) if by_push else other.put(b"blob")
    service.deliver()
    assert remote.get(digest) == b"blob" and remote.digests() == [digest] and remote.check().ok
    remote.delete_blob(digest)
    pytest.raises(NotFoundError, remote.get, digest)


def test_a_late_delete_of_a_repair(bucket, service, remote):
    remote.save("v", NEW)
    [path] = bucket.paths("chunks")
    bucket.write(path, b"damaged")
    service.fail("DELETE", path)
    Store(bucket.location, compression="zstd").save("v", NEW)
    remote.delete("v")
    remote.gc()
    remote.save("v", NEW)
    service.deliver()
    assert_same(remote.load("v"), NEW)


def test_a_late_put_of_a_cache_entry(service, remote):
    cache = Cache(remote, "c", max_bytes=10_000)
    service.fail("PUT", ".manifest")
    cache.put("key", 1)
    cache.put("key", 2)
    service.deliver()
    assert cache.get("key") == 2
    cache.clear()
    service.deliver()
    assert cache.get("key") is None and len(cache) == 0


def test_a_save_that_loses_many_races_keeps_its_condition(bucket, proxy, another_host):
    store = Store(bucket.location)
    another_host()
    rival, races = Store(bucket.location), list(range(5))

    def meddle(exchange):
        if exchange.method == "PUT" and b"loser" in exchange.sent and races:
            rival.save("v", races.pop())

    proxy.meddle = meddle
    store.save("v", "loser")
    assert store.load("v") == "loser" and not races
    puts = proxy.seen("PUT", "v.manifest")
    assert all({"if-match", "if-none-match"} & each.headers.keys() for each in puts)


# Ordinary trouble


@pytest.mark.parametrize(
    "answer",
    [
        "reset",
        error(503, "SlowDown"),
        error(429, "TooManyRequests"),
        error(409, "OperationAborted"),
    ],
    ids=["reset", "503", "429", "409"],
)
def test_every_kind_of_request_outlasts_trouble(service, remote, answer):
    for method, part in [("PUT", "/chunks/"), ("PUT", "v.manifest"), ("GET", "list-type")]:
        service.fail(method, part, answer, times=3)
    for method, part in [("PUT", "/leases/"), ("HEAD", "v.manifest"), ("DELETE", "w.manifest")]:
        service.fail(method, part, answer)
    remote.save("v", NEW, overwrite=False)
    assert_same(remote.load("v"), NEW)
    remote.delete("v")
    remote.delete("w", if_version=remote.save("w", 1).version)
    assert remote.names() == [] and len(service.held) == 12


def test_an_address_that_has_never_answered_is_not_retried(bucket, proxy):
    proxy.meddle = lambda _: "close"
    pytest.raises(ConnectionError, Store, bucket.location)
    assert len(proxy.log) == 1


def test_retries_last_for_minutes(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(failures, "_FIRST_PAUSE_SECONDS", 0.05)
    monkeypatch.setattr(failures, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(failures.Backoff, "sleep", lambda _: now.append(now.pop() + 0.02))
    retries = failures.Retries(client.RETRIES, client._RETRY_SECONDS)
    with pytest.raises(TimeoutError):
        while True:
            retries.wait_or_raise(TimeoutError(110, "no answer"))
    assert 160 < now[0] < 200


def test_a_listing_goes_on_after_the_page_that_failed(bucket, proxy, monkeypatch):
    (store := Store(bucket.location)).save_many(dict.fromkeys("abcde", 1))
    monkeypatch.setattr(client, "_PAGE_OBJECTS", 2)

    def in_short_pages(exchange):
        if "continuation-token" in exchange.path:
            return error(503, "SlowDown")
        return exchange.forward("&max-keys=2")

    proxy.meddle = in_short_pages
    listing = store._repository.backend.walk("names", bool)
    assert [path[6] for _, paths in listing for path in paths] == list("abcde")
    assert len(proxy.seen("GET", "start-after")) >= 2


@pytest.mark.parametrize("part", ["/chunks/", "v.manifest"])
def test_a_lasting_409_is_reported(service, remote, part):
    service.fail("PUT", part, error(409, "ObjectLockedByBucketPolicy"))
    with pytest.raises(OSError, match="ObjectLockedByBucketPolicy") as caught:
        remote.save("v", NEW)
    assert caught.type is OSError


# Services that lack conditions


def test_keep_last_prunes_where_deletes_have_no_conditions(bucket, proxy, minio, remote):
    with Checkpoints(remote, "run", keep_last=2) as run:
        for step in range(4):
            run.save(step, weights(50_000, step)).result()
    assert run.steps() == [2, 3] and len(bucket.paths("chunks")) == 2
    assert remote.check().ok and not proxy.seen("DELETE", ".manifest")


def test_a_tombstone_is_no_name(bucket, minio, remote, another_host, tmp_path):
    version = remote.save("v", 1).version
    another_host()
    rival = Store(bucket.location)
    minio.fail("PUT", "v.manifest", lambda _: rival.save("v", 2) and None)
    pytest.raises(ConflictError, remote.delete, "v", if_version=version)
    remote.delete("v")
    tombstone = bucket.read("names/v.manifest")
    assert tombstones.is_one(tombstone)
    for call in (remote.load, remote.info, remote.delete):
        pytest.raises(NotFoundError, call, "v")
    assert remote.names() == [] and not remote.exists("v") and remote.stats().names == 0
    remote.save("v", 3, overwrite=False)
    remote.delete("v")
    with a_day_later():
        remote.gc()
    assert bucket.paths("names") == ["names/v.manifest"]
    remote.gc(offline=True)
    assert bucket.paths("names") == []

    copy = Store(tmp_path / "copy")
    (tmp_path / "copy/names/v.manifest").write_bytes(tombstone)
    pytest.raises(NotFoundError, copy.load, "v")
    assert copy.gc().removed_chunks == 0 and copy.check().ok


@pytest.mark.parametrize("answer", [error(501, "NotImplemented"), error(412, "Precondition")])
def test_plain_writes_work_where_conditions_are_refused(bucket, proxy, answer):
    refused = {"if-match"} | ({"if-none-match"} if answer[0] == 501 else set())
    proxy.meddle = lambda each: answer if refused & each.headers.keys() else None
    with patch("casstore._backends.bucket.changes._FALSE_REFUSALS", 2):
        (store := Store(bucket.location)).save("v", OLD)
        version = store.save("v", 2).version
        with pytest.raises(OSError, match="condition"):
            store.save("v", 3, if_version=version)
        assert store.load("v") == 2
        store.delete("v")
    assert bucket.paths("names") == []


# Dead writers


@pytest.mark.parametrize("is_new", [False, True])
def test_the_chunks_of_a_writer_that_died_at_its_commit_are_freed(
    bucket, service, remote, no_retries, is_new
):
    before = None if is_new else remote.save("v", {"w": OLD, "small": OLD[:9]})
    service.fail("PUT", "v.manifest")
    pytest.raises(ConnectionError, remote.save, "v", NEW)
    assert remote.gc().deferred_chunks == 1
    with a_day_later():
        assert remote.gc().removed_chunks == 1
    assert bucket.paths("leases") == []
    if before is not None:
        service.deliver()
        assert_same(remote.load("v"), {"w": OLD, "small": OLD[:9]})
        assert remote.info("v").saved_at == before.saved_at
