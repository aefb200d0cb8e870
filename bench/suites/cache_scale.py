"""What a put into a full cache costs at 1,000 entries and at 100,000."""

import itertools
import os
import statistics
import time
from pathlib import Path

from bench.harness import Session
from casstore import Store
from casstore.cache import Cache

_VALUE = bytes(300)
_TURNS = 10


def run(session: Session, folder: Path) -> None:
    counts = (20, 200) if session.quick else (1_000, 100_000)
    fresh, caches = itertools.count(), []
    for count in counts:
        store = Store(folder / str(count), durable=False)
        Cache(store, "bench").put(next(fresh), _VALUE)
        [file] = Path(store.location).rglob("*.manifest")
        caches.append(Cache(store, "bench", max_bytes=count * file.stat().st_size))
        for _ in range(count - 1):
            caches[-1].put(next(fresh), _VALUE)
    # The first eviction lists all the entries. The larger cache would not do so again for 100,000
    # puts, so timing a tenth as many overstates its mean.
    times: tuple[list[float], ...] = ([], [])
    for _ in range(_TURNS):
        os.sync()  # otherwise only the small cache would evict files that are not on disk yet
        for cache, taken in zip(caches, times, strict=True):
            for key in itertools.islice(fresh, counts[1] // (10 * _TURNS)):
                start = time.perf_counter()
                cache.put(key, _VALUE)
                taken.append(1e6 * (time.perf_counter() - start))
    if [len(Store(folder / str(count)).names()) for count in counts] != list(counts):
        raise AssertionError("a cache did not keep to its size")
    rows = []
    for title, summary in (("median", statistics.median), ("mean", statistics.mean), ("max", max)):
        small, large = map(summary, times)
        sizes = {f"{counts[0]:,} entries": small, f"{counts[1]:,} entries": large}
        rows.append({"microseconds": title, **sizes, "growth": large / small})
    session.report("A put into a full cache, without syncs", rows)
