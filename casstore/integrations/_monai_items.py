"""MONAI's items as values that a store takes, without pickle.

Every container becomes a tuple that starts with a tag. Images are set apart in a list of their own,
so that they can go to a GPU while the small arrays in their metadata stay on the host.
"""

import enum
import pathlib
import sys
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from monai.data.meta_tensor import MetaTensor

from casstore._engine.flatten import PLAIN_TYPES
from casstore.errors import NotFoundError, UnsupportedValueError

_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}
_SMALL_BYTES = 256


def encode(item: Any) -> dict[str, Any]:
    images: list[Any] = []
    return {"tree": _encode(item, images, "item"), "images": images}


def _encode(value: Any, images: list[Any] | None, path: str) -> Any:
    """Inside metadata, `images` is None."""
    kind = type(value)
    if kind in PLAIN_TYPES or kind is bytes or isinstance(value, np.generic):
        return value
    if isinstance(value, enum.Enum):
        return "enum", kind.__module__, kind.__qualname__, value.name
    if _SEQUENCES.get(kind.__name__) is kind:
        return kind.__name__, *(_encode(v, images, f"{path}[{i}]") for i, v in enumerate(value))
    if _MAPPINGS.get(kind.__name__) is kind:
        flat = []
        for key, child in value.items():
            inner = None if str(key).endswith(("_meta_dict", "_transforms")) else images
            flat += [_encode(key, None, path), _encode(child, inner, f"{path}[{key!r}]")]
        return kind.__name__, *flat
    if kind is MetaTensor:
        state = _encode(vars(value), None, f"{path}.__dict__")
        return "MetaTensor", _encode(value.as_tensor(), images, path), state
    # An image's header has dozens of tiny arrays, of text too, in the file's byte order.
    if kind is np.ndarray and value.dtype.kind in "biufSU":
        is_text, is_tiny = value.dtype.kind in "SU", value.nbytes <= _SMALL_BYTES
        if is_text or (images is None and is_tiny):
            return "array", value.dtype.str, value.tobytes(), *value.shape
    if kind in (np.ndarray, torch.Tensor):
        if images is None:
            return value
        images.append(value)
        return "image", len(images) - 1
    if isinstance(value, pathlib.PurePath):
        return "path", str(value)
    if kind is slice:
        return "slice", *(_encode(v, None, path) for v in (value.start, value.stop, value.step))
    if kind in (torch.dtype, torch.device):
        return f"torch.{kind.__name__}", str(value).removeprefix("torch.")
    if isinstance(value, np.dtype) and value.fields is None:
        return "numpy.dtype", value.str
    if isinstance(value, type) and issubclass(value, np.generic):
        return "numpy type", np.dtype(value).str
    raise UnsupportedValueError(f"cannot cache {path}: {kind.__name__} is not supported")


def decode(node: Any, images: list[Any]) -> Any:
    if type(node) is not tuple:
        return node
    tag, *parts = node
    if tag == "array":
        dtype, data, *shape = parts
        return np.frombuffer(data, dtype).reshape(shape).copy()
    if tag == "enum":
        return _enum_member(*parts)
    parts = [decode(part, images) if type(part) is tuple else part for part in parts]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](parts)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](zip(parts[::2], parts[1::2], strict=True))
    if tag == "MetaTensor":
        tensor = parts[0].as_subclass(MetaTensor)
        vars(tensor).update(parts[1])
        return tensor
    if tag == "image":
        return images[parts[0]]
    return _MAKERS[tag](*parts)


def _torch_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise NotFoundError(f"torch has no dtype {name}")
    return dtype


_MAKERS: dict[str, Any] = {
    "path": pathlib.Path,
    "slice": slice,
    "torch.dtype": _torch_dtype,
    "torch.device": torch.device,
    "numpy.dtype": np.dtype,
    "numpy type": lambda code: np.dtype(code).type,
}


def _enum_member(module: str, qualified_name: str, member: str) -> enum.Enum:
    """Looks only in modules that are loaded: a stored name must not cause an import."""
    found: Any = sys.modules.get(module.replace("__mp_main__", "__main__"))
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    if not isinstance(found, enum.EnumType) or member not in found.__members__:
        raise NotFoundError(f"there is no enum member {module}.{qualified_name}.{member}")
    return found[member]
