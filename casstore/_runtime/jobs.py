"""Runs functions on other threads, on behalf of an event loop or of the main thread.

The three pools here must stay separate. Operations and shielded calls wait for requests, so in a
shared pool they could take every thread and deadlock. And a signal handler's shielded call must not
queue behind operations. Threads start on demand, so an unused pool costs nothing.
"""

import _signal  # type: ignore[import-not-found]
import contextvars
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Generic, Self, TypeVar, cast

import anyio

from casstore._runtime.cancellation import (
    POLL_SECONDS,
    OperationCancelled,
    cancellation,
    check_cancelled,
    may_be_cancelled,
)
from casstore._runtime.finalisers import call_tracked
from casstore._runtime.process import PerProcess, descriptor_share
from casstore._runtime.threads import Pool, on_main_thread

R = TypeVar("R")

_SIGNALS = tuple(_signal.valid_signals())
_MAX_REQUESTS = 256

# Runs async calls.
_operations = PerProcess(
    lambda: Pool("casstore-operation", partial(descriptor_share, one_in=16, at_most=16))
)
# Runs the calls of the main thread and of its signal handlers, which can nest.
_shielded = PerProcess(lambda: Pool("casstore-shielded", lambda: len(_SIGNALS)))
# Runs requests to a bucket. Abandoned requests keep their threads until they end.
_requests = PerProcess(lambda: Pool("casstore-request", lambda: _MAX_REQUESTS))
_abandoned_writes = PerProcess(dict[str, "Job[Any]"])


def on_asyncio() -> bool:
    # Importing asyncio is slow, and no asyncio loop can run unless the program has imported it.
    try:
        return sys.modules["asyncio"].current_task() is not None
    except (KeyError, AttributeError, RuntimeError):
        return False


async def let_others_run() -> None:
    """Yield to the event loop. On asyncio, this skips anyio's slow lookup of its back end."""
    await (sys.modules["asyncio"].sleep(0) if on_asyncio() else anyio.lowlevel.checkpoint())


_wake_ups = threading.local()


@contextmanager
def waking_together() -> Iterator[None]:
    """Delay the wake-ups inside the block until its end, and then wake each event loop once."""
    _wake_ups.pending = pending = defaultdict[Any, list[Callable[[], object]]](list)
    try:
        yield
    finally:
        _wake_ups.pending = None
        for call_soon, wakes in pending.items():
            with suppress(RuntimeError):  # the loop has ended
                call_soon(_call_all, wakes)


def _call_all(functions: list[Callable[[], object]]) -> None:
    for function in functions:
        function()


async def wait_for_call(subscribe: Callable[[Callable[[Any], None]], None]) -> None:
    """Pass a callback to `subscribe`, and wait until any thread calls it."""
    if on_asyncio():  # use the native event, because anyio's is several times slower
        done = sys.modules["asyncio"].Event()
        call_soon = sys.modules["asyncio"].get_running_loop().call_soon_threadsafe
    else:
        done = sys.modules["trio"].Event()
        call_soon = sys.modules["trio"].lowlevel.current_trio_token().run_sync_soon

    def wake(_: object) -> None:
        if (pending := getattr(_wake_ups, "pending", None)) is not None:
            pending[call_soon].append(done.set)
            return
        with suppress(RuntimeError):  # the loop has ended
            call_soon(done.set)

    subscribe(wake)
    await done.wait()


class Job(Generic[R]):
    """The future result of a function that runs on another thread.

    Unlike `concurrent.futures.Future`, it can be completed without taking a lock. That matters
    because the main thread could be holding the lock when a signal handler starts to wait.
    """

    def __init__(self) -> None:
        # Set once, by an atomic `setdefault`: "run" or "dropped", whichever comes first.
        self._decision: dict[None, str] = {}
        self._stopping: list[bool] = []
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._callbacks: list[Callable[[Any], object]] = []
        self._running = threading.Lock()
        self._running.acquire()

    def start(self, function: Callable[[], R], pool: Pool | None = None) -> Self:
        (pool or _operations()).submit(partial(contextvars.copy_context().run, self._run, function))
        return self

    def begin(self) -> bool:
        """Mark the job as running, and return True, unless `cancel` has dropped it already."""
        return self._decision.setdefault(None, "run") == "run"

    def _run(self, function: Callable[[], R]) -> None:
        if self.begin():
            cancellation.set(self._stopping)
            try:
                self.set_result(function())
            except BaseException as error:
                self.set_result(None, error)
                del self, function  # break the cycle through the error's traceback

    def set_result(self, result: R | None, error: BaseException | None = None) -> None:
        self._outcome = result, error
        self._running.release()
        self._call_back()

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._callbacks.append(callback)
        if self.done():
            self._call_back()

    def _call_back(self) -> None:
        while self._callbacks:
            with suppress(IndexError):
                self._callbacks.pop()(self)

    def cancel(self) -> bool:
        """Cancel the job, and return whether it was dropped before it began.

        A job that is already running stops at its next `check_cancelled`.
        """
        self._stopping.append(True)
        if (dropped := self._decision.setdefault(None, "dropped") == "dropped") and not self.done():
            self.set_result(None, OperationCancelled())
        return dropped

    def done(self) -> bool:
        return self._outcome is not None

    def join(self, *, cancellable: bool = False) -> None:
        while self._outcome is None:
            if cancellable:
                check_cancelled()
            # Use a timeout, because a signal delivered to another thread does not wake this one.
            if self._running.acquire(timeout=POLL_SECONDS):
                self._running.release()

    def result(self) -> R:
        self.join()
        result, error = cast(tuple[R, BaseException | None], self._outcome)
        try:
            if error is not None:
                raise error
            return result
        finally:
            del self, error  # break the cycle through the error's traceback

    async def wait(self) -> None:
        """Wait until the job is done. Cancelling the wait does not cancel the job."""
        await wait_for_call(self.add_done_callback)

    async def wait_if_cancelled(self) -> None:
        """Wait for the job even in a task that is being cancelled."""
        with anyio.CancelScope(shield=True):
            while not self.done():
                # anyio's shield does not block asyncio's own `Task.cancel`.
                with suppress(anyio.get_cancelled_exc_class()):
                    await self.wait()


