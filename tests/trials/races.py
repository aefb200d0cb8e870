"""Many processes on one store at once."""

import multiprocessing
import random
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from casstore import ConflictError, NotFoundError, Store
from tests.trials import workload
from tests.trials.workload import as_content, as_value, content

_FORK = multiprocessing.get_context("fork")


def together(count: int, work: Callable[[int], object]) -> None:
    """Run `work(0)` to `work(count - 1)` in as many processes, which all start at one moment."""
    barrier = _FORK.Barrier(count)

    def start(rank: int) -> None:
        barrier.wait()
        work(rank)

    processes = [_FORK.Process(target=start, args=(rank,)) for rank in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert all(process.exitcode == 0 for process in processes), "a process failed"


def shared_content(folder: Path, repeats: int, seed: int) -> str:
    """So few contents and names that chunks keep turning into garbage, and back."""
    writers, contents = 4, [content(number) for number in range(12)]
    finished = _FORK.Value("i", 0)

    def write(rank: int) -> None:
        chance, own = random.Random(seed * 100 + rank), f"own/{rank}"
        store = Store(folder, compression=[None, "zstd"][rank % 2])
        for _ in range(repeats):
            data = chance.choice(contents)
            if chance.random() < 0.5:
                store.save(own, as_value(data))
            else:
                with store.writer(own) as writer:
                    for key, array in as_value(data).items():
                        writer[key] = array
            store.copy(own, f"shared/{chance.randrange(2)}")
            with suppress(NotFoundError):
                store.copy(f"shared/{chance.randrange(2)}", "shared/2")
                store.delete(f"shared/{chance.randrange(3)}")
            assert as_content(store.load(own)) == data

    def work(rank: int) -> None:
        if rank < writers:
            try:
                return write(rank)
            finally:
                with finished.get_lock():
                    finished.value += 1
        store = Store(folder)
        while finished.value < writers:
            if rank % 2:
                store.gc()
                continue
            for name in store.names():
                with suppress(NotFoundError):
                    assert as_content(store.load(name)) in contents
            assert store.check().ok
        return None

    with workload.scaled_down():
        together(writers + 3, work)
    assert Store(folder).check().ok
    return (
        f"{writers * repeats:,} rounds of write, copy and delete beside two collectors and a reader"
    )


def first_open(folder: Path, repeats: int, seed: int) -> str:
    count = 36
    for repeat in range(repeats):
        root = folder / str(repeat) / "not" / "yet"
        together(count, lambda rank, root=root: Store(root).save(f"rank/{rank:02}", rank))
        store = Store(root)
        assert store.load_many(store.names()) == list(range(count))
    return f"{count} processes created one store at once, {repeats} times"


def counter(folder: Path, repeats: int, seed: int) -> str:
    count, store = 6, Store(folder)

    def increment() -> Any:
        if not store.exists("count"):
            return store.save("count", 1, overwrite=False)
        version = store.info("count").version
        return store.save("count", store.load("count", if_version=version) + 1, if_version=version)

    def work(_: int) -> None:
        done = 0
        while done < repeats:
            with suppress(ConflictError):
                increment()
                done += 1

    together(count, work)
    assert store.load("count") == count * repeats, "an increment was lost or doubled"
    return f"{count} processes counted to {count * repeats:,} by compare-and-swap"
