"""Compares two stores' files by a bucket's listing, which takes one request for 1,000 objects.

An object's ETag is the MD5 of its content, unless it was uploaded in parts or is encrypted with the
owner's key. So a matching ETag shows that a file is a copy, and any other ETag shows nothing.
"""

import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from casstore._backends.base import Backend
from casstore._backends.bucket.backend import Bucket
from casstore._backends.bucket.client import Entry
from casstore._format import digests
from casstore._repository.objects.base import ObjectFile
from casstore._runtime.memory import Data
from casstore.errors import CorruptError

# A page of a listing has 1,000 objects, and takes about as long as ten single lookups.
_LISTED_PER_LOOKUP = 100
_HASHED_BYTES = 8 << 20  # a larger file is looked up sooner than it is hashed


class Listing:
    """The objects below one folder of a bucket. It is empty for a directory.

    It stops early, and is not `complete`, if it would take longer than `lookups` single requests.
    """

    def __init__(self, backend: Backend, folder: str, lookups: int) -> None:
        self._backend = backend
        self.entries: dict[str, Entry] = {}
        self.complete = False
        if isinstance(backend, Bucket) and (budget := lookups * _LISTED_PER_LOOKUP):
            listed = itertools.islice(backend.entries(folder), budget)
            self.entries = {entry.path: entry for entry in listed}
            self.complete = len(self.entries) < budget

    def objects(self) -> dict[str, list[ObjectFile]]:
        """Return the files of each digest, in a listing of chunks or blobs."""
        found = defaultdict(list)
        for path in self.entries:
            if parsed := digests.parse_path(path):
                found[parsed[0]].append(ObjectFile(path, *parsed))
        return found

    def written_at(self, path: str) -> float:
        """Return when an object was written, by the bucket's clock, or 0 if that is unknown."""
        if (entry := self.entries.get(path)) is None and isinstance(self._backend, Bucket):
            entry = self._backend.client.head(path)
        return 0 if entry is None else entry.written_at

    def is_suspect(self, path: str) -> bool:
        """Return whether a read on this host has found the object damaged, or it may vanish."""
        backend = self._backend
        return isinstance(backend, Bucket) and (
            path in backend.doomed or os.path.exists(backend.damage_flag_of(path))
        )

    def holds(self, path: str, pieces: Iterable[Data]) -> bool:
        """Return whether the listing shows an object with this content."""
        hasher = hashlib.md5(usedforsecurity=False)
        for piece in pieces:
            hasher.update(piece)
        return (self.entries[path].e_tag or "").strip('"') == hasher.hexdigest()

    def holds_copy(self, path: str, other: "Listing") -> bool:
        """Return whether the listing shows a copy of the other store's file, without a request."""
        entry, backend = self.entries[path], other._backend
        if backend.directory is None:
            original = other.entries.get(path)
            return bool(entry.e_tag and original and original.e_tag == entry.e_tag)
        with suppress(CorruptError, OSError):  # the ordinary copy reports these
            if entry.size <= _HASHED_BYTES and (file := backend.open(path)) is not None:
                with file:
                    return file.size == entry.size and self.holds(path, [file.read(0, file.size)])
        return False
