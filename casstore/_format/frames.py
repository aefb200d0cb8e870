"""The layout of a compressed file: independent zstd frames, then an index in a skippable frame.

The content is cut into blocks of `width * frame_bytes`. Each block becomes `width` frames, one for
each byte plane. A frame is either shorter than its content, or verbatim.
"""

import struct
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from casstore._format import digests, limits
from casstore._format.digests import DIGEST_BYTES
from casstore._runtime.memory import Data
from casstore.errors import CorruptError, FormatError

FRAME_BYTES = 128 << 10
HASH_BYTES = 16
WIDTHS = (1, 2, 4, 8)

_ZSTD_CODEC = 1
_WORTH_KEEPING = 0.99
_INDEX_GUESS_BYTES = 4096
_SKIPPABLE = struct.Struct("<II")
_SKIPPABLE_MAGIC = 0x184D2A5C
_ENTRY = np.dtype([("size", "<u4"), ("hash", "u1", HASH_BYTES)])
_DESCRIPTION = struct.Struct("<32sQIHH")  # raw digest, raw size, frame bytes, width, codec
# The same in every format, so that damage can be told from a newer format.
_TRAILER = struct.Struct("<I32s")  # bytes of the skippable frame, checksum of the rest of it
_VERBATIM = struct.Struct("<IBI")  # magic, "one segment, 4-byte size", size; a raw block follows

TRAILER_BYTES = _TRAILER.size
VERBATIM_HEADER_BYTES = _VERBATIM.size + 3
INDEX_FIXED_BYTES = _SKIPPABLE.size + _DESCRIPTION.size + _TRAILER.size
_MIN_FRAME_BYTES = 16 << 10
_MAX_INDEX_BYTES = INDEX_FIXED_BYTES + _ENTRY.itemsize * (limits.DECODED_BYTES // FRAME_BYTES)


@dataclass(frozen=True, slots=True)
class Index:
    digest: str
    size: int
    width: int
    frame_bytes: int
    offsets: NDArray[np.int64]
    """Where each frame starts, and where the last one ends."""
    entries: Data
    """The size and the hash of each frame."""

    @property
    def block_bytes(self) -> int:
        return self.width * self.frame_bytes

    def entry(self, number: int) -> tuple[int, bytes]:
        """Return the size and the hash of a frame."""
        entry = bytes(self.entries[number * _ENTRY.itemsize :][: _ENTRY.itemsize])
        return int.from_bytes(entry[:4], "little"), entry[4:]

    def span_of(self, start: int, stop: int) -> tuple[int, int]:
        """Return where in the file the frames lie that hold these bytes of the content."""
        first, last = start // self.block_bytes, -(-stop // self.block_bytes)
        return int(self.offsets[first * self.width]), int(self.offsets[last * self.width])


class _File(Protocol):
    label: str
    size: int

    def read(self, offset: int, size: int) -> bytes: ...


def verbatim_header(size: int) -> bytes:
    """What makes `size` bytes a zstd frame."""
    last_raw_block = size << 3 | 1
    return _VERBATIM.pack(0xFD2FB528, 0xA0, size) + last_raw_block.to_bytes(3, "little")


def frame_hash(frame: Data) -> bytes:
    return blake3(frame).digest(HASH_BYTES)


def encode_entry(frame: Data) -> bytes:
    return len(frame).to_bytes(4, "little") + frame_hash(frame)


def is_worth_keeping(encoded_bytes: int, size: int) -> bool:
    """Whether frames and entries of this size are clearly smaller than their content."""
    return encoded_bytes + INDEX_FIXED_BYTES < _WORTH_KEEPING * size


def file_of(
    content: Data, digest: str, width: int | None, encoded: tuple[Data, Data] | None
) -> tuple[list[Data], str]:
    """Return the pieces of an object's file, and its suffix. `encoded` has frames and entries."""
    if encoded is None or not is_worth_keeping(sum(map(len, encoded)), len(content)):
        return [content], digests.RAW
    index = encode_index(encoded[1], digest, len(content), width or 1)
    return [encoded[0], index], digests.ZSTD if width in (None, 1) else digests.PLANES


def encode_index(entries: Data, digest: str, size: int, width: int) -> bytes:
    total = INDEX_FIXED_BYTES + len(entries)
    covered = b"".join(
        (
            _SKIPPABLE.pack(_SKIPPABLE_MAGIC, total - _SKIPPABLE.size),
            entries,
            _DESCRIPTION.pack(bytes.fromhex(digest), size, FRAME_BYTES, width, _ZSTD_CODEC),
            total.to_bytes(4, "little"),
        )
    )
    return covered + blake3(covered).digest()


def read_index(file: _File, digest: str, suffix: str) -> Index | None:
    """Read and check the index of an object's file. A raw file has none."""
    if suffix == digests.RAW:
        return None
    guess = min(file.size, _INDEX_GUESS_BYTES)
    end = file.read(file.size - guess, guess)
    size = index_size(end, file.size, file.label)
    data = end[-size:] if size <= guess else file.read(file.size - size, size)
    index = decode_index(data, file.size, file.label)
    if index.digest != digest or (index.width == 1) != (suffix == digests.ZSTD):
        raise CorruptError(f"{file.label} holds other content than its name says")
    return index


def index_size(end: bytes, file_size: int, path: str) -> int:
    """How much to read for `decode_index`, given the last `TRAILER_BYTES` or more of the file."""
    size = _TRAILER.unpack(end[-TRAILER_BYTES:])[0] if len(end) >= TRAILER_BYTES else 0
    if not INDEX_FIXED_BYTES <= size <= min(file_size, _MAX_INDEX_BYTES):
        raise CorruptError(f"{path} is cut short, or its index is damaged")
    return int(size)


def decode_index(data: bytes, file_size: int, path: str) -> Index:
    if blake3(memoryview(data)[:-DIGEST_BYTES]).digest() != data[-DIGEST_BYTES:]:
        raise CorruptError(f"the index of {path} does not match its checksum")
    description_at = len(data) - _TRAILER.size - _DESCRIPTION.size
    digest, size, frame_bytes, width, codec = _DESCRIPTION.unpack_from(data, description_at)
    if codec != _ZSTD_CODEC:
        raise FormatError(f"{path} uses codec {codec}, which needs a newer casstore")
    limits.enforce(f"the decoded size of {path}", size, limits.DECODED_BYTES)
    malformed = CorruptError(f"the index of {path} does not describe the file")
    if width not in WIDTHS or size % width or not _MIN_FRAME_BYTES <= frame_bytes <= FRAME_BYTES:
        raise malformed
    count = -(-size // (width * frame_bytes)) * width
    if len(data) != INDEX_FIXED_BYTES + count * _ENTRY.itemsize:
        raise malformed
    entries = memoryview(data)[_SKIPPABLE.size : description_at]
    stored_sizes = np.frombuffer(entries, _ENTRY)["size"]
    offsets = np.zeros(count + 1, "<i8")
    np.cumsum(stored_sizes, out=offsets[1:])
    content_sizes = np.full(count, frame_bytes, np.int64)
    if rest := size % (width * frame_bytes):
        content_sizes[-width:] = rest // width
    growth = stored_sizes - content_sizes
    shorter_or_verbatim = (growth < 0) | (growth == VERBATIM_HEADER_BYTES)
    if offsets[-1] + len(data) != file_size or not shorter_or_verbatim.all():
        raise malformed
    return Index(digest.hex(), size, width, frame_bytes, offsets, entries)
