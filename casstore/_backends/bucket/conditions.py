"""Tests whether a service honours conditional requests. Some ignore them, which loses updates."""

import errno
import os
from collections.abc import Callable

from casstore._backends.bucket.client import Client, Entry, RefusedError
from casstore._format import marker


def _nonexistent_version(path: str) -> Entry:
    return Entry(path, 0, 0.0, f'"{"0" * 32}"', "1")


def _is_refused(request: Callable[[], None]) -> bool:
    try:
        request()
    except RefusedError:
        return True
    return False


class Conditions:
    def __init__(self, client: Client, location: str) -> None:
        self._client = client
        self._location = location
        self._on_puts = self._on_deletes = False

    def require_on_puts(self) -> None:
        """Raise if the service ignores the conditions of a PUT.

        The test rewrites the store's marker, which is harmless if the write does go through.
        """
        put, path = self._client.put_if, marker.PATH
        self._on_puts = self._on_puts or (
            _is_refused(lambda: put(path, marker.CONTENT, None))
            and _is_refused(lambda: put(path, marker.CONTENT, _nonexistent_version(path)))
        )
        if not self._on_puts:
            raise self._unsupported("PUT", "overwrite=False, if_version=, datasets and push")

    def require_on_deletes(self) -> None:
        """Raise if the service ignores the conditions of a DELETE."""
        if not self._on_deletes:
            self._client.put(path := f"tmp/{os.urandom(16).hex()}", b"")
            try:
                version = _nonexistent_version(path)
                self._on_deletes = _is_refused(lambda: self._client.delete_if(version))
            finally:
                self._client.delete(path)
        if not self._on_deletes:
            raise self._unsupported("DELETE", "deletes with if_version=")

    def _unsupported(self, method: str, features: str) -> OSError:
        problem = f"The service ignores the conditions of a {method}, which {features} need"
        return OSError(errno.ENOTSUP, problem, self._location)
