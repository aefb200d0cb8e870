"""Loads and saves beside a busy program, and the share of their time that needs the GIL."""

import itertools
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import safetensors.torch
import torch

from bench.busy_thread import BusyThread
from bench.checkpoints import Model, mapped, real_models
from bench.formats import SAVERS, owned
from bench.harness import Contender, Session
from bench.tensors import Tensors, remove, require_equal, size_of
from casstore import Store

_BESIDE = ", beside a busy thread"
_NAMES = [f"{library}{way}" for library in ("casstore", "safetensors") for way in ("", _BESIDE)]


def _contender(name: str, run: Callable, prepare: Callable, verify: Callable) -> Contender:
    if not name.endswith(_BESIDE):
        return Contender(name, run, prepare, verify)
    busy = BusyThread()
    return Contender(name, run, lambda: (prepare(), busy.start()), verify, busy.stop)


def _loading(name: str, original: Path, folder: Path) -> Contender:
    load = partial(safetensors.torch.load_file, original, backend="pread")
    if name.startswith("casstore"):
        load = partial(Store(folder / "loaded").load, "model")
    return _contender(name, load, lambda: None, partial(require_equal, mapped(original)))


def _clear(store: Store) -> None:
    for name in store.names():
        store.delete(name)
    store.gc()
    remove(Path(store.location, "chunks"))


def _saving(name: str, original: Path, folder: Path) -> Contender:
    tensors, path = owned(mapped(original)), folder / name
    if name.startswith("casstore"):
        store = Store(path)
        save, clear = partial(store.save, "model", tensors), partial(_clear, store)
        load = partial(store.load, "model")
    else:
        save, clear = partial(SAVERS["safetensors"].save, tensors, path), partial(remove, path)
        load = partial(mapped, path)
    return _contender(name, save, clear, lambda _: require_equal(tensors, load()))


def threads(session: Session, folder: Path) -> None:
    for model in real_models(session, folder):
        Store(model.folder / "loaded").save("model", mapped(model.file))
        for work, make in {"load": _loading, "save": _saving}.items():
            rates = model.race(session, f"A {work} and a busy thread", model.each(make, _NAMES))
            share = rates.over("casstore", f"casstore{_BESIDE}")
            session.target(f"{model.label}: {work}{_BESIDE}, over idle", share, at_least=0.4)


def _python_seconds() -> float:
    """The CPU time of all Python threads. They hold the GIL for no longer than that."""
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate()]
    return sum(map(time.clock_gettime, clocks))


def _python_share(work: Callable[[], object], prepare: Callable[[], object], rounds: int) -> float:
    shares = []
    for _ in range(rounds):
        prepare()
        start, before = time.perf_counter(), _python_seconds()
        result = work()
        shares.append((_python_seconds() - before) / (time.perf_counter() - start))
        del result
    return median(shares)


def _large_checkpoint(session: Session) -> Tensors:
    """Shaped like 16 layers of a model with a width of 2,048: 1.6 GB in 80 tensors."""
    layers, width = (2, 256) if session.quick else (16, 2048)
    rows = {"norm": 0, "qkv": 3, "out": 1, "up": 4, "down": 4}
    bits = partial(torch.randint, -(1 << 15), 1 << 15, dtype=torch.int16)
    return {
        f"{layer}.{key}": bits((max(1, count * width), width)).view(torch.bfloat16)
        for layer, (key, count) in itertools.product(range(layers), rows.items())
    }


def gil(session: Session, folder: Path) -> None:
    def measure(label: str, tensors: Tensors) -> dict[str, object]:
        store = Store(folder / "gil")
        save, clear = partial(store.save, "model", tensors), partial(_clear, store)
        row = {"save": _python_share(save, clear, session.rounds)}
        store.load("model")
        row["load"] = _python_share(partial(store.load, "model"), lambda: None, session.rounds)
        remove(folder / "gil")
        return {"name": f"{label}, {len(tensors)} tensors, {size_of(tensors) / 1e6:,.0f} MB", **row}

    rows = [measure(at.label, owned(mapped(at.file))) for at in real_models(session, folder)]
    rows.append(large := measure("large", _large_checkpoint(session)))
    session.report("The most of its time for which a call holds the GIL", rows)
    for work in ("load", "save"):
        session.target(f"share of a large {work} that holds the GIL", large[work], at_most=0.05)


def _training_step() -> Callable[[], None]:
    layers = [torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()) for _ in range(8)]
    network, batch = torch.nn.Sequential(*layers), torch.randn(64, 256)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-5)

    def step() -> None:
        network(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _train_until(step: Callable[[], None], is_over: Callable[[], bool]) -> tuple[int, float]:
    start, steps = time.perf_counter(), 0
    while not (steps and is_over()):
        step()
        steps += 1
    return steps, time.perf_counter() - start


def _train_beside_saves(session: Session, model: Model, cores: int) -> dict[str, object]:
    torch.set_num_threads(cores)
    tensors, store, step = owned(mapped(model.file)), Store(model.folder / "run"), _training_step()
    shares, lost, rates = [], [], []
    for _ in range(session.rounds):
        _clear(store)
        end = time.perf_counter() + (0.05 if session.quick else 1)
        steps_alone, seconds_alone = _train_until(step, lambda end=end: time.perf_counter() > end)
        save = store.save_in_background("model", tensors)
        steps, seconds = _train_until(step, save.done)
        save.result()
        shares.append(steps / seconds / (steps_alone / seconds_alone))
        lost.append(seconds * (1 - shares[-1]))
        rates.append(model.size / seconds / 1e9)
    require_equal(tensors, store.load("model"))
    return {
        "name": f"{model.label}, torch on {cores} of the cores",
        "share of the loop's rate": median(shares),
        "seconds of training lost": median(lost),
        "the save's GB/s": median(rates),
    }


def training(session: Session, folder: Path) -> None:
    all_cores = torch.get_num_threads()
    rows = [
        _train_beside_saves(session, model, cores)
        for model in real_models(session, folder)
        for cores in sorted({1, all_cores})
    ]
    session.report("A training loop on the CPU, while a background save lasts", rows)


def run(session: Session, folder: Path) -> None:
    for part in (threads, gil, training):
        part(session, folder)
