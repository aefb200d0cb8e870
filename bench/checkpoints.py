"""Contenders that save and load one checkpoint. Each is made in a process of its own.

A warm cache is what the contender's own untimed run has left.
"""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from bench import models
from bench.formats import FILLERS, LOADERS, MAPPERS, SAVERS, owned
from bench.harness import Contender, Rates, Session, evict
from bench.isolation import isolated
from bench.tensors import Tensors, remove, require_equal, size_of
from casstore import Store

mapped = safetensors.torch.load_file


def write_random_model(path: Path, layers: int, width: int) -> Path:
    """bf16 weights, shaped like a transformer's: 24 `width` squared bytes a layer."""
    shapes = {"norm": (width,), "qkv": (3 * width, width), "out": (width, width)}
    shapes |= {"up": (4 * width, width), "down": (width, 4 * width)}
    torch.manual_seed(0)
    first = {key: (torch.randn(shape) * 0.02).bfloat16() for key, shape in shapes.items()}
    tensors = {f"{n}.{key}": each.roll(n) for n in range(layers) for key, each in first.items()}
    safetensors.torch.save_file(tensors, path)
    return path


class Model(NamedTuple):
    label: str
    file: Path
    folder: Path
    size: int

    def race(
        self, session: Session, title: str, makers: list[Callable], fresh: bool = True
    ) -> Rates:
        with isolated(makers, 2 * self.size if fresh else 1) as contenders:
            heading = f"{title}: {self.label}, {self.size / 1e6:,.0f} MB"
            return session.race(heading, contenders, self.size / 1e9)

    def each(self, make: Callable, names: Any, **options: Any) -> list[Callable]:
        return [partial(make, name, self.file, self.folder, **options) for name in names]


def real_models(session: Session, folder: Path) -> Iterator[Model]:
    session.note_versions("torch", "safetensors", "tensorstore")
    names = session.models or [models.GPT2, models.SMOL_LM]
    if session.quick and not session.models:
        names = [str(write_random_model(folder / "random", 3, 256))]
    for name in names:
        file = Path(name) if Path(name).is_file() else models.fetch(name)
        with tempfile.TemporaryDirectory(dir=folder) as own:
            yield Model(Path(name).name, file, Path(own), size_of(mapped(file)))


def change_a_tenth(tensors: Tensors) -> int:
    """Change whole tensors, last first, as tuning the top layers does. Gives their bytes."""
    room = tenth = size_of(tensors) // 10
    for key, tensor in reversed(tensors.items()):
        # GPT-2 repeats one mask in every layer, and changed copies of it would be stored once.
        if tensor.nbytes <= room and not key.endswith(".attn.bias"):
            tensor.reshape(-1).view(torch.uint8)[:: tensor.element_size()] += 1
            room -= tensor.nbytes
    return tenth - room


def take_a_step(tensors: Tensors, seed: int) -> None:
    """Flip the last bit of one number in 300, as a step at a low learning rate does."""
    chance = torch.Generator().manual_seed(seed)
    for tensor in tensors.values():
        bits = tensor.reshape(-1).view(getattr(torch, f"int{8 * tensor.element_size()}"))
        places = torch.randint(len(bits), (len(bits) // 300,), generator=chance).unique()
        bits[places] ^= 1


def saving_a_patch(name: str, original: Path, folder: Path) -> Contender:
    """The base has just been saved, so it is not in the page cache unless the name says so."""
    tensors, steps = owned(mapped(original)), itertools.count()

    def prepare() -> None:
        remove(folder / name)
        Store(folder / name).save("base", tensors)
        take_a_step(tensors, next(steps))
        if "warm" in name:
            Store(folder / name).load("base")

    return Contender(
        name,
        lambda: Store(folder / name).save("next", tensors, base="base"),
        prepare,
        lambda _: require_equal(tensors, Store(folder / name).load("next")),
    )


def loading_step(name: str, original: Path, folder: Path, *, step: int) -> Contender:
    def verify(found: Tensors) -> None:
        tensors = owned(mapped(original))
        for seed in range(step):
            take_a_step(tensors, seed)
        require_equal(tensors, found)

    return Contender(name, lambda: Store(folder / "run").load(str(step)), verify=verify)


def saving(name: str, original: Path, folder: Path) -> Contender:
    tensors, path, (save, loader) = owned(mapped(original)), folder / name, SAVERS[name]
    return Contender(
        name,
        partial(save, tensors, path),
        partial(remove, path),
        lambda _: require_equal(tensors, LOADERS[loader].load(path)),
    )


def saving_again(name: str, original: Path, folder: Path, *, cold: bool) -> Contender:
    tensors, store, steps = owned(mapped(original)), Store(folder / name), itertools.count()
    store.save("first", tensors)

    def prepare() -> None:
        change_a_tenth(tensors)
        if cold:
            evict(folder / name)

    return Contender(
        name,
        lambda: store.save(f"step/{next(steps)}", tensors),
        prepare,
        lambda info: require_equal(tensors, store.load(info.name)),
    )


def loading(name: str, original: Path, folder: Path, *, cold: bool) -> Contender:
    saver, load = LOADERS[name]
    return Contender(
        name,
        partial(load, folder / saver),
        lambda: cold and evict(folder / saver),
        lambda found: require_equal(mapped(original), found),
    )


def mapping(name: str, original: Path, folder: Path) -> Contender:
    saver, load = MAPPERS[name]
    return Contender(
        name,
        partial(load, folder / saver),
        verify=lambda found: require_equal(mapped(original), found),
    )


def filling(name: str, original: Path, folder: Path) -> Contender:
    saver, fill = FILLERS[name]
    targets = {key: torch.zeros_like(tensor) for key, tensor in mapped(original).items()}
    return Contender(
        name,
        partial(fill, folder / saver, targets),
        verify=lambda _: require_equal(mapped(original), targets),
    )
