"""Writes one shard of a dataset."""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from casstore import AsyncStore, Info, Store
from casstore._core import (
    CHECKSUM_BYTES,
    CODE,
    ENTRY,
    MAX_SHARDS,
    Chunk,
    Generation,
    PendingChunks,
    Repository,
    Shard,
    Transaction,
    check_name,
    is_named,
)
from casstore.datasets import _specs
from casstore.datasets._errors import DatasetError, reporting_replacement, whole_number
from casstore.datasets._generations import WritableGenerations, lock_name
from casstore.datasets._jobs import CHOICES, Job, named_key
from casstore.datasets._program import Program
from casstore.datasets._records import Element
from casstore.datasets._roots import Root
from casstore.datasets._tables import rows_of
from casstore.datasets._view import decode_meta, encode_meta, widest_spec
from casstore.errors import CasStoreError, ConflictError
from casstore.store import blocking_of

PACK_BYTES = Transaction.CHUNK_BYTES
_INDEX_ENTRY_BYTES = ENTRY.size + CHECKSUM_BYTES
_MAX_ERROR_CHARS = 4096


def prepare_job(
    name: str | None, shard: int, shards: int, resume: bool | None, append: bool, meta: Any
) -> Callable[[], Job]:
    """Check a writer's options on the caller's thread. The result may read files."""
    shards = whole_number("shards", shards, least=1, below=MAX_SHARDS + 1)
    shard = whole_number("shard", shard, below=shards)
    if type(append) is not bool:
        raise TypeError(f"append must be True or False, not {append!r}")
    if resume is not None and type(resume) is not bool:
        raise TypeError(f"resume must be True, False or None, not {resume!r}")
    key = None if name is None else named_key(name, append=append)
    job = Job(key, None, shard, shards, resume, append, encode_meta(meta))
    if key is not None:
        return lambda: job
    program = Program()
    arguments = program.arguments(shard) if shards > 1 else None
    return lambda: replace(job, key=CODE + program.digest(), arguments=arguments)


def prepare_whole(meta: Any) -> Job:
    """Return the job of `save_dataset`, which no other writer joins or resumes by default."""
    return Job(None, None, 0, 1, resume=False, append=False, meta=encode_meta(meta))


