"""The native engine: starts each batch of the Rust crate in `native/`, and waits for it."""

from collections.abc import Iterable, Sequence
from typing import Any

from casstore._engine._native import Engine as Threads
from casstore._engine._native import Task, encoded_bound, matches, read_if_cached, read_record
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
    Read,
    Stack,
    Status,
    Verify,
    Write,
    Written,
    raise_errors,
)
from casstore._format.chunks import Chunk
from casstore._runtime.buffers import BUFFER_BYTES
from casstore._runtime.cancellation import POLL_SECONDS, check_cancelled
from casstore._runtime.memory import PAGE, Data, Memory, aligned_memory
from casstore._runtime.process import PerProcess
from casstore._runtime.progress import advance
from casstore._runtime.threads import cpu_concurrency, max_workers

# A batch within these limits takes about as long as the interval between cancellation checks.
_SHORT_JOBS = 16
_SHORT_BYTES = BUFFER_BYTES

_threads = PerProcess(lambda: Threads(cpu_concurrency(), max_workers()))


def _is_short(jobs: Sequence[object], sizes: Iterable[int]) -> bool:
    return len(jobs) <= _SHORT_JOBS and sum(sizes) <= _SHORT_BYTES


def _run(task: Task, is_short: bool, counted: bool = False) -> Any:
    """Run a batch and return its results.

    A short batch runs on the calling thread. A long batch gets its own threads, so that the calling
    thread can run signal handlers, report progress and notice cancellation.
    """
    if is_short:
        task.run()
        if counted and task.progress:
            advance(task.progress)
        return task.results()
    with task:  # leaving it stops the batch, and waits for its threads
        task.start()
        reported, is_done = 0, False
        while not is_done:
            if not (is_done := task.wait(POLL_SECONDS)):
                check_cancelled()
            if counted and (done := task.progress) > reported:
                advance(done - reported)
                reported = done
        return task.results()


class NativeEngine(Engine):
    name = "native"
    # These run for every sample or cache hit, so no Python frame is put before them.
    matches = staticmethod(matches)
    read_record = staticmethod(read_record)
    read_if_cached = staticmethod(read_if_cached)

    def read(
        self,
        jobs: Sequence[Read],
        files: Files,
        check: Check,
        destination: Destination = Destination.EXISTING,
        *,
        counted: bool = False,
    ) -> list[Failure | None]:
        check_cancelled()
        is_exact = check in (Check.NOTHING, Check.FRAMES)  # other checks may read the whole chunk
        is_short = _is_short(jobs, (j.stop - j.start if is_exact else j.chunk.size for j in jobs))
        return list(_run(_threads().read(jobs, files, check, destination), is_short, counted))

    def stack(self, jobs: Sequence[Stack]) -> list[list[bytes | None]]:
        check_cancelled()
        is_short = _is_short(jobs, (len(job.packs) * (job.rest_from + PAGE) for job in jobs))
        return list(_run(_threads().stack(jobs), is_short))

    def verify(
        self, jobs: Sequence[Verify], *, may_be_cold: bool = False, counted: bool = False
    ) -> list[int | Failure]:
        check_cancelled()
        is_short = _is_short(jobs, (job.size or _SHORT_BYTES + 1 for job in jobs))
        return list(_run(_threads().verify(jobs, may_be_cold), is_short, counted))

    def hash(self, contents: Sequence[Data]) -> list[Chunk]:
        found = _run(_threads().hash(contents, True), _is_short(contents, map(len, contents)))
        pairs = zip(found, contents, strict=True)
        return [Chunk(digest, len(content), checksums) for (digest, checksums), content in pairs]

    def checksums(self, contents: Sequence[Data]) -> list[bytes]:
        found = _run(_threads().hash(contents, False), _is_short(contents, map(len, contents)))
        return [checksums for _, checksums in found]

    def copy(self, jobs: Sequence[Sequence[tuple[Memory, Memory]]]) -> None:
        sizes = (source.size for pairs in jobs for source, _ in pairs)
        _run(_threads().copy(jobs), _is_short(jobs, sizes))

    def encode(self, jobs: Sequence[tuple[Data, int | None]]) -> list[Encoded]:
        # Aligned, so that O_DIRECT can write the frames without another copy.
        outs = [aligned_memory(encoded_bound(len(content)), PAGE) for content, _ in jobs]
        task = _threads().encode([(*job, out) for job, out in zip(jobs, outs, strict=True)])
        raise_errors(found := _run(task, _is_short(jobs, (len(job[0]) for job in jobs))))
        pairs = zip(outs, found, strict=True)
        return [Encoded(out.data[:end], entries) for out, (end, entries) in pairs]

    def write(
        self,
        jobs: Sequence[Write],
        folder: Folder,
        options: FileOptions,
        *,
        compress: bool,
        counted: bool = False,
    ) -> list[Written]:
        check_cancelled()
        is_short = _is_short(jobs, (job.content.size for job in jobs))
        found = _run(_threads().write(jobs, folder, compress, options), is_short, counted)
        raise_errors(found)
        return [
            Written(Chunk(digest, job.content.size, checksums), suffix)
            for ((digest, checksums), suffix), job in zip(found, jobs, strict=True)
        ]

    def diff(
        self, jobs: Sequence[Diff], files: Files, check: Check, budget: int
    ) -> list[Diffed | Failure | None]:
        def convert(result: Any, job: Diff) -> Diffed | Failure | None:
            if not isinstance(result, tuple):
                return result if isinstance(result, OSError | str) else None
            (digest, checksums), patch = result
            return Diffed(Chunk(digest, job.new.size, checksums) if digest else None, patch)

        check_cancelled()
        is_short = _is_short(jobs, (job.new.size for job in jobs))
        results = _run(_threads().diff(jobs, files, check, budget), is_short)
        return list(map(convert, results, jobs))

    def call(self, *stages: Sequence[FileCall]) -> list[list[Answer]]:
        if not (count := sum(map(len, stages))):
            return [[] for _ in stages]
        found = _run(_threads().call(stages), count <= _SHORT_JOBS)
        return [[Status(*raw) if type(raw) is tuple else raw for raw in stage] for stage in found]
