"""The items of a state dict that are not tensors, as nodes. DCP would store them as pickles."""

import io
from argparse import Namespace
from datetime import timedelta
from enum import Enum
from pathlib import PosixPath
from typing import Any

import torch

from casstore._core import Branch, Flattened, Node, Tensor, rebuild
from casstore.errors import CorruptError, MismatchError, UnsupportedValueError

TORCH_DTYPES = {
    str(each).removeprefix("torch."): each
    for each in vars(torch).values()
    if isinstance(each, torch.dtype)
}

# These and enums keep the form of records, in which 0.1.0 can load them too.
_AS_RECORDS = {set, frozenset, bytearray, complex, range, timedelta, Namespace, PosixPath}
_AS_RECORDS |= {io.BytesIO, torch.device, torch.dtype}


def flatten(value: Any, key: str) -> Flattened:
    return Flattened.of(value, None, key, _is_record)


def _is_record(value: Any) -> bool:
    return type(value) in _AS_RECORDS or isinstance(value, Enum)


def from_node(node: Node, key: str, arrays: dict[Tensor, Any]) -> Any:
    """An item's value. Plain data must not take the place of an object in a state dict."""
    try:
        return rebuild(node, arrays.__getitem__, _allowed_class)
    except (CorruptError, MismatchError, UnsupportedValueError) as error:
        raise type(error)(f"cannot load {key}: {error}") from None


def _allowed_class(name: str) -> type:
    for allowed in torch.serialization.get_safe_globals():
        if isinstance(allowed, type) and f"{allowed.__module__}.{allowed.__qualname__}" == name:
            return allowed
    raise UnsupportedValueError(
        f"it holds a {name}. Allow that class with casstore.register "
        "or torch.serialization.add_safe_globals"
    )


def serialized(value: Any, node: Node = None) -> io.BytesIO:
    """Serialize an item with `torch.save`, the form in which planners give and take it."""
    stream = io.BytesIO()
    # Protocol 2 drops the fold of a time, but is the only one that `weights_only` reads.
    torch.save(value, stream, pickle_protocol=4 if _holds_time(node) else 2)
    stream.seek(0)
    return stream


def _holds_time(node: Node) -> bool:
    if not isinstance(node, Branch):
        return False
    is_time = node.extra in ("datetime.datetime", "datetime.time")
    return is_time or any(map(_holds_time, node.children.values()))
