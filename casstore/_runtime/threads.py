"""The thread pool, and the worker threads that all stores of a process share.

`concurrent.futures` is not used, for two reasons. Its pools refuse work once the interpreter starts
to exit, which is when a last checkpoint is often saved. And its idle threads never exit.
"""

import _thread
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar, cast

from casstore._runtime.cancellation import cancellation, check_cancelled
from casstore._runtime.process import PerProcess, descriptor_share, usable_cores

T = TypeVar("T")
R = TypeVar("R")

_IDLE_SECONDS = 5.0
_MAX_WORKERS = 32


class Pool:
    """A thread pool that runs jobs in the order of submission. Jobs must not raise.

    `submit` takes no lock, so a signal handler can call it at any time.
    """

    def __init__(self, name: str, size: Callable[[], int]) -> None:
        self._name = name
        self._size = size
        self._jobs: deque[Callable[[], None]] = deque()
        # A thread is identified by the queue that wakes it.
        self._idle: list[SimpleQueue[None]] = []
        self._slots: dict[int, SimpleQueue[None]] = {}

    def submit(self, job: Callable[[], None]) -> None:
        """Queue a job. Raise `RuntimeError` if there is no thread and none can be started."""
        self._jobs.append(job)
        with suppress(IndexError):
            return self._idle.pop().put(None)
        wake = SimpleQueue[None]()
        try:
            if self._take_slot(wake):
                _thread.start_new_thread(self._launch, (wake,))
        except BaseException as error:
            self._free_slot(wake)
            if not isinstance(error, RuntimeError):
                raise
            if not self._slots and job in self._jobs:
                self._jobs.remove(job)
                raise

    def _take_slot(self, wake: SimpleQueue[None]) -> bool:
        slots, size = self._slots, self._size()
        return len(slots) < size and any(slots.setdefault(n, wake) is wake for n in range(size))

    def _free_slot(self, wake: SimpleQueue[None]) -> None:
        for number, owner in self._slots.copy().items():
            if owner is wake:
                del self._slots[number]

    def _launch(self, wake: SimpleQueue[None]) -> None:
        try:  # `Thread.start` takes locks, so `submit` cannot call it directly
            threading.Thread(None, self._serve, self._name, (wake,), daemon=True).start()
        except RuntimeError:
            self._serve(wake)

    def _serve(self, wake: SimpleQueue[None]) -> None:
        while self._jobs or self._wait_for_job(wake):
            try:
                job = self._jobs.popleft()
            except IndexError:
                continue
            job()
            del job  # it may reference the caller's arrays

    def _wait_for_job(self, wake: SimpleQueue[None]) -> bool:
        """Sleep until there may be a job. Return False if this thread should exit."""
        self._idle.append(wake)
        woken = False
        with suppress(Empty):
            woken = bool(self._jobs) or wake.get(timeout=_IDLE_SECONDS) is None
        with suppress(ValueError):
            self._idle.remove(wake)
        if not woken:
            self._free_slot(wake)
        return woken or (bool(self._jobs) and self._take_slot(wake))


def max_workers() -> int:
    """Return the limit on worker threads in this process. Each may hold a few descriptors."""
    return descriptor_share(one_in=8, at_most=_MAX_WORKERS)


# Runs the items of `parallel_map`. No caller waits for a worker that has not started yet.
_workers = PerProcess(lambda: Pool("casstore-worker", max_workers))


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def on_own_thread() -> bool:
    return threading.current_thread().name.startswith("casstore-")


def cpu_concurrency() -> int:
    """Return the number of threads for CPU-bound work."""
    return min(usable_cores(), _MAX_WORKERS)


def io_concurrency() -> int:
    """Return the number of threads for work that mostly waits for the disk."""
    return max(8, min(usable_cores(), 16))


class _ParallelMap(Generic[T, R]):
    """The state of one `parallel_map`.

    It uses no lock, because Ctrl-C can leave a `Condition` half released.
    """

    def __init__(self, function: Callable[[T], R], items: Sequence[T]) -> None:
        self._function: Callable[[T], R] | None = function
        self._queue = deque(enumerate(items))
        self._helpers: set[int] = set()
        self._helper_exits = SimpleQueue[None]()
        self.results = cast(list[R], [None] * len(items))
        self.errors: list[BaseException] = []
        self.stopping: list[bool] = []

    def work(self) -> None:
        while (function := self._function) is not None:
            try:
                index, item = self._queue.popleft()
            except IndexError:
                return
            check_cancelled()
            self.results[index] = function(item)

    def help(self, *, for_main_thread: bool) -> None:
        if for_main_thread:  # the main thread has no job, so Ctrl-C needs a flag of its own
            cancellation.set(self.stopping)
        self._helpers.add(threading.get_ident())  # before `work` checks whether `finish` was called
        try:
            self.work()
        except BaseException as error:
            self.errors.append(error)
            self._queue.clear()
        finally:
            self._helpers.remove(threading.get_ident())
            self._helper_exits.put(None)

    def finish(self) -> None:
        """Wait for the helpers, even after Ctrl-C, since they use the caller's locks and memory."""
        while True:
            try:
                self._function = None
                self._queue.clear()
                while self._helpers:
                    self._helper_exits.get()
                return
            except KeyboardInterrupt as interrupt:
                self.errors.insert(0, interrupt)
                self.stopping.append(True)


def parallel_map(function: Callable[[T], R], items: Sequence[T], concurrency: int = 0) -> list[R]:
    """Apply `function` to each item, on up to `concurrency` threads (0 means `io_concurrency()`).

    No call of `function` is still running when this returns or raises. The calling thread takes
    part, so the work finishes even if every worker is busy.
    """
    if len(items) <= 1:
        check_cancelled()
        return [function(item) for item in items]
    batch = _ParallelMap(function, items)
    help_ = partial(batch.help, for_main_thread=on_main_thread())
    try:
        with suppress(RuntimeError):
            for _ in range(min(concurrency or io_concurrency(), len(items)) - 1):
                _workers().submit(partial(contextvars.copy_context().run, help_))
        batch.work()
    except (KeyboardInterrupt, SystemExit):
        batch.stopping.append(True)
        raise
    finally:
        batch.finish()
    if batch.errors:
        del batch.errors[1:]
        raise batch.errors.pop()
    results, batch.results = batch.results, []  # a helper that is still queued references the batch
    return results
