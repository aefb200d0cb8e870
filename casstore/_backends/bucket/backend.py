"""The back end for a bucket: objects below a prefix, in the layout of a directory."""

import errno
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from casstore._backends import tombstones
from casstore._backends.base import (
    Backend,
    Check,
    Damage,
    Fence,
    Filter,
    Guard,
    InMemory,
    Listing,
    LruFolder,
    Payload,
    Writer,
)
from casstore._backends.bucket.changes import ManifestChange
from casstore._backends.bucket.client import CONCURRENCY, Client, Entry
from casstore._backends.bucket.conditions import Conditions
from casstore._backends.bucket.downloads import Ranged, Streamed
from casstore._backends.bucket.lru import BucketLruFolder
from casstore._backends.bucket.settings import Service
from casstore._backends.bucket.spilling import SpillingFolder, SpillingStaging
from casstore._backends.lease_files import new_id
from casstore._backends.local import LEASES, parent_of
from casstore._backends.staging import StagedFile
from casstore._format import digests
from casstore._format.digests import digest_of
from casstore._format.names import SUFFIX, encode_text
from casstore._runtime import files
from casstore._runtime.files import Readable
from casstore._runtime.memory import Data

_DOOMED = ".doomed-"


class Bucket(Backend):
    concurrency = CONCURRENCY
    requests_may_arrive_late = True
    lists_in_order = True

    def __init__(self, root: str, cache: str) -> None:
        service = Service(root)
        self.root = root
        self.client = Client(service)
        self.conditions = Conditions(self.client, root)
        self.id = digest_of(encode_text(f"{service.endpoint} {root}"))[:32]
        self.local = SpillingFolder(f"{cache}/buckets/{self.id}", cache)
        self.doomed: set[str] = set()
        """The objects that a listing has shown to be the target of an unanswered DELETE."""
        self.tombstones: dict[str, float] = {}
        """The tombstones that listings have shown, with their times."""

    def needs_leases(self) -> bool:
        return True

    def writer(self, *, durable: bool) -> Writer:
        return _BucketWriter(self)

    def lru_folder(self, folder: str, lock: str, max_bytes: int | None, durable: bool) -> LruFolder:
        options = lock, max_bytes, durable
        return BucketLruFolder(self.local, folder, SUFFIX, *options, self.client, self.conditions)

    def open(self, path: str, first_bytes: int | None = None) -> Readable | None:
        if first_bytes is None:
            if (response := self.client.get(path)) is None:
                return None
            if not tombstones.has_size_of_one(path, response.entry.size):
                return Streamed(response)
            content = b"".join(response.body)
            return None if tombstones.is_one(content) else InMemory(content, path)
        try:
            options = {"range": (0, first_bytes)} if first_bytes else {"head": True}
            response = self.client.get(path, **options)
        except OSError as error:
            if error.errno != errno.ERANGE or not first_bytes:
                raise
            return self.open(path, 0)  # an empty object has no range
        if response is None:
            return None
        first = next(response.body, b"")
        file = Ranged(self.client, response, first, partial(self._flag_as_damaged, path))
        if os.path.exists(self.damage_flag_of(path)):
            file.is_intact = False
        elif response.is_marked:
            file.is_intact = True
        return file

    def damage_flag_of(self, path: str) -> str:
        """Return the location of the local file that flags an object as damaged.

        An object that is corrupted inside the service keeps its upload mark, so dedup would trust
        it. The flag makes the next save check its content, and repair it.
        """
        return self.local.locate(f"damaged-{path.replace('/', '-')}")

    def _flag_as_damaged(self, path: str) -> None:
        with suppress(OSError):
            self.local.make_folder("locks")  # this also recreates a deleted root
            files.Descriptor(self.damage_flag_of(path), os.O_WRONLY | os.O_CREAT).close()

    def size(self, path: str) -> int | None:
        entry = self.client.head(path)
        return None if entry is None or tombstones.has_size_of_one(path, entry.size) else entry.size

    def times(self, folder: str) -> dict[str, float]:
        return {entry.path: entry.written_at for entry in self.client.children(folder)}

    def existing(self, paths: Sequence[str]) -> list[str]:
        if len(paths) == 1:
            return [path for path in paths if self.size(path) is not None]
        listed = {entry.path for entry in self._files(self.client.children(parent_of(paths[0])))}
        return [path for path in paths if path in listed]

    def walk(self, top: str, enter: Filter | None, damage: Damage | None = None) -> Listing:
        entries = self.client.children(top) if enter is None else self._below(top, enter)
        yield top, {}  # a bucket does not distinguish an empty folder from a missing one
        for folder, group in itertools.groupby(
            self._files(entries), lambda entry: parent_of(entry.path)
        ):
            yield folder, {entry.path: entry.size for entry in group}

    def entries(self, folder: str) -> Iterator[Entry]:
        """Yield the files below a folder, with their ETags and times."""
        return self._files(self.client.entries(folder))

    def _files(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Yield the files in a listing, and take note of its warnings and tombstones."""
        for entry in entries:
            target, is_warning, _ = entry.path.partition(_DOOMED)
            if is_warning and digests.parse_path(target):
                self.doomed.add(target)
            elif tombstones.has_size_of_one(entry.path, entry.size):
                self.tombstones[entry.path] = entry.written_at
            else:
                yield entry

    def _below(self, top: str, enter: Filter) -> Iterator[Entry]:
        for entry in self.client.entries(top):
            folders = entry.path[len(top) + 1 :].split("/")[:-1]
            if entry.path.startswith(f"{top}/") and all(map(enter, folders)):
                yield entry


class _BucketWriter(Writer):
    """A writer that publishes with PUT, which is atomic, and durable once it is acknowledged."""

    def __init__(self, bucket: Bucket) -> None:
        super().__init__(SpillingStaging(bucket.local))
        self._bucket = bucket
        self._client = bucket.client

    def add(self, payload: Payload, path: str) -> None:
        content = _content_of(payload)
        if self.may_vanish(path):
            folder, _, name = path.rpartition("/")
            self._client.add(f"{folder}/{new_id()}-{name.rpartition('-')[2]}", content)
        self._client.add(path, content)  # readers look here first
        files.discard(self._bucket.damage_flag_of(path))

    def overwrite_durably(self, payload: Payload, path: str) -> None:
        self.add(payload, path)

    def may_vanish(self, path: str) -> bool:
        return path in self._bucket.doomed

    def adopt(self, file: Readable, *, checked: bool = False) -> None:
        if file.is_intact is False:  # it was flagged, but has since passed a check
            files.discard(self._bucket.damage_flag_of(file.label))

    def replace(
        self, payload: Payload, path: str, check: Check | None, guard: Guard | None = None
    ) -> None:
        content = _content_of(payload)
        data = content.read_bytes() if isinstance(content, Path) else content
        if path.startswith(f"{LEASES}/"):  # that protocol allows for late requests
            return self._client.put(path, data, self.unanswered)
        return self._change(path).replace(data, check, guard)

    def fence_off(self, fence: Fence) -> bool:
        return self._change(fence.path).fence_off(fence.token)

    def delete(self, path: str, check: Check | None = None) -> None:
        if digests.parse_path(path):
            self.retire(path)
        else:
            self._change(path).delete(check)

    def _change(self, path: str) -> ManifestChange:
        return ManifestChange(self._client, self._bucket.conditions, path, self.unanswered)

    def retire(self, path: str) -> None:
        # No condition can stop a late DELETE here, since the same content gets the same ETag. So
        # leave a warning beside the object for as long as the request may arrive.
        self._client.add(warning := f"{path}{_DOOMED}{new_id()}", b"")
        self.discard(path)
        if path not in self.unanswered:
            with suppress(OSError):
                self.discard(warning)

    def discard(self, path: str) -> None:
        if not path.endswith("/"):  # a folder disappears with its last object
            self._client.delete(path, self.unanswered)
            files.discard(self._bucket.damage_flag_of(path))

    def clear_tombstones(self, is_old: Callable[[float], bool], *, offline: bool) -> None:
        def clear(path: str) -> None:
            self._change(path).clear_tombstone(is_old)
            listed.pop(path, None)

        listed = self._bucket.tombstones
        if listed and (offline or self._bucket.conditions.hold_on_deletes()):
            paths = [path for path, at in listed.copy().items() if offline or is_old(at)]
            self._bucket.parallel_map(clear, paths)


def _content_of(payload: Payload) -> Data | Path:
    if isinstance(payload, StagedFile):
        return Path(payload.seal(sync=False).location)
    return payload[0] if len(payload) == 1 else b"".join(payload)
