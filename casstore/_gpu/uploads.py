"""Uploads inline tensors, slices and decoded chunks, and checks all data on the device."""

import threading
from typing import NamedTuple

import numpy as np

from casstore._engine.jobs import Check
from casstore._format.chunks import Chunk
from casstore._format.digests import digest_of
from casstore._format.slices import Piece
from casstore._gpu.contexts import using_device
from casstore._gpu.kernels import hash_spans, kernels_for
from casstore._gpu.streams import Stream, copy_stream
from casstore._repository.objects.base import Objects
from casstore._repository.objects.content import Content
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


def upload_chunk(
    chunks: Objects, reader: ChunkReader, chunk: Chunk, piece: Piece, span: DeviceSpan
) -> Upload:
    """Read a piece on the host and upload it. Many threads overlap decoding with uploading."""
    with copy_stream(span.device) as stream:
        job = read_of(chunk, piece, staged := stream.host(piece.size))

        def read_unchecked(content: Content) -> str:
            content.run(job, Check.NOTHING)
            return content.file.label

        # A whole raw chunk is checked on the device, so the host can skip its check. A cached copy
        # is the exception, because only a check on the host fetches a damaged copy again.
        if piece.is_whole and chunk.recipe is None and not chunks.is_cached:
            label = chunks.read(chunk.digest, chunk.size, read_unchecked)
        else:
            reader.read(job)
            kind = "patched chunk" if chunk.recipe else "chunk"
            label = f"the {kind} {chunk.digest}"
        stream.upload(span.address, staged)
        if piece.is_whole:
            return Upload(span, chunk.digest, label)
        return Upload(span, digest_of(staged.data), f"a slice of {label}")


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
    if size >= len(batch) * _OWN_COPY_BYTES or (kernels := kernels_for(stream)) is None:
        for (_, span), start in zip(batch, starts, strict=True):
            stream.upload(span.address, staged[start : start + span.size])
    else:
        sources = stream.upload_table("chunk", staged) + starts
        kernels.join(stream, [span.address for _, span in batch], sizes, 1, sources)
    stream.wait()
    for data, span in batch:
        checker.add(Upload(span, digest_of(data.data), "a small tensor"))
