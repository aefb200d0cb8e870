"""Checks zip archives, which `.npz` files and the files of `torch.save` are."""

import errno
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from casstore._core import check_cancelled, cpu_concurrency, parallel_map
from casstore.errors import CasStoreError, FormatError

_END = b"PK\5\6"
MAGIC = (b"PK\3\4", _END)
_END_BYTES = 22
_PIECE_BYTES = 1 << 20
_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)


@contextmanager
def reporting_zip_errors(label: object) -> Iterator[None]:
    try:
        yield
    except CasStoreError:
        raise
    except (*_ERRORS, ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise FormatError(f"{label} is a truncated or damaged zip archive: {error}") from None


def check_crcs(source: Path | IO[bytes], label: str) -> None:
    """Read every member, and raise if one fails its CRC. `torch.load` does not check them."""

    def check(member: zipfile.ZipInfo) -> None:
        with archive.open(member) as file:
            while file.read(_PIECE_BYTES):
                check_cancelled()

    with reporting_zip_errors(label), zipfile.ZipFile(source) as archive:
        # After `set_crc32_options(False)`, torch writes zeros.
        if any(member.CRC for member in archive.infolist()):
            parallel_map(check, archive.infolist(), cpu_concurrency())


def follows_other_data(archive: zipfile.ZipFile) -> bool:
    """Return whether the file has data before the archive. Readers find only the last archive."""
    offsets = [member.header_offset for member in archive.infolist()]
    return min(offsets, default=archive.start_dir) > 0


def refuse_trailing_data(archive: zipfile.ZipFile, path: Path) -> None:
    with path.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - 2 * _PIECE_BYTES, archive.start_dir))
        tail = file.read()
    if (extra := len(tail) - tail.rfind(_END) - _END_BYTES - len(archive.comment)) > 0:
        raise trailing_data_error(path, extra)


def trailing_data_error(path: Path, extra: int) -> FormatError:
    return FormatError(
        f"{path} has {extra:,} bytes after the end of its content: it may hold several saves, "
        "or come from a download that was resumed at the wrong place"
    )
