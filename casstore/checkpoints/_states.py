"""Finds the objects in a state that have `state_dict()`, and replaces them with what it returns."""

from collections import OrderedDict
from collections.abc import Callable
from copy import copy
from typing import Any

from casstore._core import PLAIN_TYPES, Path, codec_of, limits
from casstore.checkpoints import _torch

CONTAINERS = (dict, OrderedDict, list, tuple)


def is_stateful(value: object) -> bool:
    """Return whether an object is saved as its `state_dict()`. A registered class is not."""
    return callable(getattr(type(value), "state_dict", None)) and codec_of(value) is None


def items_of(container: Any) -> dict[Any, Any]:
    return container if isinstance(container, dict) else dict(enumerate(container))


def map_leaves(root: Any, replace: Callable[[Any, Path], Any]) -> Any:
    """Return a tree with each leaf replaced, other than plain data. Unchanged parts are shared."""
    done: dict[int, Any] = {}

    def visit(value: Any, path: Path) -> Any:
        if type(value) not in CONTAINERS:
            return value if type(value) in PLAIN_TYPES else replace(value, path)
        if id(value) in done or len(path) > limits.NESTING:  # the save refuses cycles and depth
            return done.get(id(value), value)
        done[id(value)] = value
        if PLAIN_TYPES.issuperset(map(type, value.values() if isinstance(value, dict) else value)):
            return value
        old = items_of(value)
        new = {key: visit(item, (*path, key)) for key, item in old.items()}
        if any(new[key] is not item for key, item in old.items()):
            done[id(value)] = with_items(value, new)
        return done[id(value)]

    return visit(root, ())


def with_items(container: Any, items: dict[Any, Any]) -> Any:
    if not isinstance(container, dict):
        return type(container)(items.values())
    (changed := copy(container)).update(items)  # a copy keeps a state dict's `_metadata`
    return changed


def find_leaves(root: Any, wanted: Callable[[Any], bool]) -> dict[Path, Any]:
    found = {}

    def note(value: Any, path: Path) -> Any:
        if wanted(value):
            found[path] = value
        return value

    map_leaves(root, note)
    return found


def with_state_dicts(state: Any) -> Any:
    """Return a state in which each object with `state_dict()` is replaced. It copies no array."""
    if not (objects := find_leaves(state, is_stateful)):
        return state
    modules = {path: each for path, each in objects.items() if _torch.is_module(each)}
    # Modules come first: FSDP then puts back the sharded parameters, which the optimizers know.
    weights = {id(each): _torch.module_state(each) for each in modules.values()}

    def state_dict(value: Any, path: Path) -> Any:
        if not is_stateful(value):
            return value
        if _torch.is_optimizer(value):
            return _torch.optimizer_state(value, modules)
        return weights[id(value)] if id(value) in weights else value.state_dict()

    return map_leaves(state, state_dict)
