"""Fills arrays on one GPU. No copy is still in flight when a function here returns or raises."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from casstore._engine import engine
from casstore._format import digests
from casstore._format.chunks import Chunk
from casstore._format.slices import Piece
from casstore._gpu.devices import as_device_errors
from casstore._gpu.incremental import catch_up
from casstore._gpu.routes import kvikio_for_load, must_avoid_kvikio, uses_page_cache
from casstore._gpu.streams import Stream, default_stream_is_busy, load_stream
from casstore._gpu.uploads import Checker, ChunkRead, Upload, upload_chunks, upload_small
from casstore._gpu.window import Window
from casstore._repository.objects.base import MissingObjectError, Objects
from casstore._repository.objects.reading import ChunkReader
from casstore._runtime import page_cache
from casstore._runtime.files import File, Readable
from casstore._runtime.jobs import shielded
from casstore._runtime.memory import DeviceSpan, Memory
from casstore._runtime.process import descriptor_share
from casstore._runtime.threads import on_main_thread, parallel_map
from casstore.errors import CorruptError

_LOOK_AGAIN_EVERY = 4  # batches of files


@contextmanager
def _filling(targets: list[DeviceSpan], verify: bool) -> Iterator[tuple[Stream, Checker]]:
    with load_stream(targets[0].device) as stream:
        # The allocator may have handed out memory that its stream is still using.
        for wait in {target.wait for target in targets}:
            wait()
        checker = Checker(stream, verify=verify)
        yield stream, checker
        checker.flush()


def upload_checked(small: list[tuple[Memory, DeviceSpan]]) -> None:
    """Upload bytes that do not come from a store, and check them on the device as a load does."""

    def upload() -> None:
        with _filling([span for _, span in small], verify=True) as (stream, checker):
            upload_small(stream, checker, small)

    shielded(upload, from_ctrl_c=True)


def fill_on_gpu(
    chunks: Objects, reads: list[tuple[Piece, DeviceSpan]], *, incremental: bool
) -> None:
    # Work that the main thread has queued ends before its own load starts. Any other thread may run
    # beside training. It must look before it waits: a trainer that synchronises each step is idle
    # right after it.
    is_prefetch = not on_main_thread()
    with as_device_errors(gpu := reads[0][1].device):
        was_busy = is_prefetch and default_stream_is_busy(gpu)
    fill = partial(
        _fill, chunks, reads, incremental=incremental, is_prefetch=is_prefetch, was_busy=was_busy
    )
    try:
        shielded(partial(fill, through_host_only=False), from_ctrl_c=True)
    except CorruptError as error:
        if error.digest is not None and error.path is None:  # the check on the device failed
            chunks.distrust(error.digest)
        if not chunks.is_cached or isinstance(error, MissingObjectError):
            raise
        # kvikio may have read a damaged cached copy. A checked read on the host fetches it again.
        shielded(partial(fill, through_host_only=True), from_ctrl_c=True)


def _fill(
    chunks: Objects,
    reads: list[tuple[Piece, DeviceSpan]],
    *,
    incremental: bool,
    is_prefetch: bool,
    was_busy: bool,
    through_host_only: bool,
) -> None:
    small, remaining = [], []
    for piece, span in reads:
        if isinstance(piece.content, Chunk):
            remaining.append(ChunkRead(piece.content, piece, span))
        else:
            small.append((piece.extract(piece.content), span))
    with _filling([span for _, span in reads], chunks.verify) as (stream, checker):
        if incremental:
            remaining = catch_up(ChunkReader(chunks), stream, checker, remaining)
        beside_work = was_busy or default_stream_is_busy(stream.gpu)
        if through_host_only or (kvikio := kvikio_for_load(beside_work=beside_work)) is None:
            upload_small(stream, checker, small)
        else:
            with Window(kvikio, chunks) as window:
                remaining = _start_raw_reads(chunks, window, checker, remaining, is_prefetch)
                upload_small(stream, checker, small)
                window.settle()
        upload_chunks(chunks, checker, remaining)


def _start_raw_reads(
    chunks: Objects, window: Window, checker: Checker, reads: list[ChunkRead], is_prefetch: bool
) -> list[ChunkRead]:
    """Start reading whole raw chunks straight into their arrays. Return the other reads."""
    raw = _may_be_raw(chunks, {read.chunk.digest for read in reads if read.chunk.recipe is None})
    whole, others = list[ChunkRead](), list[ChunkRead]()
    for read in reads:
        is_whole = read.piece.is_whole and read.chunk.recipe is None and read.chunk.digest in raw
        (whole if is_whole else others).append(read)
    step = descriptor_share(one_in=16, at_most=16)
    openers, prefetches = min(step, chunks.backend.concurrency), uses_page_cache()
    for number, start in enumerate(range(0, len(whole), step)):
        batch = whole[start : start + step]
        looks_again = is_prefetch and number and not number % _LOOK_AGAIN_EVERY
        if looks_again and _training_has_begun(window, batch[0].span.device):
            return others + whole[start:]
        files = parallel_map(lambda read: chunks.open_raw(read.chunk), batch, openers)
        with ExitStack() as stack:
            opened = [stack.enter_context(file) for file in files if file is not None]
            if prefetches:  # this overlaps with kvikio's copies of earlier batches
                parallel_map(lambda file: file.prefetch(), list(filter(_is_cold, opened)), step)
            for read, file in zip(batch, files, strict=True):
                if file is None:
                    others.append(read)
                    continue
                on_done = partial(checker.add, Upload(read.span, read.chunk.digest, file.label))
                window.read(read.chunk, str(file.local_path), read.span, on_done)
    return others


def _may_be_raw(chunks: Objects, wanted: set[str]) -> set[str]:
    """Drop the digests that have no raw file in a directory, without a call for each of them."""
    if not wanted or chunks.backend.folder(chunks.tree) is None:
        return wanted
    paths = [chunks.backend.local.locate(digests.path_of(chunks.tree, each)) for each in wanted]
    [statuses] = engine.call([("status", path) for path in paths])
    return {each for each, status in zip(wanted, statuses, strict=True) if status is not None}


def _training_has_begun(window: Window, gpu: int) -> bool:
    """Return whether a load that began between two steps should now leave kvikio."""
    if not must_avoid_kvikio(beside_work=default_stream_is_busy(gpu)):
        return False
    window.settle()  # kvikio's own copies are on blocking streams, which may look like such work
    return default_stream_is_busy(gpu)


def _is_cold(file: Readable) -> bool:
    return isinstance(file, File) and page_cache.cached_bytes(file.fd, 0, file.size) == 0
