"""How costs grow from 10,000 names to 100,000."""

import itertools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench.harness import Session
from casstore import Store

_CHUNKED_EVERY = 10


def _name(number: int) -> str:
    return f"run/{number}"  # all in one folder, which is the hard case


def _value(number: int) -> dict[str, object]:
    size = 20_000 if number % _CHUNKED_EVERY == 0 else 256
    return {"step": number, "weights": np.full(size, number, np.float32)}


def _fill(folder: Path, count: int) -> Store:
    quick_store = Store(folder, durable=False)
    for number in range(count):
        quick_store.save(_name(number), _value(number))
    return Store(folder)


def run(session: Session, folder: Path) -> None:
    counts = (50, 500) if session.quick else (10_000, 100_000)
    stores = [_fill(folder / str(count), count) for count in counts]
    os.sync()
    random, fresh = np.random.default_rng(0), itertools.count(10**6, _CHUNKED_EVERY)

    def any_name(count: int) -> str:
        return _name(int(random.integers(count)))

    def collect(store: Store, count: int) -> None:
        store.save("garbage", _value(next(fresh)))
        store.delete("garbage")
        if not store.gc().removed_chunks:
            raise AssertionError("gc removed nothing")

    works: dict[str, tuple[Callable[[Store, int], object], int]] = {
        "load": (lambda store, count: store.load(any_name(count)), 100),
        "save": (lambda store, count: store.save(any_name(count), _value(next(fresh))), 20),
        "names": (lambda store, _: store.names(), 1),
        "check": (lambda store, _: store.check(), 1),
        "gc": (collect, 1),
    }
    rows = []
    for title, (work, calls) in works.items():
        times: tuple[list[float], ...] = ([], [])
        for _ in range(session.rounds * calls):
            for store, count, taken in zip(stores, counts, times, strict=True):
                start = time.perf_counter()
                work(store, count)
                taken.append(1e3 * (time.perf_counter() - start))
        small, large = map(statistics.median, times)
        sizes = {f"{counts[0]:,} names, ms": small, f"{counts[1]:,} names, ms": large}
        rows.append({"work": title, **sizes, "growth": large / small})
    session.report("Cost at ten times the names", rows)
