"""Captures the files that a library writes as one value, without writing tensors to disk.

The saving code of transformers differs by model, adapter and subclass. It therefore runs unchanged
on a temporary folder. The copies of its functions that `FolderCapture.rebinding` makes write a
placeholder in place of each tensor file. Any other code writes real files, which are read back.
"""

import copy
import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from casstore.integrations._rebinding import Proxy, Rebinding

HEADER, FORMAT = "/header", "/format"
"""Suffixes of the extra keys that describe a file. `export_folder` reads them."""
PLACEHOLDER = b"casstore has this file's content, and this is a placeholder: "


def safetensors_file(tensors: Any, metadata: Any) -> dict[str, Any]:
    """Return the entries that stand for a safetensors file, by the suffixes of their keys."""
    return {"": tensors, HEADER: dict(metadata or {})}


def torch_file(value: Any) -> dict[str, Any]:
    return {"": value, FORMAT: "torch"}


def named(name: str, entries: dict[str, Any]) -> dict[str, Any]:
    return {name + suffix: entry for suffix, entry in entries.items()}


class FolderCapture:
    """Captures what is saved inside a folder. Tensors are copied only if `copies` is set."""

    def __init__(self, folder: Path, *, copies: bool) -> None:
        self._folder = folder
        self._copies = copies
        # Keyed by the placeholder's text, so that its file may be renamed or removed afterwards.
        self._kept: dict[bytes, dict[str, Any]] = {}

    def rebinding(self) -> Rebinding:
        names = {
            "torch": Proxy(torch, save=self._torch_save),
            "safetensors": Proxy(
                safetensors, torch=Proxy(safetensors.torch, save_file=self._save_file)
            ),
            "safe_save_file": self._save_file,
            # The caller adds sharded state to the value.
            "save_fsdp_model": lambda *_, **__: None,
            "save_fsdp_optimizer": lambda *_, **__: None,
        }
        return Rebinding(names, through={"save_accelerator_state", "save_custom_state", "save"})

    def _torch_save(self, obj: Any, f: Any, *more: Any, **options: Any) -> None:
        is_settings = Path(f).name == "training_args.bin"  # the caller replaces it with JSON
        if not self._keep(f, torch_file(None if is_settings else obj)):
            torch.save(obj, f, *more, **options)

    def _save_file(self, tensors: Any, filename: Any, metadata: Any = None) -> None:
        plain = {key: tensor.detach() for key, tensor in tensors.items()}
        if not self._keep(filename, safetensors_file(plain, metadata)):
            safetensors.torch.save_file(tensors, filename, metadata)

    def _keep(self, target: Any, entries: dict[str, Any]) -> bool:
        """Keep a file's content and write its placeholder, if the file is inside the folder."""
        path = Path(os.path.abspath(target))
        if not path.is_relative_to(self._folder):
            return False
        path.write_bytes(text := b"%b%d\n" % (PLACEHOLDER, len(self._kept)))
        self._kept[text] = _copy_to_host(entries) if self._copies else entries
        return True

    def value(self) -> dict[str, Any]:
        return self._read(self._folder) if self._folder.is_dir() else {}

    def _read(self, folder: Path) -> dict[str, Any]:
        value: dict[str, Any] = {}
        for path in sorted(folder.iterdir()):
            if path.is_dir():
                value[path.name] = self._read(path)
            elif (entries := _read_tensor_file(path)) is not None:
                value |= named(path.name, entries)
            else:
                content = path.read_bytes()
                value |= named(path.name, self._kept.get(content, {"": content}))
        return value


def _read_tensor_file(path: Path) -> dict[str, Any] | None:
    """Map a real file's tensors, so that they are deduplicated and can be read one at a time."""
    if path.suffix == ".safetensors":
        with suppress(safetensors.SafetensorError), safetensors.safe_open(path, "pt") as file:
            keys = file.keys()
            return safetensors_file({key: file.get_tensor(key) for key in keys}, file.metadata())
    elif path.suffix in (".bin", ".pt", ".pth", ".pkl") and zipfile.is_zipfile(path):
        with suppress(pickle.UnpicklingError, RuntimeError):  # it holds more than plain data
            return torch_file(torch.load(path, "cpu", weights_only=True, mmap=True))
    return None


def _copy_to_host(value: Any) -> Any:
    """Return a deep copy with its tensors on the host, so that the copy uses no GPU memory."""
    tensors = {id(tensor): tensor.detach() for tensor in _tensors_in(value)}
    sizes = {key: tensor.nbytes for key, tensor in tensors.items() if _is_dense(tensor)}
    padded = [size + -size % 64 for size in sizes.values()]
    # Allocate one block with NumPy, which requests huge pages. Faults on small pages are slow.
    parts = torch.split(torch.from_numpy(np.empty(sum(padded), np.uint8)), padded) if sizes else ()
    copies = {key: tensors[key].to("cpu", copy=True) for key in tensors if key not in sizes}
    for (key, size), part in zip(sizes.items(), parts, strict=True):
        tensor = tensors[key]
        copies[key] = part[:size].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return copy.deepcopy(value, copies)


def _is_dense(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and not (tensor.is_quantized or tensor.is_nested)
    return is_plain and tensor.layout == torch.strided and tensor.numel() > 0


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def merge_folders(folder: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """Return the union of two captured folders. If both have a file, `folder` takes precedence."""
    result = other | folder
    for key in folder.keys() & other.keys():
        is_file = "/" in key or key + HEADER in result or key + FORMAT in result
        if not is_file and isinstance(folder[key], dict) and isinstance(other[key], dict):
            result[key] = merge_folders(folder[key], other[key])
    return result
