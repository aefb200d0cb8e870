"""Publishes files in a directory: write under `tmp/`, sync, rename, and sync the folder."""

import errno
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from casstore._backends import commit_locks, verified_files
from casstore._backends.base import Check, Fence, Guard, Payload, SyncError, Writer
from casstore._backends.commit_locks import CommitLock
from casstore._backends.local import LocalFolder, parent_of
from casstore._backends.staging import StagedFile, Staging, is_temporary
from casstore._engine import engine
from casstore._engine.jobs import (
    FileCall,
    FileOptions,
    Folder,
    Status,
    Write,
    Written,
    raise_errors,
)
from casstore._format.names import SUFFIX
from casstore._runtime import files
from casstore._runtime.cancellation import check_cancelled, uncancellable
from casstore._runtime.files import Descriptor, File, Readable
from casstore._runtime.memory import Data
from casstore._runtime.threads import parallel_map
from casstore.errors import ConflictError

_BULK_FILES = 8
_DIRECT_FROM_BYTES = 128 << 10
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


class DirectoryWriter(Writer):
    """Syncs each file and folder. Many small files share two calls of `syncfs` instead."""

    def __init__(self, local: LocalFolder, *, durable: bool) -> None:
        super().__init__(Staging(local))
        self._local = local
        self.syncs = self.waits_for_each_file = durable
        self._changed_folders: set[str] = set()
        self._deferred: dict[str, str] = {}
        self._prepared: list[StagedFile] = []
        self._file_system: Descriptor | None = None
        self._valid: list[verified_files.FileVersion] = []
        self._unsynced: list[tuple[str, Callable[[], None]]] | None = None

    def close(self) -> None:
        if self._file_system is not None:
            self._file_system.release()
        super().close()

    def expect(self, small_files: int) -> None:
        many = self.waits_for_each_file and small_files >= _BULK_FILES
        if many and self._local.mount.suits_syncfs():
            self._file_system = Descriptor(self._local.root, os.O_RDONLY)
            self.waits_for_each_file = False

    def _options(self, *, sync: bool, is_chunk: bool, may_be_direct: bool = True) -> FileOptions:
        # A file that is synced at once gains nothing from the page cache.
        direct = may_be_direct and self.syncs and self._local.mount.on_block_device
        shared = self._local.is_group_shared
        return FileOptions(sync, _DIRECT_FROM_BYTES if direct else None, shared, stamp=is_chunk)

    def _sealed(self, payload: Payload, *, sync: bool, is_chunk: bool = False) -> StagedFile:
        if isinstance(payload, StagedFile):
            return payload.seal(sync=sync)
        may_be_direct = is_chunk or len(payload) == 1
        options = self._options(sync=sync, is_chunk=is_chunk, may_be_direct=may_be_direct)
        engine.require([("create", location := self.staging.reserve(), payload, options)])
        return StagedFile(location, synced=sync)

    def add(self, payload: Payload, path: str) -> None:
        file = self._sealed(payload, sync=self.waits_for_each_file, is_chunk=_is_chunk(path))
        self.add_written({file.location: path})

    def write_objects(
        self, jobs: Sequence[Write], folder: Folder, *, compress: bool, counted: bool
    ) -> list[Written]:
        """Have the engine write temporary files, at locations from `staging`, for `add_written`."""
        is_chunk = os.path.basename(folder.path) == "chunks"
        options = self._options(sync=self.waits_for_each_file, is_chunk=is_chunk)
        return engine.write(jobs, folder, options, compress=compress, counted=counted)

    def add_written(self, paths: dict[str, str]) -> None:
        """Publish temporary files that are written already. `paths` maps each to its final path."""
        if self._file_system is not None or not paths:
            self._deferred |= paths
            return
        if len(paths) > 1:
            engine.call(*self._local.calls_to_make(map(parent_of, paths.values())))
        if self.syncs:
            self._rename(paths)
            self._changed_folders.update(map(parent_of, paths.values()))
        else:
            self._link(paths)

    def _rename(self, paths: dict[str, str]) -> None:
        locate = self._local.locate
        chunks = {location: path for location, path in paths.items() if _is_chunk(path)}
        [before] = engine.require([("status", location) for location in chunks])
        [errors] = engine.call([("rename", at, locate(path)) for at, path in paths.items()])
        raise_errors(error for error in errors if not isinstance(error, FileNotFoundError))
        for (location, path), error in zip(paths.items(), errors, strict=True):
            if error is not None:  # its folder is missing
                self.staging.place(os.rename, location, path)
            self.staging.forget(location)
        # A rename changes a file's status. So record the new status, if it is still the same file.
        [after] = engine.require([("status", locate(path)) for path in chunks.values()])
        for path, old, new in zip(chunks.values(), before, after, strict=True):
            if not (isinstance(old, Status) and isinstance(new, Status)):
                continue
            if (old.st_ino, old.st_mtime_ns) == (new.st_ino, new.st_mtime_ns):
                self._valid.append(verified_files.FileVersion.of(path, new))

    def _link(self, paths: dict[str, str]) -> None:
        """Publish unsynced files by hard links, which never replace a durable writer's copies."""
        if len(paths) > 1:  # links that fail in this batch are retried one by one
            [errors] = engine.call([("link", at, self._local.locate(paths[at])) for at in paths])
            paths = dict(itertools.compress(paths.items(), errors))
        for location, path in paths.items():
            try:
                self.staging.place(os.link, location, path)
            except FileExistsError:
                pass
            except OSError as error:
                if error.errno not in _NO_HARD_LINKS:
                    raise
                self.staging.move(StagedFile(location).seal(sync=True), path)

    def knows(self, file: Readable) -> bool:
        return isinstance(file, File) and verified_files.is_verified(
            verified_files.FileVersion.of(file.label, file.status), durable=self.syncs
        )

    def adopt(self, file: Readable, *, checked: bool = False) -> None:
        if self.waits_for_each_file:
            with _as_sync_error():
                file.sync()
            self._changed_folders.add(parent_of(file.label))
        if checked and _is_chunk(file.label) and isinstance(file, File) and file.was_settled:
            self._valid.append(verified_files.FileVersion.of(file.label, file.status))

    def adopt_checked(self, statuses: dict[str, Status], as_of_ns: int) -> None:
        """Like `adopt`, for chunks verified after their statuses were read at `as_of_ns`."""
        if self.waits_for_each_file:
            _require_syncs([("sync", self._local.locate(path)) for path in statuses])
            self._changed_folders.update(map(parent_of, statuses))
        for path, status in statuses.items():
            if files.was_settled(status.st_mtime_ns, as_of_ns):
                self._valid.append(verified_files.FileVersion.of(path, status))

    def flush(self) -> None:
        if self._file_system is not None:
            self._flush_file_system(self._file_system)
        elif self._changed_folders:
            self.sync(self._changed_folders)
        self._changed_folders.clear()
        while self._valid:
            verified_files.remember(self._valid.pop(), durable=self.syncs)

    def _flush_file_system(self, root: Descriptor) -> None:
        sync = partial(_require_syncs, [("sync_file_system", root.fd)])
        deferred, self._deferred = self._deferred, {}
        folders = self._local.calls_to_make(map(parent_of, deferred.values()))
        # The folders are made while the disk is busy with the data.
        steps: list[Callable[[], object]] = [sync, partial(engine.call, *folders)]
        parallel_map(lambda step: step(), steps, len(steps))
        while self._prepared:
            self._prepared.pop().note_synced()
        if deferred:
            check_cancelled()
            self._rename(deferred)
            sync()
        root.release()
        self._file_system, self.waits_for_each_file = None, True

    def sync(self, folders: Iterable[str]) -> None:
        with _as_sync_error():
            self._local.sync(folders)

    def overwrite_durably(self, payload: Payload, path: str) -> None:
        self.staging.move(self._sealed(payload, sync=True), path)
        self.sync([parent_of(path)])

    def prepare(self, pieces: Sequence[Data]) -> StagedFile:
        file = self._sealed(pieces, sync=self.waits_for_each_file)
        if self._file_system is not None:
            self._prepared.append(file)
        return file

    def replace(
        self, payload: Payload, path: str, check: Check | None, guard: Guard | None = None
    ) -> None:
        file = self._sealed(payload, sync=self.syncs)

        def replace(_: str | None) -> None:
            with self._all_or_nothing(path, check):
                if guard is not None:
                    guard(Fence(path, self._path_of(file)))
                if check is None or not self._create(file, path, check):
                    self.staging.move(file, path)

        self._excluding_other_hosts(path, file, replace, is_required=check is not None)

    def _path_of(self, file: StagedFile) -> str:
        return file.location.removeprefix(f"{self._local.root}/")

    def _create(self, file: StagedFile, path: str, check: Check) -> bool:
        """Publish by a hard link if `path` seems free, since a cached lookup may be out of date.

        Return whether that was possible and necessary.
        """
        if self._local.mount.is_local or os.path.lexists(location := self._local.locate(path)):
            return False
        try:
            self.staging.place(os.link, file.location, path)
        except FileExistsError:
            self._local.refresh(parent_of(path))
            if not os.path.samefile(file.location, location):  # NFS may have sent the call twice
                check()
                raise ConflictError(f"another host has just written {location}") from None
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            return False
        return True

    def _excluding_other_hosts(
        self,
        path: str,
        file: StagedFile | None,
        change: Callable[[str | None], None],
        *,
        is_required: bool,
    ) -> None:
        """Call `change` under a `CommitLock` where one is needed, with the lock's `trash`."""
        if not (path.endswith(SUFFIX) and self._misses_other_hosts()):
            return change(None)
        patience = commit_locks.PATIENCE_SECONDS
        while True:
            lock = CommitLock(self._local, path, None if file is None else self._path_of(file))
            try:
                try:
                    lock.take(patience)
                except OSError as error:
                    if is_required or not (error.errno == errno.ENOTSUP or files.is_full(error)):
                        raise
                    return change(None)  # no conditional write can succeed either
                try:
                    return change(lock.trash)
                except OSError as error:
                    is_gone = error.errno in (errno.ENOENT, errno.ESTALE)
                    if not (is_gone and (self._find_again(file) if file else lock.is_broken())):
                        raise
            finally:
                lock.release()
            patience *= 2  # so that slow writers do not break each other's locks for ever

    def _misses_other_hosts(self) -> bool:
        """Return whether the lock of a name may not exclude the writers on other hosts."""
        mount = self._local.mount
        return not mount.is_local and bool(mount.lock_hazard or self._local.needs_leases())

    def _find_again(self, file: StagedFile) -> bool:
        """Follow a temporary file that a waiter has moved aside, and return whether one has."""
        self._local.refresh(parent_of(self._path_of(file)))
        if was_moved := os.path.exists(location := commit_locks.moved_aside(file.location)):
            self.staging.follow(file, location)
        return was_moved

    def fence_off(self, fence: Fence) -> bool:
        """Remove the attempt's temporary file, so that its rename fails."""
        if is_temporary(fence.token):
            self.discard(fence.token)
        return True

    def delete(self, path: str, check: Check | None = None) -> None:
        def delete(trash: str | None) -> None:
            with self._all_or_nothing(path, check):
                location = self._local.locate(path)
                os.unlink(location) if trash is None else os.rename(location, trash)

        self._excluding_other_hosts(path, None, delete, is_required=check is not None)

    def discard(self, path: str) -> None:
        if path.endswith("/"):
            with suppress(OSError):  # it contains someone else's file
                os.rmdir(self._local.locate(path))
        else:
            files.remove_if_present(self._local.locate(path))

    @contextmanager
    def _all_or_nothing(self, path: str, check: Check | None) -> Iterator[None]:
        """Sync the change of a file, and restore the old file if the sync fails."""
        if check is not None:
            if self._local.mount.cache_hazard:
                self._local.refresh(parent_of(path))
            check()
        if not self.syncs:
            yield
            return
        undo = self._prepare_undo(path)
        yield
        if self._unsynced is None:
            self._sync_or_undo([(path, undo)])
        else:
            self._unsynced.append((path, undo))

    @contextmanager
    def together(self) -> Iterator[None]:
        self._unsynced = []
        try:
            yield
        finally:
            changes, self._unsynced = self._unsynced, None
        self._sync_or_undo(changes)

    def _sync_or_undo(self, changes: list[tuple[str, Callable[[], None]]]) -> None:
        try:
            with uncancellable():
                self.sync({parent_of(path) for path, _ in changes})
        except OSError:
            # Under leases, a collector may have removed the old version's chunks by now.
            # Without shared locks, another host may have written the name since.
            mount = self._local.mount
            is_shared = mount.lock_hazard and mount.kind != "unknown"
            for _, undo in () if is_shared or self._local.needs_leases() else changes:
                with suppress(OSError):
                    undo()
            raise

    def _prepare_undo(self, path: str) -> Callable[[], None]:
        location = self._local.locate(path)
        try:
            backup = self.staging.reserve()
        except OSError:
            return lambda: None  # a delete must still work on a full disk
        try:
            os.link(location, backup)
        except FileNotFoundError:
            self.staging.forget(backup)
            return lambda: os.unlink(location)
        except OSError:
            return lambda: None
        return partial(self.staging.place, os.rename, backup, path)


@contextmanager
def _as_sync_error() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise  # the file could not be opened, so no sync has failed
    except OSError as error:
        raise SyncError(error.errno, error.strerror, error.filename) from None


def _require_syncs(calls: list[FileCall]) -> None:
    with _as_sync_error():
        engine.require(calls)


def _is_chunk(path: str) -> bool:
    return path.startswith("chunks/")
