"""Writes one shard of a dataset from an event loop."""

import threading
import time
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from functools import partial
from typing import Any, Self

import anyio

from casstore import AsyncStore, Info, Store
from casstore._core import AsyncRunner
from casstore.datasets._errors import DatasetError
from casstore.datasets._records import Element
from casstore.datasets._tables import rows_of
from casstore.datasets._writer import DatasetWriter, prepare_job, prepare_whole
from casstore.store import blocking_of

_THREAD_CALL_SECONDS = 0.02


class AsyncDatasetWriter:
    """The async form of `DatasetWriter`, for `async with`. Several tasks may append."""

    def __init__(
        self,
        store: Store | AsyncStore,
        name: str,
        *,
        job: str | None = None,
        shard: int = 0,
        shards: int = 1,
        spec: Any = None,
        resume: bool | None = None,
        append: bool = False,
        meta: Any = None,
    ) -> None:
        make_job = prepare_job(job, shard, shards, resume, append, meta)
        self._prepare(lambda: DatasetWriter._of_job(store, name, make_job(), spec))

    def _prepare(self, opening: Callable[[], DatasetWriter]) -> None:
        self._open = opening
        self._opened: DatasetWriter | None = None
        self._runner = AsyncRunner()
        self._task_lock = anyio.Lock()
        self._appending = threading.Lock()

    @property
    def _writer(self) -> DatasetWriter:
        if self._opened is None:
            raise DatasetError("this AsyncDatasetWriter is not open: enter it with `async with`")
        return self._opened

    @property
    def count(self) -> int:
        return self._writer.count

    @property
    def cursor(self) -> Any:
        return self._writer.cursor

    async def append(self, element: Any) -> None:
        prepared = Element(element)
        async with self._task_lock:
            if not self._writer._try_buffer(prepared):
                await self._run(partial(self._writer._write, prepared))

    async def flush(self, *, cursor: Any = None) -> None:
        async with self._task_lock:
            await self._run(partial(self._writer.flush, cursor=cursor))

    async def __aenter__(self) -> Self:
        try:
            await self._run(lambda: setattr(self, "_opened", self._open()))
        except BaseException as error:
            if self._opened is not None:  # the task was cancelled after the writer had opened
                await self.__aexit__(None, error, None)
            raise
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        with anyio.CancelScope(shield=True):
            async with self._task_lock:
                await self._runner.clean_up(partial(self._exit, error))

    def _exit(self, error: BaseException | None) -> None:
        with self._appending:  # asyncio's own cancellation does not wait for anyio's threads
            self._writer.__exit__(None, error, None)

    def _append_briefly(self, source: Iterator[Any]) -> bool:
        """Append for a short time, to allow cancellation. Return whether to continue."""
        deadline = time.monotonic() + _THREAD_CALL_SECONDS
        for element in source:
            with self._appending:
                self._writer.append(element)
            if time.monotonic() > deadline:
                return True
        return False

    async def _run(self, function: Callable[[], None]) -> None:
        """Run `function` on a thread. Wait even if cancelled: the writer is not thread-safe."""
        await self._runner.run(function, wait_if_cancelled=True)


async def save_dataset_async(
    store: Store | AsyncStore,
    name: str,
    elements: AsyncIterable[Any] | Iterable[Any],
    *,
    spec: Any = None,
    meta: Any = None,
) -> Info:
    """Write a whole dataset, as `save_dataset` does. A blocking iterable is read on a thread."""
    source = elements if isinstance(elements, AsyncIterable) else rows_of(elements)
    writer = AsyncDatasetWriter.__new__(AsyncDatasetWriter)
    writer._prepare(partial(DatasetWriter._of_job, store, name, prepare_whole(meta), spec))
    async with writer:
        if isinstance(source, AsyncIterable):
            async for element in source:
                await writer.append(element)
        else:
            while await anyio.to_thread.run_sync(writer._append_briefly, source):
                pass
    blocking = blocking_of(store)
    return await AsyncRunner().run(partial(blocking.info, name))
