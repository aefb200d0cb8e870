"""Runs uploads or collections in the background, and retries them after a failure."""

import itertools
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context

from casstore._core import Backoff, Job

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
_POLL_SECONDS = 0.02


class Worker:
    """Calls `work` until a call that began after the latest `start` has succeeded.

    `start` and `finish` wait for no lock, so a signal handler may call them at any moment. `warn`
    receives the first of several consecutive failures, unless a `finish` is waiting to raise it.
    """

    def __init__(self, work: Callable[[], None], warn: Callable[[BaseException], None]) -> None:
        self._work, self._warn = work, warn
        self._clock = itertools.count(1)  # every `_at` is a tick of this logical clock
        self._serving = threading.Lock()
        self._requested_at = self._stopped_at = 0
        self._last_attempt: tuple[int, BaseException | None] = 0, None  # its start and its error
        self._waiting: list[int] = []  # when each running `finish` was called
        self._job = Job[None]()

    def start(self) -> None:
        self._requested_at = next(self._clock)
        try:  # not a daemon, so the last work also finishes if the program never calls `close`
            threading.Thread(target=self._serve, name="casstore-run", daemon=False).start()
        except RuntimeError:  # the interpreter is exiting
            self._serve()

    def finish(self) -> None:
        """Wait for the work. If a new attempt fails or the wait is interrupted, stop retrying."""
        if self._last_attempt[0] > self._requested_at and self._last_attempt[1] is None:
            return
        self._waiting.append(since := next(self._clock))
        try:
            backoff = Backoff(longest=_POLL_SECONDS)
            while (last := self._last_attempt)[0] < since:
                if self._requested_at < max(since, self._stopped_at):
                    self.start()
                backoff.sleep()
            if last[1] is not None:
                raise last[1]
        except BaseException:
            self._stopped_at = next(self._clock)
            self._job.cancel()
            raise
        finally:
            self._waiting.remove(since)

    def _is_due(self) -> bool:
        began_at, failure = self._last_attempt
        is_behind = failure is not None or self._requested_at > began_at
        return is_behind and self._requested_at > self._stopped_at

    def _serve(self) -> None:
        backoff = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        while self._is_due() and self._serving.acquire(blocking=False):
            try:
                self._attempt(backoff)
            finally:
                self._serving.release()

    def _attempt(self, backoff: Backoff) -> None:
        began_at, is_exiting = next(self._clock), not threading.main_thread().is_alive()
        job = self._job = Job[None]()
        if not self._is_due():
            return
        try:
            # A job can be cancelled. It runs here, since `finish` may be using the pool's threads.
            Context().run(job._run, self._work)
            job.result()
        except BaseException as error:
            if self._stopped_at > began_at:
                return
            is_first_failure = self._last_attempt[1] is None
            self._last_attempt = began_at, error
            if is_exiting:
                self._stopped_at = began_at
            if is_exiting or (is_first_failure and not self._waiting):
                with suppress(Warning):  # a warning filter must not end this thread
                    self._warn(error)
            self._pause(backoff.next_pause(), began_at)
        else:
            self._last_attempt = began_at, None

    def _pause(self, seconds: float, failed_at: int) -> None:
        """Sleep before the next attempt. Return early if `finish` waits or the program exits."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self._is_due():
            if max(self._waiting, default=0) > failed_at or not threading.main_thread().is_alive():
                return
            time.sleep(_POLL_SECONDS)
