"""Updates arrays on a GPU in place, reading only the chunks and patches that they lack."""

from itertools import chain, compress

from casstore._gpu.batches import Staged, map_batches
from casstore._gpu.kernels import hash_spans
from casstore._gpu.streams import Stream, batch_stream
from casstore._gpu.uploads import BATCH_BYTES, Checker, ChunkRead, Upload
from casstore._repository.objects.reading import ChunkReader
from casstore._runtime.buffers import BUFFER_BYTES
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.progress import advance


def catch_up(
    reader: ChunkReader, stream: Stream, checker: Checker, reads: list[ChunkRead]
) -> list[ChunkRead]:
    """Skip or patch the chunks that the GPU's memory already holds in some version.

    Return the reads that could not be updated in place.
    """

    def update(batch: list[ChunkRead], size: int) -> list[ChunkRead]:
        # On the host, checksums identify which version of each chunk the memory holds.
        with batch_stream(stream.gpu, size) as staging:
            staged = Staged(staging, [read.span for read in batch])
            held = zip((read.chunk for read in batch), staged.download(), strict=True)
            if any(updated := reader.catch_up(list(held))):
                staged.upload()
        for chunk, _, span in compress(batch, updated):
            checker.add(Upload(span, chunk.digest, f"the patched chunk {chunk.digest}"))
        return [read for read, is_done in zip(batch, updated, strict=True) if not is_done]

    stale = _stale(stream, [read for read in reads if read.piece.is_whole])
    patched = [read for read in stale if read.chunk.recipe is not None]
    return [
        *(read for read in reads if not read.piece.is_whole),
        *(read for read in stale if read.chunk.recipe is None),
        *chain.from_iterable(map_batches(update, patched, lambda read: read.span.size)),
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
