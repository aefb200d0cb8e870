"""Helpers that several commands share: opening a store, and summarizing a value."""

from argparse import Namespace
from typing import Any

from casstore import Info, Store
from casstore.cli._output import counted


def open_existing(options: Namespace, *, writable: bool = False) -> Store:
    """Open a store without creating it, so that a mistyped path raises an error."""
    store = Store(options.store, read_only=True)
    return Store(options.store) if writable else store


def summary(info: Info) -> dict[str, Any]:
    fields = ("name", "version", "nbytes", "saved_at", "is_dataset")
    return {field: getattr(info, field) for field in fields}


def local_time(info: Info) -> str:
    return f"{info.saved_at.astimezone():%Y-%m-%d %H:%M:%S}"


def describe_contents(info: Info) -> str:
    if not info.is_dataset:
        return counted(len(info.tensors), "tensor")
    elements = counted(info.meta["elements"], "element")
    if "error" in info.meta:
        return f"{elements}, writer failed"
    return elements if info.meta["complete"] else f"{elements} so far"
