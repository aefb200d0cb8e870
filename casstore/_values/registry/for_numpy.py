"""Codecs for dtypes, for NumPy's text, time and structured arrays, and for scalars in `meta`."""

import sys
from typing import Any

import numpy as np

from casstore._format.dtypes import ITEM_BYTES, TensorSpec
from casstore._values.adapters import allocate_on_host, source_of
from casstore._values.adapters.for_numpy import numpy_dtype, read_only_error, unsupported_dtype
from casstore._values.registry.base import Codec
from casstore.errors import UnsupportedValueError

_SPECIAL_KINDS = "STUMmV"


def _encode_dtype(dtype: np.dtype[Any]) -> Any:
    """Encode a dtype as plain data. The `descr` of `.npy` would lose bfloat16 and field order."""
    if dtype.metadata:
        raise unsupported_dtype(dtype)
    if dtype.subdtype is not None:
        return _encode_dtype(dtype.base), dtype.shape
    if dtype.names is not None and dtype.fields is not None:
        fields: list[Any] = [dtype.fields[name] for name in dtype.names]
        return {
            "names": list(dtype.names),
            "formats": [_encode_dtype(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": [field[2] if len(field) > 2 else None for field in fields],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    if dtype.kind == "T":
        options = (name for name in ("coerce", "na_object") if hasattr(dtype, name))
        return ["strings", {name: getattr(dtype, name) for name in options}]
    is_built_in = dtype.type.__module__ == "numpy"
    if not is_built_in and (dtype.name not in ITEM_BYTES or numpy_dtype(dtype.name) != dtype):
        raise unsupported_dtype(dtype)
    return dtype.str if is_built_in else dtype.name


def _decode_dtype(described: Any) -> Any:
    match described:
        case str():
            return numpy_dtype(described) if described in ITEM_BYTES else np.dtype(described)
        case ["strings", dict(options)]:
            if not hasattr(np.dtypes, "StringDType"):
                raise UnsupportedValueError("arrays of StringDType need NumPy 2: upgrade NumPy")
            return np.dtypes.StringDType(**options)
        case [base, shape]:
            return np.dtype((_decode_dtype(base), shape))
    return np.dtype(described | {"formats": list(map(_decode_dtype, described["formats"]))})


def _encode_array(array: Any) -> dict[str, Any]:
    """Encode an array as its bytes, with one more axis. That needs no copy, for any strides."""
    parts = {"dtype": _encode_dtype(array.dtype)}
    if array.dtype.kind == "T":
        return parts | {"strings": array.tolist(), "shape": array.shape}
    if array.dtype.hasobject or not array.dtype.itemsize:
        raise unsupported_dtype(array.dtype)
    return parts | {"data": np.asarray(array)[..., None].view(np.uint8)}


def _decode_array(parts: dict[str, Any]) -> Any:
    dtype = _decode_dtype(parts["dtype"])
    if "strings" in parts:
        return np.array(parts["strings"], dtype).reshape(parts["shape"])
    return parts["data"].view(dtype).squeeze(-1)


def _spec_of(array: Any) -> TensorSpec:
    return TensorSpec(str(array.dtype), array.shape)


def _assign(array: Any, values: Any) -> None:
    if not array.flags.writeable:
        raise read_only_error()
    array[...] = values


def _encode_scalar(scalar: np.generic) -> dict[str, Any]:
    parts = _encode_array(np.asarray(scalar))
    return {"dtype": parts["dtype"], "bytes": parts["data"].tobytes()}


def _decode_scalar(parts: dict[str, Any]) -> Any:
    return np.frombuffer(bytearray(memoryview(parts["bytes"])), _decode_dtype(parts["dtype"]))[0]


def _encode_in_meta(array: Any) -> dict[str, Any]:
    source = source_of(array)
    assert source is not None
    data = source.copy().memory
    kind = "numpy" if source.kind == "cupy" else source.kind
    return {"framework": kind, "number": data.view(numpy_dtype(source.spec.dtype))[0]}


def _decode_in_meta(parts: dict[str, Any]) -> Any:
    """Return a 0-d array, or a NumPy scalar if the array's framework is not imported yet.

    Importing a framework would make listing names slow.
    """
    framework, number = parts["framework"], parts["number"]
    if framework not in ("numpy", "torch", "jax") or sys.modules.get(framework) is None:
        return number
    try:
        memory, finish = allocate_on_host(framework, TensorSpec(number.dtype.name, ()), {})
    except UnsupportedValueError:  # such as float64 in JAX without jax_enable_x64
        return number
    memory[:] = np.frombuffer(number.tobytes(), np.uint8)
    return finish()


def _decode_jax_type(described: Any) -> Any:
    dtype = _decode_dtype(described)
    return getattr(sys.modules.get("jax.numpy"), dtype.name, dtype.type)


def _encode_scalar_type(cls: type) -> Any:
    try:
        if (dtype := np.dtype(cls)).type is cls or _decode_dtype(dtype.str) == dtype:
            return _encode_dtype(dtype)
    except TypeError:
        pass
    raise UnsupportedValueError(
        f"the class {cls.__name__} is not a dtype: use a concrete type such as np.float32"
    )


_ARRAY = Codec("numpy.ndarray", None, _encode_array, _decode_array, "array", _spec_of, _assign)
_RECORD_ARRAY = Codec(
    "numpy.recarray",
    np.recarray,
    _encode_array,
    lambda parts: _decode_array(parts).view(np.recarray),
    "array",
    _spec_of,
    _assign,
)
_SCALAR = Codec("numpy.generic", None, _encode_scalar, _decode_scalar)
_DTYPE = Codec("numpy.dtype", None, _encode_dtype, _decode_dtype)
_TYPE = Codec(
    "numpy.type", None, _encode_scalar_type, lambda described: _decode_dtype(described).type
)
_JAX_TYPE = Codec("jax.numpy.type", None, lambda cls: _encode_dtype(cls.dtype), _decode_jax_type)
IN_META = Codec("casstore.Scalar", None, _encode_in_meta, _decode_in_meta)

CODECS = [_ARRAY, _RECORD_ARRAY, _SCALAR, _DTYPE, _TYPE, _JAX_TYPE, IN_META]


def codec_of(value: Any) -> Codec | None:
    if type(value) in (np.ndarray, np.memmap, np.datetime64, np.timedelta64, np.void, np.record):
        # The dtypes of ml_dtypes, such as bfloat16, have kind V too, but need no codec.
        if value.dtype.kind not in _SPECIAL_KINDS or value.dtype.type.__module__ == "ml_dtypes":
            return None
        return _ARRAY if isinstance(value, np.ndarray) else _SCALAR
    if isinstance(value, np.dtype):
        return _DTYPE
    if isinstance(value, type):
        if issubclass(value, np.generic) and value.__module__ in ("numpy", "ml_dtypes"):
            return _TYPE
        if type(value) is type(getattr(sys.modules.get("jax.numpy"), "float32", None)):
            return _JAX_TYPE
    return None
