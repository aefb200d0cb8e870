"""How late a timer of 1 ms fires while the same loop saves or loads 2 GiB."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from bench import limits
from bench.harness import Session, fsync
from casstore import AsyncStore

_TICK = 0.001
_TENSORS = 256


async def _watch(work: Callable[[], Awaitable[Any]], delays: list[float]) -> Any:
    running = asyncio.ensure_future(work())
    while not running.done():
        due = time.perf_counter() + _TICK
        await asyncio.sleep(_TICK)
        delays.append(1e3 * (time.perf_counter() - due))
    return running.result()


async def _measure(session: Session, folder: Path, size: int) -> dict[str, list[float]]:
    tensors = dict(enumerate(limits.noise(size).view(np.int32).reshape(_TENSORS, -1)))
    tensors = {f"layer.{number}": tensor for number, tensor in tensors.items()}
    store, file = AsyncStore(folder / "store"), folder / "model.safetensors"

    def save_file() -> None:
        safetensors.numpy.save_file(tensors, file)
        fsync(file)

    works = {
        "nothing else to do": partial(asyncio.sleep, 0.01 if session.quick else 0.5),
        "casstore, save": partial(store.save, "model", tensors),
        "casstore, load": partial(store.load, "model"),
        "safetensors on a thread, save": partial(asyncio.to_thread, save_file),
        "safetensors on a thread, load": partial(
            asyncio.to_thread, safetensors.numpy.load_file, file
        ),
    }
    delays: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(min(3, session.rounds)):
        for name, work in works.items():
            limits.freshen(2 * size)
            found = await _watch(work, delays[name])
            if name.endswith("load") and not all(
                np.array_equal(found.pop(key), tensor) for key, tensor in tensors.items()
            ):
                raise AssertionError(f"{name} gave other tensors")
        await store.delete("model")
        await store.gc()
    return delays


def run(session: Session, folder: Path) -> None:
    size = 16 << 20 if session.quick else 2 << 30
    rows = []
    for name, delays in asyncio.run(_measure(session, folder, size)).items():
        median, tail = np.percentile(delays, [50, 99]).tolist()
        rows.append({"during": name, "median ms": median, "99% ms": tail, "most ms": max(delays)})
        if name.startswith("casstore"):
            session.target(f"p99 delay of the loop in ms, {name}", tail, at_most=10)
    session.report(f"Delay of the event loop, with {size >> 20:,} MiB", rows)
