"""The plain data that goes into the engine and comes out of it.

`native/src/bindings/jobs.rs` reads these by position, so the order of the fields matters.
"""

import copy
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Literal, NamedTuple, TypeAlias

from casstore._format.chunks import Chunk
from casstore._format.frames import Index
from casstore._format.slices import Cut
from casstore._runtime.memory import Data, Memory

Failure: TypeAlias = OSError | str
"""Why a job failed. Text means damage, and completes a sentence whose subject is the file."""


class Folder(NamedTuple):
    """A tree of objects in a directory, such as `chunks/`. The engine opens its files itself."""

    path: str
    may_be_cold: bool
    """Whether to query the page cache before reading a file, and prefetch the missing pages."""


class OpenFile(NamedTuple):
    """An object that the caller has opened, and whose size and index it has checked."""

    data: int | Data
    """A file descriptor, or the bytes of the file from `offset` on."""
    frames: Index | None = None
    """The index, if the file is compressed."""
    offset: int = 0
    may_be_cold: bool = False


Files: TypeAlias = Folder | dict[str, OpenFile]
"""Where a batch finds its objects. A dict is by digest, and holds packs as checked bytes."""


class Check(IntEnum):
    NOTHING = 0
    CHECKSUMS = 1
    """The checksums of the blocks that are read. If those fail or are absent, the digest."""
    DIGEST = 2
    """The digest, for which all of the chunk is read."""
    FRAMES = 3
    """Only the hashes of the compressed frames that are read."""


class Destination(IntEnum):
    EXISTING = 0
    FRESH = 1
    """Memory that has just been allocated, and so may still be given huge pages."""
    RESERVED = 2
    """Pages from `mappings.reserve`. The file of a whole raw chunk is mapped over them."""


class Read(NamedTuple):
    """Fill `out` with bytes `start` to `stop` of a chunk, or with the `cuts` that lie in those."""

    chunk: Chunk
    out: Memory
    start: int
    stop: int
    cuts: Sequence[Cut] | None = None
    applied: int | None = None
    """If `out` holds an earlier version of the chunk, the number of patches applied to it."""

    @classmethod
    def whole(cls, chunk: Chunk, out: Memory, applied: int | None = None) -> "Read":
        return cls(chunk, out, 0, chunk.size, None, applied)


class PackFile(NamedTuple):
    """An open, uncompressed pack of a dataset, with its checked index."""

    fd: int
    size: int
    entries: bytes
    checksums: bytes
    """Without them, records are checked by their digests."""
    verify: bool


class Stack(NamedTuple):
    """Read records of one layout, and copy the same parts of each into its row of some arrays."""

    packs: Sequence[PackFile | None]
    """The pack of each row's record, or None to leave the row as it is."""
    positions: Sequence[int]
    starts: Sequence[int]
    """Where each part starts in a record. The parts are in order, and do not overlap."""
    outs: Sequence[Memory]
    """The memory for each part, which has one row for each record."""
    rest_from: int
    """The bytes of each record from here on are returned. No part may reach past this."""


class Verify(NamedTuple):
    """Check every byte of one file: its index, its frames, and its content against the digest."""

    file: str | OpenFile
    """A path, whose suffix gives the encoding, or an open file."""
    digest: str
    size: int | None
    """The size that the content must have. An open file needs one."""
    original: tuple[Memory, bytes] | None = None
    """The memory that the digest was made from, and its checksums at that time. An engine may
    compare the file with both, which is faster than the digest."""


class Encoded(NamedTuple):
    """A run of compressed frames, and their entries for the index."""

    frames: Data
    entries: bytes

    @property
    def size(self) -> int:
        return len(self.frames) + len(self.entries)


class FileOptions(NamedTuple):
    sync: bool = False
    direct_from_bytes: int | None = None
    """The size from which a file may bypass the page cache. None means that it never does."""
    shared: bool = False
    """Whether the group may read and write it, whatever the umask."""
    stamp: bool = False
    """Whether to set a precise modification time, so that any later write changes it."""


class Write(NamedTuple):
    """Copy and hash content that may be changing, and write the copy to a new file."""

    content: Memory
    width: int | None
    """The size of each number in bytes, or None for bytes of unknown kind."""
    location: str
    unless: str | None = None
    """Write no file if the content has this digest."""


class Written(NamedTuple):
    chunk: Chunk
    suffix: str | None
    """The suffix for the file's encoding, or None if no file was written."""


class Diff(NamedTuple):
    """Encode the patch between two versions of a chunk, each stored or in memory."""

    old: Chunk | Memory
    new: Chunk | Memory
    width: int
    limit: int
    """The most bytes that the patch may have."""
    is_live: bool = False
    """Whether `new` is memory that may be changing, and so must be copied and hashed first."""


class Diffed(NamedTuple):
    chunk: Chunk | None
    """The hashes of live content."""
    patch: bytes | None
    """None if it would exceed the limit, and empty if the versions are equal."""


class Status(NamedTuple):
    """The fields of `os.stat_result` that casstore uses."""

    st_mode: int
    st_dev: int
    st_ino: int
    st_size: int
    st_mtime_ns: int
    st_ctime_ns: int


FileCall: TypeAlias = (
    tuple[Literal["status", "identify", "unlink", "sync"], str]
    | tuple[Literal["rename", "link"], str, str]
    | tuple[Literal["make_folder"], str, bool]
    | tuple[Literal["create"], str, Sequence[Data], FileOptions]
    | tuple[Literal["sync_file_system"], int]
    | tuple[Literal["fetch"], int, int]
)
"""An operation on a file or folder, with its arguments.

| Name | Does | Result |
|---|---|---|
| `status` | `lstat` | A `Status`, or None if nothing is there |
| `identify` | Gets the file handle | Empty if nothing is there, and None if unsupported |
| `create` | Writes a new file from pieces, and closes it | |
| `make_folder` | `mkdir`. The flag shares the folder with the group. | |
| `rename`, `link`, `unlink` | Those calls | |
| `sync`, `sync_file_system` | `fsync` of a file or folder, and `syncfs` of a descriptor | |
| `fetch` | Asks for a descriptor's first bytes in the page cache, in huge pages if possible | |

`make_folder` and `link` ignore an existing target, and `unlink` ignores a missing file.
"""

Answer: TypeAlias = Status | bytes | OSError | None


def raise_errors(results: Iterable[object]) -> None:
    """Raise the first `OSError` among the results of jobs."""
    for result in results:
        if isinstance(result, OSError):
            # A copy, because the results would form a cycle with the traceback. That would keep
            # the caller's arrays alive until the next garbage collection.
            raise copy.copy(result)
