"""Patches, on checkpoints from a real fine-tune: their size, and the speed of saves and loads."""

import itertools
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import safetensors.torch

from bench import proxy, s3
from bench.harness import Contender, Session, stored_bytes
from bench.tensors import Tensors, remove, require_equal, size_of
from bench.training import FineTune
from casstore import Store
from casstore._repository.objects.patching import MOST_PATCHES
from casstore.checkpoints import Checkpoints

_KEPT_STEPS = 30
_APART = 12
_KINDS = {"raw": None, "zstd": "zstd"}


def run(session: Session, folder: Path) -> None:
    session.note_versions("torch", "transformers")
    slow(session, folder)
    fast(session, folder)
    archived(session, folder)


def _stores(folder: Path) -> dict[str, Store]:
    return {kind: Store(folder / kind, compression=option) for kind, option in _KINDS.items()}


def _growth(store: Store, name: str, tensors: Tensors, base: str | None = None) -> float:
    """Save, and give what that added to the store as a share of the raw bytes."""
    before = stored_bytes(Path(store.location))
    store.save(name, tensors, base=base)
    return (stored_bytes(Path(store.location)) - before) / size_of(tensors)


def _saving(label: str, store: Store, tensors: Tensors, base: str | None) -> Contender:
    def clear() -> None:
        if store.exists("timed"):
            store.delete("timed")
            store.gc()
        os.sync()

    save = partial(store.save, "timed", tensors, base=base)
    return Contender(label, save, clear, lambda _: require_equal(tensors, store.load("timed")))


def slow(session: Session, folder: Path) -> None:
    """bf16 weights at a learning rate of 1e-6, as in reinforcement learning."""
    training, stores = FineTune(1e-6, tiny=session.quick), _stores(folder / "slow")
    alone = Store(folder / "alone", compression="zstd")
    added: dict[str, list[float]] = {kind: [] for kind in stores}
    weights = training.bf16()
    for step in range(steps := MOST_PATCHES + 2 if session.quick else _KEPT_STEPS):
        if step in (1, MOST_PATCHES):
            _race_saves(session, step, weights, stores, alone)
        for kind, store in stores.items():
            added[kind].append(_growth(store, str(step), weights, str(step - 1) if step else None))
        if step == MOST_PATCHES:
            _race_loads(session, weights, stores, alone)
        if step < steps - 1:
            training.train()
            weights = training.bf16()
    safetensors.torch.save_file(weights, folder / "one.safetensors")
    rows = [
        {"store": kind, "first": first, "median later": median(rest), "largest": max(rest)}
        for kind, (first, *rest) in added.items()
    ]
    session.report("bf16 steps at 1e-6, as shares of the raw bytes", rows)
    files = steps * stored_bytes(folder / "one.safetensors")
    sizes = {"safetensors": files}
    for kind, shares in added.items():
        sizes[f"casstore, patches, {kind}"] = stored = sum(shares) * size_of(weights)
        session.target(f"a bf16 step at 1e-6, {kind}", median(shares[1:]), at_most=0.005)
        session.target(f"30 steps over 30 files, {kind}", stored / files, at_most=0.05)
    rows = [{"name": name, "GB": size / 1e9} for name, size in sizes.items()]
    session.report(f"Disk for a run: {steps} bf16 steps of SmolLM2 at 1e-6", rows, unit="GB")
    _follow(session, folder, stores["zstd"])
    remove(folder / "slow")


def _race_saves(
    session: Session, step: int, weights: Tensors, stores: dict[str, Store], alone: Store
) -> None:
    contenders = [_saving("compressed, no base", alone, weights, None)]
    contenders += [
        _saving(f"patch, {kind}", at, weights, str(step - 1)) for kind, at in stores.items()
    ]
    rates = session.race(f"Save of patch {step} of a recipe", contenders, size_of(weights) / 1e9)
    for contender in contenders:
        contender.prepare()
    for kind in stores:
        ratio = rates.over("compressed, no base", f"patch, {kind}")
        session.target(f"save of patch {step} over compressed, {kind}", ratio, at_least=1)


def _race_loads(session: Session, weights: Tensors, stores: dict[str, Store], alone: Store) -> None:
    alone.save(last := str(MOST_PATCHES), weights)
    check = partial(require_equal, weights)
    contenders = [Contender("compressed, no patch", partial(alone.load, last), verify=check)]
    for kind, store in stores.items():
        contenders.append(
            Contender(f"{last} patches, {kind}", partial(store.load, last), verify=check)
        )
    held, store = stores["raw"].load(last), stores["raw"]
    contenders.append(
        Contender(
            "incremental, one step",
            partial(store.load, last, into=held, incremental=True),
            partial(store.load, str(MOST_PATCHES - 1), into=held),
            check,
        )
    )
    rates = session.race("Warm load of the longest recipe", contenders, size_of(weights) / 1e9)
    alone.delete(last)
    for kind in stores:
        ratio = rates.over("compressed, no patch", f"{last} patches, {kind}")
        session.target(f"load of the longest recipe over compressed, {kind}", ratio, at_least=0.5)


