"""System calls on single files, with short reads and writes handled."""

import ctypes
import errno
import fcntl
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self, TypeVar

from casstore._runtime import page_cache
from casstore._runtime.memory import HUGE_PAGE, Data, Memory, as_memory, blank_bytes, libc
from casstore.errors import CorruptError

R = TypeVar("R")

_STALE_TRIES = 100
_WRITEV_BUFFERS = 512
_ONE_READ_BYTES = 1 << 20
_CLOCK_TICK_NS = 20_000_000
_HANDLE_BYTES = 128
_RENAME_EXCHANGE = 2
_AT_FDCWD, _AT_HANDLE_FID, _AT_SYMLINK_FOLLOW = -100, 0x200, 0x400


class _Disarmed:
    __slots__ = ("fd",)
    fd: int


class _Armed(_Disarmed):
    __slots__ = ()

    # The defaults keep references, because at exit the module's globals may be cleared first.
    def __del__(self, close: Callable[[int], None] = os.close, failure: Any = OSError) -> None:
        try:  # noqa: SIM105
            close(self.fd)
        except failure:
            pass


class Descriptor:
    """A file descriptor that is closed when it is dropped, so that Ctrl-C cannot leak it.

    Python discards a Ctrl-C that arrives during a finaliser. To keep that rare, the finaliser
    belongs to a guard object, whose class has `__del__` only while the file is open.
    """

    fd = -1

    def __init__(self, path: str, flags: int) -> None:
        self._guard = guard = _Disarmed()
        # A signal handler can run between a call and its assignment, but not after an unpacking.
        (guard.fd,) = map(os.open, (path,), (flags,), (0o666,))
        guard.__class__ = _Armed
        self.fd = guard.fd

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            self._guard.__class__ = _Disarmed
            os.close(fd)

    def release(self) -> None:
        """Close the file and ignore errors. Use `close` where an error could mean lost data."""
        try:  # noqa: SIM105 - this runs for every small read, and `suppress` is slower
            self.close()
        except OSError:
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def sync(self) -> None:
        sync_descriptor(self.fd)


def sync_descriptor(fd: int) -> None:
    if sys.platform == "darwin":
        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # on macOS, fsync does not flush the drive's cache
    else:
        os.fsync(fd)


class Readable:
    """One version of a file, which many threads may read. The defaults suit a remote file."""

    label: str
    """The file's name in error messages."""
    size: int
    local_path: str | None = None
    is_intact: bool | None = None
    """True if the back end proves that casstore wrote these bytes. False if they are suspect."""

    def read(self, offset: int, size: int) -> bytes:
        raise NotImplementedError

    def read_into(self, out: Memory, offset: int) -> None:
        raise NotImplementedError

    def prefetch(self) -> None:
        """Start reading the whole file into the page cache."""

    def sync(self) -> None:
        """Make the content durable."""

    def mark_damaged(self) -> None:
        """Record that the content is damaged, so that it is fetched or written again."""

    def release(self) -> None:
        """Close the file."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class File(Descriptor, Readable):
    """A local file, open for reading."""

    may_be_cold = False
    """Whether a large read should query the page cache first, and prefetch the missing pages."""

    def __init__(self, path: str, label: str) -> None:
        super().__init__(path, os.O_RDONLY)
        self.label, self.local_path = label, path
        try:
            self._opened_at = time.time_ns()
            self.status = os.fstat(self.fd)
            self.size = self.status.st_size
        except BaseException:
            self.release()
            raise

    @property
    def was_settled(self) -> bool:
        return was_settled(self.status.st_mtime_ns, self._opened_at)

    def read(self, offset: int, size: int) -> bytes:
        if size <= _ONE_READ_BYTES and len(data := os.pread(self.fd, size, offset)) == size:
            return data
        memory, as_bytes = blank_bytes(size)
        self.read_into(memory, offset)
        del memory
        return as_bytes()

    def prefetch(self) -> None:
        page_cache.read_ahead(self.fd, self.size)

    def read_into(self, out: Memory, offset: int) -> None:
        if (count := read_exactly(self.fd, out, offset)) < out.size:
            raise CorruptError(f"{self.label} is cut short at byte {offset + count:,}")


def was_settled(written_at_ns: int, seen_at_ns: int) -> bool:
    """Return whether a file was old enough when seen that a later write must change its mtime.

    File times come from a coarse clock, so two writes within one tick get the same time.
    """
    return seen_at_ns - written_at_ns > _CLOCK_TICK_NS


def read_exactly(fd: int, out: Memory, offset: int) -> int:
    """Fill `out` from a file, and return the byte count. It is short only if the file ends."""
    done = 0
    while done < out.size:
        if hasattr(os, "preadv"):
            count = os.preadv(fd, [out.data[done:]], offset + done)
        else:
            count = len(data := os.pread(fd, min(out.size - done, HUGE_PAGE), offset + done))
            out[done : done + count] = as_memory(data)
        if count == 0:
            break
        done += count
    return done


def descriptor_path(fd: int) -> str:
    return f"/proc/self/fd/{fd}" if sys.platform == "linux" else f"/dev/fd/{fd}"


def anonymous_file() -> int:
    """Open a file that has no name. It is kept in memory if the system supports that."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("casstore")
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def mark_used(file: int | str) -> None:
    """Set a file's modification time to now, if that is allowed."""
    now = time.time()  # the kernel's clock is too coarse to order uses in quick succession
    try:
        # With an access time in the future, the next read does not have to update it.
        os.utime(file, (now + 1, now))
    except OSError:
        with suppress(OSError):
            os.utime(file)  # on another user's file, only the kernel's time may be set


