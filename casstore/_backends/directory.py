"""The back end for a directory."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from casstore._backends import verified_files
from casstore._backends.base import (
    Backend,
    Damage,
    DanglingLinkError,
    Filter,
    Listing,
    LruFolder,
    Writer,
)
from casstore._backends.directory_writer import DirectoryWriter
from casstore._backends.ledger import LocalLruFolder
from casstore._backends.local import LocalFolder, parent_of
from casstore._engine import engine
from casstore._engine.jobs import Folder
from casstore._format.names import SUFFIX
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.files import File, again_if_stale


class _StoredFile(File):
    def mark_damaged(self) -> None:
        verified_files.distrust(verified_files.FileVersion.of(self.label, self.status))


class Directory(Backend):
    def __init__(self, root: str) -> None:
        self.root = self.directory = root
        self.local = LocalFolder(root)

    def needs_leases(self) -> bool:
        return self.local.needs_leases()

    def gc_hazard(self) -> str | None:
        mount = self.local.mount
        return None if mount.needs_leases else mount.lock_hazard or mount.cache_hazard

    def writer(self, *, durable: bool) -> Writer:
        return DirectoryWriter(self.local, durable=durable)

    def lru_folder(self, folder: str, lock: str, max_bytes: int | None, durable: bool) -> LruFolder:
        return LocalLruFolder(self.local, folder, SUFFIX, lock, max_bytes, durable)

    def open(self, path: str, first_bytes: int | None = None) -> File | None:
        try:
            file = again_if_stale(partial(_StoredFile, f"{self.root}/{path}", path))
        except FileNotFoundError:
            if first_bytes is None and self._is_link(path):
                raise DanglingLinkError(path) from None
            return None
        if first_bytes is not None:
            file.may_be_cold = self.local.mount.on_block_device
        return file

    def size(self, path: str) -> int | None:
        return self.local.size(path)

    def times(self, folder: str) -> dict[str, float]:
        found = {}
        for entry in self.local.entries(folder):
            # `open` makes NFS ask the server, while `stat` may answer from the client's cache.
            opening = partial(File, entry.path, entry.path)
            with suppress(FileNotFoundError), again_if_stale(opening) as file:
                found[f"{folder}/{entry.name}"] = file.status.st_mtime
        return found

    def existing(self, paths: Sequence[str]) -> list[str]:
        # In a store with fewer than tens of thousands of objects, a new object's folder rarely
        # exists yet, so one `stat` is usually enough.
        if len(paths) > 1 and self.local.size(parent_of(paths[0])) is None:
            return []
        return [path for path in paths if self._mode_of(path)]

    def _is_link(self, path: str) -> bool:
        return stat.S_ISLNK(self._mode_of(path))

    def _mode_of(self, path: str) -> int:
        try:  # `os.path.lexists` would report any error as a missing file
            return os.lstat(f"{self.root}/{path}").st_mode
        except (FileNotFoundError, NotADirectoryError):
            return 0

    def walk(self, top: str, enter: Filter | None, damage: Damage | None = None) -> Listing:
        pending = [top]
        while pending:
            check_cancelled()
            location = self.local.locate(folder := pending.pop())
            if not (entries := self.local.entries(folder)) and not os.path.isdir(location):
                if self._is_link(folder):
                    if damage is None:
                        raise DanglingLinkError(folder)
                    damage.append(DanglingLinkError(folder))
                continue
            found: dict[str, int | None] = {}
            for entry in entries:
                if not entry.is_file() and enter is not None and enter(entry.name):
                    pending.append(f"{folder}/{entry.name}")
                elif entry.is_file() or entry.is_symlink():
                    found[f"{folder}/{entry.name}"] = None
            yield folder, found

    def read_if_cached(self, path: str, max_bytes: int, touch: bool = False) -> bytes | None:
        # On a network file system, even opening a cached file can wait for the server.
        if not self.local.mount.is_local:
            return None
        return engine.read_if_cached(f"{self.root}/{path}", max_bytes, touch)

    def folder(self, tree: str) -> Folder:
        return Folder(self.local.locate(tree), self.local.mount.on_block_device)
