"""Checkpoints on a bucket, with each rank as a host of its own: they share no lock and no cache."""

import os

import torch.distributed as dist

from casstore import Store
from casstore.checkpoints import Checkpoints
from tests.distributed.ranks import Job, run
from tests.distributed.test_runs import restored, state_at
from tests.distributed.test_safety import save_with_pauses, version
from tests.distributed.test_sharding import COLUMNS, check_model, save_model
from tests.helpers import assert_same


def on_own_host(environment, location, function, *arguments):
    os.environ.clear()
    os.environ.update(environment)
    os.environ["CASSTORE_CACHE_DIR"] += f"-{dist.get_rank()}-of-{dist.get_world_size()}"
    function(Store(location), *arguments)


def test_two_hosts_save_three_load_and_a_directory_pulls(bucket, store):
    host = on_own_host, dict(os.environ), bucket.location
    run(2, *host, save_model)
    run(3, *host, check_model, COLUMNS)
    store.pull(bucket.location)
    run(1, check_model, store, {})


def keep_a_run(store):
    with Checkpoints(store, "run", keep_last=1, deltas=True, distributed=True) as steps:
        for step in (1, 2):
            steps.save(step, state_at(step))
    assert (steps.steps(), restored(steps)) == ([2], 2)


def test_two_hosts_keep_a_run(bucket):
    run(2, on_own_host, dict(os.environ), bucket.location, keep_a_run)


def test_an_offline_gc_during_a_save_fails_it_and_keeps_the_old_value(bucket):
    (remote := Store(bucket.location)).save("c", version(0))
    host = on_own_host, dict(os.environ), bucket.location
    with Job(2, *host, save_with_pauses, ("gathering", None)) as job:
        job.expect("paused", 0)
        assert remote.gc(offline=True).removed_chunks == 4
        job.resume(0)
        assert all("cannot find 4 of its chunks" in error for error in job.expect("raised"))
    assert_same(remote.load("c"), version(0))
    # The ranks' caches still hold those chunks, which must not pass for the bucket's.
    run(2, *host, save_with_pauses, (None, None))
    assert_same(remote.load("c"), version(1))
