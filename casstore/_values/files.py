"""Implements `store.open()`, which reads one version of a file."""

import errno
import io
import operator
import threading
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, Self

import anyio

from casstore._format.names import check_name
from casstore._format.tree import Key
from casstore._repository.repository import Repository
from casstore._repository.snapshot import Snapshot
from casstore._repository.streams import run_ahead
from casstore._runtime.jobs import AsyncRunner, Job
from casstore._runtime.memory import Memory, as_memory, blank_bytes
from casstore._values.file_content import FileContent, parts_of_file, path_in_folder
from casstore._values.info import Info, info_of
from casstore.errors import CorruptError

_REMOTE_AHEAD_BYTES = 8 << 20
_PIECE_BYTES = 2 << 20
_PIECES_AHEAD = 3


class _Buffered:
    """A file's content, with the blocks that were read last. It has no position."""

    def __init__(self, repository: Repository, name: str, key: Key | None) -> None:
        def find(snapshot: Snapshot) -> FileContent:
            is_whole = key is None or snapshot.manifest.is_dataset
            path = () if is_whole else path_in_folder(snapshot.node(), key)
            return FileContent(snapshot, parts_of_file(snapshot, path))

        self.content = repository.read(check_name(name), find, inline=False)
        self.size = self.content.size
        self.is_remote = repository.directory is None
        self._held = 0, b""  # an offset, and the verified bytes from there on
        self._run = 0, 0  # the range that the latest consecutive reads have covered

    def stop_of(self, start: int, size: int | None) -> int:
        """Return where a read of `size` bytes ends. None or a negative size means the rest."""
        count = -1 if size is None else operator.index(size)
        return max(start, self.size if count < 0 else min(start + count, self.size))

    def end_of_piece(self, start: int) -> int:
        """Return where a piece of `async for` ends."""
        step = _REMOTE_AHEAD_BYTES if self.is_remote else _PIECE_BYTES
        return self.content.block_around(min(start - start % step + step, self.size) - 1)[1]

    def target_of(self, position: int, offset: int, whence: int) -> int:
        """Return the position after a seek."""
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: position, io.SEEK_END: self.size}
        if whence not in origins:
            raise ValueError(f"whence must be 0, 1 or 2, not {whence!r}")
        if (target := origins[whence] + operator.index(offset)) < 0:
            raise OSError(errno.EINVAL, f"Cannot seek to {target}, before the start of the file")
        return target

    def held(self, start: int, stop: int, *, line: bool = False) -> bytes | None:
        """Return a range, or its first line, if that needs no I/O."""
        at, data = self._held
        if line and start >= at and (end := data.find(b"\n", start - at, stop - at)) >= 0:
            stop = at + end + 1
        if start == stop or (at <= start and stop <= at + len(data)):
            return data[start - at : stop - at]
        return None

    def read(self, start: int, stop: int, *, line: bool = False) -> bytes:
        if (data := self.held(start, stop, line=line)) is not None:
            return data
        if line:
            return b"".join(self._line_parts(start, stop))
        memory, as_bytes = blank_bytes(stop - start)
        self.read_into(memory, start)
        del memory
        return as_bytes()

    def _line_parts(self, start: int, stop: int) -> Iterator[bytes]:
        part = b""
        while start < stop and not part.endswith(b"\n"):
            at, data = self.hold(start, start + 1)
            end = data.find(b"\n", start - at, stop - at)
            yield (part := data[start - at : stop - at if end < 0 else end + 1])
            start += len(part)

    def read_into(self, out: Memory, start: int) -> None:
        """Read whole blocks straight into `out`, and keep a block that is only partly wanted."""
        position, stop = start, start + out.size
        while position < stop:
            at, data = self._held
            if not at <= position < at + len(data):
                first, last = self.content.block_around(stop - 1)
                end = stop if stop == last else first
                if end > position and stop - position >= self._ahead_of(position):
                    self.content.read_into(out[position - start : end - start], position)
                    self._note(position, end)
                    position = end
                    continue
                at, data = self.hold(position, stop)
            part = as_memory(data)[position - at : stop - at]
            out[position - start :][: part.size] = part
            position += part.size

    def hold(self, start: int, stop: int) -> tuple[int, bytes]:
        """Return an offset and the bytes from there on, which include the byte at `start`."""
        if not 0 <= start - (held := self._held)[0] < len(held[1]):
            first, last = (
                self.content.block_around(start)[0],
                self.content.block_around(stop - 1)[1],
            )
            wanted = min(max(stop, start + self._ahead_of(start)), self.size)
            far = self.content.block_around(wanted - 1)[1]
            try:
                data = self.content.read(first, far)
            except CorruptError:
                if far == last:
                    raise
                data = self.content.read(first, last)  # the damage may be beyond what is wanted
            held = self._held = first, data
            self._note(start, first + len(data))
        return held

    def _ahead_of(self, position: int) -> int:
        """Return how much to fetch at once. On a bucket, it grows while reads are consecutive."""
        start, stop = self._run
        return min(stop - start, _REMOTE_AHEAD_BYTES) if self.is_remote and position == stop else 0

    def _note(self, start: int, stop: int) -> None:
        self._run = self._run[0] if start == self._run[1] else start, stop


