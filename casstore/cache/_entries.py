"""The entries of one namespace, by digest. All of it blocks, and none of it calls user code."""

import logging
import operator
import warnings
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from casstore._engine import loading
from casstore._engine.flatten import Flattened
from casstore._engine.parts import Parts
from casstore._engine.requests import Request
from casstore._format import names
from casstore._format.digests import digest_of
from casstore.cache._keys import DIGEST_BYTES
from casstore.errors import CorruptError, FormatError, LimitError, NotFoundError

MISS: Any = object()

SUFFIX = ".manifest"
UNREADABLE = (CorruptError, FormatError, LimitError)

_log = logging.getLogger("casstore.cache")


def check_max_bytes(max_bytes: Any) -> int | None:
    if max_bytes is None:
        return None
    if isinstance(max_bytes, bool) or not hasattr(max_bytes, "__index__"):
        raise TypeError(f"max_bytes is an int or None, not {max_bytes!r}")
    if max_bytes < 0:
        raise ValueError(f"max_bytes cannot be negative, as {max_bytes} is: None means no limit")
    return operator.index(max_bytes)


class Entries(ABC):
    def __init__(self, parts: Parts, namespace: str, max_bytes: int | None) -> None:
        self.parts = parts
        self.namespace = names.check_name(namespace)
        self.max_bytes = check_max_bytes(max_bytes)
        self.hits = self.misses = 0
        # Nobody arrives at this segment by chance, so all that is below it is the cache's own.
        self._segment = f"cache-{digest_of(names.encode_text(namespace))[:16]}"
        self.claims_lock = f"{self._segment}-claims"
        self._prefix = f"{namespace}/{self._segment}/"
        self._folder = names.folder_of(f"{namespace}/{self._segment}")
        if names.is_hashed(names.path_of(self._prefix + "00" * DIGEST_BYTES)):
            raise LimitError(f"the namespace {namespace[:40]!r}... is too long to be a path")

    def count(self, value: Any) -> Any:
        if value is MISS:
            self.misses += 1
        else:
            self.hits += 1
        return value

    def read(self, digest: str, request: Request | None = None, *, is_use: bool = True) -> Any:
        """The value, or `MISS`."""
        try:
            [value] = loading.load_many(self.parts, [self._prefix + digest], request or Request())
        except NotFoundError:
            return MISS
        except (OSError, *UNREADABLE) as error:
            _log.warning("an entry of the cache %r cannot be read: %s", self.namespace, error)
            return MISS
        if is_use and not self.parts.read_only:
            self._mark_used(digest)
        return value

    def read_if_cached(self, digest: str) -> Any:
        """A small, sound entry, if it can be had without any waiting. Or else `MISS`."""
        return MISS

    def write(self, digest: str, flattened: Flattened) -> bool:
        """Says whether it was stored. If not, the key's older value must not be served either."""
        try:
            self.parts.require_writable()
            self._require_room(flattened.nbytes)
            self._publish(digest, flattened)
        except (OSError, LimitError) as error:
            with suppress(OSError):
                self.remove(digest)
            if self.max_bytes != 0:
                message = f"casstore's cache {self.namespace!r} did not store an entry: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            return False
        return True

    def _require_room(self, size: int) -> None:
        if self.max_bytes is not None and size > self.max_bytes:
            raise LimitError(f"it needs {size:,} bytes, and max_bytes is {self.max_bytes:,}")

    def _path(self, digest: str) -> str:
        return f"{self._folder}/{digest}{SUFFIX}"

    @abstractmethod
    def _mark_used(self, digest: str) -> None: ...

    @abstractmethod
    def _publish(self, digest: str, flattened: Flattened) -> None:
        """Evict until it fits, and put it in place."""

    @abstractmethod
    def remove(self, digest: str) -> bool: ...

    @abstractmethod
    def clear(self) -> None: ...
