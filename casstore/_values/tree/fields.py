"""Splits records (named tuples, dataclasses and pytrees) into fields, and rebuilds them."""

import copy
import dataclasses
import sys
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from casstore._format.tree import Segment
from casstore._values.registry import is_record_class
from casstore._values.registry.base import name_of
from casstore.errors import MismatchError

if TYPE_CHECKING:
    from casstore._values.adapters.for_jax import Pytree

Children = dict[Segment, Any]

_STATIC = "_static"
_INITIALISERS = ("__init__", "__post_init__")


class Record(NamedTuple):
    fields: Children
    attributes: Children
    """Other attributes, and a pytree's static fields. They are saved too, if they are data."""
    static: Collection[Segment]
    """The names of attributes that every instance has, and that a template can therefore supply."""
    rebuild: Callable[[Children], Any]


def open_record(value: Any) -> Record | None:
    """Split a record into its fields and attributes. Return None if `value` is not a record."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        fields = dict(zip(value._fields, value, strict=True))
        return Record(fields, _attributes(value, fields), (), partial(_new_tuple, value))
    is_dataclass = dataclasses.is_dataclass(type(value))
    names = [field.name for field in dataclasses.fields(value)] if is_dataclass else []
    fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
    # JAX treats None as a pytree, but how None is saved must not depend on importing JAX.
    if sys.modules.get("jax") is not None and value is not None:
        from casstore._values.adapters.for_jax import Pytree

        if not (pytree := Pytree(value)).is_leaf:
            return _dataclass_pytree(value, pytree, fields) if names else _pytree(value, pytree)
    if not is_dataclass:
        return None
    return Record(fields, _attributes(value, fields), (), partial(_with_attributes, value))


def _attributes(value: Any, fields: Children) -> Children:
    state: Any = object.__getstate__(value) if hasattr(type(value), "__slots__") else None
    attributes = getattr(value, "__dict__", {}) | (state[1] if type(state) is tuple else {})
    return {
        name: attribute
        for name, attribute in attributes.items()
        if name not in fields and not (name.startswith("__") and name.endswith("__"))
    }


def _new_tuple(template: Any, children: Children) -> Any:
    record = template._make(children[name] for name in template._fields)
    return _set_attributes(record, {k: v for k, v in children.items() if k not in template._fields})


def _with_attributes(template: Any, children: Children) -> Any:
    """Copy a dataclass with new fields. Calling `__init__` would run `__post_init__` again."""
    record = copy.copy(template)
    for name in list(getattr(record, "__dict__", ())):
        if is_cached_property(record, name):
            del vars(record)[name]
    return _set_attributes(record, children)


def _set_attributes(record: Any, children: Children) -> Any:
    for name, value in children.items():
        object.__setattr__(record, str(name), value)
    return record


def _dataclass_pytree(value: Any, pytree: "Pytree", fields: Children) -> Record:
    children = pytree.children
    others = {k: v for k, v in (fields | _attributes(value, fields)).items() if k not in children}
    if not children.keys() <= fields.keys():  # unnamed children: match them by identity
        static = _static_parts(pytree.static).values()
        dynamic = set(map(id, children.values())) - set(map(id, static))
        others = {name: part for name, part in others.items() if id(part) not in dynamic}

    def rebuild(new: Children) -> Any:
        stored = {name: part for name, part in new.items() if name not in children}
        # Update the static data too, because `__post_init__` may derive attributes from it.
        new_static = (
            type(pytree)(_with_attributes(value, stored)).static if stored else pytree.static
        )
        return _set_attributes(pytree.unflatten(new, new_static), stored)

    return Record(children, others, fields, rebuild)


def _static_parts(static: Any) -> Children:
    if type(static) is dict:
        return {f"{_STATIC}_{key}": part for key, part in static.items()}
    if type(static) in (tuple, list):
        return {f"{_STATIC}_{index}": part for index, part in enumerate(static)}
    return {_STATIC: static}


def _pytree(value: Any, pytree: "Pytree") -> Record:
    static = pytree.static
    parts = _static_parts(static)
    only_keys = list(map(id, parts.values())) == list(map(id, pytree.children))
    if static is None or only_keys or isinstance(value, Mapping):
        parts = {}

    def rebuild(new: Children) -> Any:
        if parts.keys().isdisjoint(new):
            return pytree.unflatten(new, static)
        values = [new.get(name, part) for name, part in parts.items()]
        if type(static) is dict:
            return pytree.unflatten(new, dict(zip(static, values, strict=True)))
        return pytree.unflatten(new, values[0] if _STATIC in parts else type(static)(values))

    return Record(pytree.children, parts, parts, rebuild)


def is_cached_property(record: Any, name: Segment) -> bool:
    """Return whether an attribute is a `cached_property`, which is recomputed if it is missing."""
    return isinstance(getattr(type(record), str(name), None), cached_property)


def is_set_by_init(record: Any, name: Segment) -> bool:
    """Return whether `__init__` or `__post_init__` mentions the attribute.

    If so, a template is expected to have the attribute.
    """
    methods: Any = (
        vars(cls).get(initialiser) for cls in type(record).__mro__ for initialiser in _INITIALISERS
    )
    codes = (method.__code__ for method in methods if hasattr(method, "__code__"))
    return any(name in (*code.co_names, *code.co_consts) for code in codes)


def accepts_attributes(record: Any) -> bool:
    return is_record_class(type(record)) and hasattr(record, "__dict__")


def new_record(cls: Any, children: Children) -> Any:
    """Build a record without a template, and without running `__post_init__` again."""
    names, factories = _fields_of(cls)
    missing = [name for name in names if name not in children]
    unknown = [name for name in children if name not in names and not hasattr(cls, str(name))]
    accepts_unknown = cls.__dictoffset__ != 0 and all(type(name) is str for name in unknown)
    if not factories.keys() >= set(missing) or (unknown and not accepts_unknown):
        raise MismatchError(
            f"{name_of(cls)} has not the fields {list(children)} but {list(names)}: "
            "the class has changed since the save. Load it with like=, "
            "or register it with encode= and decode="
        )
    if missing:
        message = f"the stored {name_of(cls)} lacks {missing}, so gets the defaults"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    children = children | {name: factories[name]() for name in missing}
    if issubclass(cls, dict):  # a model's output, whose `__post_init__` fills in the items
        return _set_attributes(cls(**{name: children.pop(name) for name in names}), children)
    if not issubclass(cls, tuple):
        return _set_attributes(object.__new__(cls), children)
    return _set_attributes(tuple.__new__(cls, [children.pop(name) for name in names]), children)


def _fields_of(cls: Any) -> tuple[list[str], dict[str, Any]]:
    """Return the fields that an instance must have, and a factory for each default value."""
    if not dataclasses.is_dataclass(cls):
        defaults = getattr(cls, "_field_defaults", {})
        return list(cls._fields), {name: partial(defaults.get, name) for name in defaults}
    names, factories = [], {}
    for field in dataclasses.fields(cls):
        if field.default_factory is not dataclasses.MISSING:
            factories[field.name] = field.default_factory
        elif field.default is not dataclasses.MISSING:
            factories[field.name] = partial(getattr, field, "default")
        if field.init or field.name in factories:
            names.append(field.name)
    return names, factories
