"""Uploads inline tensors, slices and decoded chunks, and checks all data on the device."""

import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from casstore._engine.jobs import Check
from casstore._format.chunks import Chunk
from casstore._format.digests import digest_of
from casstore._format.slices import Piece
from casstore._gpu.batches import Staged, map_batches
from casstore._gpu.contexts import using_device
from casstore._gpu.devices import unless_out_of_memory
from casstore._gpu.kernels import hash_on_host, hash_spans, kernels_for
from casstore._gpu.streams import Stream, batch_stream
from casstore._repository.objects.base import Objects
from casstore._repository.objects.reading import ChunkReader, read_of
from casstore._runtime.buffers import BUFFER_BYTES
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.memory import DeviceSpan, Memory
from casstore._runtime.progress import advance
from casstore.errors import CorruptError

BATCH_BYTES = 256 << 20
_OWN_COPY_BYTES = 128 << 10  # the kernel gives each tensor one block of threads, whatever its size


class ChunkRead(NamedTuple):
    chunk: Chunk
    piece: Piece
    span: DeviceSpan


class Upload(NamedTuple):
    span: DeviceSpan
    digest: str
    label: str


class Checker:
    """Checks finished uploads in batches, while later reads are still in flight.

    Several threads may call `add` at once.
    """

    def __init__(self, stream: Stream, *, verify: bool) -> None:
        self._stream = stream
        self._verify = verify
        self._waiting: list[Upload] = []
        self._bytes = 0
        self._listing, self._hashing = threading.Lock(), threading.Lock()

    def add(self, upload: Upload) -> None:
        advance(upload.span.size)
        if self._verify:
            with self._listing:
                self._waiting.append(upload)
                self._bytes += upload.span.size
            self.flush(at_least=BATCH_BYTES)

    def flush(self, at_least: int = 1) -> None:
        check_cancelled()
        with self._listing:
            if self._bytes < at_least:
                return
            batch, self._waiting, self._bytes = self._waiting, [], 0
        gpu = self._stream.gpu
        with self._hashing, using_device(gpu):
            found = hash_spans(self._stream, [upload.span for upload in batch])
        for upload, digest in zip(batch, found, strict=True):
            if digest != upload.digest:
                error = CorruptError(f"{upload.label} does not match its digest on cuda:{gpu}")
                error.digest = upload.digest
                raise error


def upload_chunks(chunks: Objects, checker: Checker, reads: list[ChunkRead]) -> None:
    """Have the engine read and decode pieces into pinned memory, and upload them, in batches."""
    checked, unchecked = ChunkReader(chunks), ChunkReader(chunks, Check.NOTHING)

    def upload(batch: list[ChunkRead], size: int) -> None:
        # A whole chunk is checked on the device, so the host can skip its check. But only a check
        # on the host fetches a damaged cached copy again, or finds the damaged file of a recipe.
        is_plain = all(read.piece.is_whole and read.chunk.recipe is None for read in batch)
        reader = unchecked if is_plain and not chunks.is_cached else checked
        with batch_stream(batch[0].span.device, size) as stream:
            staged = Staged(stream, [read.span for read in batch])
            pairs = list(zip(batch, staged.buffers, strict=True))
            reader.read_all([read_of(read.chunk, read.piece, out) for read, out in pairs])
            staged.upload()
            slices = [out for read, out in pairs if not read.piece.is_whole]
            digests = iter(hash_on_host(slices) if slices and chunks.verify else [])
        for chunk, piece, span in batch:
            label = f"the {'patched chunk' if chunk.recipe else 'chunk'} {chunk.digest}"
            if piece.is_whole:
                checker.add(Upload(span, chunk.digest, label))
            else:
                checker.add(Upload(span, next(digests, ""), f"a slice of {label}"))

    map_batches(upload, reads, lambda read: read.span.size)


def upload_small(stream: Stream, checker: Checker, small: list[tuple[Memory, DeviceSpan]]) -> None:
    """Upload small tensors in one copy, and let a kernel distribute them to their arrays."""
    batch: list[tuple[Memory, DeviceSpan]] = []
    size = 0
    for data, span in small:
        if batch and size + data.size > BUFFER_BYTES:
            _upload_batch(stream, checker, batch, size)
            batch, size = [], 0
        batch.append((data, span))
        size += data.size
    if batch:
        _upload_batch(stream, checker, batch, size)


def _upload_batch(
    stream: Stream, checker: Checker, batch: list[tuple[Memory, DeviceSpan]], size: int
) -> None:
    staged = np.concatenate([data for data, _ in batch], out=stream.host(size))
    sizes = np.array([span.size for _, span in batch])
    starts = np.cumsum(sizes) - sizes
    spans = [span for _, span in batch]
    if size >= len(batch) * _OWN_COPY_BYTES or not _deal_out(stream, staged, spans, starts):
        for span, start in zip(spans, starts, strict=True):
            stream.upload(span.address, staged[start : start + span.size])
    stream.wait()
    for data, span in batch:
        checker.add(Upload(span, digest_of(data.data), "a small tensor"))


def _deal_out(
    stream: Stream, staged: Memory, spans: list[DeviceSpan], starts: NDArray[np.int64]
) -> bool:
    """Queue one upload, and a kernel that fills the spans. Return whether that was possible."""
    if (kernels := kernels_for(stream)) is not None:
        with unless_out_of_memory():
            sources = stream.upload_table("chunk", staged) + starts
            targets, sizes = [span.address for span in spans], [span.size for span in spans]
            kernels.join(stream, targets, sizes, 1, sources)
            return True
    return False
