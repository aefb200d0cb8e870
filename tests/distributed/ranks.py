"""Real ranks on gloo over loopback, forked from a server that has imported torch once."""

import multiprocessing
import os
import tempfile
import traceback
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from casstore.integrations.torch import StorageReader, StorageWriter

PATIENCE = 100

_context = multiprocessing.get_context("forkserver")
_PRELOADED = ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]
_link = None


def pause():
    """In a rank: wait here until the test resumes it."""
    _link.send(("paused", None))
    _link.recv()


def _main(link, rendezvous, rank, size, function, arguments):
    global _link
    _link = link
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{rendezvous}", timedelta(seconds=PATIENCE), world_size=size, rank=rank
    )
    try:
        outcome = "returned", function(*arguments)
    except BaseException:
        outcome = "raised", traceback.format_exc()
    link.send(outcome)
    link.recv()  # a rank lives on after its save


class Job:
    """Runs `function(*arguments)` on each of `size` ranks."""

    def __init__(self, size, function, *arguments):
        _context.set_forkserver_preload([*_PRELOADED, __name__])
        self._folder = tempfile.TemporaryDirectory()
        self._ranks, self._links = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            setup = theirs, f"{self._folder.name}/rendezvous", rank, size, function, arguments
            self._ranks.append(_context.Process(target=_main, args=setup))
            self._ranks[-1].start()
            self._links.append(ours)
            theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for rank in range(len(self._ranks)):
            self.kill(rank)
        self._folder.cleanup()

    def expect(self, event, *ranks):
        """What each rank, by default all, has "returned" or "raised", or that it "paused"."""
        values = []
        for rank in ranks or range(len(self._ranks)):
            assert self._links[rank].poll(PATIENCE), f"rank {rank} hangs"
            found, value = self._links[rank].recv()
            assert found == event, f"rank {rank} {found}: {value}"
            values.append(value)
        return values

    def resume(self, *ranks):
        for rank in ranks or range(len(self._ranks)):
            self._links[rank].send(None)

    def kill(self, rank):
        self._ranks[rank].kill()
        self._ranks[rank].join()


def run(size, function, *arguments):
    with Job(size, function, *arguments) as job:
        return job.expect("returned")


def save(state, store, name="c", **options):
    return dcp.save(state, storage_writer=StorageWriter(store, name), **options)


def load(state, store, name="c", **options):
    dcp.load(state, storage_reader=StorageReader(store, name), **options)
    return state


@contextmanager
def fails_with(error, text):
    """DCP wraps what the ranks raise."""
    with pytest.raises(dcp.CheckpointException) as caught:
        yield
    causes = [cause for cause, _ in caught.value.failures.values()]
    assert all(isinstance(cause, error) and text in str(cause) for cause in causes), caught.value


def random(*shape, seed=0, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 50).to(dtype)


def sharded(tensors, axes=None):
    """Each tensor as a DTensor over all ranks, cut along its axis in `axes`, or else its first."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {
        key: distribute_tensor(tensor, mesh, [Shard((axes or {}).get(key, 0))], src_data_rank=None)
        for key, tensor in tensors.items()
    }


def blank(tensors):
    return {key: torch.zeros_like(tensor) for key, tensor in tensors.items()}
