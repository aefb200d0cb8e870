"""Tests whether a service honours conditional requests. Some ignore them, which loses updates."""

import errno
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from casstore._backends.bucket.client import Client, Entry
from casstore._backends.bucket.failures import RefusedError, Retries
from casstore._runtime.cancellation import Backoff
from casstore._runtime.process import PerProcess


def _nonexistent_version(path: str) -> Entry:
    return Entry(path, 0, 0.0, f'"{"0" * 32}"', "1")


class Conditions:
    def __init__(self, client: Client, location: str) -> None:
        self._client = client
        self.location = location
        self._results: dict[str, bool] = {}
        self._testing = PerProcess(threading.Lock)

    def hold_on_puts(self) -> bool:
        return self._tested("PUT", self._test_puts)

    def hold_on_deletes(self) -> bool:
        return self._tested("DELETE", self._test_deletes)

    def unsupported(self, method: str, features: str) -> OSError:
        problem = f"The service ignores the conditions of a {method}, which {features} need"
        return OSError(errno.ENOTSUP, problem, self.location)

    def _tested(self, method: str, test: Callable[[str], bool]) -> bool:
        """Run a test once, however many threads ask."""
        backoff = Backoff()
        while method not in self._results:
            if not self._testing().acquire(blocking=False):
                backoff.sleep()
                continue
            try:
                if method not in self._results:
                    self._results[method] = self._on_temporary_object(test)
            finally:
                self._testing().release()
        return self._results[method]

    def _test_puts(self, path: str) -> bool:
        def is_refused(current: Entry | None) -> bool:
            return self._is_refused(partial(self._client.put_if, path, b"", current))

        return is_refused(None) and is_refused(_nonexistent_version(path))

    def _test_deletes(self, path: str) -> bool:
        return self._is_refused(lambda _: self._client.delete_if(_nonexistent_version(path)))

    def _on_temporary_object(self, test: Callable[[str], bool]) -> bool:
        self._client.add(path := f"tmp/{os.urandom(16).hex()}", b"")
        try:
            return test(path)
        finally:
            with suppress(OSError):
                self._client.delete(path, set())

    def _is_refused(self, send: Callable[[Retries], object]) -> bool:
        try:
            self._client.retrying(send)
        except RefusedError:
            return True
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
        return False
