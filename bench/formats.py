"""Ways to save a checkpoint durably and to load it, each as fast as its library allows."""

import json
import math
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import tensorstore
import torch
import torch.distributed.checkpoint as dcp

from bench.harness import fsync
from bench.tensors import Tensors
from casstore import Store
from casstore._runtime.process import usable_cores

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")

_DISK_THREADS = 8
_ZARR_CHUNK_BYTES = 8 << 20


class Saver(NamedTuple):
    save: Callable[[Tensors, Path], object]
    loader: str


class Loader(NamedTuple):
    saver: str
    load: Callable[[Path], Tensors]


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    return tensor.reshape(-1).view(torch.uint8).numpy()


def _huge_empty(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    """NumPy asks for huge pages, which are much cheaper to touch than those of `torch.empty`."""
    size = torch.Size(shape).numel() * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 :][:size]).view(dtype).reshape(shape)


def owned(mapped: Tensors) -> Tensors:
    """A mapped file's tensors are not read until they are used, and change if the file does."""
    return {key: tensor.clone() for key, tensor in mapped.items()}


def _owned_in_huge_pages(mapped: Tensors) -> Tensors:
    return {key: _huge_empty(each.shape, each.dtype).copy_(each) for key, each in mapped.items()}


def _copy_into(mapped: Tensors, targets: Tensors) -> Tensors:
    return {key: targets[key].copy_(tensor) for key, tensor in mapped.items()}


def _synced(save: Callable[[Tensors, Path], None], tensors: Tensors, path: Path) -> None:
    save(tensors, path)
    fsync(path)


def _save_torch(tensors: Tensors, path: Path) -> None:
    torch.serialization.set_crc32_options(False)  # `torch.load` does not check them
    torch.save(tensors, path)


def _save_dcp(tensors: Tensors, path: Path) -> None:
    writer = dcp.FileSystemWriter(path, thread_count=_DISK_THREADS)  # it syncs its files
    dcp.save(tensors, storage_writer=writer, no_dist=True)


def _load_dcp(path: Path, targets: Tensors | None = None) -> Tensors:
    reader = dcp.FileSystemReader(path)
    if targets is None:
        stored = reader.read_metadata().state_dict_metadata
        targets = {key: _huge_empty(at.size, at.properties.dtype) for key, at in stored.items()}
    dcp.load(targets, storage_reader=reader, no_dist=True)
    return targets


def _zarr_arrays(path: Path, sizes: list[int], mode: str) -> list[Any]:
    """Uncompressed, and with one index for all in place of a metadata file each."""
    context = tensorstore.Context(
        {
            "file_io_concurrency": {"limit": max(_DISK_THREADS, usable_cores())},
            "file_io_mode": {"mode": mode},
        }
    )

    files = tensorstore.KvStore.open(f"{path.absolute().as_uri()}/", context=context).result()
    opening = [
        # The same layout, given as JSON, takes milliseconds an array to open.
        tensorstore.open(
            {"driver": "zarr3", "metadata": {"chunk_key_encoding": {"name": "v2"}}},
            kvstore=files + f"{number}.",
            dtype=tensorstore.uint8,
            shape=[size],
            chunk_layout=tensorstore.ChunkLayout(chunk_shape=[_even_chunk(size)]),
            context=context,
            open=True,
            assume_metadata=True,
        )
        for number, size in enumerate(sizes)
    ]
    return [future.result() for future in opening]


def _even_chunk(size: int) -> int:
    """zarr pads the last chunk to the size of the others."""
    return math.ceil(size / math.ceil(size / _ZARR_CHUNK_BYTES))


def _save_tensorstore(tensors: Tensors, path: Path) -> None:
    arrays = _zarr_arrays(path, [tensor.nbytes for tensor in tensors.values()], "default")
    writes = [
        array.write(_bytes_of(tensor), can_reference_source_data_indefinitely=True)
        for array, tensor in zip(arrays, tensors.values(), strict=True)
    ]
    for write in writes:
        write.result()  # it syncs its files
    index = [(key, t.nbytes, str(t.dtype).split(".")[1], t.shape) for key, t in tensors.items()]
    (path / "index.json").write_text(json.dumps(index))
    fsync(path / "index.json")


