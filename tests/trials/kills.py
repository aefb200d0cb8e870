"""Kills writers and collectors, and interrupts them, at random moments."""

import gc
import itertools
import multiprocessing
import random
import signal
import time
from pathlib import Path
from typing import Any

from casstore import Store
from casstore.checkpoints import Checkpoints
from tests.trials import syscalls, workload
from tests.trials.workload import as_content, as_value, content

_FORK = multiprocessing.get_context("fork")


def _version(number: int) -> bytes:
    """Half of each version comes back every few versions, so saves meet chunks that are garbage."""
    return content(number % 3, 4 * workload.CHUNK_BYTES) + content(10 + number)


def _write(store: Store, number: int) -> None:
    store.save("latest", as_value(_version(number)))
    store.copy("latest", "copy")
    store.delete_blob(store.put_stream([content(number, 300_000)]))


def _write_forever(root: Path, acknowledged: Any) -> None:
    for number in itertools.count(acknowledged.value + 1):
        _write(Store(root, compression=[None, "zstd"][number % 2]), number)
        acknowledged.value = number


def _collect_forever(root: Path) -> None:
    while True:
        Store(root).gc()


def _require_whole(store: Store, acknowledged: int) -> None:
    for name in ("latest", "copy"):
        found = as_content(store.load(name))
        assert found in (_version(acknowledged), _version(acknowledged + 1)), f"{name} is wrong"
    assert store.check().ok, store.check().damage
    store.gc(timeout=5)
    assert not workload.temporary_files(Path(store.location)), "gc left a temporary file"
    for digest in store.digests():
        store.delete_blob(digest)


def sigkill(folder: Path, repeats: int, seed: int) -> str:
    chance, acknowledged = random.Random(seed), _FORK.RawValue("q", 0)
    with workload.scaled_down():
        start = time.monotonic()
        _write(store := Store(folder), 0)
        write_seconds = time.monotonic() - start  # disks differ a hundredfold
        for repeat in range(repeats):
            before = acknowledged.value
            victims = [
                _FORK.Process(target=_write_forever, args=(folder, acknowledged)),
                _FORK.Process(target=_collect_forever, args=(folder,)),
            ]
            for victim in victims:
                victim.start()
            while repeat % 4 == 0 and acknowledged.value == before and victims[0].is_alive():
                time.sleep(0.001)
            for victim in chance.sample(victims, 2):
                time.sleep(chance.uniform(0, min(write_seconds, 0.2)))
                victim.kill()
                victim.join()
                assert victim.exitcode == -signal.SIGKILL, "it failed before it was killed"
            _require_whole(store, acknowledged.value)
    return f"{repeats:,} writers and as many collectors killed, over {acknowledged.value:,} writes"


def _weights_at(step: int, history: int) -> bytes:
    """Each step changes one bit of the step before, and every third a whole chunk."""
    data = content(0) + content(1 + step // 3, workload.CHUNK_BYTES)
    return workload.nudged(workload.nudged(data, step % 1000), 1000 + history % 1000)


def _open_run(root: Path, **options: Any) -> Checkpoints:
    return Checkpoints(Store(root), "run", keep_last=3, keep_best=1, metric="loss", **options)


def _train_forever(root: Path, acknowledged: Any) -> None:
    """Save steps, and go back by two after every fourth save. `count` numbers the saves."""
    run = _open_run(root, deltas=True)
    step, state = run.resume() or (0, {"count": 0})
    for count in itertools.count(state["count"] + 1):
        step += -1 if count % 5 == 0 else 1
        state = as_value(_weights_at(step, count // 5)) | {"count": count}
        saving = run.save(step, state, {"loss": abs(step - 2)})
        if count % 2:  # the others overlap with the pruning of the one before
            saving.result()
            acknowledged.value = count


def training_run(folder: Path, repeats: int, seed: int) -> str:
    """Kills a run that saves patches, rolls back, prunes and collects, and resumes it."""
    chance, acknowledged = random.Random(seed), _FORK.RawValue("q", 0)
    with workload.scaled_down():
        run = _open_run(folder)
        for _ in range(repeats):
            before, start = acknowledged.value, time.monotonic()
            (victim := _FORK.Process(target=_train_forever, args=(folder, acknowledged))).start()
            while acknowledged.value == before and victim.is_alive():
                time.sleep(0.001)
            time.sleep(chance.uniform(0, 2 * (time.monotonic() - start)))
            victim.kill()
            victim.join()
            assert victim.exitcode == -signal.SIGKILL, "it failed before it was killed"
            states = {step: run.load(step) for step in run.steps()}
            last, counts = max(states), [state["count"] for state in states.values()]
            assert counts == sorted(counts), "a step of an abandoned history is left"
            assert counts[-1] >= acknowledged.value, "an acknowledged step is lost"
            assert last == counts[-1] - 2 * (counts[-1] // 5), "the last step is not the newest"
            assert {min(last, 2), max(last - 1, 1)} <= states.keys(), "a step to be kept is lost"
            for step, state in states.items():
                assert as_content(state) == _weights_at(step, state["count"] // 5), "it is wrong"
        run.prune()
        assert len(run.steps()) <= 4 and Store(folder).check().ok, "it is not tidied up"
    return f"{repeats:,} runs killed and resumed, over {counts[-1]:,} saves"


def ctrl_c(folder: Path, repeats: int, seed: int) -> str:
    """The process lives on, so it must be left with no lock, descriptor or stuck thread."""
    chance, acknowledged = random.Random(seed), 0
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with workload.scaled_down():
            _write(store := Store(folder), 0)
            descriptors = syscalls.open_descriptors()
            for _ in range(repeats):
                try:
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.0001, 0.04))
                    while signal.getitimer(signal.ITIMER_REAL)[0]:
                        _write(store, acknowledged + 1)
                        acknowledged += 1
                        store.load("latest")
                        store.gc()
                    time.sleep(5)  # the signal may still be on its way
                    raise AssertionError("an interrupt was swallowed")
                except KeyboardInterrupt:
                    pass
                _require_whole(store, acknowledged)
                gc.collect()
                assert syscalls.open_descriptors() == descriptors, "a descriptor leaked"
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    return f"{repeats:,} interrupts, over {acknowledged:,} writes"
