"""Moves the files of chunks or blobs as they are stored, and checks each on the way."""

import itertools
from collections import defaultdict

from casstore._runtime.budget import BUFFER_BYTES
from casstore._runtime.task import checkpoint
from casstore._storage.base import Readable, Staged, Writer
from casstore._storage.content import Content
from casstore._storage.files import File, InMemory
from casstore._storage.objects import ObjectFile, Objects

# A page of a listing has 1,000, and takes about as long as ten single lookups.
_LISTED_PER_LOOKUP = 100


class Shipper:
    """`expected` is how many objects it will be asked for."""

    def __init__(self, source: Objects, target: Objects, expected: int) -> None:
        self._source = source
        self._target = target
        self._listed = _list_if_cheaper(target, expected) if target.storage.is_remote else None
        self.moved: list[int] = []
        """The size of each file that it has written."""

    def ship(self, writer: Writer, digest: str, size: int | None) -> None:
        """Reads the source only if the target has no sound copy."""
        moved = []

        def stage() -> tuple[Staged, str]:
            with self._source.require(digest, self._source.find(digest, size)) as content:
                moved.append(content.file.size)
                return _checked_copy(writer, content), content.suffix

        # A stale listing is safe: what it has is looked at, and what it lacks is written.
        places = None if self._listed is None else self._listed.get(digest, [])
        self._target.add_staged(writer, digest, size, stage, places)
        self.moved += moved

    def adopt_if_present(self, writer: Writer, digest: str, size: int) -> bool:
        """For an object that has been checked already."""
        if (content := self._target.find(digest, size, first_bytes=0)) is None:
            return False
        with content:
            writer.adopt(content.file)
        return True


def _list_if_cheaper(objects: Objects, lookups: int) -> dict[str, list[ObjectFile]] | None:
    budget, found = lookups * _LISTED_PER_LOOKUP, defaultdict(list)
    listed = list(itertools.islice(objects, budget))
    for at in listed:
        found[at.digest].append(at)
    return found if len(listed) < budget else None


def _checked_copy(writer: Writer, content: Content) -> Staged:
    """What is checked is the copy, which nothing else can change."""
    original = content.file

    def check(copy: Readable) -> None:
        with Content(copy, content.digest, content.suffix, content.size) as copied:
            copied.check()

    if original.size <= BUFFER_BYTES:
        check(InMemory(data := original.read(0, original.size), original.label))
        return writer.stage([data])
    file = writer.create()
    try:
        for start in range(0, original.size, BUFFER_BYTES):
            checkpoint()
            file.write([original.read(start, min(BUFFER_BYTES, original.size - start))])
        check(File(file.location, original.label))
    except BaseException:
        file.release()
        raise
    return file
