"""Codecs for torch's constants, and for tensors that are more than a plain dense array."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from casstore._format.dtypes import TensorSpec
from casstore._values.adapters.for_torch import NO_DATA, NO_MEMORY, traits_of, with_traits
from casstore._values.registry.base import Codec, name_of
from casstore.errors import MismatchError, UnsupportedValueError

Parts = dict[str, Any]

_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_BY_COLUMNS = (torch.sparse_csc, torch.sparse_bsc)
_PACKED = (torch.quint4x2, torch.quint2x4)


def _short_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def _constant_codec(cls: type) -> Codec:
    known = {_short_name(value): value for value in vars(torch).values() if type(value) is cls}
    return Codec(f"torch.{cls.__name__}", cls, _short_name, known.__getitem__)


def _allowed_class(name: str) -> type | None:
    """Return the class of this name that was passed to `torch.serialization.add_safe_globals`."""
    for entry in torch.serialization.get_safe_globals():
        cls = entry[0] if type(entry) is tuple else entry
        if isinstance(cls, type) and name_of(cls) == name:
            return cls
    return None


def _bytes_of(storage: Any) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _encode_storage(storage: Any) -> Parts:
    if isinstance(storage, torch.UntypedStorage):
        return {"bytes": _bytes_of(storage), "dtype": None}
    return {"bytes": _bytes_of(storage._untyped_storage), "dtype": storage.dtype}


def _decode_storage(parts: Parts) -> Any:
    storage, dtype = parts["bytes"].untyped_storage(), parts["dtype"]
    typed: Any = torch.storage.TypedStorage
    return storage if dtype is None else typed(wrap_storage=storage, dtype=dtype, _internal=True)


def _encode_sparse(tensor: Any) -> Parts:
    if tensor.layout == torch.sparse_coo:
        parts = {"indices": [tensor._indices()], "coalesced": tensor.is_coalesced()}
    elif tensor.layout in _BY_ROWS:
        parts = {"indices": [tensor.crow_indices(), tensor.col_indices()]}
    else:
        parts = {"indices": [tensor.ccol_indices(), tensor.row_indices()]}
    values = tensor._values() if tensor.is_sparse else tensor.values()
    return {"layout": tensor.layout, **parts, "values": values, "shape": tuple(tensor.shape)}


def _decode_sparse(parts: Parts) -> torch.Tensor:
    arguments = *parts["indices"], parts["values"], parts["shape"]
    # Check the indices, because one that is out of bounds would make torch corrupt memory.
    options = {"check_invariants": True, "device": parts["values"].device}
    if parts["layout"] == torch.sparse_coo:
        return torch.sparse_coo_tensor(*arguments, is_coalesced=parts["coalesced"], **options)
    return torch.sparse_compressed_tensor(*arguments, layout=parts["layout"], **options)


def _encode_quantized(tensor: Any) -> Parts:
    if tensor.qscheme() == torch.per_tensor_affine:
        scheme = {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    else:
        scheme = {
            "scales": tensor.q_per_channel_scales(),
            "zero_points": tensor.q_per_channel_zero_points(),
            "axis": tensor.q_per_channel_axis(),
        }
    if tensor.dtype not in _PACKED:
        integers = tensor.int_repr()
    elif tensor.is_contiguous() and not tensor.storage_offset():
        integers = _bytes_of(tensor.untyped_storage())
    else:
        raise UnsupportedValueError(
            f"a view of a {tensor.dtype} tensor is not supported: save the whole tensor"
        )
    shape = tuple(tensor.shape)
    return {"integers": integers, "scheme": scheme, "dtype": tensor.dtype, "shape": shape}


def _decode_quantized(parts: Parts) -> torch.Tensor:
    integers, scheme = parts["integers"], parts["scheme"]
    by_channel = "axis" in scheme
    empty: Any = (
        torch._empty_per_channel_affine_quantized if by_channel else torch._empty_affine_quantized
    )
    tensor: torch.Tensor = empty(
        parts["shape"], dtype=parts["dtype"], device=integers.device, **scheme
    )
    if (memory := _bytes_of(tensor.untyped_storage())).numel():
        content = integers.reshape(-1).view(torch.uint8)[: memory.numel()]
        memory.copy_(content.view(memory.shape))
    return tensor


def _encode_nested(tensor: Any) -> Parts:
    if tensor.layout != torch.jagged:
        return {"tensors": list(tensor.unbind()), "dtype": tensor.dtype}
    jagged = {"values": tensor.values(), "offsets": tensor.offsets(), "lengths": tensor.lengths()}
    return {"jagged": jagged | {"jagged_dim": tensor._ragged_idx}}


def _decode_nested(parts: Parts) -> torch.Tensor:
    if "jagged" in parts:
        return torch.nested.nested_tensor_from_jagged(**parts["jagged"])
    return torch.nested.nested_tensor(parts["tensors"], dtype=parts["dtype"])


def _encode_flattened(tensor: Any) -> Parts:
    names, context = tensor.__tensor_flatten__()
    return {
        "tensors": {name: getattr(tensor, name) for name in names},
        "context": context,
        "shape": tuple(tensor.shape),
        "strides": tensor.stride(),
    }


def _decode_flattened(cls: Any, parts: Parts) -> Any:
    shape = torch.Size(parts["shape"])
    return cls.__tensor_unflatten__(parts["tensors"], parts["context"], shape, parts["strides"])


def _encode_dense(tensor: Any) -> Parts:
    """Encode a dense tensor that has attributes, or whose subclass adds only attributes."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    attributes = _public_attributes(tensor) if is_plain else dict(vars(tensor))
    with torch._C.DisableTorchFunctionSubclass():
        data = tensor.detach().as_subclass(torch.Tensor)
    return {"data": with_traits(data, traits_of(tensor)), "attributes": attributes}


