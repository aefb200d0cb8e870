"""The errors of datasets, and a check for their integer arguments."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from casstore._core import ReplacedError
from casstore.errors import CasStoreError, MismatchError


class DatasetError(CasStoreError, RuntimeError):
    """A dataset's writer failed, the dataset was replaced, a wait timed out, or a spec differs."""


class SpecError(DatasetError, MismatchError):
    pass


class WaitTimeoutError(DatasetError, TimeoutError):
    pass


@contextmanager
def reporting_replacement() -> Iterator[None]:
    """Turn the core's `ReplacedError` into a `DatasetError`."""
    try:
        yield
    except ReplacedError as error:
        raise DatasetError(f"{error}: open it again") from None


def whole_number(name: str, value: Any, *, least: int = 0, below: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if value < least or (below is not None and value >= below):
        bounds = f"at least {least}" if below is None else f"from {least} to {below - 1}"
        raise ValueError(f"{name} must be {bounds}, not {value}")
    return operator.index(value)
