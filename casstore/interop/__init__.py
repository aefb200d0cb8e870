"""Imports and exports values as safetensors, NumPy, PyTorch and MLFS files, and as models."""

from casstore.interop import _folders, _import, _mlfs
from casstore.interop._export import export_file
from casstore.interop._folders import export_folder, import_folder
from casstore.interop._import import import_file
from casstore.interop._model_export import export_model, export_model_async

__all__ = [
    "export_file",
    "export_folder",
    "export_model",
    "export_model_async",
    "import_file",
    "import_folder",
]

# For the command line and the server.
_read_path, _read_folder, _MLFS_DTYPES = _import.read_path, _folders.read_folder, _mlfs.SHORT_DTYPES
