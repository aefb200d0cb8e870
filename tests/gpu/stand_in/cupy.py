"""The part of CuPy that casstore calls.

A stream does nothing until it is waited for, and fresh memory holds junk, so a missing wait gives
wrong data here as it can on a GPU. As in CUDA 12, choosing a device opens a context on it, and so
does any call on a thread that has none. While a graph is captured, an allocation or a wait fails
unless its thread is in relaxed mode.
"""

import ctypes
import threading
import weakref
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np

from tests.gpu.stand_in import driver, host_kernels, setting

__version__ = "stand-in"

GPUS = 2
MEMORY_BYTES = 8 << 30
exhausted = set()
"""What the driver has no memory for: any of "memory", "modules", "streams" and "pinned"."""


class _Current(threading.local):
    def __init__(self):
        self.chosen = 0
        self.context = 0  # its GPU's number, plus one
        self.streams = [[] for _ in range(GPUS)]


def close_contexts():
    """Be a new process: no GPU has a context, and no thread has chosen one."""
    global _current
    _current, setting("contexts").value = _Current(), 0


_current = _Current()
_streams = weakref.WeakValueDictionary()


def get_device():
    return _current.context - 1 if _current.context else _current.chosen


def set_device(gpu):
    driver().cuDevicePrimaryCtxRetain(ctypes.byref(context := ctypes.c_long()), gpu)
    _current.chosen, _current.context = gpu, context.value


def _enter_runtime():
    if not _current.context:
        set_device(_current.chosen)
    return get_device()


def unsafe_call():
    if driver().unsafe_call():
        raise RuntimeError("cudaErrorStreamCaptureUnsupported: operation not permitted")


def _take_from_driver(kind, error="cudaErrorMemoryAllocation"):
    if kind in exhausted:
        raise RuntimeError(f"{error}: out of memory")


@contextmanager
def Device(gpu):
    previous = get_device()
    set_device(gpu)
    try:
        yield
    finally:
        set_device(previous)


class Queue(list):
    """The work of one stream."""

    def __init__(self):
        self._running = threading.RLock()

    def synchronize(self):
        is_default = any(self is queue for queue in default_queues)
        if driver().cuStreamSynchronize(ctypes.c_long(not is_default)):
            unsafe_call()
        with self._running:
            while self:
                self.pop(0)()


default_queues = [Queue() for _ in range(GPUS)]


class Stream:
    def __init__(self, non_blocking=False, *, null=False, ptds=False):
        if not (null or ptds):
            _take_from_driver("streams")
        self.ptr = 0 if null else 2 if ptds else id(self)
        self.device_id = -1 if null or ptds else _enter_runtime()
        self.is_non_blocking = non_blocking
        self._queue = None if null else Queue()
        _streams[self.ptr] = self

    @property
    def queue(self):
        gpu = _enter_runtime()
        return default_queues[gpu] if self._queue is None else self._queue

    @property
    def done(self):
        unsafe_call()
        return not self.queue and not (self.ptr == 0 and setting("training").value)

    def __enter__(self):
        if self.device_id not in (-1, get_device()):
            raise RuntimeError("the stream's device is not the current one")
        _current.streams[get_device()].append(self)
        return self

    def __exit__(self, *_):
        _current.streams[get_device()].pop()

    def synchronize(self):
        self.queue.synchronize()


Stream.null, Stream.ptds = Stream(null=True), Stream(ptds=True)


def get_current_stream(device_id=-1):
    streams = _current.streams[get_device() if device_id == -1 else device_id]
    return streams[-1] if streams else Stream.null


class Memory:
    def __init__(self, size):
        if size > MEMORY_BYTES:
            raise MemoryError(f"out of memory allocating {size:,} bytes")
        unsafe_call()
        self.device_id = _enter_runtime()
        self.bytes = np.full(size, 0xA5, np.uint8)
        self.ptr, self.size = self.bytes.ctypes.data, size


def alloc_pinned_memory(size):
    _take_from_driver("pinned")
    _pinned.append(memory := Memory(size))
    return memory.bytes


_pinned = []
_device_memory = weakref.WeakValueDictionary()


def _is_pageable(address, size):
    alive = (ref() for ref in _device_memory.valuerefs())  # `copy` is not safe among threads
    known = [*_pinned, *(memory for memory in alive if memory is not None)]
    ends = [each.ptr + each.size for each in known if each.ptr <= address < each.ptr + each.size]
    if ends and address + size > max(ends):
        raise RuntimeError("cudaErrorInvalidValue: the copy leaves its allocation")
    return not ends


def device_memory(size):
    memory = _device_memory[object()] = Memory(size)
    return memory


def driver_memory(size):
    """Unlike a pool's memory, it is freed by a call of the runtime."""
    _take_from_driver("memory")
    if size > MEMORY_BYTES:
        raise RuntimeError("cudaErrorMemoryAllocation: out of memory")
    weakref.finalize(memory := device_memory(size), _free).atexit = False
    return memory


