"""The machine's own limits: the hash, memory, the page cache and the disk."""

from functools import partial
from pathlib import Path

import numpy as np

from bench import limits
from bench.harness import Contender, Session, fsync
from casstore._runtime.process import usable_cores


def _copy(data: np.ndarray, out: np.ndarray, threads: int) -> np.ndarray:
    limits.in_pieces(lambda at: np.copyto(out[at], data[at]), data.size, threads)
    return out


def _copy_to_fresh(data: np.ndarray, threads: int) -> np.ndarray:
    return _copy(data, limits.huge_pages(data.size), threads)


def run(session: Session, folder: Path) -> None:
    size = 2 * limits.PIECE if session.quick else 512 << 20
    data, out, file = limits.noise(size), limits.noise(size), folder / "file"
    data.tofile(file)
    fsync(file)
    contenders = []
    for threads in sorted({1, usable_cores()}):
        on = "1 core" if threads == 1 else f"{threads} cores"
        contenders += [
            limits.hashing(f"BLAKE3, {on}", data, threads),
            Contender(f"memcpy, {on}", partial(_copy, data, out, threads)),
            Contender(f"memcpy to fresh huge pages, {on}", partial(_copy_to_fresh, data, threads)),
            limits.reading(f"page cache, {on}", file, threads, cold=False),
        ]
    session.race("The machine's memory and hash", contenders, size / 1e9)

    contenders, threads = [], limits.DISK_THREADS
    for direct in (True, False) if limits.takes_direct_io(folder) else (False,):
        how = "O_DIRECT" if direct else "through the page cache"
        contenders += [
            limits.reading(f"read, {how}", file, threads, cold=True, direct=direct),
            limits.writing(f"write and fsync, {how}", data, folder / "out", threads, direct=direct),
        ]
    session.race(f"The machine's disk, on {threads} threads", contenders, size / 1e9)
