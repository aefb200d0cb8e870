"""Converts a value into a tree of nodes and the sources of its tensors, copying no array."""

import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from casstore._format import dtypes, limits, names, tree
from casstore._format.dtypes import TensorSpec
from casstore._format.tree import BYTES, Branch, Node, Path, Scalar, Segment, Tensor, format_path
from casstore._repository.objects.sources import MemorySource, Source
from casstore._runtime.memory import as_memory
from casstore._values import registry
from casstore._values.adapters import imported_adapters
from casstore._values.adapters.base import Adapter
from casstore._values.adapters.for_numpy import dtype_name
from casstore._values.registry.base import Classes, Codec, name_of
from casstore._values.tree.containers import MEMBER, VALUE, Opened, open_container, open_object
from casstore._values.tree.extent import SizeGuard
from casstore._values.tree.fields import Children, Record, is_cached_property, is_set_by_init
from casstore._values.tree.ties import FoundArray, record_ties
from casstore.errors import LimitError, UnsupportedValueError

PLAIN_TYPES = frozenset({type(None), bool, int, float, str})
_BYTES_IN_JSON = 256
_DIGEST_BYTES = 32
_LISTED_REFUSALS = 20
_LONG_SEQUENCE = 1 << 17


@dataclass(slots=True)
class Flattened:
    """A value as a tree. `sources` has the content of the tensors that are not stored yet."""

    INLINE_BYTES: ClassVar[int] = 64 << 10
    """The largest tensor that may be stored inline, in the manifest."""

    value: Node
    meta: Node = None
    sources: dict[Tensor, Source] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        value: Any,
        meta: Any = None,
        root: str = "value",
        *,
        exact: bool | Classes = False,
        ties: bool = True,
    ) -> Self:
        """Flatten a value and its metadata. Error messages refer to the value as `root`.

        With `exact`, refuse objects that a load would return as plain data. It may be a function
        that finds the classes which that load will know. With `ties`, record which arrays share
        memory.
        """
        sources: dict[Tensor, Source] = {}
        flattener = _Flattener(value, root, sources)
        if exact:
            flattener.classes = exact if callable(exact) else lambda name: None
            flattener.is_exact = True
        flattened = cls(flattener.node(value, ()), None, sources)
        if meta is not None:
            meta_flattener = _Flattener(meta, "meta", None)
            flattened.meta = meta_flattener.node(meta, ())
            flattener.refusals += meta_flattener.refusals
        if flattener.refusals:
            raise _unsupported_error(flattener.refusals)
        if ties and len(sources) > 1:
            for adapter, arrays in flattener.arrays.items():
                record_ties(adapter, arrays, root)
        return flattened

    @classmethod
    def from_meta_json(cls, item: Any) -> Self:
        return cls(None, tree.from_json(item, [], 0))

    def meta_json(self) -> Any:
        return tree.to_json(self.meta, [])

    @property
    def nbytes(self) -> int:
        return sum(tensor.spec.nbytes for tensor in self.sources)


