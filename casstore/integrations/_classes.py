"""Loads enums and records as instances of their classes, as `torch.load` would.

The classes are looked up in the modules that the program has imported. No module is imported here.
"""

import inspect
import sys
from typing import Any

from casstore._core import Branch, Node, Request, Snapshot, load_tree, rebuild, tensors_in
from casstore.errors import UnsupportedValueError


def load_with_classes(snapshot: Snapshot, node: Node, request: Request) -> Any:
    tensors = [tensor for _, tensor in tensors_in(node)]
    arrays = load_tree(snapshot, Branch("list", dict(enumerate(tensors))), request)
    return rebuild(node, dict(zip(tensors, arrays, strict=True)).__getitem__, _class_named)


def find_imported(name: str) -> Any:
    """Return the object with this dotted name, or None if its module has not been imported."""
    parts = name.split(".")
    for split in range(len(parts) - 1, 0, -1):
        found = sys.modules.get(".".join(parts[:split]))
        for part in parts[split:]:  # `getattr` on a lazy module would trigger an import
            found = getattr(found, "__dict__", {}).get(part)
        if found is not None:
            return found
    return None


def _class_named(name: str) -> type:
    if not inspect.isclass(cls := find_imported(name)):
        raise UnsupportedValueError(
            f"the checkpoint holds a {name}: import its module, or pass the class to "
            f"casstore.register with name={name!r}"
        )
    return cls
