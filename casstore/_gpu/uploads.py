"""Content that passes the host on its way to the device: small tensors, slices, decoded chunks."""

from collections.abc import Iterator

import numpy as np

from casstore._arrays.base import DeviceSpan
from casstore._arrays.reads import Read
from casstore._format.digests import digest_of
from casstore._format.tree import Chunk
from casstore._gpu.checking import Checker, Landed
from casstore._gpu.kernels import kernels_for
from casstore._gpu.lanes import Lane, copy_lane
from casstore._runtime.budget import BUFFER_BYTES, scratch
from casstore._runtime.memory import Memory
from casstore._storage.objects import Objects


def upload_chunk(chunks: Objects, chunk: Chunk, read: Read[DeviceSpan]) -> list[Landed]:
    """Many threads call this at once, so that decoding overlaps uploading."""
    with copy_lane(read.target.device) as lane, chunks.open(*chunk) as content:
        staged, label = lane.host(chunk.size), content.file.label
        if read.cuts is None:
            content.read_into(staged, verify=chunks.verify)
            lane.upload(read.target.address, staged)
            return [Landed(read.target, chunk.digest, label)]
        landed = []
        with scratch(chunk.size) as whole:
            content.read_into(whole, verify=chunks.verify)
            for cut in read.cuts:
                piece, staged = staged[: cut.size], staged[cut.size :]
                cut.copy(whole, piece)
                span = read.target[cut.target : cut.target + cut.size]
                lane.upload(span.address, piece)
                landed.append(Landed(span, digest_of(piece.data), f"a slice of {label}"))
        return landed


def upload_small(
    lane: Lane, checker: Checker, reads: list[tuple[Memory, Read[DeviceSpan]]]
) -> None:
    """Small tensors go up together in one copy, and a kernel deals them out."""
    batch: list[tuple[Memory, DeviceSpan]] = []
    size = 0
    for data, span in _pieces(reads):
        if batch and size + data.size > BUFFER_BYTES:
            _upload_batch(lane, checker, batch, size)
            batch, size = [], 0
        batch.append((data, span))
        size += data.size
    if batch:
        _upload_batch(lane, checker, batch, size)


def _pieces(reads: list[tuple[Memory, Read[DeviceSpan]]]) -> Iterator[tuple[Memory, DeviceSpan]]:
    for data, read in reads:
        if read.cuts is None:
            yield data, read.target
        for cut in read.cuts or ():
            piece = np.empty(cut.size, np.uint8)
            cut.copy(data, piece)
            yield piece, read.target[cut.target : cut.target + cut.size]


def _upload_batch(
    lane: Lane, checker: Checker, batch: list[tuple[Memory, DeviceSpan]], size: int
) -> None:
    if (kernels := kernels_for(lane)) is None:
        for data, span in batch:
            lane.upload(span.address, data)
    else:
        staged = np.concatenate([data for data, _ in batch], out=lane.host(size))
        sizes = np.array([span.size for _, span in batch])
        sources = lane.upload_table("chunk", staged) + np.cumsum(sizes) - sizes
        kernels.join(lane, [span.address for _, span in batch], sizes, 1, sources)
    lane.wait()
    for data, span in batch:
        checker.add(Landed(span, digest_of(data.data), "a small tensor"))
