"""Other ways to get a safetensors file onto a GPU. None of them checks anything."""

import json
from collections.abc import Callable
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import safetensors.torch
import torch

from bench.tensors import Tensors
from casstore._gpu.routes import has_nvidia_fs
from casstore._runtime.process import usable_cores

GPU = "cuda:0"


Loaders = dict[str, Callable[[], Tensors]]


def plain_loaders(path: Path) -> Loaders:
    """safetensors and kvikio, each in every configuration that can be its best."""
    found: Loaders = {
        f"safetensors, {backend}": partial(safetensors.torch.load_file, path, GPU, backend=backend)
        for backend in ("mmap", "pread")
    }
    if find_spec("kvikio"):
        for size in (1, 4):
            found[f"bare kvikio, {size} MiB tasks"] = partial(bare_kvikio, path, size << 20)
    return found


def fast_loaders(path: Path, *, cold: bool) -> Loaders:
    """Those that are installed. Direct I/O has no chance against a warm page cache."""
    found: Loaders = {}
    if find_spec("fastsafetensors"):
        found["fastsafetensors"] = partial(_fastsafetensors, path)
        found["fastsafetensors, parallel"] = partial(_parallel_fastsafetensors, path)
    if find_spec("instanttensor"):
        backends = {"buffered": ["URING_BUFFERED", "AIO_BUFFERED"], "mmap": ["MMAP"]}
        for name, choices in (backends | ({"direct": ["URING", "AIO"]} if cold else {})).items():
            found[f"InstantTensor, {name}"] = partial(_instanttensor, path, choices)
    if find_spec("runai_model_streamer"):
        found["Run:ai streamer"] = partial(_runai, path, GPU)
        found["Run:ai streamer, by the host"] = partial(_runai, path, "cpu")
    return found


def bare_kvikio(path: Path, task_bytes: int) -> Tensors:
    """One open file and all reads at once, with the threads and mode that casstore has set."""
    import kvikio

    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    tensors, futures = {}, []
    with kvikio.CuFile(path, "r") as source:
        for key, entry in header.items():
            tensor = tensors[key] = torch.empty(entry["shape"], dtype=torch.bfloat16, device=GPU)
            offset = start + entry["data_offsets"][0]
            flat = tensor.view(-1).view(torch.uint8)
            futures.append(source.pread(flat, tensor.nbytes, offset, task_bytes))
        for future in futures:
            future.get()
    return tensors


def _fastsafetensors(path: Path) -> Tensors:
    from fastsafetensors import SafeTensorsFileLoader

    threads, nogds = min(16, usable_cores()), not has_nvidia_fs()
    loader = SafeTensorsFileLoader(None, GPU, nogds=nogds, max_threads=threads)
    try:
        loader.add_filenames({0: [str(path)]})
        # It gives one block to one thread, and by default a whole file is one block.
        block_bytes = (path.stat().st_size // threads >> 20) + 1 << 20
        buffer = loader.copy_files_to_device(max_copy_block_size=block_bytes)
        tensors = {key: buffer.get_tensor(key) for key in loader.get_keys()}
        buffer.close()
        return tensors
    finally:
        loader.close()


def _parallel_fastsafetensors(path: Path) -> Tensors:
    from fastsafetensors import ParallelLoader

    options = {"nogds": not has_nvidia_fs(), "max_threads": min(16, usable_cores())}
    with closing(
        ParallelLoader(None, [str(path)], device=GPU, use_tqdm_on_load=False, **options)
    ) as loader:
        return dict(loader.iterate_weights())


def _instanttensor(path: Path, choices: list[str]) -> Tensors:
    from instanttensor import Backend, safe_open

    backends = [Backend[name] for name in choices]  # it takes the first that the system allows
    with safe_open(str(path), framework="pt", device=GPU, backend=backends) as file:
        return dict(file.tensors())


def _runai(path: Path, device: str) -> Tensors:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(str(path), device=device, owned=device == GPU)
        return {key: tensor.to(GPU) for key, tensor in streamer.get_tensors()}
