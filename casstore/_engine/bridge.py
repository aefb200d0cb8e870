"""The hop from an event loop, asyncio's or trio's, to the store's threads."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import anyio

from casstore._runtime.threads import start_operation

R = TypeVar("R")


def on_asyncio() -> bool:
    # It is slow to import, and no loop of it can run until the program has done that.
    try:
        return sys.modules["asyncio"].current_task() is not None
    except (KeyError, AttributeError, RuntimeError):
        return False


async def let_others_run() -> None:
    """`anyio.lowlevel.checkpoint`, without the microseconds that it takes to find its back end."""
    await (sys.modules["asyncio"].sleep(0) if on_asyncio() else anyio.lowlevel.checkpoint())


async def wait_for(future: Future[Any]) -> None:
    """Wait until it is done. Cancelling the wait leaves it alone."""
    done = anyio.Event()
    if on_asyncio():
        call_soon = sys.modules["asyncio"].get_running_loop().call_soon_threadsafe
    else:
        call_soon = sys.modules["trio"].lowlevel.current_trio_token().run_sync_soon

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop has ended
            call_soon(done.set)

    future.add_done_callback(wake)
    await done.wait()


async def outlast_cancellation(future: Future[Any]) -> None:
    """Wait for it even in a task that is being cancelled."""
    with anyio.CancelScope(shield=True):
        while not future.done():
            with suppress(anyio.get_cancelled_exc_class()):  # no shield keeps out asyncio's own
                await wait_for(future)


class Bridge:
    """A cancelled call returns at once. Its thread stops at a checkpoint, and cleans up."""

    def __init__(self) -> None:
        self._running: set[Future[Any]] = set()

    async def run(self, function: Callable[[], R], *, outlast: bool = False) -> R:
        """With `outlast`, a cancelled call waits for its thread, whose effects must not be late."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        cancelled, outcome = threading.Event(), Future[R]()
        start_operation(function, outcome, cancelled)
        self._running.add(outcome)
        outcome.add_done_callback(self._running.discard)
        try:
            await wait_for(outcome)
        except BaseException as error:
            cancelled.set()
            if not outcome.cancel() and outlast and not isinstance(error, GeneratorExit):
                await outlast_cancellation(outcome)
            raise
        try:
            return outcome.result()
        finally:
            del outcome  # it holds the error, whose traceback holds this frame

    async def clean_up(self, function: Callable[[], object]) -> None:
        """Run `function` to its end, even in a task that is being cancelled."""
        outcome = Future[object]()
        start_operation(function, outcome, threading.Event())
        await outlast_cancellation(outcome)
        outcome.result()

    async def drain(self) -> None:
        for outcome in list(self._running):
            await wait_for(outcome)
