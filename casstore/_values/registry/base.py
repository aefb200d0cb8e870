"""The registry's description of a type."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from casstore._format.dtypes import TensorSpec

Classes = Callable[[str], type | None]
"""A function that looks up a class by its stored name, without importing anything."""


@dataclass(frozen=True, slots=True)
class Codec:
    """Converts the instances of a class into simpler values, and back.

    If `encode` and `decode` are None, the class is an enum or a record.
    """

    name: str
    cls: Any
    encode: Callable[[Any], Any] | None = None
    decode: Callable[[Any], Any] | None = None
    role: Literal["leaf", "container", "array", "custom"] = "leaf"
    """In a template, a leaf is only a placeholder. `framework=` applies to the arrays within a
    container, but not within the other roles. A custom codec's errors are passed on unchanged."""
    spec_of: Callable[[Any], TensorSpec] | None = None
    """For the array role: returns the dtype and shape."""
    assign: Callable[[Any, Any], None] | None = None
    """For the array role: copies its second argument into its first."""
    inner_classes: Classes | None = None
    """Looks up the enums and records within an instance, if `decode` needs their real classes."""


def name_of(cls: type) -> str:
    # A process that multiprocessing spawns imports the main script as `__mp_main__`.
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"
