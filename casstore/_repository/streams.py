"""Reads the sources that `put_stream` accepts, and adapts a blob's stream for `async for`."""

import inspect
import os
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, Self

import anyio
import anyio.lowlevel

from casstore._repository.blobs import BATCH_BYTES
from casstore._runtime.jobs import AsyncRunner, on_asyncio
from casstore._runtime.process import descriptor_share

_TAKE_BYTES = 1 << 20
_PIECE_COST = 256  # so that a run of empty pieces also ends a batch

_path_turns = anyio.lowlevel.RunVar[anyio.Semaphore]("casstore path streams")


def batch_of(items: Iterable[Any]) -> list[Any]:
    """Return the items as a list. A single string or `bytes` is refused, not iterated."""
    if isinstance(items, str | bytes | bytearray):
        raise TypeError(f"expected a list of items, not one {type(items).__name__}")
    return list(items)


def pieces_of(source: Any) -> Generator[Any, None, None]:
    if isinstance(source, str | os.PathLike):
        with open(source, "rb", buffering=0) as file:
            yield from pieces_of(file)
    elif isinstance(source, bytes | bytearray | memoryview):
        yield source
    elif is_async(source):
        raise TypeError("an async source needs AsyncStore.put_stream")
    elif hasattr(source, "read"):
        while has_more(piece := source.read(BATCH_BYTES)):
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


async def async_pieces_of(source: Any) -> AsyncGenerator[Any, None]:
    if isinstance(source, str | os.PathLike):
        file = await _open(source)
        try:
            while has_more(piece := await file.read(BATCH_BYTES)):
                yield piece
        finally:
            with anyio.CancelScope(shield=True):
                await (file.close() if on_asyncio() else file.aclose())
    elif not is_async(source):
        pieces = pieces_of(source)
        # The caller's code may block indefinitely, so it must not run on the store's threads.
        while batch := await anyio.to_thread.run_sync(_take, pieces, abandon_on_cancel=True):
            for piece in batch:
                yield piece
    elif hasattr(source, "read") and _takes_a_size(source.read):
        # Iterating over a file would split it into lines.
        while has_more(piece := await source.read(BATCH_BYTES)):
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


class AsyncBlobStream:
    """The pieces of a blob, for `async for`.

    The file closes at the end, or when this is dropped.
    """

    def __init__(self, runner: AsyncRunner, pieces: Generator[bytes, None, None]) -> None:
        self._runner = runner
        self._pieces = pieces
        self._broken = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if self._broken:
            # To end the iteration here would present part of the blob as all of it.
            raise RuntimeError("the stream was cancelled or has failed: open a new one")
        self._broken = True
        piece = await self._runner.run(lambda: next(self._pieces, None), wait_if_cancelled=True)
        self._broken = False
        if piece is None:
            raise StopAsyncIteration
        return piece

    async def aclose(self) -> None:
        self._pieces.close()
