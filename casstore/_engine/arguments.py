"""The checks on arguments that both faces of the store make, on their caller's thread."""

from collections.abc import Iterable
from typing import Any

from casstore._engine.flatten import Flattened, flatten
from casstore._engine.requests import check_version_argument
from casstore._engine.saving import Condition
from casstore._format.names import check_name


def batch_of(items: Iterable[Any]) -> list[Any]:
    if isinstance(items, str | bytes | bytearray):
        raise TypeError(f"expected a list of items, not one {type(items).__name__}")
    return list(items)


def make_condition(overwrite: bool, if_version: str | None) -> Condition:
    if not overwrite and if_version is not None:
        raise ValueError("overwrite=False and if_version= cannot both hold")
    return Condition(overwrite, check_version_argument(if_version))


def prepare_save(
    name: str, value: Any, meta: Any, overwrite: bool, if_version: str | None
) -> tuple[str, Flattened, Condition]:
    return check_name(name), flatten(value, meta), make_condition(overwrite, if_version)
