"""The adapter for NumPy arrays, with bfloat16 and the narrower types from ml_dtypes."""

from functools import cache
from typing import Any

import numpy as np

from casstore._format.dtypes import ITEM_BYTES, SUB_BYTE, TensorSpec
from casstore._repository.objects.sources import Source, Traits
from casstore._runtime.memory import Memory
from casstore._values.adapters.base import Adapter, Layout, Placement, Target
from casstore._values.adapters.sources import flat_bytes, host_source, is_stored_layout
from casstore.errors import MismatchError, UnsupportedValueError


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in ("complex32", "float4_e2m1fn_x2") or name.startswith("bits"):
        raise UnsupportedValueError(f"the dtype {name} exists only in torch: use framework='torch'")
    if name in SUB_BYTE or name.startswith(("bfloat", "float8")):
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return extended
    return np.dtype(name)


_name_of = cache(lambda dtype: dtype.name)  # NumPy computes `name` on every access


def dtype_name(dtype: np.dtype[Any]) -> str:
    name: str = _name_of(dtype)
    if name not in ITEM_BYTES or dtype.fields is not None or dtype.metadata:
        raise unsupported_dtype(dtype)
    return name


def unsupported_dtype(dtype: np.dtype[Any]) -> UnsupportedValueError:
    if dtype.metadata:
        return UnsupportedValueError(
            f"the metadata of the dtype {dtype} would be lost: use a dtype without metadata"
        )
    advice = "tolist() or astype()" if dtype.hasobject else "astype()"
    return UnsupportedValueError(f"the dtype {dtype} is not supported: convert it with {advice}")


def read_only_error() -> MismatchError:
    return MismatchError("the array is read-only: pass a writable array, or use like= instead")


class NumpyAdapter(Adapter):
    name = "numpy"

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def spec(self, array: Any) -> TensorSpec:
        if type(array) not in (np.ndarray, np.memmap):
            raise UnsupportedValueError(
                f"a {type(array).__name__} would come back as a plain array"
            )
        return TensorSpec(dtype_name(array.dtype), array.shape)

    def source(self, array: Any) -> Source:
        return host_source(self.name, self.spec(array), {}, np.asarray(array))

    def placement(self, gpu: int | None) -> Placement:
        if gpu is not None:
            raise ValueError("NumPy arrays cannot be on a GPU: use framework='cupy'")
        return Placement(self)

    def placement_of(self, array: Any) -> Placement:
        return Placement(self)

    def allocate(self, spec: TensorSpec, traits: Traits, placement: Placement) -> Target:
        array = np.empty(spec.shape, numpy_dtype(spec.dtype))
        return Target(flat_bytes(array), lambda: array)

    def wrap(
        self, memory: Memory, spec: TensorSpec, traits: Traits, placement: Placement
    ) -> Target:
        array = np.ndarray(spec.shape, numpy_dtype(spec.dtype), memory)
        return Target(memory, lambda: array)

    def memory_of(self, array: Any, placement: Placement) -> Memory | None:
        if not array.flags.writeable:
            raise read_only_error()
        return flat_bytes(np.asarray(array)) if is_stored_layout(array) else None

    def assign(self, array: Any, values: Any) -> None:
        array[...] = values

    def owner(self, array: Any) -> object:
        return id(array) if array.base is None else None

    def layout_of(self, array: Any) -> Layout:
        if array.dtype.byteorder == ">":
            return super().layout_of(array)
        return Layout(None, array.ctypes.data, array.strides)

    def share(self, arrays: list[Any], layouts: list[Layout], size: int) -> list[Any]:
        memory, shared = np.zeros(size, np.uint8), []
        for array, layout in zip(arrays, layouts, strict=True):
            shared.append(
                np.ndarray(array.shape, array.dtype, memory, layout.start, layout.strides)
            )
            shared[-1][...] = array
        return shared


ADAPTER = NumpyAdapter()