def write_all(fd: int, pieces: Sequence[Data]) -> None:
    views = [memoryview(piece) for piece in pieces if len(piece)]
    done = 0
    while done < len(views):
        count = os.writev(fd, views[done : done + _WRITEV_BUFFERS])
        if count == 0:
            raise OSError(errno.EIO, "The file system accepted no bytes of a write")
        while done < len(views) and count >= len(views[done]):
            count -= len(views[done])
            done += 1
        if count:
            views[done] = views[done][count:]


def sync_path(path: str) -> None:
    """Sync a file or a folder."""
    with Descriptor(path, os.O_RDONLY) as file:
        try:
            file.sync()
        except OSError as error:
            # Some network file systems cannot sync a folder. Their renames are synchronous.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not os.path.isdir(path):
                raise


def identity_of(folder: str) -> bytes | None:
    """Return a folder's file handle, which differs from that of any later folder at its path.

    An inode number is not enough, because it can be reused. The result is empty if the folder does
    not exist, and None if the system provides no handles.
    """
    if not hasattr(libc, "name_to_handle_at"):
        return None if os.path.exists(folder) else b""
    handle, mount = (ctypes.c_uint32 * (2 + _HANDLE_BYTES // 4))(), ctypes.byref(ctypes.c_int())
    # overlayfs returns a handle only with AT_HANDLE_FID.
    for flags in (_AT_SYMLINK_FOLLOW, _AT_SYMLINK_FOLLOW | _AT_HANDLE_FID):
        handle[0] = _HANDLE_BYTES
        if not libc.name_to_handle_at(_AT_FDCWD, os.fsencode(folder), handle, mount, flags):
            return bytes(handle)[8 : 8 + handle[0]]
        if ctypes.get_errno() == errno.ENOENT:
            return b""
    return None


def again_if_stale(read: Callable[[], R]) -> R:
    """Call `read`, which opens a file, again if another host replaces or removes it meanwhile.

    An NFS server does not keep an open file, so the next read of it fails with `ESTALE`.
    """
    for _ in range(_STALE_TRIES):
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return read()


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def sync_file_system(fd: int) -> None:
    """Sync the whole file system. Raise any write error since `fd` was opened."""
    if libc.syncfs(fd) != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def exchange(first: str, second: str) -> bool:
    """Swap two paths atomically. Return False if the system or the file system cannot."""
    if not hasattr(libc, "renameat2"):
        return False
    paths = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    if not libc.renameat2(*paths, _RENAME_EXCHANGE):
        return True
    if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code), second)


def remove_if_present(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def discard(path: str) -> None:
    """Remove a temporary file. Ignore errors, which would hide the one that is being handled."""
    for _ in range(2):
        with suppress(OSError):
            remove_if_present(path)
            return
