"""Keeps the fingerprint of some code current, for `memoize`, preprocessing and tuning alike.

Each lookup takes a `Reading`, which checks all that the code reads. A result may be stored under
a reading's digest only if all of that is still the same after the computation.
"""

import functools
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cachetools

from casstore._core import MemorySource, PerProcess, Source, engine, running_checksum
from casstore.cache._fingerprint.files import FileState, HeldFiles
from casstore.cache._fingerprint.fingerprint import Fingerprint, Options, digest_with_arrays
from casstore.cache._fingerprint.keys import digest_of_key
from casstore.cache._fingerprint.libraries import precision_settings, qualified_name
from casstore.cache._fingerprint.watching import ABSENT, Change

_log = logging.getLogger("casstore.cache")
_lock = PerProcess(threading.RLock)  # `cachetools.Cache` is not thread-safe


class Tracked:
    """A fingerprint, with the checks that tell whether it still describes its value."""

    def __init__(self, fingerprint: Fingerprint, files: HeldFiles) -> None:
        self.fingerprint, self.files = fingerprint, files
        self.problem = fingerprint.problem or self.files.problem
        self.computations: list[None] = []
        self._digest: tuple[bytes, str] | None = None

    def is_current(self) -> bool:
        """Return whether all is unchanged, apart from the content of arrays and files."""
        # A computation on another thread may have counted its call already.
        return all(
            self.computations and self.is_unread(change) for change in self.fingerprint.changes()
        )

    def digest(self, arrays: list[Source], checksums: bytes) -> str:
        """Return the fingerprint's digest. BLAKE3 reads the arrays only if they have changed."""
        if (known := self._digest) is not None and known[0] == checksums:
            return known[1]
        digest = digest_with_arrays(self.fingerprint.data, arrays)
        if _checksums_of(arrays) == checksums:  # else another thread was writing to them
            self._digest = checksums, digest
        return digest

    def is_unread(self, change: Change) -> bool:
        """Return whether a change is to an attribute that the code updates, and never reads."""
        if change.name is None:
            return id(change.holder) in self._unread_values
        return change.name in self.fingerprint.unread

    @functools.cached_property
    def _unread_values(self) -> set[int]:
        return self.fingerprint.ids_of_unread()


class Reading:
    """The state of a tracked value at one moment.

    Make it on the caller's thread, to capture its CUDA stream. `digest` may run on any thread.
    """

    def __init__(self, tracked: Tracked, settings: dict[str, str]) -> None:
        self._tracked, self._settings = tracked, settings
        self.fingerprint, self.problem = tracked.fingerprint, tracked.problem
        self.folders = tracked.files.folders
        self._arrays = self.fingerprint.arrays
        self.may_block = bool(self._arrays or tracked.files.paths)
        self._contents: tuple[bytes, list[FileState]] | None = None

    def _read_contents(self, arrays: list[Source]) -> tuple[bytes, list[FileState]]:
        return _checksums_of(arrays), self._tracked.files.states()

    def digest(self) -> str:
        if self._contents is None:
            self._contents = self._read_contents(self._arrays)
        checksums, files = self._contents
        digest = self._tracked.digest(self._arrays, checksums)
        if self._settings:
            digest = digest_of_key((digest, self._settings))
        return digest_of_key((digest, files)) if files else digest

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Surround a computation, which may update the attributes that it never reads."""
        self._tracked.computations.append(None)
        try:
            yield
        finally:
            self._tracked.computations.pop()

    def find_change(self, *, accept: bool = False) -> str | None:
        """Say what has changed since `digest`, if the result must therefore not be stored."""
        return self.changed_state(accept=accept) or self.changed_content()

    def changed_state(self, code: "Reading | None" = None, *, accept: bool = False) -> str | None:
        """Name a changed variable or object. `code` is what ran, if this reads its arguments.

        With `accept`, every such change counts as the code's own, and leaves the key as it is.
        """
        ran, found = (code or self).fingerprint, None
        self.fingerprint.unread = ran.unread
        for change in self.fingerprint.changes(by_value=True):
            if accept or self._tracked.is_unread(change):
                change.accept()
            elif not (found or _is_set_up(change, ran)):
                found = change.name or f"a {qualified_name(type(change.holder))}"
        return found

    def changed_content(self) -> str | None:
        """Name a changed array or file. This may run on any thread."""
        if self._contents is None:
            return None
        checksums, files = self._read_contents(self.fingerprint.arrays)
        if checksums != self._contents[0]:
            return "an array"
        return changed_file(self._contents[1], files)


def _is_set_up(change: Change, code: Fingerprint) -> bool:
    """Return whether the code has prepared its own state, as when it loads a model on first use.

    The result is then that of the earlier state. Later calls get a key for the new state.
    """
    if change.name == "training":
        return change.old is True and "eval" in code.read
    if change.name is None or not (change.old is None or change.old is ABSENT):
        return False
    member = getattr(type(change.holder), change.name, None)
    return change.name in code.assigned or isinstance(member, functools.cached_property)


def changed_file(before: list[FileState], after: list[FileState]) -> str | None:
    return min(set(before) ^ set(after), default=(None,))[0]


def _checksums_of(arrays: list[Source]) -> bytes:
    """Checksum the arrays' memory. Counters such as torch's `_version` miss some writes."""
    if not arrays:
        return b""
    in_memory = [array.memory.data for array in arrays if isinstance(array, MemorySource)]
    total = running_checksum(b"".join(engine.checksums(in_memory)))
    for array in arrays:
        is_immutable = array.kind == "jax" and array.on_device  # on the host, it may share memory
        if not (is_immutable or isinstance(array, MemorySource)):
            for piece in array.pieces():
                total.update(piece.data)
    return total.digest()


class Tracker:
    """Fingerprints the pair `(value, also)` that `parts` returns, again whenever it has changed."""

    def __init__(
        self, parts: Callable[[], tuple[Any, Any]], options: Options, store_folder: str
    ) -> None:
        self._parts, self._options, self._store_folder = parts, options, store_folder
        self._tracked = cachetools.LRUCache[tuple[type, ...], Tracked](maxsize=16)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out the fingerprints, because another process has other global variables."""
        return type(self), (self._parts, self._options, self._store_folder)

    def read(self, classes: Sequence[type] = ()) -> Reading:
        """Check the code, together with the classes of its arguments."""
        with _lock():
            tracked = self._tracked.get(key := tuple(classes))
        if tracked is None or not tracked.is_current():
            fingerprint = Fingerprint.watching(self._parts, key, self._options)
            tracked = Tracked(
                fingerprint, HeldFiles(fingerprint.paths, fingerprint.direct, self._store_folder)
            )
            with _lock():
                self._tracked[key] = tracked
        return Reading(tracked, precision_settings())


def read_once(value: Any, options: Options) -> Reading:
    """Describe a value for one lookup. The files that it names do not count."""
    fingerprint = Fingerprint.watching(lambda: (value, None), (), options)
    return Reading(Tracked(fingerprint, HeldFiles((), {}, "")), {})


class Refusals:
    """Reports the results that a change kept from being stored."""

    _in_a_row = 0

    def report(self, change: str | None, what: str, advice: str) -> None:
        """Log the first, because code may change its state once. Warn if the next follows."""
        self._in_a_row = 0 if change is None else self._in_a_row + 1
        if change is not None:
            message = f"a result was not cached: {what} reads {change}, which changed while it ran"
            if self._in_a_row == 1:
                _log.warning(message)
            else:
                warnings.warn(f"{message}. If that is harmless, {advice}", RuntimeWarning, 4)
