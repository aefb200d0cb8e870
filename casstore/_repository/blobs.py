"""Blobs: whole, in batches, and as streams."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from blake3 import blake3

from casstore._backends.base import Writer
from casstore._backends.staging import StagedFile
from casstore._engine import engine
from casstore._engine.jobs import Encoded
from casstore._format import digests, frames, limits
from casstore._repository.grouping import GROUPED_BYTES, flush_for
from casstore._repository.objects.base import SMALL_FILE_BYTES, MissingObjectError
from casstore._repository.repository import Repository
from casstore._runtime.buffers import BUFFER_BYTES, scratch
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.groups import Call, Group
from casstore._runtime.memory import Data, Memory, as_memory
from casstore._runtime.operations import count_bytes, count_dedup_hit
from casstore._runtime.progress import advance, begin_stage
from casstore._runtime.threads import cpu_concurrency, parallel_map
from casstore.errors import MismatchError

T = TypeVar("T")
R = TypeVar("R")

BATCH_BYTES = 4 << 20
_ENCODE_BYTES = 512 << 10
_NO_HOP_BYTES = 64 << 10


def as_data(data: Any) -> Data:
    """Any buffer as flat bytes. `bytes` stay as they are."""
    if type(data) is bytes:
        return data
    try:
        view = memoryview(data)
    except (TypeError, ValueError):
        hint = ": encode it first" if isinstance(data, str) else ""
        raise TypeError(f"a blob is made of bytes, not {type(data).__name__}{hint}") from None
    if view.format == "O":
        raise TypeError("a blob is made of bytes, not of an array of Python objects")
    return view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()


def put_many(repository: Repository, datas: list[Data]) -> list[str]:
    with repository.writer() as writer:
        found = _for_each(repository, writer, partial(_add, repository, writer, {}), datas, datas)
        writer.flush()
    return [
        digest or put_pieces(repository, [data]) for digest, data in zip(found, datas, strict=True)
    ]


def _for_each(
    repository: Repository, writer: Writer, add: Callable[[T], R], items: list[T], datas: list[Data]
) -> list[R]:
    writer.expect(small_files := sum(len(data) <= SMALL_FILE_BYTES for data in datas))
    if small_files == len(datas) and writer.threads_for_small_files == 1:
        return parallel_map(add, items, 1)
    return repository.parallel_map(add, items)


def _add(repository: Repository, writer: Writer, claims: dict[str, object], data: Data) -> str:
    """Add a blob and give its digest, or "" for one that is too large to hold in a buffer."""
    if len(data) > BUFFER_BYTES:
        return ""
    if type(data) is bytes and len(data) <= SMALL_FILE_BYTES:
        return _add_private(repository, writer, claims, data)
    with scratch(len(data)) as private:  # the caller may change its buffer meanwhile
        private[:] = as_memory(data)
        return _add_private(repository, writer, claims, private.data)


def _add_private(
    repository: Repository, writer: Writer, claims: dict[str, object], data: Data
) -> str:
    digest = digests.digest_of(data)
    if claims.setdefault(digest, claim := object()) is claim:
        repository.blobs.add(writer, digest, data)
    else:
        count_dedup_hit()
    count_bytes(len(data))
    return digest


def may_share(repository: Repository, data: Any) -> bool:
    """Whether a `put` should share the syncs of others. A large one would hold them up."""
    try:
        return repository.shares_syncs and memoryview(data).nbytes <= GROUPED_BYTES
    except (TypeError, ValueError):
        return False


def group_of_puts(repository: Repository) -> Group[Data, str]:
    return Group(lambda data: put_many(repository, [data])[0], partial(_put_together, repository))


def _put_together(repository: Repository, calls: list[Call[Data, str]]) -> None:
    with repository.writer() as writer:

        def add(call: Call[Data, str]) -> str | None:
            # With claims of its own: it must not rest on a call that may fail or be cancelled.
            return call.attempt(partial(_add, repository, writer, {}))

        found = _for_each(repository, writer, add, calls, [call.item for call in calls])
        flush_for(calls, writer)
    for call, digest in zip(calls, found, strict=True):
        call.outcome = call.outcome or (digest, None)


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


class Upload:
    """A blob that arrives in pieces. It holds no lock that could keep anyone waiting."""

    def __init__(
        self, repository: Repository, max_bytes: int | None, expected_digest: str | None
    ) -> None:
        if max_bytes is not None and max_bytes < 0:
            raise ValueError("max_bytes cannot be negative")
        self._limit = min(limit for limit in (limits.DECODED_BYTES, max_bytes) if limit is not None)
        self._expected = None if expected_digest is None else digests.parse_digest(expected_digest)
        self._blobs = repository.blobs
        self._writer = repository.writer()
        self._hasher = blake3()
        self._gathered = bytearray()
        self._size = 0
        self._file: StagedFile | None = None
        self._entries: bytearray | None = None  # of the frames, if the file is compressed

    def gather(self, piece: Any) -> Iterator[Data]:
        """Copy a piece in, and give the batches that it completes. Touches no file."""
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
            raise MismatchError(f"the stream has the digest {digest}, not {self._expected}")
        if self._file is None:
            self._blobs.add(self._writer, digest, self._gathered)
        else:
            file = self._append(as_memory(self._gathered))
            if self._entries is not None:
                file.write([frames.encode_index(self._entries, digest, self._size, 1)])
            suffix = digests.RAW if self._entries is None else digests.ZSTD
            self._blobs.add_file(self._writer, digest, self._size, lambda: (file, suffix))
        self._writer.flush()
        advance(len(self._gathered))
        count_bytes(self._size)
        self.close()  # at once: an async caller's own close waits behind other calls
        return digest

    def close(self) -> None:
        if self._file is not None:
            self._file.release()
        self._writer.close()

    def _append(self, batch: Memory) -> StagedFile:
        """Write a batch. The first one decides whether the file is compressed."""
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
    # What the kernel has cached is faster on one thread than on many that contend for Python.
    found = [get_if_cached(repository, digest) for digest in wanted]
    missing = [digest for digest, data in zip(wanted, found, strict=True) if data is None]
    fetched = iter(repository.parallel_map(partial(get, repository), missing))
    return [next(fetched) if data is None else data for data in found]


def get_if_cached(repository: Repository, digest: str) -> bytes | None:
    """A small, valid, raw blob, if it can be had without waiting for the disk."""
    data = repository.backend.read_if_cached(
        digests.path_of(repository.blobs.tree, digest), _NO_HOP_BYTES
    )
    if data is None or (repository.verify and digests.digest_of(data) != digest):
        return None
    return data


def stream(repository: Repository, digest: str) -> Generator[bytes, None, None]:
    with repository.open_blob(digest) as content:
        begin_stage("reading", content.size)
        left = content.size
        for piece in content.pieces(verify=repository.verify):
            advance(piece.size)
            if (left := left - piece.size) == 0:
                content.file.release()  # so that a small blob's stream holds none between steps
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
