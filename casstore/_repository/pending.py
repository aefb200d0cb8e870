"""The chunks of a write that spans several calls, and so cannot block `gc()` in between."""

import threading
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from casstore._backends.base import Writer
from casstore._backends.staging import StagedFile
from casstore._engine import engine
from casstore._format.chunks import Chunk, objects_of
from casstore._format.tree import Tensor
from casstore._repository.leases import Pins
from casstore._repository.objects.chunks import Chunks
from casstore._repository.objects.sources import width_of
from casstore._repository.transaction import Transaction
from casstore._runtime.memory import Memory
from casstore._runtime.operations import count_dedup_hit
from casstore._runtime.threads import parallel_map


class PendingChunks:
    """Protects chunks from `gc()` until it is closed or dropped. Any thread may use it."""

    def __init__(self, chunks: Chunks, writer: Writer) -> None:
        self._chunks = chunks
        self._writer = writer
        self._spooled: dict[Chunk, tuple[StagedFile, str]] = {}
        self.staging = writer.staging
        self._pins: Pins | None = None
        self._pinning = threading.Lock()
        self._held = ExitStack()
        self._held.callback(writer.close)
        self.close = weakref.finalize(self, self._held.close)
        self.close.atexit = False  # an exit handler may still want to commit

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # pins belong to this process

    def pin(self, transaction: Transaction, chunks: Iterable[Chunk]) -> None:
        """Make stored chunks durable, and protect them after the transaction has ended."""
        transaction.flush()
        digests = [chunk.digest for chunk in objects_of(chunks)]
        self.staging.pin(digests)
        if digests and self._chunks.lease_of(transaction.writer):
            with self._pinning:
                if self._pins is None:
                    self._pins = Pins(self._chunks.backend)
                    self._held.callback(self._pins.close)
            self._pins.add(digests)

    def spool(self, tensor: Tensor, data: Memory) -> Chunk:
        """Write a chunk of a tensor to a temporary file. It enters the store at `publish`."""
        [chunk] = engine.hash([data.data])
        if chunk not in self._spooled:
            width = width_of(tensor.kind, tensor.spec.dtype)
            pieces, suffix = self._chunks.encode(chunk.digest, data.data, width)
            # A directory's writer makes the file itself, and may bypass the page cache.
            if not isinstance(file := self._writer.prepare(pieces), StagedFile):
                with self.staging.create(pieces) as file:
                    file.seal(sync=self._writer.syncs)  # close it, to save descriptors
            self._spooled[chunk] = file, suffix
        return chunk

    def publish(self, transaction: Transaction, uploads: int = 0) -> None:
        """Move the spooled chunks into the store. `uploads` limits a bucket's parallel uploads."""
        is_remote = self._chunks.backend.directory is None

        def add(chunk: Chunk) -> None:
            spooled = self._spooled[chunk]
            writer = transaction.writer
            if not self._chunks.add_file(writer, chunk.digest, chunk.size, lambda: spooled):
                count_dedup_hit()
            if is_remote:
                self.staging.discard(spooled[0].location)

        parallel_map(add, list(self._spooled), uploads if is_remote else 0)
        self._spooled.clear()
