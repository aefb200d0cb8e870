"""What an import costs in a fresh interpreter, on top of NumPy and anyio."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from bench.harness import Session

_IMPORTS = {
    "casstore": "import casstore",
    "casstore.Store": "from casstore import Store",
    "casstore.AsyncStore": "from casstore import AsyncStore",
    **{peer: f"import {peer}" for peer in ("safetensors.numpy", "aiofiles", "diskcache")},
}
_PROGRAM = """
import time, numpy, anyio
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""


def _milliseconds(module: str) -> float:
    command = [sys.executable, "-c", _PROGRAM.format(_IMPORTS[module])]
    # An installed package has its bytecode.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return 1e3 * float(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=env))


def run(session: Session, folder: Path) -> None:
    session.note_versions("numpy", "anyio")
    times: dict[str, list[float]] = {module: [] for module in _IMPORTS}
    for _ in range(session.rounds + 1):
        for module, taken in times.items():
            taken.append(_milliseconds(module))
    rows = [
        {"name": module, "ms": statistics.median(taken), "min": min(taken), "max": max(taken)}
        for module, (_, *taken) in times.items()
    ]
    session.report("Import", rows, unit="ms")
    for row in rows[:2]:
        session.target(f"{_IMPORTS[row['name']]}, ms", row["ms"], at_most=50)
