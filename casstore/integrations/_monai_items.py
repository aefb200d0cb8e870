"""Converts MONAI's items to and from values that a store accepts, without pickle.

An item has hundreds of small pieces of metadata. They become one JSON string, which parses much
faster than the same number of nodes in a value. Each JSON array starts with a tag for its type.
Images are kept apart from the arrays in metadata, so that only images are loaded onto a GPU.
Types that this module does not know are stored through the registry of types.
"""

import enum
import json
import sys
from collections import OrderedDict
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from monai.data.meta_tensor import MetaTensor

from casstore._core import PLAIN_TYPES, Branch, Flattened, rebuild
from casstore.errors import NotFoundError

IMAGES = "images"
_OTHERS = "others"
HOST_KEYS = ("tree", _OTHERS)

_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}
_SMALL_BYTES = 256
# These registered types are frequent in metadata and encode as one string, so they go in the JSON.
_TAGS = {
    "pathlib.PosixPath": "path",
    "torch.dtype": "torch.dtype",
    "torch.device": "torch.device",
    "numpy.dtype": "numpy.dtype",
    "numpy.type": "numpy type",
}


def encode(item: Any) -> dict[str, Any]:
    outside_json: dict[str, list[Any]] = {IMAGES: [], _OTHERS: []}

    def node(value: Any, role: str, path: str) -> Any:
        kind = type(value)
        if kind in PLAIN_TYPES:
            return value
        if _SEQUENCES.get(kind.__name__) is kind:
            return [kind.__name__, *(node(v, role, f"{path}[{i}]") for i, v in enumerate(value))]
        if _MAPPINGS.get(kind.__name__) is kind:
            flat = [kind.__name__]
            for key, child in value.items():
                inner = _OTHERS if str(key).endswith(("_meta_dict", "_transforms")) else role
                flat += [node(key, _OTHERS, path), node(child, inner, f"{path}[{key!r}]")]
            return flat
        if kind is MetaTensor:
            state = node(vars(value), _OTHERS, f"{path}.__dict__")
            return ["MetaTensor", node(value.as_tensor(), role, path), state]
        if kind is slice:
            return ["slice", *(node(v, role, path) for v in (value.start, value.stop, value.step))]
        if (leaf := _encode_leaf(value, role)) is not None:
            return leaf
        if kind not in (np.ndarray, torch.Tensor, bytes) and not isinstance(value, np.generic):
            # A hit must equal a miss, so refuse any type that would load as plain data.
            flattened: Any = Flattened.of(value, root=path, exact=True).value
            is_tagged = isinstance(flattened, Branch) and flattened.extra in _TAGS
            if is_tagged and type(text := flattened.children.get("value")) is str:
                return [_TAGS[flattened.extra], text]
            role = _OTHERS
        outside_json[role].append(value)
        return [role, len(outside_json[role]) - 1]

    return {"tree": json.dumps(node(item, IMAGES, "item"), separators=(",", ":")), **outside_json}


def _encode_leaf(value: Any, role: str) -> list[Any] | None:
    kind = type(value)
    if isinstance(value, enum.Enum):
        return ["enum", kind.__module__, kind.__qualname__, value.name]
    # An image's header has dozens of tiny arrays, some of text, in the file's byte order.
    if kind is np.ndarray and value.dtype.kind in "biufSU":
        is_text, is_tiny = value.dtype.kind in "SU", value.nbytes <= _SMALL_BYTES
        if is_text or (role != IMAGES and is_tiny):
            return ["array", value.dtype.str, value.tobytes().hex(), *value.shape]
    return None


def decode(value: dict[str, Any]) -> Any:
    root = json.loads(value["tree"])
    return _decode(root, value) if type(root) is list else root


def _decode(node: Any, value: dict[str, Any]) -> Any:
    """Decode one node. As a recursive closure, its reference cycle would keep the images alive."""
    tag, parts = node[0], node[1:]
    if tag in _LEAVES:
        return _LEAVES[tag](*parts)
    for index, part in enumerate(parts):
        if type(part) is list:  # most parts are leaves, so skip the recursive call for those
            leaf = _LEAVES.get(part[0])
            parts[index] = _decode(part, value) if leaf is None else leaf(*part[1:])
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](parts)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](zip(parts[::2], parts[1::2], strict=True))
    if tag == "MetaTensor":
        tensor = parts[0].as_subclass(MetaTensor)
        vars(tensor).update(parts[1])
        return tensor
    return slice(*parts) if tag == "slice" else value[tag][parts[0]]


@lru_cache(maxsize=256)
def _from_text(name: str, text: str) -> Any:
    return rebuild(Branch("object", {"value": text}, name))


def _enum_member(module: str, qualified_name: str, member: str) -> enum.Enum:
    """Find an enum member in the loaded modules. A stored name must never cause an import."""
    enum_class: Any = sys.modules.get(module.replace("__mp_main__", "__main__"))
    for name in qualified_name.split("."):
        enum_class = getattr(enum_class, "__dict__", {}).get(name)
    if not isinstance(enum_class, enum.EnumType) or member not in enum_class.__members__:
        raise NotFoundError(f"there is no enum member {module}.{qualified_name}.{member}")
    return enum_class[member]


_LEAVES: dict[str, Any] = {
    "array": lambda dtype, data, *shape: np.ndarray(shape, dtype, bytearray.fromhex(data)),
    "enum": _enum_member,
    **{tag: partial(_from_text, name) for name, tag in _TAGS.items()},
}
