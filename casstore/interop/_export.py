"""Writes a stored value as a safetensors or `.npz` file."""

import os
from pathlib import Path

from casstore._engine.info import logical_bytes
from casstore._engine.loading import rereading
from casstore._engine.requests import path_of
from casstore._engine.selecting import node_at
from casstore._engine.store import Store
from casstore._format.manifest import Manifest
from casstore._format.names import check_name
from casstore._format.tree import Key
from casstore._runtime import task
from casstore._storage.output import replacing
from casstore.errors import FormatError
from casstore.interop import _numpy_files, _safetensors
from casstore.interop._entries import Entries, require_blocking

_WRITERS = {".safetensors": _safetensors.write, ".npz": _numpy_files.write_npz}


def export_file(store: Store, name: str, path: str | os.PathLike[str], *, key: Key = ()) -> None:
    """Write a value, or its part at `key`, as the `.safetensors` or `.npz` file `path`.

    The file appears whole and checked, or not at all. Nested keys are joined with dots.
    """
    require_blocking(store)
    if (write := _WRITERS.get(Path(path).suffix.lower())) is None:
        raise FormatError(f"cannot export to {path}: its name must end in .safetensors or .npz")
    parts = store._parts

    def attempt(seen: list[Manifest]) -> None:
        manifest, inline = parts.manifests.whole(check_name(name), verify=parts.verify)
        seen.append(manifest)
        root = node_at(name, manifest.value, path_of(key))
        entries = Entries(parts.chunks, manifest, inline, root)
        task.begin("exporting", logical_bytes(root))
        with replacing(Path(path)) as file:
            write(file, entries)

    rereading(parts, attempt)
