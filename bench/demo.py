"""Stores a real model twice, with one layer changed, and then as the steps of a run."""

import argparse
import re
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from bench import models
from casstore import ENGINE, CasStoreError, DeviceError, Store
from casstore._repository.objects.sources import Source
from casstore._values.tree.flattening import Flattened
from casstore.checkpoints import Checkpoints
from casstore.interop import import_file
from casstore.interop._import import read_path

_STEPS, _LEARNING_RATE = 5, 1e-6


def read_arrays(value: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """Every array below `value`, by its path."""
    if isinstance(value, dict | list | tuple):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        return {at: a for key, v in children for at, a in read_arrays(v, (*path, key)).items()}
    is_array = isinstance(value, Source) or (hasattr(value, "dtype") and not np.isscalar(value))
    return {path: value} if is_array else {}


def bits(array: Any) -> bytes:
    """The content of an array, or of a tensor in the original file, without the store."""
    source = array if isinstance(array, Source) else Flattened.of(array).sources.popitem()[1]
    out = np.empty(source.spec.nbytes, np.uint8)
    if out.size:
        source.read_into(out, 0)
    return out.tobytes()


def change_one_layer(arrays: dict[tuple[Any, ...], Any]) -> str:
    """Flip the lowest bit of every number in the last numbered layer, or else the last tensor."""
    names = {path: ".".join(map(str, path)) for path in arrays}
    layers = [found[0] for name in names.values() if (found := re.match(r".*?\.\d+\.", name))]
    layer = max(layers, key=lambda name: (len(name), name), default=list(names.values())[-1])
    for path, array in arrays.items():
        if names[path].startswith(layer):
            array.reshape(-1).view(np.uint8)[:: array.itemsize] ^= 1
    return layer.rstrip(".") or "the array"


def timed(label: str, nbytes: int, work: Callable[[], Any]) -> Any:
    start = time.perf_counter()
    result = work()
    elapsed = time.perf_counter() - start
    print(f"  {label:<34}{elapsed * 1e3:8.0f} ms {nbytes / elapsed / 1e9:7.2f} GB/s")
    return result


def pick_device(store: Store) -> str | None:
    store.save("warm-up", np.zeros(1 << 20, np.uint8))
    try:
        store.load("warm-up", device="cuda:0")  # also keeps CUDA's start out of the timings
    except DeviceError:
        return None
    finally:
        store.delete("warm-up")
        store.gc()
    return "cuda:0"


def demonstrate(path: Path, store: Store) -> None:
    originals = {at: bits(array) for at, array in read_arrays(read_path(path).value).items()}
    if not originals:
        raise ValueError(f"{path} holds no tensors")
    nbytes, device = sum(map(len, originals.values())), pick_device(store)
    print(f"{len(originals)} tensors, {nbytes / 1e6:.1f} MB, on the {ENGINE} engine")
    print("Saves are durable and compressed with zstd, and loads are checked\n")

    timed("import v1", nbytes, lambda: import_file(store, "model/v1", path))
    second = store.load("model/v1", framework="numpy")
    layer = change_one_layer(read_arrays(second))
    timed("save v2", nbytes, lambda: store.save("model/v2", second))
    changed = {at: array.tobytes() for at, array in read_arrays(second).items()}

    for name, expected in (("model/v1", originals), ("model/v2", changed)):
        label = f"load {name[-2:]} to {device or 'the host'}"
        loaded = timed(label, nbytes, partial(store.load, name, device=device))
        if {at: bits(array) for at, array in read_arrays(loaded).items()} != expected:
            raise SystemExit(f"{name} did not come back as it was saved")

    stats = store.stats()
    print(f"\nBoth came back bit for bit. They differ in {layer}.\n")
    for label, amount in (
        ("both versions", stats.logical_bytes),
        ("saved by dedup", stats.dedup_saved_bytes),
        ("saved by compression", stats.compression_saved_bytes),
        ("on disk", stats.stored_bytes),
    ):
        print(f"  {label:<34}{amount / 1e6:8.1f} MB {amount / stats.logical_bytes:7.0%}")


def show_a_run(store: Store) -> None:
    """Checkpoint bf16 weights while every fp32 master weight moves, as it does under Adam."""
    chance, arrays = (
        np.random.default_rng(0),
        read_arrays(store.load("model/v1", framework="numpy")),
    )
    floats = {str(at): a for at, a in arrays.items() if "float" in a.dtype.name and a.ndim}
    if not floats:
        return
    # Published weights may be bf16 exactly, which those of a live run are not.
    masters = {
        key: a * chance.uniform(0.996, 1.004, a.shape).astype("f4") for key, a in floats.items()
    }
    print(f"\nA run in bf16, with simulated steps at a learning rate of {_LEARNING_RATE}\n")
    with Checkpoints(store, "run", deltas=True) as run:
        for step in range(_STEPS):
            before = store.stats().stored_bytes
            for each in masters.values():
                each += (chance.random(each.shape, np.float32) - 0.5) * _LEARNING_RATE
            weights = {key: each.astype(ml_dtypes.bfloat16) for key, each in masters.items()}
            nbytes = run.save(step, weights).result().nbytes
            added = store.stats().stored_bytes - before
            print(f"  {f'step {step} adds':<34}{added / 1e6:8.2f} MB {added / nbytes:7.1%}")
        if any(bits(each) != bits(weights[key]) for key, each in run.load(step).items()):
            raise SystemExit(f"step {step} did not come back as it was saved")
    print("\nThe last step came back bit for bit.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.demo", description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help=f"instead of {models.MINI_LM}")
    path = parser.parse_args().file
    print(path or models.MINI_LM)
    try:
        # Not in /tmp, which is often memory.
        with tempfile.TemporaryDirectory(prefix=".demo-", dir=".") as folder:
            store = Store(folder, compression="zstd")
            demonstrate(path or models.fetch(models.MINI_LM), store)
            show_a_run(store)
    except (CasStoreError, OSError, ValueError) as error:
        sys.exit(f"demo: {error}")


if __name__ == "__main__":
    main()
