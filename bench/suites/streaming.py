"""Epochs from a bucket that is 30 ms away, of datasets that are too large to stay cached."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from torch.utils.data import DataLoader

from bench import proxy, s3
from bench.harness import Contender, Session, evict
from casstore import Store
from casstore.datasets import Dataset, save_dataset

DELAY = 0.03
BATCH = 64
SHAPE = (3, 64, 64)


def run(session: Session, folder: Path) -> None:
    with _far_bucket(session, folder) as (server, far):
        _full_shuffle(session, folder, server)
        _whole_epochs(session, folder, server, far)
    cold(session, folder)


def shuffle(session: Session, folder: Path) -> None:
    with _far_bucket(session, folder) as (server, _):
        _full_shuffle(session, folder, server)


def packs(session: Session, folder: Path) -> None:
    with _far_bucket(session, folder) as (server, far):
        _whole_epochs(session, folder, server, far)


@contextmanager
def _far_bucket(session: Session, folder: Path) -> Iterator[tuple[str, proxy.Proxy]]:
    session.note_versions("obstore", "torch")
    session.note(s3_server="SeaweedFS" if "WEED" in os.environ else "moto")
    with s3.running(folder) as server, proxy.running(server, delay=DELAY) as far:
        settings = s3.environment(far.endpoint) | {"CASSTORE_CACHE_DIR": str(folder / "cache")}
        with patch.dict(os.environ, settings):
            yield server, far


def _full_shuffle(session: Session, folder: Path, server: str) -> None:
    """Time the end of an epoch, once an earlier one has opened every pack."""
    count, timed = (16, 8) if session.quick else (10_000, 32 * BATCH)
    with patch.dict(os.environ, AWS_ENDPOINT_URL=server):
        _write(Store("s3://stores/shuffled"), count)
    with patch.dict(os.environ, CASSTORE_CACHE_BYTES=str(count * 12_000 // 2)):
        store = Store("s3://stores/shuffled")
    opened: list[Dataset] = []

    def open_packs() -> None:
        shutil.rmtree(folder / "cache" / "chunks", ignore_errors=True)
        opened[:] = [Dataset(store, "d")]
        for index in range(1, count, 600):
            opened[0][index]

    def verify(batches: Any) -> None:
        if len({label for batch in batches for label in batch["label"].tolist()}) != timed:
            raise AssertionError("a sample is missing or repeated")

    def shuffled() -> Any:
        return list(opened[0].batches(BATCH, shuffle=True, start=count - timed))

    title = f"A full shuffle of 12 KB samples, in batches of {BATCH}"
    session.race(
        title,
        [Contender("casstore", shuffled, open_packs, verify)],
        timed,
        "samples/s",
        warm_up=False,
    )


def _write(store: Store, count: int) -> Callable[[Any], None]:
    """Gives the check of an epoch's labels and its last batch."""
    images = np.random.default_rng(0).integers(0, 256, (count, *SHAPE), np.uint8)
    save_dataset(store, "d", ({"image": x, "label": n} for n, x in enumerate(images)))
    os.sync()  # or the first contender pays for it

    def verify(epoch: Any) -> None:
        labels, last = epoch
        if sorted(labels) != list(range(count)):
            raise AssertionError("the epoch is not every sample once")
        if not np.array_equal(last["image"], images[np.asarray(last["label"])]):
            raise AssertionError("a sample is wrong")

    return verify


def _epoch(batches: Iterable[Any]) -> Any:
    labels = []
    for batch in batches:
        labels += batch["label"].tolist()
    return labels, batch


def _whole_epochs(session: Session, folder: Path, server: str, far: proxy.Proxy) -> None:
    count, location = 64 if session.quick else 70_000, "s3://stores/large"
    with patch.dict(os.environ, AWS_ENDPOINT_URL=server):
        verify = _write(Store(location), count)
    os.environ["CASSTORE_CACHE_BYTES"] = str(512 << 20)
    size, rows = count * int(np.prod(SHAPE)), {}

    def batches(**options: Any) -> Any:
        return Dataset(Store(location), "d").batches(BATCH, **options)

    def loader() -> Any:
        return DataLoader(batches(shuffle="packs"), batch_size=None, num_workers=2)

    def empty_cache() -> None:
        shutil.rmtree(folder / "cache", ignore_errors=True)
        far.traffic()

    def count_traffic(name: str) -> None:
        requests, moved = far.traffic()
        rows[name] = {"name": name, "requests": requests, "bytes, of the samples'": moved / size}

    ways = {"casstore, packs": partial(batches, shuffle="packs"), "casstore, in order": batches}
    contenders = [
        Contender(
            name,
            lambda make=make: _epoch(make()),
            empty_cache,
            verify,
            partial(count_traffic, name),
        )
        for name, make in (ways | {"casstore, packs, 2 loader workers": loader}).items()
    ]
    title = f"An epoch of {size / 1e6:,.0f} MB through an empty cache of 512 MiB"
    rates = session.race(title, contenders, count, "samples/s", warm_up=False)
    ratio = rates.over("casstore, in order", "casstore, packs")
    session.target("A pack shuffle, over reading in order", ratio, at_least=0.8)
    for ranks in (2,) if session.quick else (4, 6):
        far.traffic()
        for rank in range(ranks):
            shutil.rmtree(folder / "cache")
            _epoch(batches(shuffle="packs", rank=rank, world_size=ranks))
        count_traffic(f"casstore, packs, {ranks} ranks with a cache each")
    session.report("What that epoch moves", list(rows.values()))


def cold(session: Session, folder: Path) -> None:
    """The same orders from a directory that is not in the page cache."""
    count = 64 if session.quick else 70_000
    verify = _write(store := Store(folder / "local"), count)

    def epoch(shuffle: Any) -> Any:
        return _epoch(Dataset(store, "d").batches(BATCH, shuffle=shuffle))

    orders = {"casstore, packs": "packs", "casstore, in order": False, "casstore, full": True}
    contenders = [
        Contender(name, partial(epoch, order), partial(evict, folder / "local"), verify)
        for name, order in orders.items()
    ]
    session.race("An epoch from a cold disk", contenders, count, "samples/s", warm_up=False)
