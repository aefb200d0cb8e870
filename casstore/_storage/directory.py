"""The store's directory. Files in it go by their paths below the root."""

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from casstore._runtime.task import checkpoint
from casstore._runtime.threads import io_width, parallel_map
from casstore._storage import files, mounts, page_cache
from casstore._storage.base import Storage
from casstore._storage.files import Descriptor, File, parent_of
from casstore._storage.writer import DirectoryWriter

_SHARED_ROOT = stat.S_ISGID | stat.S_IWGRP
_REMEMBERED_FOLDERS = 1 << 18


class Directory(Storage):
    def __init__(self, root: str) -> None:
        self.root = root
        # Folders whose own entries are known to be on disk. Folders are never removed.
        self._anchored: set[str] = set()

    @property
    def local(self) -> "Directory":
        return self

    @property
    def lock_hazard(self) -> str | None:
        return self.mount.lock_hazard

    def writer(self, *, durable: bool, small_files: int = 0) -> DirectoryWriter:
        return DirectoryWriter(self, durable=durable, small_files=small_files)

    @cached_property
    def mount(self) -> mounts.Mount:
        return mounts.mount_of(self.root)

    @cached_property
    def _group_shared(self) -> bool:
        return os.stat(self.root).st_mode & _SHARED_ROOT == _SHARED_ROOT

    def locate(self, path: str) -> str:
        return f"{self.root}/{path}"

    def open(self, path: str) -> File | None:
        try:
            return File(f"{self.root}/{path}", path)
        except FileNotFoundError:
            return None

    def open_content(self, path: str, first_bytes: int) -> File | None:
        if (file := self.open(path)) is not None and file.size >= page_cache.LARGE_BYTES:
            file.on_block_device = self.mount.on_block_device
        return file

    def size(self, path: str) -> int | None:
        try:
            return os.stat(self.locate(path)).st_size
        except FileNotFoundError:
            return None

    def existing(self, paths: Sequence[str]) -> list[str]:
        # Until a store has tens of thousands of objects, a new one's folder is mostly new too.
        return [] if self.size(parent_of(paths[0])) is None else super().existing(paths)

    def read_if_cached(self, path: str, max_bytes: int) -> bytes | None:
        # On a network file system, even opening a cached file can wait for the server.
        return files.read_if_cached(self.locate(path), max_bytes) if self.mount.is_local else None

    def is_cached(self, path: str) -> bool | None:
        if not self.mount.on_block_device or (file := self.open(path)) is None:
            return None
        with file:
            cached = page_cache.cached_bytes(file.fd, 0, file.size)
            return None if cached is None else cached >= file.size

    def entries(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(self.locate(folder)) as entries:
                return list(entries)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def children(self, folder: str) -> tuple[list[str], list[str]]:
        found = [(f"{folder}/{entry.name}", entry.is_file()) for entry in self.entries(folder)]
        return [at for at, is_file in found if not is_file], [
            at for at, is_file in found if is_file
        ]

    def walk(self, top: str, enter: Callable[[str], bool]) -> Iterator[tuple[str, list[str]]]:
        pending = [top]
        while pending:
            checkpoint()
            folder, paths = pending.pop(), []
            for entry in self.entries(folder):
                path = f"{folder}/{entry.name}"
                if entry.is_file():
                    paths.append(path)
                elif enter(entry.name):
                    entry.stat()  # a link whose target is away must not look like an empty folder
                    pending.append(path)
            yield folder, paths

    def has_lost(self, folder: str) -> bool:
        return self.size(folder) is None

    def discard(self, path: str) -> None:
        files.remove_if_present(self.locate(path))

    def discard_folder(self, folder: str) -> None:
        with suppress(OSError):  # it holds a foreign file
            os.rmdir(self.locate(folder))

    def make_folder(self, folder: str) -> None:
        location = self.locate(folder)
        self._anchored.discard(folder)
        try:
            os.mkdir(location)
        except FileExistsError:
            return
        except FileNotFoundError:
            if "/" not in folder:
                raise FileNotFoundError(errno.ENOENT, "The store is gone", self.root) from None
            self.make_folder(parent_of(folder))
            self.make_folder(folder)
            return
        if self._group_shared:
            os.chmod(location, os.stat(location).st_mode | stat.S_IRWXG | stat.S_ISGID)

    def share(self, file: Descriptor) -> None:
        """Let the group use a new file, whatever the umask, if the root is group-shared."""
        if self._group_shared:
            with suppress(PermissionError):  # it is another member's file, and shared already
                os.fchmod(file.fd, os.fstat(file.fd).st_mode | stat.S_IRGRP | stat.S_IWGRP)

    def sync(self, folders: Iterable[str]) -> None:
        pending, anchoring = set(folders), set()
        for folder in list(pending):
            while folder:
                if folder not in self._anchored:
                    anchoring.add(folder)
                    pending.add(parent_of(folder))
                folder = parent_of(folder)
        if not pending:
            return
        if "" not in self._anchored:
            self._anchor_root()
        parallel_map(files.sync_folder, [self.locate(folder) for folder in pending], io_width())
        if len(self._anchored) > _REMEMBERED_FOLDERS:
            self._anchored.clear()
        self._anchored.update(anchoring, [""])

    def _anchor_root(self) -> None:
        folder = os.path.realpath(self.root)
        device = os.stat(folder).st_dev
        while (parent := os.path.dirname(folder)) != folder and os.stat(parent).st_dev == device:
            # A folder that we may not read is not one that we just made.
            with suppress(PermissionError):
                files.sync_folder(parent)
            folder = parent
