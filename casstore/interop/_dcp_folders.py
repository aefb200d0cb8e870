"""Reads a `torch.distributed.checkpoint` folder as a state dict, joining each tensor's shards."""

import io
import math
import pickle
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import zstandard

from casstore import TensorSpec
from casstore._core import ITEM_BYTES, check_spec
from casstore.errors import FormatError, LimitError, UnsupportedValueError
from casstore.interop import _torch_files, _zips
from casstore.interop._shared import Imported
from casstore.interop._streams import DeferredSource
from casstore.interop._weights import resolve_member

_PICKLE_BYTES = 4096  # enough for all the class and function names in one tensor's pickle
_MAX_INDEX = 1 << 20
_COPY_DTYPE_BY_SIZE = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


class _Placeholder:
    """Replaces each class that the metadata pickle names. It records its data and runs no code."""

    label = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle._Unpickler):  # the C version allocates any size that a bad file claims
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        return type("Placeholder", (_Placeholder,), {"label": f"{module}.{name}"})


class _ByteRange(NamedTuple):
    """The byte range of one item or shard. The range holds a complete `torch.save` file."""

    path: Path
    start: int
    size: int
    transforms: tuple[str, ...]

    def read(self, limit: int | None = None) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            data = file.read(self.size if self.transforms else min(self.size, limit or self.size))
        if not self.transforms:
            return data
        try:
            return zstandard.ZstdDecompressor().stream_reader(data).read(limit or -1)
        except zstandard.ZstdError as error:
            raise FormatError(f"{self.path} is damaged: {error}") from None

    def load(self, key: str) -> Any:
        data, label = self.read(), f"{key!r} in {self.path}"
        if data.startswith(_zips.MAGIC):
            _zips.check_crcs(io.BytesIO(data), label)
        return _torch_files.load(io.BytesIO(data), self.path, label)


class _Shard(NamedTuple):
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    byte_range: _ByteRange


_Item = _ByteRange | tuple[TensorSpec, list[_Shard]]


def read(path: Path) -> Imported:
    """Read a checkpoint, given the path of its `.metadata` file."""
    _torch_files.import_torch(path)
    try:
        metadata = _Unpickler(io.BytesIO(path.read_bytes())).load().state
        items, ranges = _parse(path, metadata)
    except (FormatError, LimitError, OSError):
        raise
    except Exception as error:  # a damaged pickle can cause any exception
        raise FormatError(
            f"{path} is damaged, or is not the metadata of a distributed checkpoint: {error!r}"
        ) from None
    flat = {
        key: item.load(key) if isinstance(item, _ByteRange) else _tensor(path, key, *item)
        for key, item in items.items()
    }
    used = [path, *(byte_range.path for byte_range in ranges)]
    return Imported(_unflatten(flat, metadata.get("planner_data")), None, used)


def _shape(size: Any) -> tuple[int, ...]:
    shape = tuple(size.arguments[0] if isinstance(size, _Placeholder) else size)
    if not all(type(dim) is int and dim >= 0 for dim in shape):
        raise ValueError("a shape is not a list of sizes")
    check_spec(TensorSpec("uint8", shape))
    return shape


def _parse(path: Path, metadata: Any) -> tuple[dict[str, _Item], list[_ByteRange]]:
    """Return the checkpoint's items by key, and every byte range that the metadata lists."""
    ranges = {}
    for index, info in metadata["storage_data"].items():
        file = resolve_member(path, info.state["relative_path"], "file")
        start, size = _shape([info.state["offset"], info.state["length"]])
        if start + size > file.stat().st_size:
            raise FormatError(f"{file} is truncated: it should have {start + size:,} bytes or more")
        transforms = tuple(info.state.get("transform_descriptors") or ())
        if transforms not in ((), ("stream.zstd/1",)):
            raise FormatError(f"{file} uses the unsupported stream transforms {transforms}")
        offset = index.state.get("offset")
        key = index.state["fqn"], None if offset is None else _shape(offset)
        ranges[key] = _ByteRange(file, start, size, transforms)
    items: dict[str, _Item] = {}
    for name, entry in metadata["state_dict_metadata"].items():
        if entry.label.endswith(".BytesStorageMetadata"):
            items[name] = ranges[name, None]
            continue
        properties = entry.state["properties"].state
        dtype = (properties["dtype"] if type(properties) is dict else properties[0]).label
        chunks = [chunk.state for chunk in entry.state["chunks"]]
        shapes = {_shape(chunk["offsets"]): _shape(chunk["sizes"]) for chunk in chunks}
        shards = [
            _Shard(offset, shape, ranges[name, offset])
            for offset, shape in shapes.items()
            if math.prod(shape)
        ]
        spec = TensorSpec(dtype.removeprefix("torch."), _shape(entry.state["size"]))
        items[name] = spec, shards
    return items, list(ranges.values())


