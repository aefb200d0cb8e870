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
from casstore._gpu.capture import relaxed_capture
from casstore._repository.objects.sources import MemorySource, Source, Traits
from casstore._runtime.memory import DeviceSpan, Memory
from casstore._values.adapters.base import Adapter, Layout, Placement, Target
from casstore._values.adapters.sources import GpuSource, StridedSource, host_source
from casstore.errors import DeviceError, MismatchError, UnsupportedValueError

_DTYPES = {name: getattr(torch, name) for name in ITEM_BYTES if hasattr(torch, name)}
_CPU = torch.device("cpu")
NO_DATA = "a tensor on the meta device has no data: initialise or load it before you save it"
NO_MEMORY = "the tensor has no memory, as it is on the meta device or was freed: use like= instead"
# The allocator that compiled code uses. It keeps the GIL, but it is private and may be missing.
_empty_strided = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# For each element size, a dtype that NumPy has and that every torch operation accepts.
_DTYPES_BY_SIZE = {
    1: torch.uint8,
    2: torch.int16,
    4: torch.int32,
    8: torch.int64,
    16: torch.complex128,
}


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor's elements, bit for bit, in a dtype that can be copied anywhere."""
    return tensor.detach().resolve_conj().resolve_neg().view(_DTYPES_BY_SIZE[tensor.element_size()])


