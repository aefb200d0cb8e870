"""Folders that `torch.distributed.checkpoint` wrote, as the state dict with its shards joined."""

import io
import math
import pickle
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import zstandard

from casstore import TensorSpec
from casstore._core import ITEM_BYTES, check_spec
from casstore.errors import FormatError, LimitError, UnsupportedValueError
from casstore.interop import _torch_files
from casstore.interop._shared import Imported
from casstore.interop._streams import DeferredSource
from casstore.interop._weights import member_of

_PICKLE_BYTES = 4096  # enough to hold all the names in that of one tensor
_MAX_INDEX = 1 << 20
_CARRIERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


class _Inert:
    """Stands in for whatever the metadata names. It only keeps what it is given."""

    label = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle._Unpickler):  # the one in C allocates whatever a damaged index asks for
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        return type("Inert", (_Inert,), {"label": f"{module}.{name}"})


class _Place(NamedTuple):
    """Where one item or shard lies: it is a whole file of `torch.save` within a larger one."""

    path: Path
    start: int
    size: int
    transforms: tuple[str, ...]

    def read(self, limit: int | None = None) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            data = file.read(self.size if self.transforms else min(self.size, limit or self.size))
        try:
            return (
                zstandard.ZstdDecompressor().stream_reader(data).read(limit or -1)
                if self.transforms
                else data
            )
        except zstandard.ZstdError as error:
            raise FormatError(f"{self.path} is damaged: {error}") from None

    def load(self, key: str) -> Any:
        return _torch_files.load(io.BytesIO(self.read()), self.path, f"{key!r} in {self.path}")


class _Shard(NamedTuple):
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    place: _Place


def read(path: Path) -> Imported:
    """Read a checkpoint, given its metadata's file."""
    _torch_files.import_torch(path)
    try:
        metadata = _Unpickler(io.BytesIO(path.read_bytes())).load().state
        items, places = _parse(path, metadata)
    except (FormatError, LimitError, OSError):
        raise
    except Exception as error:  # a pickle can make its reader trip over anything
        raise FormatError(
            f"{path} is damaged, or is not the metadata of a distributed checkpoint: {error!r}"
        ) from None
    flat = {
        key: item.load(key) if isinstance(item, _Place) else _tensor(path, key, *item)
        for key, item in items.items()
    }
    used = [path, *(place.path for place in places)]
    return Imported(_nested(flat, metadata.get("planner_data")), None, used)


def _shape(size: Any) -> tuple[int, ...]:
    shape = tuple(size.arguments[0] if isinstance(size, _Inert) else size)
    if not all(type(dim) is int and dim >= 0 for dim in shape):
        raise ValueError("a shape is not a list of sizes")
    check_spec(TensorSpec("uint8", shape))
    return shape


def _parse(path: Path, metadata: Any) -> tuple[dict[str, Any], list[_Place]]:
    """For each key, an item's place, or a tensor's spec and shards. And all the places."""
    places = {}
    for index, info in metadata["storage_data"].items():
        file = member_of(path, info.state["relative_path"], "file")
        start, size = _shape([info.state["offset"], info.state["length"]])
        if start + size > file.stat().st_size:
            raise FormatError(f"{file} is truncated: it should have {start + size:,} bytes or more")
        transforms = tuple(info.state.get("transform_descriptors") or ())
        if transforms not in ((), ("stream.zstd/1",)):
            raise FormatError(f"{file} was written through {transforms}, which is not supported")
        offset = index.state.get("offset")
        key = index.state["fqn"], None if offset is None else _shape(offset)
        places[key] = _Place(file, start, size, transforms)
    items: dict[str, Any] = {}
    for name, described in metadata["state_dict_metadata"].items():
        if described.label.endswith(".BytesStorageMetadata"):
            items[name] = places[name, None]
            continue
        properties = described.state["properties"].state
        dtype = (properties["dtype"] if type(properties) is dict else properties[0]).label
        boxes = {
            _shape(each.state["offsets"]): each.state["sizes"] for each in described.state["chunks"]
        }
        shards = [
            _Shard(at, shape, places[name, at])
            for at, sizes in boxes.items()
            if math.prod(shape := _shape(sizes))
        ]
        items[name] = (
            TensorSpec(dtype.removeprefix("torch."), _shape(described.state["size"])),
            shards,
        )
    return items, list(places.values())