class _Flattener:
    """Walks one value, and collects the location and reason of each part that cannot be saved.

    `sources` is None for metadata, which cannot contain arrays.
    """

    def __init__(self, value: Any, root: str, sources: dict[Tensor, Source] | None) -> None:
        self._root = root
        self._extent = SizeGuard(value, root)
        self._sources = sources
        self._adapters = imported_adapters()
        self._enclosing_records: set[int] = set()
        self.arrays: dict[Adapter, list[FoundArray]] = defaultdict(list)
        self.refusals: list[tuple[str, str]] = []
        self.is_exact = False
        self.classes: Classes | None = None
        """If set, an unregistered enum or record is refused unless this finds its class."""

    def node(self, value: Any, path: Path) -> Node:
        if (kind := type(value)) in PLAIN_TYPES:
            if kind is str:
                self._extent.add(len(value))
            return value  # type: ignore[no-any-return]
        if (kind is list or kind is tuple) and len(value) > _LONG_SEQUENCE:
            self._extent.measure()  # first, because opening a sequence takes ten times its memory
        try:
            opened = self._leaf_or_parts(value, path)
            if not isinstance(opened, Opened):
                return opened
        except UnsupportedValueError as error:
            self.refusals.append((format_path(path, self._root), str(error)))
            return None
        except LimitError as error:
            raise LimitError(f"cannot save {format_path(path, self._root)}: {error}") from None
        except RecursionError:  # in the `repr` of a key or of a set's member
            raise LimitError(
                f"cannot save {format_path(path, self._root)}: a key or member is nested more "
                f"than {limits.NESTING} deep. Flatten it"
            ) from None
        self._extent.enter(path, len(opened.children))
        if opened.kind == "object":
            return self._object(opened, path)
        if opened.record is not None:
            return self._record(value, opened, opened.record, path)
        children = {key: self.node(child, (*path, key)) for key, child in opened.children.items()}
        if opened.extra is None:
            return Branch(opened.kind, children)
        sources, self._sources = self._sources, None
        try:
            return Branch(opened.kind, children, self.node(opened.extra, (*path, "_metadata")))
        finally:
            self._sources = sources

    def _leaf_or_parts(self, value: Any, path: Path) -> Node | Opened:
        try:
            if (leaf := self._leaf(value, path)) is not None:
                return leaf
        except UnsupportedValueError:
            if (codec := registry.codec_of(value)) is None:
                raise
            return open_object(value, codec)
        if (opened := open_container(value)) is None:
            kind = name_of(type(value)).removeprefix("builtins.")
            if hasattr(type(value), "state_dict"):
                raise UnsupportedValueError(
                    f"a {kind} is not data: save its state_dict(), or pass it to Checkpoints.save"
                )
            raise UnsupportedValueError(f"{kind} is not supported")
        is_unregistered = opened.codec is None and opened.kind in ("record", "object")
        if is_unregistered and self.classes and self.classes(opened.extra) is not type(value):
            raise UnsupportedValueError(f"{opened.extra} would come back as plain data")
        return opened

    def _children(self, children: Children, path: Path) -> dict[Segment, Node]:
        return {key: self.node(child, (*path, key)) for key, child in children.items()}

    def _object(self, opened: Opened, path: Path) -> Branch:
        if MEMBER in opened.children:  # an enum: its name is enough if its value cannot be saved
            children = self._savable({VALUE: opened.children[VALUE]}, path)
            return Branch("object", {MEMBER: opened.children[MEMBER], **children}, opened.extra)
        outer = self.classes
        self.classes = (opened.codec and opened.codec.inner_classes) or outer
        try:
            children = self._children(opened.children, path)
        finally:
            self.classes = outer
        return Branch("object", children, opened.extra)

    def _record(self, value: Any, opened: Opened, record: Record, path: Path) -> Branch:
        if id(value) in self._enclosing_records:
            raise LimitError(f"{format_path(path, self._root)} contains itself")
        self._enclosing_records.add(id(value))
        try:
            children = self._children(record.fields, path)
            if record.attributes:
                children |= self._savable(record.attributes, path)
        finally:
            self._enclosing_records.discard(id(value))
        for name in record.attributes:
            if name in children or is_cached_property(value, name):
                continue
            if self.is_exact and not opened.codec:
                place = format_path((*path, name), self._root)
                self.refusals.append((place, "the attribute is not data, and would be lost"))
            # A registered class is rebuilt without a template, so it always loses the attribute.
            elif opened.codec or not (name in record.static or is_set_by_init(value, name)):
                kind = type(record.attributes[name]).__name__
                warnings.warn(
                    f"the attribute {name!r} of a {opened.extra} is not saved: this {kind} is not "
                    "data, so a load will not restore it",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return Branch("record", children, opened.extra)

    def _savable(self, attributes: Children, path: Path) -> dict[Segment, Node]:
        """Flatten the attributes that can be saved completely, and skip the others."""
        children = {}
        for name, value in attributes.items():
            refusal_count, source_count = len(self.refusals), len(self._sources or ())
            try:
                node = self.node(value, (*path, name))
            except LimitError:  # an attribute that refers back to its owner is skipped
                if self._extent.is_exceeded:
                    raise
            else:
                if len(self.refusals) == refusal_count:
                    children[name] = node
                    continue
            # Undo what the skipped attribute has added.
            del self.refusals[refusal_count:]
            while self._sources and len(self._sources) > source_count:
                tensor, _ = self._sources.popitem()
                for arrays in self.arrays.values():
                    if arrays and arrays[-1][0] is tensor:
                        arrays.pop()
        return children

    def _leaf(self, value: Any, path: Path) -> Node | Opened:
        """Flatten bytes, a NumPy scalar or an array. Return None for any other value."""
        if type(value) is bytes:
            if self._sources is None or len(value) <= _BYTES_IN_JSON:
                self._extent.add(len(value))
                return value
            spec = TensorSpec("uint8", (len(value),))
            return self._tensor(MemorySource(BYTES, spec, {}, as_memory(value)))
        if type(value) is np.str_:
            return Scalar("str", names.encode_text(str.__str__(value)))
        if type(value) is np.bytes_:
            return Scalar("bytes", bytes(value))
        if isinstance(value, np.generic):
            return Scalar(dtype_name(value.dtype), np.asarray(value).tobytes())
        if isinstance(value, Source):
            return self._tensor(value)
        for adapter in self._adapters:
            if adapter.owns(value):
                source = adapter.source(value)
                if self._sources is None and not source.spec.shape:
                    return open_object(value, _scalar_codec())
                tensor = self._tensor(source)
                self.arrays[adapter].append((tensor, path, value))
                return tensor
        return None

    def _tensor(self, source: Source) -> Tensor:
        if self._sources is None:
            raise UnsupportedValueError("metadata cannot hold arrays, other than scalars")
        dtypes.check_spec(source.spec)
        self._extent.add(_DIGEST_BYTES * (source.spec.nbytes // limits.CHUNK_BYTES))
        tensor = Tensor(source.kind, source.spec, source.traits)
        self._sources[tensor] = source
        return tensor


def _scalar_codec() -> Codec:
    from casstore._values.registry.for_numpy import IN_META

    return IN_META


def _unsupported_error(refusals: list[tuple[str, str]]) -> UnsupportedValueError:
    lines = [f"{place}: {cause}" for place, cause in refusals[:_LISTED_REFUSALS]]
    if len(refusals) == 1:
        text = f"cannot save {lines[0]}"
    else:
        if len(refusals) > _LISTED_REFUSALS:
            lines.append(f"and {len(refusals) - _LISTED_REFUSALS:,} more")
        text = "\n  ".join([f"cannot save {len(refusals):,} parts:", *lines])
    if any(cause.endswith("is not supported") or "come back" in cause for _, cause in refusals):
        text += "\nTo store a class, call casstore.register(cls, encode=..., decode=...)"
    return UnsupportedValueError(text)
