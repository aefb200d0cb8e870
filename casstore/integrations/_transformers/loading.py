"""Presents a stored folder to a library as a temporary folder, without writing its tensors."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, cast

import safetensors.torch
import torch

from casstore import Store
from casstore._core import (
    Branch,
    Node,
    Repository,
    Request,
    Tensor,
    format_path,
    load_tree,
)
from casstore.errors import ConflictError, NotFoundError, UnsupportedValueError
from casstore.integrations._classes import load_with_classes
from casstore.integrations._rebinding import Proxy, Rebinding
from casstore.integrations._transformers.saving import FORMAT, HEADER, PLACEHOLDER
from casstore.interop._folders import file_writer

# A model from the hub often comes in several formats. These files are read only by `torch.load`.
_WEIGHT_SUFFIXES = {
    ".bin",
    ".ckpt",
    ".gguf",
    ".h5",
    ".msgpack",
    ".onnx",
    ".onnx_data",
    ".ot",
    ".pt",
    ".pth",
    ".tflite",
}
_LARGE_BYTES = 1 << 20
_READERS = {  # the functions between the libraries' methods and their reads of a file
    "_get_dtype",
    "_load_state_dict_into_meta_model",
    "load",
    "load_accelerator_state",
    "load_custom_state",
    "load_model",
    "load_shard_file",
    "load_shard_files_with_threadpool",
    "load_sharded_checkpoint",
    "load_state_dict",
}


class VirtualFolder:
    """One version of a stored folder.

    The constructor writes the small files to `path`, and a placeholder for each other file. The
    functions that `reading` copies read those from the store. Other code needs `write_files`.
    """

    def __init__(self, store: Store, name: str, path: Path) -> None:
        self.path, self._store = path, store
        self._snapshot = Repository.of(store).snapshot(name)
        self._safetensors: dict[Path, tuple[Branch, Node]] = {}
        self._values: dict[Path, Node] = {}
        self._unread: dict[Path, Node] = {}
        self._add(self._snapshot.node(), ())

    def write_files(self, is_wanted: Callable[[str], object] = bool) -> None:
        """Replace placeholders with real files. `is_wanted` receives each one's relative path."""
        for path in [*self._safetensors, *self._values, *self._unread]:
            if is_wanted(str(path.relative_to(self.path))):
                self._write_file(path)

    def _write_file(self, path: Path) -> None:
        if path in self._safetensors:
            del self._safetensors[path]
            write = file_writer(self._snapshot, path.relative_to(self.path).parts)
            assert write is not None
            with self._reporting_deletion(), path.open("wb") as file:
                write(file)
        elif path in self._values:
            torch.save(self._load_value(self._values.pop(path), mmap=True), path)
        elif path in self._unread:
            path.write_bytes(self.load(self._unread.pop(path)))

    def _add(self, folder: Node, parents: tuple[Any, ...]) -> None:
        if not (isinstance(folder, Branch) and folder.is_mapping):
            raise self._not_a_folder_error(parents)
        self.path.joinpath(*parents).mkdir(parents=True)
        for key, node in folder.children.items():
            if type(key) is str and key.endswith((HEADER, FORMAT)):
                continue
            if type(key) is not str or key in ("", ".", "..") or "/" in key or "\0" in key:
                raise self._not_a_folder_error((*parents, key))
            path = self.path.joinpath(*parents, key)
            if key + FORMAT in folder.children:
                self._values[path] = node
            elif key + HEADER in folder.children and isinstance(node, Branch):
                self._safetensors[path] = node, folder.children[key + HEADER]
            elif not _is_bytes(node):
                self._add(node, (*parents, key))
            elif _is_large(node) and path.suffix in _WEIGHT_SUFFIXES:
                self._unread[path] = node
            else:
                path.write_bytes(self.load(node))
            if not path.exists():
                path.write_bytes(PLACEHOLDER + ascii(self._snapshot.name).encode())

    def _not_a_folder_error(self, path: tuple[Any, ...]) -> UnsupportedValueError:
        return UnsupportedValueError(
            f"{self._snapshot.name!r} is neither a Trainer's checkpoint nor an imported folder: "
            f"{format_path(path)} is not a file or a folder"
        )

    @contextmanager
    def _reporting_deletion(self) -> Iterator[None]:
        try:
            yield
        except ConflictError:
            if self._store.exists(name := self._snapshot.name):
                raise
            raise NotFoundError(f"{name!r} was deleted while it was being read") from None

    def load(self, node: Node, **options: Any) -> Any:
        with self._reporting_deletion():
            return load_tree(self._snapshot, node, Request(**options))

    def _load_value(self, node: Node, *, mmap: bool) -> Any:
        with self._reporting_deletion():
            return load_with_classes(self._snapshot, node, Request(mmap=mmap))

    def torch_load(self, path: Path, map_location: Any = None, **options: Any) -> Any:
        if path not in self._values:
            self._write_file(path)
            return torch.load(path, map_location, **options)
        # Map tensors that go to a GPU, so that the ranks on a host do not each hold a copy.
        to_accelerator = _is_accelerator(map_location)
        value = self._load_value(self._values[path], mmap=to_accelerator)
        if not to_accelerator:
            return value
        from accelerate.utils import send_to_device

        return send_to_device(value, map_location)

    def safe_open(self, path: Path, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if path not in self._safetensors:
            return safetensors.safe_open(path, framework, device, **options)
        return _OpenFile(self, *self._safetensors[path], device)

    def load_file(self, path: Path, device: Any = "cpu", **options: Any) -> Any:
        if path not in self._safetensors:
            return safetensors.torch.load_file(path, device, **options)
        tensors = self.load(self._safetensors[path][0], framework="torch")
        return {key: tensor.to(device) for key, tensor in tensors.items()}


@contextmanager
def temporary_folder(store: Store, name: str) -> Iterator[VirtualFolder]:
    with TemporaryDirectory(prefix="casstore-") as root:
        step = name.rpartition("/")[2]  # some subclasses of Trainer take it from the folder's name
        yield VirtualFolder(store, name, Path(root, f"checkpoint-{step if step.isdigit() else ''}"))


def reading(folders: list[VirtualFolder], **more: Any) -> Rebinding:
    """Return the rebinding that reads these folders' placeholders from the store."""

    def read(method: Any, original: Any, target: Any, /, *arguments: Any, **options: Any) -> Any:
        path = Path(os.path.abspath(target))
        for folder in folders:
            if path.is_relative_to(folder.path):
                return method(folder, path, *arguments, **options)
        return original(target, *arguments, **options)

    load_file = partial(read, VirtualFolder.load_file, safetensors.torch.load_file)
    names = {
        "torch": Proxy(torch, load=partial(read, VirtualFolder.torch_load, torch.load)),
        "safetensors": Proxy(safetensors, torch=Proxy(safetensors.torch, load_file=load_file)),
        "safe_open": partial(read, VirtualFolder.safe_open, safetensors.safe_open),
        "load_file": load_file,
        "safe_load_file": load_file,
    }
    return Rebinding(names | more, _READERS)


def _is_bytes(node: Node) -> bool:
    return isinstance(node, bytes) or (isinstance(node, Tensor) and not node.is_array)


def _is_large(node: Node) -> bool:
    return isinstance(node, Tensor) and node.spec.nbytes > _LARGE_BYTES


def _is_accelerator(device: Any) -> bool:
    return isinstance(device, str | torch.device) and torch.device(device).type != "cpu"


class _OpenFile:
    """A replacement for the result of `safetensors.safe_open`, which reads tensors on demand."""

    def __init__(self, folder: VirtualFolder, tensors: Branch, header: Node, device: Any) -> None:
        self._folder, self._tensors, self._header, self._device = folder, tensors, header, device

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def keys(self) -> list[str]:
        return sorted(map(str, self._tensors.children))

    offset_keys = keys

    def metadata(self) -> Any:
        header = self._folder.load(self._header)
        if isinstance(header, bytes):  # an imported file's own header, after its length
            return json.loads(header[8:]).get("__metadata__")
        return header or None

    def get_tensor(self, key: str) -> torch.Tensor:
        return self.get_slice(key)[...]

    def get_slice(self, key: str) -> "_Slice":
        return _Slice(self._folder, cast(Tensor, self._tensors.children[key]), self._device)


class _Slice:
    def __init__(self, folder: VirtualFolder, tensor: Tensor, device: Any) -> None:
        self._folder, self._tensor, self._device = folder, tensor, device

    def get_shape(self) -> list[int]:
        return list(self._tensor.spec.shape)

    def get_dtype(self) -> str:
        from transformers.modeling_utils import str_to_torch_dtype

        codes = {str(dtype): code for code, dtype in str_to_torch_dtype.items()}
        return codes[f"torch.{self._tensor.spec.dtype}"]

    def __getitem__(self, index: Any) -> torch.Tensor:
        slices = None if index is ... else {(): index}
        tensor: torch.Tensor = self._folder.load(self._tensor, framework="torch", slices=slices)
        return tensor.to(self._device)
