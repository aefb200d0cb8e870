"""An ASGI app that serves tensors over the MLFS protocol, and its HTTP clients."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from casstore.server._app import create_app
    from casstore.server._client import AsyncClient, Client

__all__ = ["AsyncClient", "Client", "create_app"]

_MODULES = {"AsyncClient": "_client", "Client": "_client", "create_app": "_app"}
_EXTRA_PACKAGES = ("httptools", "httpx", "starlette", "uvicorn")


def _load(module: str) -> Any:
    """Import a module on first use, so that clients need only httpx, and the app only Starlette."""
    try:
        return importlib.import_module(f"{__name__}.{module}")
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in _EXTRA_PACKAGES:
            raise
        message = f"{package} is not installed: install casstore with its extra [server]"
        raise ModuleNotFoundError(message, name=package) from None


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_load(_MODULES[name]), name)
