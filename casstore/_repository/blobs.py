"""Stores and reads blobs: whole, in batches, and as streams."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from blake3 import blake3

from casstore._backends.directory_writer import DirectoryWriter
from casstore._backends.staging import StagedFile
from casstore._engine import engine
from casstore._engine.jobs import Encoded, Write
from casstore._format import digests, frames, limits
from casstore._repository.group_commit import MAX_GROUPED_BYTES, Group, QueuedWrite
from casstore._repository.objects.base import SMALL_FILE_BYTES, MissingObjectError, Objects
from casstore._repository.repository import Repository
from casstore._runtime.buffers import BUFFER_BYTES, scratch
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.memory import Data, Memory, as_memory
from casstore._runtime.operations import count_bytes, count_dedup_hit
from casstore._runtime.progress import advance, begin_stage
from casstore._runtime.threads import cpu_concurrency, parallel_map
from casstore.errors import MismatchError

BATCH_BYTES = 4 << 20
_ENCODE_BYTES = 512 << 10
_CACHED_READ_BYTES = 64 << 10


def as_data(data: Any, what: str = "a blob") -> Data:
    """Return any buffer as a flat sequence of bytes. A `bytes` object is returned as it is."""
    if type(data) is bytes:
        return data
    try:
        view = memoryview(data)
    except (TypeError, ValueError):
        hint = ": encode it first" if isinstance(data, str) else ""
        raise TypeError(f"{what} is made of bytes, not {type(data).__name__}{hint}") from None
    if view.format == "O":
        raise TypeError(f"{what} is made of bytes, not of an array of Python objects")
    return view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()


def put_many(repository: Repository, datas: list[Data]) -> list[str]:
    stored = _store_batch(repository, [data for data in datas if len(data) <= BUFFER_BYTES])
    small = iter(stored)
    return [
        _log_put(data, *next(small))
        if len(data) <= BUFFER_BYTES
        else put_pieces(repository, [data])
        for data in datas
    ]


def _store_batch(repository: Repository, datas: list[Data]) -> list[tuple[str, bool]]:
    """Store blobs that each fit a buffer. Return their digests, and whether each was new."""
    claims: dict[str, object] = {}  # so that only one thread stores content that repeats

    def add(data: Data) -> tuple[str, bool]:
        digest, claim = digests.digest_of(data), object()
        is_first = claims.setdefault(digest, claim) is claim
        return digest, is_first and repository.blobs.add(writer, digest, data)

    def add_copy(data: Data) -> tuple[str, bool]:
        if type(data) is bytes and len(data) <= SMALL_FILE_BYTES:
            return add(data)
        with scratch(len(data)) as private:  # the caller may change its buffer meanwhile
            private[:] = as_memory(data)
            return add(private.data)

    stored: dict[int, tuple[str, bool]] = {}
    with repository.writer() as writer:
        small = {n: data for n, data in enumerate(datas) if len(data) <= SMALL_FILE_BYTES}
        writer.expect(len(small))
        if len(small) > 1 and isinstance(writer, DirectoryWriter):
            stored = _write_new(repository.blobs, writer, small)
            claims |= dict.fromkeys(digest for digest, _ in stored.values())
        left = [number for number in range(len(datas)) if number not in stored]
        others = [datas[number] for number in left]
        if len(small) == len(datas) and writer.threads_for_small_files == 1:
            stored.update(zip(left, parallel_map(add_copy, others, 1), strict=True))
        else:
            stored.update(zip(left, repository.parallel_map(add_copy, others), strict=True))
        writer.flush()
    return [stored[number] for number in range(len(datas))]


def _write_new(
    blobs: Objects, writer: DirectoryWriter, datas: dict[int, Data]
) -> dict[int, tuple[str, bool]]:
    """Write, in one batch, the blobs that have no file yet. Return the results of only those."""
    folder, staging = blobs.backend.folder(blobs.tree), writer.staging
    assert folder is not None
    jobs = [Write(as_memory(data), None, staging.reserve()) for data in datas.values()]
    results = writer.write_objects(jobs, folder, compress=blobs.compress, counted=False)
    stored, paths = {}, {}
    for number, job, (chunk, suffix) in zip(datas, jobs, results, strict=True):
        if suffix is None:
            staging.forget(job.location)
        else:
            stored[number] = chunk.digest, True
            paths[job.location] = digests.path_of(blobs.tree, chunk.digest, suffix)
    writer.add_written(paths)
    return stored


def _log_put(data: Data, digest: str, is_new: bool) -> str:
    count_bytes(len(data))
    if not is_new:
        count_dedup_hit()
    return digest


def may_group(repository: Repository, data: Any) -> bool:
    """Return whether a `put` of this data should go through group commit."""
    try:
        return repository.shares_syncs and memoryview(data).nbytes <= MAX_GROUPED_BYTES
    except (TypeError, ValueError):
        return False


def group_of_puts(repository: Repository) -> Group[Data, str]:
    def run_batch(puts: list[QueuedWrite[Data, str]]) -> None:
        stored = _store_batch(repository, [put.item for put in puts])
        for put, (digest, is_new) in zip(puts, stored, strict=True):
            put.outcome = put.context.run(_log_put, put.item, digest, is_new)

    return Group(lambda data: put_many(repository, [data])[0], run_batch)


def put_pieces(
    repository: Repository,
    pieces: Iterable[Any],
    max_bytes: int | None = None,
    expected: str | None = None,
) -> str:
    upload = Upload(repository, max_bytes, expected)
    try:
        for piece in pieces:
            for batch in upload.gather(piece):
                upload.write(batch)
        return upload.finish()
    finally:
        upload.close()


def limit_of(max_bytes: int | None) -> int:
    """Return the most bytes that a stream may have."""
    if max_bytes is not None and not max_bytes >= 0:
        raise ValueError("max_bytes cannot be negative")
    return min(limit for limit in (limits.DECODED_BYTES, max_bytes) if limit is not None)


class Upload:
    """Stores a blob that arrives in pieces. It holds no lock, so a slow source blocks nobody."""

    READ_BYTES = BATCH_BYTES

    def __init__(
        self, repository: Repository, max_bytes: int | None, expected_digest: str | None
    ) -> None:
        self._limit = limit_of(max_bytes)
        self._expected = None if expected_digest is None else digests.parse_digest(expected_digest)
        self._blobs = repository.blobs
        self._writer = repository.writer()
        self._hasher = blake3()
        self._gathered = bytearray()
        self._size = 0
        self._file: StagedFile | None = None
        self._entries: bytearray | None = None  # index entries, if the file is compressed

    def gather(self, piece: Any) -> Iterator[Data]:
        """Buffer a piece, and yield the batches that are now full. This does no I/O."""
        rest = memoryview(as_data(piece))
        self._size += len(rest)
        limits.enforce("the size of the blob in bytes", self._size, self._limit)
        while len(rest) >= (room := BATCH_BYTES - len(self._gathered)):
            if room == BATCH_BYTES and type(piece) is bytes:
                yield rest[:room]
            else:
                self._gathered += rest[:room]
                batch, self._gathered = self._gathered, bytearray()
                yield batch
            rest = rest[room:]
        self._gathered += rest

    def write(self, batch: Data) -> None:
        check_cancelled()
        steps: list[Callable[[], object]] = [
            partial(self._append, as_memory(batch)),
            partial(self._hasher.update, batch),
        ]
        parallel_map(lambda step: step(), steps, cpu_concurrency())
        advance(len(batch))

    def finish(self) -> str:
        digest = self._hasher.copy().update(self._gathered).hexdigest()
        if self._expected not in (None, digest):
            raise MismatchError(
                f"the stream has the digest {digest}, not {self._expected}, so nothing was stored"
            )
        if self._file is None:
            is_new = self._blobs.add(self._writer, digest, self._gathered)
        else:
            file = self._append(as_memory(self._gathered))
            if self._entries is not None:
                file.write([frames.encode_index(self._entries, digest, self._size, 1)])
            suffix = digests.RAW if self._entries is None else digests.ZSTD
            is_new = self._blobs.add_file(self._writer, digest, self._size, lambda: (file, suffix))
        self._writer.flush()
        advance(len(self._gathered))
        count_bytes(self._size)
        if not is_new:
            count_dedup_hit()
        self.close()  # now, because an async caller's own `close` may wait behind other calls
        return digest

    def close(self) -> None:
        if self._file is not None:
            self._file.release()
        self._writer.close()

    def _append(self, batch: Memory) -> StagedFile:
        """Write a batch to the temporary file. The first batch decides whether to compress."""
        first = self._file is None
        file = self._file = self._file or self._writer.staging.create()
        runs: list[Encoded] = []
        if self._entries is not None or (first and self._blobs.compress):
            starts = range(0, batch.size, _ENCODE_BYTES)
            runs = engine.encode([(batch.data[at : at + _ENCODE_BYTES], None) for at in starts])
            if first and frames.is_worth_keeping(sum(run.size for run in runs), batch.size):
                self._entries = bytearray()
        if self._entries is None:
            file.write([batch.data])
        else:
            file.write([run.frames for run in runs])
            self._entries += b"".join(run.entries for run in runs)
        return file


def get(repository: Repository, digest: str) -> bytes:
    try:
        return repository.blobs.read(digest, None, lambda blob: blob.read(verify=repository.verify))
    except MissingObjectError:
        raise repository.no_blob(digest) from None


def get_many(repository: Repository, wanted: list[str]) -> list[bytes]:
    # Blobs in the page cache are read faster by one thread than by many that share the GIL.
    found = [get_if_cached(repository, digest) for digest in wanted]
    missing = [digest for digest, data in zip(wanted, found, strict=True) if data is None]
    fetched = iter(repository.parallel_map(partial(get, repository), missing))
    return [next(fetched) if data is None else data for data in found]


def get_if_cached(repository: Repository, digest: str) -> bytes | None:
    """Return a small uncompressed blob if it is valid and in the page cache, or else None."""
    data = repository.backend.read_if_cached(
        digests.path_of(repository.blobs.tree, digest), _CACHED_READ_BYTES
    )
    if data is None or (repository.verify and not engine.matches(data, b"", bytes.fromhex(digest))):
        return None
    return data


def stream(repository: Repository, digest: str) -> Generator[bytes, None, None]:
    with repository.open_blob(digest) as content:
        begin_stage("reading", content.size)
        left = content.size
        for piece in content.verified_pieces(repository.blobs.check):
            advance(piece.size)
            if (left := left - piece.size) == 0:
                content.file.release()  # so that a finished stream holds no descriptor
            yield piece.tobytes()


def delete(repository: Repository, digest: str) -> None:
    with repository.writer() as writer:
        removed = False
        for at in reversed(repository.blobs.present(digest)):
            with suppress(FileNotFoundError):
                writer.delete(at.path)
                removed = True
        if not removed:
            raise repository.no_blob(digest)
