"""Fails each system call of each kind of write in turn, and makes every read and write short."""

import errno
import itertools
import os
import random
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from casstore import Store
from tests.trials import syscalls, workload
from tests.trials.workload import State, Step

# A failure of any other call may be absorbed: closing a file that was only read, say.
_NEVER_ABSORBED = ("write", "fsync", "syncfs", "rename")


class _FailNth:
    def __init__(self, number: int, code: int) -> None:
        self._left = number
        self._code = code
        self.failed: str | None = None

    def __call__(self, name: str, real: Callable[..., Any], arguments: Any) -> Any:
        self._left -= 1
        if self._left == 0:
            self.failed = name
            if name == "close":
                real(*arguments)  # Linux frees the descriptor even then
            raise OSError(self._code, os.strerror(self._code))
        return None if name in ("fsync", "syncfs") else real(*arguments)


def _listing(root: Path) -> dict[str, tuple[int, int] | None]:
    """Each folder and file, parents first, and each file's inode and size."""
    found: dict[str, tuple[int, int] | None] = {}
    folders = [str(root)] * root.exists()
    for folder in folders:
        for entry in os.scandir(folder):
            path = entry.path[len(str(root)) :]
            if entry.is_dir():
                found[path] = None
                folders.append(entry.path)
            else:
                found[path] = entry.inode(), entry.stat().st_size
    return found


def _restore(root: Path, start: Path, wanted: dict[str, Any], found: dict[str, Any]) -> None:
    """Make `root` a copy of `start` by hard links, touching only what differs."""
    for path in reversed(found):
        if found[path] != wanted.get(path, "absent"):
            (os.unlink if found[path] else os.rmdir)(f"{root}{path}")
    for path in wanted:
        if wanted[path] != found.get(path, "absent"):
            if wanted[path]:
                os.link(f"{start}{path}", f"{root}{path}")
            else:
                os.makedirs(f"{root}{path}")


def _try_once(step: Step, root: Path, fault: _FailNth) -> tuple[str, OSError | None]:
    descriptors, error = syscalls.open_descriptors(), None
    try:
        with syscalls.intercepted(fault):
            step.act(root)
    except OSError as raised:
        error = raised  # kept, so that nothing gets closed merely because its frame is freed
    where = f"{step.title}, when {fault.failed} failed"
    assert syscalls.open_descriptors() == descriptors, f"{where}: a descriptor leaked"
    assert not workload.temporary_files(root), f"{where}: a temporary file leaked"
    may_absorb = step.shares or step.is_lenient or fault.failed not in _NEVER_ABSORBED
    assert error or may_absorb, f"{where}: no error came"
    return where, error


def _judge(step: Step, before: State, found: State, where: str, error: OSError | None) -> None:
    if step.is_lenient:
        workload.require_between(found, before, step.after, where)
    elif error is None:
        assert found == step.after, f"{where}: it returned, but is not done"
    else:
        # A put may leave its blob, a dataset may fail once it is sealed, and a pull or a batch may
        # leave some of its names. Each is then whole.
        may_stay = ("blob:", "dataset", "pulled", "many/")
        done = {key: data for key, data in step.after.items() if found.get(key) == data}
        allowed = {key: data for key, data in done.items() if key.startswith(may_stay)}
        removed = {key for key in before.keys() - step.after.keys() if key.startswith("many/")}
        standing = {key: data for key, data in before.items() if key in found or key not in removed}
        assert found == standing | allowed, f"{where}: the old state does not stand"


def fail_each_call(step: Step, start: Path, code: int, one_in: int) -> int:
    root = start.with_name("trial")
    wanted = {at: file for at, file in _listing(start).items() if not at.startswith("/locks")}
    before = workload.read_state(Store(start)) if wanted else {}
    listing, states = _listing(root), {}
    for failures, number in enumerate(itertools.count(1, one_in)):
        if wanted:
            _restore(root, start, wanted, listing)
        else:
            shutil.rmtree(root, ignore_errors=True)
        outcome = _try_once(step, root, fault := _FailNth(number, code))
        # Most failures leave the very files that were there, which need reading only once.
        listing = _listing(root)
        files = frozenset(item for item in listing.items() if item[1] and "/locks/" not in item[0])
        if files not in states or not files <= wanted.items():
            states[files] = workload.read_state(Store(root))
            listing = _listing(root)
        _judge(step, before, states[files], *outcome)
        if fault.failed is None:
            return failures
    raise AssertionError


def _shortening(seed: int) -> Callable[..., Any]:
    chance = random.Random(seed)

    def hook(name: str, real: Callable[..., Any], arguments: Any) -> Any:
        if name in ("read", "write"):
            fd, size = arguments
            return real(fd, chance.randint(min(1, size), size))
        return real(*arguments)

    return hook


def run(folder: Path, repeats: int, seed: int) -> str:
    """The kinds of write take the two errors in turn, so from two repeats on each gets both."""
    failures, codes = 0, (errno.ENOSPC, errno.EIO)
    with workload.scaled_down(), workload.in_memory(folder) as scratch:
        for repeat in range(seed, seed + repeats):
            root = scratch / str(repeat)
            for turn, step in enumerate(workload.steps(repeat), repeat):
                if step.set_up:
                    step.set_up(root)
                one_in = 11 if step.is_lenient and repeats == 1 else 1  # those are long
                failures += fail_each_call(step, root, codes[turn % 2], one_in)
                with syscalls.intercepted(_shortening(repeat)):
                    step.act(root)
                    assert workload.read_state(Store(root)) == step.after, (
                        f"{step.title}, short I/O"
                    )
    return f"{failures:,} failed system calls"
