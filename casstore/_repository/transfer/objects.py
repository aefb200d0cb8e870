"""Copies the files of chunks or blobs to another store as they are stored, and verifies each."""

from contextlib import ExitStack

from casstore._backends.base import InMemory, Payload, Writer
from casstore._format.digests import RAW
from casstore._repository.objects.base import Objects
from casstore._repository.objects.content import Content
from casstore._repository.transfer.listings import Listing
from casstore._runtime.buffers import BUFFER_BYTES, scratch
from casstore._runtime.cancellation import check_cancelled
from casstore._runtime.files import File, Readable
from casstore._runtime.memory import Data
from casstore._runtime.operations import count_dedup_hit


class Copier:
    """Copies objects into another store.

    `expected` is the number of objects that will be copied.
    """

    def __init__(self, source: Objects, target: Objects, expected: int) -> None:
        self._source = source
        self._target = target
        self._at_target = Listing(target.backend, target.tree, expected)
        self._listed = self._at_target.objects()
        # Two buckets are compared by their ETags.
        lookups = min(expected, len(self._listed))
        self._at_source = Listing(source.backend, source.tree, lookups)
        self.moved: list[int] = []
        """The size of each file that it has written."""

    def is_listed(self, digest: str, size: int | None, valid_at: float = 0) -> bool:
        """Return whether the target's listing alone shows that it has a valid copy.

        `valid_at` is a time, by the bucket's clock, at which a writer found the object valid.
        """
        files = self._listed.get(digest, [])
        if len(files) != 1 or self._at_target.is_suspect(path := files[0].path):
            return False
        entry = self._at_target.entries[path]
        if files[0].suffix == RAW and size not in (None, entry.size):
            return False
        return entry.written_at < valid_at or self._at_target.holds_copy(path, self._at_source)

    def count(self, digest: str, size: int | None) -> None:
        """Note what `copy` would write if the target lacks the object. Write nothing."""
        is_complete = self._at_target.complete
        if not (digest in self._listed if is_complete else self._target.present(digest)):
            with self._source.open(digest, size, whole=False, cached=False) as content:
                self.moved.append(content.file.size)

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
        listed = self._listed.get(digest, []) if self._at_target.complete else None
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


def _check(copy: Readable, original: Content) -> None:
    with Content(copy, original.digest, original.suffix, original.size) as copied:
        copied.check()
