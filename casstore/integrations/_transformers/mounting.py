"""Shows a stored folder to transformers as a temporary one, whose tensors stay in the store."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from transformers.modeling_utils import str_to_torch_dtype

from casstore import Store
from casstore._core import Branch, Node, Repository, Request, Tensor, load_tree, show
from casstore.errors import UnsupportedValueError
from casstore.integrations._classes import load_with_classes
from casstore.integrations._transformers.capturing import FORMAT, HEADER
from casstore.integrations._transformers.diversion import PLACEHOLDER, SAFE_OPEN, TORCH_LOAD

# A hub's folder often has the model in several of these. They are read only if torch asks.
_WEIGHTS = {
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
_CODES = {str(dtype).removeprefix("torch."): code for code, dtype in str_to_torch_dtype.items()}


class Mount:
    """One version of a stored folder. Making it writes the small files into `folder`."""

    def __init__(self, store: Store, name: str, folder: Path) -> None:
        self.folder = folder
        self._snapshot = Repository.of(store).snapshot(name)
        self._safetensors: dict[Path, Branch] = {}
        self._values: dict[Path, Node] = {}
        self._unread: dict[Path, Tensor] = {}
        self._add(self._snapshot.node(), ())

    @contextmanager
    def active(self) -> Iterator[None]:
        with (
            TORCH_LOAD.below(self.folder, self._torch_load),
            SAFE_OPEN.below(self.folder, self._safe_open),
        ):
            yield

    def _add(self, folder: Node, above: tuple[Any, ...]) -> None:
        if not (isinstance(folder, Branch) and folder.is_mapping):
            raise self._no_folder(above)
        self.folder.joinpath(*above).mkdir(parents=True)
        for key, node in folder.children.items():
            if type(key) is str and key.endswith((HEADER, FORMAT)):
                continue
            if type(key) is not str or key in ("", ".", "..") or "/" in key or "\0" in key:
                raise self._no_folder((*above, key))
            path = self.folder.joinpath(*above, key)
            if key + FORMAT in folder.children:
                self._values[path] = node
            elif key + HEADER in folder.children and isinstance(node, Branch):
                self._safetensors[path] = node
            elif not _is_bytes(node):
                self._add(node, (*above, key))
            elif _is_large(node) and path.suffix in _WEIGHTS:
                self._unread[path] = node  # type: ignore[assignment]
            else:
                path.write_bytes(self.load(node))
            if not path.exists():
                path.write_bytes(PLACEHOLDER + ascii(self._snapshot.name).encode())

    def _no_folder(self, path: tuple[Any, ...]) -> UnsupportedValueError:
        return UnsupportedValueError(
            f"{self._snapshot.name!r} is neither a Trainer's checkpoint nor what import_folder "
            f"saves: {show(path)} is no file or folder"
        )

    def load(self, node: Node, **options: Any) -> Any:
        return load_tree(self._snapshot, node, Request(**options))

    def _torch_load(
        self, original: Any, path: Path, map_location: Any = None, *more: Any, **options: Any
    ) -> Any:
        if path in self._values:
            # Mapped on its way to a GPU, so that the ranks of a host do not each hold a copy.
            moves = _is_accelerator(map_location)
            value = load_with_classes(self._snapshot, self._values[path], Request(mmap=moves))
            if not moves:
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


def _is_accelerator(place: Any) -> bool:
    return isinstance(place, str | torch.device) and torch.device(place).type != "cpu"


class _OpenFile:
    """What `safetensors.safe_open` gives. Each tensor is read when it is asked for."""

    def __init__(self, mount: Mount, tensors: Branch, device: Any) -> None:
        self._mount, self._tensors, self._device = mount, tensors, device

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def keys(self) -> list[str]:
        return sorted(map(str, self._tensors.children))

    offset_keys = keys

    def get_tensors(self) -> dict[str, torch.Tensor]:
        tensors = self._mount.load(self._tensors, framework="torch")
        return {key: tensor.to(self._device) for key, tensor in tensors.items()}

    def get_tensor(self, key: str) -> torch.Tensor:
        return self.get_slice(key)[...]

    def get_slice(self, key: str) -> "_Slice":
        return _Slice(self._mount, self._tensors.children[key], self._device)


class _Slice:
    def __init__(self, mount: Mount, tensor: Any, device: Any) -> None:
        self._mount, self._tensor, self._device = mount, tensor, device

    def get_shape(self) -> list[int]:
        return list(self._tensor.spec.shape)

    def get_dtype(self) -> str:
        return _CODES[self._tensor.spec.dtype]

    def __getitem__(self, index: Any) -> torch.Tensor:
        slices = None if index is ... else {(): index}
        tensor: torch.Tensor = self._mount.load(self._tensor, framework="torch", slices=slices)
        return tensor.to(self._device)
