"""Reads one stored object, raw or compressed, and verifies it by its digest or checksums."""

from collections.abc import Iterator
from typing import Self

import numpy as np
from blake3 import blake3

from casstore._backends.base import InMemory
from casstore._engine import engine
from casstore._engine.jobs import Check, Destination, Failure, OpenFile, Read, Verify, raise_errors
from casstore._format import frames
from casstore._format.checksums import BLOCK_BYTES, checksum
from casstore._format.chunks import Chunk
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.files import File, Readable
from casstore._runtime.memory import Data, Memory, aligned_memory, as_memory, blank_bytes
from casstore._runtime.threads import cpu_concurrency, parallel_map
from casstore.errors import CorruptError

# A piece is hashed while it is still in the CPU's cache. It is a multiple of every block size.
_PIECE_BYTES = 2 << 20
_PARALLEL_FROM_BYTES = 32 << 20


def hasher_for(size: int) -> blake3:
    """Return a hasher, with its own threads if `size` is large.

    The global pool breaks at a fork.
    """
    return blake3(max_threads=min(cpu_concurrency(), 8) if size >= _PARALLEL_FROM_BYTES else 1)


class Content:
    """An open object, which owns `file`. If `size` is given, any other size is corruption."""

    def __init__(self, file: Readable, digest: str, suffix: str, size: int | None = None) -> None:
        self.file = file
        self.digest = digest
        self.suffix = suffix
        try:
            self.index = frames.read_index(file, digest, suffix)
            self.size = file.size if self.index is None else self.index.size
            if size is not None and self.size != size:
                raise CorruptError(f"{file.label} holds {self.size:,} bytes instead of {size:,}")
        except BaseException as error:
            self.__exit__(None, error)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        try:
            if isinstance(error, CorruptError):
                self.blame(error)
            elif isinstance(error, OSError) and self.file.local_path is not None:
                self.file.mark_damaged()
        finally:
            self.file.release()

    def blame(self, error: CorruptError) -> None:
        """Record that this file is the damaged one, both in the error and in the back end."""
        if error.path in (None, self.file.label):
            error.path, error.digest = self.file.label, self.digest
            self.file.mark_damaged()

    # The engine's jobs

    def lend(self, start: int, stop: int) -> OpenFile:
        """Return the file in the engine's form.

        If it is remote, fetch this range of the content.
        """
        file = self.file
        if isinstance(file, File):
            return OpenFile(file.fd, self.index, 0, file.may_be_cold)
        if isinstance(file, InMemory):
            return OpenFile(file.data, self.index)
        first, last = (start, stop) if self.index is None else self.index.span_of(start, stop)
        return OpenFile(file.read(first, last - first), self.index, first)

    def run(self, job: Read, check: Check, destination: Destination = Destination.EXISTING) -> None:
        """Run one read of this object, and raise its failure."""

        def attempt(start: int, stop: int) -> Failure | None:
            return engine.read([job], {self.digest: self.lend(start, stop)}, check, destination)[0]

        span = everything = 0, self.size
        if check is Check.CHECKSUMS and job.chunk.checksums:
            span = self.blocks_around(job.start, job.stop, BLOCK_BYTES)
        elif check in (Check.NOTHING, Check.FRAMES):
            span = job.start, job.stop
        failure = attempt(*span)
        if failure and check is Check.CHECKSUMS and span != everything and not self._is_local:
            failure = attempt(*everything)  # the digest decides, and it covers everything
        self._raise(failure)

    @property
    def _is_local(self) -> bool:
        return isinstance(self.file, File | InMemory)

    def _raise(self, outcome: object) -> None:
        raise_errors([outcome])
        if isinstance(outcome, str):
            raise CorruptError(f"{self.file.label} {outcome}")

    # Reading

    def read(self, *, verify: bool) -> bytes:
        if self.index is None and self.size <= _PIECE_BYTES:
            data = self.file.read(0, self.size)
            if verify:
                self._require_digest(blake3(data))
            return data
        memory, as_bytes = blank_bytes(self.size)
        if self.size < _PARALLEL_FROM_BYTES:
            self.read_into(memory, 0, Check.DIGEST if verify else Check.NOTHING)
        else:
            self._read_in_parallel(memory, verify)
        del memory
        return as_bytes()

    def read_into(self, out: Memory, start: int, check: Check = Check.NOTHING) -> None:
        """Fill `out` with the content from byte `start` on."""
        if self.index is None and not self._is_local and check is not Check.DIGEST:
            check_cancelled()
            self.file.read_into(out, start)  # avoids an intermediate copy
        else:
            self.run(Read(Chunk(self.digest, self.size), out, start, start + out.size), check)

    def verified_pieces(self, check: Check) -> Iterator[Memory]:
        """Yield the content through one reused buffer. Each piece is verified before it is yielded.

        An uncompressed file has only its digest, so it is read twice. The first pass verifies the
        digest and notes a hash of each piece, and the second compares each piece with its hash.
        """
        has_frames = self.index is not None and check is not Check.DIGEST
        if check is Check.NOTHING or has_frames or self.size <= self._step:
            yield from self.pieces(verify=check is not Check.NOTHING)
            return

        def hash_of(piece: Memory) -> bytes:
            return blake3(piece.data).digest() if check is Check.DIGEST else checksum(piece.data)

        hashes = [hash_of(piece) for piece in self.pieces(verify=True)]
        for expected, piece in zip(hashes, self.pieces(verify=False), strict=True):
            if hash_of(piece) != expected:
                raise CorruptError(f"{self.file.label} does not match its digest")
            yield piece

    def pieces(self, *, verify: bool) -> Iterator[Memory]:
        """Yield the content through one reused buffer. The pieces may be wrong until the last.

        If it is damaged, `CorruptError` is raised in place of the last piece at the latest.
        """
        hasher = blake3()
        buffer = aligned_memory(min(self.size, self._step))
        if verify and self.size == 0:
            self._require_digest(hasher)
        for start in range(0, self.size, self._step):
            piece = buffer[: self.size - start]
            self.read_into(piece, start, Check.FRAMES if verify else Check.NOTHING)
            if verify:
                hasher.update(piece.data)
                if start + piece.size == self.size:
                    self._require_digest(hasher)
            yield piece

    def read_range(self, start: int, size: int) -> bytes:
        """Read bytes without verifying them, for a caller that has its own hash of them."""
        if self.index is None:
            return self.file.read(start, size)
        if not 0 <= start <= self.size - size:
            raise CorruptError(f"{self.file.label} is cut short")
        self.read_into(out := np.empty(size, np.uint8), start)
        return out.tobytes()

    def blocks_around(self, start: int, stop: int, block_bytes: int) -> tuple[int, int]:
        """Return the start and stop of the whole blocks that contain this range."""
        return start - start % block_bytes, min(stop + -stop % block_bytes, self.size)

    def check(self, expected: Data | None = None) -> None:
        """Verify the whole object. `expected` is content that is known to have the same digest.

        Comparing with `expected` is faster than hashing. It must not change during the call.
        """
        if not self._is_local:  # it may be too large to fetch at once
            for _ in self.pieces(verify=True):
                pass
            return
        original = None
        if expected is not None and self.index is None:
            original = as_memory(expected), engine.checksums([expected])[0]
        job = Verify(self.lend(0, self.size), self.digest, self.size, original)
        self._raise(*engine.verify([job]))

    @property
    def _step(self) -> int:
        return _PIECE_BYTES - (_PIECE_BYTES % self.index.block_bytes if self.index else 0)

    def _read_in_parallel(self, out: Memory, verify: bool) -> None:
        chunk, starts = Chunk(self.digest, self.size), range(0, self.size, self._step)
        parts = [(out[start : start + self._step], start) for start in starts]
        if self._is_local:
            jobs = [Read(chunk, part, start, start + part.size) for part, start in parts]
            for failure in engine.read(jobs, {self.digest: self.lend(0, self.size)}, Check.NOTHING):
                self._raise(failure)
        else:
            parallel_map(lambda part: self.read_into(*part), parts, cpu_concurrency())
        if verify:
            self._require_digest(hasher_for(self.size).update(out.data))

    def _require_digest(self, hasher: blake3) -> None:
        if hasher.hexdigest() != self.digest:
            raise CorruptError(f"{self.file.label} does not match its digest")
