"""A tree of files addressed by their content: `blobs/` or `chunks/`."""

import errno
from collections.abc import Callable, Iterator
from typing import NamedTuple

from casstore._format import codec, digests, frames
from casstore._runtime.memory import Data, as_memory
from casstore._storage import files, locks
from casstore._storage.content import Content
from casstore._storage.directory import Directory, parent_of
from casstore._storage.staging import StagedFile
from casstore._storage.writer import Writer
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
    def __init__(self, directory: Directory, tree: str, *, compress: bool, verify: bool) -> None:
        self.directory = directory
        self.tree = tree
        self.compress = compress
        self.verify = verify

    def candidates(self, digest: str) -> list[ObjectFile]:
        """Where the object may be, in the order that readers try."""
        stem = digests.path_of(self.tree, digest)
        return [ObjectFile(stem + suffix, digest, suffix) for suffix in digests.SUFFIXES]

    def present(self, digest: str) -> list[ObjectFile]:
        return [at for at in self.candidates(digest) if self.directory.size(at.path) is not None]

    def __iter__(self) -> Iterator[ObjectFile]:
        for _, paths in self.directory.walk(self.tree, digests.is_fan_out_folder):
            for path in paths:
                if parsed := digests.parse_path(path):
                    yield ObjectFile(path, *parsed)

    def open_file(self, at: ObjectFile, size: int | None = None) -> Content | None:
        file = self.directory.open(at.path)
        return None if file is None else Content(file, at.digest, at.suffix, size)

    def find(self, digest: str, size: int | None = None) -> Content | None:
        for at in self.candidates(digest):
            if (content := self.open_file(at, size)) is not None:
                return content
        return None

    def open(self, digest: str, size: int) -> Content:
        """Open an object that a manifest lists."""
        if (content := self.find(digest, size)) is None:
            raise MissingChunkError(f"{digests.path_of(self.tree, digest)} is missing")
        return content

    def add(self, writer: Writer, digest: str, data: Data, width: int | None = None) -> None:
        """Store `data`, which must not change meanwhile. `width` is as for `codec.encode`."""

        def stage() -> tuple[StagedFile, str]:
            if self.compress and shrank(encoded := codec.encode(as_memory(data), width), len(data)):
                index = frames.encode_index(encoded.entries, digest, len(data), width or 1)
                suffix = digests.ZSTD if width in (None, 1) else digests.PLANES
                return writer.stage([*encoded.frames, index]), suffix
            return writer.stage([data]), digests.RAW

        self.add_staged(writer, digest, len(data), stage)

    def add_staged(
        self, writer: Writer, digest: str, size: int, stage: Callable[[], tuple[StagedFile, str]]
    ) -> None:
        """Store the file that `stage` gives, with its suffix, unless a sound copy is there."""
        sound, damaged = self._adopt(writer, digest, size)
        if sound and not damaged:
            return
        file, suffix = stage()
        path = digests.path_of(self.tree, digest, suffix)
        with file:
            if not damaged:
                writer.add(file, path)
                return
            # Without the lock, two repairs in different encodings could remove each other's file.
            with locks.repairing(self.directory):
                writer.overwrite_durably(file, path)
                for other in self._adopt(writer, digest, size)[1]:
                    if other != path:
                        files.remove_if_present(self.directory.locate(other))
                self.directory.sync([parent_of(path)])

    def adopt(self, writer: Writer, digest: str, size: int) -> None:
        """Check an object that a new manifest will list, and make it durable."""
        with self.open(digest, size) as content:
            if self.verify:
                content.check()
            writer.adopt(content.file)

    def _adopt(self, writer: Writer, digest: str, size: int) -> tuple[bool, list[str]]:
        """Adopt the sound copies. Says whether there was one, and which paths are damaged."""
        sound, damaged = False, []
        for at in self.candidates(digest):
            content = None
            try:
                if (content := self.open_file(at, size)) is not None and self.verify:
                    content.check()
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
