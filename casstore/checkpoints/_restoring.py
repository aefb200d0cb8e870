"""Restores a stored step into a state: its modules, optimizers, tensors and plain data."""

import dataclasses
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable
from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

from casstore._core import (
    Branch,
    Node,
    Path,
    Repository,
    Request,
    Snapshot,
    Tensor,
    format_path,
    imported_adapters,
    load_tree,
    rebuild,
)
from casstore.checkpoints import _per_rank, _torch
from casstore.checkpoints._filling import Filler
from casstore.checkpoints._ranks import Ranks
from casstore.checkpoints._states import CONTAINERS, find_leaves, is_stateful, items_of, with_items
from casstore.errors import MismatchError, UnsupportedValueError

Finish = Callable[[], Any]
"""Completes one part once all tensors are read, and returns what belongs in its place."""


def check_state(state: Any, *, is_distributed: bool) -> None:
    """Refuse a state that no step could be restored into, even if the run has no step yet."""
    if not (is_stateful(state) or type(state) in (dict, OrderedDict, list)):
        raise TypeError(
            "restore fills a dict, a list or an object with state_dict(), not a "
            f"{type(state).__name__}: put it in a dict, or use resume()"
        )
    for path, value in find_leaves(state, lambda _: True).items():
        place = format_path(path, "state")
        if is_stateful(value) and not hasattr(value, "load_state_dict"):
            raise UnsupportedValueError(f"{place} has state_dict(), but no load_state_dict()")
        tensors = value.parameters() if _torch.is_module(value) else [value]
        if not is_distributed and any(map(_torch.is_dtensor, tensors)):
            raise UnsupportedValueError(f"{place} is sharded: pass distributed=True to Checkpoints")


def restore(repository: Repository, name: str, state: Any, ranks: Ranks) -> None:
    """Restore one step on all ranks. No tensor changes unless the step fits on all of them."""
    call = f"restore {name!r}"
    with ranks.sharing_errors():
        pairing = _Pairing(_agreed_snapshot(repository, name, ranks), state, ranks)
        ranks.exchange(call, pairing.unused, partial(_refuse_unused, name))
        pairing.filler.read()
        ranks.exchange(call)
        pairing.finish()
        ranks.exchange(call)
    _warn_of_other_size(name, pairing.not_own, ranks)


def load_on_each_rank(repository: Repository, name: str, request: Request, ranks: Ranks) -> Any:
    """Load a step whole on all ranks. Where their values differed, each gets its own."""
    with ranks.sharing_errors():
        snapshot = _agreed_snapshot(repository, name, ranks)
        root, differing, saved_size = _per_rank.view_of(snapshot.node(), ranks.rank, ranks.size)
        state = load_tree(snapshot, root, request)
        ranks.exchange(f"resume {name!r}")
    _warn_of_other_size(name, differing if saved_size != ranks.size else [], ranks)
    return state


def _agreed_snapshot(repository: Repository, name: str, ranks: Ranks) -> Snapshot:
    """Return the version that rank 0 sees. Another host may still see an older one."""
    stored = ranks.exchange(f"open {name!r}", None, lambda _: repository.snapshot(name).stored)
    return repository.snapshot_of(stored)


def _warn_of_other_size(name: str, paths: list[Path], ranks: Ranks) -> None:
    if paths and ranks.is_leader:
        places = ", ".join(format_path(path, "state") for path in paths[:8])
        warnings.warn(
            f"{name!r} was saved by another number of ranks, which each had their own value of "
            f"{places}. Every rank now has the value of the first",
            stacklevel=6,
        )


def _refuse_unused(name: str, unused: list[set[Path]]) -> None:
    if by_all := set.intersection(*unused):  # a stage of a pipeline leaves out the other stages
        raise MismatchError(
            f"cannot restore {name!r}: {format_path(min(by_all, key=str), 'state')} is stored, "
            "but the module has no such key"
        )


