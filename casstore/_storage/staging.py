"""Temporary files. A writer keeps them in a folder under `tmp/` whose lock it holds."""

import itertools
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from casstore._runtime.memory import Data
from casstore._storage import files, locks
from casstore._storage.files import Descriptor

if TYPE_CHECKING:
    from casstore._storage.directory import Directory

_SLOT = re.compile(r"w\d+")
_TEMPORARY = re.compile(r"[0-9a-f]{32}\.(tmp|pin)")
_PIN = ".pin"


class StagedFile(Descriptor):
    def __init__(self, location: str) -> None:
        super().__init__(location, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        self.location = location

    def write(self, pieces: Sequence[Data]) -> None:
        files.write_all(self.fd, pieces)

    def seal(self, *, sync: bool) -> None:
        if self.fd >= 0:
            if sync:
                self.sync()
            self.close()  # NFS reports write errors here


class Staging:
    """One writer's folder, claimed on first use. Closing it removes what was not moved out."""

    def __init__(self, directory: "Directory") -> None:
        self._directory = directory
        self._claiming = threading.Lock()
        self._lock: locks.Lock | None = None
        self._folder = ""
        self._leftovers: set[str] = set()

    def reserve(self, suffix: str = ".tmp") -> str:
        """The location for a new temporary file."""
        with self._claiming:
            if not self._folder:
                self._claim()
        location = self._directory.locate(f"{self._folder}/{os.urandom(16).hex()}{suffix}")
        self._leftovers.add(location)
        return location

    def create(self, suffix: str = ".tmp") -> StagedFile:
        file = StagedFile(self.reserve(suffix))
        try:
            self._directory.share(file)
        except BaseException:
            file.release()
            raise
        return file

    def pin(self, digests: Iterable[str]) -> None:
        """Keep chunks from `gc()` until this is closed. The caller holds off collection."""
        with self.create(_PIN) as file:
            file.write(["".join(f"{digest}\n" for digest in digests).encode()])
            file.seal(sync=False)  # no writer outlives a power cut

    def moved_out(self, location: str) -> None:
        self._leftovers.discard(location)

    def close(self) -> None:
        try:
            while self._leftovers:
                files.discard(self._leftovers.pop())
        finally:
            if self._lock is not None:
                self._lock.release()

    def _claim(self) -> None:
        # Slots are reused, so they stay few. The range widens while the tries find them taken.
        for tries in itertools.count():
            slot = f"w{int.from_bytes(os.urandom(4)) % (1 << tries)}"
            if self._directory.size(f"tmp/{slot}") is None:
                self._directory.make_folder(f"tmp/{slot}")
            self._lock = locks.try_staging_slot(self._directory, slot)
            if self._lock is not None:
                self._folder = f"tmp/{slot}"
                return


def pinned_digests(directory: "Directory") -> set[str]:
    """The chunks that live writers have pinned."""
    digests: set[str] = set()
    for folder, paths in directory.walk("tmp", lambda name: bool(_SLOT.fullmatch(name))):
        if not (pins := [path for path in paths if path.endswith(_PIN)]):
            continue
        if (lock := locks.try_staging_slot(directory, folder.rpartition("/")[2])) is not None:
            lock.release()
            continue
        for file in filter(None, map(directory.open, pins)):
            with file:
                digests.update(file.read(0, file.size).decode("latin-1").split())
    return digests


def clear_dead_writers(directory: "Directory", *, dry_run: bool) -> Iterator[int]:
    """Remove the temporary files that no live writer owns, and give the size of each."""
    for slot in directory.entries("tmp"):
        if not (_SLOT.fullmatch(slot.name) and slot.is_dir(follow_symlinks=False)):
            continue
        if not directory.entries(f"tmp/{slot.name}"):
            continue
        if (lock := locks.try_staging_slot(directory, slot.name)) is None:
            continue
        with lock:
            for entry in directory.entries(f"tmp/{slot.name}"):
                if _TEMPORARY.fullmatch(entry.name):
                    size = entry.stat().st_size
                    if not dry_run:
                        os.unlink(entry.path)
                    yield size
