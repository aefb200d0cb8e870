"""The entries of one namespace, by digest. All of it blocks, and none of it calls user code."""

import logging
import operator
import warnings
from contextlib import suppress
from typing import Any

from casstore._core import Flattened, Repository, Request, check_name
from casstore.cache._entry_store import EntryStore
from casstore.errors import CorruptError, FormatError, LimitError

MISS: Any = object()

_log = logging.getLogger("casstore.cache")


def check_max_bytes(max_bytes: Any) -> int | None:
    if max_bytes is None:
        return None
    if isinstance(max_bytes, bool) or not hasattr(max_bytes, "__index__"):
        raise TypeError(f"max_bytes is an int or None, not {max_bytes!r}")
    if max_bytes < 0:
        raise ValueError(f"max_bytes cannot be negative, as {max_bytes} is: None means no limit")
    return operator.index(max_bytes)


class Entries:
    """Reads and writes entries. Damage is a miss, and a failed write is a warning."""

    def __init__(self, store: object, namespace: str, max_bytes: int | None) -> None:
        self.repository = Repository.of(store)
        self.namespace = check_name(namespace)
        self.max_bytes = check_max_bytes(max_bytes)
        self.stored = EntryStore(self.repository, namespace, self.max_bytes)
        self.hits = self.misses = 0
        self.claims_lock = f"{self.stored.group}-claims"

    def count(self, value: Any) -> Any:
        if value is MISS:
            self.misses += 1
        else:
            self.hits += 1
        return value

    def read(self, digest: str, request: Request | None = None, *, is_use: bool = True) -> Any:
        """Read an entry's value, or give `MISS`."""
        try:
            return self.stored.read(digest, request, is_use, MISS)
        except (OSError, CorruptError, FormatError, LimitError) as error:
            _log.warning("an entry of the cache %r cannot be read: %s", self.namespace, error)
            return MISS

    def write(self, digest: str, flattened: Flattened) -> bool:
        """Store an entry, and say whether that worked. If not, the key's older value goes too."""
        try:
            self.stored.write(digest, flattened)
        except (OSError, LimitError) as error:
            with suppress(OSError):
                self.stored.remove(digest)
            if self.max_bytes != 0:
                message = f"casstore's cache {self.namespace!r} did not store an entry: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            return False
        return True
