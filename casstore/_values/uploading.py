"""Implements `store.save_file()`, which saves a stream of bytes as one `bytes` value."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

from casstore._engine import ENGINE
from casstore._format import limits
from casstore._format.chunks import Chunk
from casstore._format.dtypes import TensorSpec
from casstore._format.names import check_name
from casstore._format.tree import BYTES, Tensor
from casstore._repository.blobs import as_data, limit_of
from casstore._repository.ordering import Ticket
from casstore._repository.pending import PendingChunks
from casstore._repository.repository import Repository
from casstore._repository.streams import run_ahead
from casstore._repository.transaction import Transaction
from casstore._runtime.jobs import Job
from casstore._runtime.memory import Memory, as_memory, huge_memory
from casstore._runtime.operations import count_bytes
from casstore._runtime.progress import advance
from casstore._values.info import Info
from casstore._values.saving import Save, save, save_alone
from casstore._values.tree.flattening import Flattened
from casstore.errors import ConflictError

_SMALL_BYTES = 1 << 20
# These two keep an upload below 64 MiB, since each chunk in progress takes up to 16.
_SPOOLING_CHUNKS = 2
_UPLOADING_CHUNKS = 2
_BUCKET_ROUND_CHUNKS = 16


class FileUpload:
    """Stores a file that arrives in pieces. It holds no lock while it waits for them.

    Each chunk goes to a temporary file while the next is gathered. In a directory, they all enter
    the store at the commit. On a bucket they are uploaded and pinned in rounds, so that the local
    disk need not hold the whole file.
    """

    READ_BYTES = 1 << 20

    def __init__(
        self,
        repository: Repository,
        name: str,
        meta: Any = None,
        condition: tuple[bool, str | None] = (True, None),
        max_bytes: int | None = None,
    ) -> None:
        repository.require_writable()
        self._repository = repository
        self.name, self.size = check_name(name), 0
        self._meta = Flattened.of(None, meta).meta
        self._condition = condition
        self._limit = limit_of(max_bytes)
        self._small: bytearray | None = bytearray()  # all of the file, until it outgrows that
        self._buffer: Memory | None = None
        self._filled, self._chunk_bytes = 0, Transaction.CHUNK_BYTES
        self._free: list[Memory] = []
        self._spooling: deque[tuple[Job[Chunk], Memory]] = deque()
        self._pending: PendingChunks | None = None
        self._tensor = Tensor(BYTES, TensorSpec("uint8", (0,)))
        self._uploaded = 0

    @property
    def is_conditional(self) -> bool:
        return self._condition != (True, None)

    @property
    def is_small(self) -> bool:
        """Whether the whole file is in memory, so that there is nothing to clean up."""
        return self._small is not None

    def check(self, ticket: Ticket) -> None:
        """Raise if the condition fails already, before any of the source has been consumed."""
        ticket.wait()
        self._repository.check_condition(self.name, *self._condition)

    def gather(self, piece: Any) -> Iterator[Memory]:
        """Copy a piece, and yield each chunk that is full, for `write`. This does no I/O."""
        rest = memoryview(as_data(piece, "a file"))
        self.size += len(rest)
        limits.enforce(f"the size of {self.name!r} in bytes", self.size, self._limit)
        if (small := self._small) is not None:
            if self.size <= min(_SMALL_BYTES, self._chunk_bytes):
                small += rest
                return
            self._small = None
            yield from self._fill(memoryview(small))
        yield from self._fill(rest)

    def _fill(self, rest: memoryview) -> Iterator[Memory]:
        while rest:
            if self._buffer is None:  # it is aligned, so it can be written with O_DIRECT
                self._buffer = self._free.pop() if self._free else huge_memory(self._chunk_bytes)
            count = min(len(rest), self._chunk_bytes - self._filled)
            self._buffer[self._filled : self._filled + count] = as_memory(rest[:count])
            rest, self._filled = rest[count:], self._filled + count
            if self._filled == self._chunk_bytes:
                chunk, self._buffer, self._filled = self._buffer, None, 0
                yield chunk

    def write(self, chunk: Memory) -> None:
        """Start to store a chunk. Wait first if too many are in progress."""
        pending = self._pending = self._pending or self._repository.pending_chunks()
        # The Python engine needs several times a chunk's memory to compress it.
        is_costly = self._repository.compress and ENGINE == "python"
        self._collect(leave=0 if is_costly else _SPOOLING_CHUNKS - 1)
        self._spooling.append((run_ahead(partial(pending.spool, self._tensor, chunk)), chunk))
        waiting = len(self._tensor.chunks) + len(self._spooling) - self._uploaded
        if self._repository.directory is None and waiting >= _BUCKET_ROUND_CHUNKS:
            self._collect()
            self._free.clear()  # the uploads need that memory
            self._repository.write(None, partial(self._upload_round, pending))

    def _collect(self, *, leave: int = 0) -> None:
        while len(self._spooling) > leave:
            job, buffer = self._spooling[0]
            job.join(cancellable=True)
            self._tensor.chunks.append(job.result())
            self._spooling.popleft()
            self._free.append(buffer)
            advance(buffer.size)

    def _upload_round(self, pending: PendingChunks, transaction: Transaction) -> None:
        pending.publish(transaction, _UPLOADING_CHUNKS)
        pending.pin(transaction, self._tensor.chunks[self._uploaded :])
        self._uploaded = len(self._tensor.chunks)

    def as_save(self, ticket: Ticket) -> Save:
        """Return the ordinary save of a small file."""
        assert self._small is not None
        flattened = Flattened.of(bytes(self._small))
        flattened.meta = self._meta
        return Save(self.name, flattened, *self._condition, None, ticket)

    def finish(self) -> None:
        """Store the last chunk, and wait for all. Call this before taking the commit's ticket."""
        if self._buffer is not None:
            last, self._buffer = self._buffer[: self._filled], None
            self.write(last)
        self._collect()
        self._free.clear()

    def commit(self, ticket: Ticket) -> Info:
        if self._pending is None:
            return save_alone(self._repository, self.as_save(ticket))
        pending, tensor = self._pending, self._tensor
        tensor.spec = TensorSpec("uint8", (self.size,))

        def commit(transaction: Transaction) -> Info:
            self._repository.check_condition(self.name, *self._condition)
            if missing := transaction.count_missing(tensor.chunks[: self._uploaded]):
                raise ConflictError(
                    f"{self.name!r} is not saved: {missing} of its chunks have gone from the "
                    "store. This happens if gc runs with offline=True, or if the upload is paused "
                    "for so long that gc considers it dead. Save the file again"
                )
            pending.publish(transaction, _UPLOADING_CHUNKS)
            count_bytes(self.size)
            return save(self.name, Flattened(tensor, self._meta), *self._condition, transaction)

        return self._repository.write(ticket, commit)

    def close(self) -> None:
        """Remove what has not been committed."""
        try:
            for job in [job for job, _ in self._spooling if not job.cancel()]:
                job.join()
        finally:
            self._spooling.clear()
            self._buffer, self._free = None, []
            if self._pending is not None:
                self._pending.close()
