"""GPT-2 (fp32, 548 MB), sharded over ranks on gloo: as DCP's storage, and as a distributed run."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from bench import models
from bench.checkpoints import write_random_model
from bench.contenders import Sample
from bench.harness import Contender, Rates, Session, evict, warm
from bench.isolation import forking
from bench.tensors import Tensors, remove, require_equal, size_of
from casstore import Store
from casstore.checkpoints import Checkpoints
from casstore.integrations.torch import StorageReader, StorageWriter

OURS, THEIRS = "store", "files"
THREAD_COUNTS = (1, 2, 4, 8)

RunOnRanks = Callable[..., list[Any]]

# Each rank has its own.
_model: Tensors = {}
_targets: Tensors = {}
_kept: dict[str, Any] = {}  # what lives from one save to the next


class _OnRanks(Contender):
    def measure(self, **options: Any) -> Sample:
        return super().measure(**options)._replace(peak_bytes=None)  # that of an idle process


def _start(rendezvous: Path, size: int, model: Path, rank: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, torch.get_num_threads() // size))  # the ranks share the cores
    dist.init_process_group("gloo", rendezvous.as_uri(), world_size=size, rank=rank)
    mesh = init_device_mesh("cpu", (size,))
    for key, tensor in safetensors.torch.load_file(model).items():
        _model[key] = distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None).clone()
        _targets[key] = torch.zeros_like(_model[key])


def _save(path: Path, threads: int | None) -> None:
    if threads is None:
        writer = StorageWriter(Store(path), "model")
    else:
        writer = dcp.FileSystemWriter(path, sync_files=True, thread_count=threads)
    dcp.save(_model, storage_writer=writer)


def _load(path: Path, verify: bool = True) -> None:
    if path.name == OURS:
        reader = StorageReader(Store(path, verify=verify), "model")
    else:
        reader = dcp.FileSystemReader(path)
    dcp.load(_targets, storage_reader=reader)


def _clear() -> None:
    for tensor in _targets.values():
        tensor.to_local().zero_()


def _verify() -> None:
    require_equal(*({key: t.to_local() for key, t in each.items()} for each in (_model, _targets)))


@contextmanager
def _ranks(size: int, model: Path, rendezvous: Path) -> Iterator[RunOnRanks]:
    """Start the ranks, and yield a function that runs a call on all of them."""
    context = forking()
    with ExitStack() as stack:
        pools = [
            stack.enter_context(
                ProcessPoolExecutor(1, context, _start, (rendezvous, size, model, i))
            )
            for i in range(size)
        ]

        def on_ranks(*call: Any) -> list[Any]:
            return [future.result() for future in [pool.submit(*call) for pool in pools]]

        on_ranks(_clear)
        yield on_ranks
        on_ranks(dist.destroy_process_group)


def _savers(on_ranks: RunOnRanks, folder: Path, thread_counts: tuple[int, ...]) -> list[Contender]:
    def saver(name: str, path: Path, threads: int | None) -> Contender:
        def verify(_: object) -> None:
            for step in (_clear, partial(_load, path), _verify):
                on_ranks(step)

        return _OnRanks(
            name, partial(on_ranks, _save, path, threads), partial(remove, path), verify
        )

    theirs = [
        saver(f"FileSystemWriter, thread_count={n}", folder / THEIRS, n) for n in thread_counts
    ]
    return [saver("casstore", folder / OURS, None), *theirs]


def _before_load(on_ranks: RunOnRanks, set_cache: Callable[[Path], None], path: Path) -> None:
    set_cache(path)
    on_ranks(_clear)


def _loaders(
    on_ranks: RunOnRanks, folder: Path, set_cache: Callable[[Path], None]
) -> list[Contender]:
    def loader(name: str, path: Path, verify: bool = True) -> Contender:
        return _OnRanks(
            name,
            partial(on_ranks, _load, path, verify),
            partial(_before_load, on_ranks, set_cache, path),
            lambda _: on_ranks(_verify),
        )

    return [
        loader("casstore", folder / OURS),
        loader("casstore, verify=False", folder / OURS, verify=False),
        loader("FileSystemReader", folder / THEIRS),
    ]


def _model_of(session: Session, folder: Path) -> tuple[str, Path, float]:
    """Return the model's name, its file, and its size in GB."""
    session.note_versions("torch")
    if session.quick:
        name, model = "random weights", write_random_model(folder / "random", 2, 256)
    else:
        name, model = models.GPT2, models.fetch(models.GPT2)
    return name, model, size_of(safetensors.torch.load_file(model)) / 1e9


def _race(session: Session, title: str, contenders: list[Contender], gigabytes: float) -> None:
    rates = session.race(title, contenders, gigabytes)
    theirs = [rate for name, rate in rates.items() if name.startswith("FileSystem")]
    if theirs and "casstore" in rates:
        session.target(f"{title}, over torch's best", rates["casstore"] / max(theirs), at_least=1)


def saves(session: Session, folder: Path) -> None:
    name, model, gigabytes = _model_of(session, folder)
    with _ranks(2, model, folder / "savers") as on_ranks:
        savers = _savers(on_ranks, folder, THREAD_COUNTS[: 1 if session.quick else None])
        _race(session, f"DCP: durable save of {name} on two ranks", savers, gigabytes)


