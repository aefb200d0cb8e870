"""The back-end interface: all that a repository asks of the place where its files live.

Files go by their paths below the root. `tests/storage` holds every back end to this contract.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias, TypeVar

from casstore._backends.local import LocalFolder
from casstore._backends.staging import StagedFile, Staging
from casstore._engine.jobs import Folder
from casstore._runtime.files import Readable
from casstore._runtime.memory import Data, Memory, as_memory
from casstore._runtime.threads import io_concurrency, parallel_map
from casstore.errors import CorruptError

T = TypeVar("T")
R = TypeVar("R")

KEY_BYTES = 20
"""A file of an `LruFolder` is named by its key in hex, and a suffix."""

Payload: TypeAlias = Sequence[Data] | StagedFile
"""The content of a new file. Pieces must stay as they are until they are published."""

Check: TypeAlias = Callable[[], None]
"""Looks at a name as it is now, and raises if it must not change."""

Filter: TypeAlias = Callable[[str], bool]
Damage: TypeAlias = list[CorruptError]
Listing: TypeAlias = Iterator[tuple[str, dict[str, int | None]]]
"""Folders with the paths of their files, and each file's size if that came with it."""


ABSENT = "absent"
"""The token of a try that needs its path to be free, which nobody can fence off."""


class Fence(NamedTuple):
    """What one try at replacing a manifest cannot land without."""

    path: str
    token: str


Guard: TypeAlias = Callable[[Fence], None]
"""Runs just before each try at replacing a manifest, and raises if it must not be made."""


class DanglingLinkError(CorruptError, OSError):
    """A symbolic link whose target is away. It must never pass for a file that was deleted."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return f"{self.path} is a link to something that is missing"


class InMemory(Readable):
    """Bytes that stand in for a file."""

    def __init__(self, data: Data, label: str) -> None:
        self.data = data
        self.label, self.size = label, len(data)

    def read(self, offset: int, size: int) -> bytes:
        return bytes(self.data[offset : offset + size])

    def read_into(self, out: Memory, offset: int) -> None:
        out[:] = as_memory(self.data)[offset : offset + out.size]


class Writer(ABC):
    """The writes of one operation, from any number of threads. They are durable after `flush()`.

    The defaults suit a back end where whatever can be seen is durable.
    """

    syncs = False
    sync_failed = False
    """Whether the last flush failed in a sync, which must not be tried again."""
    waits_for_each_file = True
    """Whether `add` mostly waits, so that threads help even with small files."""

    def __init__(self, staging: Staging) -> None:
        self.staging = staging

    @property
    def threads_for_small_files(self) -> int:
        """For `parallel_map`. With no sync for each, threads would only contend for Python."""
        return 0 if self.waits_for_each_file else 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Discard what was not published."""
        self.staging.close()

    @abstractmethod
    def add(self, payload: Payload, path: str) -> None:
        """Publish a file whose path names its content."""

    @abstractmethod
    def overwrite_durably(self, payload: Payload, path: str) -> None:
        """Publish at once and durably, in any store: durable writers may rely on this file."""

    @abstractmethod
    def replace(
        self, payload: Payload, path: str, check: Check | None, guard: Guard | None = None
    ) -> None:
        """Replace a manifest at once, if `check` passes. The caller holds the name's lock."""

    @abstractmethod
    def fence_off(self, fence: Fence) -> bool:
        """Stop another writer's try if that can be done, and say if it can replace nothing now."""

    @abstractmethod
    def delete(self, path: str, check: Check | None = None) -> None:
        """Remove a file durably, if `check` passes. May raise `FileNotFoundError`."""

    @abstractmethod
    def discard(self, path: str) -> None:
        """Remove garbage, or an empty folder if `path` ends in `/`. A power cut may undo that."""

    def prepare(self, pieces: Sequence[Data]) -> Payload:
        """Do the part of `replace` that needs no lock. A flush must come between the two."""
        return pieces

    def together(self) -> AbstractContextManager[object]:
        """Have the `replace` calls in a block share a sync at its end, and fail together there."""
        return nullcontext()

    def expect(self, small_files: int) -> None:
        """Say how many small files come before the next flush."""

    def knows(self, file: Readable) -> bool:
        """Whether a chunk's file is known to be valid, and as durable as this writer needs."""
        return False

    def adopt(self, file: Readable, *, checked: bool = False) -> None:
        """Have the next flush cover a file that is in place. Its writer may not have synced it."""

    def flush(self) -> None:
        """Make all that was added or adopted durable."""

    def sync(self, folders: Iterable[str]) -> None:
        """Make the entries of these folders durable, whoever changed them."""


@dataclass(eq=False)
class LruFolder(ABC):
    """Files by key, of which the least recently used make room for new ones."""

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
        return parallel_map(function, items, max(self.concurrency, io_concurrency()))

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
        """A folder of manifests that evicts."""

    @abstractmethod
    def open(self, path: str, first_bytes: int | None = None) -> Readable | None:
        """Open a file, which stays whole if it is replaced meanwhile.

        `first_bytes` is for a file whose path names its content: that much is wanted at once.
        """

    @abstractmethod
    def size(self, path: str) -> int | None: ...

    @abstractmethod
    def times(self, folder: str) -> dict[str, float]:
        """When each file in a folder was written, by the clock of whatever stores it."""

    @abstractmethod
    def existing(self, paths: Sequence[str]) -> list[str]:
        """Those that exist, of a few paths in one small folder."""

    @abstractmethod
    def walk(self, top: str, enter: Filter | None, damage: Damage | None = None) -> Listing:
        """List `top`, and the folders below it that `enter` accepts. No error is passed over.

        A dangling link counts as a file. One in a folder's place raises, or is added to `damage`.
        There is no folder at all only if `top` is missing.
        """

    def open_first(self, paths: Sequence[str], first_bytes: int) -> Readable | None:
        for path in paths:
            if (file := self.open(path, first_bytes)) is not None:
                return file
        return None

    def open_cached(
        self, paths: Sequence[str], first_bytes: int, check: Callable[[Readable], None] | None
    ) -> Readable | None:
        """`open_first`, where a cache may serve a copy, or keep one that passes `check`."""
        return self.open_first(paths, first_bytes)

    def read_if_cached(self, path: str, max_bytes: int) -> bytes | None:
        """A small file's content, if it can be had without any waiting."""
        return None

    def folder(self, tree: str) -> Folder | None:
        """Return a tree of objects in the form that the engine opens by itself, if it can."""
        return None
