"""The files in `leases/`, by which writers and collectors that share no lock see each other."""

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

WRITERS, COLLECTORS = f"{LEASES}/writers", f"{LEASES}/collectors"

LEASE, BEAT, PIN = "lease", "beat", "pin"
PROPOSAL, AWAITED, SWEEP = "proposal", "awaited", "sweep"

_FOLDERS = dict.fromkeys([LEASE, BEAT, PIN], WRITERS)
_FOLDERS |= dict.fromkeys([PROPOSAL, AWAITED, SWEEP], COLLECTORS)
_FILE = re.compile(f".*/({'|'.join(_FOLDERS)})-([0-9a-f]{{32}})(?:-([0-9]+))?")
_HURRIED_SECONDS = 0.5  # that a failed or cancelled call waits for its files to go


class Note(NamedTuple):
    """One file, of lines of text."""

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
        if (file := backend.open(self.path)) is None:
            return None
        with file:
            return file.read(0, file.size).decode(errors="replace").splitlines()

    def exists(self, backend: Backend) -> bool:
        if (file := backend.open(self.path, 0)) is not None:  # NFS caches a `stat`
            file.release()
        return file is not None


def new_id() -> str:
    return os.urandom(16).hex()


def note_at(path: str) -> Note | None:
    if (match := _FILE.fullmatch(path)) is None:
        return None
    note = Note(match[1], match[2], int(match[3] or 0))
    return note if note.path == path else None


def listed(backend: Backend, folder: str) -> list[Note]:
    paths = (path for _, found in backend.walk(folder, None) for path in found)
    return sorted(filter(None, map(note_at, paths)))


def key_of(line: str) -> str:
    """The digest in a line of a sweep, or else the generation's id that it is."""
    return line if (parsed := digests.parse_path(line)) is None else parsed[0]


def fence_in(pin: list[str]) -> Fence | None:
    return Fence(*pin[0].split(" ", 1)) if pin and " " in pin[0] else None


def tidy_up(remove: Callable[[], None], *, hurried: bool) -> None:
    """Remove files that only delay collection if they stay. No error or stall holds a call up."""

    def run() -> None:
        with suppress(OSError):
            remove()

    try:  # on a thread, which is not cancelled with its caller
        (thread := threading.Thread(target=run, name="casstore-lease", daemon=True)).start()
    except RuntimeError:  # at exit
        return run()
    deadline = time.monotonic() + _HURRIED_SECONDS
    while thread.is_alive() and not (hurried and time.monotonic() > deadline):
        thread.join(POLL_SECONDS)
        hurried = hurried or bool(cancellation.get())
    return None
