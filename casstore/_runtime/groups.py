"""Runs calls that overlap as one batch, in which each still fails or is cancelled alone."""

import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Generic, TypeVar

from casstore._runtime.cancellation import cancellation, check_cancelled
from casstore._runtime.jobs import Job, may_be_interrupted, waking_together
from casstore._runtime.process import descriptor_share
from casstore._runtime.threads import Pool

T = TypeVar("T")
R = TypeVar("R")
S = TypeVar("S")

_MOST_CALLS = 1024
_GATHERING_SECONDS, _GATHERING_TURNS = 0.0001, 8


class Call(Job[R], Generic[T, R]):
    """One caller's part in a batch. It learns its `outcome` when the whole batch has ended."""

    def __init__(self, item: T) -> None:
        super().__init__()
        self.item = item
        self.outcome: tuple[R | None, BaseException | None] | None = None
        self.context = contextvars.copy_context()
        self.context.run(cancellation.set, self._stopping)

    def attempt(self, step: Callable[[T], S]) -> S | None:
        """Do a step of this call alone. An error becomes its outcome, and gives None."""
        try:
            self.context.run(check_cancelled)
            return self.context.run(step, self.item)
        except BaseException as error:
            self.outcome = None, error
            return None

    def fail_with(self, shared: BaseException) -> None:
        """Fail with an error that other calls may raise too, unless it has an outcome."""
        own = copy(shared).with_traceback(shared.__traceback__)
        self.outcome = self.outcome or (None, own)


class _AllGone(list[Call[T, R]]):
    """Stands for the cancellation of a batch: true once every caller has gone."""

    def __bool__(self) -> bool:
        return all(call._stopping for call in self)


class Group(Generic[T, R]):
    """A call that finds no other running goes `alone` at once. The others queue for `together`.

    So a lone call waits for nothing, and a batch is what came during the one before it. A call
    that `together` leaves with no outcome, by an error or by choice, is made again alone.
    """

    def __init__(
        self, alone: Callable[[T], R], together: Callable[[list[Call[T, R]]], None]
    ) -> None:
        self._alone, self._together = alone, together
        self._running: set[object] = set()
        self._queue: deque[Call[T, R]] = deque()
        self._batches = Pool("casstore-batch", lambda: 1)
        # Not the pool of operations, all of whose threads may be waiting for these calls.
        self._repeats = Pool("casstore-repeat", partial(descriptor_share, one_in=32, at_most=8))

    def call(self, item: T, on_queued: Callable[[], None] = lambda: None) -> R:
        # A finaliser may write on one of the threads that a batch needs.
        on_batch = threading.current_thread().name in ("casstore-batch", "casstore-worker")
        if not self._running or on_batch or may_be_interrupted():
            token = object()
            try:
                self._running.add(token)
                return self._alone(item)
            finally:
                self._running.discard(token)
        call: Call[T, R] = Call(item)
        try:
            self._enqueue(call)
            on_queued()
            return call.result()
        finally:
            call.cancel()
            del call  # it holds the error, whose traceback holds this frame

    def start(self, item: T) -> Job[R]:
        """`call`, for a caller that must not block."""
        if self._running:
            call: Call[T, R] = Call(item)
            self._enqueue(call)
            return call
        self._track(job := Job[R]().start(partial(self._alone, item)))
        return job

    def _track(self, job: Job[R]) -> None:
        self._running.add(job)
        job.add_done_callback(self._running.discard)

    def _enqueue(self, call: Call[T, R]) -> None:
        self._track(call)
        self._queue.append(call)
        try:
            self._batches.submit(self._run_batch)
        except RuntimeError:
            self._run_batch()

    def _run_batch(self) -> None:
        # The callers of the last batch come back in a burst. Running beside that would split it,
        # and both would contend for Python.
        queued = 0
        for _ in range(_GATHERING_TURNS):
            if queued == (queued := len(self._queue)):
                break
            time.sleep(_GATHERING_SECONDS)
        calls: list[Call[T, R]] = []
        with suppress(IndexError):
            while len(calls) < _MOST_CALLS:
                if (call := self._queue.popleft()).begin():
                    calls.append(call)
        if not calls:
            return
        context = contextvars.Context()
        context.run(cancellation.set, _AllGone(calls))
        with suppress(BaseException):  # each call meets it again alone
            context.run(self._together, calls)
        unfinished = [call for call in calls if call.outcome is None]
        with waking_together():
            for call in calls:
                if call.outcome is not None:
                    call.set_result(*call.outcome)
        for call in unfinished:
            try:
                self._repeats.submit(partial(self._repeat, call))
            except RuntimeError:
                self._repeat(call)

    def _repeat(self, call: Call[T, R]) -> None:
        result = call.attempt(self._alone)
        call.set_result(*(call.outcome or (result, None)))
