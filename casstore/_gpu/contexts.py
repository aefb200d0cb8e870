"""Makes a GPU current on a thread, without creating a CUDA context on any other GPU.

`cudaSetDevice` creates a context, so using it to restore the previous device would take memory on
GPU 0 in every rank of a job. The driver API can restore the state of having no context, and the
runtime API follows it.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import cupy

from casstore._gpu.capture import relaxed_capture
from casstore._runtime.threads import on_own_thread
from casstore.errors import DeviceError


@cache
def _primary_context(gpu: int) -> int:
    """Return the context that all frameworks share. CuPy does not wrap these two calls."""
    driver, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
    status = driver.cuDeviceGet(ctypes.byref(device), gpu)
    if status := status or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        raise DeviceError(
            f"cannot create a context on cuda:{gpu} (CUDA error {status}): "
            "the GPU may be full, or closed to this process"
        )
    return context.value or 0


@contextmanager
def using_device(gpu: int) -> Iterator[None]:
    # A thread that had no context keeps this context in two cases. If the GPU is the thread's
    # default, CuPy would not bind it again. And on casstore's own threads, freeing memory would
    # otherwise create a context on GPU 0.
    may_stay = cupy.cuda.runtime.getDevice() == gpu or on_own_thread()
    previous = cupy.cuda.driver.ctxGetCurrent()
    try:
        with relaxed_capture():
            cupy.cuda.driver.ctxSetCurrent(_primary_context(gpu))
            yield
    finally:
        if previous or not may_stay:
            cupy.cuda.driver.ctxSetCurrent(previous)
