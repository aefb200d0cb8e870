"""Validates and resolves the arguments of a load.

This runs on the caller's thread, because the current GPU and CUDA streams are per thread.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from casstore._format.dtypes import TensorSpec
from casstore._format.tree import FRAMEWORKS, Key, Path, Segment, format_path, path_of
from casstore._gpu.devices import parse_device, require_gpu
from casstore._runtime.memory import prefer_huge_pages
from casstore._values import registry
from casstore._values.adapters import adapter_named, imported_adapters
from casstore._values.adapters.base import Adapter, Placement, Target
from casstore._values.registry.base import Codec
from casstore._values.tree.containers import Opened, open_container
from casstore._values.tree.extent import SizeGuard
from casstore._values.tree.flattening import PLAIN_TYPES
from casstore.errors import LimitError, MismatchError, UnsupportedValueError

Framework: TypeAlias = Literal["numpy", "torch", "cupy", "jax"]


@dataclass(slots=True)
class ArrayTemplate:
    value: Any
    spec: TensorSpec
    placement: Placement


@dataclass(slots=True)
class BranchTemplate:
    value: Any
    opened: Opened
    children: "dict[Segment, Template]"
    """For a record, this includes its other attributes, which the stored value may lack."""


@dataclass(slots=True)
class ObjectTemplate:
    """An array that is stored as an object, such as a sparse tensor. Its parts get new memory."""

    value: Any
    codec: Codec
    spec: TensorSpec
    placement: Placement


@dataclass(slots=True)
class KeepFramework:
    """Marks an array that `framework=` does not apply to, because a codec decodes it."""

    placement: Placement | None = None


@dataclass(slots=True)
class Placeholder:
    """A part of a template that contains no array or record. The stored part replaces it."""

    value: Any


Template = ArrayTemplate | BranchTemplate | ObjectTemplate | Placeholder


class Request:
    """The options of one load. `template` is the parsed `into=` or `like=`, if there is one."""

    def __init__(
        self,
        device: object = None,
        framework: str | None = None,
        keys: Iterable[Key] | None = None,
        slices: Mapping[Key, Any] | None = None,
        into: Any = None,
        like: Any = None,
        if_version: str | None = None,
        mmap: bool = False,
        incremental: bool = False,
        *,
        tied: bool = False,
    ) -> None:
        if framework is not None and framework not in FRAMEWORKS:
            raise ValueError(f"framework must be one of {', '.join(FRAMEWORKS)}, not {framework!r}")
        if into is not None and like is not None:
            raise ValueError(
                "pass into= to fill existing arrays or like= to get new ones, not both"
            )
        if isinstance(keys, str | int):
            raise TypeError(f"keys= is a list of keys: use [{keys!r}]")
        self.keys = None if keys is None else [path_of(key) for key in keys]
        if slices is not None and not isinstance(slices, Mapping):
            raise TypeError(
                f"slices must be a dict of keys to indexes, not {type(slices).__name__}"
            )
        self.slices = {path_of(key): index for key, index in (slices or {}).items()}
        self.if_version = check_version_argument(if_version)
        self.in_place = into is not None
        self.argument = "into" if self.in_place else "like"
        self._framework = framework
        self._device_given = device is not None
        self._gpu = parse_device(device)
        self._placements: dict[str, Placement] = {}
        if framework is not None:
            self._place(framework)
        elif self._gpu is not None:
            self._place("cupy")
            if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
                self._place("torch")
        root = into if self.in_place else like
        if not isinstance(mmap, bool):
            raise TypeError(f"mmap must be True or False, not {mmap!r}")
        if mmap and (self.in_place or self.wants_gpu):
            raise ValueError(
                "mmap=True returns new arrays on the host: do not combine it with into= or a GPU"
            )
        if not isinstance(incremental, bool):
            raise TypeError(f"incremental must be True or False, not {incremental!r}")
        if incremental and not self.in_place:
            raise ValueError("incremental=True needs into=: pass the arrays to update")
        if not isinstance(tied, bool):
            raise TypeError(f"tied must be True or False, not {tied!r}")
        self.mmap, self.incremental, self.tied = mmap, incremental, tied
        self.uses_gpu = self.wants_gpu
        """Whether any array may go to a GPU, because of the arguments or of the template."""
        self._open_records: set[int] = set()
        self.template = None if root is None else self.template_of(root)

    @property
    def wants_gpu(self) -> bool:
        return self._gpu is not None or self._framework == "cupy"

    @property
    def is_plain(self) -> bool:
        """Whether it asks for the whole value as it was saved, in new memory on the host."""
        choices = self.keys, self.template, self.if_version, self._framework, self._gpu
        return choices == (None,) * len(choices) and not (self.slices or self.tied)

    def template_of(self, value: Any) -> Template:
        self._extent = SizeGuard(value, self.argument, with_text=False)
        return self._template(value, ())

    def placement(self, kind: str) -> Placement:
        """Return the placement for an array that was saved from the framework `kind`."""
        if kind in ("numpy", "cupy"):
            kind = "numpy" if self._gpu is None else "cupy"
        return self._place(self._framework or kind)

    def saved_placement(self, kind: str) -> Placement:
        """Like `placement`, but ignore `framework=`. NumPy arrays stay on the host."""
        if kind == "numpy" or (kind == "cupy" and self._gpu is None):
            return adapter_named("numpy").placement(None)
        return self._place(kind)

    def allocate(self, kind: str, spec: TensorSpec, traits: dict[str, Any]) -> Target:
        placement = self.placement(kind)
        target = placement.adapter.allocate(spec, traits, placement)
        if isinstance(target.memory, np.ndarray):
            prefer_huge_pages(target.memory)
        return target

    def _place(self, framework: str) -> Placement:
        if framework not in self._placements:
            gpu = self._gpu
            if framework == "cupy" and not self._device_given:
                gpu = parse_device("cuda")
            self._placements[framework] = adapter_named(framework).placement(gpu)
        return self._placements[framework]

    def _template(self, value: Any, path: Path) -> Template:
        if type(value) in PLAIN_TYPES:
            return Placeholder(value)
        try:
            for adapter in imported_adapters():
                if adapter.owns(value) and (template := self._array_template(adapter, value, path)):
                    return template
            opened = open_container(value)
        except UnsupportedValueError as error:
            if path and type(value) is defaultdict:  # a placeholder may have any factory
                return Placeholder(value)
            raise UnsupportedValueError(
                f"cannot use {format_path(path, self.argument)} as a template: {error}"
            ) from None
        if opened is None:
            if not path:
                raise UnsupportedValueError(
                    f"{self.argument}= must be an array or a tree of arrays, "
                    f"such as a state_dict(), not a {type(value).__name__}"
                )
            return Placeholder(value)
        if opened.kind == "object" and (opened.codec is None or opened.codec.role == "leaf"):
            return Placeholder(value)
        self._extent.enter(path, len(opened.children))
        if opened.record is not None:
            return self._record_template(value, opened, opened.record.attributes, path)
        children = {key: self._template(v, (*path, key)) for key, v in opened.children.items()}
        if path and all(isinstance(child, Placeholder) for child in children.values()):
            return Placeholder(value)
        return BranchTemplate(value, opened, children)

    def _array_template(self, adapter: Adapter, value: Any, path: Path) -> Template | None:
        """Return the template for an array, or None if its class has a custom codec."""
        try:
            spec = adapter.spec(value)
        except UnsupportedValueError:
            if (codec := registry.codec_of(value)) is None:
                raise
            if codec.spec_of is None:
                return None
            placement = adapter.placement_of(value)
            if self._device_given and not self.in_place:
                placement = self.saved_placement(adapter.name)
            if placement.gpu is not None:
                self._use_gpu(placement.gpu)
            return ObjectTemplate(value, codec, codec.spec_of(value), placement)
        return ArrayTemplate(value, spec, self._reconcile(adapter.placement_of(value), path))

    def _record_template(
        self, value: Any, opened: Opened, attributes: dict[Segment, Any], path: Path
    ) -> Template:
        if id(value) in self._open_records:
            raise LimitError(
                f"{format_path(path, self.argument)} contains itself: remove the cycle"
            )
        self._open_records.add(id(value))
        try:
            children = {key: self._template(v, (*path, key)) for key, v in opened.children.items()}
            for key, attribute in attributes.items():
                try:
                    children[key] = self._template(attribute, (*path, key))
                except (UnsupportedValueError, LimitError):
                    if self._extent.is_exceeded:
                        raise
                    children[key] = Placeholder(attribute)
        finally:
            self._open_records.discard(id(value))
        return BranchTemplate(value, opened, children)

    def _reconcile(self, current: Placement, path: Path) -> Placement:
        """Apply `device=` and `framework=`, which override `like=` and must agree with `into=`."""
        placement = current
        if self._device_given or self._framework not in (None, current.adapter.name):
            placement = self.placement(current.adapter.name)
        if placement.gpu is not None:
            self._use_gpu(placement.gpu)
        if not self.in_place:
            return placement
        if (placement.adapter, placement.gpu) != (current.adapter, current.gpu):
            raise MismatchError(
                f"{format_path(path, 'into')} is not on the device or in the framework that "
                "was requested: leave out device= and framework=, since into= determines both"
            )
        return current

    def _use_gpu(self, gpu: int) -> None:
        require_gpu(gpu)
        self.uses_gpu = True


def check_version_argument(version: object) -> str | None:
    if version is None or isinstance(version, str):
        return version
    raise TypeError(f"if_version= must be a str from Info.version, not {type(version).__name__}")


def make_condition(overwrite: bool, if_version: str | None) -> tuple[bool, str | None]:
    if not overwrite and if_version is not None:
        raise ValueError(
            "overwrite=False requires a new name and if_version= an existing one: pass only one"
        )
    return overwrite, check_version_argument(if_version)
