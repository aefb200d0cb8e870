"""Time and memory for a checkpoint, and for one of ten times the size."""

import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from bench import checkpoints
from bench.harness import Session
from bench.isolation import isolated

_SAVERS = ("casstore", "safetensors")
_LOADERS = ("casstore", "safetensors, mmap and clone")


def _measure(session: Session, folder: Path, layers: int) -> dict[str, dict[str, float]]:
    file = checkpoints.write_random_model(folder / "random", layers, 64 if session.quick else 1024)
    size, found = file.stat().st_size, {}
    for work, names, make in (
        ("save", _SAVERS, checkpoints.saving),
        ("warm load", _LOADERS, partial(checkpoints.loading, cold=False)),
    ):
        with isolated([partial(make, name, file, folder) for name in names], size) as contenders:
            for name, samples in session.sample(work, contenders).items():
                peak = max(sample.peak_bytes or 0 for sample in samples)
                found[f"{work}, {name}"] = {
                    "MB": size / 1e6,
                    "ms": 1e3 * statistics.median(sample.seconds for sample in samples),
                    "extra MiB": round(max(0, peak - (0 if work == "save" else size)) / 2**20),
                }
    return found


def run(session: Session, folder: Path) -> None:
    sizes = []
    for layers in (6, 60):
        with tempfile.TemporaryDirectory(dir=folder) as own:
            sizes.append(_measure(session, Path(own), layers))
    rows: list[dict[str, Any]] = []
    for work, large in sizes[1].items():
        rows.append({"work": work})
        for column in ("ms", "extra MiB"):
            rows[-1] |= {
                f"{at['MB']:,.1f} MB, {column}": at[column] for at in (sizes[0][work], large)
            }
        rows[-1]["growth in time"] = large["ms"] / sizes[0][work]["ms"]
    session.report("Cost at ten times the bytes", rows)
