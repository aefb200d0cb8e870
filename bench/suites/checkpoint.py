"""GPT-2 (fp32, 548 MB), saved and loaded on the host."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import safetensors.numpy
import safetensors.torch
import torch

from bench import models
from bench.harness import Contender, Session, evict, warm
from bench.tensors import Tensors, durable_savers, require_equal, size_of
from casstore import Store


def _owned(mapped: Tensors) -> Tensors:
    """A mapped file's tensors are not read until they are used, and change if the file does."""
    return {key: tensor.clone() for key, tensor in mapped.items()}


def _from_numpy(path: Path, backend: str) -> Tensors:
    arrays = safetensors.numpy.load_file(path, backend=backend)
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


def run(session: Session, folder: Path) -> None:
    session.note_versions("torch", "safetensors")
    model = models.MINI_LM if session.quick else models.GPT2
    tensors = _owned(safetensors.torch.load_file(models.fetch(model)))
    gigabytes = size_of(tensors) / 1e9
    session.race(f"Durable save of {model}", durable_savers(tensors, folder), gigabytes)

    raw, plain, pickled = folder / "raw", folder / "model.safetensors", folder / "model.pt"
    load_file = partial(safetensors.torch.load_file, plain)
    loaders: dict[str, tuple[Callable[[], Tensors], Path]] = {
        "casstore": (partial(Store(raw).load, "model"), raw),
        "casstore, verify=False": (partial(Store(raw, verify=False).load, "model"), raw),
        "casstore, zstd": (partial(Store(folder / "zstd").load, "model"), folder / "zstd"),
        "safetensors, mmap and copy": (lambda: _owned(load_file()), plain),
        "safetensors, pread": (partial(load_file, backend="pread"), plain),
        "safetensors.numpy, mmap": (partial(_from_numpy, plain, "mmap"), plain),
        "torch.load": (partial(torch.load, pickled), pickled),
        "torch.load, mmap and copy": (lambda: _owned(torch.load(pickled, mmap=True)), pickled),
    }
    for cache, prepare in (("warm", warm), ("cold", evict)):
        contenders = [
            Contender(name, load, partial(prepare, path), partial(require_equal, tensors))
            for name, (load, path) in loaders.items()
        ]
        session.race(f"Load into owned memory, {cache} page cache", contenders, gigabytes)
