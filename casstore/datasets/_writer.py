"""Writes one shard of a dataset, from blocking code or from an event loop."""

import threading
import time
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import anyio

from casstore import AsyncStore, Info, Store
from casstore._core import (
    CHECKSUM_BYTES,
    ENTRY,
    MAX_SHARDS,
    AsyncRunner,
    Generation,
    Repository,
    Transaction,
    check_name,
)
from casstore.datasets import _specs
from casstore.datasets._errors import DatasetError, reporting_replacement, whole_number
from casstore.datasets._generations import WritableGenerations, lock_name
from casstore.datasets._records import Element
from casstore.datasets._roots import Root
from casstore.datasets._view import encode_meta, widest_spec
from casstore.errors import CasStoreError, ConflictError
from casstore.store import blocking_of

PACK_BYTES = Transaction.CHUNK_BYTES
_INDEX_ENTRY_BYTES = ENTRY.size + CHECKSUM_BYTES
_MAX_ERROR_CHARS = 4096
_THREAD_CALL_SECONDS = 0.02


class DatasetWriter:
    """Appends elements to shard `shard` of `shards`. Other processes may write the others.

    With `resume=True`, the writer continues after the `count` elements that are already stored.
    With `resume=False`, it rewrites the dataset. The old one stays until the new one is complete.

    With `append=True`, the elements follow those of the finished dataset. Readers see them once the
    writers of all shards have closed. `resume=False` then drops only an unfinished append or
    rewrite. `meta` is plain data for `Dataset.meta`.

    Leaving the `with` block seals the shard. After an exception, the writer keeps the appended
    elements and marks the shard as failed. Readers see the failure until a writer resumes it.
    """

    def __init__(
        self,
        store: Store | AsyncStore,
        name: str,
        *,
        shard: int = 0,
        shards: int = 1,
        spec: Any = None,
        resume: bool = True,
        append: bool = False,
        meta: Any = None,
    ) -> None:
        shards = whole_number("shards", shards, least=1, below=MAX_SHARDS + 1)
        shard = whole_number("shard", shard, below=shards)
        given = None if spec is None else _specs.encode(spec)
        if type(append) is not bool:
            raise TypeError(f"append must be True or False, not {append!r}")
        meta = encode_meta(meta)
        self._repository = repository = Repository.of(store)
        self._name = check_name(name)
        self._generations = WritableGenerations(repository)
        self._root = Root(repository, name, shard)
        self._records: list[tuple[bytes, bytearray]] = []  # the next pack's layouts and records
        self._layouts: set[bytes] = set()
        self._pack_bytes = 0
        self._committing = threading.Lock()  # a signal handler may flush during a commit
        self._spec: Any = None
        self._failure: BaseException | None = None
        repository.require_writable()
        self._ownership = repository.lock(lock_name("shard", f"{shard}/{name}"))
        try:
            if not self._ownership.try_take():
                raise ConflictError(
                    f"shard {shard} of the dataset {name!r} already has a live writer: "
                    "close that writer, or pass another shard="
                )
            with reporting_replacement():
                parts = self._root.join(shards, resume=resume, append=append, meta=meta)
                self._open(parts, shard, given)
        except BaseException:
            self._ownership.release()
            raise

    def _open(self, parts: list[Generation], number: int, given: Any) -> None:
        self._generation = parts[-1]
        self._shard = self._generations.shard(self._name, self._generation, number)
        if len(parts) > 1 and not self._shard.sealed:
            self._inherit_from(parts[-2])
        if given is not None:
            if self._generation.spec is None and self._shard.version is None:
                self._commit()  # the head comes first: a spec with no head counts as damage
            self._generation = self._root.propose_spec(self._generation, given, given=True)
            if self._generation.spec_given:  # the two specs must be equal
                _specs.require_fit(_specs.decode(given), _specs.decode(self._generation.spec))
                _specs.require_fit(_specs.decode(self._generation.spec), _specs.decode(given))
        stored = self._shard.spec or self._generation.spec
        self._spec = None if stored is None else _specs.decode(stored)
        required = given or (self._generation.spec if self._generation.spec_given else None)
        self._required = None if required is None else _specs.decode(required)
        if self._required is not None:
            _specs.require_fit(self._spec, self._required)
        if not self._shard.sealed:
            self._commit(error=None)

    def _inherit_from(self, earlier: Generation) -> None:
        """Start from the count and the spec of the generation that this one is appended to."""
        generations, name, number = self._generations, self._name, self._shard.number
        if self._shard.version is None:
            start = len(range(number, self._generation.start or 0, self._generation.shards))
            if earlier.shards == self._generation.shards:
                previous = generations.shard(name, earlier, number)
                start = previous.start + previous.count
            self._commit(start=start)  # the head comes before the spec
        if self._generation.spec is None:
            spec = widest_spec(name, earlier, generations.shards(name, earlier))
            if spec is not None:
                self._generation = self._root.propose_spec(
                    self._generation, _specs.encode(spec), given=earlier.spec_given
                )

    @property
    def count(self) -> int:
        """The number of elements in this shard, with those from before an append. Resume here."""
        return self._shard.start + self._shard.count + len(self._records)

    def append(self, element: Any) -> None:
        """Add an element, which may be any value that `Store.save` takes. It is copied at once."""
        if not self._try_buffer(prepared := Element(element)):
            self._write(prepared)

    def flush(self) -> None:
        """Make all appended elements durable and visible to readers."""
        self._require_open()
        if self._records:
            self._commit()

    def close(self) -> None:
        """Flush, and seal the shard. The dataset is complete once all of its shards are sealed."""
        if self._ownership.fd < 0:
            return
        with self._ownership, reporting_replacement():
            if not self._shard.sealed:
                self._require_open()
                self._commit(sealed=True)
            self._root.complete_if_sealed(self._generation)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.close()
        elif self._ownership.fd >= 0:
            # A failure to mark the shard must not hide the caller's error.
            with self._ownership, suppress(OSError, CasStoreError):
                self._mark_failed(error)

    def _mark_failed(self, error: BaseException) -> None:
        if self._shard.sealed:
            return
        if self._failure is not None:  # the failed commit may still have taken effect
            self._records.clear()
            self._shard = self._generations.shard(self._name, self._generation, self._shard.number)
        message = f"{type(error).__name__}: {error}"
        self._commit(error=message[:_MAX_ERROR_CHARS].removesuffix(": "))

    def _require_open(self) -> None:
        if self._ownership.fd < 0:
            raise DatasetError(
                f"this writer of {self._name!r} is closed, or belongs to the parent process: "
                "open a new writer"
            )
        if self._failure is not None:
            raise DatasetError(
                f"a write to {self._name!r} has failed: resume with a new writer"
            ) from self._failure

    def _try_buffer(self, element: Element) -> bool:
        """Add an element to the next pack if that needs no I/O, and return whether it was added."""
        self._require_open()
        if self._shard.sealed:
            raise DatasetError(
                f"shard {self._shard.number} of {self._name!r} is sealed: "
                "pass append=True to add to the dataset once all shards are sealed, "
                "or resume=False to write it again from the start"
            )
        if self._spec is None or element.large or self._is_full_with(element):
            return False
        self._spec = self._spec_with(element)
        self._add(element)
        return True

    def _add(self, element: Element) -> None:
        if (layout := element.layout()) not in self._layouts:
            self._layouts.add(layout)
            self._pack_bytes += len(layout) + 1
        self._pack_bytes += len(element.record) + _INDEX_ENTRY_BYTES
        self._records.append((layout, element.record))

    def _is_full_with(self, element: Element) -> bool:
        return self._pack_bytes + len(element.record) > PACK_BYTES - 4096 and len(self._records) > 0

    def _spec_with(self, element: Element) -> Any:
        """Return the shard's spec once it includes `element`. Raise if the element does not fit."""
        actual = _specs.spec_of(element.root)
        if self._required is not None:
            _specs.require_fit(actual, self._required)
        return self._spec if self._generation.spec_given else _specs.widen(self._spec, actual)

    def _write(self, element: Element) -> None:
        """Add an element that needs I/O: the first one, a large one, or one that starts a pack."""
        if self._spec is None:
            first = _specs.encode(_specs.spec_of(element.root))
            with reporting_replacement():
                self._generation = self._root.propose_spec(self._generation, first, given=False)
            self._spec = _specs.decode(self._generation.spec)
            if self._generation.spec_given:
                self._required = self._spec
        spec = self._spec_with(element)
        if self._is_full_with(element):
            self._commit()
        self._spec = spec
        if element.large:
            self._commit(element)  # at once, because gc() removes chunks that no manifest lists
        else:
            self._add(element)

    def _commit(self, large: Element | None = None, **changes: Any) -> None:
        """Commit the buffered records and the element `large`, with `changes` to the shard."""
        try:
            with reporting_replacement():
                self._repository.write(None, partial(self._commit_in, large, changes))
        except BaseException as error:
            self._failure = error
            raise

    def _commit_in(
        self, large: Element | None, changes: dict[str, Any], transaction: Transaction
    ) -> None:
        with self._committing:
            self._generations.require_listed(self._name, self._shard.generation)
            if self._shard.sealed:
                raise DatasetError(f"this writer of {self._name!r} was closed during this call")
            chunks = [] if large is None else transaction.put(large.large)
            if large is not None:
                self._add(large)
            spec = None if self._spec is None else _specs.encode(self._spec)
            shard, records = replace(self._shard, spec=spec, **changes), self._records.copy()
            self._shard = self._generations.commit_shard(
                transaction, self._generation, shard, records, chunks
            )
            del self._records[: len(records)]
            self._layouts, self._pack_bytes = set(), 0


