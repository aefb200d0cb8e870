"""Saves a tensor whose chunks arrive over time, at the pace of someone else.

The chunks wait in the writer's staging folder, where `gc()` leaves them alone, so no lock that
could keep anyone waiting is held until all have come.
"""

import os
from collections.abc import Callable

from casstore._engine import saving
from casstore._engine.info import Info
from casstore._engine.parts import Parts
from casstore._engine.saving import Condition
from casstore._format import manifest
from casstore._format.digests import digest_of
from casstore._format.tree import Chunk, Tensor
from casstore._runtime.memory import Memory
from casstore._runtime.threads import io_width, parallel_map
from casstore._storage import locks
from casstore._storage.files import Descriptor
from casstore._storage.objects import Objects
from casstore._storage.staging import StagedFile
from casstore._storage.writer import Writer


class _Reopened(StagedFile):
    """Waiting files are closed, since there may be more of them than descriptors."""

    def __init__(self, location: str) -> None:
        Descriptor.__init__(self, location, os.O_WRONLY)
        self.location = location


class _Waiting(Objects):
    """Encodes and writes what it is given, and publishes nothing."""

    def __init__(self, like: Objects) -> None:
        super().__init__(like.directory, like.tree, compress=like.compress, verify=like.verify)
        self.files: dict[str, tuple[str, str]] = {}

    def add_staged(
        self, writer: Writer, digest: str, size: int, stage: Callable[[], tuple[StagedFile, str]]
    ) -> None:
        if digest not in self.files:
            file, suffix = stage()
            with file:
                writer.seal(file)
            self.files[digest] = file.location, suffix


class IncomingTensor:
    """Until `commit`, the store shows no trace of it. `close` must follow in any case."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._writer = parts.writer()
        self._waiting = _Waiting(parts.chunks)

    def stage(self, data: Memory, width: int | None) -> Chunk:
        """Any number of threads may call this. `width` is as for `codec.encode`."""
        digest = digest_of(data.data)
        self._waiting.add(self._writer, digest, data.data, width)
        return Chunk(digest, data.size)

    def commit(self, name: str, tensor: Tensor, condition: Condition) -> Info:
        """`tensor` lists chunks that `stage` gave."""
        with locks.holding_off_collection(self._parts.directory):
            parallel_map(self._publish, list(set(tensor.chunks)), io_width())
            body = manifest.encode_body(tensor, None)
            trees = tensor, None
            return saving.commit(self._parts, self._writer, name, body, b"", trees, condition)

    def close(self) -> None:
        self._writer.close()

    def _publish(self, chunk: Chunk) -> None:
        location, suffix = self._waiting.files[chunk.digest]
        self._parts.chunks.add_staged(self._writer, *chunk, lambda: (_Reopened(location), suffix))
