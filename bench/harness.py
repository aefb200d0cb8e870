"""Runs contenders in turn, checks their results, and reports medians and paired ratios."""

import json
import math
import os
import platform
import statistics
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.contenders import Contender, Sample
from casstore import ENGINE
from casstore._runtime.mounts import mount_of
from casstore._runtime.page_cache import cached_bytes
from casstore._runtime.process import usable_cores

__all__ = ["Contender", "Rates", "Session", "evict", "fsync", "stored_bytes", "warm"]


class Ratio(NamedTuple):
    """The median of the rounds' own ratios, in which the machine's slow spells cancel out."""

    median: float
    low: float
    high: float
    """With `low`, the quartiles."""

    @classmethod
    def of(cls, ours: Sequence[float], theirs: Sequence[float]) -> "Ratio":
        ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
        return cls(*map(float, np.quantile(ratios, [0.5, 0.25, 0.75])))


class Rates(dict[str, float]):
    """Each contender's median rate."""

    def __init__(self, rounds: dict[str, list[float]]) -> None:
        super().__init__({name: statistics.median(found) for name, found in rounds.items()})
        self._rounds = rounds

    def over(self, theirs: str, ours: str = "casstore") -> Ratio:
        return Ratio.of(self._rounds[ours], self._rounds[theirs])

    def over_best_peer(self, ours: str = "casstore", without: str | None = None) -> Ratio:
        peers = [name for name in self if _is_peer(name) and not (without and without in name)]
        return self.over(max(peers, key=self.__getitem__), ours)


@dataclass
class Session:
    folder: Path
    rounds: int
    quick: bool
    json_path: Path | None
    models: Sequence[str] = ()
    """What `--model` named."""
    machine: dict[str, Any] = field(default_factory=dict)
    results: list[dict[str, Any]] = field(default_factory=list)
    targets: list[dict[str, Any]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    unfinished: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """The seconds of each run of the race in progress, which a run that is cut off leaves."""

    def __post_init__(self) -> None:
        self.note(
            cpu=_cpu_name(),
            cores=usable_cores(),
            engine=ENGINE,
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
        contenders: Sequence[Contender],
        amount: float,
        unit: str = "GB/s",
        *,
        warm_up: bool = True,
        rounds: int | None = None,
        seconds: float = math.inf,
        columns: Callable[[str], dict[str, Any]] = lambda _: {},
    ) -> Rates:
        """Report, and give each contender's median rate, which is `amount` over a time.

        `columns` gives more of a contender's row, by its name, once the race is over.
        """
        samples = self.sample(title, contenders, warm_up=warm_up, rounds=rounds, seconds=seconds)
        rates = {name: [amount / each.seconds for each in taken] for name, taken in samples.items()}
        medians = Rates(rates)
        rows = []
        for name, found in rates.items():
            rows.append({"name": name, unit: medians[name], "min": min(found), "max": max(found)})
            if contenders[0].name in medians:
                ratio = medians.over(name, contenders[0].name)
                rows[-1] |= {"first / this": ratio.median, "quartiles": _spread(ratio)}
            if None not in (peaks := [each.peak_bytes for each in samples[name]]):
                rows[-1]["peak MiB"] = round(max(peaks) / 2**20)
            rows[-1] |= columns(name)
        self.report(title, rows, unit=unit)
        return medians

    def sample(
        self,
        title: str,
        contenders: Sequence[Contender],
        *,
        warm_up: bool = True,
        rounds: int | None = None,
        seconds: float = math.inf,
    ) -> dict[str, list[Sample]]:
        """Run the contenders in turn. One that fails is recorded as a failure, and left out.

        After the first round, none starts that is unlikely to end within `seconds`.
        """
        start = time.monotonic()
        samples: dict[str, list[Sample]] = {contender.name: [] for contender in contenders}
        for round_ in range(rounds or self.rounds):
            for contender in contenders:
                if contender.name not in samples:
                    continue
                try:
                    sample = contender.measure(warm_up=warm_up, verify=round_ == 0)
                    samples[contender.name].append(sample)
                except Exception:
                    del samples[contender.name]
                    self.fail(f"{title}: {contender.name}")
                times = {name: [each.seconds for each in taken] for name, taken in samples.items()}
                self.unfinished = {title: times}
                self.write_json()
            if (time.monotonic() - start) * (round_ + 2) / (round_ + 1) > seconds:
                break
        self.unfinished = {}
        return samples

    def report(self, title: str, rows: list[dict[str, Any]], *, unit: str | None = None) -> None:
        """With `unit`, that column is plotted, with the row's "min" and "max" if it has those."""
        self.results.append({"title": title, "unit": unit, "rows": rows})
        print_table(title, rows)
        self.write_json()

    def target(
        self, work: str, figure: float | Ratio, *, at_least: float = 0, at_most: float | None = None
    ) -> None:
        """Record a figure beside what is aimed at. A miss is reported, and is no failure."""
        aim = f"at least {at_least}" if at_most is None else f"at most {at_most}"
        spread = _spread(figure) if isinstance(figure, Ratio) else ""
        figure = figure.median if isinstance(figure, Ratio) else figure
        met = figure >= at_least if at_most is None else figure <= at_most
        self.targets.append(
            {"work": work, "figure": figure, "quartiles": spread, "target": aim, "met": bool(met)}
        )
        self.write_json()

    def fail(self, what: str) -> None:
        """Record the exception being handled, and carry on."""
        self.failures.append(what)
        print(f"\nFAILED {what}\n{traceback.format_exc(limit=-3)}", flush=True)
        self.write_json()

    def as_json(self) -> dict[str, Any]:
        parts = ("machine", "results", "targets", "failures", "unfinished")
        return {part: getattr(self, part) for part in parts}

    def write_json(self) -> None:
        if self.json_path is not None:
            self.json_path.parent.mkdir(parents=True, exist_ok=True)
            self.json_path.write_text(json.dumps(self.as_json(), indent=1) + "\n")


def _is_peer(name: str) -> bool:
    return not name.startswith(("casstore", "limit"))


def _spread(ratio: Ratio) -> str:
    return f"{ratio.low:.2f} to {ratio.high:.2f}"


def print_table(title: str, rows: list[dict[str, Any]]) -> None:
    table = [list(rows[0]), *([_cell(v) for v in row.values()] for row in rows)] if rows else []
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print(f"\n{title}")
    for name, *cells in table:
        print(f"  {name:<{widths[0]}}", *map(str.rjust, cells, widths[1:]), sep="  ", flush=True)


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


def stored_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in _files(path))


def evict(path: Path) -> None:
    """Drop a file, or all below a folder, from the page cache."""
    for file in _files(path):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def may_be_cached(path: Path) -> bool:
    """Whether any of it is in the page cache, or the kernel will not say."""
    for file in _files(path):
        with file.open("rb") as opened:
            if cached_bytes(opened.fileno(), 0, file.stat().st_size) != 0:
                return True
    return False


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
