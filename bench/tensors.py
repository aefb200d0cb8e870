"""Checkpoints of torch tensors, and the peers' ways to save them."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from bench.harness import Contender, fsync
from casstore import Store

Tensors = dict[str, torch.Tensor]


def size_of(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def require_equal(expected: Tensors, found: Tensors) -> None:
    if found.keys() != expected.keys():
        raise AssertionError("the keys differ")
    for key, tensor in expected.items():
        if found[key].device != tensor.device or not torch.equal(found[key], tensor):
            raise AssertionError(f"{key} differs")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    os.sync()  # or the next contender pays for freeing the blocks


def durable_savers(tensors: Tensors, folder: Path) -> list[Contender]:
    """Each leaves its output in `folder`: `raw`, `zstd`, `model.safetensors` and `model.pt`."""

    def to_store(path: Path, **options: Any) -> None:
        Store(path, **options).save("model", tensors)

    def to_file(save: Callable[[Tensors, Path], None], path: Path) -> None:
        save(tensors, path)
        fsync(path)

    savers: list[tuple[str, str, Callable[[Path], None]]] = [
        ("casstore", "raw", to_store),
        ("casstore, zstd", "zstd", partial(to_store, compression="zstd")),
        ("safetensors + fsync", "model.safetensors", partial(to_file, safetensors.torch.save_file)),
        ("torch.save + fsync", "model.pt", partial(to_file, torch.save)),
    ]
    return [
        Contender(name, partial(save, folder / file), partial(remove, folder / file))
        for name, file, save in savers
    ]
