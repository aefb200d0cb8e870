"""Reads the sources of `put_stream` and `save_file`, and adapts streams for `async for`."""

import inspect
import os
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from itertools import islice
from typing import Any, Generic, Self, TypeVar

import anyio
import anyio.lowlevel

from casstore._repository.blobs import BATCH_BYTES
from casstore._runtime.jobs import AsyncRunner, Job, on_asyncio
from casstore._runtime.process import PerProcess, descriptor_share
from casstore._runtime.threads import Pool, max_workers

R = TypeVar("R")

_TAKE_BYTES = 1 << 20
_PIECE_COST = 256  # so that a run of empty pieces also ends a batch

_path_turns = anyio.lowlevel.RunVar[anyio.Semaphore]("casstore path streams")
# Operations wait for these threads, so the two cannot share a pool.
_ahead = PerProcess(lambda: Pool("casstore-stream", max_workers))


def run_ahead(step: Callable[[], R]) -> Job[R]:
    """Start one read or write of a stream, which runs while the caller handles another piece."""
    job = Job[R]()
    try:
        return job.start(step, _ahead())
    except RuntimeError:  # no thread can be started
        job.set_result(step())
        return job


def batch_of(items: Iterable[Any]) -> list[Any]:
    """Return the items as a list. A single string or `bytes` is refused, not iterated."""
    if isinstance(items, str | bytes | bytearray):
        raise TypeError(f"expected a list of items, not one {type(items).__name__}")
    return list(items)


def pieces_of(source: Any, size: int = BATCH_BYTES) -> Generator[Any, None, None]:
    if isinstance(source, str | os.PathLike):
        with open(source, "rb", buffering=0) as file:
            yield from pieces_of(file, size)
    elif isinstance(source, bytes | bytearray | memoryview):
        yield source
    elif is_async(source):
        raise TypeError("an async source needs AsyncStore.put_stream or AsyncStore.save_file")
    elif hasattr(source, "read"):
        while has_more(piece := source.read(size)):
            yield piece
    elif isinstance(source, Iterable):
        for piece in source:
            yield piece
    else:
        raise TypeError(f"a source is a path, a file or an iterable, not {type(source).__name__}")


def is_async(source: Any) -> bool:
    read = getattr(source, "read", None)
    return inspect.iscoroutinefunction(read) or (
        isinstance(source, AsyncIterable) and not isinstance(source, Iterable)
    )


def has_more(piece: Any) -> bool:
    if piece is None:
        raise BlockingIOError("the file is non-blocking, and has no data ready")
    if isinstance(piece, str):
        raise TypeError("the file is in text mode: open it with 'rb'")
    return len(piece) > 0


async def async_pieces_of(source: Any, size: int) -> AsyncGenerator[Any, None]:
    if isinstance(source, str | os.PathLike):
        file = await _open(source)
        try:
            while has_more(piece := await file.read(size)):
                yield piece
        finally:
            with anyio.CancelScope(shield=True):
                await (file.close() if on_asyncio() else file.aclose())
    elif not is_async(source):
        pieces = pieces_of(source, size)
        # The caller's code may block indefinitely, so it must not run on the store's threads.
        while batch := await anyio.to_thread.run_sync(_take, pieces, abandon_on_cancel=True):
            for piece in batch:
                yield piece
    elif hasattr(source, "read") and _takes_a_size(source.read):
        # Iterating over a file would split it into lines.
        while has_more(piece := await source.read(size)):
            yield piece
    else:
        async for piece in source:
            yield piece


def turn_for(source: Any) -> AbstractAsyncContextManager[Any]:
    """Limit how many paths are streamed at once, to bound descriptors and memory.

    Other sources are not limited, because they may be waiting for each other.
    """
    if not isinstance(source, str | os.PathLike):
        return nullcontext()
    if (turns := _path_turns.get(None)) is None:
        _path_turns.set(turns := anyio.Semaphore(descriptor_share(one_in=16, at_most=8)))
    return turns


async def _open(path: str | os.PathLike[str]) -> Any:
    if not on_asyncio():
        return await anyio.open_file(path, "rb")
    import aiofiles

    return await aiofiles.open(path, "rb")


def _take(pieces: Generator[Any, None, None]) -> list[Any]:
    """Take as many small pieces as suit one thread switch.

    A mutable buffer ends the batch, because its owner may reuse it for the next piece.
    """
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        if type(piece) is not bytes or (size := size + len(piece) + _PIECE_COST) >= _TAKE_BYTES:
            break
    return batch


def _takes_a_size(read: Any) -> bool:
    return inspect.iscoroutinefunction(read) and bool(inspect.signature(read).parameters)


class AsyncStream(Generic[R]):
    """The items of a blocking iterator, for `async for`. A thread takes `step` of them at a time.

    Whatever the iterator holds is released at its end, or when this is dropped.
    """

    def __init__(self, runner: AsyncRunner, items: Iterator[R], step: int = 1) -> None:
        self._runner = runner
        self._items, self._step = items, step
        self._taken: deque[R] = deque()
        self._broken = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> R:
        if self._broken:
            # To end the iteration here would present some of the items as all of them.
            raise RuntimeError("the stream was cancelled or has failed: open a new one")
        if not self._taken:
            self._broken = True
            take = partial(self._taken.extend, islice(self._items, self._step))
            await self._runner.run(take, wait_if_cancelled=True)
            self._broken = False
        if not self._taken:
            raise StopAsyncIteration
        return self._taken.popleft()

    async def aclose(self) -> None:
        self._taken.clear()
        if isinstance(self._items, Generator):
            self._items.close()
