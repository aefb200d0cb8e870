"""Presents a stored folder to transformers as a temporary folder, without writing its tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, cast

import torch
from transformers.modeling_utils import str_to_torch_dtype

from casstore import Store
from casstore._core import Branch, Node, Repository, Request, Tensor, format_path, load_tree
from casstore.errors import UnsupportedValueError
from casstore.integrations._classes import load_with_classes
from casstore.integrations._transformers.intercepting import PLACEHOLDER, SAFE_OPEN, TORCH_LOAD
from casstore.integrations._transformers.saving import FORMAT, HEADER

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
_SAFETENSORS_DTYPES = {
    str(dtype).removeprefix("torch."): code for code, dtype in str_to_torch_dtype.items()
}


class VirtualFolder:
    """One version of a stored folder.

    The constructor writes the small files to `path`, and a placeholder for each other file. While
    `active()`, `torch.load` and safetensors read those other files from the store.
    """

    def __init__(self, store: Store, name: str, path: Path) -> None:
        self.path = path
        self._snapshot = Repository.of(store).snapshot(name)
        self._safetensors: dict[Path, Branch] = {}
        self._values: dict[Path, Node] = {}
        self._unread: dict[Path, Node] = {}
        self._add(self._snapshot.node(), ())

    @contextmanager
    def active(self) -> Iterator[None]:
        with (
            TORCH_LOAD.within(self.path, self._torch_load),
            SAFE_OPEN.within(self.path, self._safe_open),
        ):
            yield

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
                self._safetensors[path] = node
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

    def load(self, node: Node, **options: Any) -> Any:
        return load_tree(self._snapshot, node, Request(**options))

    def _torch_load(
        self, original: Any, path: Path, map_location: Any = None, *more: Any, **options: Any
    ) -> Any:
        if path in self._values:
            # Map tensors that go to a GPU, so that the ranks on a host do not each hold a copy.
            to_accelerator = _is_accelerator(map_location)
            request = Request(mmap=to_accelerator)
            value = load_with_classes(self._snapshot, self._values[path], request)
            if not to_accelerator:
                return value
            from accelerate.utils import send_to_device

            return send_to_device(value, map_location)
        if (node := self._unread.pop(path, None)) is not None:
            path.write_bytes(self.load(node))
        return original(path, map_location, *more, **options)

    def _safe_open(
        self, original: Any, path: Path, framework: str, device: Any = "cpu", **options: Any
    ) -> Any:
        if path not in self._safetensors:
            return original(path, framework, device, **options)
        return _OpenFile(self, self._safetensors[path], device)


def _is_bytes(node: Node) -> bool:
    return isinstance(node, bytes) or (isinstance(node, Tensor) and not node.is_array)


def _is_large(node: Node) -> bool:
    return isinstance(node, Tensor) and node.spec.nbytes > _LARGE_BYTES


def _is_accelerator(device: Any) -> bool:
    return isinstance(device, str | torch.device) and torch.device(device).type != "cpu"


class _OpenFile:
    """A replacement for the result of `safetensors.safe_open`, which reads tensors on demand."""

    def __init__(self, folder: VirtualFolder, tensors: Branch, device: Any) -> None:
        self._folder, self._tensors, self._device = folder, tensors, device

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def keys(self) -> list[str]:
        return sorted(map(str, self._tensors.children))

    offset_keys = keys

    def get_tensors(self) -> dict[str, torch.Tensor]:
        tensors = self._folder.load(self._tensors, framework="torch")
        return {key: tensor.to(self._device) for key, tensor in tensors.items()}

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
        return _SAFETENSORS_DTYPES[self._tensor.spec.dtype]

    def __getitem__(self, index: Any) -> torch.Tensor:
        slices = None if index is ... else {(): index}
        tensor: torch.Tensor = self._folder.load(self._tensor, framework="torch", slices=slices)
        return tensor.to(self._device)
