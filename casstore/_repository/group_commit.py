"""Group commit: small writes that overlap in time run as one batch, and share its syncs."""

import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Generic, TypeVar

from casstore._backends.base import SyncError
from casstore._runtime.cancellation import cancellation, check_cancelled
from casstore._runtime.finalisers import in_finaliser
from casstore._runtime.jobs import Job, may_be_interrupted, waking_together
from casstore._runtime.process import PerProcess, descriptor_share
from casstore._runtime.threads import Pool

T = TypeVar("T")
R = TypeVar("R")
S = TypeVar("S")

MAX_GROUPED_BYTES = 1 << 20
"""A larger write gains little from a shared sync, and would delay the others in its batch."""

_MAX_BATCH_CALLS = 1024
_GATHERING_SECONDS, _GATHERING_TURNS = 0.0001, 8

# Retries cannot use the pool of operations, because all of its threads may be waiting for them.
_retries = PerProcess(
    lambda: Pool("casstore-retry", partial(descriptor_share, one_in=32, at_most=8))
)


class QueuedWrite(Job[R], Generic[T, R]):
    """One caller's part of a batch. The caller receives `outcome` when the batch has ended."""

    def __init__(self, item: T) -> None:
        super().__init__()
        self.item = item
        self.outcome: R | BaseException | None = None
        self.context = contextvars.copy_context()
        """The caller's context, which holds its cancellation flag and its log counters."""
        self.context.run(cancellation.set, self._stopping)

    def attempt(self, step: Callable[[T], S]) -> S | None:
        """Run a step for this write alone. If it raises, the error becomes the outcome."""
        try:
            self.context.run(check_cancelled)
            return self.context.run(step, self.item)
        except BaseException as error:
            self.outcome = error
            return None

    def fail_with(self, shared: BaseException) -> None:
        """Fail with a copy of an error, because other callers may raise the same one."""
        self.outcome = copy(shared).with_traceback(shared.__traceback__)

    def deliver(self) -> None:
        if isinstance(self.outcome, BaseException):
            self.set_result(None, self.outcome)
        else:
            self.set_result(self.outcome)


class _AllCancelled(list[QueuedWrite[T, R]]):
    """The cancellation flag of a batch. It is true once every write in it has been cancelled."""

    def __bool__(self) -> bool:
        return all(write._stopping for write in self)


class Group(Generic[T, R]):
    """Coalesces concurrent writes of one kind.

    A write that finds no other running calls `run_alone` at once. The others are queued, and one
    thread passes all that have gathered to `run_batch`, which sets their outcomes. A write that is
    left without an outcome, for example because the batch raised, is retried alone. So one bad
    write cannot fail the others, except through a failed sync.
    """

    def __init__(
        self, run_alone: Callable[[T], R], run_batch: Callable[[list[QueuedWrite[T, R]]], None]
    ) -> None:
        self._run_alone, self._run_batch = run_alone, run_batch
        self._running: set[object] = set()
        self._queue: deque[QueuedWrite[T, R]] = deque()
        self._batches = Pool("casstore-batch", lambda: 1)

    def call(self, item: T, on_queued: Callable[[], None] = lambda: None) -> R:
        """Make a write and wait for its result."""
        # A finaliser may have interrupted a thread that the batch needs, so it does not queue.
        on_batch = threading.current_thread().name in ("casstore-batch", "casstore-worker")
        if not self._running or on_batch or in_finaliser() or may_be_interrupted():
            token = object()
            try:
                self._running.add(token)
                return self._run_alone(item)
            finally:
                self._running.discard(token)
        write: QueuedWrite[T, R] = QueuedWrite(item)
        try:
            self._enqueue(write)
            on_queued()
            return write.result()
        finally:
            write.cancel()
            del write  # break the cycle from its error, through the traceback, to this frame

    def start(self, item: T) -> Job[R]:
        """Start a write without blocking."""
        if self._running:
            write: QueuedWrite[T, R] = QueuedWrite(item)
            self._enqueue(write)
            return write
        self._track(job := Job[R]().start(partial(self._run_alone, item)))
        return job

    def _track(self, job: Job[R]) -> None:
        self._running.add(job)
        job.add_done_callback(self._running.discard)

    def _enqueue(self, write: QueuedWrite[T, R]) -> None:
        self._track(write)
        self._queue.append(write)
        _submit(self._batches, self._serve_queue)

    def _gather(self) -> list[QueuedWrite[T, R]]:
        # The callers of the previous batch return in a burst. Wait until the queue stops growing,
        # or the burst would be split in two.
        queued = 0
        for _ in range(_GATHERING_TURNS):
            if queued == len(self._queue):
                break
            queued = len(self._queue)
            time.sleep(_GATHERING_SECONDS)
        writes: list[QueuedWrite[T, R]] = []
        with suppress(IndexError):
            while len(writes) < _MAX_BATCH_CALLS:
                if (write := self._queue.popleft()).begin():
                    writes.append(write)
        return writes

    def _serve_queue(self) -> None:
        if not (writes := self._gather()):
            return
        context = contextvars.Context()
        context.run(cancellation.set, _AllCancelled(writes))
        try:
            context.run(self._run_batch, writes)
        except SyncError as error:
            for write in writes:
                if write.outcome is None:
                    write.fail_with(error)
        except BaseException:
            pass  # the write that caused it will meet it again in its retry
        unfinished = [write for write in writes if write.outcome is None]
        with waking_together():
            for write in writes:
                if write.outcome is not None:
                    write.deliver()
        for write in unfinished:
            _submit(_retries(), partial(self._retry, write))

    def _retry(self, write: QueuedWrite[T, R]) -> None:
        if (result := write.attempt(self._run_alone)) is not None:
            write.outcome = result
        write.deliver()


def _submit(pool: Pool, job: Callable[[], None]) -> None:
    try:
        pool.submit(job)
    except RuntimeError:  # no thread can be started, as at interpreter exit
        job()
