"""What the machine can do with no format in the way."""

import mmap
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from blake3 import blake3

from bench.harness import Contender, evict, fsync, warm

PIECE = 8 << 20
DISK_THREADS = 8


def huge_pages(size: int) -> np.ndarray:
    """Untouched, and aligned as `O_DIRECT` needs."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def freshen(size: int) -> None:
    """Make the next pages that the kernel hands out ones that no hypervisor has taken back."""
    huge_pages(size)[:: mmap.PAGESIZE] = 1


def noise(size: int) -> np.ndarray:
    data = huge_pages(size)
    piece = np.frombuffer(np.random.default_rng(0).bytes(PIECE), np.uint8)
    for number, start in enumerate(range(0, size, PIECE)):
        np.bitwise_xor(piece[: size - start], number % 256, out=data[start : start + PIECE])
    return data


def in_pieces(work: Callable[[slice], object], size: int, threads: int) -> None:
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, [slice(at, at + PIECE) for at in range(0, size, PIECE)]))


def takes_direct_io(folder: Path) -> bool:
    try:
        os.close(os.open(folder / "probe", os.O_WRONLY | os.O_CREAT | os.O_DIRECT))
    except OSError:
        return False
    return True


def hashing(name: str, data: np.ndarray, threads: int) -> Contender:
    return Contender(
        name, lambda: in_pieces(lambda at: blake3(data[at].data).digest(), data.size, threads)
    )


def reading(name: str, file: Path, threads: int, *, cold: bool, direct: bool = False) -> Contender:
    """Into memory that is there already."""
    size = file.stat().st_size
    out = noise(size + -size % PIECE)

    def read() -> None:
        fd = os.open(file, os.O_RDONLY | (os.O_DIRECT if direct else 0))
        try:
            in_pieces(lambda at: os.preadv(fd, [out[at]], at.start), size, threads)
        finally:
            os.close(fd)

    def verify(_: None) -> None:
        if not np.array_equal(out[:size], np.memmap(file, mode="r")):
            raise AssertionError("the file was not read")

    return Contender(name, read, lambda: (evict if cold else warm)(file), verify)


def writing(name: str, data: np.ndarray, folder: Path, threads: int, *, direct: bool) -> Contender:
    """A synced file for each piece."""

    def write_piece(at: slice) -> None:
        flags = os.O_WRONLY | os.O_CREAT | (os.O_DIRECT if direct else 0)
        with open(os.open(folder / str(at.start), flags), "wb", buffering=0) as file:
            if file.write(data[at]) != data[at].size:
                raise OSError("a short write")
            os.fsync(file.fileno())

    def write() -> None:
        in_pieces(write_piece, data.size, threads)
        fsync(folder)

    def clear() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        os.sync()

    return Contender(name, write, clear)