class DatasetWriter:
    """Appends elements to shard `shard` of `shards`. Other processes may write the others.

    `job` names the job that the writers belong to. Any of its shards may be retried: an unfinished
    one continues if the program reads `count` or `cursor` first, and otherwise starts again. A
    finished one stays as it is. A different job replaces the dataset once all of its shards are
    sealed.

    Without `job`, the writer continues only what the same code wrote, and only if the program reads
    `count` or `cursor` first. Otherwise it raises `DatasetError`. `resume=True` continues whatever
    is there, and `resume=False` starts again.

    With `append=True`, the elements follow those of the finished dataset. Readers see them once the
    writers of all shards have closed. `meta` is plain data for `Dataset.meta`.

    Leaving the `with` block seals the shard. After an exception, the writer keeps the appended
    elements and marks the shard as failed. Readers see the failure until a writer resumes it.
    """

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
        self._start(store, name, prepare_job(job, shard, shards, resume, append, meta)(), spec)

    @classmethod
    def _of_job(cls, store: Store | AsyncStore, name: str, job: Job, spec: Any) -> Self:
        writer = cls.__new__(cls)
        writer._start(store, name, job, spec)
        return writer

    def _start(self, store: Store | AsyncStore, name: str, job: Job, spec: Any) -> None:
        self._given = None if spec is None else _specs.encode(spec)
        self._repository = repository = Repository.of(store)
        self._name, self._job = check_name(name), job
        self._generations = WritableGenerations(repository)
        self._root = Root(repository, name, job)
        self._records: list[tuple[bytes, bytearray]] = []  # the next pack's layouts and records
        self._layouts: set[bytes] = set()
        self._pack_bytes = 0
        self._committing = threading.Lock()  # a signal handler may flush during a commit
        self._failure: BaseException | None = None
        self._has_begun = self._read_count = self._uses_cursor = False
        self._to_ignore = 0.0
        """How many more elements a retry of a finished shard may append, to no effect."""
        self._waiting: list[Chunk] = []
        """The stored chunks that wait for the next cursor. `_pins` keeps them from `gc()`."""
        self._pins: PendingChunks | None = None
        repository.require_writable()
        self._ownership = repository.lock(lock_name("shard", f"{job.shard}/{name}"))
        try:
            if not self._ownership.try_take():
                raise ConflictError(
                    f"shard {job.shard} of the dataset {name!r} already has a live writer: "
                    "close that writer, or pass another shard="
                )
            self._open()
        except BaseException:
            self._ownership.release()
            raise

    @reporting_replacement()
    def _open(self, abandoned: str | None = None) -> None:
        self._spec: Any = None
        self._required: Any = None
        self._generation, last = self._root.join(abandoned)
        shard = self._generations.shard(self._name, self._generation, self._job.shard)
        # `_shard` also has the packs that wait for a cursor.
        self._shard = self._committed = shard
        if shard.sealed:
            if self._given is not None:
                stored = widest_spec(self._name, self._generation, [shard])
                _specs.require_fit(stored or _specs.decode(self._given), _specs.decode(self._given))
            return
        # Commit the head first, because a spec with no head counts as damage.
        if shard.version is None:
            self._commit(start=self._inherited_count(last))
        elif self._job.resume is False:
            self._restart()
        self._settle_spec(last)
        if shard.version is not None:
            self._commit(error=None)  # from now on, an earlier writer on another host fails

    def _inherited_count(self, last: Generation | None) -> int:
        own, number = self._generation, self._job.shard
        if own.start is None or last is None or last.shards != own.shards:
            return len(range(number, own.start or 0, own.shards))
        previous = self._generations.shard(self._name, last, number)
        return previous.start + previous.count

    def _settle_spec(self, last: Generation | None) -> None:
        """Find the shard's spec, from the dataset that it is appended to and from `spec=`."""
        given, propose = self._given, self._root.propose_spec
        if self._generation.spec is None and self._generation.start is not None and last:
            spec = widest_spec(self._name, last, self._generations.shards(self._name, last))
            if spec is not None:
                encoded = _specs.encode(spec)
                self._generation = propose(self._generation, encoded, given=last.spec_given)
        if given is not None:
            self._generation = propose(self._generation, given, given=True)
            if self._generation.spec_given:  # the two specs must be equal
                _specs.require_fit(_specs.decode(given), _specs.decode(self._generation.spec))
                _specs.require_fit(_specs.decode(self._generation.spec), _specs.decode(given))
        stored = self._shard.spec or self._generation.spec
        self._spec = None if stored is None else _specs.decode(stored)
        required = given or (self._generation.spec if self._generation.spec_given else None)
        self._required = None if required is None else _specs.decode(required)
        if self._required is not None:
            _specs.require_fit(self._spec, self._required)

    def _restart(self) -> None:
        """Drop the shard's elements."""
        old = self._shard
        self._shard = replace(
            Shard(old.generation, old.number, old.version, old.start),
            segments=old.segments,
            first_segment=old.segments,
            restarts=old.restarts + 1,
        )
        self._commit()

    def _begin(self, *, appending: bool) -> None:
        """Decide what becomes of the stored elements, by what the program has read so far."""
        if self._has_begun:
            return
        job, shard = self._job, self._shard
        is_own = is_named(job.key) and self._generation.job == job.key
        if shard.sealed and appending and not is_own and self._is_empty_retry():
            self._open(abandoned=shard.generation)
            if self._shard.start != shard.start or self._shard.count:
                raise DatasetError(f"another writer has changed {self._name!r}: open it again")
        elif shard.sealed:
            after_cursor = shard.count - shard.cursor_count if self._uses_cursor else 0
            self._to_ignore = float("inf") if is_own else after_cursor
        elif self._uses_cursor and shard.cursor_count != shard.count:
            self._restart_or_refuse(is_own and appending, "has no cursor for them")
        elif shard.count and not (self._uses_cursor or self._read_count or job.resume):
            self._restart_or_refuse(is_own and appending, "has not read count or cursor")
        if self._read_count and not self._uses_cursor and self._generation.start is not None:
            self._shard = replace(self._shard, uses_start=True)
        self._has_begun = True

    def _is_empty_retry(self) -> bool:
        """Return whether this shard, sealed with no element, is all there is of an append."""
        if self._generation.complete or self._generation.start is None or self._shard.count:
            return False
        shards = self._generations.shards(self._name, self._generation)
        return sum(shard.version is not None for shard in shards) == 1

    def _restart_or_refuse(self, may_restart: bool, reason: str) -> None:
        if not may_restart or self._job.resume:
            raise DatasetError(
                f"shard {self._job.shard} of {self._name!r} has {self._shard.count:,} elements "
                f"from an earlier run, and this program {reason}, so it cannot tell where to "
                f"continue. Skip the first writer.count elements of the source. Or else: {CHOICES}"
            )
        self._spec = None if self._generation.spec is None else _specs.decode(self._generation.spec)
        self._restart()

    @property
    def count(self) -> int:
        """The number of elements in this shard, with those from before an append.

        Reading it before the first `append` tells the writer that the program resumes here.
        """
        self._read_count = True
        return self._shard.start + self._shard.count + len(self._records)

    @property
    def cursor(self) -> Any:
        """The value of the last `flush(cursor=...)` in this shard and job, or None.

        Reading it before the first `append` tells the writer that the program resumes here.
        """
        self._uses_cursor |= not self._has_begun
        shard = self._committed
        is_current = shard.sealed or shard.cursor_count == shard.count
        return decode_meta(shard.cursor) if is_current else None

    def append(self, element: Any) -> None:
        """Add an element, which may be any value that `Store.save` takes. It is copied at once."""
        if not self._try_buffer(prepared := Element(element)):
            self._write(prepared)

    def flush(self, *, cursor: Any = None) -> None:
        """Make all appended elements durable and visible to readers.

        `cursor` is plain data that says where the program is in its source. It is stored atomically
        with the elements. A writer that uses cursors keeps no element that follows the last one,
        unless it seals the shard.
        """
        self._require_open()
        if cursor is not None:
            encoded = encode_meta(cursor)
            self._begin(appending=True)
            self._uses_cursor = True
            if not self._shard.sealed:
                self._commit(cursor=encoded)
        elif self._uses_cursor and (self._records or self._waiting):
            raise DatasetError(
                f"this writer of {self._name!r} resumes by its cursor, so a flush without one "
                "would double elements after a crash: pass cursor="
            )
        elif self._records:
            self._commit()

    def close(self) -> None:
        """Flush, and seal the shard. The dataset is complete once all of its shards are sealed."""
        if self._ownership.fd < 0:
            return
        with self._closing(), reporting_replacement():
            if not self._shard.sealed:
                self._require_open()
                self._begin(appending=False)
                self._commit(sealed=True)
            self._root.complete_if_sealed(self._generation)

    def _closing(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(self._ownership)
        stack.callback(self._unpin)
        return stack

    def _unpin(self) -> None:
        pins, self._pins, self._waiting = self._pins, None, []
        if pins is not None:
            pins.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.close()
        elif self._ownership.fd >= 0:
            # A failure to mark the shard must not hide the caller's error.
            with self._closing(), suppress(OSError, CasStoreError):
                self._mark_failed(error)

    def _mark_failed(self, error: BaseException) -> None:
        if self._shard.sealed:
            return
        if self._failure is not None:  # the failed commit may still have taken effect
            self._records.clear()
            self._shard = self._generations.shard(self._name, self._generation, self._shard.number)
            self._waiting = []
        elif self._uses_cursor:
            self._records.clear()
            self._shard, self._waiting = self._committed, []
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
        if not self._has_begun:
            return False
        if self._shard.sealed:
            if self._to_ignore <= 0:
                raise DatasetError(
                    f"shard {self._shard.number} of {self._name!r} is sealed: pass job= to allow "
                    "retries, append=True to add to the dataset once all shards are sealed, "
                    "or resume=False to write it again from the start"
                )
            self._to_ignore -= 1
            return True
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
        self._begin(appending=True)
        if self._try_buffer(element):
            return
        if self._spec is None:
            first = _specs.encode(_specs.spec_of(element.root))
            with reporting_replacement():
                self._generation = self._root.propose_spec(self._generation, first, given=False)
            self._spec = _specs.decode(self._generation.spec)
            if self._generation.spec_given:
                self._required = self._spec
        spec = self._spec_with(element)
        if self._is_full_with(element):
            self._commit(publish=not self._uses_cursor)
        self._spec = spec
        if element.large:  # at once, because gc() removes chunks that nothing references
            self._commit(element, publish=not self._uses_cursor)
        else:
            self._add(element)

    def _commit(
        self, large: Element | None = None, *, publish: bool = True, **changes: Any
    ) -> None:
        """Store the buffered records and the element `large`.

        With `publish`, commit them and `changes` to the shard's head. Otherwise only pin them.
        """
        try:
            with reporting_replacement():
                self._repository.write(None, partial(self._commit_in, large, publish, changes))
        except BaseException as error:
            self._failure = error
            raise

    def _commit_in(
        self,
        large: Element | None,
        publish: bool,
        changes: dict[str, Any],
        transaction: Transaction,
    ) -> None:
        with self._committing:
            self._generations.require_listed(self._name, self._shard.generation)
            if self._shard.sealed:
                raise DatasetError(f"this writer of {self._name!r} was closed during this call")
            chunks = [] if large is None else transaction.put(large.large)
            if large is not None:
                self._add(large)
            records = self._records.copy()
            shard = self._generations.add_pack(transaction, self._shard, records, chunks)
            chunks = shard.chunks[len(self._shard.chunks) :]
            if publish:
                shard = self._publish(transaction, replace(shard, **changes), chunks, changes)
            else:
                self._pins = self._pins or self._repository.pending_chunks()
                self._pins.pin(transaction, chunks)
                self._waiting += chunks
            self._shard = shard
            del self._records[: len(records)]
            self._layouts, self._pack_bytes = set(), 0

    def _publish(
        self, transaction: Transaction, shard: Shard, chunks: list[Chunk], changes: dict[str, Any]
    ) -> Shard:
        if self._waiting and transaction.count_missing(self._waiting):
            raise ConflictError(
                f"gc has removed elements of {self._name!r} that were appended after the last "
                "cursor: resume with a new writer"
            )
        if self._spec is not None:
            shard = replace(shard, spec=_specs.encode(self._spec))
        if "cursor" in changes:
            shard = replace(shard, cursor_count=shard.count)
        self._committed = self._generations.commit_shard(
            transaction, self._generation, shard, self._waiting + chunks
        )
        self._unpin()
        return self._committed


def save_dataset(
    store: Store | AsyncStore,
    name: str,
    elements: Iterable[Any],
    *,
    spec: Any = None,
    meta: Any = None,
) -> Info:
    """Write a whole dataset. An old one stays until the end, so it may be the source.

    `elements` is an iterable, or a table whose rows become dicts: a pandas DataFrame, an Arrow
    table, or a dict of columns.
    """
    source, job = rows_of(elements), prepare_whole(meta)
    with DatasetWriter._of_job(store, name, job, spec) as writer:
        for element in source:
            writer.append(element)
    return blocking_of(store).info(name)
