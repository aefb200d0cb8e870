"""Saves from a signal handler that interrupts each kind of call, at one line after another."""

import asyncio
import faulthandler
import itertools
import random
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from casstore import AsyncStore, Store
from casstore._repository import ordering
from casstore.cache import Cache
from casstore.datasets import Dataset, save_dataset
from tests.trials import workload
from tests.trials.workload import as_content, as_value, content

OLD, INTERRUPTED, LAST = content(1), content(2), content(3)
_POINTS = 25
_PATIENCE_SECONDS = 60


def _in_pieces(store: Store) -> None:
    with store.writer("pieces") as writer:
        writer[()] = as_value(INTERRUPTED)


CALLS: dict[str, Callable[[AsyncStore], object]] = {
    "save": lambda s: s.sync.save("v", as_value(INTERRUPTED)),
    "background": lambda s: s.sync.save_in_background("v", as_value(INTERRUPTED)).result(),
    "awaited": lambda s: asyncio.run(s.save("v", as_value(INTERRUPTED))),
    "awaited background": lambda s: asyncio.run(s.save_in_background("v", as_value(INTERRUPTED))),
    "copy": lambda s: s.sync.copy("other", "v"),
    "delete": lambda s: s.sync.delete("v"),
    "pull": lambda s: s.sync.pull(f"{s.location}-source", "v", replace=True),
    "gc": lambda s: s.sync.gc(),
    "load": lambda s: s.sync.load_slice("other", "large", slice(1, None, 2)),
    "put": lambda s: s.sync.put_many([bytearray(OLD), bytearray(LAST)]),
    "cache": lambda s: Cache(s, "cache", max_bytes=1 << 20).put("key", OLD),
    "writer": lambda s: _in_pieces(s.sync),
    "dataset": lambda s: save_dataset(s, "dataset", [OLD[:500]]),
}
_ON_THE_SAME_NAME = list(CALLS)[:7]


def _save(store: Store) -> None:
    store.save("v", as_value(LAST))
    Cache(store, "cache", max_bytes=1 << 20).put("key", LAST)


def _save_in_background(store: Store) -> None:
    store.save_in_background("v", as_value(LAST)).result()
    store.close()


def _save_through_another_object(store: Store) -> None:
    Store(store.location, durable=False).save("v", as_value(LAST))


HANDLERS = [_save, _save_in_background, _save_through_another_object]


def _interrupt(call: Callable[[], object], line: int, *, once_called: bool) -> int:
    """Raise the signal at that line of the main thread, and give the number of lines.

    With `once_called`, lines count from when the call has its place in the order of writes.
    """
    lines = 0

    def trace(frame: Any, event: str, _: object) -> Any:
        nonlocal lines
        if event == "line" and (lines or not once_called or ordering._open()):
            lines += 1
            if lines == line:
                signal.raise_signal(signal.SIGTERM)
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return lines


def run(folder: Path, repeats: int, seed: int) -> str:
    chance, handled = random.Random(seed), []
    store = AsyncStore(folder / "store", durable=False)
    Store(folder / "store-source").save("v", as_value(INTERRUPTED))
    handlers = itertools.cycle(HANDLERS)

    def handle(*_: object) -> None:
        time.sleep(chance.choice([0, 0.002]))  # so that other threads get further, or do not
        next(handlers)(store.sync)
        handled.append(True)

    def attempt(name: str, line: int) -> int:
        faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True, file=sys.__stderr__)
        store.sync.save("v", as_value(OLD))
        store.sync.save("other", as_value(INTERRUPTED))
        before, call = len(handled), partial(CALLS[name], store)
        lines = _interrupt(call, line, once_called=name in _ON_THE_SAME_NAME)
        store.sync.close()
        if len(handled) > before:
            found = as_content(store.sync.load("v"))
            assert found == LAST, (
                f"{name}, interrupted at line {line}, landed on top of the handler"
            )
        assert store.sync.check().ok
        return lines

    previous = signal.signal(signal.SIGTERM, handle)
    try:
        with workload.scaled_down():
            for name in CALLS:
                attempt(name, 0)  # it imports what it needs
                lines = range(1, attempt(name, 0) + 1)
                for line in chance.sample(lines, min(len(lines), _POINTS * repeats)):
                    attempt(name, line)
    finally:
        faulthandler.cancel_dump_traceback_later()
        signal.signal(signal.SIGTERM, previous)
    assert list(Dataset(store, "dataset")) == [OLD[:500]]
    return f"{len(handled):,} saves from a handler, in {len(CALLS)} kinds of call"
