"""Decodes compressed chunks on the device: read, check the frames, decode, join the planes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from casstore._arrays.base import DeviceSpan
from casstore._format.frames import HASH_BYTES, VERBATIM_HEADER_BYTES, Index
from casstore._format.tree import Chunk
from casstore._gpu import nvcomp
from casstore._gpu.checking import Checker, Landed
from casstore._gpu.kernels import Kernels
from casstore._gpu.lanes import Lane
from casstore._gpu.window import Window
from casstore.errors import CorruptError

BATCH_BYTES = 256 << 20
WORTHWHILE_BYTES = 64 << 20  # below it, the fixed costs outweigh the faster decoder
SPARE_BYTES = 8 * BATCH_BYTES  # two stages, the planes and nvCOMP's workspace

_FILE_ALIGNMENT = 4096
_STAGES = ("stored frames 0", "stored frames 1")
_PLANES = "decoded planes"


@dataclass(frozen=True, slots=True)
class CompressedFile:
    label: str
    index: Index
    chunk: Chunk
    target: DeviceSpan

    @property
    def stored_bytes(self) -> int:
        return int(self.index.offsets[-1])


class DeviceDecoding:
    def __init__(
        self, lane: Lane, kernels: Kernels, decoder: nvcomp.Decoder, checker: Checker
    ) -> None:
        self._lane = lane
        self._kernels = kernels
        self._decoder = decoder
        self._checker = checker

    def run(self, window: Window, files: Iterable[CompressedFile]) -> None:
        """Each batch is decoded while the next is read."""
        previous = None
        for number, batch in enumerate(_batches(files)):
            places = self._start_reading(window, batch, _STAGES[number % 2])
            if previous is not None:
                window.settle(leaving=len(batch))
                self._decode(*previous)
            previous = batch, places
        window.settle()
        if previous is not None:
            self._decode(*previous)

    def release(self) -> None:
        """Give back the memory. No read may be in flight."""
        for purpose in (*_STAGES, _PLANES, nvcomp.WORKSPACE):
            self._lane.forget(purpose)

    def _start_reading(self, window: Window, files: list[CompressedFile], stage: str) -> list[int]:
        sizes = [file.stored_bytes + -file.stored_bytes % _FILE_ALIGNMENT for file in files]
        address, places = self._lane.scratch(stage, sum(sizes)), []
        for file, size in zip(files, sizes, strict=True):
            span = DeviceSpan(
                self._lane.gpu, address, file.stored_bytes, self._lane, self._lane.wait
            )
            window.read(file.chunk, file.label, span)
            places.append(address)
            address += size
        return places

    def _decode(self, files: list[CompressedFile], places: list[int]) -> None:
        indexes = [file.index for file in files]
        frames = np.concatenate(
            [at + i.offsets[:-1] for at, i in zip(places, indexes, strict=True)]
        )
        frame_sizes = np.concatenate([np.diff(index.offsets) for index in indexes])
        plane_sizes = np.concatenate([index.content_sizes() for index in indexes])

        # Even with verify=False: nvCOMP may do anything with a damaged frame.
        found = self._kernels.hash(self._lane, frames, frame_sizes)[:, :HASH_BYTES]
        wrong = (found != np.concatenate([index.hashes for index in indexes])).any(axis=1)
        if wrong.any():
            ends = np.cumsum([len(index.hashes) for index in indexes])
            label = files[int(np.searchsorted(ends, wrong.argmax(), side="right"))].label
            raise CorruptError(f"a frame of {label} does not match its hash")

        planes = frames + VERBATIM_HEADER_BYTES
        if (packed := frame_sizes < plane_sizes).any():
            sizes = plane_sizes[packed]
            planes[packed] = (
                self._lane.scratch(_PLANES, int(sizes.sum())) + np.cumsum(sizes) - sizes
            )
            if not self._decoder.decode(
                self._lane, frames[packed], frame_sizes[packed], planes[packed], sizes
            ):
                raise CorruptError(f"a frame of {files[0].label} or a later chunk does not decode")

        targets, block_sizes, widths = np.concatenate([_blocks(file) for file in files], axis=1)
        self._kernels.join(self._lane, targets, block_sizes, widths, planes)
        self._lane.wait()  # the next read reuses this batch's memory
        for file in files:
            self._checker.add(Landed(file.target, file.chunk.digest, file.label))


def _batches(files: Iterable[CompressedFile]) -> Iterator[list[CompressedFile]]:
    batch: list[CompressedFile] = []
    size = 0
    for file in files:
        if batch and size + file.chunk.size > BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(file)
        size += file.chunk.size
    if batch:
        yield batch


def _blocks(file: CompressedFile) -> NDArray[np.int64]:
    """The address, size and width of each block of the decoded chunk."""
    index = file.index
    starts = np.arange(0, index.size, index.block_bytes)
    sizes = np.minimum(index.block_bytes, index.size - starts)
    return np.array([file.target.address + starts, sizes, np.full_like(starts, index.width)])
