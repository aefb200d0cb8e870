"""GPT-2 (fp32, 548 MB), saved and loaded on the host."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import safetensors.numpy
import safetensors.torch
import torch

from bench import models
from bench.harness import Contender, Session, evict, warm
from bench.tensors import Tensors, durable_savers, require_equal, size_of
from casstore import Store

PLAIN, PICKLED = "model.safetensors", "model.pt"


def _owned(mapped: Tensors) -> Tensors:
    """A mapped file's tensors are not read until they are used, and change if the file does."""
    return {key: tensor.clone() for key, tensor in mapped.items()}


def _from_numpy(path: Path) -> Tensors:
    return {key: torch.from_numpy(a) for key, a in safetensors.numpy.load_file(path).items()}


LOADERS: dict[str, tuple[str, Callable[[Path], Tensors]]] = {
    "casstore": ("raw", lambda path: Store(path).load("model")),
    "casstore, verify=False": ("raw", lambda path: Store(path, verify=False).load("model")),
    "casstore, zstd": ("zstd", lambda path: Store(path).load("model")),
    "safetensors, mmap and copy": (PLAIN, lambda path: _owned(safetensors.torch.load_file(path))),
    "safetensors, pread": (PLAIN, partial(safetensors.torch.load_file, backend="pread")),
    "safetensors.numpy": (PLAIN, _from_numpy),
    "torch.load": (PICKLED, torch.load),
    "torch.load, mmap and copy": (PICKLED, lambda path: _owned(torch.load(path, mmap=True))),
}

_loaded: Tensors = {}


def _load(name: str, folder: Path) -> None:
    file, load = LOADERS[name]
    _loaded.update(load(folder / file))


def _prepare(name: str, folder: Path, set_cache: Callable[[Path], None]) -> None:
    set_cache(folder / LOADERS[name][0])
    _loaded.clear()  # last, so that the memory has no time to go stale


def _verify(original: Path) -> None:
    require_equal(safetensors.torch.load_file(original), _loaded)


def run(session: Session, folder: Path) -> None:
    session.note_versions("torch", "safetensors")
    original = models.fetch(model := models.MINI_LM if session.quick else models.GPT2)
    tensors = _owned(safetensors.torch.load_file(original))
    gigabytes = size_of(tensors) / 1e9
    session.race(f"Durable save of {model}", durable_savers(tensors, folder), gigabytes)

    # Each loader has a process of its own. In a shared heap, the huge pages that casstore and NumPy
    # ask for would go on serving the others.
    with ExitStack() as stack:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in LOADERS}

        def contender(name: str, set_cache: Callable[[Path], None]) -> Contender:
            submit = pools[name].submit
            return Contender(
                name,
                lambda: submit(_load, name, folder).result(),
                lambda: submit(_prepare, name, folder, set_cache).result(),
                lambda _: submit(_verify, original).result(),
            )

        for cache, set_cache in (("warm", warm), ("cold", evict)):
            contenders = [contender(name, set_cache) for name in LOADERS]
            session.race(f"Load into owned memory, {cache} page cache", contenders, gigabytes)
