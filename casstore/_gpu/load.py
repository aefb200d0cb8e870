"""Fills arrays on one GPU. When it returns or raises, nothing is in flight."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from casstore._arrays.base import DeviceSpan
from casstore._arrays.reads import Read
from casstore._format import digests
from casstore._format.tree import Chunk
from casstore._gpu.checking import Checker, Landed
from casstore._gpu.lanes import COPY_LANES, Lane, load_lane
from casstore._gpu.uploads import upload_chunk, upload_small
from casstore._gpu.window import Window, usable_kvikio
from casstore._runtime.memory import Memory
from casstore._runtime.threads import parallel_map
from casstore._storage.objects import Objects

_ChunkRead = tuple[Chunk, Read[DeviceSpan]]


@contextmanager
def _filling(gpu: int, targets: list[DeviceSpan], verify: bool) -> Iterator[tuple[Lane, Checker]]:
    with load_lane(gpu) as lane:
        # The allocator may have handed out memory that its stream is still using.
        for wait in {target.wait for target in targets}:
            wait()
        checker = Checker(lane, verify=verify)
        yield lane, checker
        checker.flush()


def upload_checked(data: Memory, target: DeviceSpan) -> None:
    """For bytes that come from no store. As for a load, what lands is hashed on the device."""
    with _filling(target.device, [target], verify=True) as (lane, checker):
        upload_small(lane, checker, [(data, Read(data, target, None))])


def fill_on_gpu(chunks: Objects, gpu: int, reads: list[Read[DeviceSpan]]) -> None:
    small = [(read.content, read) for read in reads if not isinstance(read.content, Chunk)]
    rest = [(read.content, read) for read in reads if isinstance(read.content, Chunk)]
    with _filling(gpu, [read.target for read in reads], chunks.verify) as (lane, checker):
        kvikio = usable_kvikio()
        if kvikio is None:
            upload_small(lane, checker, small)
        else:
            with Window(kvikio, chunks) as window:
                rest = _start_raw_reads(chunks, window, checker, rest)
                upload_small(lane, checker, small)
                window.settle()
        for pieces in parallel_map(lambda each: upload_chunk(chunks, *each), rest, COPY_LANES):
            for landed in pieces:
                checker.add(landed)


def _start_raw_reads(
    chunks: Objects, window: Window, checker: Checker, reads: list[_ChunkRead]
) -> list[_ChunkRead]:
    """Whole raw chunks go straight into their arrays. Gives back the other reads."""
    whole = [(chunk, read) for chunk, read in reads if read.cuts is None]
    others = [(chunk, read) for chunk, read in reads if read.cuts is not None]
    locations = chunks.raw_files([chunk for chunk, _ in whole])
    for (chunk, read), location in zip(whole, locations, strict=True):
        if location is None:
            others.append((chunk, read))
        else:
            landed = Landed(read.target, chunk.digest, digests.path_of(chunks.tree, chunk.digest))
            window.read(chunk, location, read.target, partial(checker.add, landed))
    return others
