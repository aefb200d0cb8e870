"""Temporary files. Each writer locks one folder under `tmp/`, its slot, and keeps them there."""

import itertools
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Self

from casstore._backends.local import LocalFolder, parent_of
from casstore._engine import engine
from casstore._runtime import files
from casstore._runtime.cancellation import uncancellable
from casstore._runtime.files import Descriptor, File
from casstore._runtime.locks import Lock
from casstore._runtime.memory import Data

NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL

_SLOT = re.compile(r"w\d+")
_TEMPORARY = re.compile(r"[0-9a-f]{32}\.(tmp|pin)")
_PIN = ".pin"
_PLACING_TRIES = 100


class StagedFile(Descriptor):
    """A temporary file. Without `flags`, it is not opened, because the engine has written it."""

    def __init__(self, location: str, flags: int | None = None, *, synced: bool = False) -> None:
        if flags is not None:
            super().__init__(location, flags)
        self.location = location
        self._synced = synced

    def write(self, pieces: Sequence[Data]) -> None:
        files.write_all(self.fd, pieces)

    def seal(self, *, sync: bool) -> Self:
        """Close the file. With `sync`, its content is durable, even if it was closed before."""
        if sync and not self._synced:
            if self.fd < 0:
                Descriptor.__init__(self, self.location, os.O_WRONLY)
            with self:
                self.sync()
                self.close()
            self._synced = True
        self.close()  # NFS reports write errors here
        return self

    def note_synced(self) -> None:
        self._synced = True


class Staging:
    """One writer's temporary files. The slot is claimed on first use.

    `close` removes the files that were not published.
    """

    def __init__(self, local: LocalFolder, *, sweep: bool = False) -> None:
        self._local = local
        self._sweep = sweep
        self._pid = os.getpid()
        self._claiming = threading.RLock()
        self._lock: Lock | None = None
        self._pins: StagedFile | None = None
        self._prefix = ""
        self._numbers = itertools.count()
        self._leftovers: set[str] = set()

    def reserve(self, suffix: str = ".tmp") -> str:
        """Return the location for a new temporary file."""
        with self._claiming:
            if not self._prefix:
                self._claim_slot()
        location = f"{self._prefix}{next(self._numbers):08x}{suffix}"
        self._leftovers.add(location)
        return location

    def create(self, pieces: Sequence[Data] = (), suffix: str = ".tmp") -> StagedFile:
        """Open a new temporary file that starts with `pieces`."""
        file = self._open(suffix)
        try:
            self._local.share(file)
            file.write(pieces)
        except BaseException:
            file.release()
            raise
        return file

    def _open(self, suffix: str) -> StagedFile:
        return StagedFile(self.reserve(suffix), NEW_FILE)

    def pin(self, digests: Iterable[str]) -> None:
        """Protect chunks from `gc()` until `close`. The caller must block garbage collection."""
        with self._claiming:
            self._pins = self._pins or self.create(suffix=_PIN)
            # The leading line feed ends any partial line that a failed write has left.
            self._pins.write(["".join(f"\n{digest}" for digest in digests).encode()])
            with Descriptor(self._pins.location, os.O_WRONLY) as again:
                again.close()  # closing any descriptor makes NFS send the writes to the server

    def move(self, file: StagedFile, path: str) -> None:
        self.place(os.rename, file.location, path)
        self.forget(file.location)

    def place(self, place: Callable[[str, str], None], source: str, path: str) -> None:
        """Rename or link a file to `path`. Create its folder, repeatedly if `gc()` removes it."""
        for _ in range(_PLACING_TRIES):
            with suppress(FileNotFoundError):
                return place(source, self._local.locate(path))
            self._local.make_folder(parent_of(path))
        return place(source, self._local.locate(path))

    def follow(self, file: StagedFile, location: str) -> None:
        """Record that another writer has moved a temporary file."""
        self.forget(file.location)
        self._leftovers.add(location)
        file.location = location

    def forget(self, location: str) -> None:
        self._leftovers.discard(location)

    def discard(self, location: str) -> None:
        files.discard(location)
        self.forget(location)

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child must leave its parent's files alone
            return
        try:
            if self._pins is not None:
                self._pins.release()
            if leftovers := list(self._leftovers):
                with uncancellable():
                    [errors] = engine.call([("unlink", location) for location in leftovers])
                for location in itertools.compress(leftovers, errors):
                    files.discard(location)
                self._leftovers.clear()
        finally:
            if self._lock is not None:
                self._lock.release()

    def _claim_slot(self) -> None:
        if self._sweep:
            with suppress(OSError):
                clear_dead_writers(self._local)
        # Pick a random slot from a range that doubles with each try, which keeps the slots few.
        for tries in itertools.count():
            slot = f"w{int.from_bytes(os.urandom(4)) % (1 << tries)}"
            if self._local.size(f"tmp/{slot}") is None:
                self._local.make_folder(f"tmp/{slot}")
            if self._lock is not None:
                self._lock.release()
            self._lock = self._local.lock(f"writer-{slot}")
            if self._lock.try_take():
                self._prefix = self._local.locate(f"tmp/{slot}/{os.urandom(12).hex()}")
                return


def is_temporary(path: str) -> bool:
    return re.fullmatch(f"tmp/{_SLOT.pattern}/{_TEMPORARY.pattern}", path) is not None


def _temporary_files(local: LocalFolder, *, live: bool) -> Iterator[os.DirEntry[str]]:
    """Yield the temporary files of live writers, or of dead writers with their slots locked."""
    for slot in local.entries("tmp"):
        is_own = _SLOT.fullmatch(slot.name) and slot.is_dir(follow_symlinks=live)
        if is_own and local.entries(folder := f"tmp/{slot.name}"):
            with local.lock(f"writer-{slot.name}") as lock:
                if lock.try_take() != live:
                    entries = local.entries(folder)
                    yield from (entry for entry in entries if _TEMPORARY.fullmatch(entry.name))


def pinned_digests(local: LocalFolder) -> set[str]:
    """Return the digests of the chunks that live writers have pinned."""
    digests: set[str] = set()
    for entry in _temporary_files(local, live=True):
        if entry.name.endswith(_PIN):
            with suppress(FileNotFoundError), File(entry.path, entry.path) as file:
                digests.update(file.read(0, file.size).decode("latin-1").split())
    return digests


def clear_dead_writers(
    local: LocalFolder, *, dry_run: bool = False, before: float | None = None
) -> list[int]:
    """Remove the temporary files that no live writer owns, and return the size of each.

    With `before`, remove only files that were last modified before that time.
    """
    sizes = []
    for entry in _temporary_files(local, live=False):
        with suppress(FileNotFoundError):  # another host's writer has moved it
            status = entry.stat()
            if before is None or status.st_mtime < before:
                if not dry_run:
                    os.unlink(entry.path)
                sizes.append(status.st_size)
    return sizes
