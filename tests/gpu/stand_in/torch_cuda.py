"""`torch.cuda` on the stand-in: a CUDA tensor is a host tensor whose storage is marked as one.

`copy_` and `fill_` are queued on the current stream. Other kernels wait for it, and run at once.
"""

import threading
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.gpu.stand_in import cupy, setting

_NO_KERNEL = {
    *("__get__", "__getitem__", "data_ptr", "detach", "dim", "element_size", "empty", "numel"),
    *("is_conj", "is_contiguous", "is_inference", "is_neg", "new_empty", "requires_grad_"),
    *("resolve_conj", "resolve_neg", "set_", "size", "stride", "untyped_storage", "view"),
}


class _Current(threading.local):
    def __init__(self):
        self.streams = {}
        self.device = None  # one to go back to, which has no context


_current = _Current()


def current_device():
    return cupy.get_device() if _current.device is None else _current.device


@contextmanager
def device(gpu):
    previous, _current.device = current_device(), None
    cupy.set_device(gpu)
    try:
        yield
    finally:
        if setting("contexts").value >> previous & 1:
            cupy.set_device(previous)
        else:
            _current.device = previous


class Stream:
    """As in torch, each call of `current_stream` gives a new object."""

    def __init__(self, gpu=None, queue=None):
        self.gpu = current_device() if gpu is None else gpu
        self.queue = cupy.Queue() if queue is None else queue

    def __eq__(self, other):
        return isinstance(other, Stream) and self.queue is other.queue

    def __hash__(self):
        return id(self.queue)

    def synchronize(self):
        self.queue.synchronize()


def current_stream(gpu=None):
    gpu = current_device() if gpu is None else gpu
    return Stream(gpu, _current.streams.get(gpu, cupy.default_queues[gpu]))


@contextmanager
def stream(chosen):
    previous, _current.streams[chosen.gpu] = current_stream(chosen.gpu).queue, chosen.queue
    try:
        yield
    finally:
        _current.streams[chosen.gpu] = previous


def _storage_of(tensor):
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _gpu_of(tensor):
    return getattr(_storage_of(tensor), "gpu", None)


def _ordinal(place):
    if (place := torch.device(place)).type != "cuda":
        return None
    return current_device() if place.index is None else place.index


class _Block(SimpleNamespace):
    pass


def _mark(storage, gpu):
    if gpu is not None and not hasattr(storage, "gpu"):
        storage.gpu, storage.block = gpu, _Block(ptr=storage.data_ptr(), size=storage.nbytes())
        cupy._device_memory[object()] = storage.block
    return storage


def _run_queued(function, tensor, *arguments, **options):
    with torch._C.DisableTorchFunction(), torch.inference_mode(tensor.is_inference()):
        function(tensor.data, *arguments, **options)


def _array_interface(tensor):
    assert tensor.dtype == torch.uint8 and tensor.is_contiguous(), "kvikio refuses bfloat16"
    data = tensor.data_ptr(), False
    return {"shape": tuple(tensor.shape), "typestr": "|u1", "data": data, "version": 2}


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, dict(options or {})
        tensors = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each)]
        target = gpu = next((each for each in map(_gpu_of, tensors) if each is not None), None)
        if name == "__get__" and gpu is not None:
            facts = {"device": torch.device("cuda", gpu), "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(function.__self__, "__name__", None)) in facts:
                return facts[attribute]
            if function.__self__ is torch.Tensor.__cuda_array_interface__:
                return _array_interface(arguments[0])
        if name in ("copy_", "fill_") and _gpu_of(arguments[0]) is not None:
            current_stream(gpu).queue.append(partial(_run_queued, function, *arguments, **options))
            return arguments[0]
        if name == "numpy" and gpu is not None:
            raise TypeError("can't convert a cuda tensor to numpy")
        if gpu is not None and name not in _NO_KERNEL:
            current_stream(gpu).synchronize()
        if name in ("cpu", "pin_memory"):
            return arguments[0].clone()
        if name == "copy_":
            target = None
        if name == "to" and len(arguments) > 1 and isinstance(arguments[1], str | torch.device):
            target, arguments = _ordinal(arguments[1]), (arguments[0], "cpu", *arguments[2:])
        elif options.get("device") is not None and "meta" not in str(options["device"]):
            target, options["device"] = _ordinal(options["device"]), "cpu"
        if name == "to" and target != gpu:
            arguments = (arguments[0].clone(), *arguments[1:])
        options.pop("pin_memory", None)
        result = function(*arguments, **options)
        for each in filter(torch.is_tensor, tree_leaves(result)):
            _mark(_storage_of(each), target)
        if name == "empty" and target is not None:
            cupy.unsafe_call()  # the allocator may have to ask the driver
            result.untyped_storage().fill_(0xA5)
        return result


def _restore(storage, place):
    """For `torch.load`."""
    return _mark(storage.clone(), _ordinal(place)) if str(place).startswith("cuda") else None


@cache
def install():
    for each in (current_device, current_stream, device, stream, Stream):
        setattr(torch.cuda, each.__name__, each)
    torch.cuda.is_available = torch.cuda.is_initialized = lambda: True
    torch.cuda.synchronize = lambda: current_stream().synchronize()
    torch.cuda.mem_get_info = cupy.cuda.runtime.memGetInfo
    torch.cuda.empty_cache = torch.cuda._sleep = lambda *_: None
    torch.serialization.register_package(1, lambda _: None, _restore)

    # A mode holds for one thread.
    def run(thread, real=threading.Thread.run):
        with _Mode():
            real(thread)

    threading.Thread.run = run
    _Mode().__enter__()
