"""The adapter for PyTorch tensors."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from casstore._format.dtypes import ITEM_BYTES, TensorSpec
from casstore._repository.objects.sources import MemorySource, Source, Traits
from casstore._runtime.memory import DeviceSpan, Memory
from casstore._values.adapters.base import Adapter, Placement, Target, View
from casstore._values.adapters.sources import GpuSource, StridedSource, host_source
from casstore.errors import DeviceError, MismatchError, UnsupportedValueError

_DTYPES = {name: getattr(torch, name) for name in ITEM_BYTES if hasattr(torch, name)}
_CPU = torch.device("cpu")
# The allocator of the code that `torch.compile` generates. It is private, so it may be missing.
_empty_strided = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# Types that NumPy has, and that every torch operation takes, by their size.
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().resolve_conj().resolve_neg().view(_CARRIERS[tensor.element_size()])


def _is_stored_layout(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


@contextmanager
def _on(placement: Placement) -> Iterator[None]:
    """Enter the caller's stream and its GPU, or torch would open a context on the first GPU."""
    if placement.gpu is None:
        yield
        return
    with torch.cuda.device(placement.gpu), torch.cuda.stream(placement.stream):
        yield


def _span(tensor: torch.Tensor, placement: Placement) -> DeviceSpan:
    return DeviceSpan(tensor.device.index, tensor.data_ptr(), tensor.nbytes, tensor, placement)


class _HostView:
    """Shows NumPy a tensor's memory. `Tensor.numpy()` would stop its storage from resizing."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._storage = tensor.untyped_storage()
        size = tensor.element_size()
        self.__array_interface__ = {
            "shape": tuple(tensor.shape),
            "strides": tuple(step * size for step in tensor.stride()),
            "typestr": "<c16" if size == 16 else f"<u{size}",
            "data": (tensor.data_ptr(), False),
            "version": 3,
        }


def _host_view(tensor: torch.Tensor) -> NDArray[Any]:
    return np.asarray(_HostView(tensor)) if tensor.numel() else np.empty(0, np.uint8)


class _FlatView:
    """`_HostView` of a contiguous tensor, as bytes."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._storage = tensor.untyped_storage()
        data, shape = (tensor.data_ptr(), False), (tensor.nbytes,)
        self.__array_interface__ = {"shape": shape, "typestr": "|u1", "data": data, "version": 3}


def _flat_view(tensor: torch.Tensor) -> Memory:
    return np.asarray(_FlatView(tensor)) if tensor.numel() else np.empty(0, np.uint8)


def _dtype_of(spec: TensorSpec) -> Any:
    if spec.dtype not in _DTYPES:
        raise UnsupportedValueError(f"torch has no {spec.dtype}")
    return _DTYPES[spec.dtype]


def _empty_on_host(spec: TensorSpec) -> torch.Tensor:
    """Like `torch.empty`, which releases the GIL. Beside a busy thread, that costs 5 ms a call."""
    dtype = _dtype_of(spec)
    if _empty_strided is None or 0 in spec.shape:
        return torch.empty(spec.shape, dtype=dtype, device=_CPU)
    tensor: torch.Tensor = _empty_strided(spec.shape, _strides_of(spec.shape), dtype)
    return tensor


@lru_cache(maxsize=1024)
def _strides_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def traits_of(tensor: torch.Tensor) -> Traits:
    traits: Traits = {"requires_grad": True} if tensor.requires_grad else {}
    if type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter):
        traits["parameter"] = True
    return traits


def with_traits(tensor: torch.Tensor, traits: Traits) -> torch.Tensor:
    needs_gradient = traits.get("requires_grad") is True
    if traits.get("parameter"):
        return torch.nn.Parameter(tensor, needs_gradient)
    return tensor.requires_grad_() if needs_gradient else tensor


def _finish(tensor: torch.Tensor, traits: Traits, placement: Placement) -> torch.Tensor:
    placed = tensor if placement.elsewhere is None else tensor.to(placement.elsewhere)
    return with_traits(placed, traits)


def _is_expanded(tensor: torch.Tensor) -> bool:
    sizes = zip(tensor.stride(), tensor.shape, strict=True)
    return tensor.numel() > 0 and any(stride == 0 < size - 1 for stride, size in sizes)


