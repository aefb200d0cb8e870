"""Captures the files that transformers writes as one value, without writing tensors to disk."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainingArguments

from casstore.integrations._transformers.intercepting import PLACEHOLDER, SAVE_FILE, TORCH_SAVE

HEADER, FORMAT = "/header", "/format"
"""Suffixes of the extra keys that describe a file. `export_folder` reads them."""


class FolderCapture:
    """Captures what is saved inside a folder. Tensors are copied only if `copies` is set."""

    def __init__(self, folder: Path, *, copies: bool) -> None:
        self._folder = folder
        self._copies = copies
        # Keyed by the placeholder's text, so that its file may be renamed or removed afterwards.
        self._kept: dict[bytes, dict[str, Any]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        with (
            TORCH_SAVE.within(self._folder, self._torch_save),
            SAVE_FILE.within(self._folder, self._save_file),
        ):
            yield

    def _torch_save(self, _: Any, path: Path, /, obj: Any, *__: Any, **___: Any) -> None:
        if isinstance(obj, TrainingArguments):
            settings = obj.to_dict()  # type: ignore[no-untyped-call]
            path.with_suffix(".json").write_text(json.dumps(settings, indent=2, default=str))
        else:
            self._keep(path, {"": obj, FORMAT: "torch"})

    def _save_file(self, _: Any, path: Path, /, tensors: Any, metadata: Any = None) -> None:
        plain = {key: tensor.detach() for key, tensor in tensors.items()}
        self._keep(path, {"": plain, HEADER: dict(metadata or {})})

    def _keep(self, path: Path, entries: dict[str, Any]) -> None:
        text = b"%b%d\n" % (PLACEHOLDER, len(self._kept))
        path.write_bytes(text)
        self._kept[text] = _copy_to_host(entries) if self._copies else entries

    def value(self) -> dict[str, Any]:
        return self._read(self._folder) if self._folder.is_dir() else {}

    def _read(self, folder: Path) -> dict[str, Any]:
        value: dict[str, Any] = {}
        for path in sorted(folder.iterdir()):
            if path.is_dir():
                value[path.name] = self._read(path)
            else:
                content = path.read_bytes()
                entries = self._kept.get(content, {"": content})
                value |= {path.name + suffix: entry for suffix, entry in entries.items()}
        return value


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