class _Pairing:
    """Pairs each part of a state with its stored node, and raises if one does not fit."""

    def __init__(self, snapshot: Snapshot, state: Any, ranks: Ranks) -> None:
        root, differing, saved_size = _per_rank.view_of(snapshot.node(), ranks.rank, ranks.size)
        self.filler, self._differing = Filler(snapshot), differing
        self._mismatch = self.filler.mismatch
        self._modules = find_leaves(state, _torch.is_module)
        self.unused: set[Path] = set()
        """The stored keys of modules that this rank's modules lack."""
        self._unassignable = set(differing if saved_size != ranks.size else ())
        self.finish = self._pair(state, root, ())
        self.not_own = [
            path
            for path in differing
            if path in self._unassignable and (not isinstance(state, dict) or path[0] in state)
        ]
        """The restored keys for which each rank had its own value, at another world size."""

    def _pair(self, value: Any, node: Node, path: Path) -> Finish:
        if is_stateful(value):
            if _torch.is_module(value):
                return self._module(value, node, path)
            if _torch.is_optimizer(value) and _child(node, "param_groups") is not None:
                node = self._optimizer_node(value, node, path)
            else:
                node = self._aligned(value.state_dict(), node, path)
            build = self.filler.new_value(node, path, value)
            return partial(_load_state_dict, value, build)
        if _torch.is_tensor(value):
            self.filler.fill(value, node, path)
            return lambda: value
        is_data = _is_array(value) or _is_record(value)
        if type(value) in CONTAINERS and (not path or find_leaves(value, _is_target)):
            if not (isinstance(node, Branch) and node.kind == "object"):
                return self._container(value, node, path)
            is_data = True  # a dict with unusual keys is stored as an object
        build = (self.filler.load_into if is_data else self.filler.new_value)(node, path, value)
        return lambda: _assign(value, build())

    def _container(self, value: Any, node: Node, path: Path) -> Finish:
        items, stored = items_of(value), self._children(node, path, value)
        if not isinstance(value, dict) and len(stored) != len(items):
            raise self._mismatch(path, f"has {len(items)} items, but {len(stored)} are stored")
        if missing := [key for key in items if key not in stored]:
            raise self._mismatch((*path, missing[0]), f"is not stored. {_describe(stored)}")
        # The state and the dicts of its objects select what to restore. Other dicts are data.
        if path and not find_leaves(value, is_stateful):
            items = dict.fromkeys(stored) | items
        parts = {key: self._pair(item, stored[key], (*path, key)) for key, item in items.items()}
        return lambda: _assign(value, with_items(value, {k: part() for k, part in parts.items()}))

    def _children(self, node: Node, path: Path, template: Any) -> dict[Any, Node]:
        if not isinstance(node, Branch) or node.spec is not None:
            raise self._mismatch(path, "needs a container, but another kind of value is stored")
        # DCP has turned the keys of the steps that it wrote into strings.
        keys = {str(key): key for key in items_of(template) if key not in node.children}
        return {keys.get(k, k) if type(k) is str else k: each for k, each in node.children.items()}

    def _aligned(self, template: Any, node: Node, path: Path) -> Node:
        """Return the node for a state dict whose owner decides what fits.

        Its DTensors are filled in place. All else is new, because its shapes and keys may change.
        """
        if _torch.is_dtensor(template):
            return self.filler.fill(template, node, path)
        if _torch.is_tensor(template) and isinstance(node, Tensor):
            self.filler.devices[node] = template.device
        if not (isinstance(template, dict | list | tuple) and isinstance(node, Branch)):
            return node
        if node.kind == "object":
            return node
        items, aligned = items_of(template), copy(node)
        aligned.children = {
            key: self._aligned(items.get(key), child, (*path, key))
            for key, child in self._children(node, path, template).items()
        }
        return aligned

    def _module(self, module: Any, node: Node, path: Path) -> Finish:
        own = _torch.module_state(module)
        stored, parts = self._children(node, path, own), {}
        parameters = dict(_torch.named_parameters(module))
        self.unused |= {(*path, key) for key in stored.keys() - own.keys()}
        for key, value in own.items():
            if key not in stored:
                raise self._mismatch((*path, key), f"is not stored. {_describe(stored)}")
            child, at = stored[key], (*path, key)
            if key not in parameters:
                self._unassignable.discard(at)  # as in DDP, the buffers of rank 0 count
            elif at in self._unassignable:
                problem = "differed between the ranks and was no DTensor: use the same world size"
                raise self._mismatch(at, problem)
            if _is_filled_in_place(value, child, is_parameter=key in parameters):
                self.filler.fill(value, child, at)
            else:
                parts[key] = self.filler.new_value(self._aligned(value, child, at), at, value)

        def finish() -> Any:
            # The tensors are filled already, but the module may have hooks or extra state.
            own.update({key: build() for key, build in parts.items()})
            _torch.set_module_state(module, own)
            return module

        return finish

    def _optimizer_node(self, optimizer: Any, node: Node, path: Path) -> Node:
        """Return the stored state dict, with the numbers that this optimizer's parameters have."""
        fields = self._children(node, path, {})
        groups = [*self._children(fields["param_groups"], path, []).values()]
        stored_ids = [rebuild(_child(group, "params")) or [] for group in groups]
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        if (stored_sizes := [*map(len, stored_ids)]) != sizes:
            problem = f"has groups of {sizes} parameters, but groups of {stored_sizes} are stored"
            raise self._mismatch(path, problem)
        ids = [each for group in stored_ids for each in group]
        names = _torch.parameter_names(optimizer, self._modules)
        if names is not None and all(type(each) is str for each in ids):
            for own, stored in zip(names, stored_ids, strict=True):
                if unknown := set(own).difference(stored):
                    raise self._mismatch(
                        path, f"has {min(unknown)!r}, which its stored group lacks"
                    )
            ids = [name for group in names for name in group]
        states = self._children(fields.get("state", Branch("dict", {})), path, dict.fromkeys(ids))
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        state: dict[Any, Node] = {
            number: self._parameter_state(optimizer, each, states.pop(id_), (*path, "state", id_))
            for number, (id_, each) in enumerate(zip(ids, parameters, strict=True))
            if id_ in states
        }
        if (*path, "param_groups") not in self._differing:  # or the rest is that of other stages
            state |= states
        numbers, new_groups = iter(range(len(ids))), []
        for group, size in zip(groups, sizes, strict=True):
            options = self._children(group, path, {})
            options["params"] = Branch("list", {n: next(numbers) for n in range(size)})
            if names is not None:
                options.pop("param_names", None)  # the optimizer keeps its own, in its own order
            new_groups.append(Branch("dict", options))
        fields["state"] = Branch("dict", state)
        fields["param_groups"] = Branch("list", dict(enumerate(new_groups)))
        return Branch("dict", fields)

    def _parameter_state(self, optimizer: Any, parameter: Any, node: Node, path: Path) -> Node:
        current, children = optimizer.state.get(parameter, {}), self._children(node, path, {})
        for key, child in children.items():
            old, at = current.get(key), (*path, key)
            if not isinstance(child, Tensor) or not child.is_array or key == "step":
                children[key] = self._aligned(old, child, at)
            elif _torch.is_tensor(old) and old.shape == child.spec.shape:
                children[key] = self.filler.fill(old, child, at)
            elif _torch.is_dtensor(parameter) and (child.spec.shape or not parameter.shape):
                new = _torch.new_state_tensor(parameter, child.spec)
                children[key] = self.filler.fill(new, child, at)
        return Branch("dict", children)


