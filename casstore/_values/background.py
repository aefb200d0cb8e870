"""Saves that continue after their call has returned, and commit in call order."""

import logging
import os
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from casstore._repository.ordering import Ticket
from casstore._repository.repository import Repository
from casstore._runtime.cancellation import POLL_SECONDS, Backoff, OperationCancelled
from casstore._runtime.finalisers import call_tracked, give_up_after, may_wait_for_itself
from casstore._runtime.jobs import Job, shielded, wait_for_call
from casstore._runtime.memory import Memory
from casstore._values.copies import new_block, private_copy
from casstore._values.info import Info
from casstore._values.saving import Save, name_and_base, save_alone
from casstore._values.tree.flattening import Flattened
from casstore.errors import ConflictError

_HEAD_START_SECONDS = 0.05
_BACKLOG_SAVES = 2
_BACKLOG_BYTES = 256 << 20

_log = logging.getLogger("casstore")


class BackgroundSave(Future[Info]):
    """A `concurrent.futures.Future` that can also be awaited. It cannot be cancelled."""

    _failure_seen = False
    _callbacks: "_SerialQueue | None" = None

    def result(self, timeout: float | None = None) -> Info:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure = super().exception(timeout)
        self._failure_seen = True
        return failure

    def cancel(self) -> bool:
        return False

    def add_done_callback(self, fn: Callable[[Future[Info]], object]) -> None:
        # Callbacks get their own thread, because one that writes must wait for earlier saves.
        if (callbacks := self._callbacks) is None or self.done():
            return super().add_done_callback(fn)
        return super().add_done_callback(
            lambda _: callbacks.submit(partial(Future.add_done_callback, self, fn))
        )

    def __await__(self) -> Generator[Any, None, Info]:
        yield from wait_for_call(partial(Future.add_done_callback, self)).__await__()
        return self.result()


class _SerialQueue:
    """Runs jobs in order, on a thread that the interpreter waits for before it exits."""

    def __init__(self, name: str, after: Callable[[], None] = lambda: None) -> None:
        self._name, self._after = name, after
        self._jobs: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._is_due = False
        self.server: int | None = None
        self.submitted = self.finished = 0

    def submit(self, job: Callable[[], None]) -> bool:
        """Queue a job. Return False if no thread can start. Someone must then call `serve`."""
        since = time.monotonic()
        while self._lock.locked() and may_wait_for_itself():  # it may have interrupted the holder
            give_up_after(since)
            time.sleep(POLL_SECONDS)
        with self._lock:
            self._jobs.append(job)
            self.submitted += 1
            if not self._is_due:
                with suppress(RuntimeError):
                    threading.Thread(target=self.serve, name=self._name, daemon=False).start()
                    self._is_due = True
            return self._is_due

    def serve(self) -> None:
        with self._lock:
            if self.server is not None:
                return
            self.server, self._is_due = threading.get_ident(), True
        while (job := self._next_job()) is not None:
            try:
                Context().run(job)
            except BaseException:  # even a callback's `sys.exit()` must not stop the queue
                _log.exception("a callback of a background save failed")
            del job  # it holds the copy of the arrays
            self.finished += 1
        self._after()

    def serve_if_stranded(self) -> None:
        if self._jobs and not self._is_due:
            self.serve()

    def _next_job(self) -> Callable[[], None] | None:
        with self._lock:
            if not self._jobs:
                self.server, self._is_due = None, False
            return self._jobs.popleft() if self._jobs else None


class _BackgroundTicket(Ticket):
    """The ticket of a background save.

    The caller or the queue closes it, whichever wins `claim`.
    """

    def __init__(
        self,
        repository: Repository,
        name: str,
        base: str | None,
        queue: "dict[_BackgroundTicket, None]",
    ) -> None:
        names, self.base = name_and_base(name, base), base
        self._queue, self.nbytes, self.is_queued, self.unclaimed = queue, 0, False, [True]
        self.in_call = threading.Lock()
        self.in_call.acquire()
        super().__init__(repository, repository.local.root, *names)
        queue[self] = None

    def close(self) -> None:
        super().close()
        self._queue.pop(self, None)

    def claim(self) -> bool:
        with suppress(IndexError):
            return self.unclaimed.pop()
        return False

    def __exit__(self, *_: object) -> None:
        if self.claim():
            self.close()
        self.in_call.release()