def _load_tensorstore(path: Path, mode: str) -> Tensors:
    index = json.loads((path / "index.json").read_text())
    reads = [array.read() for array in _zarr_arrays(path, [each[1] for each in index], mode)]
    return {
        key: torch.from_numpy(read.result()).view(getattr(torch, dtype)).reshape(shape)
        for (key, _, dtype, shape), read in zip(index, reads, strict=True)
    }


def _save_casstore(tensors: Tensors, path: Path, **options: Any) -> None:
    Store(path, **options).save("model", tensors)


def _load_casstore(path: Path, into: Tensors | None = None, **options: Any) -> Tensors:
    return Store(path, **options).load("model", into=into)


_map_safetensors = safetensors.torch.load_file
_map_torch = partial(torch.load, mmap=True)

SAVERS = {
    "casstore": Saver(_save_casstore, "casstore"),
    "casstore, zstd": Saver(partial(_save_casstore, compression="zstd"), "casstore, zstd"),
    "safetensors": Saver(partial(_synced, safetensors.torch.save_file), "safetensors, pread"),
    "torch.save": Saver(partial(_synced, _save_torch), "torch.load"),
    "torch DCP": Saver(partial(_synced, _save_dcp), "torch DCP"),
    "tensorstore": Saver(_save_tensorstore, "tensorstore"),
}

HUGE_PAGES = "mmap, copy to huge pages"

LOADERS = {
    "casstore": Loader("casstore", _load_casstore),
    "casstore, verify=False": Loader("casstore", partial(_load_casstore, verify=False)),
    "casstore, verify='digest'": Loader("casstore", partial(_load_casstore, verify="digest")),
    "casstore, zstd": Loader("casstore, zstd", _load_casstore),
    "safetensors, mmap and clone": Loader("safetensors", lambda at: owned(_map_safetensors(at))),
    f"safetensors, {HUGE_PAGES}": Loader(
        "safetensors", lambda at: _owned_in_huge_pages(_map_safetensors(at))
    ),
    "safetensors, pread": Loader(
        "safetensors", partial(safetensors.torch.load_file, backend="pread")
    ),
    "torch.load": Loader("torch.save", torch.load),
    f"torch.load, {HUGE_PAGES}": Loader(
        "torch.save", lambda at: _owned_in_huge_pages(_map_torch(at))
    ),
    "torch DCP": Loader("torch DCP", _load_dcp),
    "tensorstore": Loader("tensorstore", partial(_load_tensorstore, mode="default")),
    "tensorstore, mmap": Loader("tensorstore", partial(_load_tensorstore, mode="memmap")),
    "tensorstore, O_DIRECT": Loader("tensorstore", partial(_load_tensorstore, mode="direct")),
}

FILLERS: dict[str, tuple[str, Callable[[Path, Tensors], Tensors]]] = {
    "casstore": ("casstore", _load_casstore),
    "casstore, verify=False": ("casstore", partial(_load_casstore, verify=False)),
    "safetensors, mmap": ("safetensors", lambda at, to: _copy_into(_map_safetensors(at), to)),
    "torch.load, mmap": ("torch.save", lambda at, to: _copy_into(_map_torch(at), to)),
    "torch DCP": ("torch DCP", _load_dcp),
}


def _read_once(mapped: Tensors) -> Tensors:
    """Read every byte, on all cores, as the check of a mapped load does."""
    for tensor in mapped.values():
        flat = tensor.reshape(-1).view(torch.uint8)
        # The fastest reduction that torch has. The words need not be numbers.
        flat[: flat.numel() // 4 * 4].view(torch.float32).sum()
    return mapped


MAPPERS = {
    "casstore": Loader("casstore", lambda at: Store(at).load("model", mmap=True)),
    "safetensors, mmap": Loader("safetensors", lambda at: _read_once(_map_safetensors(at))),
}
