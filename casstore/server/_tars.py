"""Saves the members of an uploaded tar file. These functions block."""

import io
import os
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from casstore import Store
from casstore._core import FileSource, Repository, check_cancelled, check_name, parallel_map
from casstore.server._protocol import BadRequestError, quoted
from casstore.server._requests import path_to_name

MAX_MEMBERS = 100_000
_MAX_HEADER_BYTES = 16 << 10
_MAX_GLOBAL_ENTRIES = 16
_MAX_GLOBAL_CHARACTERS = 1024
_READ_BYTES = 1 << 20


def save_members(store: Store, location: str, prefix: str, *, overwrite: bool) -> None:
    """Validate every member of a tar file, then save each straight from the file."""
    size = os.path.getsize(location)
    # MLFS's own client leaves out the last member's padding, and the blocks that end a tar.
    os.truncate(location, size + -size % tarfile.BLOCKSIZE + 2 * tarfile.BLOCKSIZE)
    members, status = _list_members(location, size), os.stat(location)
    prefix = path_to_name(prefix) and f"{path_to_name(prefix)}/"
    for path in members:
        Repository.of(store).check_condition(check_name(prefix + path), overwrite)

    def save_member(path: str) -> None:
        offset, size = members[path]
        source = FileSource(size, Path(location), offset, status)
        store.save(prefix + path, source, overwrite=overwrite)

    parallel_map(save_member, list(members))


class _BoundedReader(io.FileIO):
    """A file that refuses to read more than `budget`, since `tarfile` loads headers of any size."""

    budget = _MAX_HEADER_BYTES

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= self.budget:
            raise ValueError(
                f"the headers of a member are too large: the limit is {_MAX_HEADER_BYTES:,} bytes"
            )
        self.budget -= size
        return super().read(size)


def _list_members(location: str, size: int) -> dict[str, tuple[int, int]]:
    """Return each member's offset and size. If a path repeats, the last wins, as in `tar`."""
    members = {}
    with _BoundedReader(location) as file:
        try:
            archive = tarfile.TarFile(fileobj=file, encoding="utf-8")
            for member in _members_of(archive, file):
                if not member.isdir():
                    path = _member_path(member, min(size, archive.offset))
                    members[path] = member.offset_data, member.size
        except (tarfile.TarError, ValueError, LookupError, OverflowError) as error:
            raise BadRequestError(f"the tar is invalid: {error}") from None
    with open(location, "rb") as rest:
        rest.seek(archive.offset)  # `tarfile` mistakes a damaged header for the end
        while piece := rest.read(_READ_BYTES):
            if piece.strip(b"\0"):
                raise BadRequestError(f"the tar is damaged from byte {archive.offset:,} on")
    return members


def _members_of(archive: tarfile.TarFile, file: _BoundedReader) -> Iterator[tarfile.TarInfo]:
    """Yield the members, in time and memory that are proportional to the tar's size."""
    for _ in range(MAX_MEMBERS + 1):
        check_cancelled()
        file.budget = _MAX_HEADER_BYTES + 1  # `tarfile` also reads the byte before a header
        if (member := archive.next()) is None:
            return
        archive.members.clear()  # type: ignore[attr-defined]
        shared = archive.pax_headers  # these are copied for every member
        characters = sum(len(key) + len(value) for key, value in shared.items())
        if len(shared) > _MAX_GLOBAL_ENTRIES or characters > _MAX_GLOBAL_CHARACTERS:
            raise ValueError(
                f"its global headers are too large: the limit is {_MAX_GLOBAL_ENTRIES} entries, "
                f"with {_MAX_GLOBAL_CHARACTERS:,} characters in all"
            )
        yield member
    raise ValueError(f"it has more than the limit of {MAX_MEMBERS:,} members")


def _member_path(member: tarfile.TarInfo, end: int) -> str:
    """Validate a member whose data must stop by `end`, and return its path."""
    if not member.isreg() or member.issparse():
        raise ValueError(f"{quoted(member.name)} is a link, a device or a sparse file")
    if not 0 <= member.size <= end - member.offset_data:
        raise ValueError(f"{quoted(member.name)} is truncated")
    with suppress(UnicodeError):
        if (path := path_to_name(member.name)).encode():
            return check_name(path)
    raise ValueError(f"the name {quoted(member.name)} is empty, or is not UTF-8")
