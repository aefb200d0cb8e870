"""One small adapter for each framework, imported on first use."""

import importlib
import sys
from functools import cache
from typing import cast

from casstore._arrays.base import Adapter
from casstore._format.tree import FRAMEWORKS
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
    """No array of a framework can exist before the program has imported it."""
    return [adapter_named(name) for name in FRAMEWORKS if sys.modules.get(name) is not None]
