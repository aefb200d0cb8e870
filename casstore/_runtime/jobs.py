"""Runs an operation on the store's threads, for an event loop or for the main thread."""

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
    Abandoned,
    cancellation,
    check_cancelled,
    may_be_cancelled,
)
from casstore._runtime.process import PerProcess, descriptor_share
from casstore._runtime.threads import Pool, on_main_thread

R = TypeVar("R")

_SIGNALS = tuple(_signal.valid_signals())
_MAX_REQUESTS = 256

_operations = PerProcess(
    lambda: Pool("casstore-operation", partial(descriptor_share, one_in=16, at_most=16))
)
# Apart from those, so that a signal handler's call never queues behind the one that it interrupted.
_shielded = PerProcess(lambda: Pool("casstore-shielded", lambda: len(_SIGNALS)))
_requests = PerProcess(lambda: Pool("casstore-request", lambda: _MAX_REQUESTS))
_left_behind = PerProcess(dict[str, "Job[Any]"])


def on_asyncio() -> bool:
    # It is slow to import, and no loop of it can run until the program has done that.
    try:
        return sys.modules["asyncio"].current_task() is not None
    except (KeyError, AttributeError, RuntimeError):
        return False


async def let_others_run() -> None:
    """Yield to the loop, without the microseconds that anyio takes to find its back end."""
    await (sys.modules["asyncio"].sleep(0) if on_asyncio() else anyio.lowlevel.checkpoint())


_wake_ups = threading.local()


@contextmanager
def waking_together() -> Iterator[None]:
    """Wake each loop once, at the end of a block that ends many of its waits."""
    _wake_ups.due = due = defaultdict[Any, list[Callable[[], object]]](list)
    try:
        yield
    finally:
        _wake_ups.due = None
        for call_soon, wakes in due.items():
            with suppress(RuntimeError):  # the loop has ended
                call_soon(_call_all, wakes)


def _call_all(functions: list[Callable[[], object]]) -> None:
    for function in functions:
        function()


async def wait_for_call(subscribe: Callable[[Callable[[Any], None]], None]) -> None:
    """Wait until any thread calls the function that `subscribe` is given."""
    if on_asyncio():  # its own event, because anyio's takes several times as long
        done = sys.modules["asyncio"].Event()
        call_soon = sys.modules["asyncio"].get_running_loop().call_soon_threadsafe
    else:
        done = sys.modules["trio"].Event()
        call_soon = sys.modules["trio"].lowlevel.current_trio_token().run_sync_soon

    def wake(_: object) -> None:
        if (due := getattr(_wake_ups, "due", None)) is not None:
            due[call_soon].append(done.set)
            return
        with suppress(RuntimeError):  # the loop has ended
            call_soon(done.set)

    subscribe(wake)
    await done.wait()


class Job(Generic[R]):
    """The outcome of a function on the store's threads.

    A `Future` would not do: its thread needs a lock that a signal handler could find held.
    """

    def __init__(self) -> None:
        self._fate: dict[None, str] = {}  # "run" or "dropped", whichever comes first
        self._stopping: list[bool] = []
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._callbacks: list[Callable[[Any], object]] = []
        self._running = threading.Lock()
        self._running.acquire()

    def start(self, function: Callable[[], R], pool: Pool | None = None) -> Self:
        (pool or _operations()).submit(partial(contextvars.copy_context().run, self._run, function))
        return self

    def begin(self) -> bool:
        """Say whether the job is to run. From then on, `cancel` cannot drop it."""
        return self._fate.setdefault(None, "run") == "run"

    def _run(self, function: Callable[[], R]) -> None:
        if self.begin():
            cancellation.set(self._stopping)
            try:
                self.set_result(function())
            except BaseException as error:
                self.set_result(None, error)
                del self, function  # the traceback holds this frame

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
        """Drop the job if it has not begun, and say so. Or else it stops at its next check."""
        self._stopping.append(True)
        if (dropped := self._fate.setdefault(None, "dropped") == "dropped") and not self.done():
            self.set_result(None, Abandoned())
        return dropped

    def done(self) -> bool:
        return self._outcome is not None

    def join(self, *, cancellable: bool = False) -> None:
        while self._outcome is None:
            if cancellable:
                check_cancelled()
            # With a timeout, because a signal that another thread receives does not wake this one.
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
            del self, error  # the traceback holds this frame

    async def wait(self) -> None:
        """Wait until it is done. Cancelling the wait leaves it alone."""
        await wait_for_call(self.add_done_callback)

    async def outlast(self) -> None:
        """Wait for the job even in a task that is being cancelled."""
        with anyio.CancelScope(shield=True):
            while not self.done():
                with suppress(anyio.get_cancelled_exc_class()):  # no shield keeps out asyncio's
                    await self.wait()


