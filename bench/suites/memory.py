"""Peak memory beyond the arrays themselves, for a 3 GiB tensor and a 3 GiB stream."""

import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.contenders import memory_status, reset_peak
from bench.harness import Session
from casstore import Store
from casstore.interop import export_file, export_model, import_file

MIB = 1 << 20


def _pieces(size: int) -> Iterator[np.ndarray]:
    """Like weights, and all different, so that nothing is deduplicated."""
    piece = np.random.default_rng(0).standard_normal(MIB // 4, np.float32)
    for number in range(size // MIB):
        piece[0] = number
        yield piece


def _tensor(size: int) -> np.ndarray:
    tensor = np.empty((size // MIB, MIB // 4), np.float32)
    for row, piece in zip(tensor, _pieces(size), strict=True):
        row[:] = piece
    return tensor


def _measure(work: str, folder: Path, compression: Any, size: int) -> float:
    """Runs in a fresh process, so that no earlier work's buffers hide in the baseline."""
    store = Store(folder / "store", compression=compression)
    tensor = _tensor(size) if work.startswith("save") else None
    if work == "save, sparse patch":
        tensor[:, ::7] += 1e-6
    elif work == "save, dense patch":
        tensor *= 1.0001
    exported = folder / "tensor.safetensors"
    served = partial(export_model, store, "imported", folder / "model", config={}, replace=True)
    steps: dict[str, Callable[[], object]] = {
        "save": lambda: store.save("tensor", tensor),
        "load": lambda: store.load("tensor"),
        "save, sparse patch": lambda: store.save("patched", tensor, base="tensor"),
        "load, sparse patch": lambda: store.load("patched"),
        "save, dense patch": lambda: store.save("patched", tensor, base="tensor"),
        "export": lambda: export_file(store, "tensor", exported),
        "import": lambda: import_file(store, "imported", exported),
        "export_model": served,
        "export_model, cast": partial(served, dtype="bfloat16"),
        "save, strided": lambda: store.save("tensor", tensor[::-1, ::-1]),
        "put_stream": lambda: store.put_stream(_pieces(size)),
        "stream": lambda: sum(map(len, store.stream(store.digests()[0]))),
        "save_file": lambda: store.save_file("file", map(np.negative, _pieces(size))),
        "open": lambda: sum(map(len, iter(partial(store.open("file").read, MIB), b""))),
    }
    before = reset_peak()
    steps[work]()
    return (memory_status("VmHWM") - before - (size if work.startswith("load") else 0)) / MIB


def run(session: Session, folder: Path) -> None:
    size = 32 * MIB if session.quick else 3 << 30
    works = ["save", "load", "save, sparse patch", "load, sparse patch", "save, dense patch"]
    works += ["export", "import", "export_model", "export_model, cast"]
    works += ["save, strided", "put_stream", "stream", "save_file", "open"]
    rows: list[dict[str, Any]] = [{"work": work} for work in works]
    spawn = multiprocessing.get_context("spawn")
    for compression in (None, "zstd"):
        with (
            tempfile.TemporaryDirectory(dir=folder) as own,
            ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
        ):
            for row in rows:
                peak = pool.submit(_measure, row["work"], Path(own), compression, size)
                row[f"{compression or 'raw'}, MiB"] = peak.result()
    session.report(f"Peak memory beyond the arrays, for {size // MIB:,} MiB", rows)
