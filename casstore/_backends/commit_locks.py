"""A lock on one manifest, for file systems whose `flock` does not reach other hosts.

The lock is a folder that has one subfolder, the holder's. It is taken by renaming such a folder
into place, which the file server refuses while another is there. Nothing releases it when its
holder dies, so a waiter breaks it after a few seconds. That is safe even if the holder is alive,
because the waiter first takes away what the holder's rename needs.
"""

import errno
import os
import time
from contextlib import suppress

from casstore._backends.local import LocalFolder, parent_of
from casstore._backends.staging import is_temporary
from casstore._format.digests import digest_of
from casstore._runtime import files
from casstore._runtime.cancellation import Backoff

PATIENCE_SECONDS = 3.0

_DELETED = "deleted"
_TAKEN = (errno.ENOTEMPTY, errno.EEXIST)
_NO_FOLDER_RENAMES = (errno.ENOSYS, errno.ENOTSUP, errno.EXDEV, errno.EMFILE, errno.EPERM)


def moved_aside(temporary: str) -> str:
    """Return where a waiter that breaks a lock puts the holder's temporary file."""
    folder, _, name = temporary.rpartition("/")
    return f"{folder}/{digest_of(name.encode())[:32]}.tmp"


class CommitLock:
    """`temporary` is the path of the file that will replace the manifest, or None to delete it."""

    def __init__(self, local: LocalFolder, path: str, temporary: str | None) -> None:
        self._local, unique = local, os.urandom(16).hex()
        self._folder = f"locks/commit-{digest_of(path.encode())[:32]}"
        self._draft = f"locks/waiting-{unique}"
        self._holder = unique if temporary is None else temporary.replace("/", "+")
        self.was_taken = False
        self.trash = local.locate(f"{self._folder}/{self._holder}/{_DELETED}")
        """A delete renames the manifest to this location, which exists only for the holder."""

    def take(self, patience: float) -> None:
        """Wait for the lock, and break it if one holder keeps it for `patience` seconds."""
        local, backoff = self._local, Backoff(0.001, 0.05)
        local.make_folder(self._draft)
        local.make_folder(f"{self._draft}/{self._holder}")
        holders, since = list[str](), time.monotonic()
        while True:
            try:
                os.rename(local.locate(self._draft), local.locate(self._folder))
                self.was_taken = True
                return
            except OSError as error:
                if error.errno in _NO_FOLDER_RENAMES:
                    problem = (
                        "The file system has neither locks between hosts nor renames of folders, "
                        "and overwrite=False, if_version= and datasets need one of those"
                    )
                    raise OSError(errno.ENOTSUP, problem, local.root) from None
                # SMB reports a folder that is in the way as EACCES.
                is_denied = not holders and time.monotonic() > since + patience
                if error.errno not in _TAKEN and (error.errno != errno.EACCES or is_denied):
                    raise
            local.refresh("locks")
            if (found := [entry.name for entry in local.entries(self._folder)]) != holders:
                holders, since = found, time.monotonic()
            if not holders or time.monotonic() > since + patience:
                self._break(holders)
            backoff.sleep()

    def _break(self, holders: list[str]) -> None:
        locate = self._local.locate
        for holder in holders:
            if is_temporary(temporary := holder.replace("+", "/")):
                self._local.refresh("tmp")
                self._local.refresh(parent_of(temporary))
                with suppress(FileNotFoundError):
                    os.rename(locate(temporary), locate(moved_aside(temporary)))
            try:
                self._remove(f"{self._folder}/{holder}")
            except OSError as error:
                if error.errno not in (*_TAKEN, errno.ENOENT, errno.ESTALE):
                    raise
        with suppress(OSError):  # it is not empty if another waiter has taken it
            os.rmdir(locate(self._folder))

    def is_broken(self) -> bool:
        self._local.refresh(self._folder)
        return all(entry.name != self._holder for entry in self._local.entries(self._folder))

    def release(self) -> None:
        folder = self._folder if self.was_taken else self._draft
        with suppress(OSError):
            try:
                self._remove(f"{folder}/{self._holder}")
            finally:
                os.rmdir(self._local.locate(folder))

    def _remove(self, holder: str) -> None:
        files.remove_if_present(self._local.locate(f"{holder}/{_DELETED}"))
        os.rmdir(self._local.locate(holder))