def _load_state_dict(value: Any, build: Finish) -> Any:
    value.load_state_dict(build())
    return value


def _child(node: Node, key: str) -> Node:
    return node.children.get(key) if isinstance(node, Branch) else None


def _describe(stored: dict[Any, Node]) -> str:
    return f"The stored keys are {', '.join(map(repr, [*stored][:8]))}{', ...' * (len(stored) > 8)}"


def _is_array(value: Any) -> bool:
    return any(adapter.owns(value) for adapter in imported_adapters())


def _is_record(value: Any) -> bool:
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
    return is_named_tuple or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def _is_target(value: Any) -> bool:
    """Return whether a leaf can be restored in place, so that its container must be kept."""
    return is_stateful(value) or _is_array(value) or _is_record(value)


def _is_filled_in_place(value: Any, node: Node, *, is_parameter: bool) -> bool:
    """Return False for an item that its module may resize: lazy, a buffer, or extra state."""
    if not (_torch.is_tensor(value) and isinstance(node, Tensor)) or hasattr(value, "materialize"):
        return False
    return is_parameter or value.shape == node.spec.shape


def _assign(old: Any, new: Any) -> Any:
    """Give `old` the content of `new` if it is mutable, since the caller may refer to it."""
    if old is new or type(old) is not type(new):
        return new
    if isinstance(old, dict | set):
        old.clear()
        old.update(new)
    elif isinstance(old, list | deque):
        old.clear()
        old.extend(new)
    elif isinstance(old, SimpleNamespace):
        vars(old).update(vars(new))
    elif dataclasses.is_dataclass(old) and not old.__dataclass_params__.frozen:  # type: ignore[union-attr]
        for name in {field.name for field in dataclasses.fields(old)}.union(
            getattr(new, "__dict__", ())
        ):
            setattr(old, name, getattr(new, name))
    else:
        return new
    return old
