"""The back end for a bucket: objects below a prefix, in the layout of a directory."""

import errno
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from casstore._backends.base import (
    ABSENT,
    Backend,
    Check,
    Damage,
    Fence,
    Filter,
    Guard,
    Listing,
    LruFolder,
    Payload,
    Writer,
)
from casstore._backends.bucket.client import CONCURRENCY, Client, Entry, RefusedError
from casstore._backends.bucket.conditions import Conditions
from casstore._backends.bucket.downloads import Ranged, Streamed
from casstore._backends.bucket.lru import BucketLruFolder
from casstore._backends.bucket.settings import Service
from casstore._backends.bucket.spilling import SpillingFolder, SpillingStaging
from casstore._backends.local import parent_of
from casstore._backends.staging import StagedFile
from casstore._format.digests import digest_of
from casstore._format.manifest import PREAMBLE_BYTES
from casstore._format.names import SUFFIX, encode_text
from casstore._runtime import files
from casstore._runtime.cancellation import Backoff
from casstore._runtime.files import Readable
from casstore._runtime.memory import Data

_CONDITIONAL_TRIES = 10
_FENCED_TRIES = 3
_ANY = "any"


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

    def needs_leases(self) -> bool:
        return True

    def writer(self, *, durable: bool) -> Writer:
        return _BucketWriter(self)

    def lru_folder(self, folder: str, lock: str, max_bytes: int | None, durable: bool) -> LruFolder:
        return BucketLruFolder(self.local, folder, SUFFIX, lock, max_bytes, durable, self.client)

    def open(self, path: str, first_bytes: int | None = None) -> Readable | None:
        if first_bytes is None:
            return None if (response := self.client.get(path)) is None else Streamed(response)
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
        return None if (entry := self.client.head(path)) is None else entry.size

    def times(self, folder: str) -> dict[str, float]:
        return {entry.path: entry.written_at for entry in self.client.children(folder)}

    def existing(self, paths: Sequence[str]) -> list[str]:
        if len(paths) == 1:
            return [path for path in paths if self.size(path) is not None]
        listed = {entry.path for entry in self.client.children(parent_of(paths[0]))}
        return [path for path in paths if path in listed]

    def walk(self, top: str, enter: Filter | None, damage: Damage | None = None) -> Listing:
        entries = self.client.children(top) if enter is None else self._below(top, enter)
        yield top, {}  # a bucket does not distinguish an empty folder from a missing one
        for folder, group in itertools.groupby(entries, lambda entry: parent_of(entry.path)):
            yield folder, {entry.path: entry.size for entry in group}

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
        self._client.put(path, _content_of(payload))
        files.discard(self._bucket.damage_flag_of(path))

    def overwrite_durably(self, payload: Payload, path: str) -> None:
        self.add(payload, path)

    def adopt(self, file: Readable, *, checked: bool = False) -> None:
        if file.is_intact is False:  # it was flagged, but has since passed a check
            files.discard(self._bucket.damage_flag_of(file.label))

    def replace(
        self, payload: Payload, path: str, check: Check | None, guard: Guard | None = None
    ) -> None:
        content = _content_of(payload)
        if check is None and guard is None:
            return self._client.put(path, content)
        data = content.read_bytes() if isinstance(content, Path) else content
        guard = guard or (lambda _: None)

        def try_put(current: Entry | None) -> bool:
            guard(Fence(path, _token_of(current)))
            try:
                self._client.put_if(path, data, current)
            except RefusedError:
                # If the response to a successful PUT is lost, its retry is refused.
                return self._is_stored(path, data)
            return True

        if check is not None:
            self._bucket.conditions.require_on_puts()
            for current in self._attempts(path, check):
                if try_put(current):
                    break
            return None
        # The caller needs no condition, but with one, a collector can tell when the PUT can no
        # longer take effect. After losing several races, write without a condition.
        for _ in range(_FENCED_TRIES):
            if try_put(self._client.head(path)):
                return None
        guard(Fence(path, _ANY))
        return self._client.put(path, data)

    def fence_off(self, fence: Fence) -> bool:
        """Return whether another writer's PUT can no longer replace an object.

        A PUT cannot be stopped, but its condition may no longer hold.
        """
        if fence.token in (ABSENT, _ANY):
            return fence.token == ABSENT
        return fence.token != _token_of(self._client.head(fence.path))

    def _is_stored(self, path: str, manifest: Data) -> bool:
        """Return whether `path` holds this manifest, by comparing the checksums at their starts."""
        if (file := self._bucket.open(path)) is None:
            return False
        with file:
            return file.read(0, min(file.size, PREAMBLE_BYTES)) == manifest[:PREAMBLE_BYTES]

    def delete(self, path: str, check: Check | None = None) -> None:
        if check is None:
            return self.discard(path)
        self._bucket.conditions.require_on_deletes()
        for current in self._attempts(path, check):
            if current is not None:
                with suppress(RefusedError):
                    return self._client.delete_if(current)
        return None

    def discard(self, path: str) -> None:
        if not path.endswith("/"):  # a folder disappears with its last object
            self._client.delete(path)
            files.discard(self._bucket.damage_flag_of(path))

    def _attempts(self, path: str, check: Check) -> Iterator[Entry | None]:
        """Yield the object at `path` for each attempt, once `check` passes. Raise after the last.

        S3 may refuse a request whose condition holds, if a competing request is in flight.
        """
        backoff = Backoff(0.005, 2)
        for _ in range(_CONDITIONAL_TRIES):
            current = self._client.head(path)
            check()
            yield current
            backoff.sleep()
        problem = "The service keeps refusing a request whose condition holds. Try again later"
        raise OSError(errno.EBUSY, problem, f"{self._bucket.root}/{path}")


def _token_of(current: Entry | None) -> str:
    return ABSENT if current is None else current.e_tag or _ANY


def _content_of(payload: Payload) -> Data | Path:
    if isinstance(payload, StagedFile):
        return Path(payload.seal(sync=False).location)
    return payload[0] if len(payload) == 1 else b"".join(payload)