def _tensor(path: Path, key: str, spec: TensorSpec, shards: list[_Shard]) -> Any:
    _check_coverage(path, key, spec, shards)
    # The pickle is at the start of the shard's archive, and shows whether the tensor is dense.
    start = shards[0].byte_range.read(_PICKLE_BYTES) if shards else b"_rebuild_tensor_v"
    is_dense = b"_rebuild_tensor_v" in start and b"_rebuild_from_type" not in start
    if is_dense and spec.dtype in ITEM_BYTES:
        check_spec(spec)
        return DeferredSource("torch", spec, path, partial(_join_shards, path, key, spec, shards))
    if len(shards) != 1:
        raise UnsupportedValueError(
            f"cannot join the shards of {key!r} in {path.parent}: they are not dense tensors"
        )
    return shards[0].byte_range.load(key)


def _check_coverage(path: Path, key: str, spec: TensorSpec, shards: list[_Shard]) -> None:
    """Raise unless the shards cover the tensor exactly, with no gap or overlap.

    Each box adds +1 or -1 at its corners, as in a difference array. The shards cover the tensor
    exactly if their counts cancel the counts of the whole tensor's box.
    """
    corners = Counter[tuple[int, ...]]()
    boxes = [(1, shard.offset, shard.shape) for shard in shards]
    for sign, offset, shape in [(-1, (0,) * len(spec.shape), spec.shape), *boxes]:
        if len(offset) != len(spec.shape) or len(shape) != len(spec.shape):
            raise FormatError(f"in {path}, a shard of {key!r} does not have the rank of {spec}")
        counts: dict[tuple[int, ...], int] = {(): sign}
        for start, size, dim in zip(offset, shape, spec.shape, strict=True):
            ends = [(start, 1)] if start + size == dim else [(start, 1), (start + size, -1)]
            counts = {
                (*corner, end): n * step for corner, n in counts.items() for end, step in ends
            }
        corners.update(counts)
    if math.prod(spec.shape) and any(corners.values()):
        raise FormatError(f"in {path}, the shards of {key!r} do not make up a {spec}")


def _join_shards(path: Path, key: str, spec: TensorSpec, shards: list[_Shard]) -> Any:
    torch = _torch_files.import_torch(path)
    dtype = getattr(torch, spec.dtype)
    copy_dtype = getattr(torch, _COPY_DTYPE_BY_SIZE[ITEM_BYTES[spec.dtype]])
    whole = torch.empty(spec.shape, dtype=copy_dtype, device="cpu") if len(shards) != 1 else None
    for offset, shape, byte_range in shards:
        part = byte_range.load(key)
        is_dense = type(part) in (torch.Tensor, torch.nn.Parameter) and part.layout == torch.strided
        if not is_dense or (part.dtype, part.shape) != (dtype, shape):
            raise FormatError(f"{key!r} in {byte_range.path} is not what {path} describes")
        if whole is None:
            return part.detach()
        box = tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))
        whole[box] = part.detach().resolve_conj().resolve_neg().view(copy_dtype)
    assert whole is not None
    return whole.view(dtype)


def _unflatten(flat: dict[str, Any], paths: Any) -> dict[str, Any]:
    """Restore the state dict's nesting if the planner recorded it. Otherwise return `flat`."""
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

    def is_path(key: str, path: Any) -> bool:
        if type(path) is not tuple or ".".join(map(str, path)) != key or type(path[0]) is not str:
            return False
        return all(type(step) is str or step in range(_MAX_INDEX) for step in path)

    is_recorded = type(paths) is dict and all(is_path(key, paths.get(key)) for key in flat)
    return unflatten_state_dict(flat, paths) if is_recorded else flat
