"""System calls on single files, with short reads and writes handled."""

import ctypes
import errno
import fcntl
import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from casstore._runtime.memory import Data, Memory, as_memory, blank_bytes, libc
from casstore._storage import page_cache
from casstore.errors import CorruptError

_WRITEV_BUFFERS = 512
_ONE_READ_BYTES = 1 << 20


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


class _Disarmed:
    __slots__ = ("fd",)
    fd: int


class _Armed(_Disarmed):
    __slots__ = ()

    def __del__(self) -> None:
        with suppress(OSError):
            os.close(self.fd)


class Descriptor:
    """Owns a file descriptor. Dropping it closes it, so Ctrl-C at a bad moment leaks nothing.

    Python discards a Ctrl-C that arrives during a finaliser, so one is armed only while it is open.
    """

    fd = -1

    def __init__(self, path: str, flags: int) -> None:
        self._guard = guard = _Disarmed()
        # After a call, a signal handler may run before the assignment. After unpacking it cannot.
        (guard.fd,) = map(os.open, (path,), (flags,), (0o666,))
        guard.__class__ = _Armed
        self.fd = guard.fd

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            self._guard.__class__ = _Disarmed
            os.close(fd)

    def release(self) -> None:
        """Close, where a failure to close can lose nothing."""
        try:  # noqa: SIM105 - this runs for every small read, and `suppress` is slower
            self.close()
        except OSError:
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def sync(self) -> None:
        if sys.platform == "darwin":
            fcntl.fcntl(self.fd, fcntl.F_FULLFSYNC)  # its fsync stops at the drive's cache
        else:
            os.fsync(self.fd)


class File(Descriptor):
    """A file open for reading. `label` is what errors call it."""

    vouched_for = False
    on_block_device = False

    def __init__(self, path: str, label: str) -> None:
        super().__init__(path, os.O_RDONLY)
        self.label = label
        try:
            self.size = os.fstat(self.fd).st_size
        except BaseException:
            self.release()
            raise

    def read(self, offset: int, size: int) -> bytes:
        if size <= _ONE_READ_BYTES and len(data := os.pread(self.fd, size, offset)) == size:
            return data
        memory, as_bytes = blank_bytes(size)
        self.read_into(memory, offset)
        del memory
        return as_bytes()

    def prefetch(self) -> None:
        """Have the whole file brought into the page cache."""
        if self.on_block_device:
            page_cache.fetch(self.fd, 0, self.size)
        if page_cache.cached_bytes(self.fd, 0, self.size) == 0:
            with suppress(OSError):
                os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_WILLNEED)

    def read_into(self, out: Memory, offset: int) -> None:
        view = out.data
        if out.size >= page_cache.LARGE_BYTES:
            if self.on_block_device:
                page_cache.fetch(self.fd, offset, out.size)
            if page_cache.copies_slowly(out, offset):
                count = page_cache.read_shifted(self.fd, out, offset)
                view, offset = view[count:], offset + count
        while view:
            count = os.preadv(self.fd, [view], offset)
            if count == 0:
                raise CorruptError(f"{self.label} is cut short at byte {offset:,}")
            view, offset = view[count:], offset + count


class InMemory:
    """Bytes that stand in for a file."""

    vouched_for = False

    def __init__(self, data: bytes, label: str) -> None:
        self._data = memoryview(data)
        self.label, self.size = label, len(data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def release(self) -> None:
        pass

    def read(self, offset: int, size: int) -> bytes:
        return bytes(self._data[offset : offset + size])

    def read_into(self, out: Memory, offset: int) -> None:
        out[:] = as_memory(self._data[offset : offset + out.size])


def write_all(fd: int, pieces: Sequence[Data]) -> None:
    views = [memoryview(piece) for piece in pieces if len(piece)]
    done = 0
    while done < len(views):
        count = os.writev(fd, views[done : done + _WRITEV_BUFFERS])
        if count == 0:
            raise OSError(errno.EIO, "the file system accepted no bytes")
        while done < len(views) and count >= len(views[done]):
            count -= len(views[done])
            done += 1
        if count:
            views[done] = views[done][count:]


def sync_folder(path: str) -> None:
    with Descriptor(path, os.O_RDONLY | os.O_DIRECTORY) as folder:
        try:
            folder.sync()
        except OSError as error:
            # Some network file systems cannot sync a folder. Their renames are synchronous.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise


def sync_file_system(fd: int) -> None:
    """Reports the write errors that happened since `fd` was opened."""
    if libc.syncfs(fd) != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def remove_if_present(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def discard(path: str) -> None:
    """Remove a temporary file without hiding the error that made it useless."""
    for _ in range(2):
        with suppress(OSError):
            remove_if_present(path)
            return


_OPENAT2 = 437
_AT_FDCWD = -100
_RESOLVE_CACHED = 0x20
_HAS_OPENAT2 = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
_OPEN_CACHED = (ctypes.c_uint64 * 3)(os.O_RDONLY | os.O_CLOEXEC, 0, _RESOLVE_CACHED)
_OPEN_HOW_BYTES = ctypes.sizeof(_OPEN_CACHED)
_openat2 = ctypes.CFUNCTYPE(
    ctypes.c_long, ctypes.c_long, ctypes.c_long, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t
)(("syscall", libc))


def read_if_cached(path: str, max_bytes: int) -> bytes | None:
    """A small file's content, if the kernel can give it without waiting for the disk."""
    if not _HAS_OPENAT2:
        return None
    fd = _openat2(_OPENAT2, _AT_FDCWD, os.fsencode(path), _OPEN_CACHED, _OPEN_HOW_BYTES)
    if fd < 0:
        return None
    try:
        size = os.lseek(fd, 0, os.SEEK_END)
        if size > max_bytes:
            return None
        content = bytearray(size)
        return bytes(content) if os.preadv(fd, [content], 0, os.RWF_NOWAIT) == size else None
    except OSError:
        return None
    finally:
        os.close(fd)
