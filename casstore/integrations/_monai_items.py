"""MONAI's items as values that a store takes, without pickle.

An item has hundreds of small pieces of metadata. They become one JSON text, which parses far
faster than as many nodes of a value, and in which every array starts with a tag. Images are set
apart from the arrays in metadata, so that they alone can go to a GPU. Types other than MONAI's own
are left to the registry.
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
# The registry's types that are frequent in metadata, and are one text: they stay in the JSON.
_TAGS = {
    "pathlib.PosixPath": "path",
    "torch.dtype": "torch.dtype",
    "torch.device": "torch.device",
    "numpy.dtype": "numpy.dtype",
    "numpy.type": "numpy type",
}


def encode(item: Any) -> dict[str, Any]:
    apart: dict[str, list[Any]] = {IMAGES: [], _OTHERS: []}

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
            # A hit must equal a miss, so nothing may come back as plain data.
            found: Any = Flattened.of(value, root=path, exact=True).value
            is_tagged = isinstance(found, Branch) and found.extra in _TAGS
            if is_tagged and type(text := found.children.get("value")) is str:
                return [_TAGS[found.extra], text]
            role = _OTHERS
        apart[role].append(value)
        return [role, len(apart[role]) - 1]

    return {"tree": json.dumps(node(item, IMAGES, "item"), separators=(",", ":")), **apart}


def _encode_leaf(value: Any, role: str) -> list[Any] | None:
    kind = type(value)
    if isinstance(value, enum.Enum):
        return ["enum", kind.__module__, kind.__qualname__, value.name]
    # An image's header has dozens of tiny arrays, of text too, in the file's byte order.
    if kind is np.ndarray and value.dtype.kind in "biufSU":
        is_text, is_tiny = value.dtype.kind in "SU", value.nbytes <= _SMALL_BYTES
        if is_text or (role != IMAGES and is_tiny):
            return ["array", value.dtype.str, value.tobytes().hex(), *value.shape]
    return None


def decode(value: dict[str, Any]) -> Any:
    root = json.loads(value["tree"])
    return _decode(root, value) if type(root) is list else root


def _decode(node: Any, value: dict[str, Any]) -> Any:
    """Decode one node. A recursive closure would keep the images alive until a collection."""
    tag, parts = node[0], node[1:]
    if tag in _LEAVES:
        return _LEAVES[tag](*parts)
    for at, part in enumerate(parts):
        if type(part) is list:  # most are leaves, which need no call of this function
            leaf = _LEAVES.get(part[0])
            parts[at] = _decode(part, value) if leaf is None else leaf(*part[1:])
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
    """Find an enum member, only in loaded modules: a stored name must not cause an import."""
    found: Any = sys.modules.get(module.replace("__mp_main__", "__main__"))
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    if not isinstance(found, enum.EnumType) or member not in found.__members__:
        raise NotFoundError(f"there is no enum member {module}.{qualified_name}.{member}")
    return found[member]


_LEAVES: dict[str, Any] = {
    "array": lambda dtype, data, *shape: np.ndarray(shape, dtype, bytearray.fromhex(data)),
    "enum": _enum_member,
    **{tag: partial(_from_text, name) for name, tag in _TAGS.items()},
}
