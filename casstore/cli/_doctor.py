"""`casstore doctor`."""

import fcntl
import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict

from casstore import Store, __version__
from casstore._gpu.diagnosis import Finding, examine
from casstore._storage.bucket.settings import cache_bytes, cache_folder
from casstore._storage.mounts import mount_of
from casstore._storage.opening import is_bucket, resolve_location
from casstore.cli._output import Outcome, table
from casstore.errors import CasStoreError


def doctor(options: Namespace) -> Outcome:
    """report on the GPU stack and the file system, and on what to install or change"""
    findings = [Finding("casstore", __version__), *examine(), *_examine_disk(options.store)]
    rows = []
    for finding in findings:
        rows.append((finding.topic, finding.state))
        if finding.advice:
            rows.append(("", f"-> {finding.advice}"))
    return Outcome([asdict(finding) for finding in findings], table(rows))


def _examine_disk(location: str | None) -> Iterator[Finding]:
    """Creates no store: a path that does not exist yet stands for the disk that it would be on."""
    if location is not None:
        try:
            yield Finding("store", Store(location, read_only=True).location)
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
        "it lives in memory, so nothing survives a restart" if mount.kind == "tmpfs" else None
    )
    yield Finding("file system", f"{mount.kind} at {folder}", volatile)
    try:
        excludes = _flock_excludes(folder)
    except OSError as error:
        advice = "writing needs a writable folder and flock; read_only=True needs neither"
        yield Finding("locking", f"could not be tried: {error.strerror}", advice)
        return
    if not excludes:
        yield Finding("locking", "flock excludes nobody", "keep to one writer at a time")
    elif hazard := mount.lock_hazard:
        advice = "gc needs offline=True, and conditional writes hold only within one host"
        yield Finding("locking", f"flock works on this host, but {hazard}", advice)
    else:
        yield Finding("locking", "flock works")


def _flock_excludes(folder: str) -> bool:
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".casstore-") as first:
        fcntl.flock(first, fcntl.LOCK_EX)
        with open(first.name, "r+b") as second:
            try:
                fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False
