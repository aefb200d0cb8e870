"""The file that `casstore://` returns for writing."""

import errno
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from casstore import Store, StoredFile
from casstore._core import FileUpload, Repository
from casstore.errors import ConflictError

_COPY_BYTES = 4 << 20


class _Sink(io.RawIOBase):
    """Passes writes to an upload. Closing it does nothing to the upload."""

    def __init__(self, upload: FileUpload) -> None:
        self._upload = upload
        self.is_discarded = False

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._upload.size

    def write(self, data: Any, /) -> int:
        if self.is_discarded:  # a compressor writes its end even when it is dropped
            return memoryview(data).nbytes
        before = self._upload.size
        for chunk in self._upload.gather(data):
            self._upload.write(chunk)
        return self._upload.size - before


class NewFile(io.BufferedIOBase):
    """A file that is being written. It appears when it is closed, unless writing has failed."""

    def __init__(
        self, store: Store, name: str, mode: str, meta: Any, version: str | None, autocommit: bool
    ) -> None:
        self._is_finished = True  # for `__del__`, if this raises
        self.path, self.mode, self._autocommit = name, mode, autocommit
        self._store, self._repository = store, Repository.of(store)
        condition = mode == "wb" or version is not None, version
        self._upload = FileUpload(self._repository, name, meta, condition)
        self._sink = _Sink(self._upload)
        self._out: Any = self._sink
        self._position = 0
        self._failure: str | None = None
        self._is_finished = False
        # The errors that were being handled already say nothing about this file.
        self._earlier_errors = list(_errors_in_progress())

    def copy(self, old: StoredFile) -> None:
        try:
            while piece := old.read(_COPY_BYTES):
                self.write(piece)
        except BaseException:
            self.discard()
            raise

    def encoded_by(self, encode: Callable[..., Any] | None) -> "NewFile":
        if encode is not None:
            self._out = encode(self._out, mode="w")
        return self

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any, /) -> int:
        if self.closed:
            raise ValueError(f"the file {self.path!r} is closed")
        size = memoryview(data).nbytes
        if self._failure is not None:
            raise OSError(errno.ECANCELED, f"The file is not saved: {self._failure}", self.path)
        self._failure = "an earlier write to it has failed"
        self._out.write(data)
        self._failure, self._position = None, self._position + size
        return size

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self._close()
        else:
            self.discard()

    def close(self) -> None:
        """Save the file, unless it is being closed because of an error.

        Text wrappers, pandas and `fsspec.open` call this even when their block has raised.
        """
        error = sys.exception()
        if not self.closed and error is not None and error not in self._earlier_errors:
            self.discard()
            error.add_note(f"{self.path!r} is not saved, because it was closed after this error")
            raise error  # an `except` block that closes the file must not think that it is saved
        self._close()

    def _close(self) -> None:
        if self.closed:
            return
        try:
            if self._failure is not None:
                raise OSError(errno.ECANCELED, f"The file is not saved: {self._failure}", self.path)
            self._out.close()
            self._upload.finish()
        except BaseException:
            self.discard()
            raise
        super().close()
        if self._autocommit:
            self.commit()

    def commit(self) -> None:
        """Make the file appear. In a transaction, fsspec calls this at its end."""
        self._close()
        if self._is_finished:
            return
        try:
            with self._repository.ticket(self.path) as ticket:
                self._upload.commit(ticket)
        except ConflictError:
            if self.mode == "xb" and self._store.exists(self.path):
                raise exists_error(self.path) from None
            raise
        finally:
            self.discard()

    def discard(self) -> None:
        self._abandon()
        self._upload.close()

    def _abandon(self) -> None:
        self._is_finished = self._sink.is_discarded = True
        super().close()

    def __del__(self) -> None:
        if not self._is_finished:
            self._abandon()  # a finaliser must not wait, and a dropped upload cleans up by itself
            message = f"{self.path!r} is not saved, because it was never closed"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _dealloc_warn(self, wrapper: object) -> None:
        """Discard the file. A text wrapper calls this if it is dropped without being closed."""
        if not self.closed:
            self.__del__()


def _errors_in_progress() -> Iterator[BaseException]:
    error = sys.exception()
    while error is not None:
        yield error
        error = error.__context__


def exists_error(name: str) -> FileExistsError:
    return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), name)
