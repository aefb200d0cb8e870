"""The back-end interface: all that a repository needs from the place that holds its files.

Files are identified by their paths below the root. `tests/storage` tests every back end against
this contract.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias, TypeVar

from casstore._backends.local import LocalFolder
from casstore._backends.staging import StagedFile, Staging
from casstore._engine.jobs import Folder
from casstore._runtime.files import Readable
from casstore._runtime.memory import Data, Memory, as_memory
from casstore._runtime.threads import parallel_map
from casstore.errors import CorruptError

T = TypeVar("T")
R = TypeVar("R")

KEY_BYTES = 20
"""The length of a key in an `LruFolder`. A file's name is its key in hex, and a suffix."""

Payload: TypeAlias = Sequence[Data] | StagedFile
"""The content of a new file. The pieces must not change until the file is published."""

Check: TypeAlias = Callable[[], None]
"""A precondition. It examines a name's current state, and raises if the name must not change."""

Filter: TypeAlias = Callable[[str], bool]
Damage: TypeAlias = list[CorruptError]
Listing: TypeAlias = Iterator[tuple[str, dict[str, int | None]]]
"""Folders, each with the paths of its files, and their sizes if the listing includes those."""


ABSENT = "absent"
"""The token of an attempt that requires its path to be free.

No collector can stop such an attempt.
"""
ANY = "any"
"""The token of an attempt that has no condition, because the service supports none."""


class Fence(NamedTuple):
    """What an attempt to replace a manifest depends on, so that a collector can stop it.

    The token is the temporary file that it renames, or the ETag that its PUT requires.
    """

    path: str
    token: str


Guard: TypeAlias = Callable[[Fence], None]
"""Runs just before each attempt to replace a manifest, and raises to prevent it."""


class DanglingLinkError(CorruptError, OSError):
    """A symbolic link whose target is missing. It must never be mistaken for a deleted file."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return f"{self.path} is a link to something that is missing"


class SyncError(OSError):
    """A sync failed. It must not be retried, since a second sync can succeed and hide the loss."""


class InMemory(Readable):
    """A file whose content is in memory."""

    def __init__(self, data: Data, label: str) -> None:
        self.data = data
        self.label, self.size = label, len(data)

    def read(self, offset: int, size: int) -> bytes:
        return bytes(self.data[offset : offset + size])

    def read_into(self, out: Memory, offset: int) -> None:
        out[:] = as_memory(self.data)[offset : offset + out.size]


class Writer(ABC):
    """The writes of one operation, from any number of threads. They are durable after `flush()`.

    The default methods suit a back end where every visible file is durable.
    """

    syncs = False
    waits_for_each_file = True
    """Whether `add` spends most of its time waiting, so that threads help even with small files."""

    def __init__(self, staging: Staging) -> None:
        self.staging = staging
        self.unanswered: set[str] = set()
        """The paths for which a request of this writer got no answer, and may still take effect."""

    @property
    def threads_for_small_files(self) -> int:
        """The concurrency for `parallel_map`. Without waits, threads only contend for the GIL."""
        return 0 if self.waits_for_each_file else 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Discard the files that were not published."""
        self.staging.close()

    @abstractmethod
    def add(self, payload: Payload, path: str) -> None:
        """Publish a file whose path contains its digest."""

    @abstractmethod
    def overwrite_durably(self, payload: Payload, path: str) -> None:
        """Publish a file now, durably even with `durable=False`: other writers may rely on it."""

    @abstractmethod
    def replace(
        self, payload: Payload, path: str, check: Check | None, guard: Guard | None = None
    ) -> None:
        """Replace a manifest atomically, if `check` passes. The caller holds the name's lock."""

    @abstractmethod
    def fence_off(self, fence: Fence) -> bool:
        """Stop another writer's attempt if possible. Return whether its pin may be removed."""

    @abstractmethod
    def delete(self, path: str, check: Check | None = None) -> None:
        """Remove a file durably, if `check` passes. May raise `FileNotFoundError`."""

    @abstractmethod
    def discard(self, path: str) -> None:
        """Remove garbage, or an empty folder if `path` ends in `/`. This need not be durable."""

    def retire(self, path: str) -> None:
        """Like `discard`, for an object that no sweep names, and that a writer may store again."""
        self.discard(path)

    def may_vanish(self, path: str) -> bool:
        """Return whether a late `retire` may remove an object. List its folder before asking."""
        return False

    def clear_tombstones(self, is_old: Callable[[float], bool], *, offline: bool) -> None:
        """Remove the tombstones that listings have shown, where that is safe.

        `is_old` tells whether every request that was sent before a time has ended.
        """

    def prepare(self, pieces: Sequence[Data]) -> Payload:
        """Do the part of `replace` that needs no lock. The caller must flush before `replace`."""
        return pieces

    def together(self) -> AbstractContextManager[object]:
        """Make the changes in a block share one sync at its end. If that fails, they all fail."""
        return nullcontext()

    def expect(self, small_files: int) -> None:
        """Announce how many small files will be written before the next flush."""

    def knows(self, file: Readable) -> bool:
        """Return whether a chunk's file is known to be valid, and as durable as needed."""
        return False

    def adopt(self, file: Readable, *, checked: bool = False) -> None:
        """Include an existing file in the next flush, since its writer may not have synced it."""

    def flush(self) -> None:
        """Make all added and adopted files durable."""

    def sync(self, folders: Iterable[str]) -> None:
        """Make the entries of these folders durable, whoever changed them."""


