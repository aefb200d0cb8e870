"""Makes a GPU current on a thread, and opens no context on any other.

`cudaSetDevice` opens one, so going back that way would take memory on GPU 0 in every rank of a job.
The driver can go back to having no context, and the runtime follows the driver.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import cupy

from casstore._runtime.threads import on_own_thread
from casstore.errors import DeviceError


@cache
def _primary_context(gpu: int) -> int:
    """The context that all frameworks share. CuPy does not wrap these two calls."""
    driver, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
    status = driver.cuDeviceGet(ctypes.byref(device), gpu)
    if status := status or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        raise DeviceError(f"cuda:{gpu} is full, or closed to this process: CUDA error {status}")
    return context.value or 0


@contextmanager
def using_device(gpu: int) -> Iterator[None]:
    # A thread with no context keeps this one if it is its default, since CuPy binds that only once,
    # or if the thread is casstore's, where freeing memory would otherwise open one on GPU 0.
    may_stay = cupy.cuda.runtime.getDevice() == gpu or on_own_thread()
    previous = cupy.cuda.driver.ctxGetCurrent()
    try:
        cupy.cuda.driver.ctxSetCurrent(_primary_context(gpu))
        yield
    finally:
        if previous or not may_stay:
            cupy.cuda.driver.ctxSetCurrent(previous)
