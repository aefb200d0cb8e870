"""The wire format shared by the server and the clients. It needs no HTTP library."""

import json
import re
from collections.abc import Sequence
from dataclasses import fields, replace
from datetime import datetime
from numbers import Integral
from typing import Any, get_args

from casstore import Info, TensorSpec, errors
from casstore._core import ITEM_BYTES, Flattened, Traits, check_spec, rebuild
from casstore.interop import _MLFS_DTYPES as SHORT_DTYPES
from casstore.store import Framework, Key

DEFAULT_PORT = 20010
DEFAULT_MAX_BODY_BYTES = 64 << 30
DEFAULT_MAX_TRANSFERS = 32

TENSOR, LISTING, TAR = "x-tensor", "x-dir", "application/x-tar"

META = ".meta"

DTYPE = "x-tensor-dtype"
DIMS = "x-tensor-dims"
REPLACE = "x-replace"
# The remaining headers are casstore's extensions to MLFS.
TRAITS = "x-tensor-traits"
DIGEST = "x-blake3"
APPENDED = "appended"
DIGEST_BYTES = 32
VERSION = "x-version"
ERROR = "x-error"
BUSY = "x-busy"
RETRY_AFTER_SECONDS = 2

ERRORS: dict[str, type[Exception]] = {
    **{name: getattr(errors, name) for name in errors.__all__},
    **{kind.__name__: kind for kind in (IndexError, OSError, PermissionError, ValueError)},
}
"""The exception classes that the `ERROR` header can name."""

_FRAMEWORKS = get_args(Framework)
_SHORT_NAMES = {dtype: short for short, dtype in SHORT_DTYPES.items()}
_TRAIT_TYPES = {"parameter": bool, "prng": str, "requires_grad": bool, "weak_type": bool}
_INTEGER = re.compile(r"-?[0-9]{1,30}")
_TOKEN = re.compile(r"[!-~]+")


class BadRequestError(ValueError):
    pass


class BadIndexError(IndexError):
    pass


def quoted(text: str) -> str:
    """Quote untrusted text for an error message, truncated and on one line."""
    return repr(text if len(text) <= 200 else f"{text[:200]}...")


def check_token(token: str) -> str:
    if not _TOKEN.fullmatch(token):
        raise ValueError("a token is one or more visible ASCII characters, with no spaces")
    return token


def parse_integer(text: str, what: str) -> int:
    if not _INTEGER.fullmatch(text := text.strip()):
        raise BadRequestError(f"{what} has {quoted(text)} where an integer should be")
    return int(text)


def format_spec(spec: TensorSpec) -> tuple[str, str]:
    return _SHORT_NAMES.get(spec.dtype, spec.dtype), ",".join(map(str, spec.shape))


def parse_spec(code: str, dims: str) -> TensorSpec:
    if (dtype := SHORT_DTYPES.get(code, code)) not in ITEM_BYTES:
        known = ", ".join(_SHORT_NAMES.get(name, name) for name in ITEM_BYTES)
        raise BadRequestError(f"the dtype {quoted(code)} is not one of {known}")
    shape = tuple(parse_integer(dim, "dims") for dim in dims.split(",")) if dims else ()
    if any(dim < 0 for dim in shape):
        raise BadRequestError(f"dims {quoted(dims)} has a negative size")
    check_spec(spec := TensorSpec(dtype, shape))
    return spec


def format_traits(framework: str, traits: Traits) -> str:
    known = {name: value for name, value in traits.items() if name in _TRAIT_TYPES}
    return json.dumps({"framework": framework, **known})


def parse_traits(text: str | None) -> tuple[str, Traits]:
    """Parse the `TRAITS` header into a framework and traits such as `requires_grad`."""
    match _parse_json(text or "{}", TRAITS):
        case dict(traits) if (framework := traits.pop("framework", "numpy")) in _FRAMEWORKS:
            if all(type(value) is _TRAIT_TYPES.get(name) for name, value in traits.items()):
                return framework, traits
    raise BadRequestError(f"{TRAITS} has an unknown framework or trait: {quoted(text or '')}")


def format_info(info: Info) -> str:
    tensors = [
        {"key": key if isinstance(key, tuple) else [key], "dtype": spec.dtype, "shape": spec.shape}
        for key, spec in info.tensors.items()
    ]
    meta = Flattened.of(None, info.meta).meta_json()
    saved_at = info.saved_at.isoformat()
    return json.dumps(vars(info) | {"meta": meta, "saved_at": saved_at, "tensors": tensors})


def parse_info(data: dict[str, Any]) -> Info:
    """Decode an `Info`, ignoring unknown fields that a newer server may send."""
    known = {field.name: data[field.name] for field in fields(Info) if field.name in data}
    return replace(
        Info(**known),
        meta=rebuild(Flattened.from_meta_json(data["meta"]).meta),
        saved_at=datetime.fromisoformat(data["saved_at"]),
        tensors={
            key_of(tensor["key"]): TensorSpec(tensor["dtype"], tensor["shape"])
            for tensor in data["tensors"]
        },
    )


def key_of(path: Sequence[str | int]) -> Key:
    return path[0] if len(path) == 1 else tuple(path)


def parse_key(text: str) -> tuple[str | int, ...]:
    if not text.startswith("["):
        return (text,)
    segments = _parse_json(text, "key")
    if not all(type(segment) in (str, int) for segment in segments):
        raise BadRequestError(f"the key {quoted(text)} is not a list of strings and integers")
    return tuple(segments)


def _parse_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise BadRequestError(f"{what} is not valid JSON: {quoted(text)}") from None


def parse_range(text: str, shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Parse MLFS's `a:b,c:d`. A negative bound counts as omitted, and one past the end raises."""
    axes = text.split(",") if text else []
    if len(axes) > len(shape):
        raise BadIndexError(f"range has {len(axes)} axes, and the tensor has {len(shape)}")
    index = []
    for number, (axis, size) in enumerate(zip(axes, shape, strict=False)):
        if axis.count(":") != 1:
            raise BadRequestError(f"range has {quoted(axis)} where start:stop should be")
        start, stop = (parse_integer(end or "-1", "range") for end in axis.split(":"))
        start, stop = max(start, 0), size if stop < 0 else stop
        if not start <= stop <= size:
            problem = "is out of bounds" if max(start, stop) > size else "ends before it starts"
            raise BadIndexError(f"range {axis.strip()} {problem} on axis {number}, of size {size}")
        index.append(slice(start, stop))
    return tuple(index)


def format_index(index: Any) -> str:
    """Format a basic NumPy index in Python's syntax, such as `1:5:,...,None`."""

    def integer(item: Any) -> str:
        if isinstance(item, bool) or not isinstance(item, Integral):
            raise TypeError(
                f"an index may hold only integers, slices, ... and None, not {type(item).__name__}"
            )
        return str(int(item))

    def format_item(item: Any) -> str:
        if isinstance(item, slice):
            ends = item.start, item.stop, item.step
            return ":".join("" if end is None else integer(end) for end in ends)
        return "None" if item is None else "..." if item is Ellipsis else integer(item)

    return ",".join(map(format_item, index if isinstance(index, tuple) else (index,)))


def parse_index(text: str) -> tuple[Any, ...]:
    def parse(item: str) -> Any:
        if item in ("None", "..."):
            return None if item == "None" else Ellipsis
        if not 1 <= item.count(":") <= 2:
            return parse_integer(item, "index")
        return slice(*(parse_integer(end, "index") if end else None for end in item.split(":")))

    return tuple(parse(item.strip()) for item in text.split(",")) if text else ()
