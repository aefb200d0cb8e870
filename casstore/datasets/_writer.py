"""Writes one shard of a dataset, from blocking code or from an event loop."""

import threading
import time
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import anyio
from blake3 import blake3

from casstore import AsyncStore, Info, Store
from casstore._core import Bridge, Generation, Repository, Transaction, check_name
from casstore.datasets import _roots, _specs
from casstore.datasets._errors import DatasetError, reporting_replacement, whole_number
from casstore.datasets._records import Element
from casstore.datasets._view import encode_meta, widest_spec
from casstore.errors import CasStoreError, ConflictError
from casstore.store import blocking_of

PACK_BYTES = Transaction.CHUNK_BYTES
_MAX_SHARDS = 1 << 16
_INDEX_ENTRY_BYTES = 44
_MESSAGE_CHARS = 4096
_HOP_SECONDS = 0.02


class DatasetWriter:
    """Appends elements to shard `shard` of `shards`. Other processes may write the others.

    With `resume`, it carries on after the `count` elements that are already there. Without, it
    starts the dataset anew, and the old one stays in place until the new one is complete.

    With `append`, the elements follow those of the finished dataset, and readers get them once all
    of these writers have closed. `resume=False` then drops only an unfinished append or rewrite.
    `meta` is plain data for `Dataset.meta`.

    Leaving `with` seals the shard. After an exception it keeps what was appended, and marks the
    shard as failed, which readers see until a writer resumes it.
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
        shards = whole_number("shards", shards, least=1, below=_MAX_SHARDS + 1)
        shard = whole_number("shard", shard, below=shards)
        given = None if spec is None else _specs.encode(spec)
        if type(append) is not bool:
            raise TypeError(f"append must be True or False, not {append!r}")
        options = {"resume": resume, "append": append, "meta": encode_meta(meta)}
        self._repository = repository = Repository.of(store)
        self._name = check_name(name)
        self._records: list[tuple[bytes, bytearray]] = []  # each with its layout, for the next pack
        self._layouts: set[bytes] = set()
        self._pack_bytes = 0
        self._committing = threading.Lock()  # a signal handler may flush during a commit
        self._spec: Any = None
        self._failure: BaseException | None = None
        repository.require_writable()
        key = blake3(f"{shard}/{name}".encode("utf-8", "surrogatepass")).hexdigest(16)
        self._ownership = repository.local.lock(f"shard-{key}")
        try:
            if not self._ownership.try_take():
                raise ConflictError(f"shard {shard} of the dataset {name!r} has a live writer")
            with reporting_replacement():
                self._open(_roots.join(repository, name, shard, shards, **options), shard, given)
        except BaseException:
            self._ownership.release()
            raise

    def _open(self, parts: list[Generation], number: int, given: Any) -> None:
        repository, name = self._repository, self._name
        self._generation = parts[-1]
        self._shard = repository.generations.head(name, self._generation, number)[0]
        if len(parts) > 1 and not self._shard.sealed:
            self._follow(parts[-2])
        if given is not None:
            if self._generation.spec is None and self._shard.version is None:
                self._commit()  # so that a spec with no head can only mean that heads are lost
            self._generation = _roots.propose_spec(
                repository, name, self._generation.id, given, True
            )
            if self._generation.spec_given:  # the two must be the same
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

    def _follow(self, earlier: Generation) -> None:
        """Take over the count and the spec of the generation that this one is appended to."""
        generations, name, number = self._repository.generations, self._name, self._shard.number
        if self._shard.version is None:
            start = len(range(number, self._generation.start or 0, self._generation.shards))
            if earlier.shards == self._generation.shards:
                head = generations.head(name, earlier, number)[0]
                start = head.start + head.count
            self._commit(start=start)  # a head comes before a spec
        if self._generation.spec is None:
            shards = [shard for shard, _ in generations.heads(name, earlier)]
            if (spec := widest_spec(name, earlier, shards)) is not None:
                self._generation = _roots.propose_spec(
                    self._repository,
                    name,
                    self._generation.id,
                    _specs.encode(spec),
                    earlier.spec_given,
                )

    @property
    def count(self) -> int:
        """The elements in this shard, with those from before an append. It is where to resume."""
        return self._shard.start + self._shard.count + len(self._records)

    def append(self, element: Any) -> None:
        """Add any value that `Store.save` takes. It is copied before this returns."""
        if not self._buffer(prepared := Element(element)):
            self._write(prepared)

    def flush(self) -> None:
        """Make all that was appended durable, and visible to readers."""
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
            _roots.complete_if_sealed(
                self._repository, self._name, self._generation, self._shard.number
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.close()
        elif self._ownership.fd >= 0:
            # Whatever goes wrong here, the caller's own error matters more.
            with self._ownership, suppress(OSError, CasStoreError):
                self._mark_failed(error)

    def _mark_failed(self, error: BaseException) -> None:
        if self._shard.sealed:
            return
        if self._failure is not None:  # the commit may have landed all the same
            self._records.clear()
            head = self._repository.generations.head
            self._shard = head(self._name, self._generation, self._shard.number)[0]
        self._commit(error=f"{type(error).__name__}: {error}"[:_MESSAGE_CHARS].removesuffix(": "))

    def _require_open(self) -> None:
        if self._ownership.fd < 0:
            raise DatasetError(f"this writer of {self._name!r} is closed, or was forked")
        if self._failure is not None:
            raise DatasetError(
                f"a write to {self._name!r} has failed: resume with a new writer"
            ) from self._failure

    def _buffer(self, element: Element) -> bool:
        """Take the element if that needs no I/O."""
        self._require_open()
        if self._shard.sealed:
            raise DatasetError(
                f"shard {self._shard.number} of {self._name!r} is sealed: "
                "once all shards are, pass append=True to add to the dataset, "
                "or resume=False to write it anew"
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
        found = _specs.spec_of(element.root)
        if self._required is not None:
            _specs.require_fit(found, self._required)
        return self._spec if self._generation.spec_given else _specs.widen(self._spec, found)

    def _write(self, element: Element) -> None:
        if self._spec is None:
            first = _specs.encode(_specs.spec_of(element.root))
            with reporting_replacement():
                self._generation = _roots.propose_spec(
                    self._repository, self._name, self._generation.id, first, False
                )
            self._spec = _specs.decode(self._generation.spec)
            if self._generation.spec_given:
                self._required = self._spec
        spec = self._spec_with(element)
        if self._is_full_with(element):
            self._commit()
        self._spec = spec
        if element.large:
            self._commit(element)  # at once: only a manifest keeps its chunks from gc()
        else:
            self._add(element)

    def _commit(self, large: Element | None = None, **changes: Any) -> None:
        try:
            with reporting_replacement():
                self._repository.write(None, partial(self._commit_in, large, changes))
        except BaseException as error:
            self._failure = error
            raise

    def _commit_in(
        self, large: Element | None, changes: dict[str, Any], transaction: Transaction
    ) -> None:
        generations = self._repository.generations
        with self._committing:
            generations.require_listed(self._name, self._shard.generation)
            if self._shard.sealed:
                raise DatasetError(f"this writer of {self._name!r} was closed meanwhile")
            chunks = [] if large is None else transaction.put(large.large)
            if large is not None:
                self._add(large)
            spec = None if self._spec is None else _specs.encode(self._spec)
            shard, records = replace(self._shard, spec=spec, **changes), self._records.copy()
            self._shard = generations.commit_shard(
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
    """Write a whole dataset. An old one of that name stays until then, and may be the source."""
    source = iter(elements)
    with DatasetWriter(store, name, spec=spec, resume=False, meta=meta) as writer:
        for element in source:
            writer.append(element)
    return blocking_of(store).info(name)


class AsyncDatasetWriter:
    """`DatasetWriter` for `async with`. Several tasks may append."""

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
        self._bridge = Bridge()
        self._turn = anyio.Lock()
        self._appending = threading.Lock()

    @property
    def _writer(self) -> DatasetWriter:
        if self._opened is None:
            raise DatasetError("an AsyncDatasetWriter opens with `async with`")
        return self._opened

    @property
    def count(self) -> int:
        return self._writer.count

    async def append(self, element: Any) -> None:
        prepared = Element(element)
        async with self._turn:
            if not self._writer._buffer(prepared):
                await self._run(partial(self._writer._write, prepared))

    async def flush(self) -> None:
        async with self._turn:
            await self._run(self._writer.flush)

    async def __aenter__(self) -> Self:
        try:
            await self._run(lambda: setattr(self, "_opened", self._open()))
        except BaseException as error:
            if self._opened is not None:  # cancelled a moment too late
                await self.__aexit__(None, error, None)
            raise
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        with anyio.CancelScope(shield=True):
            async with self._turn:
                await self._bridge.clean_up(partial(self._leave, error))

    def _leave(self, error: BaseException | None) -> None:
        with self._appending:  # asyncio's own cancellation does not wait for anyio's threads
            self._writer.__exit__(None, error, None)

    def _append_some(self, source: Iterator[Any]) -> bool:
        """Append for a short while, so as to be cancellable. Says whether there may be more."""
        deadline = time.monotonic() + _HOP_SECONDS
        for element in source:
            with self._appending:
                self._writer.append(element)
            if time.monotonic() > deadline:
                return True
        return False

    async def _run(self, function: Callable[[], None]) -> None:
        await self._bridge.run(function, outlast=True)  # the writer is for one thread at a time


async def save_dataset_async(
    store: Store | AsyncStore,
    name: str,
    elements: AsyncIterable[Any] | Iterable[Any],
    *,
    spec: Any = None,
    meta: Any = None,
) -> Info:
    """`save_dataset`, awaited. A blocking iterable is read off the event loop."""
    async with AsyncDatasetWriter(store, name, spec=spec, resume=False, meta=meta) as writer:
        if isinstance(elements, AsyncIterable):
            async for element in elements:
                await writer.append(element)
        else:
            source = iter(elements)
            while await anyio.to_thread.run_sync(writer._append_some, source):
                pass
    blocking = blocking_of(store)
    return await Bridge().run(partial(blocking.info, name))
