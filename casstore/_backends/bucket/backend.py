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
        return BucketLruFolder(self.client, self.local, folder, SUFFIX, lock, max_bytes, durable)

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
        file = Ranged(self.client, response, first, partial(self._suspect, path))
        file.is_intact = False if os.path.exists(self.note_on(path)) else response.is_marked or None
        return file

    # An object that rots inside the service keeps its mark. Once a read here has found that, a
    # note makes the next save look at its bytes, and so repair it.

    def note_on(self, path: str) -> str:
        return self.local.locate(f"damaged-{path.replace('/', '-')}")

    def _suspect(self, path: str) -> None:
        with suppress(OSError):
            self.local.make_folder("locks")  # and with it the root, which may have been deleted
            files.Descriptor(self.note_on(path), os.O_WRONLY | os.O_CREAT).close()

    def size(self, path: str) -> int | None:
        return None if (entry := self.client.head(path)) is None else entry.size

    def times(self, folder: str) -> dict[str, float]:
        return {entry.path: entry.written_at for entry in self.client.children(folder)}

    def existing(self, paths: Sequence[str]) -> list[str]:
        if len(paths) == 1:
            return [path for path in paths if self.size(path) is not None]
        found = {entry.path for entry in self.client.children(parent_of(paths[0]))}
        return [path for path in paths if path in found]

    def walk(self, top: str, enter: Filter | None, damage: Damage | None = None) -> Listing:
        entries = self.client.children(top) if enter is None else self._below(top, enter)
        yield top, {}  # an empty folder and a missing one are the same thing
        for folder, group in itertools.groupby(entries, lambda entry: parent_of(entry.path)):
            yield folder, {entry.path: entry.size for entry in group}

    def _below(self, top: str, enter: Filter) -> Iterator[Entry]:
        for entry in self.client.entries(top):
            folders = entry.path[len(top) + 1 :].split("/")[:-1]
            if entry.path.startswith(f"{top}/") and all(map(enter, folders)):
                yield entry


class _BucketWriter(Writer):
    """Publishes by PUT, which is atomic, and durable once it is answered."""

    def __init__(self, bucket: Bucket) -> None:
        super().__init__(SpillingStaging(bucket.local))
        self._bucket = bucket
        self._client = bucket.client

    def add(self, payload: Payload, path: str) -> None:
        self._client.put(path, _content_of(payload))
        files.discard(self._bucket.note_on(path))

    def overwrite_durably(self, payload: Payload, path: str) -> None:
        self.add(payload, path)

    def adopt(self, file: Readable, *, checked: bool = False) -> None:
        if file.is_intact is False:  # it has passed a check since
            files.discard(self._bucket.note_on(file.label))

    def replace(
        self, payload: Payload, path: str, check: Check | None, guard: Guard | None = None
    ) -> None:
        content = _content_of(payload)
        if check is None and guard is None:
            return self._client.put(path, content)
        data = content.read_bytes() if isinstance(content, Path) else content
        guard = guard or (lambda _: None)

        def lands(current: Entry | None) -> bool:
            guard(Fence(path, _token_of(current)))
            try:
                self._client.put_if(path, data, current)
            except RefusedError:
                return self._holds(path, data)  # the answer was lost, and the retry refused
            return True

        if check is not None:
            self._bucket.conditions.require_on_puts()
            any(map(lands, self._tries(path, check)))
        # It asks for no condition, but with one a collector can tell when it can no longer land.
        elif not any(lands(self._client.head(path)) for _ in range(_FENCED_TRIES)):
            guard(Fence(path, _ANY))
            self._client.put(path, data)
        return None

    def fence_off(self, fence: Fence) -> bool:
        """Nothing stops a PUT, but its condition can have ceased to hold."""
        if fence.token in (ABSENT, _ANY):
            return fence.token == ABSENT
        return fence.token != _token_of(self._client.head(fence.path))

    def _holds(self, path: str, manifest: Data) -> bool:
        """Whether this manifest is in place. Each starts with a checksum that no other has."""
        if (file := self._bucket.open(path)) is None:
            return False
        with file:
            return file.read(0, min(file.size, PREAMBLE_BYTES)) == manifest[:PREAMBLE_BYTES]

    def delete(self, path: str, check: Check | None = None) -> None:
        if check is None:
            return self.discard(path)
        self._bucket.conditions.require_on_deletes()
        for current in self._tries(path, check):
            if current is not None:
                with suppress(RefusedError):
                    return self._client.delete_if(current)
        return None

    def discard(self, path: str) -> None:
        if not path.endswith("/"):  # a folder goes with its last file
            self._client.delete(path)
            files.discard(self._bucket.note_on(path))

    def _tries(self, path: str, check: Check) -> Iterator[Entry | None]:
        """What is at `path`, for each try. S3 may refuse a request while a rival is in flight."""
        backoff = Backoff(0.005, 2)
        for _ in range(_CONDITIONAL_TRIES):
            current = self._client.head(path)
            check()
            yield current
            backoff.sleep()
        problem = "The service keeps refusing a request whose condition holds"
        raise OSError(errno.EBUSY, problem, f"{self._bucket.root}/{path}")


def _token_of(current: Entry | None) -> str:
    return ABSENT if current is None else current.e_tag or _ANY


def _content_of(payload: Payload) -> Data | Path:
    if isinstance(payload, StagedFile):
        return Path(payload.seal(sync=False).location)
    return payload[0] if len(payload) == 1 else b"".join(payload)
