"""A bf16 checkpoint of up to 4 GiB, shaped like a language model, to and from one GPU.

What may hang or crash comes last: other projects' loaders, and then cuFile.
"""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from blake3 import blake3

from bench import gpu_peers
from bench.busy_thread import BusyThread
from bench.gpu_peers import GPU
from bench.gpu_workload import Trainer, drifted, language_model, measure_size
from bench.harness import Contender, Rates, Session, evict, may_be_cached, warm
from bench.tensors import Tensors, durable_savers, require_equal, size_of
from casstore import ENGINE, Store
from casstore._gpu import diagnosis, routes
from casstore._gpu.kernels import Kernels
from casstore._gpu.streams import copy_stream
from casstore._runtime.buffers import BUFFER_BYTES
from casstore.datasets import Dataset, save_dataset

PACKAGES = ("torch", "safetensors", "fastsafetensors", "instanttensor", "runai-model-streamer")
RACE_SECONDS, WARM_LOAD_SECONDS = 14, 32
"""A race that would take longer has fewer rounds."""
ALONE_SECONDS = 0.5
DRIFT = 0.01
BATCHES, BATCH_ITEMS = 16, 8

Loaders = dict[str, tuple[Callable[[], Tensors], Path]]
"""Each with the file or folder that it reads."""


def run(session: Session, folder: Path) -> None:
    if ENGINE == "python" and os.environ.get("CASSTORE_ENGINE") != "python":
        raise RuntimeError(
            "the native engine is missing, so these figures would be the Python engine's: put the "
            "wheel from `make wheel` in dist/, or set CASSTORE_ENGINE=python to measure that one"
        )
    session.note(**{finding.topic: finding.state for finding in diagnosis.examine()})
    session.note_versions(*PACKAGES)
    races = _Races(session, folder, language_model(measure_size(session, folder)))
    for race in (
        races.saves,
        races.loads,
        races.compressed_loads,
        races.beside_a_busy_thread,
        races.background_saves,
        races.kernel,
        races.follower,
        races.beside_training,
        races.fast_loaders,
        races.modes_of_kvikio,
    ):
        try:
            race()
        except Exception:
            session.fail(race.__name__)


def _finished(work: Callable[[], Any]) -> Any:
    result = work()
    torch.cuda.current_stream().synchronize()
    return result


def _by_route(route: str, work: Callable[[], Any]) -> Any:
    with mock.patch.dict(os.environ, {routes.SETTING: route}):
        return work()


