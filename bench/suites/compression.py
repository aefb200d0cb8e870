"""Compressed weights: their size, and the speed of saving and loading them beside Blosc2."""

import json
import mmap
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import blosc2
import ml_dtypes
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from bench import models
from bench.harness import Contender, Session, fsync, stored_bytes, warm
from bench.isolation import isolated
from bench.tensors import remove
from casstore import Store
from casstore._runtime.process import usable_cores

Arrays = dict[str, NDArray[Any]]

MODELS = {"bf16": (models.SMOL_LM, 0.675), "fp32": (models.GPT2, 0.845)}
"""With the share of its raw size that each is to fit in."""

_PIECE_BYTES = 8 << 20
_BLOCK_BYTES = 1 << 20

blosc2.set_releasegil(True)


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def _pieces(arrays: Arrays) -> list[tuple[NDArray[np.uint8], int]]:
    return [
        (_bytes_of(array)[at : at + _PIECE_BYTES], array.itemsize)
        for array in arrays.values()
        for at in range(0, array.nbytes, _PIECE_BYTES)
    ]


class Blosc2:
    """The fastest use found: bare chunks in one file, decoded from a mapping into the arrays.

    Either `workers` Python threads take a piece each, or `threads` of Blosc2's share each piece.
    """

    def __init__(self, workers: int, threads: int) -> None:
        self._workers = workers
        self._threads = threads

    def save(self, arrays: Arrays, path: Path) -> None:
        writing = threading.Lock()

        def write(piece: NDArray[np.uint8], item_bytes: int) -> tuple[int, int]:
            chunk = blosc2.compress2(
                piece,
                codec=blosc2.Codec.ZSTD,
                clevel=1,
                filters=[blosc2.Filter.SHUFFLE],
                typesize=item_bytes,
                blocksize=_BLOCK_BYTES,
                nthreads=self._threads,
            )
            with writing:
                return file.tell(), file.write(chunk)

        with path.open("wb") as file, ThreadPoolExecutor(self._workers) as pool:
            places = list(pool.map(lambda piece: write(*piece), _pieces(arrays)))
            specs = {key: (array.shape, array.dtype.name) for key, array in arrays.items()}
            size = file.write(json.dumps([specs, places]).encode())
            file.write(size.to_bytes(8, "little"))
        fsync(path)

    def load(self, path: Path) -> Arrays:
        with path.open("rb") as file:
            data = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        specs, places = json.loads(bytes(data[-8 - int.from_bytes(data[-8:], "little") : -8]))
        arrays = {key: np.empty(*spec) for key, spec in specs.items()}

        def read(place: list[int], piece: tuple[NDArray[np.uint8], int]) -> None:
            blosc2.decompress2(data[place[0] :][: place[1]], piece[0], nthreads=self._threads)

        with ThreadPoolExecutor(self._workers) as pool:
            list(pool.map(read, places, _pieces(arrays)))
        return arrays


def _save_containers(arrays: Arrays, folder: Path) -> None:
    """The use that Blosc2 documents for tensors."""
    folder.mkdir()
    for key, array in arrays.items():
        cparams = {"codec": blosc2.Codec.ZSTD, "clevel": 1, "nthreads": usable_cores()}
        path = folder / f"{key}.bl2"
        blosc2.save_tensor(array.view(f"u{array.itemsize}"), str(path), cparams=cparams)
    for path in folder.iterdir():
        fsync(path)


def _load_containers(folder: Path) -> Arrays:
    return {path.stem: blosc2.load_tensor(str(path)) for path in folder.iterdir()}


def _save_store(arrays: Arrays, path: Path) -> None:
    Store(path, compression="zstd").save("model", arrays)


def _load_store(path: Path, *, verify: bool = True) -> Any:
    return Store(path, verify=verify).load("model")


_POOLED, _THREADED = Blosc2(usable_cores(), 1), Blosc2(1, usable_cores())
WAYS: dict[str, tuple[Callable[[Arrays, Path], None], Callable[[Path], Arrays]]] = {
    "casstore": (_save_store, _load_store),
    "Blosc2 chunks, a pool of threads": (_POOLED.save, _POOLED.load),
    "Blosc2 chunks, its own threads": (_THREADED.save, _THREADED.load),
    "Blosc2 save_tensor": (_save_containers, _load_containers),
}


def _require_equal(original: Path, found: Arrays) -> None:
    for key, array in safetensors.numpy.load_file(original).items():
        same_bytes = np.array_equal(_bytes_of(found[key]), _bytes_of(array))
        if found[key].shape != array.shape or not same_bytes:
            raise AssertionError(f"{key} differs")


def _saving(name: str, original: Path, folder: Path) -> Contender:
    arrays, path = safetensors.numpy.load_file(original), folder / name
    return Contender(name, partial(WAYS[name][0], arrays, path), partial(remove, path))


def _loading(name: str, original: Path, folder: Path) -> Contender:
    path, verify = folder / name, partial(_require_equal, original)
    return Contender(name, partial(WAYS[name][1], path), partial(warm, path), verify)


def _loading_unchecked(original: Path, folder: Path) -> Contender:
    load = partial(_load_store, folder / "casstore", verify=False)
    return Contender("casstore, verify=False", load, verify=partial(_require_equal, original))


def _compare(session: Session, kind: str, label: str, original: Path, folder: Path) -> None:
    size = sum(array.nbytes for array in safetensors.numpy.load_file(original).values())
    savers = [partial(_saving, name, original, folder) for name in WAYS]
    loaders = [partial(_loading, name, original, folder) for name in WAYS]
    loaders.insert(1, partial(_loading_unchecked, original, folder))
    for work, makers in {"save": savers, "load": loaders}.items():
        with isolated(makers, 2 * size) as contenders:
            rates = session.race(f"Compressed {work}: {label}", contenders, size / 1e9)
        title, aim = f"{label}: compressed {work}, over Blosc2", 1.3 if work == "load" else 1
        session.target(title, rates.over_best_peer(), at_least=aim)
    shares = {name: stored_bytes(folder / name) / size for name in WAYS}
    rows = [{"name": name, "share of raw": share} for name, share in shares.items()]
    session.report(f"Compressed size: {label}", rows)
    session.target(f"{label}: compressed size", shares["casstore"], at_most=MODELS[kind][1])


def run(session: Session, folder: Path) -> None:
    session.note_versions("blosc2", "zstandard")
    if session.quick:
        normal = np.random.default_rng(0).standard_normal((2048, 1024), np.float32) * 0.02
        safetensors.numpy.save_file({"w": normal.astype(ml_dtypes.bfloat16)}, folder / "random")
        _compare(session, "bf16", "random bf16 weights", folder / "random", folder)
        return
    for kind, (model, _) in MODELS.items():
        _compare(session, kind, f"{Path(model).name} ({kind})", models.fetch(model), folder)
