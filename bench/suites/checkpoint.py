"""Real models, saved and loaded on the host: GPT-2 (fp32) and SmolLM2 (bf16)."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from bench import checkpoints, limits
from bench.checkpoints import Model, mapped, real_models
from bench.formats import FILLERS, HUGE_PAGES, LOADERS, MAPPERS, SAVERS, owned
from bench.harness import Contender, Session, stored_bytes
from bench.tensors import remove, require_equal
from casstore import Store

_CHANGED = {"casstore, a tenth changed": False, "casstore, a tenth changed, cold cache": True}
_PATCHED = ["casstore, a sparse patch, warm cache", "casstore, a sparse patch, cold cache"]
_PATCHES = 14
_CACHED_LOADERS = [name for name in LOADERS if "O_DIRECT" not in name]
_DISK = "limit: the disk"


def saves(session: Session, folder: Path) -> None:
    for model in real_models(session, folder):
        makers = model.each(checkpoints.saving, SAVERS)
        for name, evicted in _CHANGED.items():
            makers += model.each(checkpoints.saving_again, [name], cold=evicted)
        makers += model.each(checkpoints.saving_a_patch, _PATCHED)
        rates = model.race(session, "Durable save", [*makers, partial(_writing, model)])
        aims = {"casstore": 1.3, "casstore, zstd": 1, **dict.fromkeys([*_CHANGED, *_PATCHED], 2)}
        for name, aim in aims.items():
            work = f"{model.label}: save{name.removeprefix('casstore')}, over safetensors"
            session.target(work, rates.over("safetensors", name), at_least=aim)

        tensors, store = owned(mapped(model.file)), model.folder / "casstore"
        before, changed = stored_bytes(store), checkpoints.change_a_tenth(tensors)
        Store(store).save("changed", tensors)
        work = f"{model.label}: share stored, with {changed / model.size:.1%} changed"
        session.target(work, (stored_bytes(store) - before) / model.size, at_most=0.12)


def _writing(model: Model) -> Contender:
    data, direct = (
        limits.noise(model.size + -model.size % 4096),
        limits.takes_direct_io(model.folder),
    )
    return limits.writing(_DISK, data, model.folder / "disk", limits.DISK_THREADS, direct=direct)


def _reading(file: Path, direct: bool) -> Contender:
    return limits.reading(_DISK, file, limits.DISK_THREADS, cold=True, direct=direct)


def _saved_models(session: Session, folder: Path) -> Iterator[Model]:
    for model in real_models(session, folder):
        for name, saver in SAVERS.items():
            saver.save(mapped(model.file), model.folder / name)
        yield model


def warm(session: Session, folder: Path) -> None:
    for model in _saved_models(session, folder):
        makers = model.each(checkpoints.loading, _CACHED_LOADERS, cold=False)
        rates = model.race(session, "Load, warm cache", makers)
        work = f"{model.label}: warm load, over"
        session.target(f"{work} the best peer", rates.over_best_peer(), at_least=1.5)
        untuned = rates.over_best_peer(without=HUGE_PAGES)
        session.target(f"{work} peers as they come", untuned, at_least=2.5)
        session.target(f"{work} verify=False", rates.over("casstore, verify=False"), at_least=0.85)

        makers = model.each(checkpoints.filling, FILLERS)
        rates = model.race(session, "Load into existing tensors", makers, fresh=False)
        work = f"{model.label}: into=, over safetensors"
        session.target(work, rates.over("safetensors, mmap"), at_least=1.2)

        makers = model.each(checkpoints.mapping, MAPPERS)
        rates = model.race(session, "Load with no copy, read once", makers, fresh=False)
        work = f"{model.label}: mmap=True, over safetensors"
        session.target(work, rates.over_best_peer(), at_least=0.85)


def cold(session: Session, folder: Path) -> None:
    for model in _saved_models(session, folder):
        direct = limits.takes_direct_io(model.folder)
        makers = model.each(checkpoints.loading, LOADERS if direct else _CACHED_LOADERS, cold=True)
        disk = partial(_reading, model.folder / "safetensors", direct)
        rates = model.race(session, "Load, cold cache", [*makers, disk])
        work = f"{model.label}: cold load, over the best peer"
        session.target(work, rates.over_best_peer(), at_least=1.3)
        session.target(f"{model.label}: cold load, over the disk", rates.over(_DISK), at_least=0.85)


def patches(session: Session, folder: Path) -> None:
    for model in real_models(session, folder):
        tensors, store = owned(mapped(model.file)), Store(model.folder / "run")
        store.save("0", tensors)
        before = stored_bytes(model.folder)
        for step in range(_PATCHES):
            checkpoints.take_a_step(tensors, step)
            store.save(str(step + 1), tensors, base=str(step))
        share = (stored_bytes(model.folder) - before) / _PATCHES / model.size
        many, none = f"casstore, {_PATCHES} patches of {share:.2%}", "casstore, no patch"
        makers = model.each(checkpoints.loading_step, [many], step=_PATCHES)
        makers += model.each(checkpoints.loading_step, [none], step=0)
        rates = model.race(session, "Load through patches", makers)
        work = f"{model.label}: load through {_PATCHES} patches, over none"
        session.target(work, rates.over(none, many), at_least=0.6)


def _holding(name: str, original: Path, folder: Path) -> Contender:
    """The clock stops when the caller may change its tensors again."""
    tensors, store, pending = owned(mapped(original)), Store(folder / "store"), []
    if name == "casstore":
        start = partial(store.save_in_background, "model", tensors)
        load = partial(store.load, "model")
    else:
        start = partial(dcp.async_save, tensors, checkpoint_id=folder / name, no_dist=True)
        load = partial(LOADERS["torch DCP"].load, folder / name)

    def finish() -> None:
        pending.pop().result()

    def run() -> None:
        pending.append(start())

    clear = partial(remove, folder / name)
    return Contender(name, run, clear, lambda _: require_equal(tensors, load()), finish)


def _copying(name: str, original: Path, _: Path) -> Contender:
    tensors = owned(mapped(original))
    if name == "copy, torch":
        return Contender(name, partial(owned, tensors), verify=partial(require_equal, tensors))
    arrays = [tensor.reshape(-1).view(torch.uint8).numpy() for tensor in tensors.values()]
    return Contender(name, lambda: list(map(np.copy, arrays)))


def background(session: Session, folder: Path) -> None:
    for model in real_models(session, folder):
        copies = ["copy, torch", "copy, NumPy"]
        makers = model.each(_holding, ["casstore", "torch DCP, async_save"])
        makers += model.each(_copying, copies)
        rates = model.race(session, "Until a background save returns", makers)
        held = max(map(rates.get, copies)) / rates["casstore"]
        session.target(f"{model.label}: time held, over a plain copy's", held, at_most=1.3)


def run(session: Session, folder: Path) -> None:
    for part in (saves, warm, cold, patches, background):
        part(session, folder)
