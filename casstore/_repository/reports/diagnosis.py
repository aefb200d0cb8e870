"""Examines a store's location, for `casstore doctor`."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from casstore._backends.bucket.settings import cache_bytes, cache_folder
from casstore._backends.opening import is_bucket, open_backend, resolve_location
from casstore._runtime.locks import Lock
from casstore._runtime.mounts import mount_of
from casstore.errors import CasStoreError


@dataclass(frozen=True)
class Finding:
    topic: str
    state: str
    advice: str | None = None


def examine_location(location: str | None) -> Iterator[Finding]:
    """Report on a store and its file system.

    A path without a store is examined as a place for one.
    """
    if location is not None:
        try:
            yield Finding("store", open_backend(resolve_location(location), create=False).root)
        except (CasStoreError, ImportError, OSError) as error:
            yield Finding("store", str(error))
        if is_bucket(location := resolve_location(location)):
            yield Finding("cache", f"{cache_bytes():,} bytes at most, in {cache_folder()}")
            location = cache_folder()
    folder = location or os.getcwd()
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    mount = mount_of(folder)
    volatile = (
        "it is held in memory, so nothing survives a restart" if mount.kind == "tmpfs" else None
    )
    yield Finding("file system", f"{mount.kind} at {folder}", volatile)
    try:
        excludes = _flock_excludes(folder)
    except OSError as error:
        advice = "writing needs a writable folder and flock; read_only=True needs neither"
        yield Finding("locking", f"could not be tried: {error.strerror}", advice)
        return
    if not excludes:
        yield Finding("locking", "flock excludes nobody", "run only one writer at a time")
    elif hazard := mount.lock_hazard or mount.cache_hazard:
        advice = "gc needs offline=True"
        if mount.needs_leases:
            advice = "gc uses leases in format 2"
        yield Finding("locking", f"flock works on this host, but {hazard}", advice)
    else:
        yield Finding("locking", "flock works")


def _flock_excludes(folder: str) -> bool:
    with (
        tempfile.NamedTemporaryFile(dir=folder, prefix=".casstore-") as file,
        Lock(file.name) as first,
        Lock(file.name) as second,
    ):
        return first.try_take() and not second.try_take()
