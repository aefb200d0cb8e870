"""Stores computed results so that a hit has the classes and devices that the computation gave."""

import enum
import functools
import sys
import warnings
from collections.abc import Iterable
from typing import Any

from casstore._core import (
    Branch,
    DeviceSource,
    Flattened,
    Request,
    Snapshot,
    Tensor,
    classes_in,
    is_record_class,
    load_tree,
    name_of,
    rebuild,
    tensors_in,
)
from casstore.errors import LimitError, MismatchError, UnsupportedValueError

DEVICES = "devices"
"""The key in an entry's `meta` of each tensor's GPU, if any tensor was on one."""

_OUTPUT_CLASSES = {"ModelOutput", "BaseOutput"}  # of transformers and diffusers


class ResultTypes:
    """Finds the enums and records of results by their stored names. It imports nothing.

    It looks in `known`, then in the loaded modules, and then in `earlier`, where it notes the
    classes of the results that it flattens. So it finds those that a function defines, too.
    """

    def __init__(self, earlier: dict[str, type], known: Iterable[type] = ()) -> None:
        self._earlier, self._known = earlier, known

    @functools.cached_property
    def _known_by_name(self) -> dict[str, type]:
        return {name_of(cls): cls for cls in self._known}

    def find(self, name: str) -> type | None:
        cls = self._known_by_name.get(name) or _loaded_class(name) or self._earlier.get(name)
        return cls if cls is not None and _can_rebuild(cls) else None

    def require(self, name: str) -> type:
        if (cls := self.find(name)) is None:
            raise MismatchError(f"it holds a {name}, which this process has not defined yet")
        return cls

    def flatten(self, value: Any) -> Flattened:
        """Flatten a result. Raise `UnsupportedValueError` if a hit would have other types."""
        try:
            return Flattened.of(value, exact=self.find)
        except UnsupportedValueError:
            self._earlier.update(classes_in(value))
        return Flattened.of(value, exact=self.find)


def _loaded_class(name: str) -> type | None:
    steps = name.split(".")
    for split in range(len(steps) - 1, 0, -1):
        found: Any = sys.modules.get(".".join(steps[:split]))
        for step in steps[split:]:
            found = getattr(found, "__dict__", {}).get(step)
        if isinstance(found, type) and name_of(found) == name:
            return found
    return None


def _can_rebuild(cls: type) -> bool:
    if issubclass(cls, enum.Enum):
        return True
    if issubclass(cls, dict | list | set | str | int | float):  # its fields are not all of it
        return is_record_class(cls) and any(b.__name__ in _OUTPUT_CLASSES for b in cls.__mro__)
    return is_record_class(cls)


def flatten_or_warn(value: Any, types: ResultTypes | None) -> Flattened | None:
    """Flatten a result, with the GPU of each array. With no `types`, its classes do not matter."""
    try:
        flattened = Flattened.of(value) if types is None else types.flatten(value)
    except (UnsupportedValueError, LimitError) as error:
        warnings.warn(f"a result was not cached: {error}", RuntimeWarning, stacklevel=4)
        return None
    if any(source.on_device for source in flattened.sources.values()):
        sources = (flattened.sources[tensor] for _, tensor in tensors_in(flattened.value))
        gpus = [source.device if isinstance(source, DeviceSource) else None for source in sources]
        flattened.meta = Flattened.of(None, {DEVICES: gpus}).meta
    return flattened


def load_on_own_devices(snapshot: Snapshot) -> Any:
    """Load an entry, with each array on the device where it was computed."""
    root, meta = snapshot.manifest.value, rebuild(snapshot.manifest.meta)
    if not (isinstance(meta, dict) and DEVICES in meta):
        return load_tree(snapshot, root, Request())
    gpus = dict(zip((tensor for _, tensor in tensors_in(root)), meta[DEVICES], strict=True))
    # torch moves its own tensors, so that a hit does not need CuPy.
    routes = {tensor: None if tensor.kind == "torch" else gpu for tensor, gpu in gpus.items()}
    arrays: dict[Tensor, Any] = {}
    for gpu in set(routes.values()):
        tensors = [tensor for tensor in routes if routes[tensor] == gpu]
        request = Request(None if gpu is None else f"cuda:{gpu}")
        loaded = load_tree(snapshot, Branch("list", dict(enumerate(tensors))), request)
        arrays.update(zip(tensors, loaded, strict=True))
    for tensor, gpu in gpus.items():
        if gpu != routes[tensor]:
            if gpu >= sys.modules["torch"].cuda.device_count():
                raise MismatchError(f"it was computed on cuda:{gpu}, which this process lacks")
            arrays[tensor].data = arrays[tensor].data.to(f"cuda:{gpu}")
    return rebuild(root, arrays.__getitem__)
