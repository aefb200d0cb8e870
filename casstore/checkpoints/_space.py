"""Frees the space of a run's deleted steps in the background, and of nothing else."""

import threading
import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from casstore import Store
from casstore._core import (
    GarbageList,
    GarbageLists,
    Pause,
    PerProcess,
    Repository,
    ScopedCollection,
    count_names,
)
from casstore.checkpoints._worker import Worker
from casstore.errors import CasStoreError

# A collection reads every name, so it waits until deletions have earned a credit of that many.
_NAMES_PER_DELETION = 256
_BYTES_PER_NAME = 64 << 10  # writing this much takes about as long as marking a name
_OVERDRAFT_NAMES = 2048  # what `finish` may spend in advance
_BACKLOG_LISTS = 2


@dataclass(eq=False)
class _Collection:
    lists: list[GarbageList]
    scoped: ScopedCollection
    steps: Generator[Pause, None, None]
    pause: Pause = field(default=Pause(0))
    paused_at: float = 0


class Space:
    """Collects the chunks of the values that `owner` deletes or replaces.

    Any thread may use it, and only `finish` waits for a collection.
    """

    def __init__(self, store: Store, owner: str) -> None:
        self._repository = Repository.of(store)
        self._files = GarbageLists(self._repository, owner)
        self._collector = PerProcess(partial(_Collector, self._repository, self._files))

    def note(self, names: list[str]) -> GarbageList:
        """Record the chunks of values that are about to go. Pass the result to `release` then."""
        garbage = self._files.new(names)
        self._collector().known.add(garbage.path)
        if garbage.sizes:
            self._files.write(garbage)
        return garbage

    def release(self, garbage: GarbageList) -> None:
        if garbage.sizes:
            self._collector().add(garbage)
            self._collector().start()

    @contextmanager
    def releasing(self, names: list[str]) -> Iterator[None]:
        """Free the space of values that the block deletes or replaces."""
        garbage = self.note(names)
        try:
            yield
        finally:
            self.release(garbage)

    def start(self) -> None:
        """Take up what an earlier process or a failed collection has left."""
        if (collector := self._collector()).has_work or not collector.has_read_lists:
            collector.start()

    @property
    def is_starved(self) -> bool:
        """Whether garbage is piling up because some write is always running."""
        collector = self._collector()
        return collector.is_blocked and len(collector.waiting) >= _BACKLOG_LISTS

    def finish(self) -> None:
        """Wait for what can be done now. The lists of the rest stay in the store."""
        if (collector := self._collector()).was_started:
            collector.overdraft = _OVERDRAFT_NAMES
            try:
                collector.start()
                collector.worker.finish()
            finally:
                collector.overdraft = 0


class _Collector:
    """The state of one process's collections. Only the worker's thread runs them."""

    def __init__(self, repository: Repository, files: GarbageLists) -> None:
        self._repository, self._files = repository, files
        self.worker = Worker(self._work, lambda _: None)
        self.known: set[str] = set()
        self.waiting: list[GarbageList] = []
        self.overdraft = 0
        self.was_started = self.has_read_lists = False
        self._earnings: list[int] = []
        self._credit = self._store_size = 0
        self._paused: list[_Collection] = []
        self._timer: threading.Timer | None = None
        self._failure: str | None = None

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self._paused)

    @property
    def is_blocked(self) -> bool:
        return any(each.pause.is_for_writers for each in self._paused.copy())

    def add(self, garbage: GarbageList) -> None:
        self._earnings.append(_NAMES_PER_DELETION + sum(garbage.sizes.values()) // _BYTES_PER_NAME)
        self.waiting.append(garbage)

    def start(self) -> None:
        self.was_started = True
        self.worker.start()

    def _work(self) -> None:
        try:
            self._read_lists()
            for each in self._paused.copy():
                is_due = time.monotonic() >= each.paused_at + each.pause.seconds
                if is_due or each.pause.is_for_writers:
                    self._advance(each)
            if self.waiting and not self.is_blocked and self._can_afford_mark():
                self._collect()
        except (CasStoreError, OSError) as error:
            if self._failure != (failure := str(error)):
                self._failure, location = failure, self._repository.location
                with suppress(Warning):  # a warning filter must not make the worker retry
                    warnings.warn(
                        f"the space of old checkpoints in {location} is not freed: {error}",
                        stacklevel=1,
                    )
        finally:
            self._set_timer()

    def _read_lists(self) -> None:
        if not self.has_read_lists:
            for each in self._files.read_all():
                if each.path not in self.known:
                    self.add(each)
            self.has_read_lists = True

    def _can_afford_mark(self) -> bool:
        while self._earnings:
            self._credit += self._earnings.pop()
        if (budget := self._credit + self.overdraft) < self._store_size:
            return False
        if (count := count_names(self._repository, budget)) > budget:
            self._store_size = max(count, 2 * budget)  # so that counting is amortised too
            return False
        self._store_size = count
        return True

    def _collect(self) -> None:
        lists = [self.waiting.pop(0) for _ in range(len(self.waiting))]
        scoped = ScopedCollection(self._repository, {d for each in lists for d in each.sizes})
        self._paused.append(collection := _Collection(lists, scoped, scoped.run()))
        try:
            self._advance(collection)
        finally:
            self._store_size = scoped.store_size or self._store_size
            # Credit from a long time in a small store must not pay for many marks of a large one.
            self._credit = min(self._credit - self._store_size, self._store_size + _OVERDRAFT_NAMES)

    def _advance(self, collection: _Collection) -> None:
        """Run a collection up to its next pause. If it fails, its lists wait for another."""
        try:
            pause = next(collection.steps, None)
        except BaseException:
            self._paused.remove(collection)
            self.waiting += collection.lists
            raise
        if pause is not None:
            collection.pause, collection.paused_at = pause, time.monotonic()
            return
        self._paused.remove(collection)
        self._failure, deferred = None, collection.scoped.deferred
        self.waiting += [each for each in collection.lists if not deferred.isdisjoint(each.sizes)]
        self._files.remove([each for each in collection.lists if deferred.isdisjoint(each.sizes)])

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._paused:
            due = min(each.paused_at + each.pause.seconds for each in self._paused)
            self._timer = threading.Timer(due - time.monotonic(), self.worker.start)
            self._timer.daemon = True  # a later run finishes what this program leaves
            with suppress(RuntimeError):  # the interpreter is exiting
                self._timer.start()
