"""The part of CuPy that casstore calls.

A stream does nothing until it is waited for, and fresh memory holds junk, so a missing wait gives
wrong data here as it can on a GPU.
"""

import ctypes
import threading
import weakref
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np

from tests.gpu.stand_in import host_kernels

__version__ = "stand-in"

GPUS = 2
MEMORY_BYTES = 8 << 30


class _Current(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = []


_current = _Current()
_streams = weakref.WeakValueDictionary()


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr = id(self)
        self.queue = []
        self._running = threading.Lock()
        _streams[self.ptr] = self

    def __enter__(self):
        _current.streams.append(self)
        return self

    def __exit__(self, *_):
        _current.streams.pop()

    def synchronize(self):
        with self._running:
            while self.queue:
                self.queue.pop(0)()


Stream.null, Stream.ptds = Stream(), Stream()


def get_current_stream():
    return _current.streams[-1] if _current.streams else Stream.null


@contextmanager
def Device(device):
    previous, _current.device = _current.device, device
    try:
        yield
    finally:
        _current.device = previous


class Memory:
    def __init__(self, size):
        if size > MEMORY_BYTES:
            raise MemoryError(f"out of memory allocating {size:,} bytes")
        self.bytes = np.full(size, 0xA5, np.uint8)
        self.ptr, self.size = self.bytes.ctypes.data, size


def alloc_pinned_memory(size):
    _pinned.append(memory := Memory(size))
    return memory.bytes


_pinned = []
_device_memory = weakref.WeakValueDictionary()


def _is_pageable(address):
    alive = (ref() for ref in _device_memory.valuerefs())  # `copy` is not safe among threads
    known = [*_pinned, *(memory for memory in alive if memory is not None)]
    return not any(each.ptr <= address < each.ptr + each.size for each in known)


def device_memory(size):
    memory = _device_memory[object()] = Memory(size)
    return memory


def memcpy_async(target, source, size, kind, stream):
    if _is_pageable(source):
        source = ctypes.string_at(source, size)
    _streams[stream].queue.append(partial(ctypes.memmove, target, source, size))


def memset_async(target, value, size, stream):
    _streams[stream].queue.append(partial(ctypes.memset, target, value, size))


class ndarray:
    def __init__(self, host, memory):
        self._host, self._memory = host, memory
        self.device = SimpleNamespace(id=_current.device)
        self.data = SimpleNamespace(ptr=host.ctypes.data)
        for name in ("shape", "dtype", "nbytes", "itemsize", "flags"):
            setattr(self, name, getattr(host, name))

    def __getitem__(self, index):
        return ndarray(self._host[index], self._memory)

    def __setitem__(self, index, value):
        value = value._host if isinstance(value, ndarray) else value
        get_current_stream().queue.append(partial(self._host.__setitem__, index, value))

    def view(self, dtype):
        return ndarray(self._host.view(dtype), self._memory)

    @property
    def T(self):
        return ndarray(self._host.T, self._memory)

    def get(self):
        get_current_stream().synchronize()
        return self._host.copy()


def empty(shape, dtype):
    memory = device_memory(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return ndarray(memory.bytes.view(dtype).reshape(shape), memory)


def asarray(values):
    array = empty(values.shape, values.dtype)
    array[...] = values if isinstance(values, ndarray) else values.copy()
    return array


ascontiguousarray = asarray


class RawModule:
    def __init__(self, code, options):
        self._library = host_kernels()

    def get_function(self, name):
        def launch(grid, block, arguments):
            sizes = map(ctypes.c_uint64, (*grid, *block))
            packed = (ctypes.c_uint64 * len(arguments))(*arguments)
            function = getattr(self._library, f"launch_{name}")
            get_current_stream().queue.append(partial(function, *sizes, packed))

        return launch


cuda = SimpleNamespace(
    Device=Device,
    Memory=device_memory,
    Stream=Stream,
    alloc_pinned_memory=alloc_pinned_memory,
    get_current_stream=get_current_stream,
    runtime=SimpleNamespace(
        driverGetVersion=lambda: 12000,
        getDevice=lambda: _current.device,
        getDeviceCount=lambda: GPUS,
        getDeviceProperties=lambda gpu: {"name": b"stand-in", "totalGlobalMem": MEMORY_BYTES},
        memcpyAsync=memcpy_async,
        memcpyDefault=4,
        memGetInfo=lambda: (MEMORY_BYTES, MEMORY_BYTES),
        memsetAsync=memset_async,
        runtimeGetVersion=lambda: 12000,
        setDevice=partial(setattr, _current, "device"),
    ),
)
