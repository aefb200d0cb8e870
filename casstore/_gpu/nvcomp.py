"""nvCOMP's batched zstd decoder, through its C interface.

Its Python interface takes one object for each frame, and a model has tens of thousands.
"""

import ctypes
from ctypes import c_size_t, c_void_p
from functools import cache

import numpy as np
from numpy.typing import NDArray

from casstore._format.frames import FRAME_BYTES
from casstore._gpu.devices import optional_module
from casstore._gpu.lanes import Lane
from casstore.errors import DeviceError

SUPPORTED_MAJOR = "6"  # the signatures change between major versions
WORKSPACE = "nvcomp workspace"


class _Options(ctypes.Structure):
    _fields_ = (("backend", ctypes.c_int), ("reserved", ctypes.c_char * 60))


class Decoder:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def reserve(self, lane: Lane, count: int) -> tuple[int, int]:
        """The address and size of the device memory that decoding `count` frames needs."""
        size = c_size_t()
        status = self._library.nvcompBatchedZstdDecompressGetTempSize(
            c_size_t(count),
            c_size_t(FRAME_BYTES),
            _Options(),
            ctypes.byref(size),
            c_size_t(count * FRAME_BYTES),
            c_void_p(lane.stream.ptr),
        )
        _check(status)
        return lane.scratch(WORKSPACE, size.value), size.value

    def decode(
        self,
        lane: Lane,
        frames: NDArray[np.int64],
        frame_sizes: NDArray[np.int64],
        targets: NDArray[np.int64],
        target_sizes: NDArray[np.int64],
    ) -> bool:
        """Whether every frame gave its size. Check the frames first: damage is undefined here."""
        count = len(frames)
        workspace, workspace_size = self.reserve(lane, count)
        results = np.zeros((2, count), np.int64)  # sizes, then 32-bit statuses
        table = np.vstack([frames, frame_sizes, targets, target_sizes, results])
        address = lane.upload_table("frames", table)
        rows = [c_void_p(address + 8 * count * row) for row in range(len(table))]
        status = self._library.nvcompBatchedZstdDecompressAsync(
            rows[0],
            rows[1],
            rows[3],
            rows[4],
            c_size_t(count),
            c_void_p(workspace),
            c_size_t(workspace_size),
            rows[2],
            _Options(),
            rows[5],
            c_void_p(lane.stream.ptr),
        )
        _check(status)
        lane.download(results, address + 8 * count * 4)
        return np.array_equal(results[0], target_sizes) and not results[1].any()


def _check(status: int) -> None:
    if status != 0:
        raise DeviceError(f"nvCOMP failed with status {status}")


@cache
def usable_decoder() -> Decoder | None:
    package = optional_module("nvidia.libnvcomp")
    if package is None or package.__version__.partition(".")[0] != SUPPORTED_MAJOR:
        return None
    library = package.load_library()
    return None if library is None else Decoder(library)
