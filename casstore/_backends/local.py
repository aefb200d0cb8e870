"""A local folder: either a store's directory, or the folder for a bucket's locks and copies."""

import errno
import itertools
import os
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar, cast

from casstore._engine import engine
from casstore._engine.jobs import FileCall, raise_errors
from casstore._format import names
from casstore._runtime import files, mounts
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.files import Descriptor
from casstore._runtime.locks import Lock
from casstore._runtime.process import thin_out

R = TypeVar("R")

LEASES = "leases"

_SHARED_ROOT = stat.S_ISGID | stat.S_IWGRP
_MAX_DURABLE_FOLDERS = 1 << 18
_NEW_LOCK_SECONDS = 5

_without_new_locks: ContextVar[str | None] = ContextVar("without_new_locks", default=None)
"""The root of the store in which the running operation blocks the creation of lock files."""


class _NoRoomForLockError(OSError):
    pass


class _AbsentLock(Lock):
    """A lock whose file does not exist. It is free, and stays so while creation is blocked."""

    def __init__(self) -> None:
        pass

    def try_take(self, *, shared: bool = False) -> bool:
        return True

    def take_blocking(self) -> None:
        pass


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


class LocalFolder:
    """Files and locks, by their paths below `root`.

    If `root` lies inside the folder `cache`, it is created again after it has been deleted.
    """

    def __init__(self, root: str, cache: str | None = None) -> None:
        self.root = root
        self._cache = cache
        # Folders known to be durable in their parents, each with its file handle. The path is not
        # enough: `gc()` may remove a folder, and a writer that does not sync may create it again.
        self._durable_folders: dict[str, bytes | None] = {}
        self._mount: mounts.Mount | None = None
        self._mode: int | None = None

    # Not `cached_property`, which holds a lock that a signal handler's save could need.
    @property
    def mount(self) -> mounts.Mount:
        self._mount = self._mount or mounts.mount_of(self.root)
        return self._mount

    @property
    def is_group_shared(self) -> bool:
        self._mode = self._mode or os.stat(self.root).st_mode
        return self._mode & _SHARED_ROOT == _SHARED_ROOT

    def needs_leases(self) -> bool:
        """Return whether any host's locks are invisible to the others.

        Such a host creates the folder `leases/`, which tells the others to use leases too.
        """
        return self.mount.needs_leases or os.access(f"{self.root}/{LEASES}", os.F_OK)

    def locate(self, path: str) -> str:
        return f"{self.root}/{path}"

    def size(self, path: str) -> int | None:
        try:
            return os.stat(f"{self.root}/{path}").st_size
        except FileNotFoundError:
            return None

    def entries(self, folder: str) -> list[os.DirEntry[str]]:
        def scan() -> list[os.DirEntry[str]]:
            with os.scandir(self.locate(folder)) as entries:
                return list(entries)

        try:
            return files.again_if_stale(scan)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def refresh(self, folder: str) -> None:
        """Make NFS drop its cached lookups in a folder, if another host has changed that."""
        with suppress(OSError):
            Descriptor(self.locate(folder), os.O_RDONLY).close()

    def usage(self) -> tuple[int, int]:
        """Return the disk space and the number of inodes below the root. Do not follow links."""
        blocks, inodes, folders = os.stat(self.root).st_blocks, 1, [""]
        linked: set[tuple[int, int]] = set()
        while folders:
            check_cancelled()
            with suppress(PermissionError):  # a folder that is not the store's, such as lost+found
                for entry in self.entries(folder := folders.pop()):
                    try:
                        status = entry.stat(follow_symlinks=False)
                    except FileNotFoundError:
                        continue
                    if stat.S_ISDIR(status.st_mode):
                        folders.append(f"{folder}/{entry.name}")
                    elif status.st_nlink > 1:
                        if (inode := (status.st_dev, status.st_ino)) in linked:
                            continue
                        linked.add(inode)
                    blocks, inodes = blocks + status.st_blocks, inodes + 1
        return 512 * blocks, inodes

    def lock(self, name: str) -> Lock:
        """Open a lock file, without taking the lock."""
        try:
            lock = Lock(location := f"{self.root}/locks/{name}", os.O_RDWR)
        except FileNotFoundError:
            if _without_new_locks.get() == self.root:
                return _AbsentLock()
            lock = self._make_lock(location)
        try:
            self.share(lock)
        except BaseException:
            lock.release()
            raise
        return lock

    def _make_lock(self, location: str) -> Lock:
        try:
            with ExitStack() as held:
                guard = self._open_lock_creation_guard(held)
                # Do not wait forever: the guard's holder may be waiting for one of our locks.
                if guard and not guard.take(time.monotonic() + _NEW_LOCK_SECONDS, shared=True):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), location)
                with suppress(FileNotFoundError):
                    return Lock(location)
                self.make_folder("locks")
                return Lock(location)
        except OSError as error:
            if files.is_full(error):
                raise _NoRoomForLockError(error.errno, error.strerror, location) from None
            raise

    def _open_lock_creation_guard(self, held: ExitStack) -> Lock | None:
        """Open the lock that is held shared to create a lock file, or return None if there is none.

        It is a lock on an existing folder, so it works on a full disk.
        """
        with suppress(FileNotFoundError, PermissionError):
            if self._cache is None and self.mount.is_local:
                return held.enter_context(Lock(self.locate(names.TREE), os.O_RDONLY))
        return None

    def even_if_full(self, free_space: Callable[[], R]) -> R:
        """Run an operation that frees space, even if there is no room for its lock files.

        In that case, run it again while blocking the creation of lock files. A lock without a file
        then cannot be held by anyone else.
        """
        with ExitStack() as held:
            try:
                return free_space()
            except _NoRoomForLockError:
                if (guard := self._open_lock_creation_guard(held)) is None:
                    raise
            guard.take()
            held.callback(_without_new_locks.reset, _without_new_locks.set(self.root))
            return free_space()

    @contextmanager
    def exclusively(self, name: str) -> Iterator[Lock]:
        """Hold a lock exclusively, for one brief change."""
        with self.lock(name) as lock:
            lock.take_blocking()
            check_cancelled()  # a cancelled write must not overwrite a later write
            yield lock

    def make_folder(self, folder: str) -> None:
        """Create a folder and its parents. `gc()` may remove any of them while it is empty."""
        self._durable_folders.pop(folder, None)
        try:
            self._make_single_folder(folder)
        except FileNotFoundError:
            if "/" in folder:
                self.make_folder(parent_of(folder))
            elif self._cache is not None:
                os.makedirs(self._cache, 0o700, exist_ok=True)
                os.makedirs(self.root, exist_ok=True)
            else:
                problem = "The store's directory no longer exists"
                raise FileNotFoundError(errno.ENOENT, problem, self.root) from None
            with suppress(FileNotFoundError):
                self._make_single_folder(folder)

    def _make_single_folder(self, folder: str) -> None:
        engine.require([("make_folder", self.locate(folder), self.is_group_shared)])
        if self._cache is not None and folder != "locks":
            self.make_private(folder)

    def make_private(self, folder: str) -> None:
        """Keep other users out of a folder, apart from the group of a group-shared root."""
        with suppress(FileNotFoundError, PermissionError):  # another user's folder
            others = stat.S_IRWXO if self.is_group_shared else stat.S_IRWXO | stat.S_IRWXG
            status = os.stat(location := self.locate(folder))
            if stat.S_ISDIR(status.st_mode) and status.st_mode & others:
                os.chmod(location, stat.S_IMODE(status.st_mode) & ~others)

    def calls_to_make(self, folders: Iterable[str]) -> list[list[FileCall]]:
        """Return the engine's stages that create these folders and their parents, top down."""
        shared, wanted = self.is_group_shared, _with_parents(folders)
        return [
            [("make_folder", self.locate(folder), shared) for folder in level]
            for level in _by_depth(wanted)
        ]

    def remove_if_empty(self, folders: Iterable[str]) -> int:
        """Remove empty folders, and the parents that this empties. Return how many were removed.

        Top-level folders, such as `chunks`, always stay.
        """
        removed, candidates = 0, set(folders)
        for folder in sorted(_with_parents(candidates), key=lambda path: (-len(path), path)):
            check_cancelled()
            if folder in candidates and "/" in folder:
                with suppress(OSError):
                    os.rmdir(self.locate(folder))
                    removed += 1
                    candidates.add(parent_of(folder))
        return removed

    def share(self, file: Descriptor) -> None:
        """Let the group use a new file, whatever the umask, if the root is group-shared."""
        if self.is_group_shared:
            with suppress(PermissionError):  # another member's file, which is already shared
                os.fchmod(file.fd, os.fstat(file.fd).st_mode | stat.S_IRGRP | stat.S_IWGRP)

    def sync(self, folders: Iterable[str]) -> None:
        """Make the entries of these folders durable, and also the path that leads to each.

        It does not matter which process created them. If a folder has been removed, its removal is
        made durable.
        """
        pending = set(folders)
        if pending and "" not in self._durable_folders:
            self._sync_root_parents()
            self._durable_folders[""] = None
        while pending:
            pending = self._sync_once(pending)

    def _sync_once(self, folders: set[str]) -> set[str]:
        """Sync folders, and their parents up to the first durable folder.

        Return the folders that were removed or replaced meanwhile. They must be synced again.
        """
        identities = self._identities_of(_with_parents(folders))
        pending, seen = set(folders), dict[str, bytes | None]()
        for folder in folders:
            while folder and folder not in seen:
                identity = seen[folder] = identities[folder]
                if identity and self._durable_folders.get(folder) == identity:
                    break
                pending.add(folder := parent_of(folder))
        # Without file handles a removal cannot be detected, so sync children before their parents.
        stages = reversed(_by_depth(pending)) if None in seen.values() else [list(pending)]
        for stage in stages:
            self._sync_folders(stage)
        before = {folder: identity for folder, identity in seen.items() if identity}
        after = self._identities_of(before)
        changed = {folder for folder in before if after[folder] != before[folder]}
        if not changed:
            thin_out(self._durable_folders, _MAX_DURABLE_FOLDERS)
            self._durable_folders.update(before)
        return changed

    def _identities_of(self, folders: Collection[str]) -> dict[str, bytes | None]:
        [found] = engine.require([("identify", self.locate(folder)) for folder in folders])
        return dict(zip(folders, cast(list[bytes | None], found), strict=True))

    def _sync_folders(self, folders: list[str]) -> None:
        [answers] = engine.call([("sync", self.locate(folder)) for folder in folders])
        for folder, error in zip(folders, answers, strict=True):
            if not (isinstance(error, FileNotFoundError) and "/" in folder):  # gc has removed it
                raise_errors([error])

    def _sync_root_parents(self) -> None:
        """Sync the folders above the root that are on its file system."""
        root = Path(os.path.realpath(self.root))
        device = root.stat().st_dev
        parents = itertools.takewhile(lambda parent: parent.stat().st_dev == device, root.parents)
        [errors] = engine.call([("sync", str(parent)) for parent in parents])
        # A folder that we cannot read was not just created by us, so it needs no sync.
        raise_errors(error for error in errors if not isinstance(error, PermissionError))


def _with_parents(folders: Iterable[str]) -> set[str]:
    """Return these folders and all their ancestors, except the root."""
    found: set[str] = set()
    for folder in folders:
        while folder and folder not in found:
            found.add(folder)
            folder = parent_of(folder)
    return found


def _by_depth(folders: Iterable[str]) -> list[list[str]]:
    def depth(folder: str) -> int:
        return folder.count("/")

    return [list(level) for _, level in itertools.groupby(sorted(folders, key=depth), depth)]
