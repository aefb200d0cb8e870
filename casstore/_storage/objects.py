"""A tree of files addressed by their content: `blobs/` or `chunks/`."""

import errno
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from casstore._format import codec, digests, frames
from casstore._format.tree import Chunk
from casstore._runtime.budget import BUFFER_BYTES
from casstore._runtime.memory import Data, as_memory
from casstore._storage import locks
from casstore._storage.base import Staged, Storage, Writer
from casstore._storage.content import Content
from casstore._storage.files import parent_of
from casstore.errors import CorruptError

_WORTH_KEEPING = 0.99
DAMAGED_MEDIUM = (errno.EIO, errno.EBADMSG)


class MissingChunkError(CorruptError):
    """Either damage, or the value was replaced and collected while it was being read."""


class ObjectFile(NamedTuple):
    path: str
    digest: str
    suffix: str


def shrank(encoded: codec.Encoded, size: int) -> bool:
    return encoded.size + frames.INDEX_FIXED_BYTES < _WORTH_KEEPING * size


class Objects:
    room: int | None = None
    """How many bytes of them can be at hand at once, if they have to be fetched."""
    most_open = 1024

    def __init__(self, storage: Storage, tree: str, *, compress: bool, verify: bool) -> None:
        self.storage = storage
        self.tree = tree
        self.compress = compress
        self.verify = verify

    def candidates(self, digest: str) -> list[ObjectFile]:
        """Where the object may be, in the order that readers try."""
        stem = digests.path_of(self.tree, digest)
        return [ObjectFile(stem + suffix, digest, suffix) for suffix in digests.SUFFIXES]

    def present(self, digest: str) -> list[ObjectFile]:
        stem = digests.path_of(self.tree, digest)
        paths = self.storage.existing([stem + suffix for suffix in digests.SUFFIXES])
        return [ObjectFile(path, digest, path[len(stem) :]) for path in paths]

    def __iter__(self) -> Iterator[ObjectFile]:
        for _, paths in self.storage.walk(self.tree, digests.is_fan_out_folder):
            for path in paths:
                if parsed := digests.parse_path(path):
                    yield ObjectFile(path, *parsed)

    def with_sizes(self) -> Iterator[tuple[ObjectFile, int]]:
        for path, size in self.storage.sizes(self.tree, digests.is_fan_out_folder):
            if parsed := digests.parse_path(path):
                yield ObjectFile(path, *parsed), size

    def open_file(
        self, at: ObjectFile, size: int | None = None, *, first_bytes: int | None = None
    ) -> Content | None:
        """`first_bytes` is how much will be wanted at once. By default that is a whole chunk."""
        file = self.storage.open_content(
            at.path, BUFFER_BYTES if first_bytes is None else first_bytes
        )
        return None if file is None else Content(file, at.digest, at.suffix, size)

    def find(
        self, digest: str, size: int | None = None, *, first_bytes: int | None = None
    ) -> Content | None:
        return self._first_of(self.candidates(digest), size, first_bytes)

    def _first_of(
        self, candidates: list[ObjectFile], size: int | None, first_bytes: int | None
    ) -> Content | None:
        for at in candidates:
            if (content := self.open_file(at, size, first_bytes=first_bytes)) is not None:
                return content
        return None

    def open(self, digest: str, size: int) -> Content:
        """Open an object that a manifest lists."""
        return self.require(digest, self.find(digest, size))

    def open_for_parts(self, digest: str, size: int) -> Content:
        """As `open`, when little of it will be read."""
        return self.open(digest, size)

    def raw_files(self, chunks: Sequence[Chunk]) -> Iterator[str | None]:
        """For each that is uncompressed, a path on this machine. Open it before the next step."""
        for digest, size in chunks:
            path = digests.path_of(self.tree, digest)
            yield self.storage.local.locate(path) if self.storage.size(path) == size else None

    def drop_damaged_copies(self, error: CorruptError, among: Iterable[Chunk]) -> bool:
        """Says whether `error` may be about a cached copy, so that another try can succeed."""
        return False

    def require(self, digest: str, content: Content | None) -> Content:
        if content is None:
            raise MissingChunkError(f"{digests.path_of(self.tree, digest)} is missing")
        return content

    def add(self, writer: Writer, digest: str, data: Data, width: int | None = None) -> None:
        """`data` has the digest, and must not change meanwhile. `width` is `codec.encode`'s."""

        def stage() -> tuple[Staged, str]:
            pieces, suffix = self.encode(digest, data, width)
            return writer.stage(pieces), suffix

        self.add_staged(writer, digest, len(data), stage, data=data)

    def encode(self, digest: str, data: Data, width: int | None) -> tuple[list[Data], str]:
        """The pieces of the object's file, and its suffix."""
        if self.compress and shrank(encoded := codec.encode(as_memory(data), width), len(data)):
            index = frames.encode_index(encoded.entries, digest, len(data), width or 1)
            return [*encoded.frames, index], digests.ZSTD if width in (None, 1) else digests.PLANES
        return [data], digests.RAW

    def add_staged(
        self,
        writer: Writer,
        digest: str,
        size: int | None,
        stage: Callable[[], tuple[Staged, str]],
        places: list[ObjectFile] | None = None,
        data: Data | None = None,
    ) -> None:
        """Store the file that `stage` gives, with its suffix, unless a sound copy is there.

        `places` are its files, if a listing has given them already. `data` is its content.
        """
        sound, damaged = self._adopt(writer, digest, size, places, data)
        if sound and not damaged:
            return
        file, suffix = stage()
        path = digests.path_of(self.tree, digest, suffix)
        with file:
            if not damaged:
                writer.add(file, path)
                return
            # Without the lock, two repairs in different encodings could remove each other's file.
            with locks.repairing(self.storage.local):
                writer.overwrite_durably(file, path)
                for other in self._adopt(writer, digest, size)[1]:
                    if other != path:
                        self.storage.discard(other)
                self.storage.sync([parent_of(path)])

    def adopt(self, writer: Writer, digest: str, size: int) -> None:
        """Check an object that a new manifest will list, and make it durable."""
        with self.require(digest, self.find(digest, size, first_bytes=0)) as content:
            if self.verify and not content.file.vouched_for:
                content.check()
            writer.adopt(content.file)

    def _adopt(
        self,
        writer: Writer,
        digest: str,
        size: int | None,
        places: list[ObjectFile] | None = None,
        data: Data | None = None,
    ) -> tuple[bool, list[str]]:
        """Adopt the sound copies. Says whether there was one, and which paths are damaged."""
        sound, damaged = False, []
        for at in self.present(digest) if places is None else places:
            content = None
            try:
                content = self.open_file(at, size, first_bytes=0)
                if content is not None and self.verify and not content.file.vouched_for:
                    content.check(data)
            except (CorruptError, OSError) as error:
                if isinstance(error, OSError) and error.errno not in DAMAGED_MEDIUM:
                    raise
                damaged.append(at.path)
            else:
                if content is not None:
                    writer.adopt(content.file)
                    sound = True
            finally:
                if content is not None:
                    content.file.release()
        return sound, damaged