class BackgroundQueue:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._callbacks = _SerialQueue("casstore-callbacks")
        self._saves = _SerialQueue("casstore-background", self._callbacks.serve_if_stranded)
        self._tickets: dict[_BackgroundTicket, None] = {}
        self._failures: list[tuple[str, BaseException, BackgroundSave]] = []
        weakref.finalize(self, _log_unseen, os.getpid(), self._failures)

    def ticket(self, name: str, base: str | None) -> _BackgroundTicket:
        return _BackgroundTicket(self._repository, name, base, self._tickets)

    def submit(
        self,
        ticket: _BackgroundTicket,
        flattened: Flattened,
        overwrite: bool,
        if_version: str | None,
        write: Callable[[Repository, Save], Info] = save_alone,
        allocate: Callable[[int], Memory] = new_block,
    ) -> BackgroundSave:
        """Copy the arrays, and queue the call of `write`, which must close the ticket."""
        self._repository.require_writable()
        future = BackgroundSave()
        future._callbacks = self._callbacks
        future.set_running_or_notify_cancel()

        def enqueue() -> None:
            ticket.nbytes = flattened.nbytes
            ticket.start()
            try:
                self._wait_until(ticket, _has_room)
                copy = private_copy(flattened, allocate)
                save = Save(ticket.names[0], copy, overwrite, if_version, ticket.base, ticket)
                work = partial(write, self._repository, save)
                self._wait_until(ticket, lambda ahead: all(each.is_queued for each in ahead))
            except BaseException:
                # Close it now, because the caller may be in a signal handler that waits for it.
                ticket.close()
                raise
            if not ticket.claim():
                raise OperationCancelled
            try:
                is_served = self._saves.submit(partial(self._run, ticket, future, work))
            except ConflictError:
                ticket.close()
                raise
            ticket.is_queued = True
            if not is_served:
                self._saves.serve()
            elif not threading.main_thread().is_alive():
                ticket.join()  # the interpreter may no longer wait for new threads

        shielded(enqueue, from_ctrl_c=True)
        return future

    def _wait_until(self, ticket: Ticket, ready: Callable[[list[_BackgroundTicket]], bool]) -> None:
        backoff = Backoff()
        while not ready(list(filter(ticket.is_behind, list(self._tickets)))):
            backoff.sleep()

    def _run(
        self, ticket: _BackgroundTicket, future: BackgroundSave, work: Callable[[], Info]
    ) -> None:
        # Let the caller return first, or the save would compete with it for the cores and the GIL.
        ticket.in_call.acquire(timeout=_HEAD_START_SECONDS)
        try:
            settle = partial(future.set_result, work())
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the copy of the arrays
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            for seen in [each for each in self._failures if each[2]._failure_seen]:
                with suppress(ValueError):
                    self._failures.remove(seen)
            self._failures.append((ticket.names[0], error, future))
            settle = partial(future.set_exception, error)
        del work
        # A signal handler may have interrupted the main thread while that holds the future's lock.
        if future._condition.acquire(timeout=1):
            try:
                settle()
            finally:
                future._condition.release()
        else:
            Job[None]().start(settle)

    def wait(self) -> None:
        """Wait for all saves so far, for their callbacks, and for the saves that those make."""
        call_tracked(self._wait)

    def _wait(self) -> None:
        called = -1
        while called != (called := self._callbacks.finished):
            with self._repository.ticket() as now:
                self._wait_until(now, lambda ahead: not ahead)
            for line in (self._saves, self._callbacks):
                backoff, submitted = Backoff(), line.submitted
                while line.finished < submitted and line.server != threading.get_ident():
                    backoff.sleep()

    def raise_unseen_failure(self, pending: BaseException | None = None) -> None:
        """Raise the first failure that no caller has retrieved.

        If another error is `pending`, add the failures to it as notes instead.
        """
        if not (unseen := _take_unseen(self._failures)):
            return
        error = unseen[0][1] if pending is None else pending
        if pending is None:
            error.add_note(f"in the background save of {unseen.pop(0)[0]!r}")
        for name, failure in unseen:
            error.add_note(f"the background save of {name!r} failed too: {failure}")
        if pending is None:
            raise error
        _log_failures(unseen)  # the notes are lost if that error is caught


def _has_room(ahead: list[_BackgroundTicket]) -> bool:
    # Bound the memory for copies when saves arrive faster than the disk can take them.
    return len(ahead) < _BACKLOG_SAVES or sum(each.nbytes for each in ahead) < _BACKLOG_BYTES


def _take_unseen(failures: list[Any]) -> list[tuple[str, BaseException]]:
    taken = []
    with suppress(IndexError):
        while True:
            taken.append(failures.pop(0))
    return [(name, error) for name, error, future in taken if not future._failure_seen]


def _log_failures(failures: list[tuple[str, BaseException]]) -> None:
    for name, error in failures:
        _log.error(
            "the background save of %r failed, and nobody checked its result", name, exc_info=error
        )


def _log_unseen(pid: int, failures: list[Any]) -> None:
    if os.getpid() == pid:
        _log_failures(_take_unseen(failures))