def _free():
    _enter_runtime()
    driver().unsafe_call()


def memcpy_async(target, source, size, kind, stream):
    if setting("training").value and not _streams[stream].is_non_blocking:
        setting("stalls").value += 1
    _is_pageable(target, size)
    if _is_pageable(source, size):
        source = ctypes.string_at(source, size)
    _streams[stream].queue.append(partial(ctypes.memmove, target, source, size))


def memset_async(target, value, size, stream):
    _streams[stream].queue.append(partial(ctypes.memset, target, value, size))


class MemoryPointer:
    def __init__(self, mem, ptr):
        self.mem, self.ptr = mem, ptr

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr + offset)


def takes(dtype):
    """CuPy goes by the type's character, so it takes float8_e4m3b11fnuz for uint64."""
    return dtype.char in "?bhilqBHILQefdFD" or dtype.name == "bfloat16"


class ndarray:
    __module__ = "cupy"

    def __init__(self, shape, dtype, memptr=None, strides=None):
        if not takes(dtype := np.dtype(dtype)):
            raise ValueError(f"Unsupported dtype {dtype}")
        assert dtype.name == "bfloat16" or dtype == np.dtype(dtype.char), "its kernels overrun it"
        if memptr is None:
            memory = device_memory(int(np.prod(shape)) * dtype.itemsize)
            memptr = MemoryPointer(memory, memory.ptr)
        memory, self.base = memptr.mem, None
        self._show(np.ndarray(shape, dtype, memory.bytes, memptr.ptr - memory.ptr, strides), memory)
        assert self.flags.aligned, "a GPU faults on unaligned elements"

    def _show(self, host, memory):
        self._host, self.device = host, SimpleNamespace(id=memory.device_id)
        self.data = MemoryPointer(memory, host.ctypes.data)
        for name in ("shape", "strides", "dtype", "nbytes", "itemsize", "flags"):
            setattr(self, name, getattr(host, name))

    def _view(self, host):
        view = object.__new__(ndarray)
        view.base = self
        view._show(host, self.data.mem)
        return view

    def __getitem__(self, index):
        return self._view(self._host[index])

    def __setitem__(self, index, value):
        if self.device.id != get_device():
            raise ValueError("the array's device is not the current one")
        value = value._host if isinstance(value, ndarray) else value
        get_current_stream().queue.append(partial(self._host.__setitem__, index, value))

    def __iadd__(self, number):
        get_current_stream().queue.append(partial(self._host.__iadd__, number))
        return self

    def view(self, dtype):
        return self._view(self._host.view(dtype))

    @property
    def T(self):
        return self._view(self._host.T)

    def get(self):
        with Device(self.device.id):
            get_current_stream().synchronize()
        return self._host.copy()


def empty(shape, dtype):
    return ndarray(shape, dtype)


def zeros(shape, dtype):
    array = ndarray(shape, dtype)
    array[...] = 0
    return array


def asarray(values):
    array = empty(values.shape, values.dtype)
    array[...] = values if isinstance(values, ndarray) else values.copy()
    return array


ascontiguousarray = asarray


class RawModule:
    def __init__(self, code, options):
        _take_from_driver("modules", "CUDA_ERROR_OUT_OF_MEMORY")
        unsafe_call()
        self._library, self._gpu = host_kernels(), _enter_runtime()

    def get_function(self, name):
        def launch(grid, block, arguments):
            assert self._gpu == get_device(), "a kernel belongs to one device"
            sizes = map(ctypes.c_uint64, (*grid, *block))
            packed = (ctypes.c_uint64 * len(arguments))(*arguments)
            function = getattr(self._library, f"launch_{name}")
            get_current_stream().queue.append(partial(function, *sizes, packed))

        return launch


cuda = SimpleNamespace(
    Device=Device,
    Memory=driver_memory,
    Stream=Stream,
    alloc_pinned_memory=alloc_pinned_memory,
    driver=SimpleNamespace(
        ctxGetCurrent=lambda: _current.context,
        ctxSetCurrent=lambda context: setattr(_current, "context", context),
    ),
    get_current_stream=get_current_stream,
    runtime=SimpleNamespace(
        driverGetVersion=lambda: 12000,
        getDevice=get_device,
        getDeviceCount=lambda: GPUS,
        getDeviceProperties=lambda gpu: {"name": b"stand-in", "totalGlobalMem": MEMORY_BYTES},
        memcpyAsync=memcpy_async,
        memcpyDefault=4,
        memGetInfo=lambda: (0 if "memory" in exhausted else MEMORY_BYTES, MEMORY_BYTES),
        memsetAsync=memset_async,
        runtimeGetVersion=lambda: 12000,
        setDevice=set_device,
    ),
)
