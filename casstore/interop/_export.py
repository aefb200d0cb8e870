"""Writes a stored value as a safetensors or `.npz` file."""

import os
from pathlib import Path

from casstore import Store
from casstore._core import (
    Repository,
    Snapshot,
    begin_stage,
    check_name,
    replacing,
    showing_progress,
    tensors_in,
)
from casstore.errors import FormatError
from casstore.interop import _numpy_files, _safetensors
from casstore.interop._shared import FlatValue, require_blocking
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

    The file appears whole and checked, or not at all. Nested keys are joined with dots.
    """
    require_blocking(store)
    if (write := _WRITERS.get(Path(path).suffix.lower())) is None:
        raise FormatError(
            f"cannot export to {path}: its name must end in .safetensors or .npz. "
            "For a folder, use export_folder, or the command's --folder"
        )

    def export(snapshot: Snapshot) -> None:
        value = FlatValue(snapshot, root := snapshot.node(key))
        begin_stage("exporting", sum(tensor.spec.nbytes for _, tensor in tensors_in(root)))
        with replacing(Path(path)) as file:
            write(file, value)

    with showing_progress(progress):
        Repository.of(store).read(check_name(name), export)
