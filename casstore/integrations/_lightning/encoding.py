"""Encodes the objects in Lightning's checkpoints that a store does not support.

Those are OmegaConf configs, attribute dicts, classes, functions and partials. Each is stored as a
tagged dict. A module that a checkpoint names is never imported.
"""

import inspect
import sys
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Collection
from copy import copy
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.data import AttributeDict

from casstore import Store
from casstore._core import Branch, Repository, Request, Snapshot
from casstore.checkpoints._per_rank import view_of
from casstore.checkpoints._ranks import Ranks
from casstore.errors import UnsupportedValueError
from casstore.integrations._classes import find_imported, load_with_classes

_TAG = "casstore.lightning"
_ATTRIBUTE_DICTS = {
    (f"{package}.utilities.data", "AttributeDict")
    for package in ("lightning.fabric", "lightning_fabric")
}
_CONFIG_FLAGS = ("struct", "readonly", "allow_objects")


def _map_items(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of a container with `change` applied to its items, or any other value as is."""
    if type(value) in (list, tuple):
        return type(value)(map(change, value))
    if type(value) is Namespace:
        return Namespace(**_map_items(vars(value), change))
    if type(value) in (dict, OrderedDict):
        value = copy(value)  # keeps a state dict's `_metadata`
        value.update({key: change(item) for key, item in value.items()})
    return value


def encode(value: Any) -> Any:
    if (type(value).__module__, type(value).__name__) in _ATTRIBUTE_DICTS:
        return {_TAG: "attributes", "items": encode(dict(value))}
    if type(value) is partial:
        return {_TAG: "partial", "parts": encode([value.func, value.args, value.keywords])}
    if inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value):
        return {_TAG: "global", "name": _name_of(value)}
    if isinstance(value, getattr(sys.modules.get("omegaconf"), "Container", ())):
        return _encode_config(value)
    return _map_items(value, encode)


def _encode_config(config: Any) -> dict[str, Any]:
    content = sys.modules["omegaconf"].OmegaConf.to_container(config)
    # An interpolation may refer to any part of the enclosing config, so store that too.
    parent = config._get_parent_container() if "${" in repr(content) else None
    flags = {flag: on for flag in _CONFIG_FLAGS if (on := config._get_flag(flag)) is not None}
    return {_TAG: "omegaconf", "parts": encode([content, parent, flags])}


def _name_of(value: Any) -> str:
    name = f"{value.__module__}.{value.__qualname__}"
    if find_imported(name) is not value:  # the qualified name of a torch builtin has a hidden class
        name = f"{value.__module__}.{value.__name__}"
    if find_imported(name) is not value:
        raise UnsupportedValueError(
            f"cannot save {value!r}: define it at the top level of a module"
        )
    return name.replace("__mp_main__", "__main__")


def _global_named(name: str, trusted: bool) -> Any:
    found = find_imported(name)
    allowed = torch.serialization.get_safe_globals()
    if found is None or not (trusted or any(found is safe for safe in allowed)):
        raise UnsupportedValueError(
            f"the checkpoint names {name}, which the program may then call: import it, and pass it "
            "to torch.serialization.add_safe_globals, or load with weights_only=False"
        )
    return found


def _decode(value: Any, trusted: bool) -> Any:
    value = _map_items(value, partial(_decode, trusted=trusted))
    match value.get(_TAG) if type(value) is dict else None:
        case "attributes":
            return AttributeDict(value["items"])
        case "partial":
            function, arguments, options = value["parts"]
            return partial(function, *arguments, **options)
        case "global" if value["name"] == "omegaconf.dictconfig.DictConfig":
            from omegaconf import DictConfig  # the type of the hyperparameters

            return DictConfig
        case "global":
            return _global_named(value["name"], trusted)
        case "omegaconf":
            from omegaconf import OmegaConf

            return OmegaConf.create(*value["parts"])
    return value


def load(
    store: Store,
    name: str,
    version: str | None,
    *,
    trusted: bool,
    ranks: Ranks | None = None,
    without: Collection[str] = (),
) -> Any:
    """Load a checkpoint to the host. A `trusted` one may name any imported class or function."""
    ranks = ranks or Ranks()

    def read(snapshot: Snapshot) -> Any:
        root = view_of(snapshot.node(), ranks.rank, ranks.size)[0]
        if without and isinstance(root, Branch):
            root = Branch("dict", {k: v for k, v in root.children.items() if k not in without})
        return load_with_classes(snapshot, root, Request(if_version=version))

    return _decode(Repository.of(store).read(name, read), trusted)
