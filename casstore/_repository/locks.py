"""The file locks between writers and collectors, in the order in which they are taken."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from casstore._backends.local import LocalFolder
from casstore._format.digests import digest_of
from casstore._format.names import encode_text
from casstore._runtime.process import descriptor_share
from casstore.errors import ConflictError


@contextmanager
def blocking_gc(local: LocalFolder) -> Iterator[None]:
    """Block garbage collection. Any number of writers may do so at once."""
    with local.lock("gate") as gate:
        gate.take(shared=True)
    with local.lock("collection") as collection:
        collection.take(shared=True)
        yield


@contextmanager
def collecting(local: LocalFolder, timeout: float) -> Iterator[None]:
    """Block all writers. The gate stops new ones first, so that they cannot starve `gc()`."""
    deadline = time.monotonic() + timeout
    with local.lock("gate") as gate, local.lock("collection") as collection:
        if not (gate.take(deadline) and collection.take(deadline)):
            raise ConflictError(
                f"gc waited {timeout:g} s for running writes and removed nothing: "
                "try again, or give it a longer timeout"
            )
        yield


def changing_name(local: LocalFolder, name: str) -> AbstractContextManager[object]:
    return local.exclusively(_lock_of(name))


@contextmanager
def changing_names(local: LocalFolder, names: Iterable[str], *, wait: bool) -> Iterator[set[str]]:
    """Lock the names that are free now, and yield them. With `wait`, wait for the first one.

    It never waits while it holds a lock, so it cannot deadlock with another batch.
    """
    by_lock = defaultdict[str, list[str]](list)
    for name in names:
        by_lock[_lock_of(name)].append(name)
    taken: set[str] = set()
    with ExitStack() as held:
        for lock in list(by_lock)[: descriptor_share(one_in=4, at_most=256)]:
            if wait and not taken:
                held.enter_context(local.exclusively(lock))
            elif not held.enter_context(local.lock(lock)).try_take():
                continue
            taken.update(by_lock[lock])
        yield taken


def _lock_of(name: str) -> str:
    return f"name-{digest_of(encode_text(name))[:2]}"
