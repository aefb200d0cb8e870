"""Files by name: streaming in and out against aiofiles, and the memory of a long listing."""

import asyncio
import multiprocessing
import os
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import aiofiles
import aiofiles.os
import numpy as np
import xxhash

from bench.contenders import memory_status, reset_peak
from bench.harness import Contender, Session, evict, fsync
from casstore import AsyncStore, Store
from casstore.cli import main

MIB = 1 << 20
PEER = "aiofiles with fsync"


def run(session: Session, folder: Path) -> None:
    streams(session, folder)
    listing(session, folder)


async def _arriving(data: bytes, step: int) -> AsyncIterator[bytes]:
    for start in range(0, len(data), step):
        yield data[start : start + step]


async def _write_with_aiofiles(path: Path, pieces: AsyncIterator[bytes]) -> None:
    """As atomic and durable as `save_file`, but nothing is hashed."""
    async with aiofiles.open(f"{path}.tmp", "wb") as file:
        async for piece in pieces:
            await file.write(piece)
        await file.flush()
        await asyncio.to_thread(os.fsync, file.fileno())
    await aiofiles.os.rename(f"{path}.tmp", path)
    await asyncio.to_thread(fsync, path)


async def _reads(opening: Any, step: int) -> AsyncIterator[bytes]:
    async with opening as file:
        while piece := await file.read(step):
            yield piece


async def _pieces(opening: Any) -> AsyncIterator[bytes]:
    async with opening as file:
        async for piece in file:
            yield piece


async def _consume(pieces: AsyncIterator[bytes], use: Callable[[bytes], object]) -> None:
    async for piece in pieces:
        use(piece)


def streams(session: Session, folder: Path) -> None:
    session.note_versions("aiofiles")
    data = np.random.default_rng(0).bytes(17 * MIB if session.quick else 1 << 30)
    store, path, size = AsyncStore(folder / "store"), folder / "plain", len(data) / 1e9

    def clear_store() -> None:
        shutil.rmtree(folder / "store" / "chunks", ignore_errors=True)  # or dedup would help
        os.sync()

    def clear_file() -> None:
        path.unlink(missing_ok=True)
        os.sync()

    def writer(
        name: str, step: int, write: Callable[[Any], Awaitable[Any]], clear: Any, read: Any
    ) -> Contender:
        def verify(_: object) -> None:
            if read() != data:
                raise AssertionError("the file differs")

        return Contender(name, lambda: asyncio.run(write(_arriving(data, step))), clear, verify)

    for step in (64 << 10, MIB):
        ours, load = partial(store.save_file, "f"), partial(store.sync.load, "f")
        contenders = [
            writer("casstore", step, ours, clear_store, load),
            writer(PEER, step, partial(_write_with_aiofiles, path), clear_file, path.read_bytes),
        ]
        title = f"Streaming a file in, in pieces of {step >> 10:,} KiB"
        rates = session.race(title, contenders, size)
        session.target(f"{title}, over {PEER}", rates.over(PEER), at_least=1)

    def reader(name: str, pieces: Callable[[], AsyncIterator[bytes]], prepare: Any) -> Contender:
        def verify(_: object) -> None:
            asyncio.run(_consume(pieces(), (hasher := xxhash.xxh3_128()).update))
            if hasher.digest() != xxhash.xxh3_128_digest(data):
                raise AssertionError("the file differs")

        return Contender(name, lambda: asyncio.run(_consume(pieces(), len)), prepare, verify)

    ways = {
        "casstore": lambda: _pieces(store.open("f")),
        "casstore, read(1 MiB)": lambda: _reads(store.open("f"), MIB),
        "aiofiles, read(1 MiB)": lambda: _reads(aiofiles.open(path, "rb"), MIB),
        "aiofiles, read(4 MiB)": lambda: _reads(aiofiles.open(path, "rb"), 4 * MIB),
    }
    for state, prepare in (("warm", lambda: None), ("cold", partial(evict, folder))):
        title = f"Streaming a file out, {state}"
        rates = session.race(title, [reader(*way, prepare) for way in ways.items()], size)
        session.target(f"{title}, over aiofiles", rates.over_best_peer(), at_least=1)


def _peak_of(verb: str, location: str) -> float:
    before = reset_peak()
    with open(os.devnull, "w") as out, redirect_stdout(out):
        if main([verb, location]):
            raise AssertionError(f"{verb} failed")
    return (memory_status("VmHWM") - before) / MIB


def listing(session: Session, folder: Path) -> None:
    count, store = 100 if session.quick else 200_000, Store(folder / "names", durable=False)
    for start in range(0, count, 10_000):
        store.save_many({f"uploads/{n}": b"x" for n in range(start, min(start + 10_000, count))})
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        peaks = {verb: pool.submit(_peak_of, verb, store.location) for verb in ("ls", "du")}
        rows = [{"command": verb, "MiB": peak.result()} for verb, peak in peaks.items()]
    session.report(f"Peak memory for {count:,} names in one folder, beyond the imports", rows)
