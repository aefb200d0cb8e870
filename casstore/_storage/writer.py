"""Publishing in a directory: write under `tmp/`, sync, rename, sync the folder."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from casstore._runtime.memory import Data
from casstore._runtime.task import checkpoint, uncancellable
from casstore._runtime.threads import parallel_map
from casstore._storage import files, locks, page_cache
from casstore._storage.base import Condition, Readable, Staged, Writer
from casstore._storage.files import Descriptor, File, parent_of
from casstore._storage.staging import StagedFile, Staging

if TYPE_CHECKING:
    from casstore._storage.directory import Directory

_BULK_FILES = 64
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


class DirectoryWriter(Writer):
    """Many small files share two calls of `syncfs`."""

    def __init__(self, directory: "Directory", *, durable: bool, small_files: int = 0) -> None:
        self._directory = directory
        self._durable = durable
        self._staging = Staging(directory)
        self._changed_folders: set[str] = set()
        self._deferred: list[tuple[str, str]] = []
        self._file_system: Descriptor | None = None
        if durable and small_files >= _BULK_FILES and directory.mount.suits_syncfs():
            self._file_system = Descriptor(directory.root, os.O_RDONLY)

    def close(self) -> None:
        if self._file_system is not None:
            self._file_system.release()
        self._staging.close()

    @property
    def waits_for_each_file(self) -> bool:
        return self._durable and self._file_system is None

    def create(self) -> StagedFile:
        return self._staging.create()

    def stage(self, pieces: Sequence[Data]) -> StagedFile:
        file = self.create()
        try:
            # What is synced at once gains nothing from a stay in the page cache.
            large = len(pieces) == 1 and len(pieces[0]) >= page_cache.LARGE_BYTES
            if large and self._durable and self._directory.mount.on_block_device:
                pieces = [memoryview(pieces[0])[page_cache.write_past(file.fd, pieces[0]) :]]
            file.write(pieces)
        except BaseException:
            file.release()
            raise
        return file

    def add(self, file: Staged, path: str) -> None:
        assert isinstance(file, StagedFile)
        file.seal(sync=self.waits_for_each_file)
        if self._file_system is not None:
            self._deferred.append((file.location, path))
        elif self._durable:
            self._move(file.location, path)
            self._changed_folders.add(parent_of(path))
        else:
            self._move_unless_present(file.location, path)

    def adopt(self, file: Readable) -> None:
        assert isinstance(file, File)
        if self.waits_for_each_file:
            file.sync()
            self._changed_folders.add(parent_of(file.label))

    def flush(self) -> None:
        if self._file_system is None:
            self._directory.sync(self._changed_folders)
            self._changed_folders.clear()
            return
        # The folders are made while the disk is busy with the data.
        sync = partial(files.sync_file_system, self._file_system.fd)
        steps: list[Callable[[], None]] = [sync, self._make_folders]
        parallel_map(lambda step: step(), steps, len(steps))
        while self._deferred:
            checkpoint()
            self._move(*self._deferred.pop())
        sync()

    def _make_folders(self) -> None:
        for folder in sorted({parent_of(path) for _, path in self._deferred}):
            checkpoint()
            self._directory.make_folder(folder)

    def overwrite_durably(self, file: Staged, path: str) -> None:
        assert isinstance(file, StagedFile)
        file.seal(sync=True)
        self._move(file.location, path)
        self._directory.sync([parent_of(path)])

    def seal(self, file: StagedFile) -> None:
        file.seal(sync=self._durable)

    def commit(
        self, name: str, path: str, pieces: Sequence[Data], condition: Condition | None
    ) -> None:
        with self.stage(pieces) as file:
            self.seal(file)
        with locks.changing_name(self._directory, name):
            if condition is not None:
                condition()
            self.replace(file, path)

    def delete(self, name: str, path: str, condition: Condition, *, any_version: bool) -> None:
        # Collection is held off because a delete whose sync fails puts the manifest back.
        with (
            locks.holding_off_collection(self._directory),
            locks.changing_name(self._directory, name),
        ):
            condition()
            self.remove(path)

    def replace(self, file: StagedFile, path: str) -> None:
        """Put a sealed file in the place of another, or fail and leave the other."""
        with self._all_or_nothing(path):
            self._move(file.location, path)

    def remove(self, path: str) -> None:
        with self._all_or_nothing(path):
            os.unlink(self._directory.locate(path))

    @contextmanager
    def _all_or_nothing(self, path: str) -> Iterator[None]:
        if not self._durable:
            yield
            return
        undo = self._prepare_undo(self._directory.locate(path))
        yield
        try:
            with uncancellable():
                self._directory.sync([parent_of(path)])
        except OSError:
            with suppress(OSError):
                undo()
            raise

    def _prepare_undo(self, location: str) -> Callable[[], None]:
        try:
            backup = self._staging.reserve()
        except OSError:
            return lambda: None  # a delete must still work on a full disk
        try:
            os.link(location, backup)
        except FileNotFoundError:
            self._staging.moved_out(backup)
            return lambda: os.unlink(location)
        except OSError:
            return lambda: None
        return lambda: os.rename(backup, location)

    def _move(self, location: str, path: str) -> None:
        self._place(os.rename, location, path)
        self._staging.moved_out(location)

    def _move_unless_present(self, location: str, path: str) -> None:
        """An unsynced file must not replace the copy that a durable writer has just published."""
        try:
            self._place(os.link, location, path)
        except FileExistsError:
            pass
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            with Descriptor(location, os.O_RDONLY) as file:
                file.sync()
            self._move(location, path)

    def _place(self, place: Callable[[str, str], None], location: str, path: str) -> None:
        try:
            place(location, self._directory.locate(path))
        except FileNotFoundError:
            self._directory.make_folder(parent_of(path))
            place(location, self._directory.locate(path))