class TorchAdapter(Adapter):
    name = "torch"

    def __init__(self) -> None:
        self._host = Placement(self)

    def owns(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def spec(self, array: Any) -> TensorSpec:
        if type(array) not in (torch.Tensor, torch.nn.Parameter):
            raise UnsupportedValueError(
                f"a {type(array).__name__} would come back as a plain tensor"
            )
        if array.layout != torch.strided or array.is_nested:
            raise UnsupportedValueError(f"a nested or {array.layout} tensor is not a dense array")
        if array.dtype not in _NAMES:
            raise UnsupportedValueError(f"the dtype {array.dtype} is not supported")
        return TensorSpec(_NAMES[array.dtype], tuple(array.shape))

    def source(self, array: Any) -> Source:
        spec = self.spec(array)
        if array.is_meta:
            raise UnsupportedValueError("a tensor on the meta device has no data")
        if attributes := [name for name in vars(array) if not name.startswith("_")]:
            raise UnsupportedValueError(f"the tensor's attribute {attributes[0]!r} would be lost")
        if any(getattr(array, "names", ())):
            raise UnsupportedValueError("the names of the tensor's dimensions would be lost")
        if array.numel() and not array.untyped_storage().nbytes():
            raise UnsupportedValueError("the tensor's storage has been freed")
        traits = traits_of(array)
        if array.is_cpu and not (array.is_conj() or array.is_neg()):
            if array.is_contiguous():
                return MemorySource(self.name, spec, traits, _flat_view(array))
            return host_source(self.name, spec, traits, _host_view(array))
        tensor, placement = array.detach(), self.placement_of(array)

        def to_host(part: torch.Tensor) -> NDArray[Any]:
            with _on(placement):
                return _bits(part).cpu().numpy()

        def pack(part: torch.Tensor) -> DeviceSpan:
            with _on(placement):
                return _span(_bits(part).contiguous(), placement)

        if placement.gpu is None:
            return StridedSource(self.name, spec, traits, tensor, to_host)
        memory = _span(tensor, placement) if _is_stored_layout(tensor) else pack
        return GpuSource(self.name, spec, traits, tensor, to_host, placement.gpu, memory)

    def placement(self, gpu: int | None) -> Placement:
        if gpu is None:
            return self._host
        if not torch.cuda.is_available():
            raise DeviceError(f"torch {torch.__version__} cannot use cuda:{gpu}")
        return Placement(self, gpu, torch.cuda.current_stream(gpu))

    def placement_of(self, array: Any) -> Placement:
        if array.is_cuda and torch.version.hip is None:
            return self.placement(array.device.index)
        return (
            self._host
            if array.is_cpu or array.is_meta
            else Placement(self, None, None, array.device)
        )

    def allocate(self, spec: TensorSpec, traits: Traits, placement: Placement) -> Target:
        if placement.gpu is None:
            # From torch's own allocator, because no other storage can be resized.
            tensor = _empty_on_host(spec)
            return Target(_flat_view(tensor), partial(_finish, tensor, traits, placement))
        device = f"cuda:{placement.gpu}"
        try:
            with _on(placement):
                tensor = torch.empty(spec.shape, dtype=_dtype_of(spec), device=device)
        except torch.cuda.OutOfMemoryError as error:
            raise DeviceError(f"{device} is out of memory for {spec}: {error}") from None
        return Target(_span(tensor, placement), partial(_finish, tensor, traits, placement))

    def wrap(
        self, memory: Memory, spec: TensorSpec, traits: Traits, placement: Placement
    ) -> Target:
        tensor = torch.frombuffer(memory, dtype=_dtype_of(spec)).resize_(spec.shape)
        return Target(memory, partial(_finish, tensor, traits, placement))

    def memory_of(self, array: Any, placement: Placement) -> Memory | DeviceSpan | None:
        if array.is_meta or (array.numel() and not array.untyped_storage().nbytes()):
            raise MismatchError("the tensor has no memory: use like= instead")
        if placement.elsewhere is None and _is_stored_layout(array):
            return _flat_view(array) if placement.gpu is None else _span(array, placement)
        if _is_expanded(array):
            raise MismatchError("the tensor is expanded, so its elements share memory")
        return None

    def assign(self, array: Any, values: Any) -> None:
        with torch.inference_mode(array.is_inference()), torch.no_grad():
            if array.element_size() == 1:  # torch cannot copy the narrowest types as such
                array, values = array.view(torch.uint8), values.view(torch.uint8)
            array.copy_(values)

    @contextmanager
    def working(self, placement: Placement) -> Iterator[None]:
        with _on(placement):
            yield
            if placement.gpu is not None:
                placement.stream.synchronize()

    def note_written(self, array: Any) -> None:
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)  # or a pending backward pass goes wrong

    def owner(self, array: Any) -> object:
        return array.untyped_storage().data_ptr()

    def view_of(self, array: Any) -> View | None:
        if array.is_conj() or array.is_neg() or _is_expanded(array) or not array.data_ptr():
            return super().view_of(array)
        strides = tuple(step * array.element_size() for step in array.stride())
        return View(array.device, array.data_ptr(), strides)

    def share(self, arrays: list[Any], views: list[View], size: int) -> list[Any]:
        storage = torch.zeros(size, dtype=torch.uint8, device=arrays[0].device).untyped_storage()
        shared = []
        for array, view in zip(arrays, views, strict=True):
            item, strides = array.element_size(), view.strides or ()
            if any(step < 0 or step % item for step in (view.start, *strides)):
                return super().share(arrays, views, size)
            steps = [step // item for step in strides]
            tensor = array.new_empty(0).set_(storage, view.start // item, array.shape, steps)
            _bits(tensor).copy_(_bits(array))
            shared.append(with_traits(tensor, traits_of(array)))
        return shared

    def alias(self, array: Any, traits: Traits) -> Any:
        is_alike = traits_of(array).keys() == traits.keys() & {"parameter", "requires_grad"}
        return array if is_alike else with_traits(array.detach(), traits)


ADAPTER = TorchAdapter()
