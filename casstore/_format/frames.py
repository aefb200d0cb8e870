"""The layout of a compressed file: independent zstd frames, then an index in a skippable frame.

The content is split into blocks of `width * frame_bytes`. Each block becomes `width` frames, one
for each byte plane. A frame is either smaller than its content, or holds the content verbatim.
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
_MAX_COMPRESSED_RATIO = 0.99
_TAIL_READ_BYTES = 4096
_SKIPPABLE = struct.Struct("<II")
_SKIPPABLE_MAGIC = 0x184D2A5C
_ENTRY = np.dtype([("size", "<u4"), ("hash", "u1", HASH_BYTES)])
_DESCRIPTION = struct.Struct("<32sQIHH")  # raw digest, raw size, frame bytes, width, codec
# The trailer is the same in every format version, so a newer format is never mistaken for damage.
_TRAILER = struct.Struct("<I32s")  # bytes of the skippable frame, checksum of the rest of it
_VERBATIM = struct.Struct("<IBI")  # magic, "one segment, 4-byte size", size; a raw block follows

VERBATIM_HEADER_BYTES = _VERBATIM.size + 3
_INDEX_FIXED_BYTES = _SKIPPABLE.size + _DESCRIPTION.size + _TRAILER.size
_MIN_FRAME_BYTES = 16 << 10
_MAX_INDEX_BYTES = _INDEX_FIXED_BYTES + _ENTRY.itemsize * (limits.DECODED_BYTES // FRAME_BYTES)


@dataclass(frozen=True, slots=True)
class Index:
    digest: str
    size: int
    width: int
    frame_bytes: int
    offsets: NDArray[np.int64]
    """The file offset of each frame, followed by the end of the last frame."""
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
        """Return the range of the file that holds bytes `start` to `stop` of the content."""
        first, last = start // self.block_bytes, -(-stop // self.block_bytes)
        return int(self.offsets[first * self.width]), int(self.offsets[last * self.width])


class _File(Protocol):
    label: str
    size: int

    def read(self, offset: int, size: int) -> bytes: ...


def verbatim_header(size: int) -> bytes:
    """Return the header that turns `size` uncompressed bytes into a zstd frame."""
    last_raw_block = size << 3 | 1
    return _VERBATIM.pack(0xFD2FB528, 0xA0, size) + last_raw_block.to_bytes(3, "little")


def frame_hash(frame: Data) -> bytes:
    return blake3(frame).digest(HASH_BYTES)


def encode_entry(frame: Data) -> bytes:
    return len(frame).to_bytes(4, "little") + frame_hash(frame)


def is_worth_keeping(encoded_bytes: int, size: int) -> bool:
    """Return whether frames and index entries of `encoded_bytes` save enough of `size` bytes."""
    return encoded_bytes + _INDEX_FIXED_BYTES < _MAX_COMPRESSED_RATIO * size


def file_of(
    content: Data, digest: str, width: int | None, encoded: tuple[Data, Data] | None
) -> tuple[list[Data], str]:
    """Return the parts of an object's file, and the file's suffix.

    `encoded` holds the frames and their index entries. If it is None or saves too little, the
    content is stored uncompressed.
    """
    if encoded is None or not is_worth_keeping(sum(map(len, encoded)), len(content)):
        return [content], digests.RAW
    index = encode_index(encoded[1], digest, len(content), width or 1)
    return [encoded[0], index], digests.ZSTD if width in (None, 1) else digests.PLANES


def encode_index(entries: Data, digest: str, size: int, width: int) -> bytes:
    total = _INDEX_FIXED_BYTES + len(entries)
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
    """Read and verify the index of an object's file. Return None for an uncompressed file."""
    if suffix == digests.RAW:
        return None
    tail_bytes = min(file.size, _TAIL_READ_BYTES)
    tail = file.read(file.size - tail_bytes, tail_bytes)
    size = index_size(tail, file.size, file.label)
    data = tail[-size:] if size <= tail_bytes else file.read(file.size - size, size)
    index = decode_index(data, file.size, file.label)
    if index.digest != digest or (index.width == 1) != (suffix == digests.ZSTD):
        raise CorruptError(f"{file.label} holds other content than its name says")
    return index


def index_size(tail: bytes, file_size: int, path: str) -> int:
    """Return the size of the index, given at least the trailer from the end of the file."""
    size = _TRAILER.unpack(tail[-_TRAILER.size :])[0] if len(tail) >= _TRAILER.size else 0
    if not _INDEX_FIXED_BYTES <= size <= min(file_size, _MAX_INDEX_BYTES):
        raise CorruptError(f"{path} is cut short, or its index is damaged")
    return int(size)


def decode_index(data: bytes, file_size: int, path: str) -> Index:
    if blake3(memoryview(data)[:-DIGEST_BYTES]).digest() != data[-DIGEST_BYTES:]:
        raise CorruptError(f"the index of {path} does not match its checksum")
    description_at = len(data) - _TRAILER.size - _DESCRIPTION.size
    digest, size, frame_bytes, width, codec = _DESCRIPTION.unpack_from(data, description_at)
    if codec != _ZSTD_CODEC:
        raise FormatError(f"{path} uses codec {codec}, which needs a newer casstore: upgrade it")
    limits.enforce(f"the decoded size of {path}", size, limits.DECODED_BYTES)
    malformed = CorruptError(f"the index of {path} does not describe the file")
    if width not in WIDTHS or size % width or not _MIN_FRAME_BYTES <= frame_bytes <= FRAME_BYTES:
        raise malformed
    count = -(-size // (width * frame_bytes)) * width
    if len(data) != _INDEX_FIXED_BYTES + count * _ENTRY.itemsize:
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
