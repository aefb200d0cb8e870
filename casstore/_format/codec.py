"""Turns content into the frames that `frames.py` lays out, and back."""

import threading
from dataclasses import dataclass, field

import zstandard

from casstore._format import frames, planes
from casstore._format.frames import FRAME_BYTES, VERBATIM_HEADER_BYTES, Index
from casstore._runtime.memory import Data, Memory, as_memory
from casstore.errors import CorruptError

_TRIAL_BYTES = 16 << 10
_BLOCKS_PER_TRIAL = 8
_WORTH_COMPRESSING = 0.97
_WORTH_MATCHING = 0.9


class _Contexts(threading.local):
    def __init__(self) -> None:
        # Weights have skewed exponents but no repeats: starving the match finder leaves Huffman
        # coding alone, which is both faster and smaller there.
        starved = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST,
            min_match=7,
            hash_log=6,
            chain_log=6,
            search_log=1,
            window_log=17,
        )
        self.entropy_only = zstandard.ZstdCompressor(compression_params=starved)
        self.fast = zstandard.ZstdCompressor(level=1)
        self.general = zstandard.ZstdCompressor(level=3)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


@dataclass(slots=True)
class Encoded:
    """A run of frames and their index entries."""

    frames: list[bytes] = field(default_factory=list)
    entries: bytearray = field(default_factory=bytearray)

    @property
    def size(self) -> int:
        return sum(map(len, self.frames)) + len(self.entries)


def encode(content: Memory, width: int | None) -> Encoded:
    """`width` is the size of the numbers in a tensor, or None for bytes of unknown kind."""
    encoded = Encoded()
    block_bytes = (width or 1) * FRAME_BYTES
    compressors: list[zstandard.ZstdCompressor | None] = [_contexts.general]
    for block, start in enumerate(range(0, content.size, block_bytes)):
        split = planes.split(content[start : start + block_bytes], width or 1)
        if width is not None and block % _BLOCKS_PER_TRIAL == 0:
            compressors = [_choose_compressor(plane) for plane in split]
        for plane, compressor in zip(split, compressors, strict=True):
            frame = compressor.compress(plane.data) if compressor else None
            if frame is None or len(frame) >= plane.size:
                frame = frames.verbatim_header(plane.size) + plane.data
            encoded.frames.append(frame)
            encoded.entries += frames.encode_entry(frame)
    return encoded


def _choose_compressor(plane: Memory) -> zstandard.ZstdCompressor | None:
    sample = plane[:_TRIAL_BYTES].data
    entropy_only = len(_contexts.entropy_only.compress(sample))
    if len(_contexts.fast.compress(sample)) < _WORTH_MATCHING * entropy_only:
        return _contexts.fast
    if entropy_only >= _WORTH_COMPRESSING * len(sample):
        return None
    # A nearly constant sample says little about the rest, and matching is fast on such data.
    return _contexts.entropy_only if entropy_only > len(sample) // 8 else _contexts.fast


def decode_block(
    index: Index, block: int, stored: Data, out: Memory, path: str, *, verify: bool
) -> None:
    """Decode one block, whose frames are `stored`, into `out`."""
    first = block * index.width
    bounds = (index.offsets[first : first + index.width + 1] - index.offsets[first]).tolist()
    size = out.size // index.width
    split = []
    for plane in range(index.width):
        frame = memoryview(stored)[bounds[plane] : bounds[plane + 1]]
        if verify and frames.frame_hash(frame) != index.hashes[first + plane].tobytes():
            raise CorruptError(f"frame {first + plane} of {path} does not match its hash")
        split.append(as_memory(_decode_frame(frame, size, path)))
    planes.join(split, out)


def _decode_frame(frame: memoryview, size: int, path: str) -> Data:
    if len(frame) == size + VERBATIM_HEADER_BYTES:
        return frame[VERBATIM_HEADER_BYTES:]
    try:
        # zstandard allocates whatever the frame claims, so the claim is checked first.
        if zstandard.frame_content_size(frame) == size:
            return _contexts.decompressor.decompress(frame)
    except zstandard.ZstdError:
        pass
    raise CorruptError(f"a frame of {path} does not decode")