@dataclass(eq=False)
class LruFolder(ABC):
    """A folder of files by key. It evicts the least recently used to stay within `max_bytes`."""

    local: LocalFolder
    folder: str
    suffix: str
    lock_name: str
    max_bytes: int | None
    durable: bool

    def path_of(self, key: str) -> str:
        return f"{self.folder}/{key}{self.suffix}"

    @abstractmethod
    def put(self, key: str, pieces: Sequence[Data]) -> None: ...

    @abstractmethod
    def touch(self, key: str) -> None: ...

    @abstractmethod
    def remove(self, key: str) -> bool: ...

    @abstractmethod
    def clear(self) -> None: ...


class Backend(ABC):
    """A place that holds a store's files. Its attributes say what it needs from its callers."""

    root: str
    """The store's location."""
    local: LocalFolder
    """The folder on this machine that holds locks and temporary files."""
    directory: str | None = None
    """The root as a path, if the files can be opened through this machine's file system."""
    concurrency = 1
    """The number of threads for small requests. On a disk, more would only contend for the GIL."""
    cache_bytes: int | None = None
    """The capacity of the local cache behind `open_cached`, or None if reads use no cache."""
    requests_may_arrive_late = False
    """Whether a write can still take effect after its caller has given up or died."""
    lists_in_order = False
    """Whether `walk` visits the files of a folder in the order of their names."""

    def parallel_map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Apply a function that mostly waits for this back end, such as one that moves a chunk."""
        return parallel_map(function, items, self.concurrency if self.concurrency > 1 else 0)

    @abstractmethod
    def needs_leases(self) -> bool:
        """Return whether writers and collectors must use leases, because some share no lock."""

    def gc_hazard(self) -> str | None:
        """Return why neither locks nor leases can show a collector the writers on other hosts."""
        return None

    @abstractmethod
    def writer(self, *, durable: bool) -> Writer: ...

    @abstractmethod
    def lru_folder(self, folder: str, lock: str, max_bytes: int | None, durable: bool) -> LruFolder:
        """Return a folder of manifests with LRU eviction."""

    @abstractmethod
    def open(self, path: str, first_bytes: int | None = None) -> Readable | None:
        """Open a file, or return None if it is missing. It stays whole if it is replaced meanwhile.

        Pass `first_bytes` only for a file whose path contains its digest. That many are fetched at
        once.
        """

    @abstractmethod
    def size(self, path: str) -> int | None: ...

    @abstractmethod
    def times(self, folder: str) -> dict[str, float]:
        """Return when each file in a folder was written, by the storage's own clock."""

    @abstractmethod
    def existing(self, paths: Sequence[str]) -> list[str]:
        """Return those of the paths that exist. They must be few, and in one small folder."""

    @abstractmethod
    def walk(self, top: str, enter: Filter | None, damage: Damage | None = None) -> Listing:
        """List `top`, and the folders below it that `enter` accepts. No error is ignored.

        A dangling link counts as a file. One in the place of a folder raises, or is added to
        `damage` if that is given. The listing is empty only if `top` is missing.
        """

    def open_first(self, paths: Sequence[str], first_bytes: int) -> Readable | None:
        for path in paths:
            if (file := self.open(path, first_bytes)) is not None:
                return file
        return None

    def open_cached(
        self, paths: Sequence[str], first_bytes: int, check: Callable[[Readable], None] | None
    ) -> Readable | None:
        """Like `open_first`, but a cache may serve a copy, or keep one that passes `check`."""
        return self.open_first(paths, first_bytes)

    def drop_cached_except(self, digests: Collection[str]) -> None:
        """Remove this machine's copies of the store's chunks, apart from these."""

    def read_if_cached(self, path: str, max_bytes: int, touch: bool = False) -> bytes | None:
        """Return a small file's content if that needs no waiting, or else None.

        With `touch`, a file that is returned also counts as used in its `LruFolder`.
        """
        return None

    def folder(self, tree: str) -> Folder | None:
        """Return a tree of objects in the form that the engine opens by itself, or None."""
        return None