def _tensor(path: Path, key: str, spec: TensorSpec, shards: list[_Shard]) -> Any:
    _check_cover(path, key, spec, shards)
    # The pickle comes first in its archive, and tells a dense tensor from any other.
    start = shards[0].place.read(_PICKLE_BYTES) if shards else b"_rebuild_tensor_v"
    is_dense = b"_rebuild_tensor_v" in start and b"_rebuild_from_type" not in start
    if is_dense and spec.dtype in ITEM_BYTES:
        check_spec(spec)
        return DeferredSource("torch", spec, path, partial(_joined, path, key, spec, shards))
    if len(shards) != 1:
        raise UnsupportedValueError(
            f"{key!r} in {path.parent} is in shards that are not dense tensors, so cannot be joined"
        )
    return shards[0].place.load(key)


def _check_cover(path: Path, key: str, spec: TensorSpec, shards: list[_Shard]) -> None:
    """Raise unless the shards tile the tensor: only then do their inner corners cancel out."""
    corners: dict[tuple[int, ...], int] = {}
    for sign, offset, shape in [
        (-1, (0,) * len(spec.shape), spec.shape),
        *((1, *s[:2]) for s in shards),
    ]:
        if len(offset) != len(spec.shape) or len(shape) != len(spec.shape):
            raise FormatError(f"in {path}, a shard of {key!r} has another rank than {spec}")
        found: list[tuple[tuple[int, ...], int]] = [((), sign)]
        for at, size, dim in zip(offset, shape, spec.shape, strict=True):
            ends = [(at, 1)] if at + size == dim else [(at, 1), (at + size, -1)]
            found = [((*corner, end), n * step) for corner, n in found for end, step in ends]
        for corner, count in found:
            corners[corner] = corners.get(corner, 0) + count
    if math.prod(spec.shape) and any(corners.values()):
        raise FormatError(f"in {path}, the shards of {key!r} do not make up a {spec}")


def _joined(path: Path, key: str, spec: TensorSpec, shards: list[_Shard]) -> Any:
    torch = _torch_files.import_torch(path)
    dtype, carrier = getattr(torch, spec.dtype), getattr(torch, _CARRIERS[ITEM_BYTES[spec.dtype]])
    whole = torch.empty(spec.shape, dtype=carrier, device="cpu") if len(shards) != 1 else None
    for offset, shape, place in shards:
        part = place.load(key)
        is_dense = type(part) in (torch.Tensor, torch.nn.Parameter) and part.layout == torch.strided
        if not is_dense or (part.dtype, part.shape) != (dtype, shape):
            raise FormatError(f"{key!r} in {place.path} is not what {path} describes")
        if whole is None:
            return part.detach()
        box = tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))
        whole[box] = part.detach().resolve_conj().resolve_neg().view(carrier)
    assert whole is not None
    return whole.view(dtype)


def _nested(flat: dict[str, Any], paths: Any) -> dict[str, Any]:
    """The state dict, if the planner has noted where each item lay in it. Or else the items."""
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

    def is_path(key: str, path: Any) -> bool:
        if type(path) is not tuple or ".".join(map(str, path)) != key or type(path[0]) is not str:
            return False
        return all(type(step) is str or step in range(_MAX_INDEX) for step in path)

    is_noted = type(paths) is dict and all(is_path(key, paths.get(key)) for key in flat)
    return unflatten_state_dict(flat, paths) if is_noted else flat
