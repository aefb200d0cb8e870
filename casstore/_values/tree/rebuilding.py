"""Builds the caller's value from a stored tree."""

import warnings
from collections.abc import Callable
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from casstore._format import names
from casstore._format.tree import (
    BYTES,
    SEQUENCES,
    Branch,
    Node,
    Path,
    Scalar,
    Segment,
    Tensor,
    arrays_in,
    format_path,
)
from casstore._values.adapters.for_numpy import numpy_dtype
from casstore._values.registry.base import Classes
from casstore._values.tree.containers import (
    MEMBER,
    classes_in,
    classes_within,
    codec_for,
    decode,
    enum_member,
    keeps_frameworks,
    make_container,
)
from casstore._values.tree.fields import Record, accepts_attributes, is_cached_property
from casstore._values.tree.flattening import PLAIN_TYPES
from casstore._values.tree.requests import (
    ArrayTemplate,
    BranchTemplate,
    KeepFramework,
    ObjectTemplate,
    Placeholder,
    Template,
)
from casstore._values.tree.selecting import SelectedParts
from casstore.errors import MismatchError

ArrayFor = Callable[[Tensor], Any]

_TENSOR_WITH_ATTRIBUTES = "torch.Tensor"  # the name of its codec
_MAKE_IT_MATCH = "change the template to match, or load without it"
_ADD_OR_SKIP = "add it to the template, or select the other parts with keys="


def rebuild(node: Node, array_for: ArrayFor | None = None, classes: Classes | None = None) -> Any:
    """Return the value of a tree. `classes` looks up classes that are not registered."""
    if isinstance(node, Branch):
        inner = classes_within(codec_for(node), classes) if node.kind == "object" else classes
        children = {key: rebuild(child, array_for, inner) for key, child in node.children.items()}
        if node.kind == "dict":
            return children
        extra = None if node.extra is None else rebuild(node.extra)
        return make_container(node.kind, children, extra, classes)
    if isinstance(node, Tensor) and array_for is not None:
        return array_for(node)
    if not isinstance(node, Scalar):
        return node
    if node.dtype == "str":
        return np.str_(names.decode_text(node.data))
    if node.dtype == "bytes":
        return np.bytes_(node.data)
    return np.frombuffer(node.data, numpy_dtype(node.dtype))[0]