class _Races:
    def __init__(self, session: Session, folder: Path, tensors: Tensors) -> None:
        self._session, self._folder, self._tensors = session, folder, tensors
        self._size = size_of(tensors)
        self._plain = folder / "model.safetensors"
        self._is_model = partial(require_equal, tensors)
        # With several rounds, the median leaves out what only a first call pays for.
        self._timing: dict[str, Any] = {"warm_up": session.quick, "seconds": RACE_SECONDS}
        session.note(checkpoint=f"{len(tensors)} tensors, {self._size / 2**20:,.0f} MiB")

    def _race(self, title: str, contenders: list[Contender], size: int = 0, **more: Any) -> Rates:
        amount = (size or self._size) / 1e9
        return self._session.race(title, contenders, amount, **self._timing | more)

    def _race_times(self, title: str, contenders: list[Contender]) -> None:
        rows = []
        for name, samples in self._session.sample(title, contenders, **self._timing).items():
            times = [1000 * each.seconds for each in samples]
            middle = statistics.median(times)
            rows.append({"name": name, "ms": middle, "min": min(times), "max": max(times)})
        self._session.report(title, rows, unit="ms")

    def _race_loads(self, title: str, loaders: Loaders, *, cold: bool, seconds: int = 0) -> Rates:
        still_cached: set[str] = set()
        untried = {} if cold else dict(loaders)

        def prepare(name: str, path: Path) -> None:
            if name in untried:  # its imports, threads and pinned buffers are not what is timed
                _finished(untried.pop(name)[0])
            torch.cuda.empty_cache()  # a program's first load pays for its memory
            if cold:
                evict(path)
                if may_be_cached(path):
                    still_cached.add(name)

        def columns(name: str) -> dict[str, str]:
            return {"cache": "NOT DROPPED" if name in still_cached else "dropped"} if cold else {}

        for path in () if cold else {path for _, path in loaders.values()}:
            warm(path)
        contenders = [
            Contender(name, partial(_finished, load), partial(prepare, name, path), self._is_model)
            for name, (load, path) in loaders.items()
        ]
        title += f", {'cold' if cold else 'warm'} page cache"
        seconds = seconds or (RACE_SECONDS if cold else WARM_LOAD_SECONDS)
        return self._race(title, contenders, warm_up=False, seconds=seconds, columns=columns)

    def _loader(self, name: str = "raw", **options: Any) -> tuple[Callable[[], Tensors], Path]:
        store = Store(path := self._folder / name, **options)
        return partial(store.load, "model", device=GPU), path

    def _of_plain(self, loaders: gpu_peers.Loaders) -> Loaders:
        return {name: (load, self._plain) for name, load in loaders.items()}

    def _aim(self, rates: Rates, peer: str, at_least: float) -> None:
        """Record casstore's warm load over the best of the rows whose names start with `peer`."""
        rivals = [name for name in rates if name.startswith(peer) and name != "casstore"]
        if rivals and "casstore" in rates:
            best = max(rivals, key=rates.__getitem__)
            self._session.target(f"warm load over {best}", rates.over(best), at_least=at_least)

    def saves(self) -> None:
        """It leaves the files that the other races read."""
        savers = durable_savers(self._tensors, self._folder)
        self._race("Durable save from the GPU", savers, warm_up=False)

    def loads(self) -> None:
        load, path = self._loader()
        pickled = self._folder / "model.pt"
        loaders = {
            "casstore": (load, path),
            "casstore, own streams": (partial(_by_route, "streams", load), path),
            "casstore, verify=False": self._loader(verify=False),
            "casstore, zstd": self._loader("zstd"),
            "torch.load, mmap": (partial(torch.load, pickled, GPU, mmap=True), pickled),
            **self._of_plain(gpu_peers.plain_loaders(self._plain)),
        }
        rates = self._race_loads("Load to the GPU", loaders, cold=False)
        self._aim(rates, "safetensors", 2)
        self._aim(rates, "bare kvikio", 0.9)
        self._race_loads("Load to the GPU", loaders, cold=True)
        host = torch.ones(self._size // 16, dtype=torch.uint8).pin_memory()
        device = torch.empty((16, host.numel()), dtype=torch.uint8, device=GPU)
        copy = partial(_finished, lambda: [row.copy_(host, non_blocking=True) for row in device])
        self._race("The link to the GPU", [Contender("limit: pinned copy", copy)])

    def compressed_loads(self) -> None:
        load, path = self._loader("zstd")
        on_host = partial(Store(path).load, "model")
        loaders = {
            "casstore": (load, path),
            "casstore, verify=False": self._loader("zstd", verify=False),
            "casstore to the host, then to()": (
                lambda: {key: tensor.to(GPU) for key, tensor in on_host().items()},
                path,
            ),
        }
        self._race_loads("Compressed load to the GPU", loaders, cold=False, seconds=RACE_SECONDS)

    def beside_a_busy_thread(self) -> None:
        """Each call that releases the GIL then waits 5 ms to get it back."""
        load, path = self._loader()
        loaders = {
            "casstore": (load, path),
            "casstore, own streams": (partial(_by_route, "streams", load), path),
            "casstore, zstd": self._loader("zstd"),
        }
        name = "safetensors, mmap"
        loaders[name] = gpu_peers.plain_loaders(self._plain)[name], self._plain
        for _, path in loaders.values():
            warm(path)
        busy = BusyThread()
        contenders = [
            Contender(name, partial(_finished, load), busy.start, self._is_model, busy.stop)
            for name, (load, _) in loaders.items()
        ]
        self._race("Load to the GPU, beside a busy Python thread", contenders, warm_up=False)

    def background_saves(self) -> None:
        def each_tensor(copy: Callable[[torch.Tensor], Any]) -> Callable[[], Any]:
            return partial(_finished, lambda: list(map(copy, self._tensors.values())))

        def verify(_: object) -> None:
            self._is_model(store.load("copy", device=GPU))

        with Store(self._folder / "raw") as store:
            save = partial(_finished, partial(store.save_in_background, "copy", self._tensors))
            contenders = [
                Contender("casstore", save, verify=verify, finish=store.close),
                Contender("limit: clone() of each tensor", each_tensor(torch.Tensor.clone)),
                Contender("cpu() of each tensor", each_tensor(torch.Tensor.cpu)),
            ]
            self._race_times("How long a background save holds the stream", contenders)

    def kernel(self) -> None:
        size = min(BUFFER_BYTES, self._size)
        count = self._size // size
        data = torch.randint(256, (count * size + 1,), dtype=torch.uint8, device=GPU)
        torch.cuda.synchronize()
        with copy_stream(0) as stream:
            kernels = Kernels()

            def contender(name: str, offset: int) -> Contender:
                def verify(digests: Any) -> None:
                    last = data[offset:][(count - 1) * size : count * size]
                    if digests[-1].tobytes() != blake3(last.cpu().numpy().data).digest():
                        raise AssertionError("the digest is wrong")

                starts = [data.data_ptr() + offset + i * size for i in range(count)]
                launch = partial(kernels.hash, stream, starts, [size] * count)
                return Contender(name, launch, verify=verify)

            contenders = [contender("aligned", 0), contender("at odd addresses", 1)]
            self._race("BLAKE3 kernel", contenders, count * size)

    def follower(self) -> None:
        """A worker holds the weights of the step before, and takes the next."""
        before = drifted(self._tensors, DRIFT)
        held = {key: tensor.clone() for key, tensor in before.items()}

        def copy_in(tensors: Tensors) -> Tensors:
            return {key: held[key].copy_(tensor) for key, tensor in tensors.items()}

        def contender(name: str, step: Callable[[], Tensors]) -> Contender:
            rewind = partial(_finished, partial(copy_in, before))
            return Contender(name, partial(_finished, step), rewind, self._is_model)

        (store := Store(self._folder / "run")).save("0", before)
        save = Contender("casstore", partial(store.save, "1", self._tensors, base="0"))
        title = f"a step that moved {DRIFT:.0%} of the weights"
        self._race(f"Durable save of {title}", [save], warm_up=False, rounds=1)
        whole = Store(self._folder / "raw")
        contenders = [
            contender("casstore", partial(store.load, "1", into=held, incremental=True)),
            contender("casstore, not incremental", partial(store.load, "1", into=held)),
            contender("casstore, not patched", partial(whole.load, "model", into=held)),
            *(
                contender(name, lambda load=load: copy_in(load()))
                for name, load in gpu_peers.plain_loaders(self._plain).items()
                if name.startswith("safetensors")
            ),
        ]
        for path in (self._folder / "run", self._folder / "raw", self._plain):
            warm(path)
        self._race_times(f"A follower takes {title}", contenders)

    def beside_training(self) -> None:
        store = Store(self._folder / "batches")
        shape = BATCHES, BATCH_ITEMS, self._size // 8 // BATCHES // BATCH_ITEMS
        batches = torch.randint(256, shape, dtype=torch.uint8, device=GPU).cpu()
        store.save_many({str(number): batch for number, batch in enumerate(batches)})
        save_dataset(store, "items", batches.flatten(0, 1))

        def prefetch() -> list[torch.Tensor]:
            return [store.load(str(number), device=GPU) for number in range(BATCHES)]

        def verify(found: list[torch.Tensor]) -> None:
            if not torch.equal(torch.stack(found).cpu(), batches):
                raise AssertionError("the batches differ")

        def by_each_route(work: Callable[[], Any]) -> dict[str, Callable[[], Any]]:
            return {
                "casstore": work,
                "casstore, through kvikio": partial(_by_route, "kvikio", work),
                "casstore, own streams": partial(_by_route, "streams", work),
            }

        load, path = self._loader()
        prefetches = by_each_route(prefetch)
        epoch = Dataset(store, "items").batches(BATCH_ITEMS, device=GPU)
        prefetches["casstore, Dataset.batches"] = partial(list, epoch)
        warm(path)
        warm(self._folder / "batches")
        self._race_beside("Load", by_each_route(load), self._is_model, self._size)
        self._race_beside("Batch prefetch", prefetches, verify, batches.nbytes)

    def _race_beside(
        self, title: str, works: dict[str, Callable[[], Any]], verify: Callable, size: int
    ) -> None:
        speeds: dict[str, list[float]] = defaultdict(list)

        def contender(name: str) -> Contender:
            def stop() -> None:
                speeds[name].append(trainer.steps_a_second())

            work = partial(trainer.beside, works[name])
            return Contender(name, work, trainer.start, verify, stop)

        def columns(name: str) -> dict[str, float]:
            return {"training's speed, %": 100 * statistics.median(speeds[name]) / alone}

        with closing(Trainer()) as trainer:
            trainer.start()
            trainer.beside(partial(time.sleep, ALONE_SECONDS))
            alone = trainer.steps_a_second()
            self._session.note(training_step=f"{1000 / alone:.1f} ms")
            title += " beside a training step"
            self._race(title, list(map(contender, works)), size, columns=columns)

    def fast_loaders(self) -> None:
        for cold in (False, True):
            if peers := self._of_plain(gpu_peers.fast_loaders(self._plain, cold=cold)):
                loaders = {"casstore": self._loader(), **peers}
                rates = self._race_loads("Load against the fastest loaders", loaders, cold=cold)
                if not cold:
                    self._aim(rates, "", 1)

    def modes_of_kvikio(self) -> None:
        if (kvikio := routes.usable_kvikio()) is None:
            return

        def in_mode(mode: str, work: Callable[[], Tensors]) -> Tensors:
            with kvikio.defaults.set("compat_mode", kvikio.CompatMode[mode]):
                return _by_route("kvikio", work)

        load, path = self._loader()
        bare = partial(gpu_peers.bare_kvikio, self._plain, 4 << 20)
        loaders = {
            "casstore, compat mode": (partial(in_mode, "ON", load), path),
            "casstore, cuFile": (partial(in_mode, "OFF", load), path),
            "bare kvikio, cuFile": (partial(in_mode, "OFF", bare), self._plain),
        }
        for cold in (False, True):
            self._race_loads("Load in each of kvikio's modes", loaders, cold=cold)
