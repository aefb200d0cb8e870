"""casstore stores tensors and blobs by their BLAKE3 hash, and verifies them when they are read."""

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
    from casstore._engine import ENGINE
    from casstore._format.dtypes import TensorSpec
    from casstore._repository.gc.collector import GcReport
    from casstore._repository.reports.check import CheckReport, Damage
    from casstore._repository.reports.stats import Stats
    from casstore._repository.transfer.options import TransferReport
    from casstore._values.background import BackgroundSave
    from casstore._values.comparing import Diff
    from casstore._values.files import AsyncStoredFile, StoredFile
    from casstore._values.info import Info
    from casstore._values.reader import AsyncReader, Reader
    from casstore._values.registry import register
    from casstore._values.writer import AsyncWriter, Writer
    from casstore.async_store import AsyncStore
    from casstore.store import Store

__version__ = "0.3.0"

__all__ = [
    "ENGINE",
    "AsyncReader",
    "AsyncStore",
    "AsyncStoredFile",
    "AsyncWriter",
    "BackgroundSave",
    "CasStoreError",
    "CheckReport",
    "ConflictError",
    "CorruptError",
    "Damage",
    "DeviceError",
    "Diff",
    "FormatError",
    "GcReport",
    "Info",
    "LimitError",
    "MismatchError",
    "NotFoundError",
    "ReadOnlyError",
    "Reader",
    "Stats",
    "Store",
    "StoredFile",
    "TensorSpec",
    "TransferReport",
    "UnsupportedValueError",
    "Writer",
    "__version__",
    "register",
]

# Each is imported on first use, so a program pays only for the parts that it needs.
_HOMES = {
    "ENGINE": "_engine",
    "AsyncReader": "_values.reader",
    "AsyncStore": "async_store",
    "AsyncStoredFile": "_values.files",
    "AsyncWriter": "_values.writer",
    "BackgroundSave": "_values.background",
    "CheckReport": "_repository.reports.check",
    "Damage": "_repository.reports.check",
    "Diff": "_values.comparing",
    "GcReport": "_repository.gc.collector",
    "Info": "_values.info",
    "Reader": "_values.reader",
    "Stats": "_repository.reports.stats",
    "Store": "store",
    "StoredFile": "_values.files",
    "TensorSpec": "_format.dtypes",
    "TransferReport": "_repository.transfer.options",
    "Writer": "_values.writer",
    "register": "_values.registry",
}

if not _typing.TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
