"""Temporary files. A writer keeps them in a folder under `tmp/` whose lock it holds."""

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
    """A temporary file. Without `flags`, it is one that the engine has written and closed."""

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
    """One writer's folder, claimed on first use. Closing it removes what was not moved out."""

    def __init__(self, local: LocalFolder, *, sweep: bool = False) -> None:
        self._local = local
        self._sweep = sweep
        self._pid = os.getpid()
        self._claiming = threading.RLock()
        self._lock: Lock | None = None
        self._pins: StagedFile | None = None
        self._stem = ""
        self._numbers = itertools.count()
        self._leftovers: set[str] = set()

    def reserve(self, suffix: str = ".tmp") -> str:
        """The location for a new temporary file."""
        with self._claiming:
            if not self._stem:
                self._claim()
        location = f"{self._stem}{next(self._numbers):08x}{suffix}"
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
        """Keep chunks from `gc()` until this is closed. The caller holds off collection."""
        with self._claiming:
            self._pins = self._pins or self.create(suffix=_PIN)
            # The first line feed ends what a failed write may have left.
            self._pins.write(["".join(f"\n{digest}" for digest in digests).encode()])
            with Descriptor(self._pins.location, os.O_WRONLY) as again:
                again.close()  # NFS sends a file's writes to its server at any close

    def move(self, file: StagedFile, path: str) -> None:
        self.place(os.rename, file.location, path)
        self.forget(file.location)

    def place(self, place: Callable[[str, str], None], source: str, path: str) -> None:
        """Rename or link a file to `path`, making its folder as often as `gc()` removes that."""
        for _ in range(_PLACING_TRIES):
            with suppress(FileNotFoundError):
                return place(source, self._local.locate(path))
            self._local.make_folder(parent_of(path))
        return place(source, self._local.locate(path))

    def forget(self, location: str) -> None:
        self._leftovers.discard(location)

    def discard(self, location: str) -> None:
        """Remove a temporary file that has served its purpose."""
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

    def _claim(self) -> None:
        if self._sweep:
            with suppress(OSError):
                clear_dead_writers(self._local)
        # Slots are reused, so they stay few. The range widens while the tries find them taken.
        for tries in itertools.count():
            slot = f"w{int.from_bytes(os.urandom(4)) % (1 << tries)}"
            if self._local.size(f"tmp/{slot}") is None:
                self._local.make_folder(f"tmp/{slot}")
            if self._lock is not None:
                self._lock.release()
            self._lock = self._local.lock(f"writer-{slot}")
            if self._lock.try_take():
                self._stem = self._local.locate(f"tmp/{slot}/{os.urandom(12).hex()}")
                return


def is_temporary(path: str) -> bool:
    return re.fullmatch(f"tmp/{_SLOT.pattern}/{_TEMPORARY.pattern}", path) is not None


def _slots(local: LocalFolder, *, live: bool) -> Iterator[os.DirEntry[str]]:
    """The temporary files of live writers, or those of dead ones while holding their locks."""
    for slot in local.entries("tmp"):
        is_own = _SLOT.fullmatch(slot.name) and slot.is_dir(follow_symlinks=live)
        if is_own and local.entries(folder := f"tmp/{slot.name}"):
            with local.lock(f"writer-{slot.name}") as lock:
                if lock.try_take() != live:
                    yield from (at for at in local.entries(folder) if _TEMPORARY.fullmatch(at.name))


def pinned_digests(local: LocalFolder) -> set[str]:
    """The chunks that live writers have pinned."""
    digests: set[str] = set()
    for entry in _slots(local, live=True):
        if entry.name.endswith(_PIN):
            with suppress(FileNotFoundError), File(entry.path, entry.path) as file:
                digests.update(file.read(0, file.size).decode("latin-1").split())
    return digests


def clear_dead_writers(
    local: LocalFolder, *, dry_run: bool = False, before: float | None = None
) -> list[int]:
    """Remove the temporary files that no live writer owns, and give the size of each.

    With `before`, only those go that were last changed before that time.
    """
    sizes = []
    for entry in _slots(local, live=False):
        with suppress(FileNotFoundError):  # another host's writer has moved it
            status = entry.stat()
            if before is None or status.st_mtime < before:
                if not dry_run:
                    os.unlink(entry.path)
                sizes.append(status.st_size)
    return sizes
