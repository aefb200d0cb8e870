"""Copies the files of chunks or blobs to another store as they are stored, and verifies each."""

import itertools
from collections import defaultdict
from contextlib import ExitStack

from casstore._backends.base import InMemory, Payload, Writer
from casstore._repository.objects.base import ObjectFile, Objects
from casstore._repository.objects.content import Content
from casstore._runtime.buffers import BUFFER_BYTES, scratch
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.files import File, Readable
from casstore._runtime.memory import Data
from casstore._runtime.operations import count_dedup_hit

# A page of a listing has 1,000 objects, and takes about as long as ten single lookups.
_LISTED_PER_LOOKUP = 100


class Copier:
    """Copies objects into another store.

    `expected` is the number of objects that will be copied.
    """

    def __init__(self, source: Objects, target: Objects, expected: int) -> None:
        self._source = source
        self._target = target
        self._listed = (
            _list_if_cheaper(target, expected) if target.backend.concurrency > 1 else None
        )
        self.moved: list[int] = []
        """The size of each file that it has written."""

    def copy(self, writer: Writer, digest: str, size: int | None) -> None:
        """Copy one object, unless the target has a valid one."""
        moved = []

        def make() -> tuple[Payload, str]:
            with self._source.open(digest, size, cached=False) as content:
                moved.append(content.file.size)
                if content.file.size <= BUFFER_BYTES:
                    return self._in_memory(content, held), content.suffix
                return self._in_a_file(writer, content, held), content.suffix

        # A stale listing is safe: a listed file is checked, and an unlisted one is written.
        listed = None if self._listed is None else self._listed.get(digest, [])
        with ExitStack() as held:
            if not self._target.add_file(writer, digest, size, make, listed=listed):
                count_dedup_hit()
        self.moved += moved

    # These verify a private copy, which nothing else can change. It lasts as long as `held`.

    def _in_memory(self, content: Content, held: ExitStack) -> Payload:
        original = content.file
        if self._target.backend.directory is None:
            data: Data = original.read(0, original.size)
        else:  # a pooled buffer is aligned, so it can be written with O_DIRECT
            original.read_into(buffer := held.enter_context(scratch(original.size)), 0)
            data = buffer.data
        _check(InMemory(data, original.label), content)
        return [data]

    def _in_a_file(self, writer: Writer, content: Content, held: ExitStack) -> Payload:
        original = content.file
        with writer.staging.create() as file:
            for start in range(0, original.size, BUFFER_BYTES):
                check_cancelled()
                file.write([original.read(start, min(BUFFER_BYTES, original.size - start))])
            file.seal(sync=writer.waits_for_each_file)
        # Remove it after the upload, or a whole batch would pile up on the local disk.
        if self._target.backend.directory is None:
            held.callback(writer.staging.discard, file.location)
        _check(File(file.location, original.label), content)
        return file


def _list_if_cheaper(objects: Objects, lookups: int) -> dict[str, list[ObjectFile]] | None:
    budget, found = lookups * _LISTED_PER_LOOKUP, defaultdict(list)
    listed = list(itertools.islice(objects.files(), budget))
    for at, _ in listed:
        found[at.digest].append(at)
    return found if len(listed) < budget else None


def _check(copy: Readable, original: Content) -> None:
    with Content(copy, original.digest, original.suffix, original.size) as copied:
        copied.check()