def _decode_dense(cls: Any, parts: Parts) -> Any:
    data = parts["data"]
    tensor: Any = data
    if cls is not None:
        tensor = torch.Tensor._make_subclass(cls, data.detach(), data.requires_grad)
    tensor.__dict__.update(parts["attributes"])
    return tensor


def _public_attributes(tensor: torch.Tensor) -> Parts:
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_")}


def _decode_returned(parts: Parts) -> Any:
    """Rebuild the result of a function such as `torch.max`, which is not a named tuple."""
    if not issubclass(cls := vars(torch.return_types)[parts["name"]], tuple):
        raise TypeError(f"{parts['name']} is not a type of result")
    return cls(parts["values"])


def _spec_of(tensor: Any) -> TensorSpec:
    shape = (tensor.size(0),) if tensor.is_nested else tensor.shape
    return TensorSpec(_short_name(tensor.dtype), tuple(shape))


def _assign(tensor: Any, values: Any) -> None:
    if tensor.is_meta:
        raise MismatchError(NO_MEMORY)
    try:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if tensor.layout == values.layout and tensor.layout in (*_BY_ROWS, *_BY_COLUMNS):
                tensor.resize_as_sparse_(values)
            tensor.copy_(values)
    except (RuntimeError, ValueError, AssertionError) as error:
        raise MismatchError(
            f"torch cannot copy the stored tensor in place ({error}): use like= instead"
        ) from None
    if not hasattr(tensor, "__tensor_flatten__"):  # otherwise its attributes were just copied
        vars(tensor).update(_public_attributes(values))


def _tensor_codec(
    name: str, encode: Callable[[Any], Parts], decode: Callable[[Parts], Any], cls: Any = None
) -> Codec:
    """Build a codec that also keeps `requires_grad`, the `Parameter` type and attributes."""

    def encode_all(tensor: Any) -> Parts:
        if tensor.is_meta:
            raise UnsupportedValueError(NO_DATA)
        parts = encode(tensor if cls else tensor.detach())
        attributes = {} if cls else _public_attributes(tensor)
        return parts | {"traits": traits_of(tensor), "attributes": attributes}

    def decode_all(parts: Parts) -> Any:
        tensor = with_traits(decode(parts), parts["traits"])
        vars(tensor).update(parts["attributes"])
        return tensor

    inner = _allowed_class if cls else None
    return Codec(name, cls, encode_all, decode_all, "array", _spec_of, _assign, inner)


def subclass_codec(cls: Any, name: str) -> Codec:
    if hasattr(cls, "__tensor_flatten__") and hasattr(cls, "__tensor_unflatten__"):
        return _tensor_codec(name, _encode_flattened, partial(_decode_flattened, cls), cls)
    if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise UnsupportedValueError(
            f"{name_of(cls)} has no __tensor_flatten__: register it with encode= and decode="
        )
    decode = partial(_decode_dense, cls)
    return Codec(name, cls, _encode_dense, decode, "array", _spec_of, _assign, _allowed_class)


_DENSE = Codec(
    "torch.Tensor", None, _encode_dense, partial(_decode_dense, None), "array", _spec_of, _assign
)
_SPARSE = _tensor_codec("torch.sparse", _encode_sparse, _decode_sparse)
_QUANTIZED = _tensor_codec("torch.quantized", _encode_quantized, _decode_quantized)
_NESTED = _tensor_codec("torch.nested", _encode_nested, _decode_nested)
_STORAGE = Codec("torch.Storage", None, _encode_storage, _decode_storage, "custom")
_RETURNED = Codec(
    "torch.return_types",
    None,
    lambda result: {"name": type(result).__name__, "values": tuple(result)},
    _decode_returned,
    "container",
)
_BY_TYPE: dict[type, Codec] = {
    **{cls: _constant_codec(cls) for cls in (torch.dtype, torch.layout, torch.qscheme)},
    torch.device: Codec("torch.device", torch.device, str, lambda text: torch.device(str(text))),
    torch.UntypedStorage: _STORAGE,
    torch.storage.TypedStorage: _STORAGE,
}
_BY_NAME = {
    codec.name: codec
    for codec in (*_BY_TYPE.values(), _DENSE, _SPARSE, _QUANTIZED, _NESTED, _RETURNED)
}


def codec_of(value: Any) -> Codec | None:
    if not isinstance(value, torch.Tensor):
        is_returned = type(value).__module__ == _RETURNED.name
        return _RETURNED if is_returned else _BY_TYPE.get(type(value))
    if value.is_nested:
        return _NESTED
    if (cls := type(value)) not in (torch.Tensor, torch.nn.Parameter):
        if hasattr(value, "device_mesh"):
            raise UnsupportedValueError(
                "a DTensor holds only this rank's shard: save it with "
                "Checkpoints(..., distributed=True), or with torch.distributed.checkpoint and "
                "casstore.integrations.torch.StorageWriter"
            )
        return subclass_codec(cls, name) if _allowed_class(name := name_of(cls)) is cls else None
    if value.layout in (torch.sparse_coo, *_BY_ROWS, *_BY_COLUMNS):
        return _SPARSE
    if value.is_quantized:
        return _QUANTIZED
    return _DENSE if value.layout == torch.strided and _public_attributes(value) else None


def codec_named(name: str) -> Codec | None:
    if name in _BY_NAME:
        return _BY_NAME[name]
    cls = _allowed_class(name)
    return subclass_codec(cls, name) if cls and issubclass(cls, torch.Tensor) else None
