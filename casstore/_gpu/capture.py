"""Keeps casstore's CUDA calls from invalidating a graph that another thread is capturing.

`torch.cuda.graph` captures in global mode. Until it ends, an allocation or a synchronisation on any
other thread invalidates it, unless that thread is in relaxed mode.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@cache
def _exchange_mode() -> Callable[[object], int]:
    # Neither torch nor CuPy wraps this call. It never waits, so `PyDLL` may keep the GIL.
    return ctypes.PyDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Put this thread in relaxed mode during the block."""
    mode = ctypes.c_int(_RELAXED)
    # It fails if the driver is not initialised, and then nothing is being captured.
    is_exchanged = _exchange_mode()(ctypes.byref(mode)) == 0
    try:
        yield
    finally:
        if is_exchanged:
            _exchange_mode()(ctypes.byref(mode))
