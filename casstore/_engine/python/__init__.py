"""The Python engine: the readable reference, and the fallback if the native one was not built.

It is not tuned. Each batch is a plain loop over its jobs, on the shared worker threads.
"""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from blake3 import blake3

from casstore._engine.interface import Engine
from casstore._engine.jobs import (
    Answer,
    Check,
    Destination,
    Diff,
    Diffed,
    Encoded,
    Failure,
    FileCall,
    FileOptions,
    Files,
    Folder,
    PackFile,
    Read,
    Stack,
    Verify,
    Write,
    Written,
)
from casstore._engine.python import calls, codec, patches, reading
from casstore._format import digests, frames
from casstore._format.checksums import CHECKSUM_BYTES, checksums_of
from casstore._format.checksums import checksum as checksum_of
from casstore._format.chunks import Chunk
from casstore._format.packs import ENTRY
from casstore._runtime.buffers import scratch
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.files import read_exactly
from casstore._runtime.memory import Data, Memory, as_memory
from casstore._runtime.progress import advance
from casstore._runtime.threads import cpu_concurrency, parallel_map
from casstore.errors import CasStoreError

T = TypeVar("T")
R = TypeVar("R")


def _attempt(work: Callable[[T], R], job: T) -> R | Failure:
    try:
        return work(job)
    except OSError as error:
        return error
    except CasStoreError as error:
        return str(error)


def _describe(content: Data) -> Chunk:
    return Chunk(digests.digest_of(content), len(content), checksums_of(content))


class PythonEngine(Engine):
    name = "python"

    def read(
        self,
        jobs: Sequence[Read],
        files: Files,
        check: Check,
        destination: Destination = Destination.EXISTING,
        *,
        counted: bool = False,
    ) -> list[Failure | None]:
        reader = reading.Reader(files, check)

        def read(job: Read) -> None:
            if destination is not Destination.RESERVED or not reader.map(job):
                reader.read(job)
            if counted:
                advance(job.out.size)

        return parallel_map(partial(_attempt, read), jobs)

    def stack(self, jobs: Sequence[Stack]) -> list[list[bytes | None]]:
        def read(job: Stack, row: int, pack: PackFile | None) -> bytes | None:
            check_cancelled()
            outs = [out.reshape(len(job.packs), -1)[row] for out in job.outs]
            place = job.positions[row], tuple(job.starts)
            return pack and self.read_record(pack, *place, outs, job.rest_from)

        return [[read(job, *each) for each in enumerate(job.packs)] for job in jobs]

    def read_record(
        self, pack: PackFile, position: int, starts: tuple[int, ...], outs: list[Any], end: int, /
    ) -> bytes | None:
        try:
            offset, size, _, digest = ENTRY.unpack_from(pack.entries, position * ENTRY.size)
            if not end <= size <= pack.size - offset:
                return None
            if read_exactly(pack.fd, data := np.empty(size, np.uint8), offset) < size:
                return None
        except (OSError, struct.error):
            return None
        checksum = pack.checksums[position * CHECKSUM_BYTES : (position + 1) * CHECKSUM_BYTES]
        if pack.verify and not self.matches(data.data, checksum, digest):
            return None
        stop = 0
        for start, out in zip(starts, outs, strict=True):
            if start < stop or (stop := start + out.nbytes) > end:
                return None
            out.reshape(-1).view(np.uint8)[:] = data[start:stop]
        return data[end:].tobytes()

    def verify(
        self, jobs: Sequence[Verify], *, may_be_cold: bool = False, counted: bool = False
    ) -> list[int | Failure]:
        def verify(job: Verify) -> int:
            with reading.open_object(job.file, job.digest, job.size) as stored:
                stored.check_everything(job.digest)
            if counted:
                advance(1)
            return stored.file_bytes

        return parallel_map(partial(_attempt, verify), jobs)

    def matches(self, content: Data, checksum: bytes, digest: bytes) -> bool:
        return reading.is_valid(
            checksum, lambda: checksum_of(content), digest, lambda: blake3(content).digest()
        )

    def hash(self, contents: Sequence[Data]) -> list[Chunk]:
        return parallel_map(_describe, contents, cpu_concurrency())

    def checksums(self, contents: Sequence[Data]) -> list[bytes]:
        return parallel_map(checksums_of, contents, cpu_concurrency())

    def copy(self, jobs: Sequence[Sequence[tuple[Memory, Memory]]]) -> None:
        def copy(pairs: Sequence[tuple[Memory, Memory]]) -> None:
            for source, destination in pairs:
                destination[:] = source

        parallel_map(copy, jobs, cpu_concurrency())

    def encode(self, jobs: Sequence[tuple[Data, int | None]]) -> list[Encoded]:
        pairs = [(as_memory(content), width) for content, width in jobs]
        return parallel_map(lambda pair: codec.encode(*pair), pairs, cpu_concurrency())

    def write(
        self,
        jobs: Sequence[Write],
        folder: Folder,
        options: FileOptions,
        *,
        compress: bool,
        counted: bool = False,
    ) -> list[Written]:
        first_jobs: dict[str, Write] = {}

        def needs_file(job: Write, digest: str) -> bool:
            paths = (digests.path_of(folder.path, digest, suffix) for suffix in digests.SUFFIXES)
            is_first = digest != job.unless and first_jobs.setdefault(digest, job) is job
            return is_first and not any(map(calls.status, paths))

        def write(job: Write) -> Written:
            with scratch(job.content.size) as copy:
                copy[:] = job.content
                chunk, suffix = _describe(copy.data), None
                if needs_file(job, chunk.digest):
                    encoded = codec.encode(copy, job.width) if compress else None
                    pieces, suffix = frames.file_of(copy.data, chunk.digest, job.width, encoded)
                    calls.create(job.location, pieces, options)
            if counted:
                advance(chunk.size)
            return Written(chunk, suffix)

        return parallel_map(write, jobs)

    def diff(
        self, jobs: Sequence[Diff], files: Files, check: Check, budget: int
    ) -> list[Diffed | Failure | None]:
        reader, sizes = reading.Reader(files, check), list[int]()

        def content_of(version: Chunk | Memory) -> Memory:
            if not isinstance(version, Chunk):
                return version
            reader.read(Read.whole(version, content := np.empty(version.size, np.uint8)))
            return content

        def diff(job: Diff) -> Diffed | None:
            if sum(sizes) > budget:
                return None
            new, chunk = content_of(job.new), None
            if job.is_live:
                chunk = _describe((new := new.copy()).data)
            if isinstance(job.old, Chunk) and job.old == chunk:
                return Diffed(chunk, b"")
            patch = patches.encode(content_of(job.old), new, job.width, job.limit)
            sizes.append(len(patch or b""))
            return Diffed(chunk, patch)

        return parallel_map(partial(_attempt, diff), jobs, min(cpu_concurrency(), 8))

    def call(self, *stages: Sequence[FileCall]) -> list[list[Answer]]:
        answers: list[list[Answer]] = []
        for stage in stages:
            if len(stage) > 1 and any(name.startswith("sync") for name, *_ in stage):
                answers.append(parallel_map(calls.answer, stage))
            else:
                answers.append(list(map(calls.answer, stage)))
            if any(isinstance(answer, OSError) for answer in answers[-1]):
                break
        return answers
