"""Fills host memory with chunks, through the engine.

In a directory, the engine runs all reads as one batch. A read that fails there is repeated alone,
with its files opened by `Objects.read`, which finds spares and reports damage. On a bucket, every
read is run alone in that way.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress

import numpy as np

from casstore._engine import engine
from casstore._engine.jobs import Check, Destination, Failure, OpenFile, Read, raise_errors
from casstore._format.checksums import summary
from casstore._format.chunks import Chunk, Patch
from casstore._format.slices import Piece
from casstore._repository.objects.base import Objects, is_damage
from casstore._repository.objects.content import Content
from casstore._runtime.memory import Memory
from casstore._runtime.progress import advance
from casstore._runtime.threads import cpu_concurrency, parallel_map
from casstore.errors import CorruptError

_KEPT_PACKS = 64  # each is under 1 MiB


def read_of(chunk: Chunk, piece: Piece, out: Memory) -> Read:
    return Read(chunk, out, piece.start, piece.stop, piece.cuts)


@contextmanager
def ignoring_damage() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_damage(error):
            raise


class ChunkReader:
    """Reads for one operation. Its threads share the packs of patches that it has read."""

    def __init__(self, chunks: Objects, check: Check | None = None) -> None:
        self._chunks = chunks
        self._check = chunks.check if check is None else check
        self._packs: dict[str, memoryview] = {}
        self._turns: dict[str, threading.Lock] = {}

    # Batches

    def fill(
        self, reads: Sequence[tuple[Piece, Memory]], destination: Destination = Destination.EXISTING
    ) -> None:
        """Read each piece into its memory."""
        jobs = []
        for piece, out in reads:
            if isinstance(piece.content, Chunk):
                jobs.append(read_of(piece.content, piece, out))
            else:
                out.data[:] = piece.extract(piece.content).data  # NumPy would release the GIL
        self.read_all(jobs, destination, counted=True)

    def read_all(
        self,
        jobs: Sequence[Read],
        destination: Destination = Destination.EXISTING,
        *,
        counted: bool = False,
    ) -> None:
        """Run reads, and raise the first failure. With `counted`, they count as progress."""

        def read(job: Read) -> None:
            self.read(job, destination)
            if counted:
                advance(job.out.size)

        left = list(compress(jobs, self._run_batch(jobs, destination, counted=counted)))
        parallel_map(read, left, self._concurrency)

    def try_reading(self, jobs: Sequence[Read]) -> list[bool]:
        """Return whether each read succeeded. Damage does not raise here."""

        def read(number: int) -> None:
            with ignoring_damage():
                self.read(jobs[number])
                failed[number] = False

        failed = self._run_batch(jobs, Destination.EXISTING, counted=False)
        parallel_map(read, list(compress(range(len(jobs)), failed)), self._concurrency)
        return [not each for each in failed]

    def catch_up(self, held: Sequence[tuple[Chunk, Memory]]) -> list[bool]:
        """Update memory that holds earlier versions of chunks.

        Return whether each is now current.
        """
        is_current, jobs = [False] * len(held), {}
        for number, checksums in enumerate(engine.checksums([out.data for _, out in held])):
            chunk, out = held[number]
            states = [patch.applies_to for patch in chunk.patches]
            if checksums == chunk.checksums and self._check is Check.CHECKSUMS:
                is_current[number] = True
            elif checksums == chunk.checksums or not chunk.checksums:
                jobs[number] = Read.whole(chunk, out, len(states))
            elif (state := summary(checksums)) in states:
                jobs[number] = Read.whole(chunk, out, len(states) - 1 - states[::-1].index(state))
        # Only verification shows that the memory held that version, so verify even with
        # verify=False.
        checked = self if self._check else ChunkReader(self._chunks, Check.DIGEST)
        for number, is_done in zip(jobs, checked.try_reading(list(jobs.values())), strict=True):
            is_current[number] = is_done
        return is_current

    def _run_batch(
        self, jobs: Sequence[Read], destination: Destination, *, counted: bool
    ) -> list[bool]:
        """Return whether each job is still to be done."""
        if not jobs or (folder := self._chunks.backend.folder(self._chunks.tree)) is None:
            return [True] * len(jobs)
        failures = engine.read(jobs, folder, self._check, destination, counted=counted)
        return [failure is not None for failure in failures]

    @property
    def _concurrency(self) -> int:
        return max(cpu_concurrency(), self._chunks.backend.concurrency)

    # Single reads

    def read(self, job: Read, destination: Destination = Destination.EXISTING) -> None:
        """Run one read, and raise its failure."""
        chunk = job.chunk
        if chunk.recipe is not None or job.applied is not None:
            return self._rebuild(job, destination)
        # If most of a remote chunk is wanted, fetch all of it, so that it can be cached.
        needs_all = self._check is not Check.NOTHING and not chunk.checksums
        whole = needs_all or 2 * (job.stop - job.start) > chunk.size
        run = partial(Content.run, job=job, check=self._check, destination=destination)
        return self._chunks.read(chunk.digest, chunk.size, run, whole=whole)

    def take(self, chunk: Chunk, piece: Piece) -> Memory:
        """Return a piece in new memory, for a reader that goes through a chunk in parts."""
        if (
            chunk.recipe is None
            and self._check is not Check.NOTHING
            and (self._check is Check.DIGEST or not chunk.checksums)
        ):
            part = self._chunks.read_range(chunk.digest, chunk.size, piece.start, piece.stop)
            if piece.cuts is None:
                return part
            (whole := np.empty(chunk.size, np.uint8))[piece.start : piece.stop] = part
            return piece.extract(whole)
        self.read(read_of(chunk, piece, out := np.empty(piece.size, np.uint8)))
        return out

    def _rebuild(self, job: Read, destination: Destination) -> None:
        chunk, whole = job.chunk, job.chunk.whole
        patches = chunk.patches[job.applied :]
        packs = {each.pack.digest: OpenFile(self._pack_of(each)) for each in patches}

        def rebuild(content: Content) -> Failure | None:
            files = {whole.digest: content.lend(0, whole.size)} | packs
            if (failure := engine.read([job], files, self._check, destination)[0]) is not None:
                content.check()  # raises if this file is the cause
            return failure

        if job.applied is None:
            failure = self._chunks.read(whole.digest, whole.size, rebuild)
        else:
            [failure] = engine.read([job], packs, self._check)
        raise_errors([failure])
        if failure is not None:
            error = CorruptError(f"its patches do not give the chunk {chunk.digest}")
            error.digest = whole.digest
            raise error

    def _pack_of(self, patch: Patch) -> memoryview:
        pack = patch.pack
        if patch.size == pack.size:
            return self._read_pack(pack)
        if (data := self._packs.get(pack.digest)) is None:
            with self._turns.setdefault(pack.digest, threading.Lock()):
                if (data := self._packs.get(pack.digest)) is None:
                    data = self._packs[pack.digest] = self._read_pack(pack)
            for oldest in list(self._packs)[:-_KEPT_PACKS]:
                self._packs.pop(oldest, None)
        return data

    def _read_pack(self, pack: Chunk) -> memoryview:
        self.read(Read.whole(pack, data := np.empty(pack.size, np.uint8)))
        return data.data
