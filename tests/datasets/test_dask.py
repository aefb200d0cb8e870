"""The manual's Dask recipe on real worker processes, one of which is killed."""

import subprocess
from pathlib import Path

from casstore.datasets import Dataset, save_dataset
from tests.helpers import ROOT, python

PROGRAM = """
    import os, signal, sys
    from pathlib import Path
    from dask.distributed import Client
    from casstore import Store
    from casstore.datasets import Dataset, DatasetWriter

    def write_shard(location, rows, shard, **options):
        with DatasetWriter(Store(location), "d", shard=shard, shards=3, **options) as writer:
            for row in rows:
                writer.append(row)
                writer.flush()
                if row in (4, 13) and not (marker := Path(location, f"failed{row}")).exists():
                    marker.touch()
                    if row == 13:
                        raise OSError("the source is unavailable")
                    assert Dataset(Store(location), "d")[:] == ["old"]
                    os.kill(os.getpid(), signal.SIGKILL)

    loopback = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": sys.argv[2]}
    loopback["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=2, threads_per_worker=1, **loopback) as client:
        for job, first in (("rewrite", 0), ("more", 9), ("rewrite", 0), ("more", 9)):
            parts = [range(first + shard, first + 9, 3) for shard in range(3)]
            settings = {"job": job, "append": first > 0, "retries": 2, "pure": False}
            client.gather(client.map(write_shard, [sys.argv[1]] * 3, parts, range(3), **settings))
"""


def test_every_element_is_stored_once_despite_a_kill_a_retry_and_reruns(store, tmp_path):
    save_dataset(store, "d", ["old"])
    subprocess.run(python(PROGRAM, store.location, tmp_path), cwd=ROOT, check=True, timeout=300)
    assert sorted(path.name for path in Path(store.location).glob("failed*")) == [
        "failed13",
        "failed4",
    ]
    store.gc()
    assert list(Dataset(store, "d")) == list(range(18)) and store.check().ok