def save_dataset(
    store: Store | AsyncStore,
    name: str,
    elements: Iterable[Any],
    *,
    spec: Any = None,
    meta: Any = None,
) -> Info:
    """Write a whole dataset. An old one stays until the end, so it may be the source."""
    source = iter(elements)
    with DatasetWriter(store, name, spec=spec, resume=False, meta=meta) as writer:
        for element in source:
            writer.append(element)
    return blocking_of(store).info(name)


class AsyncDatasetWriter:
    """The async form of `DatasetWriter`, for `async with`. Several tasks may append."""

    def __init__(
        self,
        store: Store | AsyncStore,
        name: str,
        *,
        shard: int = 0,
        shards: int = 1,
        spec: Any = None,
        resume: bool = True,
        append: bool = False,
        meta: Any = None,
    ) -> None:
        opening = partial(DatasetWriter, store, name, shard=shard, shards=shards, spec=spec)
        self._open = partial(opening, resume=resume, append=append, meta=meta)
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

    async def append(self, element: Any) -> None:
        prepared = Element(element)
        async with self._task_lock:
            if not self._writer._try_buffer(prepared):
                await self._run(partial(self._writer._write, prepared))

    async def flush(self) -> None:
        async with self._task_lock:
            await self._run(self._writer.flush)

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
    async with AsyncDatasetWriter(store, name, spec=spec, resume=False, meta=meta) as writer:
        if isinstance(elements, AsyncIterable):
            async for element in elements:
                await writer.append(element)
        else:
            source = iter(elements)
            while await anyio.to_thread.run_sync(writer._append_briefly, source):
                pass
    blocking = blocking_of(store)
    return await AsyncRunner().run(partial(blocking.info, name))
