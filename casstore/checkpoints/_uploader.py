"""Runs a mirror's uploads in the background, and tries again after a failure."""

import itertools
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from casstore._core import Backoff, Job

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
_POLL_SECONDS = 0.02


class Uploader:
    """Calls `work` until a call that began after the last `start` has succeeded.

    Callers take no lock here, so a signal handler may save and close whatever it has interrupted.
    `warn` gets the first of each row of failures, unless `finish` is there to raise it.
    """

    def __init__(self, work: Callable[[], None], warn: Callable[[BaseException], None]) -> None:
        self._work, self._warn = work, warn
        self._clock = itertools.count(1)
        self._turn = threading.Lock()
        self._asked_at = self._stopped_at = 0
        self._last: tuple[int, BaseException | None] = 0, None  # when a call began, and its failure
        self._waiting: list[int] = []  # since when each `finish` has been
        self._job = Job[None]()

    def start(self) -> None:
        self._asked_at = next(self._clock)
        try:  # no daemon: a program that ends without `close` still gets its last upload
            threading.Thread(target=self._serve, name="casstore-mirror", daemon=False).start()
        except RuntimeError:  # the interpreter is exiting
            self._serve()

    def finish(self) -> None:
        """Wait for the work. If a fresh try fails, or the wait is broken off, try no more."""
        if self._last[0] > self._asked_at and self._last[1] is None:
            return
        self._waiting.append(since := next(self._clock))
        try:
            backoff = Backoff(longest=_POLL_SECONDS)
            while (last := self._last)[0] < since:
                if self._asked_at < max(since, self._stopped_at):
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
        began_at, failure = self._last
        is_behind = failure is not None or self._asked_at > began_at
        return is_behind and self._asked_at > self._stopped_at

    def _serve(self) -> None:
        backoff = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        while self._is_due() and self._turn.acquire(blocking=False):
            try:
                self._try(backoff)
            finally:
                self._turn.release()

    def _try(self, backoff: Backoff) -> None:
        began_at, is_last = next(self._clock), not threading.main_thread().is_alive()
        job = self._job = Job[None]()
        if not self._is_due():
            return
        try:
            try:
                run = job.start(self._work).result  # as a job, it can be cancelled
            except RuntimeError:
                run = self._work
            run()
        except BaseException as error:
            if self._stopped_at > began_at:
                return
            was_well, self._last = self._last[1] is None, (began_at, error)
            if is_last:
                self._stopped_at = began_at
            if is_last or (was_well and not self._waiting):
                with suppress(Warning):  # where warnings are errors, `finish` still raises
                    self._warn(error)
            self._pause(backoff.next_pause(), began_at)
        else:
            self._last = began_at, None

    def _pause(self, seconds: float, failed_at: int) -> None:
        """Sleep, but not while someone waits for a fresh try."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self._is_due():
            if max(self._waiting, default=0) > failed_at or not threading.main_thread().is_alive():
                return
            time.sleep(_POLL_SECONDS)
