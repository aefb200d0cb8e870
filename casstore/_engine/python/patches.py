"""Patches: what to add to each number of a chunk, as an integer that wraps around.

A patch is a run of segments. A dense one has a difference for each number in its range. A sparse
one has the differences that are not zero, and the gaps between their positions.
"""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casstore._engine.python import codec
from casstore._format.chunks import sample_of
from casstore._format.frames import WIDTHS
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.memory import Data, Memory
from casstore.errors import CorruptError

_DENSE, _SPARSE = 0, 1
_HEADER = struct.Struct("<BBIIII")  # kind, width, first and last position, count, bytes of frame
_GAP_BYTES = 4
_SCANNED_BYTES = 512 << 10
_SEGMENT_NUMBERS = 1 << 15
_MAX_SEGMENT_NUMBERS = 1 << 20

Numbers = NDArray[Any]


def encode(old: Memory, new: Memory, width: int, limit: int) -> bytes | None:
    """Return the patch from `old` to `new`, or None if it would have more than `limit` bytes."""
    before, after = old.view(f"<u{width}"), new.view(f"<u{width}")
    sample = sample_of(new.size)
    differs = old[sample].view(after.dtype) != new[sample].view(after.dtype)
    kind = _DENSE if 2 * np.count_nonzero(differs) > differs.size else _SPARSE
    patch = bytearray()
    for positions in _segments(before, after, kind):
        change = after[positions] - before[positions]
        # Zigzag coding maps 0, -1, 1, -2 to 0, 1, 2, 3, so small differences have zero high bytes.
        signs = (change.view(f"<i{width}") >> (8 * width - 1)).view(change.dtype)
        planes = codec.split(((change + change) ^ signs).view(np.uint8), width)
        if kind == _SPARSE:
            gaps = np.diff(positions, prepend=positions[0]).astype("<u4")
            planes = codec.split(gaps.view(np.uint8), _GAP_BYTES) + planes
        frame = codec.compress_planes(planes)
        patch += _HEADER.pack(kind, width, positions[0], positions[-1], change.size, len(frame))
        patch += frame
        if len(patch) > limit:
            return None
    return bytes(patch)


def _segments(old: Numbers, new: Numbers, kind: int) -> Iterator[Numbers]:
    """Yield the positions of the numbers in each segment."""
    step, positions = _SCANNED_BYTES // new.itemsize, np.arange(0)
    for offset in range(0, new.size, step):
        check_cancelled()
        if kind == _DENSE:
            yield np.arange(offset, min(offset + step, new.size))
            continue
        changed = offset + np.flatnonzero(
            new[offset : offset + step] != old[offset : offset + step]
        )
        positions = np.concatenate([positions, changed])
        if positions.size >= _SEGMENT_NUMBERS or (positions.size and offset + step >= new.size):
            yield positions
            positions = positions[:0]


def apply(patch: Data, content: Memory) -> None:
    """Apply a patch in place."""
    problem = "has a patch that does not fit it"
    offset = covered = 0
    while offset < len(patch):
        check_cancelled()
        if offset + _HEADER.size > len(patch):
            raise CorruptError(problem)
        kind, width, first, last, count, size = _HEADER.unpack_from(patch, offset)
        offset += _HEADER.size + size
        frame = patch[offset - size : offset]
        span, start, stop = last + 1 - first, first * width, (last + 1) * width
        # Segments come in order and are small, which bounds what a forged patch can ask for.
        if not (
            width in WIDTHS
            and content.size % width == 0
            and covered <= start < stop <= content.size
            and 0 < count <= min(span, _MAX_SEGMENT_NUMBERS)
            and (kind == _SPARSE or (kind, count) == (_DENSE, span))
            and offset <= len(patch)
        ):
            raise CorruptError(problem)
        covered = stop
        rows = list(codec.decompress(frame, (kind * _GAP_BYTES + width) * count).reshape(-1, count))
        numbers = content.view(f"<u{width}")[first : last + 1]
        zigzag = codec.join(rows[-width:]).view(numbers.dtype)
        change = (zigzag >> 1) ^ np.negative(zigzag & 1)
        if kind == _DENSE:
            numbers += change
            continue
        positions = codec.join(rows[:_GAP_BYTES]).view("<u4").cumsum(dtype=np.intp)
        if positions[-1] >= span:
            raise CorruptError(problem)
        np.add.at(numbers, positions, change)
