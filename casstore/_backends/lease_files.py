"""The files in `leases/`, which coordinate writers and collectors that share no lock.

"Leases" in docs/format.md describes each kind of file, and the protocol.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from casstore._backends.base import Backend, Fence, Writer
from casstore._backends.local import LEASES
from casstore._format import digests
from casstore._runtime.cancellation import POLL_SECONDS, cancellation
from casstore._runtime.files import again_if_stale

WRITERS, COLLECTORS = f"{LEASES}/writers", f"{LEASES}/collectors"

LEASE, BEAT, PIN = "lease", "beat", "pin"
PROPOSAL, AWAITED, SWEEP = "proposal", "awaited", "sweep"

ENDED = "ended"
"""The first line of a sweep whose collector has ended, but has left unanswered requests."""

_FOLDERS = dict.fromkeys([LEASE, BEAT, PIN], WRITERS)
_FOLDERS |= dict.fromkeys([PROPOSAL, AWAITED, SWEEP], COLLECTORS)
_FILE = re.compile(f".*/({'|'.join(_FOLDERS)})-([0-9a-f]{{32}})(?:-([0-9]+))?")
_HURRIED_SECONDS = 0.5  # how long a failed or cancelled call waits for its files to be removed


class LeaseFile(NamedTuple):
    """One lease file. Its content is lines of text."""

    kind: str
    owner: str
    number: int = 0

    @property
    def path(self) -> str:
        ending = f"-{self.number}" if self.number else ""
        return f"{_FOLDERS[self.kind]}/{self.kind}-{self.owner}{ending}"

    def write(self, writer: Writer, lines: Iterable[str] = ()) -> None:
        writer.replace(["".join(f"{line}\n" for line in lines).encode()], self.path, None)

    def read(self, backend: Backend) -> list[str] | None:
        def read() -> list[str] | None:
            if (file := backend.open(self.path)) is None:
                return None
            with file:
                return file.read(0, file.size).decode(errors="replace").splitlines()

        return again_if_stale(read)

    def exists(self, backend: Backend) -> bool:
        if (file := backend.open(self.path, 0)) is not None:  # not `stat`, which NFS caches
            file.release()
        return file is not None


def new_id() -> str:
    return os.urandom(16).hex()


def parse_path(path: str) -> LeaseFile | None:
    """Parse the path of a lease file. Return None for any other path."""
    if (match := _FILE.fullmatch(path)) is None:
        return None
    note = LeaseFile(match[1], match[2], int(match[3] or 0))
    return note if note.path == path else None


def list_files(backend: Backend, folder: str) -> list[LeaseFile]:
    paths = (path for _, files in backend.walk(folder, None) for path in files)
    return sorted(filter(None, map(parse_path, paths)))


def key_of(line: str) -> str:
    """Return the key that a line of a sweep file names: a chunk's digest or a generation id."""
    return line if (parsed := digests.parse_path(line)) is None else parsed[0]


def fence_in(pin: list[str]) -> Fence | None:
    """Return the fence in the first line of a pin file. Only the pin of a commit has one."""
    return Fence(*pin[0].split(" ", 1)) if pin and " " in pin[0] else None


def remove_best_effort(remove: Callable[[], None], *, hurried: bool) -> None:
    """Call `remove` on another thread and ignore its I/O errors. Leftovers only delay `gc()`.

    Wait for it to finish, but only briefly if `hurried` or if the operation is cancelled.
    """

    def run() -> None:
        with suppress(OSError):
            remove()

    try:  # a new thread does not inherit the caller's cancellation
        (thread := threading.Thread(target=run, name="casstore-lease", daemon=True)).start()
    except RuntimeError:  # no thread can be started, as at exit
        return run()
    deadline = time.monotonic() + _HURRIED_SECONDS
    while thread.is_alive() and not (hurried and time.monotonic() > deadline):
        thread.join(POLL_SECONDS)
        hurried = hurried or bool(cancellation.get())
    return None
