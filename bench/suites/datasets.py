"""Random samples, hits of preprocessing caches, a million elements, and many writers."""

import os
import pickle
import time
import tracemalloc
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lmdb
import numpy as np
import safetensors.numpy

from bench.busy_thread import BusyThread
from bench.harness import Contender, Session
from casstore import Store
from casstore.datasets import CachedDataset, Dataset, DatasetWriter, save_dataset

BATCH = 256
_LMDB = "LMDB and pickle"


def run(session: Session, folder: Path) -> None:
    for part in (samples, monai_hits, item_hits, growth, many_writers, one_field):
        part(session, folder)


def samples(session: Session, folder: Path) -> None:
    session.note_versions("lmdb", "safetensors")
    for side, batches in ((64, 80), (448, 4)):
        (own := folder / f"samples{side}").mkdir()
        _race_samples(session, own, *((side // 8, 2) if session.quick else (side, batches)))


def monai_hits(session: Session, folder: Path) -> None:
    session.note_versions("monai")
    for side in (16,) if session.quick else (64, 128):
        (folder / str(side)).mkdir()
        _race_monai(session, folder / str(side), side)


def item_hits(session: Session, folder: Path) -> None:
    for size, count in ((4 << 10, 20),) if session.quick else ((4 << 10, 500), (16 << 20, 8)):
        _race_items(session, Store(folder / f"items{size}", durable=False), size, count)


def _noise(size: int, seed: int) -> Any:
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


def _race_items(session: Session, store: Store, size: int, count: int) -> None:
    cached = partial(CachedDataset, store, source=range(count), transform=partial(_noise, size))
    datasets = {"casstore": cached("bounded", max_bytes=1 << 30), "with no limit": cached("free")}
    for index in range(count):
        store.save(f"values/{index}", _noise(size, index))
        for each in datasets.values():
            each[index]
    fetchers = {name: each.__getitem__ for name, each in datasets.items()}
    fetchers["load by name"] = lambda index: store.load(f"values/{index}")

    def verify(item: Any) -> None:
        if not np.array_equal(item, _noise(size, count - 1)):
            raise AssertionError("an item is wrong")

    def epoch(fetch: Callable[[int], Any]) -> Any:
        return deque(map(fetch, range(count)), maxlen=1)[0]

    contenders = [Contender(k, partial(epoch, v), verify=verify) for k, v in fetchers.items()]
    session.race(f"CachedDataset hits of {size >> 10:,} KiB", contenders, count, "items/s")


def many_writers(session: Session, folder: Path) -> None:
    store, rows = Store(folder / "writers", durable=False), []
    for count in (3, 10) if session.quick else (200, 2000):
        row: dict[str, Any] = {"writers": f"{count:,}"}
        for way, shards in (("a shard", count), ("an append", 1), ("a named append", 1)):
            name, start = f"{way} {count}", time.perf_counter()
            for number in range(count):
                options: dict[str, Any] = {"shard": number % shards, "append": shards == 1}
                options["job"] = str(number) if "named" in way else None
                with DatasetWriter(store, name, shards=shards, **options) as writer:
                    writer.append(number)
            row[f"{way}, ms each"] = 1e3 * (time.perf_counter() - start) / count
            if list(Dataset(store, name)) != list(range(count)):
                raise AssertionError("an element is wrong")
        rows.append(row)
    session.report("Writers of one element each", rows)


def one_field(session: Session, folder: Path) -> None:
    store, count, rows = Store(folder / "fields"), 60 if session.quick else 1200, []
    save_dataset(store, "d", ({"image": _noise(150_528, n), "label": n} for n in range(count)))
    for title, keys in (("whole elements", None), ('keys=["label"]', ["label"])):
        before, start = _bytes_read(), time.perf_counter()
        if [element["label"] for element in Dataset(store, "d", keys=keys)] != list(range(count)):
            raise AssertionError("a label is wrong")
        seconds, read = time.perf_counter() - start, _bytes_read() - before
        rows.append({"reading": title, "ms": 1e3 * seconds, "MB read": read / 1e6})
    session.report(f"The labels of {count:,} images of 151 KB", rows)


def _bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def _race_samples(session: Session, folder: Path, side: int, steps: int) -> None:
    count = steps * BATCH
    images = np.random.default_rng(0).integers(0, 256, (count, 3, side, side), np.uint8)
    samples = [{"image": image, "label": label} for label, image in enumerate(images)]
    save_dataset(store := Store(folder / "samples"), "samples", samples)
    data = Dataset(store, "samples")
    (folder / "files").mkdir()
    files = [str(folder / "files" / f"{label}.safetensors") for label in range(count)]
    database = lmdb.open(str(folder / "lmdb"), map_size=1 << 32, readahead=False)
    with database.begin(write=True) as writing:
        for label, sample in enumerate(samples):
            writing.put(b"%08d" % label, pickle.dumps(sample, 5), append=True)
            safetensors.numpy.save_file({**sample, "label": np.array(label)}, files[label])
    os.sync()
    order = np.random.default_rng(1).permutation(count).tolist()

    def verify(last: Any) -> None:
        if not np.array_equal(last["image"], images[last["label"]]):
            raise AssertionError("a sample is wrong")

    def one_by_one(fetch: Callable[[int], Any]) -> Any:
        for index in order:
            sample = fetch(index)
        return sample

    def stacked(fetch: Callable[[int], Any]) -> Any:
        for start in range(0, count, BATCH):
            some = [fetch(index) for index in order[start : start + BATCH]]
            batch = {key: np.array([sample[key] for sample in some]) for key in some[0]}
        return batch

    def batches() -> Any:
        return deque(data.batches(BATCH, shuffle=True), maxlen=1)[0]

    with database, database.begin(buffers=True) as reading:
        peers: dict[str, Callable[[int], Any]] = {
            "a safetensors file each": lambda index: safetensors.numpy.load_file(files[index]),
            _LMDB: lambda index: pickle.loads(reading.get(b"%08d" % index)),
        }
        kind, is_small = f"{images[0].nbytes / 1000:.0f} KB samples", side <= 64
        aims = (1.5, 3) if is_small else (0.7, 1.3)
        for title, ours, loop, aim in (
            (f"Random {kind}", partial(one_by_one, data.__getitem__), one_by_one, aims[0]),
            (f"Stacked batches of {BATCH} {kind}", batches, stacked, aims[1]),
        ):
            contenders = [Contender("casstore", ours, verify=verify)]
            contenders += [Contender(k, partial(loop, v), verify=verify) for k, v in peers.items()]
            rates = session.race(title, contenders, count, "samples/s")
            session.target(f"{title}, over LMDB", rates.over(_LMDB), at_least=aim)
    if is_small:
        _race_beside_a_thread(session, kind, batches, count, verify)


def _race_beside_a_thread(
    session: Session, kind: str, epoch: Callable[[], Any], count: int, verify: Callable
) -> None:
    """The peers are left out: NumPy releases the GIL for each sample that it stacks, for 5 ms."""
    repeats, thread = 1 if session.quick else 4, BusyThread()

    def epochs() -> Any:
        return deque((epoch() for _ in range(repeats)), maxlen=1)[0]

    contenders = [
        Contender("beside the thread", epochs, thread.start, verify, thread.stop),
        Contender("idle", epochs, verify=verify),
    ]
    title = f"Batches of {kind} beside a busy Python thread"
    rates = session.race(title, contenders, repeats * count, "samples/s")
    share = rates.over("idle", "beside the thread")
    session.target(f"{title}, over their idle rate", share, at_least=0.4)


def _race_monai(session: Session, folder: Path, side: int) -> None:
    import monai
    import nibabel
    import torch
    from monai import transforms

    from casstore.integrations.monai import PersistentDataset

    keys, count = ["image", "label"], 24
    random = np.random.default_rng(0)
    items = [{key: str(folder / f"{key}{i}.nii") for key in keys} for i in range(count)]
    for path in (path for item in items for path in item.values()):
        volume = random.standard_normal((side,) * 3, np.float32)
        nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), path)
    steps = [
        transforms.LoadImaged(keys, ensure_channel_first=True),
        transforms.Orientationd(keys, "LPS", labels=None),
        transforms.ScaleIntensityd("image"),
    ]
    theirs = partial(monai.data.PersistentDataset, items, steps)
    datasets = {
        "casstore": PersistentDataset(items, steps, folder / "ours"),
        "MONAI, keeping metadata": theirs(folder / "meta", track_meta=True, weights_only=False),
        "MONAI, dropping it (default)": theirs(folder / "plain"),
    }
    expected = theirs(None)[count - 1]["image"]

    def verify(item: Any) -> None:
        if not torch.equal(item["image"], expected):
            raise AssertionError("a volume is wrong")

    def epoch(dataset: Any) -> Any:
        return deque(map(dataset.__getitem__, range(count)), maxlen=1)[0]

    contenders = [Contender(k, partial(epoch, v), verify=verify) for k, v in datasets.items()]
    title = f"MONAI hits, two volumes of {side}^3 an item"
    rates = session.race(title, contenders, count, "items/s")
    ratio = rates.over("MONAI, dropping it (default)")
    session.target(f"{title}, over MONAI's default", ratio, at_least=1.2)


def growth(session: Session, folder: Path) -> None:
    store, rows, vector = Store(folder / "many"), [], np.zeros(16, np.float32)
    for count in (100, 1000) if session.quick else (100_000, 1_000_000):
        start = time.perf_counter()
        save_dataset(store, str(count), ({"x": vector, "y": i} for i in range(count)))
        written = time.perf_counter()
        if Dataset(store, str(count))[count - 1]["y"] != count - 1:
            raise AssertionError("the last element is wrong")
        opened = time.perf_counter()
        tracemalloc.start()
        Dataset(store, str(count))[count - 1]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows.append(
            {
                "elements": f"{count:,}",
                "write, us each": 1e6 * (written - start) / count,
                "open and read one, ms": 1e3 * (opened - written),
                "its memory, MiB": peak / 2**20,
            }
        )
    session.report("Many small elements", rows)