class StoredFile(io.BufferedIOBase):
    """A seekable binary file, as it was when `Store.open` was called.

    Each block is verified before any of its bytes are returned, and a read that fails does not move
    the position. The file takes no lock and holds no descriptor, so a read raises `ConflictError`
    if its version has been replaced and then garbage collected.
    """

    mode = "rb"

    def __init__(self, repository: Repository, name: str, key: Key | None) -> None:
        self._buffered: _Buffered | None = _Buffered(repository, name, key)
        self.size = self._buffered.size
        """The length of the file in bytes."""
        self._snapshot = self._buffered.content.snapshot
        self._position = 0
        self._reading = threading.RLock()

    @property
    def info(self) -> Info:
        """The version that is being read."""
        return _describe(self._snapshot)

    def _require_open(self) -> _Buffered:
        if self._buffered is None:
            raise ValueError(f"the file {self._snapshot.name!r} is closed")
        return self._buffered

    def close(self) -> None:
        self._buffered = None
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        self._require_open()
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        with self._reading:
            self._position = self._require_open().target_of(self._position, offset, whence)
            return self._position

    def read(self, size: int | None = -1, /) -> bytes:
        return self._read(size, line=False)

    def readline(self, size: int | None = -1, /) -> bytes:
        return self._read(size, line=True)

    def read1(self, size: int | None = -1, /) -> bytes:
        return self.read(io.DEFAULT_BUFFER_SIZE if size is None or size < 0 else size)

    def _read(self, size: int | None, *, line: bool) -> bytes:
        with self._reading:
            buffered, start = self._require_open(), self._position
            data = buffered.read(start, buffered.stop_of(start, size), line=line)
            self._position += len(data)
            return data

    def readinto(self, buffer: Any, /) -> int:
        if (view := memoryview(buffer)).readonly:
            raise TypeError(f"cannot read into a read-only {type(buffer).__name__}")
        with self._reading:
            buffered, start = self._require_open(), self._position
            if count := buffered.stop_of(start, view.nbytes) - start:
                buffered.read_into(as_memory(view.cast("B"))[:count], start)
            self._position += count
            return count


class AsyncStoredFile:
    """A `StoredFile` for `async with`, or for `await` and a later `close`. Await its methods.

    `async for` yields the rest of the file in pieces of a few MiB, not in lines, and reads ahead. A
    read that fails or is cancelled does not move the position.
    """

    def __init__(
        self, repository: Repository, name: str, key: Key | None, runner: AsyncRunner
    ) -> None:
        self._name = check_name(name)
        self._open: Callable[[], _Buffered] | None = partial(_Buffered, repository, name, key)
        self._runner = runner
        self._buffered: _Buffered | None = None
        self._position = 0
        self._reading = anyio.Lock()
        self._last_read = 0, 0
        self._ahead: dict[tuple[int, int], Job[bytes]] = {}  # by the range that each reads

    async def __aenter__(self) -> Self:
        async with self._reading:
            if self._open is not None:
                self._buffered, self._open = await self._runner.run(self._open), None
        self._require_open()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._buffered = self._open = None
        self._drop_ahead()

    aclose = close

    def _require_open(self) -> _Buffered:
        if self._buffered is None:
            state = "is closed" if self._open is None else "is not open yet: use `async with`"
            raise ValueError(f"the file {self._name!r} {state}")
        return self._buffered

    @property
    def size(self) -> int:
        """The length of the file in bytes."""
        return self._require_open().size

    @property
    def info(self) -> Info:
        """The version that is being read."""
        return _describe(self._require_open().content.snapshot)

    async def tell(self) -> int:
        self._require_open()
        return self._position

    async def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        async with self._reading:
            self._position = self._require_open().target_of(self._position, offset, whence)
            return self._position

    async def read(self, size: int | None = -1, /) -> bytes:
        return await self._read(size, line=False)

    async def readline(self, size: int | None = -1, /) -> bytes:
        return await self._read(size, line=True)

    async def _read(self, size: int | None, *, line: bool) -> bytes:
        async with self._reading:
            buffered, start = self._require_open(), self._position
            stop = buffered.stop_of(start, size)
            if (data := buffered.held(start, stop, line=line)) is None:
                if not line and self._continues(buffered, start, stop):
                    step = stop - start
                    data = await self._take(
                        buffered, start, lambda at: min(at + step, buffered.size)
                    )
                else:
                    data = await self._runner.run(partial(buffered.read, start, stop, line=line))
            self._position += len(data)
            self._last_read = start, self._position
            return data

    def _continues(self, buffered: _Buffered, start: int, stop: int) -> bool:
        """Return whether a read takes whole blocks, and as many as the read just before it."""
        return (
            self._last_read == (2 * start - stop, start)
            and stop - start <= _REMOTE_AHEAD_BYTES
            and buffered.content.block_around(start)[0] == start
            and buffered.content.block_around(stop - 1)[1] == stop
        )

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        async with self._reading:
            buffered = self._require_open()
            if self._position >= buffered.size:
                raise StopAsyncIteration
            piece = await self._take(buffered, self._position, buffered.end_of_piece)
            self._position += len(piece)
            return piece

    async def _take(self, buffered: _Buffered, start: int, end_of: Callable[[int], int]) -> bytes:
        """Return the piece at `start`, and start to read the next few."""
        if (wanted := (start, end_of(start))) not in self._ahead:
            self._drop_ahead()
        for _ in range(_PIECES_AHEAD):
            if (span := (start, end_of(start))) not in self._ahead:
                self._ahead[span] = run_ahead(partial(buffered.content.read, *span))
            if (start := span[1]) == buffered.size:
                break
        if not (job := self._ahead[wanted]).done():
            await job.wait()
        self._require_open()
        return self._ahead.pop(wanted).result()

    def _drop_ahead(self) -> None:
        while self._ahead:
            self._ahead.popitem()[1].cancel()


def _describe(snapshot: Snapshot) -> Info:
    return info_of(snapshot.manifest, snapshot.manifest.value, snapshot.manifest.meta)
