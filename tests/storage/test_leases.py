"""`gc()` beside other hosts, on a bucket and in a folder whose locks stay on one host."""

import os
import re
import time
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest

from casstore import ConflictError, Store
from casstore._backends.local import LocalFolder
from casstore._repository import leases
from casstore._repository.gc import leasing
from casstore._repository.gc.garbage import Garbage
from casstore._repository.leases import Lease
from casstore._runtime.mounts import Mount
from casstore.checkpoints import Checkpoints
from tests.helpers import assert_same, weights
from tests.trials import hosts

pytestmark = pytest.mark.filterwarnings("error::UserWarning:(casstore|tests).*")

OLD, NEW = weights(100_000, 1), weights(100_000, 2)


@pytest.fixture
def host(place, tmp_path, another_host):
    """Opens the store on a new host, which shares no lock and no cache."""

    def open_store(kind="gpfs", **options):
        another_host()
        local = (store := Store(place.location, **options))._repository.local
        if store._repository.directory:
            os.makedirs(own := os.environ["CASSTORE_CACHE_DIR"])
            local._mount, local.lock = Mount(kind), LocalFolder(own).lock
        return store

    return open_store


def all_count_as_dead():
    return patch.object(leasing, "LEASE_SECONDS", -1)


@contextmanager
def once_before(owner, method, act):
    real, pending = getattr(owner, method), [act]

    def act_first(*arguments):
        if pending:
            pending.pop()()
        return real(*arguments)

    with patch.object(owner, method, act_first):
        yield
    assert not pending


@pytest.mark.parametrize("as_mirror", [False, True])
def test_retention_frees_space(host, place, store, as_mirror):
    where, options = (store, {"mirror": host()}) if as_mirror else (host(), {})
    for step in range(3):
        with Checkpoints(where, "run", keep_last=1, **options) as run:
            run.save(step, weights(100_000, step))
    assert len(place.paths("chunks")) == 1 and place.paths("leases") == []
    assert_same(host().load("run/2"), NEW)


def test_an_open_writer_keeps_its_chunks(host):
    with host().writer("v") as writer:
        writer[()] = large = weights(5 << 20)
        assert host().gc(timeout=0).removed_chunks == 0
    assert_same(host().load("v"), large)


@pytest.mark.parametrize("kind", ["gpfs", "ext4"], ids=["no locks", "learns of leases"])
def test_what_a_running_save_may_need_is_deferred_to_a_later_call(host, kind):
    writer, collector, reports = host(), host(kind), []
    writer.save_many({"v": OLD, "gone": NEW, "litter": NEW + 1})
    writer.delete("gone"), writer.delete("litter")
    with once_before(Lease, "pin", lambda: reports.append(collector.gc(timeout=0))):
        writer.save("v", NEW)
    assert (reports[0].removed_chunks, reports[0].deferred_chunks) == (0, 2)
    assert collector.gc().removed_chunks == 2
    assert_same(collector.load("v"), NEW)


def test_a_writer_that_was_taken_for_dead_raises_and_leaves_the_old_value(host):
    (writer := host()).save("v", OLD)
    with (
        all_count_as_dead(),
        once_before(Lease, "pin", host().gc),
        pytest.raises(TimeoutError, match="'v' is not saved.*treated it as abandoned"),
    ):
        writer.save("v", NEW)
    assert_same(host().load("v"), OLD)
    writer.save("v", NEW)
    assert_same(host().load("v"), NEW)


@pytest.mark.parametrize("place", ["directory"], indirect=True)
def test_in_a_folder_it_is_fenced_off_even_just_before_its_rename(host):
    (writer := host()).save("v", OLD)
    collector, holds = host(), Lease.holds

    def collect_after(lease):
        try:
            return holds(lease)
        finally:
            collector.gc()

    with (
        all_count_as_dead(),
        patch.object(Lease, "holds", collect_after),
        pytest.raises(TimeoutError, match="treated it as abandoned"),
    ):
        writer.save("v", NEW)
    assert_same(collector.load("v"), OLD)
    assert collector.stats().garbage_bytes == 0


def test_a_slow_writer_shows_signs_of_life(host, place):
    def wait_for_one():
        while not any("/beat-" in path for path in place.paths("leases")):
            time.sleep(0.01)

    with patch.object(leases, "BEAT_SECONDS", 0.01), once_before(Lease, "pin", wait_for_one):
        host().save("v", NEW)
    assert_same(host().load("v"), NEW)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_what_a_paused_collector_may_remove_is_stored_again(host, place, store, compression):
    (writer := host(compression=compression)).save("v", NEW)
    writer.delete("v")
    with once_before(Garbage, "sweep", lambda: writer.save("v", NEW)):
        assert host().gc().removed_chunks == 1
    (spare,) = place.paths("chunks")
    assert re.search("/[0-9a-f]{32}-[0-9a-f]{64}", spare)
    assert_same(host().load("v"), NEW)
    assert_same(host().load_slice("v", (), np.s_[:9]), NEW[:9])
    assert_same(host().load("v", mmap=True), NEW)
    store.pull(host())
    assert_same(store.load("v"), NEW)
    writer.copy("v", "copy")
    assert writer.check().ok and writer.gc().removed_chunks == writer.stats().garbage_bytes == 0
    writer.delete("v"), writer.delete("copy"), writer.gc()
    assert place.paths("chunks") == []


def test_format_1_needs_offline_or_an_upgrade(host, place):
    (store := host()).save("v", OLD)
    store.save("v", NEW)
    place.write("casstore.json", b'{"format": 1}')
    with pytest.raises(ConflictError, match=r"upgrade\(\).*offline=True"):
        store.gc()
    assert store.upgrade() and store.gc().removed_chunks == 1


def test_the_trial_of_hosts_shows_writers_that_take_no_lease(tmp_path):
    no_leases = patch("casstore._repository.objects.chunks.Chunks.lease_of", lambda *_, **__: None)
    with no_leases, pytest.raises(Exception, match="is missing|a host has failed"):
        hosts.shared_folder(tmp_path, 1000, 0)
