"""One small adapter for each framework, imported on first use."""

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
            f"{framework} is not installed: install it, or choose another with framework="
        ) from None


def imported_adapters() -> list[Adapter]:
    """The adapters of the frameworks that the program has imported. No other has arrays yet."""
    return [adapter_named(name) for name in FRAMEWORKS if sys.modules.get(name) is not None]


def source_of(value: object) -> Source | None:
    """The content of an array of any framework, or None for anything else."""
    return next((each.source(value) for each in imported_adapters() if each.owns(value)), None)


def allocate_on_host(
    kind: str, spec: TensorSpec, traits: Traits
) -> tuple[Memory, Callable[[], Any]]:
    """Memory to fill, and a function that then gives it as `bytes` or as a framework's array."""
    if kind == BYTES:
        return blank_bytes(spec.nbytes)
    adapter = adapter_named("numpy" if kind == "cupy" else kind)
    target = adapter.allocate(spec, traits, adapter.placement(None))
    prefer_huge_pages(memory := cast(Memory, target.memory))
    return memory, target.finish
