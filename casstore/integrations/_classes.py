"""Loads that give enums and records back as such, as `torch.load` would.

Their classes are looked for among what the program has imported. Nothing is imported or called.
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


def imported(name: str) -> Any:
    """What a dotted name means, if the program has imported it. Otherwise None."""
    parts = name.split(".")
    for split in range(len(parts) - 1, 0, -1):
        found = sys.modules.get(".".join(parts[:split]))
        for part in parts[split:]:  # not by `getattr`, which makes a lazy module import
            found = getattr(found, "__dict__", {}).get(part)
        if found is not None:
            return found
    return None


def _class_named(name: str) -> type:
    if not inspect.isclass(found := imported(name)):
        raise UnsupportedValueError(
            f"the checkpoint holds a {name}: import its module, or pass the class to "
            f"casstore.register with name={name!r}"
        )
    return found
