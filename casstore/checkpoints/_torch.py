"""What saves and restores need to know about torch's modules, optimizers and DTensors.

Importing this module does not import torch.
"""

import math
import sys
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from casstore import TensorSpec
from casstore._core import Path, Shape, allocate_on_host, cupy_runs_on, format_path
from casstore.errors import UnsupportedValueError

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # by torch.compile and checkpoint_wrapper


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_tensor(value: object) -> bool:
    return _is_instance(value, "torch", "Tensor")


def is_dtensor(value: object) -> bool:
    return _is_instance(value, "torch.distributed.tensor", "DTensor")


def is_module(value: object) -> bool:
    return _is_instance(value, "torch.nn", "Module")


def is_optimizer(value: object) -> bool:
    return _is_instance(value, "torch.optim", "Optimizer")


# Modules


def _is_ddp(module: Any) -> bool:
    return _is_instance(module, "torch.nn.parallel", "DistributedDataParallel")


def _has_wrappers(module: Any) -> bool:
    """Return whether wrappers have added prefixes to the keys of the module's state dict."""
    parts = list(module.modules())
    if any(_is_instance(p, "torch.distributed.fsdp", "FullyShardedDataParallel") for p in parts):
        raise UnsupportedValueError(
            "FullyShardedDataParallel is not supported: shard the model with fully_shard, or save "
            "it with torch.distributed.checkpoint and casstore.integrations.torch.StorageWriter"
        )
    return any(_is_ddp(part) or "_orig_mod" in part._modules for part in parts)


def module_state(module: Any) -> Any:
    # DCP's helpers fail for a module whose state dict is empty or has keys of its own making.
    if not _has_wrappers(module):
        return module.state_dict()
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    return get_model_state_dict(module)


def set_module_state(module: Any, state: Any) -> None:
    if not _has_wrappers(module):
        module.load_state_dict(state)
        return
    from torch.distributed.checkpoint.state_dict import set_model_state_dict

    set_model_state_dict(module, state)


def named_parameters(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the parameters under the names that they have without wrappers."""
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield prefix + name, parameter
    for name, child in module._modules.items():
        if child is not None:
            is_wrapped = name in _WRAPPED or _is_ddp(module)
            yield from named_parameters(child, prefix if is_wrapped else f"{prefix}{name}.")


# Optimizers. DCP's helpers are not used for them: they make a fresh optimizer take a step, and
# cannot restore one that has no state for some parameter.


def parameter_names(optimizer: Any, modules: dict[Path, Any]) -> list[list[str]] | None:
    """Return the names of each group's parameters, or None if some are in none of the modules."""
    groups = [[id(each) for each in group["params"]] for group in optimizer.param_groups]
    wanted = {each for group in groups for each in group}
    everywhere: dict[int, str] = {}
    for path, module in modules.items():
        names = {id(each): name for name, each in reversed(list(named_parameters(module)))}
        if wanted <= names.keys():
            return [[names[each] for each in group] for group in groups]
        prefix = "".join(f"{segment}." for segment in path)
        everywhere = {each: prefix + name for each, name in names.items()} | everywhere
    if wanted <= everywhere.keys() and len({everywhere[each] for each in wanted}) == len(wanted):
        return [[everywhere[each] for each in group] for group in groups]
    return None


def optimizer_state(optimizer: Any, modules: dict[Path, Any]) -> Any:
    """Return the state dict, by the parameters' names if they are known, as DCP stores it."""
    state = optimizer.state_dict()
    is_usual = isinstance(state, dict) and state.keys() >= {"state", "param_groups"}
    if not is_usual or (names := parameter_names(optimizer, modules)) is None:
        return state
    pairs = list(zip(state["param_groups"], names, strict=True))
    renamed = {
        n: name for group, own in pairs for n, name in zip(group["params"], own, strict=True)
    }
    return state | {
        "state": {renamed.get(key, key): each for key, each in state["state"].items()},
        "param_groups": [group | {"params": own} for group, own in pairs],
    }


def new_state_tensor(parameter: Any, spec: TensorSpec) -> Any:
    """Allocate optimizer state for a DTensor: sharded alike if its shape is the same."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh, local = parameter.device_mesh, local_tensor(parameter)
    is_alike = spec.shape == parameter.shape
    _, finish = allocate_on_host(
        "torch", TensorSpec(spec.dtype, tuple(local.shape)) if is_alike else spec, {}
    )
    own = finish()
    if not local.is_cpu:
        own = own.new_empty(own.shape, device=local.device)
    if not is_alike:
        return DTensor.from_local(own, mesh, [Replicate()] * mesh.ndim)
    strides = tuple(math.prod(spec.shape[axis + 1 :]) for axis in range(len(spec.shape)))
    return DTensor.from_local(
        own, mesh, parameter.placements, shape=parameter.shape, stride=strides
    )


# Tensors


class LocalShard(NamedTuple):
    """Stands for a DTensor in one rank's state."""

    shape: Shape
    offset: Shape
    tensor: Any
    """None if another rank writes this shard."""
    is_unique: bool
    """Whether the mesh has all ranks. Otherwise another mesh may hold the same shard."""


class Layouts:
    """Finds where this rank's shards lie in their DTensors. Shapes repeat in a model."""

    def __init__(self) -> None:
        self._offsets: dict[object, Shape] = {}

    def offset(self, tensor: Any, path: Path) -> Shape:
        key = id(tensor.device_mesh), tensor.placements, tensor.shape
        if key not in self._offsets:
            chunks = [] if _is_partial(tensor) else tensor.__create_chunk_list__()
            if len(chunks) != 1:
                raise UnsupportedValueError(
                    f"{format_path(path, 'state')} has the placements {tensor.placements}, and "
                    "is not one shard on each rank: redistribute it"
                )
            self._offsets[key] = tuple(chunks[0].offsets)
        return self._offsets[key]

    def shard_to_save(self, tensor: Any, path: Path, world_size: int) -> LocalShard:
        mesh, offset = tensor.device_mesh, self.offset(tensor, path)
        replica, replicas = 0, 1
        for axis, place in enumerate(coordinate := mesh.get_coordinate() or ()):
            if tensor.placements[axis].is_replicate():
                replica, replicas = replica * mesh.size(axis) + place, replicas * mesh.size(axis)
        # The replicas share the work, and need no message to agree on who writes what.
        is_writer = bool(coordinate) and zlib.crc32(ascii(path).encode()) % replicas == replica
        local = local_tensor(tensor) if is_writer else None
        return LocalShard(tuple(tensor.shape), offset, local, mesh.size() == world_size)


def _is_partial(tensor: Any) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


def local_tensor(tensor: Any) -> Any:
    """Return the part of a tensor that this rank holds, outside autograd."""
    import torch

    with torch.no_grad():
        local = tensor.to_local() if is_dtensor(tensor) else tensor
        return local.detach() if local.requires_grad else local


def is_on_supported_device(tensor: Any) -> bool:
    """Return whether a load can write to the tensor's device directly."""
    import torch

    on_cuda = tensor.is_cuda and torch.version.hip is None
    return bool(tensor.is_cpu or (on_cuda and cupy_runs_on(tensor.device.index)))


def can_read_into(tensor: Any, dtype: str) -> bool:
    import torch

    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    is_alike = is_plain and str(tensor.dtype) == f"torch.{dtype}" and tensor.is_contiguous()
    return is_alike and is_on_supported_device(tensor)
