"""One adapter for each array framework. An adapter is imported on first use."""

import importlib
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, cast

from casstore._format.dtypes import TensorSpec
from casstore._format.tree import BYTES, FRAMEWORKS
from casstore._repository.objects.sources import Source, Traits
from casstore._runtime.memory import Memory, blank_bytes, prefer_huge_pages
from casstore._values.adapters.base import Adapter
from casstore.errors import UnsupportedValueError


@cache
def adapter_named(framework: str) -> Adapter:
    try:
        return cast(Adapter, importlib.import_module(f"{__name__}.for_{framework}").ADAPTER)
    except ModuleNotFoundError as error:
        if error.name != framework:
            raise
        raise UnsupportedValueError(
            f"{framework} is not installed: install it, or choose another framework, "
            "as in framework='numpy'"
        ) from None


def imported_adapters() -> list[Adapter]:
    """Return the adapters of the imported frameworks. Only those frameworks can have arrays."""
    return [adapter_named(name) for name in FRAMEWORKS if sys.modules.get(name) is not None]


def source_of(value: object) -> Source | None:
    """Return a source for an array of any framework, or None if `value` is not an array."""
    for adapter in imported_adapters():
        if adapter.owns(value):
            return adapter.source(value)
    return None


def allocate_on_host(
    kind: str, spec: TensorSpec, traits: Traits
) -> tuple[Memory, Callable[[], Any]]:
    """Return memory to fill, and a function that then returns it as `bytes` or as an array."""
    if kind == BYTES:
        return blank_bytes(spec.nbytes)
    adapter = adapter_named("numpy" if kind == "cupy" else kind)
    target = adapter.allocate(spec, traits, adapter.placement(None))
    prefer_huge_pages(memory := cast(Memory, target.memory))
    return memory, target.finish
