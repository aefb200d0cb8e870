"""Turns content into the frames that `_format/frames.py` lays out, and back."""

import threading
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import zstandard

from casstore._engine.jobs import Encoded
from casstore._format import frames
from casstore._format.frames import FRAME_BYTES, VERBATIM_HEADER_BYTES, Index
from casstore._runtime.memory import Data, Memory, as_memory
from casstore.errors import CorruptError

_TRIAL_BYTES = 16 << 10
_BLOCKS_PER_TRIAL = 8
_WORTH_COMPRESSING = 0.97
_WORTH_MATCHING = 0.9


class _Contexts(threading.local):
    def __init__(self) -> None:
        # Weights have skewed exponents but no repeats. A minimal match finder leaves only Huffman
        # coding, which is both faster and smaller on such data.
        minimal_matching = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST,
            min_match=7,
            hash_log=6,
            chain_log=6,
            search_log=1,
            window_log=17,
        )
        self.entropy_only = zstandard.ZstdCompressor(compression_params=minimal_matching)
        self.fast = zstandard.ZstdCompressor(level=1)
        self.general = zstandard.ZstdCompressor(level=3)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def split(numbers: Memory, width: int) -> list[Memory]:
    """Return the byte planes: plane `k` holds byte `k` of every number."""
    return [np.ascontiguousarray(numbers[k::width]) for k in range(width)]


def join(planes: Sequence[Memory]) -> Memory:
    return np.stack(planes, axis=1).reshape(-1)


def encode(content: Memory, width: int | None) -> Encoded:
    """Compress content. `width` is the size of its numbers, or None for bytes of unknown kind."""
    encoded, step = list[bytes](), (width or 1) * FRAME_BYTES
    for number, start in enumerate(range(0, content.size, step)):
        planes = split(content[start : start + step], width or 1)
        if number % _BLOCKS_PER_TRIAL == 0:
            chosen = [_choose_compressor(plane) if width else _contexts.general for plane in planes]
        encoded += map(_encode_frame, planes, chosen)
    return Encoded(b"".join(encoded), b"".join(map(frames.encode_entry, encoded)))


def compress_planes(rows: Sequence[Memory]) -> bytes:
    """Compress all planes into one frame, with separate entropy coding for each plane."""
    stream = _contexts.entropy_only.compressobj(sum(row.size for row in rows))
    parts = []
    for row in rows:
        parts += [stream.compress(row.data), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return b"".join((*parts, stream.flush()))


def _encode_frame(plane: Memory, compressor: zstandard.ZstdCompressor | None) -> bytes:
    if compressor and len(frame := compressor.compress(plane.data)) < plane.size:
        return frame
    return frames.verbatim_header(plane.size) + plane.data


def _choose_compressor(plane: Memory) -> zstandard.ZstdCompressor | None:
    sample = plane[:_TRIAL_BYTES].data
    entropy_only = len(_contexts.entropy_only.compress(sample))
    if len(_contexts.fast.compress(sample)) < _WORTH_MATCHING * entropy_only:
        return _contexts.fast
    if entropy_only >= _WORTH_COMPRESSING * len(sample):
        return None
    # A nearly constant sample says little about the rest, and matching is fast on such data.
    return _contexts.entropy_only if entropy_only > len(sample) // 8 else _contexts.fast


def decode(index: Index, block: int, stored: Memory, *, check_frames: bool) -> Memory:
    """Decode one block of a compressed file. `stored` holds its frames."""
    planes = []
    size = min(index.block_bytes, index.size - block * index.block_bytes) // index.width
    for number in range(block * index.width, (block + 1) * index.width):
        length, expected = index.entry(number)
        frame, stored = stored[:length], stored[length:]
        if check_frames and frames.frame_hash(frame.data) != expected:
            raise CorruptError(f"does not match the hash of its frame {number}")
        is_verbatim = length == size + VERBATIM_HEADER_BYTES
        planes.append(
            frame[VERBATIM_HEADER_BYTES:] if is_verbatim else decompress(frame.data, size)
        )
    return join(planes)


def decompress(frame: Data, size: int) -> Memory:
    """Decode a frame that must hold exactly `size` bytes."""
    # zstandard allocates whatever the frame claims, so the claim is checked first.
    with suppress(zstandard.ZstdError):
        if zstandard.frame_content_size(frame) == size:
            return as_memory(_contexts.decompressor.decompress(frame, allow_extra_data=False))
    raise CorruptError("has a frame that does not decode")