def _is_stored_layout(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


@contextmanager
def _on_stream(placement: Placement) -> Iterator[None]:
    """Switch to the caller's GPU and stream. Otherwise torch opens a context on the first GPU."""
    if placement.gpu is None:
        yield
        return
    with relaxed_capture(), torch.cuda.device(placement.gpu), torch.cuda.stream(placement.stream):
        yield


def _span(tensor: torch.Tensor, placement: Placement) -> DeviceSpan:
    return DeviceSpan(tensor.device.index, tensor.data_ptr(), tensor.nbytes, tensor, placement)


class _ArrayInterface:
    """Exposes a tensor's memory to NumPy. `Tensor.numpy()` would make its storage unresizable."""

    def __init__(self, tensor: torch.Tensor, interface: dict[str, Any]) -> None:
        self._storage = tensor.untyped_storage()  # keeps the memory alive
        interface["data"] = tensor.data_ptr(), False
        self.__array_interface__ = interface


def _strided_view(tensor: torch.Tensor) -> NDArray[Any]:
    """Return a NumPy view of a CPU tensor that is not contiguous, and therefore not empty."""
    size = tensor.element_size()
    interface = {
        "shape": tuple(tensor.shape),
        "strides": tuple(step * size for step in tensor.stride()),
        "typestr": "<c16" if size == 16 else f"<u{size}",
        "version": 3,
    }
    return np.asarray(_ArrayInterface(tensor, interface))


def _flat_view(tensor: torch.Tensor) -> Memory:
    """Return a NumPy view of the bytes of a contiguous CPU tensor."""
    if not (size := tensor.nbytes):
        return np.empty(0, np.uint8)
    return np.asarray(_ArrayInterface(tensor, {"shape": (size,), "typestr": "|u1", "version": 3}))


def _dtype_of(spec: TensorSpec) -> Any:
    if spec.dtype not in _DTYPES:
        raise UnsupportedValueError(
            f"torch has no {spec.dtype}: upgrade torch, or use framework='numpy'"
        )
    return _DTYPES[spec.dtype]


def _empty_on_host(spec: TensorSpec) -> torch.Tensor:
    """Like `torch.empty`, but keep the GIL. Getting it back from a busy thread takes 5 ms."""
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
    placed = tensor if placement.other_device is None else tensor.to(placement.other_device)
    return with_traits(placed, traits)


def _is_expanded(tensor: torch.Tensor) -> bool:
    sizes = zip(tensor.stride(), tensor.shape, strict=True)
    return tensor.numel() > 0 and any(stride == 0 and size > 1 for stride, size in sizes)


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
            raise UnsupportedValueError(
                f"a nested or {array.layout} tensor is not a dense array: convert it to one"
            )
        if array.dtype not in _NAMES:
            raise UnsupportedValueError(
                f"the dtype {array.dtype} is not supported: convert it with to() or view()"
            )
        return TensorSpec(_NAMES[array.dtype], tuple(array.shape))

    def source(self, array: Any) -> Source:
        spec = self.spec(array)
        if array.is_meta:
            raise UnsupportedValueError(NO_DATA)
        if attributes := [name for name in vars(array) if not name.startswith("_")]:
            raise UnsupportedValueError(
                f"the tensor's attribute {attributes[0]!r} would be lost: pass tensor.detach()"
            )
        if any(getattr(array, "names", ())):
            raise UnsupportedValueError(
                "the names of the tensor's dimensions would be lost: pass tensor.rename(None)"
            )
        if array.numel() and not array.untyped_storage().nbytes():
            raise UnsupportedValueError(
                "the tensor's storage has been freed: save it while its data is in memory"
            )
        traits = traits_of(array)
        if array.is_cpu and not (array.is_conj() or array.is_neg()):
            if array.is_contiguous():
                return MemorySource(self.name, spec, traits, _flat_view(array))
            return host_source(self.name, spec, traits, _strided_view(array))
        tensor, placement = array.detach(), self.placement_of(array)

        def to_host(part: torch.Tensor) -> NDArray[Any]:
            with _on_stream(placement):
                return _bits(part).cpu().numpy()

        def pack(part: torch.Tensor) -> DeviceSpan:
            with _on_stream(placement):
                return _span(_bits(part).contiguous(), placement)

        if placement.gpu is None:
            return StridedSource(self.name, spec, traits, tensor, to_host)
        memory = _span(tensor, placement) if _is_stored_layout(tensor) else pack
        return GpuSource(self.name, spec, traits, tensor, to_host, placement.gpu, memory)

    def placement(self, gpu: int | None) -> Placement:
        if gpu is None:
            return self._host
        if not torch.cuda.is_available():
            raise DeviceError(
                f"torch {torch.__version__} cannot use cuda:{gpu}: "
                "install a build of torch with CUDA, and check the driver"
            )
        return Placement(self, gpu, torch.cuda.current_stream(gpu))

    def placement_of(self, array: Any) -> Placement:
        if array.is_cuda and torch.version.hip is None:
            return self.placement(array.device.index)
        if array.is_cpu or array.is_meta:
            return self._host
        return Placement(self, other_device=array.device)

    def allocate(self, spec: TensorSpec, traits: Traits, placement: Placement) -> Target:
        if placement.gpu is None:
            # Use torch's allocator, because torch cannot resize memory from any other.
            tensor = _empty_on_host(spec)
            return Target(_flat_view(tensor), partial(_finish, tensor, traits, placement))
        device = f"cuda:{placement.gpu}"
        try:
            with _on_stream(placement):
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
            raise MismatchError(NO_MEMORY)
        if placement.other_device is None and _is_stored_layout(array):
            return _flat_view(array) if placement.gpu is None else _span(array, placement)
        if _is_expanded(array):
            raise MismatchError(
                "the tensor is expanded, so its elements share memory: use like= instead"
            )
        return None

    def assign(self, array: Any, values: Any) -> None:
        with torch.inference_mode(array.is_inference()), torch.no_grad():
            if array.element_size() == 1:  # torch has no copy kernel for some one-byte dtypes
                array, values = array.view(torch.uint8), values.view(torch.uint8)
            array.copy_(values)

    @contextmanager
    def on_stream(self, placement: Placement) -> Iterator[None]:
        with _on_stream(placement):
            yield
            if placement.gpu is not None:
                placement.stream.synchronize()

    def mark_modified(self, array: Any) -> None:
        # Make a pending backward pass fail, instead of silently using the new values.
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)

    def owner(self, array: Any) -> object:
        return array.untyped_storage().data_ptr()

    def layout_of(self, array: Any) -> Layout:
        if array.is_conj() or array.is_neg() or _is_expanded(array) or not array.data_ptr():
            return super().layout_of(array)
        strides = tuple(step * array.element_size() for step in array.stride())
        return Layout(array.device, array.data_ptr(), strides)

    def share(self, arrays: list[Any], layouts: list[Layout], size: int) -> list[Any]:
        storage = torch.zeros(size, dtype=torch.uint8, device=arrays[0].device).untyped_storage()
        shared = []
        for array, layout in zip(arrays, layouts, strict=True):
            item, strides = array.element_size(), layout.strides or ()
            if any(step < 0 or step % item for step in (layout.start, *strides)):
                return super().share(arrays, layouts, size)
            steps = [step // item for step in strides]
            tensor = array.new_empty(0).set_(storage, layout.start // item, array.shape, steps)
            _bits(tensor).copy_(_bits(array))
            shared.append(with_traits(tensor, traits_of(array)))
        return shared

    def alias(self, array: Any, traits: Traits) -> Any:
        has_traits = traits_of(array).keys() == traits.keys() & {"parameter", "requires_grad"}
        return array if has_traits else with_traits(array.detach(), traits)


ADAPTER = TorchAdapter()
