"""Runs contenders in turn, checks their results, and reports medians."""

import gc
import json
import os
import platform
import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from casstore._runtime.process import usable_cores
from casstore._storage.mounts import mount_of


def _nothing(*_: object) -> None:
    pass


@dataclass
class Contender:
    name: str
    run: Callable[[], Any]
    prepare: Callable[[], object] = _nothing
    """Untimed, before each run."""
    verify: Callable[[Any], object] = _nothing
    """Raises if the result of `run` is wrong."""


@dataclass
class Session:
    folder: Path
    rounds: int
    quick: bool
    json_path: Path | None
    machine: dict[str, Any] = field(default_factory=dict)
    results: list[dict[str, Any]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.note(
            cpu=_cpu_name(),
            cores=usable_cores(),
            kernel=platform.release(),
            python=platform.python_version(),
            file_system=mount_of(str(self.folder)).kind,
        )

    def note(self, **facts: object) -> None:
        self.machine |= facts
        print(", ".join(f"{fact}: {value}" for fact, value in facts.items()), flush=True)

    def note_versions(self, *packages: str) -> None:
        installed = {each.name.lower().replace("_", "-") for each in metadata.distributions()}
        self.note(**{name: metadata.version(name) for name in packages if name in installed})

    def race(
        self,
        title: str,
        contenders: list[Contender],
        amount: float,
        unit: str = "GB/s",
        *,
        warm_up: bool = True,
        rounds: int | None = None,
    ) -> None:
        """Each rate is `amount` over a time. Ratios are the first contender's rate over each."""
        times: dict[str, list[float]] = {contender.name: [] for contender in contenders}
        for round_ in range(rounds or self.rounds):
            for contender in contenders:
                if contender.name not in times:
                    continue
                try:
                    # Memory that has lain free is slow to touch, under some hypervisors very slow.
                    if warm_up:
                        _time(contender, verify=False)
                    times[contender.name].append(_time(contender, verify=round_ == 0))
                except Exception:
                    del times[contender.name]
                    self.fail(f"{title}: {contender.name}")
        rates = {name: [amount / each for each in taken] for name, taken in times.items()}
        rows = [
            {"name": name, unit: statistics.median(found), "min": min(found), "max": max(found)}
            for name, found in rates.items()
        ]
        if rows and rows[0]["name"] == contenders[0].name:
            first = statistics.median(rates[contenders[0].name])
            for row, found in zip(rows, rates.values(), strict=True):
                row["first / this"] = first / statistics.median(found)
        self.report(title, rows)

    def report(self, title: str, rows: list[dict[str, Any]]) -> None:
        self.results.append({"title": title, "rows": rows})
        table = [list(rows[0]), *([_cell(v) for v in row.values()] for row in rows)] if rows else []
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        print(f"\n{title}")
        for name, *cells in table:
            print(
                f"  {name:<{widths[0]}}", *map(str.rjust, cells, widths[1:]), sep="  ", flush=True
            )
        self.write_json()

    def fail(self, what: str) -> None:
        """Record the exception being handled, and carry on."""
        self.failures.append(what)
        print(f"\nFAILED {what}\n{traceback.format_exc(limit=-3)}", flush=True)
        self.write_json()

    def write_json(self) -> None:
        if self.json_path is not None:
            self.json_path.parent.mkdir(parents=True, exist_ok=True)
            report = {"machine": self.machine, "results": self.results, "failures": self.failures}
            self.json_path.write_text(json.dumps(report, indent=1) + "\n")


def _time(contender: Contender, *, verify: bool) -> float:
    contender.prepare()
    gc.disable()
    try:
        start = time.perf_counter()
        result = contender.run()
        elapsed = time.perf_counter() - start
    finally:
        gc.enable()
    if verify:
        contender.verify(result)
    return elapsed


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return str(value)


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def _files(path: Path) -> list[Path]:
    return [path] if path.is_file() else [each for each in path.rglob("*") if each.is_file()]


def evict(path: Path) -> None:
    """Drop a file, or all below a folder, from the page cache."""
    for file in _files(path):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(path: Path) -> None:
    buffer = bytearray(8 << 20)
    for file in _files(path):
        with file.open("rb", buffering=0) as opened:
            while opened.readinto(buffer):
                pass


def fsync(path: Path) -> None:
    """What makes a peer's file durable: the file and its folder."""
    for each in (path, path.parent):
        fd = os.open(each, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
