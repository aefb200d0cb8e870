"""casstore keeps tensors and blobs by their BLAKE3 hash, and reads them back checked."""

from casstore._engine.async_store import AsyncStore
from casstore._engine.background import BackgroundSave
from casstore._engine.checking import CheckReport, Damage
from casstore._engine.collection import GcReport
from casstore._engine.info import Info
from casstore._engine.stats import Stats
from casstore._engine.store import Store
from casstore._engine.transfer.run import TransferReport
from casstore._format.dtypes import TensorSpec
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
