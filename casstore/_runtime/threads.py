"""The threads that all stores of a process share.

`concurrent.futures` does not fit: its pools refuse work once the interpreter starts to exit, which
is when a last checkpoint is often saved, and their threads never retire.
"""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar, cast

from casstore._runtime.process import PerProcess, descriptor_share, usable_cores
from casstore._runtime.task import cancellation, checkpoint

T = TypeVar("T")
R = TypeVar("R")

_IDLE_SECONDS = 5.0
_MAX_WORKERS = 32


class Pool:
    """Runs jobs, which must not raise, first come first served."""

    def __init__(self, name: str, size: Callable[[], int]) -> None:
        self._name = name
        self._size = size
        self._jobs: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._threads = 0
        self._idle = 0

    def submit(self, job: Callable[[], None]) -> None:
        """Raises `RuntimeError` if there is no thread and none can be started."""
        with self._changed:
            if len(self._jobs) >= self._idle and self._threads < self._size():
                try:
                    threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                except RuntimeError:
                    if not self._threads:
                        raise
                else:
                    self._threads += 1
            self._jobs.append(job)
            self._changed.notify()

    def _serve(self) -> None:
        while (job := self._next_job()) is not None:
            job()
            del job  # it may hold the caller's arrays

    def _next_job(self) -> Callable[[], None] | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._jobs, _IDLE_SECONDS)
            self._idle -= 1
            if self._jobs:
                return self._jobs.popleft()
            self._threads -= 1
            return None


# Operations wait for locks and for workers. Workers wait for neither, so they always drain.
_operations = PerProcess(
    lambda: Pool("casstore-operation", partial(descriptor_share, one_in=16, at_most=16))
)
_workers = PerProcess(
    lambda: Pool("casstore-worker", partial(descriptor_share, one_in=8, at_most=_MAX_WORKERS))
)


def on_own_thread() -> bool:
    return threading.current_thread().name.startswith("casstore-")


def start_operation(
    function: Callable[[], R], outcome: Future[R], cancelled: threading.Event
) -> None:
    context = contextvars.copy_context()
    context.run(cancellation.set, cancelled)
    _operations().submit(partial(context.run, settle, outcome, function))


def shielded_from_interrupts(function: Callable[[], R]) -> R:
    """For work that Ctrl-C must not break off at any bytecode: it stops at a checkpoint instead."""
    if threading.current_thread() is not threading.main_thread():
        return function()
    cancelled, outcome = threading.Event(), Future[R]()
    try:
        try:
            start_operation(function, outcome, cancelled)
        except RuntimeError:
            return function()
        return outcome.result()
    finally:
        cancelled.set()
        while not outcome.cancel() and not outcome.done():
            with suppress(KeyboardInterrupt):
                outcome.exception()
        del outcome  # it holds the error, whose traceback holds this frame


def settle(outcome: Future[R], function: Callable[[], R]) -> None:
    """Give `outcome` the result of `function`, unless it is cancelled before that starts."""
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)
            del outcome, function  # the traceback holds this frame


def compute_width() -> int:
    """Threads for work that keeps a core busy."""
    return min(usable_cores(), _MAX_WORKERS)


def io_width() -> int:
    """Threads for work that mostly waits for the disk."""
    return max(8, min(usable_cores(), 16))


class _Batch(Generic[T, R]):
    def __init__(self, function: Callable[[T], R], items: Sequence[T]) -> None:
        self._function: Callable[[T], R] | None = function
        self._queue = deque(enumerate(items))
        self._changed = threading.Condition()
        self._helpers = 0
        self.results = cast(list[R], [None] * len(items))
        self.errors: list[BaseException] = []

    def work(self) -> None:
        while (function := self._function) is not None:
            try:
                index, item = self._queue.popleft()
            except IndexError:
                return
            checkpoint()
            self.results[index] = function(item)

    def help(self) -> None:
        with self._changed:
            if self._function is None:
                return
            self._helpers += 1
        try:
            self.work()
        except BaseException as error:
            self.errors.append(error)
            self._queue.clear()
        finally:
            with self._changed:
                self._helpers -= 1
                self._changed.notify()

    def finish(self) -> None:
        """Wait for the helpers, through Ctrl-C too: they use the caller's locks and memory."""
        while True:
            try:
                with self._changed:
                    self._queue.clear()
                    self._changed.wait_for(lambda: not self._helpers)
                    self._function = None
                    return
            except KeyboardInterrupt as interrupt:
                self.errors.insert(0, interrupt)


def parallel_map(function: Callable[[T], R], items: Sequence[T], width: int) -> list[R]:
    """Apply `function` on up to `width` threads. On return or error, none is still running.

    The calling thread takes part, so the work is done even if every worker is busy.
    """
    if len(items) == 1:
        checkpoint()
        return [function(items[0])]
    batch = _Batch(function, items)
    try:
        with suppress(RuntimeError):
            for _ in range(min(width, len(items)) - 1):
                _workers().submit(partial(contextvars.copy_context().run, batch.help))
        batch.work()
    finally:
        batch.finish()
    if batch.errors:
        del batch.errors[1:]
        raise batch.errors.pop()
    results, batch.results = batch.results, []  # a helper still in the queue holds the batch
    return results