def shielded(function: Callable[[], R], *, from_ctrl_c: bool = False) -> R:
    """Call `function` so that no signal handler can interrupt it while it holds a lock.

    Signal handlers run on the main thread. So if the program has installed one, the main thread
    passes the work to another thread and waits. If a handler raises, the work stops at its next
    `check_cancelled`. With `from_ctrl_c`, Python's default SIGINT handler counts too. Use that for
    work that a `KeyboardInterrupt` must not stop at an arbitrary bytecode.
    """
    if not may_be_interrupted(by_ctrl_c=from_ctrl_c) or sys.is_finalizing():
        return call_tracked(function)
    job = Job[R]()
    try:
        try:
            job.start(function, _shielded())
        except RuntimeError:  # no thread can be started
            return call_tracked(function)
        return job.result()
    finally:
        while not job.done():
            with suppress(KeyboardInterrupt):
                job.cancel()
                job.join()
        del job  # break the cycle from the job through its error's traceback to this frame


def interruptible(request: Callable[[], R], changes: str | None = None) -> R:
    """Make a blocking request on another thread, so that Ctrl-C or cancellation can end the wait.

    An abandoned request keeps running, so it must not use memory that its caller reuses. `changes`
    names the object that a request modifies. A later request for the same object waits for the
    abandoned one, which could otherwise overwrite it.
    """
    if changes is not None and (earlier := _abandoned_writes().get(changes)) is not None:
        earlier.join(cancellable=True)
    check_cancelled()
    if not (on_main_thread() or may_be_cancelled()) or sys.is_finalizing():
        return request()
    job = Job[R]()
    try:
        try:
            job.start(request, _requests())
        except RuntimeError:  # no thread can be started
            return request()
        job.join(cancellable=True)
        return job.result()
    finally:
        if not job.done() and not job.cancel() and changes is not None:
            _abandoned_writes()[changes] = job
            job.add_done_callback(partial(_forget_abandoned_write, changes))
        del job  # break the cycle from the job through its error's traceback to this frame


def _forget_abandoned_write(changes: str, job: Job[Any]) -> None:
    if _abandoned_writes().get(changes) is job:
        _abandoned_writes().pop(changes, None)


def may_be_interrupted(*, by_ctrl_c: bool = False) -> bool:
    """Return whether a signal handler that the program installed can run on this thread."""
    return on_main_thread() and (by_ctrl_c or _has_signal_handlers())


def _has_signal_handlers() -> bool:
    # `signal.getsignal` converts its results to enums, which takes longer than a small write.
    handlers = list(filter(callable, map(_signal.getsignal, _SIGNALS)))
    return len(handlers) > handlers.count(_signal.default_int_handler)


class AsyncRunner:
    """Runs blocking functions for async callers.

    A cancelled call returns at once, and its thread cleans up in the background.
    """

    def __init__(self) -> None:
        self._running: set[Job[Any]] = set()

    async def run(
        self,
        function: Callable[[], R],
        *,
        wait_if_cancelled: bool = False,
        on_queued: Callable[[], None] | None = None,
    ) -> R:
        """Return the function's result.

        With `wait_if_cancelled`, a cancelled call waits for its thread.
        """
        return await self.run_job(partial(Job[R]().start, function), wait_if_cancelled, on_queued)

    async def run_job(
        self,
        start: Callable[[], Job[R]],
        wait_if_cancelled: bool = False,
        on_queued: Callable[[], None] | None = None,
    ) -> R:
        await anyio.lowlevel.checkpoint_if_cancelled()
        job = start()
        del start  # it may reference the job, and so form a cycle with the job's error
        try:
            if on_queued is not None:
                on_queued()
            self._running.add(job)
            job.add_done_callback(self._running.discard)
            await job.wait()
        except BaseException as error:
            if not job.cancel() and wait_if_cancelled and not isinstance(error, GeneratorExit):
                await job.wait_if_cancelled()
            raise
        try:
            return job.result()
        finally:
            del job  # break the cycle from the job through its error's traceback to this frame

    async def clean_up(self, function: Callable[[], object]) -> None:
        """Run `function` to its end, even in a task that is being cancelled."""
        job = Job[object]().start(function)
        await job.wait_if_cancelled()
        job.result()

    async def drain(self) -> None:
        """Wait for the jobs that are running now, including those of cancelled calls."""
        for job in list(self._running):
            await job.wait()
