"""Updates arrays on a GPU in place, reading only the chunks and patches that they lack."""

from casstore._format.chunks import Chunk
from casstore._gpu.kernels import hash_spans
from casstore._gpu.streams import COPY_STREAMS, Stream, copy_stream
from casstore._gpu.uploads import BATCH_BYTES, Checker, ChunkRead, Upload
from casstore._repository.objects.reading import ChunkReader
from casstore._runtime.buffers import BUFFER_BYTES
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.memory import DeviceSpan
from casstore._runtime.progress import advance
from casstore._runtime.threads import parallel_map


def catch_up(
    reader: ChunkReader, stream: Stream, checker: Checker, reads: list[ChunkRead]
) -> list[ChunkRead]:
    """Skip or patch the chunks that the GPU's memory already holds in some version.

    Return the reads that could not be updated in place.
    """

    def update(read: ChunkRead) -> bool:
        chunk, _, span = read
        if done := _patch(reader, chunk, span):
            checker.add(Upload(span, chunk.digest, f"the patched chunk {chunk.digest}"))
        return done

    stale = _stale(stream, [read for read in reads if read.piece.is_whole])
    patched = [read for read in stale if read.chunk.recipe is not None]
    updated = parallel_map(update, patched, COPY_STREAMS)
    return [
        *(read for read in reads if not read.piece.is_whole),
        *(read for read in stale if read.chunk.recipe is None),
        *(read for read, done in zip(patched, updated, strict=True) if not done),
    ]


def _stale(stream: Stream, reads: list[ChunkRead]) -> list[ChunkRead]:
    """Return the reads whose memory does not hold their chunk yet, by hashing on the device."""
    stale, step = [], BATCH_BYTES // BUFFER_BYTES
    for batch in (reads[start : start + step] for start in range(0, len(reads), step)):
        check_cancelled()
        held = hash_spans(stream, [read.span for read in batch])
        for read, digest in zip(batch, held, strict=True):
            if digest == read.chunk.digest:
                advance(read.span.size)
            else:
                stale.append(read)
    return stale


def _patch(reader: ChunkReader, chunk: Chunk, span: DeviceSpan) -> bool:
    """Patch a chunk through host memory, and return whether that was possible.

    On the host, checksums identify which version of the chunk the memory holds.
    """
    with copy_stream(span.device) as stream:
        stream.download(held := stream.host(span.size), span.address)
        if done := reader.catch_up([(chunk, held)])[0]:
            stream.upload(span.address, held)
        return done