def loads(session: Session, folder: Path) -> None:
    _, model, gigabytes = _model_of(session, folder)
    with _ranks(2, model, folder / "loaders") as on_ranks:
        for saver in _savers(on_ranks, folder, (1,)):
            saver.prepare()
            saver.run()
        for cache, set_cache in (("warm", warm), ("cold", evict)):
            loaders = _loaders(on_ranks, folder, set_cache)
            _race(session, f"DCP: load on two ranks, {cache} page cache", loaders, gigabytes)
    for size in () if session.quick else (1, 3):
        with _ranks(size, model, folder / f"loaders-{size}") as on_ranks:
            title = f"DCP: load on {size} of what two ranks saved, warm page cache"
            _race(session, title, _loaders(on_ranks, folder, warm), gigabytes)


def _empty_run(path: Path, is_new: bool) -> None:
    """Leave a run with no step and a store with no chunk, so that a save writes everything."""
    if "run" not in _kept:
        _kept["run"] = Checkpoints(path, "run", distributed=True)
    for step in (run := _kept["run"]).steps():
        dist.barrier()
        run.delete(step)
    if is_new:
        run.close()  # frees the memory of its copies
    Store(path).gc()
    if Store(path).stats().chunks:
        raise RuntimeError("the store still has chunks")
    dist.barrier()


def _save_step() -> float:
    """Save until the step is durable, and return how long the training would have stalled."""
    _kept["step"] = step = _kept.get("step", 0) + 1
    start = time.perf_counter()
    future = _kept["run"].save(step, {"model": _model})
    stall = time.perf_counter() - start
    future.result()
    return stall


def _restore_step() -> None:
    _kept["run"].restore({"model": _targets})


def _async_save(path: Path, threads: int, keeps_buffers: bool) -> float:
    if keeps_buffers and "stager" not in _kept:
        _kept["stager"] = DefaultStager(
            StagingOptions(
                use_pinned_memory=False,
                use_shared_memory=False,
                use_async_staging=False,
                use_non_blocking_copy=False,
            )
        )
    stager = _kept["stager"] if keeps_buffers else None
    writer = dcp.FileSystemWriter(path, sync_files=True, thread_count=threads)
    start = time.perf_counter()
    future: Any = dcp.async_save(_model, storage_writer=writer, async_stager=stager)
    stall = time.perf_counter() - start
    future.result()
    return stall


def runs(session: Session, folder: Path) -> None:
    """`Checkpoints(distributed=True)` against `dcp.async_save` and `dcp.load`."""
    model_name, model, gigabytes = _model_of(session, folder)
    ours, theirs = folder / "run", folder / THEIRS
    stalls: dict[str, list[float]] = {}
    with _ranks(2, model, folder / "runs") as on_ranks:

        def saver(name: str, path: Path, load: Callable[[], None], *save: Any) -> Contender:
            def prepare() -> None:
                if path == ours:
                    on_ranks(_empty_run, path, "first" in name)
                else:
                    remove(path)

            def verify(_: object) -> None:
                for step in (_clear, load, _verify):
                    on_ranks(step)

            def timed() -> None:
                stalls.setdefault(name, []).append(max(on_ranks(*save)))

            return _OnRanks(name, timed, prepare, verify)

        load_theirs = partial(_load, theirs)
        savers = [
            saver(name, ours, _restore_step, _save_step)
            for name in ("casstore", "casstore, first save")
        ] + [
            saver(name, theirs, load_theirs, _async_save, theirs, *options)
            for name, *options in [
                ("async_save", 1, False),
                ("async_save, 4 threads", 4, False),
                ("async_save, cached buffers", 1, True),
            ]
        ]
        title = f"Run: save of {model_name} on two ranks"
        durable = session.race(f"{title}, until durable", savers, gigabytes)
        session.target(f"{title}, until durable, over torch", durable.over_best_peer(), at_least=1)
        # Every second save was a warm-up.
        returns = Rates({name: [gigabytes / s for s in stalls[name][1::2]] for name in durable})
        rows = [{"name": name, "GB/s": rate} for name, rate in returns.items()]
        session.report(f"{title}, until it returns", rows, unit="GB/s")
        for peer, without in (("torch's default", "cached"), ("torch's best", None)):
            ratio = returns.over_best_peer(without=without)
            session.target(f"{title}, until it returns, over {peer}", ratio, at_least=2)

        for cache, set_cache in (("warm", warm), ("cold", evict)):
            loaders = [
                _OnRanks(
                    name,
                    partial(on_ranks, load),
                    partial(_before_load, on_ranks, set_cache, path),
                    lambda _: on_ranks(_verify),
                )
                for name, path, load in [
                    ("casstore", ours, _restore_step),
                    ("dcp.load", theirs, load_theirs),
                ]
            ]
            title = f"Run: restore on two ranks, {cache} page cache"
            rates = session.race(title, loaders, gigabytes)
            session.target(f"{title}, over torch", rates.over_best_peer(), at_least=2)


def run(session: Session, folder: Path) -> None:
    saves(session, folder)
    loads(session, folder)
    runs(session, folder)
