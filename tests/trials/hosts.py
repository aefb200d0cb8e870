"""Pauses and kills writers and collectors that share no lock, as on separate hosts.

On a bucket, a proxy also cuts their requests, and delivers those late or twice.
"""

import itertools
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from bench import s3
from casstore import Store
from casstore._backends.local import LocalFolder
from casstore._repository.gc import leasing
from casstore._runtime.mounts import Mount
from tests.storage.proxy import Exchange, Proxy, error
from tests.trials import workload
from tests.trials.workload import as_content, as_value, content

_FORK = multiprocessing.get_context("fork")
_NAMES = ("a", "b")
_VERSIONS = 5  # so few that each save meets chunks that are garbage, or that the other name has


def _version(number: int) -> bytes:
    return content(number % _VERSIONS, 2 * workload.CHUNK_BYTES + 400)


@contextmanager
def _new_host(folder: Path) -> Iterator[None]:
    """Its locks and its cache are its own, and it takes the folder for GPFS."""
    host, lock = tempfile.mkdtemp(dir=folder), LocalFolder.lock
    with (
        patch.dict(os.environ, CASSTORE_CACHE_DIR=host, CASSTORE_CACHE_BYTES="0"),
        patch.object(LocalFolder, "lock", lambda _, name: lock(LocalFolder(host), name)),
        patch.object(LocalFolder, "mount", Mount("gpfs")),
    ):
        yield


def _write(name: str, started: Any, acknowledged: Any, lapses: Any, store: Store) -> None:
    while True:
        started.value = number = acknowledged.value + 1
        try:
            store.save(name, as_value(_version(number)))
        except TimeoutError:  # it was taken for dead, and says so
            lapses.value += 1
            continue
        acknowledged.value = number
        assert as_content(store.load(name)) == _version(number), "a value is wrong"


def _collect(removed: Any, store: Store) -> None:
    for number in itertools.count():
        # Now and then any writer counts as dead, which makes each pause a very long one.
        with patch.object(leasing, "LEASE_SECONDS", 600 if number % 4 else -1):
            removed.value += store.gc(timeout=0.1).removed_chunks


class _Host:
    def __init__(self, folder: Path, location: str, work: Callable[[Store], None]) -> None:
        def main() -> None:
            with _new_host(folder):
                work(Store(location))

        self._main = main
        self.start()

    def start(self) -> None:
        self._process, self.is_paused = _FORK.Process(target=self._main), False
        self._process.start()

    def set_paused(self, is_paused: bool) -> None:
        assert self._process.is_alive(), "a host has failed"
        os.kill(self._process.pid, signal.SIGSTOP if is_paused else signal.SIGCONT)
        self.is_paused = is_paused

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        assert self._process.exitcode == -signal.SIGKILL, "a host has failed"


def _require_whole(store: Store, name: str, started: Any, acknowledged: Any) -> None:
    oldest, found = acknowledged.value, as_content(store.load(name))
    assert found in map(_version, range(oldest, started.value + 1)), f"{name} is wrong"


def _torture(
    location: str, folder: Path, repeats: int, seed: int, settle: Callable[[], str] = str
) -> str:
    chance, kills, pauses = random.Random(seed), 0, 0
    removed, lapses = _FORK.RawValue("q"), _FORK.RawValue("q")
    counts = {name: (_FORK.RawValue("q"), _FORK.RawValue("q")) for name in _NAMES}
    with workload.scaled_down(), _new_host(folder):
        store, start = Store(location), time.monotonic()
        for name in _NAMES:
            store.save(name, as_value(_version(0)))
        pace = min(time.monotonic() - start, 0.3)
        works = [partial(_write, name, *counts[name], lapses) for name in _NAMES]
        with ExitStack() as running:
            hosts = [
                _Host(folder, location, work) for work in works + [partial(_collect, removed)] * 2
            ]
            for host in hosts:
                running.callback(host.kill)
            while kills < repeats or not (
                removed.value and all(a.value for _, a in counts.values())
            ):
                time.sleep(chance.uniform(0, pace))
                if chance.random() < 0.2:
                    (host := chance.choice(hosts)).kill()
                    host.start()
                    kills += 1
                else:
                    (host := chance.choice(hosts)).set_paused(not host.is_paused)
                    pauses += host.is_paused
                for name in _NAMES:
                    _require_whole(store, name, *counts[name])
        remark = settle()
        for name in _NAMES:
            _require_whole(store, name, *counts[name])
        _require_recovery(store)
    writes = sum(acknowledged.value for _, acknowledged in counts.values())
    return (
        f"{kills:,} kills and {pauses:,} pauses, over {writes:,} writes, {lapses.value:,} lapsed "
        f"leases and {removed.value:,} collected chunks{remark}"
    )


def _require_recovery(store: Store) -> None:
    """The dead must block nobody for good."""
    for name in _NAMES:
        store.save(name, as_value(_version(1)))
    with patch.multiple(leasing, LEASE_SECONDS=-1, UNFENCED_SECONDS=-1):
        store.gc(timeout=0)
    assert store.check().ok, store.check().damage
    assert store.stats().garbage_bytes == 0, "the dead still hold chunks"


def shared_folder(folder: Path, repeats: int, seed: int) -> str:
    return _torture(str(folder / "store"), folder, repeats, seed)


def _be_unreliable(endpoint: str, seed: int, connection: Any) -> None:
    """Run a proxy that withholds some answers, and delivers those requests during later ones."""
    chance, late, cuts = random.Random(seed), list[Exchange](), itertools.count()

    def meddle(exchange: Exchange) -> Any:
        proxy.log.clear()
        if chance.random() < 0.02:
            with suppress(IndexError):
                late.pop(0).forward()
        if exchange.method not in ("PUT", "DELETE") or chance.random() > 0.05:
            return None
        if chance.random() < 0.5:
            exchange.forward()
        late.append(exchange)
        next(cuts)
        return chance.choice(["close", "reset", error(504, "GatewayTimeout")])

    with closing(proxy := Proxy(endpoint)):
        proxy.meddle = meddle
        connection.send(proxy.endpoint)
        connection.recv()
        proxy.meddle = lambda _: None
        while late:
            late.pop(0).forward()
        connection.send(next(cuts))
        connection.recv()


def bucket(folder: Path, repeats: int, seed: int) -> str:
    with s3.running(folder) as endpoint, patch.dict(os.environ), ExitStack() as running:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        ours, theirs = _FORK.Pipe()
        (proxy := _FORK.Process(target=_be_unreliable, args=(endpoint, seed, theirs))).start()
        running.callback(proxy.join)
        running.callback(proxy.kill)
        os.environ.update(s3.environment(ours.recv()))

        def deliver_the_rest() -> str:
            ours.send(None)
            return f", with {ours.recv():,} requests delivered late or twice"

        return _torture("s3://stores/torture", folder, repeats, seed, deliver_the_rest)
