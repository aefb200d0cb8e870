"""The adapter for CuPy arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from casstore._format.dtypes import TensorSpec
from casstore._gpu.contexts import using_device
from casstore._repository.objects.sources import Source, Traits
from casstore._runtime.memory import DeviceSpan
from casstore._values.adapters.base import Adapter, Layout, Placement, Target
from casstore._values.adapters.for_numpy import dtype_name, numpy_dtype
from casstore._values.adapters.sources import GpuSource
from casstore.errors import DeviceError, UnsupportedValueError


@contextmanager
def _on_stream(placement: Placement) -> Iterator[None]:
    assert placement.gpu is not None
    with using_device(placement.gpu), placement.stream:
        yield


def _span(array: Any, placement: Placement) -> DeviceSpan:
    return DeviceSpan(array.device.id, array.data.ptr, array.nbytes, array, placement)


def _cupy_misreads(dtype: np.dtype[Any]) -> bool:
    """Return whether CuPy would mistake the dtype for a NumPy dtype with the same type code."""
    return dtype.char in np.typecodes["All"] and dtype != np.dtype(dtype.char)


def _bits(array: Any) -> Any:
    """View narrow elements as integers, because few CuPy kernels accept bfloat16 or float8."""
    return array.view(f"u{array.itemsize}") if array.itemsize <= 2 else array


class CupyAdapter(Adapter):
    name = "cupy"

    def owns(self, value: object) -> bool:
        return isinstance(value, cupy.ndarray)

    def spec(self, array: Any) -> TensorSpec:
        if type(array) is not cupy.ndarray:
            raise UnsupportedValueError(
                f"a {type(array).__name__} would come back as a plain CuPy array"
            )
        return TensorSpec(dtype_name(array.dtype), array.shape)

    def source(self, array: Any) -> Source:
        placement = self.placement_of(array)

        def pack(part: Any) -> DeviceSpan:
            with _on_stream(placement):
                return _span(cupy.ascontiguousarray(_bits(part)), placement)

        def to_host(part: Any) -> NDArray[Any]:
            with _on_stream(placement):
                return _bits(part).get()  # type: ignore[no-any-return]

        memory = _span(array, placement) if array.flags.c_contiguous else pack
        return GpuSource(self.name, self.spec(array), {}, array, to_host, array.device.id, memory)

    def placement(self, gpu: int | None) -> Placement:
        if gpu is None:
            raise ValueError("CuPy arrays cannot be on the host: use framework='numpy', or a GPU")
        stream = cupy.cuda.get_current_stream(gpu)
        if stream.ptr == cupy.cuda.Stream.ptds.ptr:
            with using_device(gpu):
                stream.synchronize()  # on another thread, this handle means another stream
            stream = cupy.cuda.Stream.null
        return Placement(self, gpu, stream)

    def placement_of(self, array: Any) -> Placement:
        return self.placement(array.device.id)

    def allocate(self, spec: TensorSpec, traits: Traits, placement: Placement) -> Target:
        dtype = numpy_dtype(spec.dtype)
        try:
            if _cupy_misreads(dtype):
                raise TypeError
            with _on_stream(placement):
                array = cupy.empty(spec.shape, dtype)
        except MemoryError as error:
            raise DeviceError(
                f"cuda:{placement.gpu} is out of memory for {spec}: {error}"
            ) from None
        except (TypeError, ValueError):
            raise UnsupportedValueError(
                f"CuPy has no {spec.dtype}: use framework='torch' or 'jax'"
            ) from None
        return Target(_span(array, placement), lambda: array)

    def memory_of(self, array: Any, placement: Placement) -> DeviceSpan | None:
        return _span(array, placement) if array.flags.c_contiguous else None

    def assign(self, array: Any, values: Any) -> None:
        _bits(array)[...] = _bits(values)

    @contextmanager
    def on_stream(self, placement: Placement) -> Iterator[None]:
        with _on_stream(placement):
            yield
            placement.stream.synchronize()

    def owner(self, array: Any) -> object:
        return None  # an array created from a pointer can share memory and have no `base`

    def layout_of(self, array: Any) -> Layout:
        return Layout(array.device.id, array.data.ptr, array.strides)

    def share(self, arrays: list[Any], layouts: list[Layout], size: int) -> list[Any]:
        memory, shared = cupy.zeros(size, np.uint8).data, []
        for array, layout in zip(arrays, layouts, strict=True):
            if any(step % array.itemsize for step in (layout.start, *(layout.strides or ()))):
                return super().share(arrays, layouts, size)  # a GPU faults on unaligned elements
            shared.append(
                cupy.ndarray(array.shape, array.dtype, memory + layout.start, layout.strides)
            )
            self.assign(shared[-1], array)
        return shared


ADAPTER = CupyAdapter()
