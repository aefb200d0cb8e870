"""Writes a stored value as a safetensors or `.npz` file."""

import os
from pathlib import Path

from casstore import Store
from casstore._core import Node, Snapshot, replacing
from casstore.errors import FormatError
from casstore.interop import _numpy_files, _safetensors
from casstore.interop._shared import FlatValue, export, require_sync_store
from casstore.interop._step_names import resolve_name
from casstore.store import Key, Progress

_WRITERS = {".safetensors": _safetensors.write, ".npz": _numpy_files.write_npz}


def export_file(
    store: Store,
    name: str,
    path: str | os.PathLike[str],
    *,
    key: Key = (),
    progress: Progress = False,
) -> None:
    """Write a value, or its part at `key`, as the `.safetensors` or `.npz` file `path`.

    The data is verified, and the file is replaced atomically. Nested keys are joined with dots.
    """
    require_sync_store(store)
    if (write := _WRITERS.get(Path(path).suffix.lower())) is None:
        raise FormatError(
            f"cannot export to {path}: its name must end in .safetensors or .npz. For a model's "
            "folder, use export_model, or the command's --model. For an imported folder, use "
            "export_folder, or --folder"
        )

    def write_file(snapshot: Snapshot, root: Node) -> None:
        value = FlatValue(snapshot, root)
        with replacing(Path(path)) as file:
            write(file, value)

    export(store, resolve_name(store, name), key, progress, write_file)
