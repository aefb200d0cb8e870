"""Lets the processes of one store see which claims their computations are waiting for.

A process with such a computation locks the first free file `locks/waits-<number>`, and writes its
waits there as JSON. A file that nobody has locked means nothing.
"""

import itertools
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress

from casstore._core import Lock, Repository

Waits = dict[str, list[str]]
"""Maps each claimed entry to those that its computation is waiting for."""

_INTERVAL_SECONDS = 0.2


class WaitBoard:
    """One process's view of the files. If they cannot be used, it sees no other process."""

    def __init__(self) -> None:
        self._own: Lock | None = None
        self._number = -1
        self._others: Waits = {}
        self._read_at = 0.0

    def exchange(self, repository: Repository, own: Callable[[], Waits], start: float) -> Waits:
        """Post this process's waits. Return those of the others, as they were after `start`."""
        if (now := time.monotonic()) > max(self._read_at, start) + _INTERVAL_SECONDS:
            self._read_at, self._others = now, {}
            with suppress(OSError):
                self._own = self._own or self._take_file(repository)
                self.post(own())
                self._others = self._read_others(repository)
        return self._others if self._read_at > start else {}

    def post(self, waits: Waits) -> None:
        if self._own is not None:
            with suppress(OSError):
                os.ftruncate(self._own.fd, 0)
                os.pwrite(self._own.fd, json.dumps(waits).encode(), 0)
            if not waits:
                self._own.release()
                self._own = None

    def _take_file(self, repository: Repository) -> Lock:
        self._number = 0
        while not (file := repository.lock(f"waits-{self._number}")).try_take():
            file.release()
            self._number += 1
        return file

    def _read_others(self, repository: Repository) -> Waits:
        others: Waits = {}
        for number in itertools.count():
            if not os.path.exists(f"{repository.local_root}/locks/waits-{number}"):
                break
            if number != self._number:
                with repository.lock(f"waits-{number}") as file, suppress(ValueError):
                    if not file.try_take(shared=True):  # its owner may be halfway through a write
                        others |= json.loads(os.pread(file.fd, os.fstat(file.fd).st_size, 0))
        return others