def _follow(session: Session, folder: Path, store: Store) -> None:
    rows = []
    with s3.running() as server, proxy.running(server) as (endpoint, traffic):
        settings = s3.environment(endpoint) | {"CASSTORE_CACHE_DIR": str(folder / "cache")}
        with patch.dict(os.environ, settings):
            for step in (1, MOST_PATCHES, MOST_PATCHES + 1):
                store.push(location := "s3://stores/run", str(step))
                os.environ["CASSTORE_CACHE_DIR"] = str(folder / f"follower{step}")
                follower, held = Store(location, read_only=True), store.load(str(step - 1))
                traffic()
                follower.load(str(step), into=held, incremental=True)
                rows.append({"step": str(step), "share": traffic().bytes / size_of(held)})
                require_equal(store.load(str(step)), held)
    session.report("What a follower's step moves through a bucket, of the raw bytes", rows)
    session.target("a follower's step", max(row["share"] for row in rows), at_most=0.01)


def fast(session: Session, folder: Path) -> None:
    """Weights and Adam's moments at a learning rate of 2e-5, as in an ordinary fine-tune."""
    training, stores = FineTune(2e-5, tiny=session.quick), _stores(folder / "fast")
    parts: dict[str, Callable[[], Tensors]] = {
        "bf16 weights": training.bf16,
        "fp32 weights": training.masters,
        "moments": training.moments,
    }
    packed = stores["zstd"]
    rows = {
        part: {"part": part, "alone": _growth(packed, part, now())} for part, now in parts.items()
    }
    stores["raw"].save("moments", training.moments())
    for done, apart in itertools.pairwise((0, 1, _APART)):
        training.train(apart - done)
        for part, now in parts.items():
            rows[part][f"{apart} apart"] = _growth(packed, "later", now(), part)
            packed.delete("later")
            packed.gc()
    session.report(
        "Patches at 2e-5 in a zstd store, as shares of the raw bytes", list(rows.values())
    )
    for part, most in (("bf16 weights", 0.09), ("fp32 weights", 0.55)):
        session.target(f"{part}, 12 steps at 2e-5", rows[part][f"{_APART} apart"], at_most=most)
    moments = training.moments()
    for kind, store in stores.items():
        contenders = [_saving(f"base={base}", store, moments, base) for base in (None, "moments")]
        rates = session.race(f"Save of Adam's moments, {kind}", contenders, size_of(moments) / 1e9)
        ratio = rates.over("base=moments", "base=None")
        session.target(f"time to save moments with base=, {kind}", ratio, at_most=1.15)


def archived(session: Session, folder: Path) -> None:
    """Ten checkpoints of that fine-tune. `archive_keys` keeps the moments of the last two."""
    training, files = FineTune(2e-5, tiny=session.quick), 0
    options = {
        "casstore, all ten resumable": {},
        "casstore, eight without their optimizer (drops data)": {
            "keep_last": 2,
            "keep_every": 1,
            "archive_keys": ["model"],
        },
    }
    stores = {
        label: Store(folder / f"run{n}", compression="zstd") for n, label in enumerate(options)
    }
    runs = {
        label: Checkpoints(stores[label], "run", deltas=True, **options[label]) for label in stores
    }
    for step in range(10):
        training.train(_APART if step else 0)
        state = {"model": training.masters(), "optimizer": training.moments()}
        files += sum(map(size_of, state.values()))
        for each in runs.values():
            with each:
                each.save(step, state)
    sizes = {label: stored_bytes(Path(store.location)) for label, store in stores.items()}
    rows = [{"name": name, "GB": size / 1e9} for name, size in ({"files": files} | sizes).items()]
    session.report(f"Disk for ten checkpoints with AdamW, {_APART} steps apart", rows, unit="GB")
    session.target("ten archived steps over ten files", [*sizes.values()][-1] / files, at_most=0.3)
    check = partial(require_equal, state["model"])
    loads = [
        Contender(label, each.resume, verify=lambda resumed: check(resumed[1]["model"]))
        for label, each in runs.items()
    ]
    session.race("Warm resume of the tenth", loads, files / 10 / 1e9)
    for store in stores.values():
        remove(Path(store.location))
