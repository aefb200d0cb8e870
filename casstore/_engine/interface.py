"""What an engine does. The native engine and the Python engine read and write the same files."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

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
    raise_errors,
)
from casstore._format.chunks import Chunk
from casstore._runtime.memory import Data, Memory


class Engine(ABC):
    """Each method runs a batch of jobs in parallel, and returns one result for each, in order.

    A batch stops early if its operation is cancelled or interrupted. Once a method has returned or
    raised, no job touches a buffer or a file. With `counted`, finished jobs count as progress.
    """

    name: Literal["native", "python"]

    @abstractmethod
    def read(
        self,
        jobs: Sequence[Read],
        files: Files,
        check: Check,
        destination: Destination = Destination.EXISTING,
        *,
        counted: bool = False,
    ) -> list[Failure | None]:
        """Open, read or map, decompress, patch, check and gather. No two jobs may share memory."""

    @abstractmethod
    def stack(self, jobs: Sequence[Stack]) -> list[list[bytes | None]]:
        """Read, check and stack records. Return the rest of each, or None if it failed in any way.

        The row of a failed record may hold anything.
        """

    @abstractmethod
    def read_record(
        self, pack: PackFile, position: int, starts: tuple[int, ...], outs: list[Any], end: int, /
    ) -> bytes | None:
        """Like `stack` for one record, without the cost of a batch. `outs` may have any dtype."""

    @abstractmethod
    def verify(
        self, jobs: Sequence[Verify], *, may_be_cold: bool = False, counted: bool = False
    ) -> list[int | Failure]:
        """Check whole files. Return the size of each valid one that was given by its path."""

    @abstractmethod
    def matches(self, content: Data, checksum: bytes, digest: bytes) -> bool:
        """Return whether content matches its checksum or, failing that, its digest.

        `checksum` may be empty, and `digest` may be only the first 16 bytes of the digest.
        """

    @abstractmethod
    def hash(self, contents: Sequence[Data]) -> list[Chunk]:
        """Compute the digest and the block checksums of content that does not change."""

    @abstractmethod
    def checksums(self, contents: Sequence[Data]) -> list[bytes]:
        """Compute only the block checksums."""

    @abstractmethod
    def copy(self, jobs: Sequence[Sequence[tuple[Memory, Memory]]]) -> None:
        """Copy memory. Each job has pairs of a source and a destination, for one thread."""

    @abstractmethod
    def encode(self, jobs: Sequence[tuple[Data, int | None]]) -> list[Encoded]:
        """Compress content that does not change. Each job is content and its `Write.width`."""

    @abstractmethod
    def write(
        self,
        jobs: Sequence[Write],
        folder: Folder,
        options: FileOptions,
        *,
        compress: bool,
        counted: bool = False,
    ) -> list[Written]:
        """Copy, hash, compress and write. Raise the first failure.

        No file is written for content that `folder` already has, or that another job writes.
        """

    @abstractmethod
    def diff(
        self, jobs: Sequence[Diff], files: Files, check: Check, budget: int
    ) -> list[Diffed | Failure | None]:
        """Encode patches. Once they exceed `budget` bytes, the remaining jobs return None."""

    @abstractmethod
    def call(self, *stages: Sequence[FileCall]) -> list[list[Answer]]:
        """Run the stages in order, and the calls of each stage in parallel.

        A failed call's answer is its error, and no later stage runs.
        """

    def read_if_cached(self, path: str, max_bytes: int, mark_used: bool, /) -> bytes | None:
        """Return a small file's content, if the engine can get it without any waiting.

        With `mark_used`, a file that is returned is also treated as by `files.mark_used`.
        """
        return None

    def require(self, *stages: Sequence[FileCall]) -> list[list[Answer]]:
        """Like `call`, but raise the first error."""
        answers = self.call(*stages)
        raise_errors(answers[-1] if answers else ())
        return answers