def shielded(function: Callable[[], R], *, from_ctrl_c: bool = False) -> R:
    """Call `function` where no signal handler can interrupt it while it holds a lock.

    Handlers run on the main thread, so in a program that has any, another thread does the work.
    If one raises, the work stops at its next check. `from_ctrl_c` does the same for Python's own
    handler, for work that must not be broken off at just any bytecode.
    """
    if not may_be_interrupted(by_ctrl_c=from_ctrl_c) or sys.is_finalizing():
        return function()
    job = Job[R]()
    try:
        try:
            job.start(function, _shielded())
        except RuntimeError:
            return function()
        return job.result()
    finally:
        while not job.done():
            with suppress(KeyboardInterrupt):
                job.cancel()
                job.join()
        del job  # it holds the error, whose traceback holds this frame


def interruptible(request: Callable[[], R], changes: str | None = None) -> R:
    """Make a call that may block for long, so that Ctrl-C or cancellation ends the wait for it.

    The call is then left behind on its thread, so it must use nothing that its caller reuses. A
    later one that `changes` the same thing waits for it, and so is not undone by it.
    """
    if changes is not None and (earlier := _left_behind().get(changes)) is not None:
        earlier.join(cancellable=True)
    check_cancelled()
    if not (on_main_thread() or may_be_cancelled()) or sys.is_finalizing():
        return request()
    job = Job[R]()
    try:
        try:
            job.start(request, _requests())
        except RuntimeError:
            return request()
        job.join(cancellable=True)
        return job.result()
    finally:
        if not job.done() and not job.cancel() and changes is not None:
            _left_behind()[changes] = job
            job.add_done_callback(partial(_forget, changes))
        del job  # it holds the error, whose traceback holds this frame


def _forget(changes: str, job: Job[Any]) -> None:
    if _left_behind().get(changes) is job:
        _left_behind().pop(changes, None)


def may_be_interrupted(*, by_ctrl_c: bool = False) -> bool:
    """Whether a signal handler of the program's own may run on this thread."""
    return on_main_thread() and (by_ctrl_c or _has_signal_handlers())


def _has_signal_handlers() -> bool:
    # `signal.getsignal` would spend longer on its enums than a small write takes.
    handlers = list(filter(callable, map(_signal.getsignal, _SIGNALS)))
    return len(handlers) > handlers.count(_signal.default_int_handler)


class Bridge:
    """Awaits blocking functions. A cancelled call returns at once, and its thread cleans up."""

    def __init__(self) -> None:
        self._running: set[Job[Any]] = set()

    async def run(
        self,
        function: Callable[[], R],
        *,
        outlast: bool = False,
        on_queued: Callable[[], None] | None = None,
    ) -> R:
        """Give the function's result. With `outlast`, a cancelled call waits for its thread."""
        return await self.run_job(partial(Job[R]().start, function), outlast, on_queued)

    async def run_job(
        self,
        start: Callable[[], Job[R]],
        outlast: bool = False,
        on_queued: Callable[[], None] | None = None,
    ) -> R:
        await anyio.lowlevel.checkpoint_if_cancelled()
        job = start()
        del start  # it may hold the job
        try:
            if on_queued is not None:
                on_queued()
            self._running.add(job)
            job.add_done_callback(self._running.discard)
            await job.wait()
        except BaseException as error:
            if not job.cancel() and outlast and not isinstance(error, GeneratorExit):
                await job.outlast()
            raise
        try:
            return job.result()
        finally:
            del job  # it holds the error, whose traceback holds this frame

    async def clean_up(self, function: Callable[[], object]) -> None:
        """Run `function` to its end, even in a task that is being cancelled."""
        job = Job[object]().start(function)
        await job.outlast()
        job.result()

    async def drain(self) -> None:
        for job in list(self._running):
            await job.wait()