class Assembly:
    """Pairs a stored tree with a template, and builds the value once its tensors are loaded.

    The constructor raises `MismatchError` if the template does not fit. It fills `tensors` with the
    path and the template of each tensor to load. `argument` is "into" or "like".
    """

    def __init__(
        self, root: Node, template: Template | None, selected: SelectedParts, argument: str
    ) -> None:
        self._root = root
        self._template = template
        self._selected = selected
        self._argument = argument
        self._unpaired: set[Path] = set()  # where the stored part replaces the template's
        self.tensors: dict[Tensor, tuple[Path, ArrayTemplate | KeepFramework | None]] = {}
        self._pair(root, template, ())

    def build(self, array_for: ArrayFor) -> Any:
        return self._build(self._root, self._template, (), array_for, None)

    def stays_on_host(self, tensor: Tensor) -> bool:
        return tensor.kind == "numpy" and isinstance(self.tensors[tensor][1], KeepFramework)

    def _pair(
        self, node: Node, template: Template | None, path: Path, keep: KeepFramework | None = None
    ) -> None:
        if isinstance(template, ArrayTemplate):
            is_torch = template.placement.adapter.name == "torch"
            if is_torch and isinstance(node, Branch) and _is_object(node, _TENSOR_WITH_ATTRIBUTES):
                for key, child in self._selected.children_of(node, path).items():
                    self._pair(child, template if key == "data" else None, (*path, key))
                return
            if not isinstance(node, Tensor) or node.kind == BYTES:
                raise self._mismatch(path, f"is an array, but {_describe(node)} is stored there")
            if template.spec != (spec := self._selected.spec(node)):
                raise self._mismatch(path, f"is {template.spec}, but {spec} is stored")
            self.tensors[node] = path, template
        elif isinstance(template, BranchTemplate):
            if template.opened.kind == "object" and not _is_object(node, template.opened.extra):
                self._unpaired.add(path)
                self._pair(node, Placeholder(template.value), path, keep)
            else:
                self._pair_children(node, template, path, keep)
        elif isinstance(template, ObjectTemplate):
            self._pair_object(node, template, path)
        elif isinstance(node, Tensor):
            if template is not None and self._argument == "into" and node.kind != BYTES:
                raise self._mismatch(path, f"has no array for the stored {node.spec}", _ADD_OR_SKIP)
            self.tensors[node] = path, keep
        elif isinstance(node, Branch):
            keep = keep or self._keep_framework(node, path)
            for key, child in self._selected.children_of(node, path).items():
                self._pair(child, template, (*path, key), keep)

    def _keep_framework(self, node: Branch, path: Path) -> KeepFramework | None:
        is_decoded = node.kind == "object" and not self._selected.selects_parts(node, path)
        return KeepFramework() if is_decoded and keeps_frameworks(codec_for(node)) else None

    def _pair_object(self, node: Node, template: ObjectTemplate, path: Path) -> None:
        name = template.codec.name
        if not isinstance(node, Branch) or not _is_object(node, name):
            raise self._mismatch(path, f"is a {name}, but {_describe(node)} is stored there")
        if self._selected.selects_parts(node, path):
            raise self._mismatch(
                path,
                f"is a {name}, which can only be loaded whole",
                "select no part of it in keys= or slices=",
            )
        if template.spec != (spec := self._selected.spec_of_object(node)):
            raise self._mismatch(path, f"is {template.spec}, but {spec} is stored")
        self._pair(node, None, path, KeepFramework(template.placement))

    def _pair_children(
        self, node: Node, template: BranchTemplate, path: Path, keep: KeepFramework | None
    ) -> None:
        opened, record = template.opened, template.opened.record
        if not isinstance(node, Branch) or (opened.kind != "object" and _is_opaque(node)):
            raise self._mismatch(path, f"is a container, but {_describe(node)} is stored there")
        for key in opened.children:
            if key not in node.children:
                raise self._mismatch(
                    (*path, key), "is not in the stored value", "remove it from the template"
                )
        # A dict may gain plain data that its template lacks, such as a step count.
        can_grow = opened.kind not in ("record", *SEQUENCES)
        keep = keep or (
            KeepFramework() if opened.kind == "object" and keeps_frameworks(opened.codec) else None
        )
        for key, child in self._selected.children_of(node, path).items():
            counterpart = template.children.get(key)
            if (
                record
                and key not in record.fields
                and (counterpart or _is_same_class(node, template))
            ):
                self._pair_attribute(child, counterpart, (*path, key), keep)
            elif counterpart is None and (any(arrays_in(child)) or not can_grow):
                problem = "is missing, but is in the stored value"
                raise self._mismatch((*path, key), problem, _ADD_OR_SKIP)
            else:
                self._pair(child, counterpart, (*path, key), keep)
        if record is not None:
            self._warn_of_unsaved(node, template, record, path)

    def _pair_attribute(
        self, node: Node, template: Template | None, path: Path, keep: KeepFramework | None
    ) -> None:
        """Pair a record's attribute that is not a field.

        A new instance often has only a placeholder for such an attribute. So after a mismatch the
        stored attribute replaces the template's, unless it was to be loaded in place.
        """
        try:
            self._pair(node, template, path, keep)
        except MismatchError:
            if self._argument == "into" and not isinstance(template, Placeholder):
                raise
            self._unpaired.add(path)
            self._pair(node, None, path, keep)

    def _warn_of_unsaved(
        self, node: Branch, template: BranchTemplate, record: Record, path: Path
    ) -> None:
        """Warn about each attribute that is data in the template, but is not in the store."""
        for key, value in record.attributes.items():
            is_data = type(value) in PLAIN_TYPES or type(template.children[key]) is ArrayTemplate
            is_kept = key in node.children or key in record.static
            if is_data and not is_kept and not is_cached_property(template.value, key):
                place = format_path((*path, key), self._argument)
                message = f"{place} is not in the stored value, so it keeps the template's value"
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _build(
        self,
        node: Node,
        template: Template | None,
        path: Path,
        array_for: ArrayFor,
        classes: Classes | None,
    ) -> Any:
        if isinstance(node, Tensor):
            return array_for(node)
        if not isinstance(node, Branch):
            return rebuild(node)
        if self._unpaired and path in self._unpaired:
            template = None
        inner = classes
        if node.kind == "object":
            classes = classes or self._classes_of_template
            inner = classes_within(codec_for(node), classes)
        templates = template.children if isinstance(template, BranchTemplate) else {}
        children = {
            key: self._build(child, templates.get(key), (*path, key), array_for, inner)
            for key, child in self._selected.children_of(node, path).items()
        }
        if isinstance(template, BranchTemplate):
            return _build_like(template, node, children)
        if node.kind in ("record", "object"):
            if self._selected.selects_parts(node, path):
                return children
            if MEMBER in children and template is not None and isinstance(template.value, Enum):
                return enum_member(type(template.value), children)
        # Return part of a sequence as a dict by index, so that each item keeps its key.
        is_partial = node.kind in SEQUENCES and len(children) < len(node.children)
        kind = "dict" if is_partial else node.kind
        value = make_container(kind, children, rebuild(node.extra), classes)
        if isinstance(template, ObjectTemplate) and self._argument == "into":
            return self._assign(template, value, path)
        return value

    def _assign(self, template: ObjectTemplate, value: Any, path: Path) -> Any:
        assert template.codec.assign is not None
        try:
            template.codec.assign(template.value, value)
        except MismatchError as error:
            raise MismatchError(f"cannot load {format_path(path, 'into')}: {error}") from None
        return template.value

    def _classes_of_template(self, name: str) -> type | None:
        return None if self._template is None else self._known_classes.get(name)

    @cached_property
    def _known_classes(self) -> dict[str, type]:
        return classes_in(self._template and self._template.value)

    def _mismatch(self, path: Path, problem: str, advice: str = _MAKE_IT_MATCH) -> MismatchError:
        place, name = format_path(path, self._argument), self._selected.name
        return MismatchError(f"cannot load {name!r}: {place} {problem}. To fix this, {advice}")


