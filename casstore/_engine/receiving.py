"""Saves a tensor whose chunks arrive over time, at the pace of someone else.

The chunks wait in the writer's staging folder, where `gc()` leaves them alone, so no lock that
could keep anyone waiting is held until all have come.
"""

import os

from casstore._engine import saving
from casstore._engine.info import Info
from casstore._engine.parts import Parts
from casstore._engine.saving import Condition
from casstore._format import manifest
from casstore._format.digests import digest_of
from casstore._format.tree import Chunk, Tensor
from casstore._runtime.memory import Memory
from casstore._runtime.threads import parallel_map
from casstore._storage.files import Descriptor
from casstore._storage.staging import StagedFile


class _Reopened(StagedFile):
    """Waiting files are closed, since there may be more of them than descriptors."""

    def __init__(self, location: str) -> None:
        Descriptor.__init__(self, location, os.O_WRONLY)
        self.location = location


class IncomingTensor:
    """Until `commit`, the store shows no trace of it. `close` must follow in any case."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._writer = parts.writer()
        self._waiting: dict[str, tuple[str, str]] = {}  # by digest: the location and suffix

    def stage(self, data: Memory, width: int | None) -> Chunk:
        """Any number of threads may call this. `width` is as for `codec.encode`."""
        digest = digest_of(data.data)
        if digest not in self._waiting:
            pieces, suffix = self._parts.chunks.encode(digest, data.data, width)
            with self._writer.create() as file:
                file.write(pieces)
                self._writer.seal(file)
            self._waiting[digest] = file.location, suffix
        return Chunk(digest, data.size)

    def commit(self, name: str, tensor: Tensor, condition: Condition) -> Info:
        """`tensor` lists chunks that `stage` gave."""
        with self._parts.holding_off_collection():
            parallel_map(self._publish, list(set(tensor.chunks)), self._parts.io_width())
            body = manifest.encode_body(tensor, None)
            trees = tensor, None
            return saving.commit(self._parts, self._writer, name, body, b"", trees, condition)

    def close(self) -> None:
        self._writer.close()

    def _publish(self, chunk: Chunk) -> None:
        location, suffix = self._waiting[chunk.digest]
        self._parts.chunks.add_staged(self._writer, *chunk, lambda: (_Reopened(location), suffix))
