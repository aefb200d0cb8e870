"""casstore keeps tensors and blobs by their BLAKE3 hash, and reads them back checked."""

import importlib as _importlib
import typing as _typing

from casstore.errors import (
    CasStoreError,
    ConflictError,
    CorruptError,
    DeviceError,
    FormatError,
    LimitError,
    MismatchError,
    NotFoundError,
    ReadOnlyError,
    UnsupportedValueError,
)

if _typing.TYPE_CHECKING:
    from casstore._engine.async_store import AsyncStore
    from casstore._engine.background import BackgroundSave
    from casstore._engine.checking import CheckReport, Damage
    from casstore._engine.collection import GcReport
    from casstore._engine.info import Info
    from casstore._engine.stats import Stats
    from casstore._engine.store import Store
    from casstore._engine.transfer.run import TransferReport
    from casstore._format.dtypes import TensorSpec

__version__ = "0.1.0"

__all__ = [
    "AsyncStore",
    "BackgroundSave",
    "CasStoreError",
    "CheckReport",
    "ConflictError",
    "CorruptError",
    "Damage",
    "DeviceError",
    "FormatError",
    "GcReport",
    "Info",
    "LimitError",
    "MismatchError",
    "NotFoundError",
    "ReadOnlyError",
    "Stats",
    "Store",
    "TensorSpec",
    "TransferReport",
    "UnsupportedValueError",
    "__version__",
]

# Each is imported on first use, so a program pays only for the parts that it needs.
_HOMES = {
    "AsyncStore": "_engine.async_store",
    "BackgroundSave": "_engine.background",
    "CheckReport": "_engine.checking",
    "Damage": "_engine.checking",
    "GcReport": "_engine.collection",
    "Info": "_engine.info",
    "Stats": "_engine.stats",
    "Store": "_engine.store",
    "TensorSpec": "_format.dtypes",
    "TransferReport": "_engine.transfer.run",
}

if not _typing.TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