def _describe(node: Node) -> str:
    """Return the type of a stored node, for an error message."""
    if isinstance(node, Tensor):
        return f"an array of {node.spec}" if node.is_array else "a value of type bytes"
    if isinstance(node, Branch):
        return f"a {node.extra if node.kind in ('record', 'object') else node.kind!s}"
    if isinstance(node, Scalar):
        return "a NumPy scalar"
    return f"a value of type {type(node).__name__}"


def _is_object(node: Node, name: str) -> bool:
    return isinstance(node, Branch) and node.kind == "object" and node.extra == name


def _is_opaque(node: Branch) -> bool:
    """Return whether a node's children are only an encoding, which no template can match."""
    codec = codec_for(node)
    return node.spec is not None or (codec is not None and codec.role == "leaf")


def _is_same_class(node: Branch, template: BranchTemplate) -> bool:
    """Return whether the record was saved from the template's class, ignoring its module."""
    stored = str(node.extra).rpartition(".")[2]
    expected = str(template.opened.extra).rpartition(".")[2]
    return stored == expected and accepts_attributes(template.value)


def _build_like(template: BranchTemplate, node: Branch, children: dict[Segment, Any]) -> Any:
    """Build a value of the template's type from the loaded children."""
    opened = template.opened
    children = opened.children | children  # keep the parts that keys= left out
    if opened.record is not None:
        return opened.record.rebuild(children)
    if opened.codec is not None:
        return decode(opened.codec, children)
    extra = None if node.kind in ("record", "object") else rebuild(node.extra)
    return make_container(opened.kind, children, extra)
