"""nvCOMP's batched zstd decoder, done by libzstd."""

import ctypes
import sys

import zstandard

from tests.gpu.stand_in import cupy

__version__ = "6.stand-in"


def load_library():
    return sys.modules[__name__]


def nvcompBatchedZstdDecompressGetTempSize(count, largest, options, size, total, stream):
    size._obj.value = 1024
    return 0


def nvcompBatchedZstdDecompressAsync(
    frames, sizes, room, decoded, count, workspace, workspace_size, targets, _, statuses, stream
):
    def column(address, item=ctypes.c_uint64):
        return (item * count.value).from_address(address.value)

    def decode():
        for i in range(count.value):
            content = zstandard.decompress(ctypes.string_at(column(frames)[i], column(sizes)[i]))
            assert len(content) <= column(room)[i]
            ctypes.memmove(column(targets)[i], content, len(content))
            column(decoded)[i], column(statuses, ctypes.c_int)[i] = len(content), 0

    cupy._streams[stream.value].queue.append(decode)
    return 0
