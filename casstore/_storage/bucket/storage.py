"""A store's files as the objects below a prefix, in the layout of a directory."""

import errno
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from casstore._format.digests import digest_of
from casstore._format.names import encode_text
from casstore._storage import files
from casstore._storage.base import Storage
from casstore._storage.bucket import settings
from casstore._storage.bucket.client import Client, Entry
from casstore._storage.bucket.conditions import Conditions
from casstore._storage.bucket.downloads import Ranged, Streamed
from casstore._storage.bucket.writer import BucketWriter
from casstore._storage.directory import Directory
from casstore._storage.files import parent_of


class Bucket(Storage):
    is_remote = True
    min_width = 16

    def __init__(self, root: str) -> None:
        self.root = root
        service = settings.Service(root)
        self.client = Client(service)
        self.conditions = Conditions(self.client, root)
        self.cache_bytes = settings.cache_bytes()
        self.cache_folder = settings.cache_folder()
        self.id = digest_of(encode_text(f"{service.endpoint} {root}"))[:32]
        self._local = Directory(f"{self.cache_folder}/buckets/{self.id}")

    @property
    def local(self) -> Directory:
        if not os.path.isdir(self._local.root):  # a cache may be deleted at any time
            os.makedirs(self.cache_folder, 0o700, exist_ok=True)
            os.makedirs(self._local.root, exist_ok=True)
        return self._local

    @property
    def lock_hazard(self) -> str:
        return "a bucket has no locks"

    def writer(self, *, durable: bool, small_files: int = 0) -> BucketWriter:
        return BucketWriter(self)

    def open(self, path: str) -> Streamed | None:
        return None if (response := self.client.get(path)) is None else Streamed(response)

    def open_content(self, path: str, first_bytes: int) -> Ranged | None:
        try:
            options = {"range": (0, first_bytes)} if first_bytes else {"head": True}
            response = self.client.get(path, **options)
        except OSError as error:
            if error.errno != errno.ERANGE or not first_bytes:
                raise
            return self.open_content(path, 0)  # an empty object has no range
        if response is None:
            return None
        first = b"".join(response.body) if first_bytes else b""
        file = Ranged(self.client, response, first, partial(self._suspect, path))
        file.vouched_for = response.is_marked and not os.path.exists(self._note_on(path))
        return file

    # An object that rots inside the service keeps its mark. Once a read here has found that, a
    # note makes the next save look at its bytes, and so repair it.

    def _note_on(self, path: str) -> str:
        return self._local.locate(f"damaged-{path.replace('/', '-')}")

    def _suspect(self, path: str) -> None:
        with suppress(OSError):
            _ = self.local
            files.Descriptor(self._note_on(path), os.O_WRONLY | os.O_CREAT).close()

    def clear_suspicion(self, path: str) -> None:
        files.discard(self._note_on(path))

    def size(self, path: str) -> int | None:
        return None if (entry := self.client.head(path)) is None else entry.size

    def existing(self, paths: Sequence[str]) -> list[str]:
        found = set(self.children(parent_of(paths[0]))[1])
        return [path for path in paths if path in found]

    def children(self, folder: str) -> tuple[list[str], list[str]]:
        folders, entries = self.client.children(folder)
        return folders, [entry.path for entry in entries if parent_of(entry.path) == folder]

    def walk(self, top: str, enter: Callable[[str], bool]) -> Iterator[tuple[str, list[str]]]:
        paths = (entry.path for entry in self._below(top, enter))
        return ((folder, list(group)) for folder, group in itertools.groupby(paths, parent_of))

    def sizes(self, top: str, enter: Callable[[str], bool]) -> Iterator[tuple[str, int]]:
        return ((entry.path, entry.size) for entry in self._below(top, enter))

    def _below(self, top: str, enter: Callable[[str], bool]) -> Iterator[Entry]:
        for entry in self.client.entries(top):
            folders = entry.path[len(top) + 1 :].split("/")[:-1]
            if entry.path.startswith(f"{top}/") and all(map(enter, folders)):
                yield entry

    def has_lost(self, folder: str) -> bool:
        return False  # an empty folder and a missing one are the same thing

    def sync(self, folders: Iterable[str]) -> None:
        """A request that was answered is durable."""

    def discard(self, path: str) -> None:
        self.client.delete(path)
        self.clear_suspicion(path)

    def discard_folder(self, folder: str) -> None:
        """It went with its last file."""
