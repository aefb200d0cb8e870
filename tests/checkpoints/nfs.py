"""Clients of one folder that cache lookups and listings as nfs(5) describes, by a simulated clock.

A client trusts what it has seen of a folder, missing names included, for `acdirmax` seconds or
until it changes that folder itself. A cached name leads to the file that it led to, wherever that
is now, and to ESTALE if it has been removed. Locks reach every client.
"""

import errno
import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from casstore import Store
from casstore._backends.directory import Directory, _StoredFile
from casstore._backends.directory_writer import DirectoryWriter
from casstore._backends.local import parent_of
from casstore._runtime.mounts import Mount

ACDIRMAX = 60
DEFAULT_MOUNT = Mount("nfs4", frozenset({"rw", "hard", "local_lock=none"}))


class Server:
    def __init__(self, root):
        self.root, self.now, self.clients = Path(root), 0.0, []

    def client(self):
        store = Store(self.root, durable=False)
        backend = store._repository.backend
        backend.__class__, backend.server, backend.cache = _Client, self, {}
        backend.local._mount = DEFAULT_MOUNT
        self.clients.append(backend)
        return store


class _Client(Directory):
    def _folder(self, folder):
        """Return a descriptor of each file, as its handle, and None for each subfolder."""
        seen_at, entries = self.cache.get(folder, (-ACDIRMAX, None))
        if self.server.now - seen_at >= ACDIRMAX:
            entries = {
                entry.name: None if entry.is_dir() else _StoredFile(entry.path, entry.path)
                for entry in self.local.entries(folder)
            }
            self.cache[folder] = self.server.now, entries
        return entries

    def _handle(self, path):
        return self._folder(parent_of(path)).get(path.rpartition("/")[2])

    def open(self, path, first_bytes=None):
        if (handle := self._handle(path)) is None:
            return None
        if not os.fstat(handle.fd).st_nlink:
            self.cache.pop(parent_of(path), None)  # the kernel looks again after ESTALE
            if (handle := self._handle(path)) is None:
                return None
            if not os.fstat(handle.fd).st_nlink:
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return _StoredFile(f"/proc/self/fd/{handle.fd}", path)

    def size(self, path):
        return handle.size if (handle := self._handle(path)) else None

    def existing(self, paths):
        return [path for path in paths if self._handle(path)]

    def walk(self, top, enter, damage=None):
        entries = self._folder(top)
        if entries or os.path.isdir(self.local.locate(top)):
            yield top, {f"{top}/{name}": None for name, file in entries.items() if file}
        for name in [name for name, file in entries.items() if not file and enter and enter(name)]:
            yield from self.walk(f"{top}/{name}", enter)

    def folder(self, tree):
        return None  # so that the engine opens no file past the cache

    def writer(self, *, durable):
        writer = DirectoryWriter(self.local, durable=durable)
        for method, at in {
            "add": 1,
            "overwrite_durably": 1,
            "replace": 1,
            "delete": 0,
            "discard": 0,
        }.items():
            setattr(writer, method, self._changing(getattr(writer, method), at))
        return writer

    def _changing(self, change, at):
        def changing(*arguments):
            try:
                return change(*arguments)
            finally:
                folder = parent_of(arguments[at])
                self.cache.pop(folder, None)
                while "/" in folder:  # it may have made the folder too
                    folder, _, name = folder.rpartition("/")
                    if name not in self.cache.get(folder, (0, {}))[1]:
                        self.cache.pop(folder, None)

        return changing


@contextmanager
def served(root):
    server = Server(root)
    with patch("casstore.checkpoints._space.time", SimpleNamespace(monotonic=lambda: server.now)):
        yield server
    for client in server.clients:
        client.cache.clear()
