"""What the engine needs of the place where a store's files live: a directory, or a bucket.

Files go by their paths below the root. `tests/storage` holds both to this contract.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, Self, TypeAlias

from casstore._runtime.memory import Data, Memory

if TYPE_CHECKING:
    from casstore._storage.directory import Directory
    from casstore._storage.staging import StagedFile

Condition: TypeAlias = Callable[[], None]
"""Looks at a name as it is now, and raises if it must not change."""


class Readable(Protocol):
    """One version of a file, for any number of threads. `label` is what errors call it."""

    label: str
    size: int
    vouched_for: bool
    """The storage proves that these are the bytes that casstore gave it."""

    def read(self, offset: int, size: int) -> bytes: ...

    def read_into(self, out: Memory, offset: int) -> None: ...

    def release(self) -> None: ...

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...


class Staged(Protocol):
    """Bytes that a writer has been given, and has not published."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...


class Writer(ABC):
    """The writes of one operation, from any number of threads. They are durable after `flush()`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None:
        """Discard what was not published."""

    @property
    @abstractmethod
    def waits_for_each_file(self) -> bool:
        """Whether `add` mostly waits, so that threads help even with small files."""

    @abstractmethod
    def create(self) -> "StagedFile":
        """An empty file on this machine's disk, to be written bit by bit."""

    @abstractmethod
    def seal(self, file: "StagedFile") -> None:
        """Close a created file that will be published later."""

    @abstractmethod
    def stage(self, pieces: Sequence[Data]) -> Staged:
        """The pieces must stay as they are until they are published."""

    @abstractmethod
    def add(self, file: Staged, path: str) -> None:
        """Publish a file whose path names its content."""

    @abstractmethod
    def adopt(self, file: Readable) -> None:
        """Take on a file that is in place already. Its writer may not have synced it."""

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def overwrite_durably(self, file: Staged, path: str) -> None:
        """Publish at once and durably, in any store: durable writers may rely on this file."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file whose path names its content. May raise `FileNotFoundError`."""

    @abstractmethod
    def commit(
        self, name: str, path: str, pieces: Sequence[Data], condition: Condition | None
    ) -> None:
        """Replace a name's manifest at once. Nobody changes it between `condition` and then."""

    @abstractmethod
    def delete(self, name: str, path: str, condition: Condition, *, any_version: bool) -> None:
        """As `commit`. With `any_version`, all that `condition` asks is that the name exists."""


class Storage(ABC):
    root: str
    """The store's location."""
    is_remote = False
    min_width = 1
    """Threads that it takes to hide the wait for each request."""

    @property
    @abstractmethod
    def local(self) -> "Directory":
        """Where this machine's locks and temporary files are."""

    @property
    @abstractmethod
    def lock_hazard(self) -> str | None:
        """Why a lock taken here may go unseen on another host."""

    @abstractmethod
    def writer(self, *, durable: bool, small_files: int = 0) -> Writer:
        """`small_files` is how many small files are coming."""

    @abstractmethod
    def open(self, path: str) -> Readable | None:
        """A file that is read from its start. It stays whole if it is replaced meanwhile."""

    def open_content(self, path: str, first_bytes: int) -> Readable | None:
        """A file whose path names its content, of which `first_bytes` will be wanted at once."""
        return self.open(path)

    def read_if_cached(self, path: str, max_bytes: int) -> bytes | None:
        """A small file's content, if it can be had without any waiting."""
        return None

    def is_cached(self, path: str) -> bool | None:
        """Whether reading a file would wait for nothing. None if there is no telling."""
        return None

    @abstractmethod
    def size(self, path: str) -> int | None: ...

    def existing(self, paths: Sequence[str]) -> list[str]:
        """Those that exist, of a few paths in one small folder."""
        return [path for path in paths if self.size(path) is not None]

    @abstractmethod
    def children(self, folder: str) -> tuple[list[str], list[str]]:
        """The paths of a folder's own folders, and of its files."""

    @abstractmethod
    def walk(self, top: str, enter: Callable[[str], bool]) -> Iterator[tuple[str, list[str]]]:
        """Folders from `top` down, with the paths of their files. No error is passed over."""

    def sizes(self, top: str, enter: Callable[[str], bool]) -> Iterator[tuple[str, int]]:
        """The files that `walk` gives, with their sizes."""
        for _, paths in self.walk(top, enter):
            yield from ((path, size) for path in paths if (size := self.size(path)) is not None)

    @abstractmethod
    def has_lost(self, folder: str) -> bool:
        """Whether a folder that every store has is gone."""

    @abstractmethod
    def sync(self, folders: Iterable[str]) -> None:
        """Make the entries of these folders durable, and the path to each, whoever made it."""

    @abstractmethod
    def discard(self, path: str) -> None:
        """Remove garbage, if it is there. A power cut may bring it back."""

    @abstractmethod
    def discard_folder(self, folder: str) -> None:
        """Remove a folder that will never be used again, if it is empty."""
