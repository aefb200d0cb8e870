"""Moves values between a store and other formats' files."""

from casstore.interop._export import export_file
from casstore.interop._import import import_file

__all__ = ["export_file", "import_file"]
